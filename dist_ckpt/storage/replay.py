"""The parts of a file, which their maker hands over once, for a write that may have to begin again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from xxhash import xxh3_64

from dist_ckpt.errors import StorageError


class Replay:
    """Keeps views, not copies. Each pass gives all `size` bytes as they first came, or else ends in an error."""

    def __init__(self, parts: Iterable[memoryview], size: int, url: str) -> None:
        self._rest, self._size, self._url = iter(parts), size, url
        self._seen: list[memoryview] = []
        self._hash = xxh3_64()

    def __iter__(self) -> Iterator[memoryview]:
        again = xxh3_64()
        for part in self._seen:
            again.update(part)
            yield part
        if again.digest() != self._hash.digest():
            raise StorageError(f"Cannot write {self._url} again after a failure: its data has changed in memory.")
        for part in self._rest:
            self._seen.append(part)
            self._hash.update(part)
            yield part
        if (count := sum(map(len, self._seen))) != self._size:
            raise StorageError(f"Cannot write {self._url}: its data has {count} bytes, not {self._size}.")

    def matches(self, blocks: Iterable[bytes]) -> bool:
        """After a whole pass: whether these are the same bytes."""
        other = xxh3_64()
        for block in blocks:
            other.update(block)
        return other.digest() == self._hash.digest()
