"""A folder on a local or network filesystem."""

from __future__ import annotations

import contextlib
import copy
import errno
import functools
import os
import re
import secrets
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from dist_ckpt.errors import StorageError
from dist_ckpt.storage import file_calls, file_io, mount_errors, mounts
from dist_ckpt.storage.base import Link, Store, list_twice
from dist_ckpt.storage.buffers import MIB, BufferPool
from dist_ckpt.storage.open_files import OpenFiles
from dist_ckpt.storage.replay import Replay
from dist_ckpt.storage.retries import Outlook
from dist_ckpt.storage.trial import Trial

T = TypeVar("T")
R = TypeVar("R")

_BATCH = 32
_DIRECT_FROM = MIB
_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{12}\.tmp")
# What NFS, FUSE and SMB call a deleted file for as long as some process has it open.
_DELETED = re.compile(r"\.(nfs|fuse_hidden|smbdelete|__smb)[0-9A-Fa-f.]{4,}")


def final_name(name: str) -> str:
    """The name that a leftover temporary file was meant to get; any other name is returned as it is."""
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else name


class LocalStore(Store):
    """Files appear whole or not at all: each is written beside its target, flushed, then renamed or linked.

    On a network mount any call may fail before or after it has taken effect, so each try must be safe to repeat.
    """

    def __init__(self, root: str, deadline: float) -> None:
        super().__init__("", root, deadline)
        self._aligned = BufferPool(8 * MIB + 2 * file_io.SECTOR)
        self._held: Mapping[str, int] = {}  # descriptors, by full path
        self._watch = mounts.MountWatch(root)
        self._trial = Trial()
        self._lingering: set[str] = set()  # folders that only deleted files have kept from going

    def is_local(self) -> bool:
        return self._bounded("read", "", lambda: mounts.is_own_disk(self.root))

    def advice(self) -> str:
        """What to use in place of this folder, if its mount falls short."""
        return self._bounded("read", "", lambda: mounts.Mount.of(self.root).advice(self.root))

    @contextlib.contextmanager
    def holding(self, paths: Collection[str]) -> Iterator[Store]:
        with contextlib.closing(OpenFiles()) as files:
            if self.is_local():  # elsewhere an open file either vanishes all the same, or keeps its folder from going
                self._bounded("read", "", lambda: files.open([self._full(path) for path in paths]))
            view = copy.copy(self)
            view._held = files.descriptors
            yield view

    def names(self, path: str = "") -> list[str]:
        return self._bounded("list", path, lambda: _names(self._full(path)))

    def sizes(self, path: str = "") -> dict[str, int]:
        return {name: link.size for name, link in self.links(path).items()}

    def links(self, path: str = "") -> dict[str, Link]:
        def call() -> dict[str, Link]:
            folder = self._full(path)
            found = {name: file_calls.status(os.path.join(folder, name)) for name in _names(folder)}
            files = {name: one for name, one in found.items() if one and stat.S_ISREG(one.st_mode)}
            return {name: Link((one.st_dev, one.st_ino), one.st_nlink, one.st_size) for name, one in files.items()}

        return self._bounded("list", path, call)

    def read(self, path: str, limit: int) -> bytes:
        def call() -> bytes:
            with file_calls.reading(self._full(path)) as fd:
                self._check_size(path, size := os.fstat(fd).st_size, limit)
                return file_io.read_all(fd, size)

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

        held = [fd] if (fd := self._held.get(self._full(path))) is not None else []

        def call() -> int:
            if held:
                return read(held.pop())  # a descriptor that has gone stale stays so
            with file_calls.reading(self._full(path)) as fd:
                return read(fd)

        return self._bounded("read", path, call)

    def write(self, path: str, parts: Iterable[memoryview], size: int) -> None:
        target, replay = self._full(path), Replay(parts, size, self.url_of(path))

        def call() -> None:
            with self._temporary(path, replay, size) as temporary:
                try:
                    os.replace(temporary, target)
                except FileNotFoundError:  # also the answer to a rename that was sent twice
                    with file_calls.reading(target) as fd:
                        if not replay.matches(iter(lambda: os.read(fd, MIB), b"")):
                            raise

        self._bounded("write", path, call)

    def clone(self, origin: str, path: str) -> None:
        """A hard link. No file is ever changed in place, so that is as good as a copy."""

        def call() -> None:
            self.prepare(path)
            with self._spare_name(path) as temporary:
                os.link(self._full(origin), temporary)
                os.replace(temporary, self._full(path))

        self._bounded("clone", origin, call)

    def move(self, source: str, path: str) -> None:
        """Rename a file that nobody else moves or deletes."""

        def call() -> None:
            try:
                os.replace(self._full(source), self._full(path))
            except FileNotFoundError:
                os.stat(self._full(path))  # an earlier try has done it

        self._bounded("write", path, call)

    def _create(self, path: str, data: bytes) -> bool:
        """A link or rename that was sent twice reports a failure, which `create` settles by reading back."""
        target = self._full(path)

        def call() -> bool:
            with self._temporary(path, [memoryview(data)], len(data)) as temporary:
                try:
                    os.link(temporary, target)
                except FileExistsError:
                    return False
                except OSError as error:
                    if error.errno not in mount_errors.REFUSED:
                        raise
                    # No hard links here. The file is still whole, but two racing jobs can both win.
                    if file_calls.status(target, follow=False):
                        return False
                    os.replace(temporary, target)
            return True

        return self._bounded("create", path, call)

    def honours_create(self, path: str, data: bytes) -> bool:
        def call() -> bool:
            with self._spare_name(path) as probe:
                try:
                    os.link(self._full(path), probe)
                except OSError as error:
                    if self._outlook(error) is not Outlook.FINAL:
                        raise
                    return error.errno == errno.EEXIST  # the name is new, so the link was sent twice
            return True

        return self._bounded("create", path, call)

    def sync(self, path: str = "") -> None:
        self._flush("flush", path, self._full(path))

    def delete(self, path: str) -> None:
        self._bounded("delete", path, lambda: file_calls.unlink(self._full(path)))

    def remove_folder(self, path: str) -> None:
        def call() -> None:
            for folder in (*self._lingering.copy(), self._full(path)):
                if self._remove_empty(folder) == errno.ENOTEMPTY and not _names(folder):
                    self._lingering.add(folder)
                else:
                    self._lingering.discard(folder)

        self._bounded("delete", path, call)

    def remove_link(self, path: str) -> bool:
        found = self._bounded("delete", path, lambda: file_calls.status(self._full(path), follow=False))
        is_link = found is not None and stat.S_ISLNK(found.st_mode)
        if is_link:
            self.delete(path)
        return is_link

    def prepare(self, path: str, advice: str = "") -> None:
        """Make the folder of a file that is to be written. The first time, refuse a mount that cannot commit."""
        target = self._full(path)
        made: list[str] = []

        def find_flaw() -> str:
            # Mountpoint gets no trial, since by default it would not let the trial's file be deleted.
            if not self._trial.is_passed and mounts.Mount.of(self.root).is_mountpoint_for_s3:
                return "is Mountpoint for Amazon S3, which has no hard links and as a rule cannot rename a file"
            self._make_folders(path, os.path.dirname(target), made)
            return "" if self._trial.is_passed else self._trial.run(_beside(target), _beside(target))

        if flaw := self._bounded("write", path, find_flaw):
            for folder in reversed(made):
                self._bounded("write", path, functools.partial(self._remove_empty, folder))
            raise StorageError(f"Cannot write to {self.url} safely: its filesystem {flaw}. {advice or self.advice()}")

    def _bounded(self, verb: str, path: str, call: Callable[[], R]) -> R:
        def attached() -> R:
            self._watch.require_attached()
            try:
                result = call()
            except OSError:  # not the library's errors: those are final, as that of a failed flush must be
                self._watch.require_attached()
                raise
            self._watch.require_attached()
            return result

        return super()._bounded(verb, path, attached)

    def _outlook(self, error: Exception) -> Outlook:
        return mount_errors.outlook(error, self.root)

    def _explain(self, verb: str, path: str, error: Exception) -> StorageError:
        failure = super()._explain(verb, path, error)
        if getattr(error, "errno", None) in (errno.ESTALE, errno.ENOTCONN):
            failure.args = (f"{failure} If this lasts, the filesystem must be mounted again.",)
        return failure

    @contextlib.contextmanager
    def _temporary(self, path: str, parts: Iterable[memoryview], size: int) -> Iterator[str]:
        """Each try has a new file: after a failed flush or close, nothing is known of what the old one holds."""
        self.prepare(path)
        with self._spare_name(path) as temporary:
            with self._creating(temporary, self._full(path), size) as fd:
                if size >= _DIRECT_FROM:
                    with self._aligned.borrow() as buffer:
                        file_io.write_through(fd, parts, size, buffer)
                else:
                    file_io.write_all(fd, memoryview(b"".join(map(bytes, parts))))
                os.fsync(fd)
            yield temporary

    def _creating(self, temporary: str, target: str, size: int) -> contextlib.AbstractContextManager[int]:
        return file_calls.creating(temporary)

    @contextlib.contextmanager
    def _spare_name(self, path: str) -> Iterator[str]:
        """A new name beside a file. What cannot be removed from there afterwards goes when its checkpoint does."""
        spare = _beside(self._full(path))
        try:
            yield spare
        finally:
            with contextlib.suppress(StorageError):
                self._bounded("delete", path, lambda: file_calls.unlink(spare))

    def _make_folders(self, path: str, folder: str, made: list[str]) -> None:
        """Each step is retried by itself, since a fresh start would find the folder and not flush its name."""
        if file_calls.status(folder):
            return
        self._make_folders(path, os.path.dirname(folder), made)
        self._bounded("write", path, lambda: file_calls.make_folder(folder))
        made.append(folder)
        self._flush("write", path, os.path.dirname(folder))

    def _flush(self, verb: str, path: str, folder: str) -> None:
        def call() -> None:
            with file_calls.reading(folder) as fd:
                try:
                    os.fsync(fd)
                except OSError as error:
                    if error.errno in mount_errors.NOT_NOW:
                        raise
                    # Names may have been lost, and a second flush would succeed with nothing done.
                    if error.errno not in mount_errors.UNSUPPORTED:
                        raise self._explain(verb, path, error) from error

        self._bounded(verb, path, call)

    def _remove_empty(self, folder: str) -> int | None:
        """Returns the error number that says why it is still there, if it is."""
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno != errno.EBUSY and self._outlook(error) is not Outlook.FINAL:  # a mount point stays busy
                raise
            return error.errno
        return None


def _beside(target: str) -> str:
    folder, name = os.path.split(target)
    return os.path.join(folder, f".{name}.{secrets.token_hex(6)}.tmp")


def _names(folder: str) -> list[str]:
    names: list[str] = list_twice(lambda: os.listdir(folder), [])
    return [name for name in names if not _DELETED.fullmatch(name)]
