"""Google Cloud Storage, through its JSON API and gcsfs's session."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import hashlib
import json
import re
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast
from urllib.parse import quote

import aiohttp
from gcsfs.core import GCSFileSystem

from dist_ckpt.errors import StorageError, UsageError
from dist_ckpt.storage.buffers import KIB, MIB
from dist_ckpt.storage.clouds.store import CloudStore, Refusal, StrangeReply
from dist_ckpt.storage.driven import DriverError
from dist_ckpt.storage.network import StallWatch
from dist_ckpt.storage.uploads import ABORT_SECONDS, Upload, pieces
from dist_ckpt.storage.urls import Url

_PASSING_REASON = re.compile("RateLimit|backendError|internalError", re.IGNORECASE)
_UPLOAD_UNIT = 256 * KIB  # all requests of a resumable upload but the last carry a multiple of it
_INCOMPLETE = 308  # its answer to those, which is no redirect
_LISTED_FIELDS = "kind,nextPageToken,prefixes,items(name,size)"


class _Reply(NamedTuple):
    headers: Mapping[str, str]
    body: bytes

    def resource(self, kind: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(found := json.loads(self.body), dict) and found.get("kind") == kind:
                return found
        raise StrangeReply


class GcsStore(CloudStore[Any]):
    def __init__(self, url: Url, options: Mapping[str, Any], deadline: float) -> None:
        if not url.authority:  # gcsfs accepts a third slash
            bucket, slash, path = url.path.lstrip("/").partition("/")
            url = dataclasses.replace(url, authority=bucket, path=slash + path)
        if not re.fullmatch(r"[\w.-]+", url.authority):
            raise UsageError(
                "A GCS location starts with a bucket's name: gs://bucket/run. "
                "The server's address and the credentials go in the storage options endpoint_url and token."
            )
        super().__init__(url, options, deadline)

    def _connect(self) -> Any:
        # This is not the package's default class, which opens a gRPC channel and asks for the bucket's metadata.
        return GCSFileSystem(**{**self._options.get(self._url.protocol, {}), **self._options})

    def _list(self, client: Any, prefix: str) -> Iterator[tuple[str, int | None]]:
        for page in self._pages(client, prefix=prefix, delimiter="/"):
            yield from ((folder, None) for folder in page.get("prefixes", ()))
            yield from ((item["name"], int(item["size"])) for item in page.get("items", ()))

    def _get(self, client: Any, key: str, offset: int, length: int, limit: float) -> tuple[int, bytes]:
        span = {"Range": f"bytes={offset}-{offset + length - 1}"}
        with self._telling_absence(client, key):
            try:
                reply = self._send(client, "GET", self._address(client, key), {"alt": "media"}, span, limit=limit)
            except Refusal as refusal:
                if refusal.status != 416:
                    raise
                found = self._send(client, "GET", self._address(client, key), {}).resource("storage#object")
                return int(found["size"]), b""
        size, first = _size(reply.headers), f"bytes {offset}-"
        if size is None and "x-goog-generation" in reply.headers:  # the whole object came
            return len(reply.body), reply.body[offset : offset + length]
        if size is None or (offset < size and not reply.headers["Content-Range"].startswith(first)):
            raise StrangeReply
        return size, reply.body

    def _put(self, client: Any, key: str, views: Sequence[memoryview], *, overwrite: bool) -> bool:
        digest = hashlib.md5(usedforsecurity=False)
        for view in views:
            digest.update(view)
        md5, boundary = base64.b64encode(digest.digest()).decode(), secrets.token_hex(16)
        head = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps({'name': key, 'md5Hash': md5})}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        )
        body = [memoryview(head.encode()), *views, memoryview(f"\r\n--{boundary}--\r\n".encode())]
        headers = {
            "Content-Type": f"multipart/related; boundary={boundary}",
            "Content-Length": str(sum(map(len, body))),
        }
        address = self._upload_address(client)
        query = {"uploadType": "multipart"} | ({} if overwrite else {"ifGenerationMatch": "0"})
        try:
            self._send(client, "POST", address, query, headers, body).resource("storage#object")
        except Refusal as refusal:
            if refusal.status == 412 and not overwrite:
                return False
            refusal.blames_bucket = refusal.status == 404
            raise
        return True

    def begin_upload(self, path: str, size: int) -> Upload:
        return _ResumableUpload(self, path, size)

    def _upload_address(self, client: Any) -> str:
        return f"{client.base.removesuffix('storage/v1/')}upload/storage/v1/b/{self._url.authority}/o"

    def _remove(self, client: Any, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._telling_absence(client, key):
            self._send(client, "DELETE", self._address(client, key), {})

    @contextlib.contextmanager
    def _telling_absence(self, client: Any, key: str) -> Iterator[None]:
        """A missing bucket and a gateway that has lost its route say 404 too, so a listing settles any doubt."""
        try:
            yield
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            if "No such object" not in str(refusal):
                keys = (item["name"] for page in self._pages(client, prefix=key) for item in page.get("items", ()))
                if next(keys, None) == key:
                    raise StrangeReply from refusal
            raise FileNotFoundError(key) from refusal

    def _pages(self, client: Any, **query: str) -> Iterator[dict[str, Any]]:
        query, silence = query | {"fields": _LISTED_FIELDS}, self._silence("list")
        while True:
            try:
                page = self._send(client, "GET", self._address(client), query, silence=silence)
            except Refusal as refusal:
                refusal.blames_bucket = refusal.status == 404
                raise
            yield (found := page.resource("storage#objects"))
            if not found.get("nextPageToken"):
                return
            query["pageToken"] = found["nextPageToken"]

    def _address(self, client: Any, key: str | None = None) -> str:
        return f"{client.base}b/{self._url.authority}/o" + ("" if key is None else f"/{quote(key, safe='')}")

    def _send(
        self,
        client: Any,
        method: str,
        address: str,
        query: Mapping[str, str],
        headers: Mapping[str, str] | None = None,
        body: Sequence[memoryview] = (),
        *,
        limit: float = float("inf"),
        silence: float | None = None,
    ) -> _Reply:
        signed, silence = dict(headers or {}), silence or self._silence()
        try:
            client.credentials.apply(signed)  # here and not on the event loop, as renewing a token blocks
        except Exception as error:
            self._connection.client = None
            raise DriverError(f"no access token: {self._one_line(error.__cause__ or error)}") from error
        if payer := client.requester_pays:
            query = {**query, "userProject": payer if isinstance(payer, str) else client.project}
        timeout = aiohttp.ClientTimeout(sock_connect=min(10.0, silence), sock_read=silence)
        watch = StallWatch(silence)

        async def chunks() -> AsyncIterator[bytes]:
            for piece in pieces(body, MIB):
                watch.note_progress()
                yield piece

        async def request() -> _Reply:
            session = await client._set_session()  # fsspec's documented way to it, with the user's session_kwargs
            data = chunks() if body else None
            async with session.request(
                method,
                address,
                params=query,
                headers=signed,
                data=data,
                timeout=timeout,
                allow_redirects=method != "PUT",
            ) as reply:
                if reply.status >= 300 and not (reply.status == _INCOMPLETE and method == "PUT"):
                    raise _refusal(reply.status, await reply.read())
                return _Reply(reply.headers, b"" if (_size(reply.headers) or 0) > limit else await reply.read())

        try:
            return self._wait(watch.over(request()) if body else request())
        except Refusal as refusal:
            # gcsfs goes on anonymously if it finds no credentials, as when their source is busy for a moment.
            if refusal.status == 401 and client.credentials.token is None and client.credentials.credentials is None:
                self._connection.client = None
                raise DriverError(f"no credentials were found, and the server answered {refusal}") from refusal
            raise


class _ResumableUpload(Upload):
    """The object appears with its last byte, so the last few are kept back until `finish`."""

    def __init__(self, store: GcsStore, path: str, size: int) -> None:
        super().__init__(store.url_of(path), size)
        self._store, self._path = store, path
        self._tail_start, self._tail = (size - 1) // _UPLOAD_UNIT * _UPLOAD_UNIT, b""
        self._md5 = hashlib.md5(usedforsecurity=False)
        self._session = store._run("write", path, self._open)

    def _open(self, client: Any) -> str:
        store, body = self._store, json.dumps({"name": self._store._key(self._path)}).encode()
        headers = {
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
            "X-Upload-Content-Type": "application/octet-stream",
        }
        query = {"uploadType": "resumable"}
        reply = store._send(client, "POST", store._upload_address(client), query, headers, [memoryview(body)])
        if "Location" not in reply.headers:
            raise StrangeReply
        return reply.headers["Location"]

    def _send_part(self, part: bytes, offset: int) -> None:
        self._md5.update(part)
        now, self._tail = memoryview(part)[: self._tail_start - offset], part[self._tail_start - offset :]

        is_repeat = False

        def request(client: Any) -> None:
            nonlocal is_repeat
            asks, is_repeat, kept = is_repeat, True, offset
            if asks:  # some or all of an earlier try may have arrived
                headers = {"Content-Range": f"bytes */{self._size}"}
                kept = max(offset, _received(self._store._send(client, "PUT", self._session, {}, headers)))
            end = offset + len(now)
            if kept < end and _received(self._put(client, now[kept - offset :], kept, {})) != end:
                raise OSError("the server kept only some of the bytes")

        if now:
            self._store._run("write", self._path, request)

    def finish(self) -> None:
        checksum = {"X-Goog-Hash": f"md5={base64.b64encode(self._md5.digest()).decode()}"}

        def request(client: Any) -> None:
            self._put(client, memoryview(self._tail), self._tail_start, checksum).resource("storage#object")

        self._store._run("write", self._path, request)

    def abort(self) -> None:
        store = cast(GcsStore, self._store.with_deadline(ABORT_SECONDS))
        with contextlib.suppress(StorageError):  # success is the status 499, and a session expires in a week anyway
            store._run("delete", self._path, lambda client: store._send(client, "DELETE", self._session, {}))

    def _put(self, client: Any, data: memoryview, offset: int, headers: dict[str, str]) -> _Reply:
        span = {"Content-Range": f"bytes {offset}-{offset + len(data) - 1}/{self._size}"}
        headers = {**headers, **span, "Content-Length": str(len(data))}
        return self._store._send(client, "PUT", self._session, {}, headers, [data])


def _received(reply: _Reply) -> int:
    last = reply.headers.get("Range", "").rpartition("-")[2]
    return int(last) + 1 if last.isdecimal() else 0


def _size(headers: Mapping[str, str]) -> int | None:
    total = headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdecimal() else None


def _refusal(status: int, body: bytes) -> Refusal:
    reason, message = "", body.decode(errors="replace")  # a download's errors are plain text
    with contextlib.suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        message, reason = str(error["message"]), "error"
        reason = str(error["errors"][0]["reason"])
    refusal = Refusal(status, reason, "" if message.lstrip().startswith("<") else message)
    refusal.may_pass |= bool(_PASSING_REASON.search(reason)) or "match calculated" in message  # the checksum
    return refusal
