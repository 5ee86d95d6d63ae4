"""Retention by a job, in a place where it holds the generation."""

from __future__ import annotations

from collections.abc import Callable, Collection

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError, StorageError
from dist_ckpt.events import Event, log
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.deletion import delete_all, require_firm
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.run.line import Line
from dist_ckpt.run.retention import Keep, leftovers, surplus
from dist_ckpt.run.view import RunView, rank_by_metric


def apply_retention(
    ledger: Ledger,
    keep: Keep,
    report: Callable[[Event], object],
    last_finished: int,
    spare: Collection[CheckpointId] = (),
    *,
    is_full: bool = False,
    damaged: Collection[CheckpointId] = (),
    seen: Line | None = None,
) -> list[Entry]:
    """Delete the surplus, and unfinished folders up to a generation. Returns what is gone.

    When the store `is_full`, abandoned checkpoints go early, and so do those that a restore found `damaged`.
    `seen` is the history of the copy that needs the room.
    """
    view = ledger.view()
    doomed = surplus(view, keep, is_full=is_full, damaged=damaged, seen=seen)
    if doomed and _best_is_gone(ledger, view, doomed):
        view = ledger.view()
        doomed = surplus(view, keep, is_full=is_full, damaged=damaged, seen=seen)
    doomed = [entry for entry in (*doomed, *leftovers(view, last_finished)) if entry.id not in spare]
    if not doomed:
        return []
    marks = pins.Marks(ledger.store)
    marks.drop_dead(last_finished)
    doomed = [entry for entry in doomed if not marks.protect(entry, is_full=is_full)]
    failures: list[Exception] = []
    if any(entry.committed for entry in doomed):
        going = {entry.id for entry in doomed}
        try:
            require_firm(ledger, next(entry for entry in view.current if entry.id not in going))
        except (CorruptCheckpointError, MissingFileError, StorageError) as error:
            failures, doomed = [error], [entry for entry in doomed if not entry.committed]
    failures += delete_all(ledger, sorted(doomed, key=lambda entry: entry.id), report, is_full=is_full)
    for failure in failures:
        log.warning("An old checkpoint could not be deleted; trying again after the next save. %s", failure)
    left = set(ledger.view().ids)
    return [entry for entry in doomed if entry.id not in left]


def _best_is_gone(ledger: Ledger, view: RunView, doomed: list[Entry]) -> bool:
    """Someone may have removed the best by hand, and the next in rank must then stay."""
    rule = view.current[0].summary and view.current[0].summary.best_rule
    if not rule or not rank_by_metric(doomed, view.line, rule):
        return False
    best = [
        one.id for one in rank_by_metric(view.commits, view.line, rule)[: rule.keep] if one.id != view.commits[0].id
    ]
    gone = [found for found in best if is_deleted(ledger.store.child(found.folder))]
    for found in gone:
        ledger.reread(found)
    return bool(gone)
