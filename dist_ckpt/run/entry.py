"""One folder of a run, and what its manifest says."""

from __future__ import annotations

from dataclasses import dataclass

from dist_ckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    FormatVersionError,
    MissingFileError,
    StepMismatchError,
)
from dist_ckpt.format.claim import read_claim
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES
from dist_ckpt.format.manifest import Lineage, Summary, parse_summary
from dist_ckpt.format.names import MANIFEST, CheckpointId
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store


@dataclass(frozen=True)
class Entry:
    """A folder. With neither a summary nor an error it has no manifest: it is not a checkpoint (yet)."""

    id: CheckpointId
    folder: Store
    summary: Summary | None = None
    error: CheckpointError | None = None
    claimed_lineage: Lineage | None = None  # stands in for the lineage of a manifest that cannot be read

    @staticmethod
    def of(checkpoint: Checkpoint) -> Entry:
        return Entry(checkpoint.summary.id, checkpoint.folder, checkpoint.summary)

    @property
    def committed(self) -> bool:
        return self.summary is not None or self.error is not None

    @property
    def is_damaged(self) -> bool:
        return isinstance(self.error, CorruptCheckpointError)

    def open(self) -> Checkpoint:
        if self.error is not None:
            raise self.error
        return Checkpoint(self.folder)


def read_entry(run: Store, found: CheckpointId) -> Entry:
    folder = run.child(found.folder)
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
        claim = read_claim(run, found.generation)
        return Entry(found, folder, error=error, claimed_lineage=claim.lineage if claim else None)
    return Entry(found, folder, summary)


def is_deleted(folder: Store) -> bool:
    """Retention removes the manifest first, which tells its work from damage."""
    return MANIFEST not in folder.names()
