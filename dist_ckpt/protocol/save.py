"""The order of a save to the location."""

from __future__ import annotations

from dist_ckpt.errors import CheckpointError, RankLostError
from dist_ckpt.events import Event, Reporter
from dist_ckpt.protocol.coordinator import Coordinator
from dist_ckpt.protocol.group import Group
from dist_ckpt.protocol.staging import Staged
from dist_ckpt.run.commit import Attempt, ShardReport
from dist_ckpt.storage import Store


class Save:
    """`finish` may run on another thread than the one that staged the state, with another group."""

    def __init__(self, staged: Staged, attempt: Attempt, coordinator: Coordinator, report: Reporter) -> None:
        self._staged, self.attempt, self._coordinator, self._report = staged, attempt, coordinator, report
        self.is_committed = False

    @property
    def folder(self) -> Store:
        return self._coordinator.run.store.child(self.attempt.id.folder)

    def finish(self, group: Group) -> None:
        try:
            if not self._try(group, may_retry=True):
                self.attempt = group.on_leader(self._coordinator.begin_again, self.attempt.id.step)
                self._try(group, may_retry=False)
        except BaseException:
            self._staged.let_go(is_tainted=True)
            raise
        self._staged.shard.acknowledge()
        self._staged.let_go()

    def _try(self, group: Group, *, may_retry: bool) -> bool:
        """False if the store was full, and has more room now."""
        housekeeper = self._coordinator.housekeeper
        try:
            if self.attempt.needs_room:
                group.on_leader(housekeeper.make_room)
            reports = group.gather(self._staged.write, self.folder, self.attempt, slow=True)
            sizes = group.on_leader(self._commit, reports)  # no manifest before every shard is durable
        except RankLostError:
            raise
        except CheckpointError as error:
            if group.on_leader(housekeeper.after_failure, getattr(error, "is_full", False)) and may_retry:
                return False
            raise
        if group.rank != 0:
            self.is_committed = True
            self._announce(*sizes)
        return True

    def _commit(self, reports: list[ShardReport]) -> tuple[int, int, int]:
        """Returns the checkpoint's bytes, and how many of them were written and cloned."""
        staged = self._staged
        summary = self._coordinator.commit(
            self.attempt, staged.contents(reports), reports, staged.division.planned_bytes
        )
        self.is_committed = True
        sizes = summary.bytes, summary.written, summary.cloned or 0
        self._announce(*sizes)
        self._coordinator.housekeeper.tidy()
        return sizes

    def _announce(self, size: int, written: int, cloned: int) -> None:
        seconds = self._coordinator.run.runtime.monotonic() - self._staged.started
        self._report(Event("committed", self.attempt.id.step, self.folder.url, size, seconds, "", written, cloned))
