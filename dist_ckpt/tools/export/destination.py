"""Putting an export in place: whole or not at all, and never over anything but an earlier export."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from dist_ckpt.errors import StorageError, UsageError
from dist_ckpt.format.names import MANIFEST, receipt_name
from dist_ckpt.storage import open_store
from dist_ckpt.storage.local import LocalStore


def local_path(location: str) -> Path:
    if re.match(r"\s*(?!file:|local:)[\w+.:-]+://", location, re.IGNORECASE):
        raise UsageError("An export is written to a local path. Upload it afterwards.")
    return Path(open_store(location).root)


class Destination:
    """The files in `folder` that match `pattern` are one export. Readers start from one of its `entry_points`."""

    def __init__(self, folder: Path, pattern: str, entry_points: Sequence[str], *, overwrite: bool) -> None:
        self._folder, self._pattern, self._entry_points, self._overwrite = folder, pattern, entry_points, overwrite
        self.files: dict[Path, int] = {}
        self._store = LocalStore(str(folder), 600)
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file, and a folder is needed there. Choose another path.")
        if (folder / MANIFEST).exists() and (folder / receipt_name(0)).exists():
            raise UsageError(f"{folder} is a checkpoint, and is never written to. Choose another path.")
        self._earlier()

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields an empty folder. What the block writes there is moved into place if it succeeds."""
        created = [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
        try:
            self._store.prepare("export", advice="Export to a local disk, and copy the result there.")
            stage = Path(tempfile.mkdtemp(prefix=".export-", suffix=".tmp", dir=self._folder))
            try:
                yield stage
                self._publish(stage)
            finally:
                shutil.rmtree(stage, ignore_errors=True)
        except OSError as error:
            raise StorageError(f"Cannot write to {self._folder}: {error.strerror or error}.") from error
        finally:
            for folder in created:
                with contextlib.suppress(OSError):
                    folder.rmdir()  # only if the export failed, and left it empty

    def _earlier(self) -> list[str]:
        earlier = sorted(name for name in self._store.names() if re.fullmatch(self._pattern, name))
        for path in (self._folder / name for name in earlier):
            if path.is_dir():
                raise UsageError(f"{path} is a folder, and a file is to be written there. Choose another path.")
            if not self._overwrite:
                raise UsageError(f"{path} exists. Choose another path, or pass --overwrite.")
        return earlier

    def _publish(self, stage: Path) -> None:
        store = self._store
        sizes = store.sizes(stage.name)
        names = sorted(sizes, key=lambda name: (name in self._entry_points, name))
        if not names:
            raise StorageError(f"{stage} was deleted while the export was written there.")
        for name in names:
            with open(stage / name, "rb") as file:
                os.fsync(file.fileno())
        earlier = self._earlier()
        if earlier != names or len(names) > 1:
            # The entry point goes first and comes last, so that old and new files are never read together.
            for name in sorted(earlier, key=lambda name: name not in self._entry_points):
                store.delete(name)
                store.sync()
        for name in names:
            self.files[self._folder / name] = sizes[name]
            store.move(f"{stage.name}/{name}", name)
            store.sync()
