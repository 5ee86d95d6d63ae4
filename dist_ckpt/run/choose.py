"""The checkpoint that a command works on. Unlike a restore, a command never moves on from a damaged one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, MissingFileError, StorageError
from dist_ckpt.format.checkpoint import Checkpoint
from dist_ckpt.format.names import GENERATIONS, MANIFEST, CheckpointId
from dist_ckpt.run.catalog import Catalog, Entry, is_checkpoint_folder
from dist_ckpt.run.history import History
from dist_ckpt.storage import Store

R = TypeVar("R")

MAX_LISTINGS = 20


def no_checkpoint(location: Store) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(f"There is no checkpoint in {location.url}. Check the location.")


def require_run(run: Store) -> None:
    """A run may have no checkpoint yet, but a place where no job has written is most likely a typing mistake."""
    if not any(name == GENERATIONS or CheckpointId.parse(name) for name in run.names()):
        raise no_checkpoint(run)


def run_around(folder: Store) -> tuple[Store, CheckpointId] | None:
    """The run that a checkpoint's folder is part of, and its id there. None if it was copied out of its run."""
    found, run = CheckpointId.parse(folder.name), folder.parent()
    return (run, found) if found and run.names(GENERATIONS) else None


def is_deleted(folder: Store) -> bool:
    """Retention removes the manifest first, which tells its work from damage."""
    return MANIFEST not in folder.names()


def with_entry(run: Store, which: str | int, work: Callable[[Entry], R]) -> R:
    """Call `work` with "latest", "best" or a step, and choose again if a live job deletes it meanwhile."""
    earlier = None
    for _ in range(MAX_LISTINGS):
        history = History([Catalog(run)])
        entry = next(history.candidates(which), None)
        if entry is None:
            if history.ids == earlier:  # one listing can fall between a commit and a deletion
                raise no_checkpoint(run)
            earlier = history.ids
            continue
        try:
            return work(entry)
        except (CorruptCheckpointError, MissingFileError):
            if not is_deleted(entry.folder):
                raise
    raise StorageError(
        f"Checkpoints in {run.url} are deleted faster than they can be read. Pin one, and give its step."
    )


def with_checkpoint(location: Store, which: str | int, work: Callable[[Checkpoint], R]) -> R:
    """As `with_entry`, for a run or one checkpoint's folder."""
    if not is_checkpoint_folder(location):
        return with_entry(location, which, lambda entry: work(entry.open()))
    try:
        checkpoint = Checkpoint(location)
        require_step(location, checkpoint.summary.step, which)
        return work(checkpoint)
    except (CorruptCheckpointError, MissingFileError):
        if is_deleted(location):
            raise CheckpointNotFoundError(f"{location.url} was deleted while it was being read.") from None
        raise


def require_step(folder: Store, step: int, which: str | int) -> None:
    if isinstance(which, int) and which != step:
        raise CheckpointNotFoundError(f"{folder.url} is step {step}, not step {which}.")
