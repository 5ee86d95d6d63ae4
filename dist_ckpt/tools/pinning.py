"""Pinning from outside the job, which may be running."""

from __future__ import annotations

from dist_ckpt.errors import CheckpointNotFoundError, UsageError
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.run import Run
from dist_ckpt.run.search import OvertakenError, with_entry
from dist_ckpt.run.view import Which


def pin(location: Run, which: Which) -> tuple[Run, CheckpointId]:
    """Returns the run and what is now pinned in it."""

    def pin_entry(entry: Entry) -> tuple[Run, CheckpointId]:
        try:
            pins.pin(location.store, entry.id)
        except CheckpointNotFoundError as error:
            raise OvertakenError(str(error)) from error
        return location, entry.id

    if not location.is_one_checkpoint():
        return with_entry(location, which, pin_entry)
    run, found = _locate(location, which)
    pins.pin(run.store, found)
    return run, found


def unpin(location: Run, which: Which) -> tuple[Run, list[CheckpointId]]:
    """Returns the run and the pins removed. A step stands for each of its saves, even those that are gone."""
    run, chosen = location, []
    if isinstance(which, int) and not location.is_one_checkpoint():
        chosen = sorted(found for found in pins.Marks(run.store).pinned if found.step == which)
    if not chosen:
        run, found = _locate(location, which)
        chosen = [found] if found in pins.Marks(run.store).pinned else []
    for found in chosen:
        pins.unpin(run.store, found)
    return run, chosen


def _locate(location: Run, which: Which) -> tuple[Run, CheckpointId]:
    if not location.is_one_checkpoint():
        return location, with_entry(location, which, lambda entry: entry.id)
    around = location.around()
    if around is None:
        raise UsageError(f"{location.url} is not part of a run, so no retention applies to it and it takes no pin.")
    if isinstance(which, int) and which != around[1].step:
        raise CheckpointNotFoundError(f"{location.url} is step {around[1].step}, not step {which}.")
    return around
