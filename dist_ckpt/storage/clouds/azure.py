"""Azure Blob Storage, through the client that adlfs sets up."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import uuid
import weakref
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import adlfs
import azure.identity.aio  # noqa: F401  # adlfs imports it late, which would miss `spare_global_generator`
from azure.core import exceptions

from dist_ckpt.errors import StorageError, UsageError
from dist_ckpt.events import log
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.storage.clouds.store import NETWORK_ERRORS, CloudStore, Refusal, StrangeReply, close_later
from dist_ckpt.storage.driven import DriverError
from dist_ckpt.storage.uploads import Upload, pieces
from dist_ckpt.storage.urls import Url

R = TypeVar("R")

_BLOCK_BYTES = 8 * MIB  # one request's worth, which must be sent within the time that a connection may stall
_PASSING_CODES = {"Md5Mismatch", "Crc64Mismatch", "InvalidBlockList", "ServerBusy", "OperationTimedOut"}
_ACCOUNT_HOST = re.compile(r"(?:.*@)?([^.@]+)\.(?:dfs|blob)\.core\.windows\.net")
_CONTAINER = re.compile(r"[\w$-]+")


class AzureStore(CloudStore[Any]):
    _container_word = "container"

    def __init__(self, url: Url, options: Mapping[str, Any], deadline: float) -> None:
        super().__init__(url, ({"sas_token": url.sas_token} if url.sas_token else {}) | dict(options), deadline)
        self._container, at, _ = url.authority.partition("@")
        self._skipped = 1  # the characters of a path that come before its blob's name
        if not at and (not url.authority or url.authority.endswith(".dfs.core.windows.net")):
            self._container = url.path.partition("/")[2].partition("/")[0]
            self._skipped += len(self._container) + 1
        if not _CONTAINER.fullmatch(self._container):
            raise UsageError(
                "An Azure location is az://container/run or abfs://container@account.dfs.core.windows.net/run. "
                "The server's address and the credentials go in the storage options or the AZURE_STORAGE_ variables."
            )

    def _key(self, path: str) -> str:
        return self._full(path)[self._skipped :]

    def _connect(self) -> Any:
        """The container's client."""
        options = {**self._options.get(self._url.protocol, {}), **self._options}
        if named := _ACCOUNT_HOST.fullmatch(self._url.authority):
            options.setdefault("account_name", named[1])
        service = adlfs.AzureBlobFileSystem(**options).service_client
        if named and named[1] != service.account_name:
            log.warning("%s is reached in the account %s, which the credentials name.", self.url, service.account_name)
        client = service.get_container_client(self._container)
        weakref.finalize(client, close_later, service.close, os.getpid()).atexit = False  # adlfs does so only at exit
        return client

    def _list(self, client: Any, prefix: str) -> list[tuple[str, int | None]]:
        async def request() -> list[tuple[str, int | None]]:
            pages = client.walk_blobs(name_starts_with=prefix or None, **self._once("list")).by_page()
            try:
                return [(blob.name, blob.get("size")) async for page in pages async for blob in page]
            except (AttributeError, TypeError, exceptions.DeserializationError, exceptions.DecodeError) as error:
                raise StrangeReply from error

        return self._send(request())

    def _get(self, client: Any, key: str, offset: int, length: int, limit: float) -> tuple[int, bytes]:
        blob = client.get_blob_client(key)

        async def request() -> tuple[int, bytes]:
            try:
                download = await blob.download_blob(offset, length, **self._once())
            except ValueError as error:  # the reply has no range
                raise StrangeReply from error
            except exceptions.HttpResponseError as error:
                if error.status_code != 416:
                    raise
                return (await blob.get_blob_properties(**self._once())).size, b""
            size = int(download.properties.content_range.rpartition("/")[2])
            return size, b"" if size > limit or offset >= size else await download.readall()

        try:
            return self._send(request())
        except Refusal as refusal:
            if refusal.code == "BlobNotFound":
                raise FileNotFoundError(key) from refusal
            refusal.may_pass |= refusal.status == 412  # it was replaced during a long read
            raise

    def _put(self, client: Any, key: str, views: Sequence[memoryview], *, overwrite: bool) -> bool:
        blob, silence = client.get_blob_client(key), self._silence()
        condition = {} if overwrite else {"if_none_match": "*"}
        if sum(map(len, views)) <= _BLOCK_BYTES:
            last = blob.upload_blob(b"".join(views), overwrite=overwrite, validate_content=True, **self._once())
        else:
            blocks = []
            for piece in pieces(views, _BLOCK_BYTES):
                blocks.append(secrets.token_hex(16))
                self._send(blob.stage_block(blocks[-1], piece, validate_content=True, **self._once()), silence)
            last = blob.commit_block_list(blocks, validate_content=True, **condition, **self._once())
        try:
            self._send(last, silence)
        except Refusal as refusal:
            if overwrite or refusal.code not in ("BlobAlreadyExists", "ConditionNotMet"):
                raise
            return False
        return True

    def begin_upload(self, path: str, size: int) -> Upload:
        return _BlockUpload(self, path, size)

    def _remove(self, client: Any, key: str) -> None:
        with _unless_absent():
            self._send(client.delete_blob(key, **self._once()))

    def remove_folder(self, path: str) -> None:
        """An account with a hierarchical namespace goes on listing an empty folder. It refuses to delete a full one."""

        def request(client: Any) -> None:
            with _unless_absent():
                found = self._send(client.get_blob_client(key).get_blob_properties(**self._once()))
                if found.metadata.get("hdi_isfolder", "").lower() == "true":
                    self._remove(client, key)

        if key := self._key(path):
            with contextlib.suppress(StorageError):
                self._run("delete", path, request)

    def _once(self, verb: str = "") -> dict[str, Any]:
        """The client's own retries and request ids draw from the global random generator."""
        silence = self._silence(verb)
        return {
            "retry_total": 0,
            "client_request_id": str(uuid.uuid4()),
            "connection_timeout": min(10.0, silence),
            "read_timeout": silence,
        }

    def _send(self, request: Awaitable[R], seconds: float | None = None) -> R:
        try:
            return self._wait(request, seconds)
        except (exceptions.AzureError, *NETWORK_ERRORS) as error:
            if (getattr(error, "status_code", None) or 0) >= 300:
                raise _refusal(error) from error
            if isinstance(error, exceptions.ClientAuthenticationError):
                raise DriverError(f"no access token: {error}") from error
            raise OSError(self._one_line(error)) from None  # a traceback would show the request's SAS token


class _BlockUpload(Upload):
    def __init__(self, store: AzureStore, path: str, size: int) -> None:
        super().__init__(store.url_of(path), size)
        self._store, self._path = store, path
        self._blocks: list[str] = []

    def _send_part(self, part: bytes, offset: int) -> None:
        self._blocks.append(secrets.token_hex(16))
        self._call("stage_block", self._blocks[-1], part)

    def finish(self) -> None:
        self._call("commit_block_list", self._blocks)

    def abort(self) -> None:
        """Azure has no call for this. It drops uncommitted blocks after a week."""

    def _call(self, method: str, *arguments: Any) -> None:
        store = self._store

        def request(client: Any) -> None:
            call = getattr(client.get_blob_client(store._key(self._path)), method)
            store._send(call(*arguments, validate_content=True, **store._once()), store._silence())

        store._run("write", self._path, request)


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.code != "BlobNotFound":
            raise


def _refusal(error: Any) -> Refusal:
    code = getattr(error, "error_code", None) or error.response.headers.get("x-ms-error-code", "")
    code, message = getattr(code, "value", code), str(error.message).partition("\n")[0]
    refusal = Refusal(error.status_code, code, message if code else "")
    refusal.may_pass |= code in _PASSING_CODES or "contentMD5" in message  # the latter is Azurite's wording
    refusal.blames_credentials |= code == "AuthenticationFailed"
    refusal.blames_bucket = code == "ContainerNotFound"
    return refusal
