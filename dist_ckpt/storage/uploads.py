"""A file too large for memory, sent in parts, that nobody sees until it is finished."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from dist_ckpt.errors import StorageError
from dist_ckpt.storage.buffers import MIB, round_up

PART_BYTES = 8 * MIB
_MAX_PARTS = 10_000  # S3's limit, which is the lowest
ABORT_SECONDS = 20.0  # the store may be what has failed


class Upload(ABC):
    """A file that is already at the path stays as it is until `finish`. Each request has the store's deadline."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size = url, size

    def send(self, views: Iterable[memoryview]) -> None:
        """All of the file. The views are asked for outside any request, so their errors pass unchanged."""
        offset = 0
        for part in pieces(views, max(PART_BYTES, round_up(self._size // _MAX_PARTS + 1, MIB))):
            self._send_part(part, offset)
            offset += len(part)
        if offset != self._size:
            raise StorageError(f"Cannot write {self._url}: its data has {offset} bytes, not {self._size}.")

    @abstractmethod
    def _send_part(self, part: bytes, offset: int) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Give up what was sent."""


def pieces(views: Iterable[memoryview], size: int) -> Iterator[bytes]:
    """The bytes of the views in copies of `size`, and a shorter last one."""
    taken, room = [], size
    for view in views:
        while len(view):
            taken.append(view[:room])
            view, room = view[room:], room - len(taken[-1])
            if not room:
                yield b"".join(taken)
                taken, room = [], size
    if taken:
        yield b"".join(taken)
