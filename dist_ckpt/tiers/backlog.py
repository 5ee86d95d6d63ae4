"""Which checkpoints a tier lacks and would keep. Nothing here touches storage."""

from __future__ import annotations

from collections.abc import Collection

from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.retention import Keep, surplus
from dist_ckpt.run.view import RunView


class Backlog:
    """`leads` says that the source's history does. `failed` are the checkpoints that cannot be copied."""

    def __init__(
        self,
        source: RunView,
        target: RunView,
        *,
        leads: bool,
        pinned: Collection[CheckpointId],
        failed: Collection[CheckpointId],
    ) -> None:
        self._source, self._target, self._pinned, self._failed = source, target, set(pinned), failed
        there = {entry.id: entry for entry in target.commits}
        shared = [(entry, there[entry.id]) for entry in source.commits if entry.summary and entry.id in there]
        self.copied = [entry for entry, twin in shared if twin.job in ("", entry.job)]
        # Two histories may have used one folder name.
        self.blockers = [
            twin
            for entry, twin in shared
            if twin.summary and twin.job != entry.job and source.line.includes(entry.id, entry.job)
        ]
        self._missing = [
            entry
            for entry in source.commits
            if (entry.id not in there or (entry.summary and there[entry.id].is_damaged))
            and not (entry.summary and source.head and entry.summary.run_id != source.head.run_id)
        ]
        # A checkpoint that could not be copied must not take a sound one's place among those to keep.
        entries = {**there, **{entry.id: entry for entry in self._missing if entry.id not in failed}}
        self._both = RunView(target.url, [], [entries[found] for found in sorted(entries, reverse=True)])
        self._both.line = source.line if leads and source.tip else target.line

    def wanted(self, keep: Keep) -> list[Entry]:
        """Newest first."""
        unwanted = {entry.id for entry in surplus(self._both, keep)} - self._pinned
        wanted = [entry for entry in self._missing if entry.id not in unwanted]
        wanted = [entry for entry in wanted if entry.summary or self._may_be_kept(entry.id, keep)]
        if self._source.tip and self._source.tip.id in self._failed:
            return list(filter(self._may_stand_in, wanted))
        return wanted

    def lasting(self, every: int | None) -> list[Entry]:
        """Those that are kept for a better reason than being recent."""
        eligible = {entry.id for entry in self._source.current if entry.summary} | self._pinned
        return [entry for entry in self.wanted(Keep(1, every)) if entry.id in eligible]

    def _may_be_kept(self, unreadable: CheckpointId, keep: Keep) -> bool:
        if keep.last is None or unreadable in self._pinned or (keep.every and unreadable.step % keep.every == 0):
            return True
        head, recent = self._source.head, [entry.id for entry in self._source.current[: keep.last]]
        return unreadable in recent or head is None or unreadable.folder == head.best_folder

    def _may_stand_in(self, entry: Entry) -> bool:
        """The target's latest must not become one that is abandoned, or that has not seen the one there."""
        tip = self._target.tip
        if tip is not None and entry.id < tip.id:
            return True
        is_current = self._source.line.includes(entry.id, entry.job)
        return is_current and (tip is None or entry.line.has_seen(tip.id, tip.job))
