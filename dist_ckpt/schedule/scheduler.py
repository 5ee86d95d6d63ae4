"""Deciding, alike on all ranks, whether a step is saved."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable

from dist_ckpt.engine.ranks import Ranks
from dist_ckpt.errors import require_int, require_seconds
from dist_ckpt.events import log

_SLOW_STEP_SECONDS = 1.0


class Flag(enum.IntFlag):
    PREEMPTED = enum.auto()
    DUE = enum.auto()
    SLOW = enum.auto()  # steps are so long that a preemption must not wait for the next
    WRITING = enum.auto()
    FAILED = enum.auto()
    NOT_BETTER = enum.auto()


class Schedule:
    """Ranks vote at every step. An ordinary step does not wait for its vote: the next step counts it."""

    def __init__(self, ranks: Ranks, every_steps: int | None, every_seconds: float | None) -> None:
        self._ranks, self._every_steps, self._every_seconds = ranks, every_steps, every_seconds
        self._last_step: int | None = None
        self._last_call = self._last_save = time.monotonic()
        self._open_vote: Callable[[], int] | None = None
        self._carried = Flag(0)
        self._has_warned = False

    @staticmethod
    def checked(every_steps: object, every_seconds: object) -> tuple[int | None, float | None]:
        return (
            None if every_steps is None else require_int("every_steps", every_steps, 1),
            None if every_seconds is None else require_seconds("every_seconds", every_seconds),
        )

    @property
    def is_set(self) -> bool:
        return self._every_steps is not None or self._every_seconds is not None

    def restart(self, step: int | None) -> None:
        """The state at `step` has just been saved or restored."""
        self._last_step, self._last_save = step, time.monotonic()
        self._carried &= ~Flag.DUE

    def has_advanced(self, step: int) -> bool:
        if self._last_step is not None and step < self._last_step and not self._has_warned:
            self._has_warned = True
            log.warning(
                "maybe_save got step %d after step %d, and saves nothing until it is passed.", step, self._last_step
            )
        return step > (self._last_step or 0)

    def settle(self) -> None:
        """Count the open vote. Any other collective must come after this."""
        vote, self._open_vote = self._open_vote, None
        if vote is not None:
            self._carried |= Flag(vote())

    def is_due(self, step: int) -> bool:
        """Whether this step is known to be saved, short of a new vote."""
        self.settle()
        every, before = self._every_steps, step - 1 if self._last_step is None else self._last_step
        return Flag.DUE in self._carried or (every is not None and step // every > before // every)

    def vote(self, step: int, mine: Flag, *, wait: bool) -> Flag:
        """What all ranks act on at this step. `wait` must be the same on all of them."""
        due, now = self.is_due(step), time.monotonic()
        if due or (self._every_seconds is not None and now - self._last_save >= self._every_seconds):
            mine |= Flag.DUE
        if now - self._last_call > _SLOW_STEP_SECONDS:
            mine |= Flag.SLOW
        carried, self._carried = self._carried, Flag(0)
        self._last_step, self._last_call = step, now
        vote = self._ranks.vote("maybe_save", step, int(mine))
        if not (wait or due or carried or self._ranks.size == 1):
            self._open_vote = vote
            return Flag(0)
        agreed = Flag(vote()) | (carried & Flag.PREEMPTED)
        self._carried = agreed & Flag.SLOW
        return agreed
