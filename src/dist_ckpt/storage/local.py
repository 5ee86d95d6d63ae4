"""A folder on a local or network filesystem."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence

from dist_ckpt.storage.base import Store
from dist_ckpt.storage.memory import MIB, BufferPool, copy_bytes, round_up

_SECTOR = 4096
_DIRECT_FROM = MIB
_MAX_BUFFERS_PER_READ = 1024  # IOV_MAX
_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}
_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{12}\.tmp")


def final_name(name: str) -> str:
    """The name that a leftover temporary file was meant to get; any other name is returned as it is."""
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else name


class LocalStore(Store):
    """Files appear whole or not at all: each is written beside its target, flushed, then renamed or linked."""

    def __init__(self, root: str, deadline: float) -> None:
        super().__init__("", root, deadline)
        self._aligned = BufferPool(8 * MIB)

    def names(self, path: str = "") -> list[str]:
        def call() -> list[str]:
            try:
                return os.listdir(self._full(path))
            except FileNotFoundError:
                return []

        return self._bounded("list", path, call)

    def sizes(self, path: str = "") -> dict[str, int]:
        def call() -> dict[str, int]:
            found = {}
            with contextlib.suppress(FileNotFoundError), os.scandir(self._full(path)) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        if entry.is_file():
                            found[entry.name] = entry.stat().st_size
            return found

        return self._bounded("list", path, call)

    def read(self, path: str, limit: int) -> bytes:
        def call() -> bytes:
            with _open_to_read(self._full(path)) as fd, open(fd, "rb", buffering=0, closefd=False) as file:
                self._check_size(path, os.fstat(fd).st_size, limit)
                return file.readall()

        return self._bounded("read", path, call)

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        def call() -> int:
            with _open_to_read(self._full(path)) as fd:
                _read_vector(fd, offset, list(buffers))
                return os.fstat(fd).st_size

        return self._bounded("read", path, call)

    def write(self, path: str, parts: Iterable[memoryview], size: int) -> None:
        def call() -> None:
            with self._temporary(path, parts, size) as temporary:
                os.replace(temporary, self._full(path))

        self._bounded("write", path, call)

    def _create(self, path: str, data: bytes) -> bool:
        target = self._full(path)

        def call() -> bool:
            with self._temporary(path, [memoryview(data)], len(data)) as temporary:
                try:
                    os.link(temporary, target)
                except FileExistsError:
                    return False
                except OSError as error:
                    if error.errno not in _UNSUPPORTED | {errno.EPERM}:
                        raise
                    # No hard links here. The file is still whole, but two racing jobs can both win.
                    if os.path.lexists(target):
                        return False
                    os.replace(temporary, target)
            _sync_folder(os.path.dirname(target))
            return True

        return self._bounded("create", path, call)

    def honours_create(self, path: str, data: bytes) -> bool:
        def call() -> bool:
            probe = _beside(self._full(path))
            try:
                os.link(self._full(path), probe)
            except OSError:
                return False
            os.unlink(probe)
            return True

        return self._bounded("create", path, call)

    def sync(self, path: str = "") -> None:
        self._bounded("flush", path, lambda: _sync_folder(self._full(path)))

    def delete(self, path: str) -> None:
        self._bounded("delete", path, lambda: _unlink(self._full(path)))

    def remove_folder(self, path: str) -> None:
        def call() -> None:
            with contextlib.suppress(OSError):
                os.rmdir(self._full(path))

        self._bounded("delete", path, call)

    def remove_link(self, path: str) -> bool:
        is_link = self._bounded("delete", path, lambda: os.path.islink(self._full(path)))
        if is_link:
            self.delete(path)
        return is_link

    @contextlib.contextmanager
    def _temporary(self, path: str, parts: Iterable[memoryview], size: int) -> Iterator[str]:
        temporary = _beside(self._full(path))
        _make_folders(os.path.dirname(temporary))
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            try:
                if size >= _DIRECT_FROM:
                    with self._aligned.borrow() as buffer:
                        _write_through(fd, parts, size, buffer)
                else:
                    _write_all(fd, memoryview(b"".join(parts)))
                os.fsync(fd)
            finally:
                os.close(fd)
            yield temporary
        finally:
            _unlink(temporary)


def _beside(target: str) -> str:
    folder, name = os.path.split(target)
    return os.path.join(folder, f".{name}.{secrets.token_hex(6)}.tmp")


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@contextlib.contextmanager
def _open_to_read(path: str) -> Iterator[int]:
    try:
        fd = os.open(path, os.O_RDONLY)
    except NotADirectoryError as error:
        raise FileNotFoundError(path) from error
    try:
        yield fd
    finally:
        os.close(fd)


def _read_vector(fd: int, offset: int, buffers: list[memoryview]) -> None:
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


def _write_all(fd: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except OSError as error:
            # Some mounts accept O_DIRECT and then refuse the write.
            if error.errno != errno.EINVAL or not _set_direct(fd, False):
                raise


def _write_through(fd: int, parts: Iterable[memoryview], size: int, buffer: memoryview) -> None:
    """Write with direct I/O, which needs aligned memory and whole sectors."""
    # Only after O_DIRECT is set: where the filesystem cannot preallocate, glibc writes to every block instead,
    # and with O_DIRECT that fails at once.
    if _set_direct(fd, True):
        try:
            os.posix_fallocate(fd, 0, round_up(size, _SECTOR))
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    used = 0
    for part in parts:
        while part:
            count = min(len(part), len(buffer) - used)
            copy_bytes(buffer[used : used + count], part[:count])
            part, used = part[count:], used + count
            if used == len(buffer):
                _write_all(fd, buffer)
                used = 0
    _write_all(fd, buffer[: round_up(used, _SECTOR)])
    os.ftruncate(fd, size)


def _sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(fd)


def _make_folders(path: str) -> None:
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    _make_folders(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
    _sync_folder(parent)
