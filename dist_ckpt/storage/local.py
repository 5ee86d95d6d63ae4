"""A folder on a local or network filesystem."""

from __future__ import annotations

import contextlib
import copy
import errno
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from dist_ckpt.storage import file_io, mounts
from dist_ckpt.storage.base import Store, list_twice
from dist_ckpt.storage.buffers import MIB, BufferPool
from dist_ckpt.storage.open_files import OpenFiles

T = TypeVar("T")
R = TypeVar("R")

_BATCH = 32
_DIRECT_FROM = MIB
_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{12}\.tmp")


def final_name(name: str) -> str:
    """The name that a leftover temporary file was meant to get; any other name is returned as it is."""
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else name


class LocalStore(Store):
    """Files appear whole or not at all: each is written beside its target, flushed, then renamed or linked."""

    def __init__(self, root: str, deadline: float) -> None:
        super().__init__("", root, deadline)
        self._aligned = BufferPool(8 * MIB + 2 * file_io.SECTOR)
        self._held: Mapping[str, int] = {}  # descriptors, by full path

    def is_local(self) -> bool:
        return self._bounded("read", "", lambda: mounts.is_own_disk(self.root))

    @contextlib.contextmanager
    def holding(self, paths: Collection[str]) -> Iterator[Store]:
        with contextlib.closing(OpenFiles()) as files:
            if self.is_local():  # elsewhere an open file either vanishes all the same, or keeps its folder from going
                self._bounded("read", "", lambda: files.open([self._full(path) for path in paths]))
            view = copy.copy(self)
            view._held = files.descriptors
            yield view

    def names(self, path: str = "") -> list[str]:
        return self._bounded("list", path, lambda: list_twice(lambda: os.listdir(self._full(path)), []))

    def sizes(self, path: str = "") -> dict[str, int]:
        def call() -> dict[str, int]:
            found = {}
            with os.scandir(self._full(path)) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        if entry.is_file():
                            found[entry.name] = entry.stat().st_size
            return found

        return self._bounded("list", path, lambda: list_twice(call, {}))

    def read(self, path: str, limit: int) -> bytes:
        def call() -> bytes:
            with _open_to_read(self._full(path)) as fd, open(fd, "rb", buffering=0, closefd=False) as file:
                self._check_size(path, os.fstat(fd).st_size, limit)
                return file.readall()

        return self._bounded("read", path, call)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """In batches, since handing each read to a thread would cost more than the read."""

        def batch(start: int) -> list[R]:
            return self._bounded("read", "", lambda: [function(item) for item in items[start : start + _BATCH]])

        return [result for results in super().map(batch, range(0, len(items), _BATCH)) for result in results]

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        def read(fd: int) -> int:
            count = 0 if self._fills_cache else min(os.fstat(fd).st_size - offset, sum(map(len, buffers)))
            if count < _DIRECT_FROM or file_io.is_cached(fd, offset, count):
                file_io.read_vector(fd, offset, list(buffers))
            else:
                with self._aligned.borrow() as buffer:
                    file_io.read_through(fd, offset, buffers, buffer)
            return os.fstat(fd).st_size

        def call() -> int:
            if (held := self._held.get(self._full(path))) is not None:
                return read(held)
            with _open_to_read(self._full(path)) as fd:
                return read(fd)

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
                    if error.errno not in file_io.UNSUPPORTED | {errno.EPERM}:
                        raise
                    # No hard links here. The file is still whole, but two racing jobs can both win.
                    if os.path.lexists(target):
                        return False
                    os.replace(temporary, target)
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
                        file_io.write_through(fd, parts, size, buffer)
                else:
                    file_io.write_all(fd, memoryview(b"".join(parts)))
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


def _sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in file_io.UNSUPPORTED:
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
