"""Every folder of a run, and where it stands in the run's history."""

from __future__ import annotations

from typing import NamedTuple

from dist_ckpt.errors import CheckpointError, CorruptCheckpointError, StorageError
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.catalog import Catalog, Entry, is_checkpoint_folder
from dist_ckpt.run.choose import require_run, run_around
from dist_ckpt.run.history import History, line_of
from dist_ckpt.storage import Store


class Listed(NamedTuple):
    entry: Entry
    marks: list[str]


def list_checkpoints(location: Store) -> list[Listed]:
    """Oldest first, from the manifests alone."""
    if not is_checkpoint_folder(location):
        require_run(location)
        return _list_run(location)
    if around := run_around(location):
        return [listed for listed in _list_run(around[0]) if listed.entry.id == around[1]]
    summary = Checkpoint(location).summary
    return [Listed(Entry(summary.id, location, summary), [])]


def _list_run(run: Store) -> list[Listed]:
    catalog = Run(run)
    entries = catalog.entries()
    commits = [entry for entry in entries if entry.committed]
    line, best, pinned = line_of(commits), _best(catalog), pins.Marks(run).pinned

    def marks(entry: Entry) -> list[str]:
        is_damaged = isinstance(entry.error, CorruptCheckpointError)
        applies = {
            "latest": entry.committed and entry is commits[0],
            "best": entry.id == best,
            "pinned": entry.id in pinned,
            "abandoned": entry.committed and entry.id not in line,
            "incomplete": not entry.committed,
            "damaged": is_damaged,
            "unreadable": entry.error is not None and not is_damaged,
        }
        return [mark for mark, holds in applies.items() if holds]

    return [Listed(entry, marks(entry)) for entry in reversed(entries)]


def _best(catalog: Catalog) -> CheckpointId | None:
    try:
        return next((entry.id for entry in History([catalog]).candidates("best")), None)
    except StorageError:
        raise
    except CheckpointError:  # the run has no best, or damage hides which it is
        return None
