"""Retention from outside the job, which may be running."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from dist_ckpt.errors import CorruptCheckpointError, FormatVersionError, StepMismatchError, UsageError
from dist_ckpt.events import Meter
from dist_ckpt.format.names import CheckpointId, is_own_file
from dist_ckpt.run import pins
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.retention import Keep, choose_deletions, delete_entry
from dist_ckpt.run.run import Run
from dist_ckpt.run.search import with_entry
from dist_ckpt.sources.verify import verify


class Pruned(NamedTuple):
    entry: Entry
    bytes: int


def prune(
    run: Run, keep: Keep, meter: Meter, *, dry_run: bool = False, sound: Collection[CheckpointId] = ()
) -> Iterator[Pruned]:
    """Delete what `keep` lets go, oldest first, once the latest is verified. `sound` ones have just been."""
    if run.is_one_checkpoint():
        raise UsageError(f"{run.url} is one checkpoint, and only a run can be pruned. Give the run's folder.")
    run.require_written()
    doomed = choose_deletions(run, keep)
    if any(entry.committed for entry in doomed):
        with_entry(run, "latest", lambda latest: None if latest.id in sound else _require_sound(latest, meter))
        # That took time. Only what was surplus before it, and still is, may go.
        before = {entry.id for entry in doomed}
        doomed = [entry for entry in choose_deletions(run, keep) if entry.id in before]
    if not dry_run:
        pins.drop_dead_marks(run.store, pins.Marks(run.store), None)
    for entry in doomed:
        freed = _size_of(entry) if dry_run else delete_entry(run, entry)
        if freed is not None:
            yield Pruned(entry, freed)


def _require_sound(latest: Entry, meter: Meter) -> None:
    try:
        checkpoint = latest.open()
        with meter(f"Verifying step {latest.id.step}", checkpoint.summary.bytes) as progress:
            if damage := verify(checkpoint, progress=progress):
                raise CorruptCheckpointError(str(damage[0]))
    except FormatVersionError as error:
        raise FormatVersionError(f"Nothing was deleted. {error}") from None
    except (CorruptCheckpointError, StepMismatchError) as error:
        raise CorruptCheckpointError(
            f"Nothing was deleted, because the latest checkpoint is damaged: {error} "
            "Prune again once the job has saved a sound one."
        ) from None


def _size_of(entry: Entry) -> int | None:
    return sum(size for name, size in entry.folder.sizes().items() if is_own_file(name)) or None
