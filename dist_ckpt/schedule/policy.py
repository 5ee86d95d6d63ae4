"""When to save, as a pure decision that all ranks make alike."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dist_ckpt.errors import UsageError, require_int, require_seconds


class Votes(enum.IntFlag):
    """What any rank has said at a step."""

    PREEMPTED = enum.auto()
    DUE = enum.auto()
    SLOW = enum.auto()  # steps are so long that a preemption must not wait for the next
    WRITING = enum.auto()
    FAILED = enum.auto()
    UNSEEN = enum.auto()  # the rank has not waited for the save in flight
    NOT_BETTER = enum.auto()
    AT_RISK = enum.auto()  # the cloud will take the rank's machine, and too much work is unsaved
    LOCAL_DUE = enum.auto()


class Decision(enum.Enum):
    TRAIN_ON = enum.auto()
    COLLECT = enum.auto()  # take the outcome of the save in flight, if there is one
    SAVE = enum.auto()
    SAVE_IF_BETTER = enum.auto()
    SAVE_AND_STOP = enum.auto()


@dataclass(frozen=True)
class Policy:
    every_steps: int | None
    every_seconds: float | None
    only_on_improvement: bool
    local_every_steps: int | None = None

    @staticmethod
    def checked(options: Mapping[str, Any]) -> Policy:
        """From `Checkpointer`'s arguments, by name."""
        steps, seconds, best = options["every_steps"], options["every_seconds"], options["best"]
        local_steps = options["local_every_steps"]
        if local_steps is not None and options["local_dir"] is None:
            raise UsageError("local_every_steps needs local_dir, a folder on each node such as /dev/shm/ckpt.")
        return Policy(
            None if steps is None else require_int("every_steps", steps, 1),
            None if seconds is None else require_seconds("every_seconds", seconds),
            bool(best and best.only_on_improvement),
            None if local_steps is None else require_int("local_every_steps", local_steps, 1),
        )

    @property
    def has_interval(self) -> bool:
        return self.every_steps is not None or self.every_seconds is not None

    @property
    def relies_on_maybe_save(self) -> bool:
        return self.has_interval or self.local_every_steps is not None

    @property
    def saves_each_improvement(self) -> bool:
        return self.only_on_improvement and not self.has_interval


def decide(votes: Votes, policy: Policy) -> Decision:
    if Votes.PREEMPTED in votes:
        return Decision.SAVE_AND_STOP
    if Votes.AT_RISK in votes and Votes.WRITING not in votes:
        return Decision.SAVE
    if Votes.DUE in votes or (policy.saves_each_improvement and Votes.NOT_BETTER not in votes):
        return Decision.SAVE_IF_BETTER if policy.only_on_improvement else Decision.SAVE
    return Decision.TRAIN_ON if Votes.WRITING in votes and Votes.FAILED not in votes else Decision.COLLECT
