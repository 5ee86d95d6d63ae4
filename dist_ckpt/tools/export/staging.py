"""Where an export's files wait, unseen, until all of them are written."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from dist_ckpt.errors import StorageError
from dist_ckpt.events import log
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.storage.uploads import Upload


class Stage(ABC):
    @abstractmethod
    def write(self, name: str, parts: Iterable[memoryview], size: int) -> None:
        """A file of any size. Each part is done with before the next is asked for."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """A small file."""

    @abstractmethod
    def local_folder(self) -> contextlib.AbstractContextManager[Path]:
        """For another library to write to. The files that the block leaves there are part of the export."""

    @abstractmethod
    def seal(self) -> dict[str, int]:
        """Make the files durable, and return their sizes."""

    @abstractmethod
    def publish(self, name: str) -> None: ...

    def is_uploading(self, name: str) -> bool:
        return False


class _LocalStage(Stage):
    """A hidden folder inside the destination."""

    def __init__(self, store: LocalStore, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._written: set[str] = set()

    def write(self, name: str, parts: Iterable[memoryview], size: int) -> None:
        self._written.add(name)
        if "/" in name:
            (self._folder / name).parent.mkdir(exist_ok=True)
        with open(self._folder / name, "wb") as file:
            file.writelines(parts)

    def put(self, name: str, data: bytes) -> None:
        self.write(name, [memoryview(data)], len(data))

    @contextlib.contextmanager
    def local_folder(self) -> Iterator[Path]:
        yield self._folder
        self._written.update(self._store.sizes(self._folder.name))

    def seal(self) -> dict[str, int]:
        if not self._written:
            raise StorageError(f"{self._folder} was deleted while the export was written there.")
        sizes = {}
        for name in self._written:
            with open(self._folder / name, "rb") as file:
                os.fsync(file.fileno())
                sizes[name] = os.fstat(file.fileno()).st_size
        return sizes

    def publish(self, name: str) -> None:
        self._store.prepare(name)
        self._store.move(f"{self._folder.name}/{name}", name)
        self._store.sync(posixpath.dirname(name))


@contextlib.contextmanager
def local_stage(store: LocalStore) -> Iterator[Stage]:
    root = Path(store.root)
    created = [folder for folder in (root, *root.parents) if not folder.exists()]
    try:
        store.prepare("export", advice="Export to a local disk, and copy the result there.")
        folder = Path(tempfile.mkdtemp(prefix=".export-", suffix=".tmp", dir=root))
        try:
            yield _LocalStage(store, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise StorageError(f"Cannot write to {root}: {error.strerror or error}.") from error
    finally:
        for folder in created:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if the export failed, and left it empty


class _RemoteStage(Stage):
    """Large files are unfinished uploads, and small ones stay in memory."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._small: dict[str, bytes] = {}
        self._sizes: dict[str, int] = {}
        self.unfinished: dict[str, Upload] = {}

    def write(self, name: str, parts: Iterable[memoryview], size: int) -> None:
        self._sizes[name] = size
        upload = self.unfinished[name] = self._store.begin_upload(name, size)
        upload.send(parts)

    def put(self, name: str, data: bytes) -> None:
        self._small[name], self._sizes[name] = data, len(data)

    @contextlib.contextmanager
    def local_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="dist-ckpt-export-") as folder:
            yield Path(folder)
            for path in sorted(Path(folder).iterdir()):
                if path.name == ".metadata" or not (size := path.stat().st_size):  # DCP's entry point
                    self.put(path.name, path.read_bytes())
                else:
                    self.write(path.name, _blocks(path), size)

    def seal(self) -> dict[str, int]:
        return self._sizes

    def publish(self, name: str) -> None:
        if name in self._small:
            self._store.put(name, self._small[name])
        else:
            self.unfinished[name].finish()
            del self.unfinished[name]

    def is_uploading(self, name: str) -> bool:
        return name in self.unfinished


@contextlib.contextmanager
def remote_stage(store: Store) -> Iterator[Stage]:
    stage = _RemoteStage(store)
    try:
        yield stage
    finally:
        try:
            for upload in stage.unfinished.values():
                upload.abort()
        except StorageError as error:
            log.warning("Unfinished uploads may be left in %s. %s", store.url, error)


def _blocks(path: Path) -> Iterator[memoryview]:
    with open(path, "rb") as file:
        while block := file.read(MIB):
            yield memoryview(block)
