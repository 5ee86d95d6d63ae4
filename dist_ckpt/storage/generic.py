"""Any other fsspec filesystem. Its guarantees are the driver's."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import fsspec

from dist_ckpt.errors import StorageError
from dist_ckpt.storage.base import fill, list_twice
from dist_ckpt.storage.driven import DrivenStore, DriverError, Entries, spare_global_generator
from dist_ckpt.storage.retries import Outlook
from dist_ckpt.storage.uploads import ABORT_SECONDS, Upload
from dist_ckpt.storage.urls import SFTP_SCHEMES, Url

R = TypeVar("R")

_FINAL = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_LOST_CONNECTION = ("EOFError", "SSHException", "error_temp")  # by name, as paramiko may not be installed
_ONE_CALL_AT_A_TIME = (*SFTP_SCHEMES, "ftp")
_creating_in_memory = threading.Lock()


@dataclass
class _Connection:
    filesystem: Any
    base: str  # the driver's path for the URL's authority, with its slash
    pid: int = field(default_factory=os.getpid)
    has_bucket: bool = False


class FsspecStore(DrivenStore):
    """Uses only calls that take a path literally: `rm` and `cat` would expand `run[1]` as a pattern."""

    writers = 2  # each holds a copy of its file
    readers = 8

    def __init__(self, url: Url, options: Mapping[str, Any], deadline: float) -> None:
        super().__init__(url, options, deadline)
        self._idle: list[_Connection] = []  # shared by all views
        self._is_exclusive = url.protocol in _ONE_CALL_AT_A_TIME
        if self._is_exclusive:
            self.readers = 2  # servers limit how many may log in at once

    def read(self, path: str, limit: int) -> bytes:
        def call(filesystem: Any, file: str) -> bytes:
            self._check_size(path, filesystem.size(file), limit)
            return bytes(filesystem.cat_file(file))

        return self._run("read", path, call)

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        def call(filesystem: Any, file: str) -> tuple[int, bytes]:
            size = filesystem.size(file)
            end = min(size, offset + sum(map(len, buffers)))
            if offset >= end:  # an empty range would fetch the whole file
                return size, b""
            data = filesystem.cat_file(file, start=offset, end=end)
            if len(data) != end - offset:
                raise OSError(f"got {len(data)} of {end - offset} bytes")
            return size, data

        size, data = self._run("read", path, call)
        fill(buffers, data)
        return size

    def write(self, path: str, parts: Iterable[memoryview], size: int) -> None:
        data = b"".join(parts)
        self._run("write", path, lambda filesystem, file: self._pipe(filesystem, file, data))

    def begin_upload(self, path: str, size: int) -> Upload:
        return _FileUpload(self, path, size)

    def _create(self, path: str, data: bytes) -> bool:
        def call(filesystem: Any, file: str) -> bool:
            with _creating_in_memory if self._url.protocol == "memory" else contextlib.nullcontext():
                return self._pipe(filesystem, file, data, overwrite=False)

        return self._run("create", path, call)

    def honours_create(self, path: str, data: bytes) -> bool:
        """A driver that looks first and then writes would pass the test, and still let two jobs win a race."""
        return self._url.protocol == "memory" and super().honours_create(path, data)

    def delete(self, path: str) -> None:
        def call(filesystem: Any, file: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                filesystem.rm_file(file)

        self._run("delete", path, call)

    def remove_folder(self, path: str) -> None:
        def call(filesystem: Any, folder: str) -> None:
            with contextlib.suppress(OSError):
                filesystem.rmdir(folder)

        if self._full(path) != "/" and not self.names(path):
            self._run("delete", path, call)

    def _entries(self, path: str) -> Entries:
        def call(filesystem: Any, folder: str) -> Entries:
            listed: list[Any] = list_twice(lambda: filesystem.ls(folder, detail=True), [])
            return {
                posixpath.basename(entry["name"].rstrip("/")): entry["size"] if entry["type"] == "file" else None
                for entry in listed
                if entry["name"].strip("/") != folder.strip("/")
            }

        return self._run("list", path, call)

    def _pipe(self, filesystem: Any, file: str, data: bytes, *, overwrite: bool = True) -> bool:
        folder, name = posixpath.split(file)
        if not overwrite and _exists(filesystem, file):
            return False
        if not filesystem.async_impl:  # those are object stores, which need no folders
            filesystem.makedirs(folder, exist_ok=True)
        renames = _renames(filesystem)  # only SFTP's is known to replace a file
        if not renames or (overwrite and self._url.protocol not in SFTP_SCHEMES and _exists(filesystem, file)):
            try:
                filesystem.pipe_file(file, data, **({} if overwrite else {"mode": "create"}))
            except FileExistsError:
                if overwrite:
                    raise
                return False
            return True
        beside = posixpath.join(folder, f".{name}.{secrets.token_hex(6)}.tmp")  # as `local.final_name` reads it
        try:
            filesystem.pipe_file(beside, data)
            if overwrite or not _exists(filesystem, file):
                filesystem.mv(beside, file)
                return True
            filesystem.rm_file(beside)
        except Exception:
            with contextlib.suppress(Exception):
                filesystem.rm_file(beside)
            raise
        return False

    def _run(self, verb: str, path: str, call: Callable[[Any, str], R]) -> R:
        def attempt() -> R:
            connection = self._borrow(verb)
            is_sound = True
            try:
                connection.filesystem.invalidate_cache()
                self._require_bucket(connection, verb, path)
                return call(connection.filesystem, connection.base + self._full(path)[1:])
            except Exception as error:
                is_sound = self._outlook(error) is Outlook.FINAL
                raise
            finally:
                if self._is_exclusive and is_sound:
                    self._idle.append(connection)

        return self._bounded(verb, path, attempt)

    def _borrow(self, verb: str) -> _Connection:
        with contextlib.suppress(IndexError):
            connection = self._idle.pop() if self._is_exclusive else self._idle[-1]
            if connection.pid == os.getpid():
                return connection
        try:
            connection = self._connect(verb)
        except Exception as error:
            raise self._set_up_failure(error) from error
        if not self._is_exclusive:
            self._idle.append(connection)
        return connection

    def _connect(self, verb: str) -> _Connection:
        is_sftp = self._url.protocol in SFTP_SCHEMES
        limits = dict.fromkeys(("timeout", "banner_timeout") if is_sftp else (), self._silence(verb))
        filesystem, resolved = fsspec.core.url_to_fs(self._url.for_driver, **(limits | self._options))
        spare_global_generator()
        connection = _Connection(filesystem, self._url.base_of(resolved))
        if not self._is_exclusive:  # as an option, some drivers would pass it on to a client that refuses it
            filesystem.dircache.use_listings_cache = False
        if is_sftp:
            filesystem.ftp.get_channel().settimeout(self._silence())
            weakref.finalize(connection, _hang_up, filesystem.client, connection.pid)
        return connection

    def _require_bucket(self, connection: _Connection, verb: str, path: str) -> None:
        """Drivers report a missing bucket as they do a missing folder, and some would create it."""
        url, bucket = self._url, connection.base.strip("/")
        if bucket and not (connection.has_bucket or url.protocol == "memory" or url.inner):
            for folder in (connection.base + url.root[1:], connection.base.rstrip("/")):
                with contextlib.suppress(FileNotFoundError):
                    connection.filesystem.ls(folder, detail=True)
                    break
            else:
                raise self._failed(verb, path, f"{bucket} does not exist or is hidden. Check its name, or create it")
            connection.has_bucket = True

    def _outlook(self, error: Exception) -> Outlook:
        cause = error.__cause__ if isinstance(error, DriverError) else error
        may_pass = isinstance(cause, OSError) and not isinstance(cause, _FINAL) and cause.errno not in _NO_ROOM
        return Outlook.NO_CONTACT if may_pass or type(cause).__name__ in _LOST_CONNECTION else Outlook.FINAL

    def _explain(self, verb: str, path: str, error: Exception) -> StorageError:
        return self._failed(verb, path, self._one_line(error), getattr(error, "errno", None) in _NO_ROOM)


class _FileUpload(Upload):
    """Written under a hidden name. A write that fails is not repeated, as nobody knows how far it got."""

    def __init__(self, store: FsspecStore, path: str, size: int) -> None:
        super().__init__(store.url_of(path), size)
        folder, name = posixpath.split(path)
        self._store, self._path = store, path
        self._hidden = posixpath.join(folder, f".{name}.{secrets.token_hex(6)}.tmp")
        self._connection = store._bounded("write", path, lambda: store._borrow("write"))
        self._file: Any = None

    def _send_part(self, part: bytes, offset: int) -> None:
        store, filesystem = self._store, self._connection.filesystem

        def call() -> None:
            try:
                if self._file is None:
                    file = self._connection.base + store._full(self._hidden)[1:]
                    if not filesystem.async_impl:
                        filesystem.makedirs(posixpath.dirname(file), exist_ok=True)
                    self._file = filesystem.open(file, "wb")
                self._file.write(part)
                if offset + len(part) == self._size:
                    self._file.__exit__(None, None, None)  # some drivers commit here, and not in `close`
                    self._file = None
                    if store._is_exclusive:
                        store._idle.append(self._connection)
            except Exception as error:
                raise store._explain("write", self._path, error) from error

        store._bounded("write", self._path, call)

    def finish(self) -> None:
        def call(filesystem: Any, file: str) -> None:
            hidden = posixpath.join(posixpath.dirname(file), posixpath.basename(self._hidden))
            if (size := filesystem.size(hidden)) != self._size:
                raise self._store._failed("write", self._path, f"{size} of {self._size} bytes arrived")
            if not _renames(filesystem):
                filesystem.cp_file(hidden, file)
                return
            if self._store._url.protocol not in SFTP_SCHEMES and _exists(filesystem, file):
                filesystem.rm_file(file)
            filesystem.mv(hidden, file)

        self._store._run("write", self._path, call)
        self._store.delete(self._hidden)

    def abort(self) -> None:
        store = self._store.with_deadline(ABORT_SECONDS)
        if self._file is not None:
            with contextlib.suppress(StorageError):
                store._bounded("write", self._path, self._file.close)
        store.delete(self._hidden)


def _renames(filesystem: Any) -> bool:
    """fsspec's own `mv` copies, and takes its paths for patterns."""
    return type(filesystem).mv is not fsspec.AbstractFileSystem.mv and not filesystem.async_impl


def _exists(filesystem: Any, file: str) -> bool:
    """The driver's own `exists` answers no to every error."""
    try:
        filesystem.info(file)
    except FileNotFoundError:
        return False
    return True


def _hang_up(client: Any, pid: int) -> None:
    if pid == os.getpid():  # a forked process shares the socket with its parent
        client.close()
