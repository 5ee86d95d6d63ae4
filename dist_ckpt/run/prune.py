"""Retention from outside the job, which may be running."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from dist_ckpt.errors import CorruptCheckpointError, FormatVersionError, MissingFileError, StepMismatchError, UsageError
from dist_ckpt.events import Meter
from dist_ckpt.format.names import is_own_file
from dist_ckpt.run import pins
from dist_ckpt.run.deletion import delete_entry, require_firm
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.generations import highest_generation
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.run.retention import Keep, Reason, Ruling, judge_commits, judge_unfinished
from dist_ckpt.run.run import MAX_LISTINGS, Run


class Pruned(NamedTuple):
    entry: Entry
    bytes: int


def prune(run: Run, keep: Keep, meter: Meter, *, dry_run: bool = False) -> Iterator[Pruned | Ruling]:
    """Delete what `keep` lets go, oldest first, once the latest is verified. A `Ruling` is a folder that stays."""
    if run.is_one_checkpoint():
        raise UsageError(f"{run.url} is one checkpoint, and only a run can be pruned. Give the run's folder.")
    run.require_written()
    ledger, unlinked = Ledger(run), collections.Counter[Hashable]()
    for entry, reasons in _choose(ledger, keep, meter, dry_run):
        if reasons:
            yield Ruling(entry, reasons)
        elif (freed := _would_free(entry, unlinked) if dry_run else delete_entry(ledger, entry)) is not None:
            yield Pruned(entry, freed)
        elif not dry_run and entry.id in ledger.view().ids:  # the last look before the deletion spared it
            yield Ruling(entry, (Reason.CHANGED,))


def require_sound(ledger: Ledger, latest: Entry, meter: Meter) -> None:
    """Read every byte of the checkpoint on whose account a command is about to delete."""
    if latest.id in ledger.firm:
        return
    try:
        with meter(f"Verifying step {latest.id.step}", latest.summary.bytes if latest.summary else 0) as progress:
            require_firm(ledger, latest, progress)
    except FormatVersionError as error:
        raise FormatVersionError(f"Nothing was deleted. {error}") from None
    except (CorruptCheckpointError, StepMismatchError) as error:
        raise CorruptCheckpointError(
            f"Nothing was deleted, because the latest checkpoint is damaged: {error} "
            "Prune again once the job has saved a sound one."
        ) from None


def _choose(ledger: Ledger, keep: Keep, meter: Meter, dry_run: bool) -> list[Ruling]:
    for _ in range(MAX_LISTINGS):
        # The highest generation may have a save under way. It is read first, so that a fence has taken effect.
        last_finished = highest_generation(ledger.store) - 1
        view, marks = ledger.refresh(), pins.Marks(ledger.store)
        commits = [_with_marks(one, marks) for one in judge_commits(view, keep)]
        unfinished = [_with_marks(one, marks) for one in judge_unfinished(view, last_finished)]
        if doomed := {one.entry.id: one for one in commits if not one.reasons}:
            try:
                require_sound(ledger, view.commits[0], meter)
            except MissingFileError:
                continue
            # That took time. Only what was surplus before it, and still is, may go.
            now = [_with_marks(one, marks) for one in judge_commits(ledger.refresh(), keep)]
            leftover = {entry.id for entry, reasons in unfinished if not reasons}
            commits = [
                one if one.reasons else doomed.get(one.entry.id, Ruling(one.entry, (Reason.CHANGED,)))
                for one in now
                if one.entry.id not in leftover
            ]
        if not dry_run:
            marks.drop_dead()
        rulings = {one.entry.id: one for one in (*unfinished, *commits)}  # a save may have been committed meanwhile
        return [rulings[found] for found in sorted(rulings)]
    raise ledger.run.outrun()


def _with_marks(ruling: Ruling, marks: pins.Marks) -> Ruling:
    entry, reasons = ruling
    if not marks.protect(entry):
        return ruling
    return Ruling(entry, (*reasons, Reason.PINNED if entry.id in marks.pinned else Reason.BEING_COPIED))


def _would_free(entry: Entry, unlinked: collections.Counter[Hashable]) -> int | None:
    """A shared file's bytes are freed with its last name. `unlinked` counts the names that would be gone by now."""
    sizes = {name: size for name, size in entry.folder.sizes().items() if is_own_file(name)}
    for name, link in entry.folder.links().items():
        unlinked[link.identity] += 1
        if name in sizes and unlinked[link.identity] < link.names:
            sizes[name] = 0
    return sum(sizes.values()) if sizes else None
