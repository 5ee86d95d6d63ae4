"""Putting an export in place: whole or not at all, and never over anything but an earlier export."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dist_ckpt.errors import UsageError
from dist_ckpt.format.names import FENCE, GENERATIONS, MANIFEST, PINS, CheckpointId, receipt_name
from dist_ckpt.storage import Store
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.tools.export.staging import Stage, local_stage, remote_stage

_FIRST_ANSWER_SECONDS = 30.0  # a silent endpoint is most likely a mistyped one


class Destination:
    """The files that match `pattern`, in `folder` and the given subfolders, are one export.

    Readers start from one of its `entry_points`.
    """

    def __init__(
        self,
        folder: Store,
        pattern: str,
        entry_points: Sequence[str],
        *,
        overwrite: bool,
        subfolders: Sequence[str] = (),
        is_one_file: bool = False,
    ) -> None:
        self._folder, self._pattern, self._entry_points, self._overwrite = folder, pattern, entry_points, overwrite
        self._subfolders = subfolders
        self.files: dict[str, int] = {}
        if not isinstance(folder, LocalStore):
            folder.with_deadline(_FIRST_ANSWER_SECONDS).names()
        for place in (folder, *map(folder.child, subfolders)):
            _require_usable(place, may_be_run=is_one_file)
        self._earlier()

    @contextlib.contextmanager
    def staging(self) -> Iterator[Stage]:
        """What the block writes to the stage is put in place if it succeeds."""
        folder = self._folder
        with local_stage(folder) if isinstance(folder, LocalStore) else remote_stage(folder) as stage:
            yield stage
            self._publish(stage)

    def _earlier(self) -> list[str]:
        earlier = []
        for subfolder in ("", *self._subfolders):
            names = sorted(name for name in self._folder.names(subfolder) if re.fullmatch(self._pattern, name))
            files = self._folder.sizes(subfolder) if names else {}
            for name in names:
                path = posixpath.join(subfolder, name)
                url = self._folder.url_of(path)
                if name not in files and _is_folder(self._folder, path):
                    raise UsageError(f"{url} is a folder, and a file is to be written there. Choose another path.")
                if not self._overwrite:
                    raise UsageError(f"{url} exists. Choose another path, or pass --overwrite.")
                earlier.append(path)
        return earlier

    def _is_entry(self, path: str) -> bool:
        return posixpath.basename(path) in self._entry_points

    def _rank(self, path: str) -> tuple[int, int, str]:
        """The order of publishing: entry points last, as they were listed, and those of subfolders before the rest."""
        place = self._entry_points.index(posixpath.basename(path)) if self._is_entry(path) else -1
        return place, -path.count("/"), path

    def _publish(self, stage: Stage) -> None:
        folder, sizes = self._folder, stage.seal()
        names, earlier = sorted(sizes, key=self._rank), self._earlier()
        if earlier != names or len(names) > 1:
            # The entry point goes first and comes last, so that old and new files are never read together.
            for name in sorted(earlier, key=self._rank, reverse=True):
                if not stage.is_uploading(name):  # Azure would drop the upload along with the file that it replaces
                    folder.delete(name)
                    folder.sync(posixpath.dirname(name))
        for name in names:
            self.files[folder.url_of(name)] = sizes[name]
            stage.publish(name)


def _is_folder(store: Store, path: str) -> bool:
    return Path(store.root, path).is_dir() if isinstance(store, LocalStore) else True


def _require_usable(folder: Store, *, may_be_run: bool) -> None:
    if isinstance(folder, LocalStore):
        if Path(folder.root).exists() and not Path(folder.root).is_dir():
            raise UsageError(f"{folder.url} is a file, and a folder is needed there. Choose another path.")
        folder = LocalStore(os.path.realpath(folder.root), folder.deadline)
    names = folder.names()
    if MANIFEST in names and receipt_name(0) in names:
        raise UsageError(f"{folder.url} is a checkpoint, and is never written to. Choose another path.")
    if not may_be_run and _is_run(folder, names):
        raise UsageError(
            f"{folder.url} is a run. Give the export a folder of its own, such as {folder.url_of('export')}."
        )
    place = folder
    while (parent := place.parent()).root != place.root:
        is_reserved = place.name in (GENERATIONS, FENCE, PINS) or CheckpointId.parse(place.name)
        if is_reserved and _is_run(parent, parent.names()):
            raise UsageError(f"{place.url} is managed by the run {parent.url}. Choose another path.")
        place = parent


def _is_run(folder: Store, names: list[str]) -> bool:
    if any(map(CheckpointId.parse, names)):
        return True
    return GENERATIONS in names and any(re.fullmatch("[0-9]{6}", name) for name in folder.names(GENERATIONS))
