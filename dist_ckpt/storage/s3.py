"""S3 and its look-alikes.

s3fs supplies the session, the credentials and the options. Requests are single S3 calls, because s3fs's file API
caches listings, expands patterns, hides 403s and leaves multipart uploads behind.
"""

from __future__ import annotations

import asyncio
import bisect
import functools
import io
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import botocore.exceptions
import s3fs

from dist_ckpt.errors import CheckpointError, MissingFileError, StorageError
from dist_ckpt.storage.base import Store, fill
from dist_ckpt.storage.buffers import MIB

R = TypeVar("R")

_ATTEMPTS = 10
_ATTEMPTS_BEFORE_FIRST_ANSWER = 4  # most likely a mistyped endpoint
_KEYS_PER_DELETE = 1000
_PASSING_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "SlowDown"}
_SETUP_ERRORS = (
    botocore.exceptions.NoCredentialsError,
    botocore.exceptions.PartialCredentialsError,
    botocore.exceptions.ParamValidationError,
    botocore.exceptions.ProfileNotFound,
    ValueError,
    TypeError,
)
_jitter = random.SystemRandom()  # the global generator belongs to the training run


class _Session:
    """What all views of one store share."""

    def __init__(self, options: Mapping[str, Any], deadline: float) -> None:
        silence = min(60.0, deadline / 3)
        config = {
            "max_pool_connections": 32,
            "connect_timeout": min(10.0, silence),
            "read_timeout": silence,
            "retries": {"total_max_attempts": 1},
            # Our own checksums cover every byte, and these would double the CPU time.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **options.get("config_kwargs", {}),
        }
        config["s3"] = {"payload_signing_enabled": False, **config.get("s3", {})}
        fixed = {"config_kwargs": config, "use_listings_cache": False, "skip_instance_cache": True}
        self.fs = s3fs.S3FileSystem(**{**options, **fixed})
        self.fs.retries = 1
        self.has_answered = False


class S3Store(Store):
    writers = 4
    readers = 8
    read_bytes = 32 * MIB  # a request costs as much CPU time as 4 MiB of data

    def __init__(self, root: str, options: Mapping[str, Any], deadline: float) -> None:
        super().__init__("s3://", root, deadline)
        self._session = _Session(options, deadline)

    def names(self, path: str = "") -> list[str]:
        files, folders = self._list(path)
        return [*files, *folders]

    def sizes(self, path: str = "") -> dict[str, int]:
        return self._list(path)[0]

    def read(self, path: str, limit: int) -> bytes:
        async def request() -> bytes:
            reply = await self._on_object("get_object", path)
            try:
                self._check_size(path, reply["ContentLength"], limit)
                return bytes(await reply["Body"].read())
            finally:
                reply["Body"].close()

        return self._run("read", path, request)

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        last = offset + sum(map(len, buffers)) - 1

        async def request() -> int:
            try:
                reply = await self._on_object("get_object", path, Range=f"bytes={offset}-{last}")
            except OSError as error:
                if _answer(error)[0] != 416:
                    raise
                return int((await self._on_object("head_object", path))["ContentLength"])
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
        views = list(parts)
        self._run("write", path, lambda: self._on_object("put_object", path, Body=_Body(views), ContentLength=size))

    def _create(self, path: str, data: bytes) -> bool:
        async def request() -> bool:
            try:
                await self._on_object("put_object", path, Body=io.BytesIO(data), IfNoneMatch="*")
            except OSError as error:
                if _answer(error)[0] == 412:
                    return False
                if _answer(error)[0] != 501:
                    raise
                await self._on_object("put_object", path, Body=io.BytesIO(data))  # `honours_create` reports this
            return True

        return self._run("create", path, request)

    def delete(self, path: str) -> None:
        self._run("delete", path, lambda: self._on_object("delete_object", path))

    def delete_many(self, paths: Sequence[str]) -> None:
        for start in range(0, len(paths), _KEYS_PER_DELETE):
            batch = paths[start : start + _KEYS_PER_DELETE]
            super().delete_many(self._run("delete", batch[0], functools.partial(self._delete_batch, batch)))

    async def _delete_batch(self, paths: Sequence[str]) -> Sequence[str]:
        """Returns the paths to delete one by one: those that failed, or all if the server lacks this call."""
        keys = {self._full(path).partition("/")[2]: path for path in paths}
        request = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        try:
            reply = await self._session.fs._call_s3(
                "delete_objects", Bucket=self.root.partition("/")[0], Delete=request
            )
        except OSError as error:
            if _answer(error)[0] not in (400, 403, 405, 501):
                raise
            return paths
        return [keys[failed["Key"]] for failed in reply.get("Errors", ())]

    def _list(self, path: str) -> tuple[dict[str, int], list[str]]:
        bucket, _, prefix = f"{self._full(path)}/".partition("/")
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        files: dict[str, int] = {}
        folders: list[str] = []
        while True:
            page = self._run("list", path, lambda: self._session.fs._call_s3("list_objects_v2", **query))
            files.update((item["Key"][len(prefix) :], item["Size"]) for item in page.get("Contents", ()))
            folders += (item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                files.pop("", None)  # a marker for the folder itself
                return files, folders
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def _on_object(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, _, key = self._full(path).partition("/")
        return await self._session.fs._call_s3(method, Bucket=bucket, Key=key, **arguments)

    def _run(self, verb: str, path: str, request: Callable[[], Awaitable[R]]) -> R:
        session = self._session
        give_up = time.monotonic() + self.deadline

        async def attempt() -> R:
            return await asyncio.wait_for(request(), give_up - time.monotonic())

        for number in itertools.count(1):
            try:
                result = asyncio.run_coroutine_threadsafe(attempt(), session.fs.loop).result()
            except CheckpointError:
                raise
            except Exception as error:
                session.has_answered |= bool(_answer(error)[0])
                pause = min(8.0, 0.05 * 2**number) * _jitter.uniform(0.7, 1.0)
                limit = _ATTEMPTS if session.has_answered else _ATTEMPTS_BEFORE_FIRST_ANSWER
                if not _may_pass(error) or number >= limit or time.monotonic() + pause >= give_up:
                    raise self._explain(verb, path, error) from error
                time.sleep(pause)
            else:
                session.has_answered = True
                return result
        raise AssertionError("unreachable")

    def _explain(self, verb: str, path: str, error: Exception) -> StorageError:
        status, code = _answer(error)
        if code == "NoSuchBucket":
            return self._failed(verb, path, "the bucket does not exist. Check its name, or create it")
        if status == 404 and verb == "read":
            return MissingFileError(f"Cannot read {self.url_of(path)}: it does not exist.")
        if status in (401, 403):
            return self._failed(verb, path, f"access refused ({code}). Check the credentials and their permissions")
        if status:
            return self._failed(verb, path, f"the server answered {status} {code}", status == 507 or "Quota" in code)
        if isinstance(error, asyncio.TimeoutError):
            return self._failed(verb, path, f"no answer in {self.deadline:g} s")
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        return self._failed(verb, path, f"{cause}. Check the endpoint, the credentials and the network")


def _answer(error: BaseException) -> tuple[int, str]:
    """The HTTP status and S3 code behind an error. s3fs maps them to errno differently for each server."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if not isinstance(response, dict):
        return 0, ""
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")


def _may_pass(error: Exception) -> bool:
    status, code = _answer(error)
    if status:
        return status in _PASSING_STATUSES or code in _PASSING_CODES
    return not isinstance(error, _SETUP_ERRORS)


class _Body(io.RawIOBase):
    """A seekable request body over memory that is not ours to copy whole."""

    def __init__(self, views: Sequence[memoryview]) -> None:
        self._views = views
        self._starts = [0, *itertools.accumulate(map(len, views))]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = self._starts[-1] if size is None or size < 0 else min(self._position + size, self._starts[-1])
        pieces = []
        while self._position < end:
            index = bisect.bisect_right(self._starts, self._position) - 1
            start = self._starts[index]
            pieces.append(self._views[index][self._position - start : end - start])
            self._position += len(pieces[-1])
        return b"".join(pieces)
