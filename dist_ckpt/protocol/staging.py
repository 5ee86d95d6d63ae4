"""The part of a save that training waits for: the ranks agree on what to write, and set it aside."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from dist_ckpt.errors import CheckpointError
from dist_ckpt.format.manifest import Contents
from dist_ckpt.protocol.group import Group
from dist_ckpt.run.commit import Attempt, ShardReport
from dist_ckpt.runtime import Runtime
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
        """Make the files durable, and then the receipt. A local attempt may be written beside another."""

    @abstractmethod
    def contents(self, division: Division, reports: Sequence[ShardReport]) -> Contents: ...

    @abstractmethod
    def acknowledge(self) -> None:
        """The last write to the location is part of a commit."""

    @abstractmethod
    def let_go(self) -> None:
        """What was taken is not needed again."""

    @abstractmethod
    def release(self) -> None:
        """Let go of all memory. A write that timed out may still be reading from it, so it is never reused."""


class Staged:
    """One state, from which a save to the location, a local save, or both are written."""

    def __init__(self, group: Group, shard: Shard, runtime: Runtime) -> None:
        self.shard, self.started = shard, runtime.monotonic()
        self._failure: Exception | None = None
        self._is_tainted = self.reads_live_state = False
        division = group.decide(shard.divide, shard.capture)
        if division is None:  # the first save, or the state has changed shape
            assignment = group.decide(shard.plan, shard.outline)
            division = group.decide(shard.divide, shard.adopt, assignment)
        assert division is not None
        self.division = division

    def take(self, *, copy: bool, writers: int) -> bool:
        """Returns whether it made a copy. Each of the `writers` must call `let_go`."""
        self._writers_left = itertools.count(writers - 1, -1)
        try:
            self.shard.take(self.division, copy=copy)
        except Exception as error:
            self._failure = error  # it reaches the other ranks with the outcome of their writes
        self.reads_live_state = self.shard.reads_live_state
        return self._failure is None and copy and not self.reads_live_state

    def spoil(self) -> None:
        """The state may change from now on, so a write that is still reading it must not count."""
        self._failure = CheckpointError("The save was interrupted while it was writing from the live state.")

    def require_taken(self) -> None:
        if self._failure is not None:
            raise self._failure

    def write(self, folder: Store, attempt: Attempt) -> ShardReport:
        self.require_taken()
        report = self.shard.write(folder, attempt)
        self.require_taken()
        return report

    def contents(self, reports: Sequence[ShardReport]) -> Contents:
        return self.shard.contents(self.division, reports)

    def let_go(self, *, is_tainted: bool = False) -> None:
        """`is_tainted` says that a write which timed out may still be reading from the memory."""
        if is_tainted:
            self._is_tainted = True
        if next(self._writers_left) == 0:
            (self.shard.release if self._is_tainted else self.shard.let_go)()
