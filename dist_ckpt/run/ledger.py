"""What the one who writes to a place knows to be there."""

from __future__ import annotations

from dist_ckpt.format.manifest import Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import ALL, RunView


class Ledger:
    """Listed once and then kept up to date, so that a save costs the same however old the run is."""

    def __init__(self, run: Run) -> None:
        self.run, self.store = run, run.store
        self.is_stale = True
        self.firm: set[CheckpointId] = set()  # known to be whole and durable, so that older ones may go
        self._entries: dict[CheckpointId, Entry] = {}

    def refresh(self) -> RunView:
        view = self.run.view(ALL)
        self._entries, self.is_stale = {entry.id: entry for entry in view.entries}, False
        return view

    def view(self) -> RunView:
        entries = [entry for _, entry in sorted(self._entries.copy().items(), reverse=True)]  # two threads may use it
        return RunView(self.run.url, [entry.id for entry in entries], entries)

    @property
    def newest(self) -> CheckpointId:
        ids = sorted(self._entries.copy(), reverse=True)
        return next(filter(self.has_commit, ids), CheckpointId(0, 0, 0))

    def has_commit(self, found: CheckpointId) -> bool:
        entry = self._entries.get(found)
        return entry is not None and entry.committed

    def begin(self, found: CheckpointId) -> None:
        self._entries.setdefault(found, Entry(found, self.store.child(found.folder)))

    def commit(self, summary: Summary, manifest_size: int = 0) -> None:
        self._entries[summary.id] = self.run.remember(summary, manifest_size)

    def reread(self, found: CheckpointId) -> Entry:
        self.drop(found)
        entry = self._entries[found] = self.run.entry(found)
        return entry

    def drop(self, found: CheckpointId) -> None:
        self.run.forget(found)
        self.firm.discard(found)
        self._entries.pop(found, None)
