"""Any other fsspec filesystem. Its guarantees are the driver's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from dist_ckpt.storage.base import Store, fill, list_twice
from dist_ckpt.storage.retries import Outlook

_FINAL = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError)


class FsspecStore(Store):
    """Uses only calls that take a path literally: `rm` and `cat` would expand `run[1]` as a pattern."""

    writers = 2  # each holds a copy of its file
    readers = 8

    def __init__(self, filesystem: Any, prefix: str, root: str, deadline: float) -> None:
        super().__init__(prefix, root, deadline)
        self._fs = filesystem

    def names(self, path: str = "") -> list[str]:
        return list(self._entries(path))

    def sizes(self, path: str = "") -> dict[str, int]:
        return {name: entry["size"] for name, entry in self._entries(path).items() if entry["type"] == "file"}

    def read(self, path: str, limit: int) -> bytes:
        def call() -> bytes:
            self._check_size(path, self._fs.size(self._full(path)), limit)
            return bytes(self._fs.cat_file(self._full(path)))

        return self._bounded("read", path, call)

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        def call() -> int:
            size: int = self._fs.size(self._full(path))
            end = min(size, offset + sum(map(len, buffers)))
            if offset < end:  # an empty range would fetch the whole file
                data = self._fs.cat_file(self._full(path), start=offset, end=end)
                if len(data) != end - offset:
                    raise OSError(f"got {len(data)} of {end - offset} bytes")
                fill(buffers, data)
            return size

        return self._bounded("read", path, call)

    def write(self, path: str, parts: Iterable[memoryview], size: int) -> None:
        data = b"".join(parts)
        self._bounded("write", path, lambda: self._pipe(path, data))

    def _create(self, path: str, data: bytes) -> bool:
        def call() -> bool:
            # Drivers that do not know the mode overwrite, so look first as well.
            if self._fs.exists(self._full(path)):
                return False
            try:
                self._pipe(path, data, mode="create")
            except FileExistsError:
                return False
            return True

        return self._bounded("create", path, call)

    def honours_create(self, path: str, data: bytes) -> bool:
        def call() -> bool:
            try:
                self._pipe(path, data, mode="create")
            except OSError:
                return True
            return False

        return self._bounded("create", path, call)

    def delete(self, path: str) -> None:
        def call() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(self._full(path))

        self._bounded("delete", path, call)

    def remove_folder(self, path: str) -> None:
        def call() -> None:
            with contextlib.suppress(OSError):
                self._fs.rmdir(self._full(path))

        if not self.names(path):
            self._bounded("delete", path, call)

    def _pipe(self, path: str, data: bytes, **options: str) -> None:
        # Asynchronous drivers are object stores: they need no folders, and mkdir could create a mistyped bucket.
        if not self._fs.async_impl:
            self._fs.makedirs(self._full(path).rpartition("/")[0], exist_ok=True)
        self._fs.pipe_file(self._full(path), data, **options)

    def _entries(self, path: str) -> dict[str, Any]:
        def call() -> dict[str, Any]:
            listed: list[Any] = list_twice(lambda: self._fs.ls(self._full(path), detail=True), [])
            inside = (entry for entry in listed if entry["name"].strip("/") != self._full(path).strip("/"))
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in inside}

        return self._bounded("list", path, call)

    def _outlook(self, error: Exception) -> Outlook:
        return Outlook.NO_CONTACT if isinstance(error, OSError) and not isinstance(error, _FINAL) else Outlook.FINAL
