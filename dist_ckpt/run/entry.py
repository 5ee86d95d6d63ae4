"""One folder of a run, and what its manifest says."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from dist_ckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    FormatVersionError,
    MissingFileError,
    StepMismatchError,
    StorageError,
)
from dist_ckpt.format.claim import Claim, read_claim
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, read_twice
from dist_ckpt.format.manifest import Summary, job_tag, parse_summary
from dist_ckpt.format.names import MANIFEST, CheckpointId, is_own_file
from dist_ckpt.run.line import Line
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store


@dataclass(frozen=True)
class Entry:
    """A folder. With neither a summary nor an error it has no manifest: it is not a checkpoint (yet)."""

    id: CheckpointId
    folder: Store
    summary: Summary | None = None
    error: CheckpointError | None = None
    claim: Claim | None = None  # its generation's, which stands in for a manifest that cannot be read
    is_stray: bool = False  # it holds only files of the user's
    manifest_size: int = 0

    @staticmethod
    def of(checkpoint: Checkpoint) -> Entry:
        return Entry(checkpoint.summary.id, checkpoint.folder, checkpoint.summary)

    @property
    def committed(self) -> bool:
        return self.summary is not None or self.error is not None

    @property
    def is_damaged(self) -> bool:
        return isinstance(self.error, CorruptCheckpointError)

    @property
    def job(self) -> str:
        """The tag of the job that saved it, or "" if that is unknown."""
        known = self.summary or self.claim
        return job_tag(known.job_id) if known else ""

    @property
    def line(self) -> Line:
        known = self.summary or self.claim
        return Line.through(self.id, self.job, known.lineage if known else (), known.ancestry if known else None)

    def open(self) -> Checkpoint:
        if self.error is not None:
            raise self.error
        return Checkpoint(self.folder)


def read_entry(run: Store, found: CheckpointId) -> Entry:
    """A manifest counts as absent only if the folder's listing agrees, and as damaged only after a second read."""
    folder = run.child(found.folder)
    try:
        with contextlib.suppress(MissingFileError):
            return read_twice(_read_commit, folder, found, absent=False)
        names = folder.names()
        if MANIFEST not in names:
            return Entry(found, folder, is_stray=bool(names) and not any(map(is_own_file, names)))
        return read_twice(_read_commit, folder, found)
    except (CorruptCheckpointError, FormatVersionError, StepMismatchError, StorageError) as error:
        if isinstance(error, StorageError) and is_deleted(folder):
            return Entry(found, folder)
        failure = StorageError(f"{error} Yet its folder lists it.") if isinstance(error, MissingFileError) else error
        claim = None
        with contextlib.suppress(StorageError, FormatVersionError):  # it may be archived too
            claim = read_claim(run, found.generation)
        return Entry(found, folder, error=failure, claim=claim)


def _read_commit(folder: Store, found: CheckpointId) -> Entry:
    data = folder.read(MANIFEST, MAX_DOCUMENT_BYTES)
    summary = parse_summary(data, folder.url_of(MANIFEST))
    if summary.id != found:
        Checkpoint(folder, data).receipt(0)  # fails if it is the manifest alone that came from elsewhere
        raise StepMismatchError(
            f"The folder {folder.url} holds step {summary.step} and should be named {summary.id.folder}. "
            "Rename it back, or move it out of the run and load it by its path."
        )
    return Entry(found, folder, summary, manifest_size=len(data))


def is_deleted(folder: Store) -> bool:
    """Retention removes the manifest first, which tells its work from damage."""
    return MANIFEST not in folder.names()
