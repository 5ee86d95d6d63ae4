"""Pruning and pinning from outside the job, which may be running."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, FormatVersionError, UsageError
from dist_ckpt.format.names import CheckpointId, is_own_file
from dist_ckpt.run import pins
from dist_ckpt.tools.audit import Meter, audit_entry
from dist_ckpt.run.catalog import Catalog, Entry, is_checkpoint_folder
from dist_ckpt.run.choose import require_run, require_step, run_around, with_entry
from dist_ckpt.run.retention import Keep, choose_deletions, delete_entry
from dist_ckpt.storage import Store

_PIN_ATTEMPTS = 5


class Pruned(NamedTuple):
    entry: Entry
    bytes: int


def prune(
    catalog: Catalog, keep: Keep, meter: Meter, *, dry_run: bool = False, sound: Collection[CheckpointId] = ()
) -> Iterator[Pruned]:
    """Delete what `keep` lets go, oldest first, once the latest is verified. `sound` ones have just been."""
    run = catalog.run
    if is_checkpoint_folder(run):
        raise UsageError(f"{run.url} is one checkpoint, and only a run can be pruned. Give the run's folder.")
    require_run(run)
    doomed = choose_deletions(catalog, keep)
    if any(entry.committed for entry in doomed):
        with_entry(run, "latest", lambda latest: None if latest.id in sound else _require_sound(latest, meter))
        # That took time. Only what was surplus before it, and still is, may go.
        before = {entry.id for entry in doomed}
        doomed = [entry for entry in choose_deletions(catalog, keep) if entry.id in before]
    if not dry_run:
        pins.drop_dead_marks(run, pins.Marks(run), None)
    for entry in doomed:
        freed = _size_of(entry) if dry_run else delete_entry(catalog, entry)
        if freed is not None:
            yield Pruned(entry, freed)


def _require_sound(latest: Entry, meter: Meter) -> None:
    verdict = audit_entry(latest, meter)
    if verdict.unreadable:
        raise FormatVersionError(f"Nothing was deleted. {verdict.unreadable}")
    if verdict.damage:
        raise CorruptCheckpointError(
            f"Nothing was deleted, because the latest checkpoint is damaged: {verdict.damage[0]} "
            "Prune again once the job has saved a sound one."
        )


def _size_of(entry: Entry) -> int | None:
    return sum(size for name, size in entry.folder.sizes().items() if is_own_file(name)) or None


def pin(location: Store, which: str | int) -> tuple[Store, CheckpointId]:
    """Returns the run and what is now pinned in it."""
    attempts_left = _PIN_ATTEMPTS
    while True:
        run, found = _locate(location, which)
        attempts_left -= 1
        try:
            pins.pin(run, found)
        except CheckpointNotFoundError:  # retention came first, and "latest" or "best" now means another
            if isinstance(which, int) or run is not location or not attempts_left:
                raise
        else:
            return run, found


def unpin(location: Store, which: str | int) -> tuple[Store, list[CheckpointId]]:
    """Returns the run and the pins removed. A step stands for each of its saves, even those that are gone."""
    run, chosen = location, []
    if isinstance(which, int) and not is_checkpoint_folder(location):
        chosen = sorted(found for found in pins.Marks(run).pinned if found.step == which)
    if not chosen:
        run, found = _locate(location, which)
        chosen = [found] if found in pins.Marks(run).pinned else []
    for found in chosen:
        pins.unpin(run, found)
    return run, chosen


def _locate(location: Store, which: str | int) -> tuple[Store, CheckpointId]:
    if not is_checkpoint_folder(location):
        return location, with_entry(location, which, lambda entry: entry.id)
    around = run_around(location)
    if around is None:
        raise UsageError(f"{location.url} is not part of a run, so no retention applies to it and it takes no pin.")
    require_step(location, around[1].step, which)
    return around
