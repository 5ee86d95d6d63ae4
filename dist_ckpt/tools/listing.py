"""Every folder of a run, and where it stands in the run's history."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dist_ckpt.errors import CheckpointError
from dist_ckpt.format.names import MANIFEST, CheckpointId, is_own_file
from dist_ckpt.run import pins
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import ALL, RunView


class Listed(NamedTuple):
    entry: Entry
    marks: list[str]


def list_checkpoints(location: Run) -> list[Listed]:
    """Oldest first, from the manifests alone."""
    if not location.is_one_checkpoint():
        location.require_written()
        return _list_run(location)
    if around := location.around():
        return [listed for listed in _list_run(around[0]) if listed.entry.id == around[1]]
    return [Listed(entry, []) for entry in location.view().entries]


def shared_bytes(entries: Sequence[Entry]) -> tuple[dict[CheckpointId, int], int]:
    """How many bytes of each incremental checkpoint are in files that have other names too, and how many of
    those bytes a sum of these checkpoints' sizes would count more than once."""
    incremental = [entry for entry in entries if entry.summary and entry.summary.cloned is not None]
    if not incremental:
        return {}, 0
    found = incremental[0].folder.map(lambda entry: entry.folder.links(), incremental)
    links = {
        entry.id: [link for name, link in files.items() if link.names > 1 and name != MANIFEST and is_own_file(name)]
        for entry, files in zip(incremental, found, strict=True)
    }
    shared = {key: sum(link.size for link in own) for key, own in links.items()}
    distinct = {link.identity: link.size for own in links.values() for link in own}
    return shared, sum(shared.values()) - sum(distinct.values())


def _list_run(run: Run) -> list[Listed]:
    view = run.view(ALL)
    best, pinned = _best(view), pins.Marks(run.store).pinned

    def marks(entry: Entry) -> list[str]:
        applies = {
            "latest": entry.committed and entry is view.commits[0],
            "best": entry.id == best,
            "pinned": entry.id in pinned,
            "abandoned": entry.committed and not view.line.includes(entry.id, entry.job),
            "incomplete": not entry.committed,
            "damaged": entry.is_damaged,
            "unreadable": entry.error is not None and not entry.is_damaged,
        }
        return [mark for mark, holds in applies.items() if holds]

    return [Listed(entry, marks(entry)) for entry in reversed(view.entries)]


def _best(view: RunView) -> CheckpointId | None:
    try:
        return next((entry.id for entry in view.candidates("best")), None)
    except CheckpointError:  # the run has no best, or damage hides which it is
        return None
