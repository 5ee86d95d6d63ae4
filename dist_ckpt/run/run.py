"""The checkpoint folders in one store."""

from __future__ import annotations

from dataclasses import dataclass

from dist_ckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    FormatVersionError,
    MissingFileError,
    StepMismatchError,
    UsageError,
)
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES
from dist_ckpt.format.manifest import Summary, parse_summary
from dist_ckpt.format.names import MANIFEST, CheckpointId, is_own_file
from dist_ckpt.storage import Store


@dataclass(frozen=True)
class Entry:
    """A folder. With neither a summary nor an error it has no manifest: it is not a checkpoint (yet)."""

    id: CheckpointId
    folder: Store
    summary: Summary | None = None
    error: CheckpointError | None = None

    @property
    def committed(self) -> bool:
        return self.summary is not None or self.error is not None

    def open(self) -> Checkpoint:
        if self.error is not None:
            raise self.error
        return Checkpoint(self.folder)


class Catalog:
    """Remembers the summaries it has read, since a manifest never changes."""

    def __init__(self, run: Store) -> None:
        self.run = run
        self._known: dict[CheckpointId, Entry] = {}

    def with_deadline(self, seconds: float) -> Catalog:
        other = Run(self.run.with_deadline(seconds))
        other._known = dict(self._known)
        return other

    def ids(self) -> list[CheckpointId]:
        """Newest first."""
        ids = sorted((found for found in map(CheckpointId.parse, self.run.names()) if found), reverse=True)
        known = self._known
        self._known = {found: known[found] for found in ids if found in known}
        return ids

    def entries(self) -> list[Entry]:
        """Newest first."""
        return self.run.map(self.entry, self.ids())

    def entry(self, found: CheckpointId) -> Entry:
        entry = self._known.get(found) or _read_entry(found, self.run.child(found.folder))
        if entry.summary is not None:
            self._known[found] = entry
        return entry

    def remember(self, summary: Summary) -> None:
        self._known[summary.id] = Entry(summary.id, self.run.child(summary.id.folder), summary)

    def forget(self, found: CheckpointId) -> None:
        self._known.pop(found, None)


def _read_entry(found: CheckpointId, folder: Store) -> Entry:
    try:
        data = folder.read(MANIFEST, MAX_DOCUMENT_BYTES)
        summary = parse_summary(data, folder.url_of(MANIFEST))
        if summary.id != found:
            Checkpoint(folder, data).receipt(0)  # fails if it is the manifest alone that came from elsewhere
            raise StepMismatchError(
                f"The folder {folder.url} holds step {summary.step} and should be named {summary.id.folder}. "
                "Rename it back, or move it out of the run and load it by its path."
            )
    except MissingFileError:
        return Entry(found, folder)
    except (CorruptCheckpointError, FormatVersionError, StepMismatchError) as error:
        return Entry(found, folder, error=error)
    return Entry(found, folder, summary)


def is_checkpoint_folder(store: Store) -> bool:
    """Whether a location is one checkpoint and not a run. Refuses those that only look like an empty run."""
    names = store.names()
    if any(map(CheckpointId.parse, names)):
        return False
    if MANIFEST in names:
        return True
    if any(map(is_own_file, names)) or CheckpointId.parse(store.name):
        raise UsageError(
            f"{store.url} has no {MANIFEST}: that checkpoint was never committed, or has been deleted. "
            "Give the run's folder to get its latest checkpoint."
        )
    if ".metadata" in names:
        raise UsageError(f"{store.url} is a stock DCP checkpoint. Load it with dcp.load, then save to a new location.")
    return False
