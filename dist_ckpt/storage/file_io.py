"""Bulk reads and writes on an open file, with direct I/O where the filesystem takes it."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Iterable, Sequence

from dist_ckpt.storage.base import fill
from dist_ckpt.storage.buffers import copy_bytes, round_up
from dist_ckpt.storage.mount_errors import FULL

SECTOR = 4096
_MAX_BUFFERS_PER_READ = 1024  # IOV_MAX
_libc = ctypes.CDLL(None, use_errno=True)


def is_cached(fd: int, offset: int, size: int) -> bool:
    """Whether most of a range is in the page cache. True where that cannot be told."""
    import numpy as np  # too slow to import for `dist-ckpt list`

    start = offset // mmap.ALLOCATIONGRANULARITY * mmap.ALLOCATIONGRANULARITY
    try:
        with mmap.mmap(fd, offset + size - start, prot=mmap.PROT_READ, offset=start) as pages:
            address = np.frombuffer(pages, np.uint8).ctypes.data
            resident = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
            if _libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(pages)), resident):
                return True
    except (OSError, ValueError):
        return True
    return 2 * resident.raw.count(0) < len(resident)


def read_all(fd: int, size: int) -> bytes:
    """`size` is a guess, since a mount may have cached it. Python's `readall` would take EAGAIN for the file's end."""
    return b"".join(iter(lambda: os.read(fd, max(size, 16 * SECTOR)), b""))


def read_through(fd: int, offset: int, buffers: Sequence[memoryview], aligned: memoryview) -> None:
    """Like `read_vector`, with direct I/O."""
    if _set_direct(fd, True):
        try:
            while buffers:
                skip = offset % SECTOR
                window = aligned[: round_up(skip + sum(map(len, buffers)), SECTOR)]
                count = os.preadv(fd, [window], offset - skip)
                buffers, offset = fill(buffers, window[skip:count]), max(offset, offset - skip + count)
                if count < len(window):
                    break
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        _set_direct(fd, False)
    read_vector(fd, offset, list(buffers))


def read_vector(fd: int, offset: int, buffers: list[memoryview]) -> None:
    index = 0
    while index < len(buffers):
        count = os.preadv(fd, buffers[index : index + _MAX_BUFFERS_PER_READ], offset)
        if count == 0:
            return
        offset += count
        while index < len(buffers) and count >= len(buffers[index]):
            count -= len(buffers[index])
            index += 1
        if count:
            buffers[index] = buffers[index][count:]


def _set_direct(fd: int, on: bool) -> bool:
    """Switch direct I/O where the filesystem allows it, and say whether anything changed."""
    direct = getattr(os, "O_DIRECT", 0)
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    wanted = flags | direct if on else flags & ~direct
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, wanted)
    except OSError:
        return False
    return wanted != flags


def write_all(fd: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except OSError as error:
            # Some mounts accept O_DIRECT and then refuse the write.
            if error.errno != errno.EINVAL or not _set_direct(fd, False):
                raise


def write_through(fd: int, parts: Iterable[memoryview], size: int, buffer: memoryview) -> None:
    """Write with direct I/O, which needs aligned memory and whole sectors."""
    is_reserved = _set_direct(fd, True) and _reserve(fd, round_up(size, SECTOR))
    used = 0
    for part in parts:
        while part:
            count = min(len(part), len(buffer) - used)
            copy_bytes(buffer[used : used + count], part[:count])
            part, used = part[count:], used + count
            if used == len(buffer):
                write_all(fd, buffer)
                used = 0
    if is_reserved:
        write_all(fd, buffer[: round_up(used, SECTOR)])
        os.ftruncate(fd, size)
    else:  # a mount that streams the file to a bucket cannot shorten it
        whole = used - used % SECTOR
        write_all(fd, buffer[:whole])
        _set_direct(fd, False)
        write_all(fd, buffer[whole:used])


def _reserve(fd: int, size: int) -> bool:
    """Preallocate where the filesystem can. Where it cannot, `os.posix_fallocate` would write to every block."""
    if sys.platform == "linux" and _libc.fallocate(fd, 0, ctypes.c_long(0), ctypes.c_long(size)) == 0:
        return True
    if sys.platform == "linux" and (code := ctypes.get_errno()) in FULL:
        raise OSError(code, os.strerror(code))
    return False  # any other trouble shows in the writes
