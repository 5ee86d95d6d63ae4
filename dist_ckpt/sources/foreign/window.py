"""A stored file, or a part of one, as a stream for parsers that read a little here and there."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import KIB, MIB

MAX_HEADER_BYTES = 1024 * MIB  # for all in a file that is not a tensor
_BLOCK = 2 * KIB  # holds the start or the end of one of DCP's archives


def read_at(folder: Store, name: str, offset: int, buffers: Sequence[memoryview], size: int | None = None) -> int:
    """Returns the size of the file, which must be `size` if that is given."""
    try:
        found = folder.read_into(name, offset, buffers)
    except MissingFileError:
        raise CorruptCheckpointError(f"{folder.url_of(name)} is missing. Copy or download it again.") from None
    if size not in (None, found):
        raise CorruptCheckpointError(
            f"{folder.url_of(name)} changed from {size} to {found} bytes while it was being read."
        )
    return found


class Window:
    """It never allocates more than the file has."""

    def __init__(self, folder: Store, name: str, file_size: int | None = None) -> None:
        self.folder, self.name, self.url = folder, name, folder.url_of(name)
        self._blocks: list[tuple[int, bytes]] = []  # the last few that were fetched, by their offsets in the file
        if file_size is None:
            head = bytearray(_BLOCK)
            file_size = read_at(folder, name, 0, [memoryview(head)])
            self._blocks.append((0, bytes(head[:file_size])))
        self.file_size, self.start, self.size, self._at = file_size, 0, file_size, 0

    def part(self, start: int, size: int) -> Window:
        if start < 0 or size < 0 or start + size > self.file_size:
            raise ValueError(f"it has {self.file_size} bytes, and should have data from {start} to {start + size}")
        other = Window(self.folder, self.name, self.file_size)
        other.start, other.size, other._blocks = start, size, self._blocks
        return other

    def fetch(self, at: int, count: int, ahead: int = 0) -> bytes:
        """Exactly these bytes. Up to `ahead` more are kept for later calls."""
        if at < 0 or count < 0 or at + count > self.size:
            raise ValueError(f"it ends at byte {self.start + self.size}, and should reach {self.start + at + count}")
        if count > MAX_HEADER_BYTES:
            raise ValueError(f"it has a header or value of {count} bytes, past the limit of {MAX_HEADER_BYTES}")
        first = self.start + at
        for offset, block in list(self._blocks):
            if offset <= first and first + count <= offset + len(block):
                return block[first - offset : first - offset + count]
        last = min(first + count + ahead, self.start + self.size)
        offset = max(self.start, min(first, last - ahead))  # an archive is read from its end backwards
        data = bytearray(last - offset)
        if data:
            read_at(self.folder, self.name, offset, [memoryview(data)], self.file_size)
        self._blocks[:] = [(offset, block := bytes(data)), *self._blocks[:2]]
        return block[first - offset : first - offset + count]

    def read(self, count: int = -1) -> bytes:
        left = max(0, self.size - self._at)
        if count > max(left, _BLOCK):
            raise ValueError(f"it has {left} bytes left where it should have {count}")
        data = self.fetch(min(self._at, self.size), left if count < 0 else min(count, left), _BLOCK)
        self._at += len(data)
        return data

    def readline(self) -> bytes:
        line, end, _ = self.fetch(self._at, min(256, self.size - self._at), _BLOCK).partition(b"\n")
        return self.read(len(line + end))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self.size)[whence])
        return self._at

    def tell(self) -> int:
        return self._at

    def seekable(self) -> bool:
        return True
