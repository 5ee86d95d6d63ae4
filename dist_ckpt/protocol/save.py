"""The order of a save."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from dist_ckpt.errors import CheckpointError, RankLostError
from dist_ckpt.events import Event, Reporter
from dist_ckpt.format.manifest import Contents
from dist_ckpt.protocol.coordinator import Coordinator
from dist_ckpt.protocol.group import Group
from dist_ckpt.run.commit import Attempt, ShardReport
from dist_ckpt.storage import Store


class Division(NamedTuple):
    """How one save is divided among the ranks. The first three fields are those of `Contents`."""

    per_rank_tensors: dict[str, int]
    per_rank_values: dict[str, int]
    sources: list[list[int]]
    planned_bytes: list[int]  # of each rank


class Shard(ABC):
    """One rank's part of each save. `plan`, `divide` and `contents` are called on the leader only."""

    reads_live_state = False  # set by a `take` that made no copy, as when there is no memory for one

    @abstractmethod
    def capture(self) -> bytes | None:
        """Look at the state. Returns digests of its replicas, or None if the last plan no longer fits it."""

    @abstractmethod
    def outline(self) -> Any:
        """The names and shapes of what was captured."""

    @abstractmethod
    def plan(self, outlines: list[Any]) -> Any:
        """Returns the assignment that says which rank writes what."""

    @abstractmethod
    def adopt(self, assignment: Any) -> bytes:
        """Returns digests that cover every byte of the replicas."""

    @abstractmethod
    def divide(self, digests: list[Any]) -> Division | None:
        """Refuses replicas that differ. None if some rank needs a new plan."""

    @abstractmethod
    def take(self, division: Division, *, copy: bool) -> None:
        """Set this rank's data aside. Without `copy`, the state must stay as it is until it is written."""

    @abstractmethod
    def write(self, folder: Store, attempt: Attempt) -> ShardReport:
        """Make the files durable, and then the receipt."""

    @abstractmethod
    def contents(self, division: Division, reports: Sequence[ShardReport]) -> Contents: ...

    @abstractmethod
    def let_go(self) -> None:
        """The save is acknowledged, and what was taken is not needed again."""

    @abstractmethod
    def release(self) -> None:
        """Let go of all memory. A write that timed out may still be reading from it, so it is never reused."""


class Save:
    """Made once the ranks agree on what to write. `finish` may then run on another thread, with another group."""

    def __init__(
        self, group: Group, coordinator: Coordinator, shard: Shard, report: Reporter, step: int, metrics: object
    ) -> None:
        self._coordinator, self._shard, self._report, self._rank = coordinator, shard, report, group.rank
        self._runtime = coordinator.run.runtime
        self._started = self._runtime.monotonic()
        self._failure: Exception | None = None
        self.is_committed = False
        division = group.decide(shard.divide, shard.capture)
        if division is None:  # the first save, or the state has changed shape
            assignment = group.decide(shard.plan, shard.outline)
            division = group.decide(shard.divide, shard.adopt, assignment)
        assert division is not None
        self._division = division
        self.attempt = group.on_leader(coordinator.begin, step, metrics)

    @property
    def folder(self) -> Store:
        return self._coordinator.run.store.child(self.attempt.id.folder)

    def take(self, *, copy: bool) -> None:
        try:
            self._shard.take(self._division, copy=copy)
        except Exception as error:
            self._failure = error  # it reaches the other ranks with the outcome of their writes
        else:
            if copy and not self._shard.reads_live_state:
                self._announce("staged", self._division.planned_bytes[self._rank])

    @property
    def reads_live_state(self) -> bool:
        """Whether the state must stay as it is until `finish` returns."""
        return self._shard.reads_live_state

    def spoil(self) -> None:
        """The state may change from now on, so a write that is still reading it must not count."""
        self._failure = CheckpointError("The save was interrupted while it was writing from the live state.")

    def finish(self, group: Group) -> None:
        try:
            if not self._try(group, may_retry=True):
                self.attempt = group.on_leader(self._coordinator.begin_again, self.attempt.id.step)
                self._try(group, may_retry=False)
        except BaseException:
            self._shard.release()
            raise
        self._shard.let_go()

    def _try(self, group: Group, *, may_retry: bool) -> bool:
        """False if the store was full, and has more room now."""
        housekeeper = self._coordinator.housekeeper
        try:
            if self.attempt.needs_room:
                group.on_leader(housekeeper.make_room)
            reports = group.gather(self._write, slow=True)  # no manifest before every shard is durable
            sizes = group.on_leader(self._commit, reports)
        except RankLostError:
            raise
        except CheckpointError as error:
            if group.on_leader(housekeeper.after_failure, getattr(error, "is_full", False)) and may_retry:
                return False
            raise
        if group.rank != 0:
            self.is_committed = True
            self._announce("committed", *sizes)
        return True

    def _write(self) -> ShardReport:
        self._raise_failure()
        report = self._shard.write(self.folder, self.attempt)
        self._raise_failure()
        return report

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _commit(self, reports: list[ShardReport]) -> tuple[int, int, int]:
        """Returns the checkpoint's bytes, and how many of them were written and cloned."""
        contents = self._shard.contents(self._division, reports)
        summary = self._coordinator.commit(self.attempt, contents, reports, self._division.planned_bytes)
        self.is_committed = True
        sizes = summary.bytes, summary.written, summary.cloned or 0
        self._announce("committed", *sizes)
        self._coordinator.housekeeper.tidy()
        return sizes

    def _announce(self, kind: Any, size: int, written: int = 0, cloned: int = 0) -> None:
        seconds = self._runtime.monotonic() - self._started
        self._report(Event(kind, self.attempt.id.step, self.folder.url, size, seconds, "", written, cloned))
