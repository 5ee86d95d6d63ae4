"""The storage interface as single S3 requests."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from botocore.exceptions import ClientError

from dist_ckpt.errors import StorageError, UsageError
from dist_ckpt.storage import network
from dist_ckpt.storage.base import Store, fill
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.storage.retries import Outlook
from dist_ckpt.storage.s3 import failures
from dist_ckpt.storage.s3.client import Client, Session
from dist_ckpt.storage.s3.failures import Answer, NotS3Error
from dist_ckpt.storage.s3.listing import Listing
from dist_ckpt.storage.s3.multipart import MultipartUpload
from dist_ckpt.storage.s3.upload import Uploader
from dist_ckpt.storage.uploads import Upload

R = TypeVar("R")

_KEYS_PER_DELETE = 1000
_CLONE_RETRY_SECONDS = 2.0
_FIRST_PAGE_SECONDS = 15.0  # a run is opened with a listing, and a silent endpoint is most likely a mistyped one
_BUCKET = re.compile(r"[\w.-]+|[\w.-]*:(?!\d+$)[\w.-]+|arn:[\w.:/-]+")


class S3Store(Store):
    writers = 4
    readers = 8
    read_bytes = 32 * MIB  # a request costs as much CPU time as 4 MiB of data

    def __init__(self, root: str, options: Mapping[str, Any], deadline: float) -> None:
        super().__init__("s3://", root, deadline)
        if not _BUCKET.fullmatch(root.partition("/")[0]):
            raise UsageError(
                "An S3 location starts with a bucket's name: s3://bucket/run. "
                "The server's address goes in AWS_ENDPOINT_URL, and credentials in the usual AWS variables or files."
            )
        self._session = Session(root, options, deadline)
        self._uploader = Uploader(self._session.silence)

    def names(self, path: str = "") -> list[str]:
        return self._list(path, Listing.by_folder).names

    def live_names(self) -> list[str]:
        listing = self._list("", Listing.by_folder)
        if self._run("list", "", listing.shows_empty_folders):
            listing = self._list("", Listing.by_key)
        return listing.names

    def sizes(self, path: str = "") -> dict[str, int]:
        return self._list(path, Listing.by_folder).files

    def read(self, path: str, limit: int) -> bytes:
        async def request(client: Client) -> bytes:
            reply = await self._fetch(client, "get_object", path)
            try:
                self._check_size(path, reply.get("ContentLength", 0), limit)
                return bytes(await reply["Body"].read())
            finally:
                reply["Body"].close()

        return self._run("read", path, request)

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        last = offset + sum(map(len, buffers)) - 1

        async def request(client: Client) -> int:
            try:
                reply = await self._fetch(client, "get_object", path, Range=f"bytes={offset}-{last}")
            except ClientError as error:
                if Answer.of(error).status != 416:
                    raise
                return int((await self._fetch(client, "head_object", path))["ContentLength"])
            try:
                if "ContentRange" not in reply:
                    raise self._failed("read", path, "the server ignores ranged requests")
                left = buffers
                while data := await reply["Body"].read(MIB):
                    left = fill(left, data)
            finally:
                reply["Body"].close()
            return int(reply["ContentRange"].rpartition("/")[2])

        return self._run("read", path, request)

    def write(self, path: str, parts: Iterable[memoryview], size: int) -> None:
        self._run("write", path, self._upload(path, list(parts)))

    def clone(self, origin: str, path: str) -> None:
        """Its tries end early, as the caller can write the file instead. botocore reports an error within a 200."""

        async def request(client: Client) -> None:
            source = {"Bucket": self._session.bucket, "Key": self._key(origin)}
            keys = {f"CopySource{name}": value for name, value in client.options.items() if "SSECustomer" in name}
            try:
                await client.call("copy_object", Key=self._key(path), CopySource=source, **keys)
            except ClientError as error:
                if Answer.of(error).code == "NoSuchKey":
                    raise FileNotFoundError(origin) from error
                raise

        def attempt() -> None:
            sending = self._session.send(request, retry_denial=False)
            network.finish(sending, self.deadline, f"no answer in {self.deadline:g} s")

        self.with_deadline(_CLONE_RETRY_SECONDS)._retried("clone", origin, attempt, time.monotonic())

    def begin_upload(self, path: str, size: int) -> Upload:
        return MultipartUpload(self, path, size)

    def _create(self, path: str, data: bytes) -> bool:
        upload = self._upload(path, [memoryview(data)])

        async def request(client: Client) -> bool:
            try:
                await upload(client, IfNoneMatch="*")
            except ClientError as error:
                if Answer.of(error).status == 412:
                    return False
                if Answer.of(error).status != 501:
                    raise
                await upload(client)  # `honours_create` reports this
            return True

        return self._run("create", path, request)

    def delete(self, path: str) -> None:
        async def request(client: Client) -> None:
            try:
                await client.call("delete_object", Key=self._key(path))
            except ClientError as error:
                if Answer.of(error).code != "NoSuchKey":  # which Amazon never says here, but others do
                    raise

        self._run("delete", path, request)

    def delete_many(self, paths: Sequence[str]) -> None:
        for start in range(0, len(paths), _KEYS_PER_DELETE):
            batch = paths[start : start + _KEYS_PER_DELETE]
            super().delete_many(self._run("delete", batch[0], functools.partial(self._delete_batch, batch)))

    async def _delete_batch(self, paths: Sequence[str], client: Client) -> Sequence[str]:
        """Returns the paths to delete one by one: those that failed, or all if the server lacks this call."""
        keys = {self._key(path): path for path in paths}
        request = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        try:
            reply = await client.call("delete_objects", Delete=request)
        except ClientError as error:
            if Answer.of(error).status not in (400, 403, 405, 501):
                raise
            return paths
        return [keys[failed["Key"]] for failed in reply.get("Errors", ())]

    def _upload(self, path: str, views: Sequence[memoryview]) -> Callable[..., Awaitable[None]]:
        checksum = self._uploader.checksum(views)
        return functools.partial(self._uploader.put, views=views, checksum=checksum, Key=self._key(path))

    async def _fetch(self, client: Client, method: str, path: str, **arguments: Any) -> Any:
        key = self._key(path)
        try:
            return await client.call(method, Key=key, **arguments)
        except ClientError as error:
            answer = Answer.of(error)
            # A gateway that has lost its route says 404 too, so one that gives no code needs a listing to agree.
            is_bare = answer.status == 404 and not answer.code
            if answer.code == "NoSuchKey" or (is_bare and await client.first_key(key) != key):
                raise FileNotFoundError(key) from error
            if is_bare:
                raise NotS3Error from error
            raise

    def _list(self, path: str, way: Callable[[Listing, Client], Awaitable[None]]) -> Listing:
        listing = Listing(f"{self._key(path)}/".lstrip("/"), self._contact)
        self._run("list", path, functools.partial(way, listing))
        return listing

    def _key(self, path: str) -> str:
        return self._full(path)[len(self._session.bucket) + 1 :]

    def _run(self, verb: str, path: str, request: Callable[[Client], Awaitable[R]]) -> R:
        started, contact = time.monotonic(), self._contact

        def attempt() -> R:
            allowed = self.deadline if contact.is_known or verb != "list" else min(self.deadline, _FIRST_PAGE_SECONDS)
            sending = self._session.send(request, retry_denial=contact.has_worked)
            return network.finish(sending, started + allowed - time.monotonic(), f"no answer in {allowed:g} s")

        return self._retried(verb, path, attempt, started)

    def _outlook(self, error: Exception) -> Outlook:
        return failures.outlook(error, self._contact)

    def _explain(self, verb: str, path: str, error: Exception) -> StorageError:
        return self._failed(verb, path, failures.cause_of(error), Answer.of(error).is_full)
