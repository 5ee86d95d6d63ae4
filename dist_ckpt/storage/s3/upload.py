"""One PUT: the server checks its checksum, and a connection that stops taking bytes is given up."""

from __future__ import annotations

import base64
import bisect
import hashlib
import io
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

from dist_ckpt.storage.network import StallWatch
from dist_ckpt.storage.s3.client import Client
from dist_ckpt.storage.s3.failures import Answer

# What servers say to a header that they do not know.
_REFUSALS = {"BadRequest", "InvalidArgument", "InvalidRequest", "MissingContentMD5", "SignatureDoesNotMatch"}


class Uploader:
    """Sends CRC32, which is the cheaper checksum, and MD5 to a server that has refused or ignored it."""

    def __init__(self, silence: float) -> None:
        self._silence = silence
        self._checks_crc32: bool | None = None  # until the server has shown it

    def checksum(self, views: Sequence[memoryview]) -> dict[str, str]:
        """Call it once for all tries, and not on the thread that serves the requests."""
        return md5_header(views) if self._checks_crc32 is False else _crc32(views)

    async def put(self, client: Client, views: Sequence[memoryview], checksum: dict[str, str], **request: Any) -> None:
        if "ChecksumAlgorithm" in client.options:  # the user's choice, which botocore computes
            await self.send(client, views, request)
            return
        if "ContentMD5" in checksum or self._checks_crc32:
            await self.send(client, views, request | checksum)
            return
        try:
            if "ChecksumCRC32" in await self.send(client, views, request | checksum):  # a server that checks says so
                self._checks_crc32 = True
                return
            self._checks_crc32 = False
        except Exception as error:
            answer = Answer.of(error)
            if answer.code not in _REFUSALS and answer.status != 501:
                raise
        await self.send(client, views, request | md5_header(views))
        self._checks_crc32 = False

    async def send(
        self, client: Client, views: Sequence[memoryview], request: dict[str, Any], method: str = "put_object"
    ) -> Any:
        watch = StallWatch(self._silence)
        body = _Body(views, watch)
        return await watch.over(client.call(method, Body=body, ContentLength=body.size, **request))


def _crc32(views: Sequence[memoryview]) -> dict[str, str]:
    value = 0
    for view in views:
        value = zlib.crc32(view, value)
    return {"ChecksumCRC32": base64.b64encode(value.to_bytes(4, "big")).decode()}


def md5_header(views: Sequence[memoryview]) -> dict[str, str]:
    digest = hashlib.md5(usedforsecurity=False)
    for view in views:
        digest.update(view)
    return {"ContentMD5": base64.b64encode(digest.digest()).decode()}


class _Body(io.RawIOBase):
    """A seekable request body over memory that is not ours to copy whole."""

    def __init__(self, views: Sequence[memoryview], watch: StallWatch) -> None:
        self._views, self._watch = views, watch
        self._starts = [0, *itertools.accumulate(map(len, views))]
        self._position = 0
        self.size = self._starts[-1]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        self._watch.note_progress()
        end = self.size if size is None or size < 0 else min(self._position + size, self.size)
        pieces = []
        while self._position < end:
            index = bisect.bisect_right(self._starts, self._position) - 1
            start = self._starts[index]
            pieces.append(self._views[index][self._position - start : end - start])
            self._position += len(pieces[-1])
        return b"".join(pieces)
