"""Page-aligned buffers, kept for reuse because the first touch of a page is expensive."""

from __future__ import annotations

import contextlib
import mmap
import sys
import threading
from collections.abc import Iterator

KIB = 1024
MIB = 1024 * KIB
_MADV_WIPEONFORK = 18


def allocate(size: int) -> memoryview:
    """Untouched memory, in huge pages where the kernel offers them."""
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        # A forked DataLoader worker must not share these pages: the next write would then copy them all.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                pages.madvise(advice)
    return memoryview(pages)[:size]


def discard(memory: memoryview) -> None:
    """Give up the contents of an allocation. Its pages stay in place until the kernel needs them."""
    if isinstance(memory.obj, mmap.mmap):
        with contextlib.suppress(AttributeError, OSError):
            memory.obj.madvise(mmap.MADV_FREE)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def copy_bytes(target: memoryview, source: memoryview) -> None:
    if len(source) < 64 * KIB:
        target[:] = source
    else:
        import numpy as np  # it lets go of the GIL, and is too slow to import for `dist-ckpt list`

        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


class GrowingBuffer:
    """For one thread. It keeps the largest size that was asked for."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())

    def view(self, size: int) -> memoryview:
        if size > len(self._memory):
            self._memory = allocate(size + size // 16)
        return self._memory[:size]


class BufferPool:
    """Lends buffers of one size, at most `limit` at a time."""

    def __init__(self, size: int, limit: int = 64) -> None:
        self.size = size
        self._free: list[memoryview] = []
        self._slots = threading.Semaphore(limit)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[memoryview]:
        with self._slots:
            try:
                buffer = self._free.pop()
            except IndexError:
                buffer = allocate(self.size)
            yield buffer
            # Not reached after an error: a call that timed out may still be using the buffer.
            self._free.append(buffer)
