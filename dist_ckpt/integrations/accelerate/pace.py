"""Keeps a prepared scheduler on the schedule of the run's first job.

Accelerate steps a scheduler once for each process in every optimizer step. Call each of those steps a tick. A restore
brings back the scheduler's position and its lengths, all in the first job's ticks. So the schedule stays the same if
every later job makes as many ticks in an optimizer step as the first one did.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import torch.distributed as dist

from dist_ckpt.events import log
from dist_ckpt.integrations.accelerate.curve import Curve


class Pace:
    def __init__(self, prepared: Any, name: str, processes: int) -> None:
        self._prepared, self._name, self._processes = prepared, name, processes
        self._own_ticks = processes if prepared.step_with_optimizer and not prepared.split_batches else 1
        self._ticks = self._own_ticks
        self._curves = [Curve(one) for one in _chained(prepared.scheduler) if hasattr(one, "lr_lambdas")]

    @classmethod
    def of(cls, prepared: Any, name: str, processes: int) -> Pace:
        """A scheduler has one pace, however often `state_of` is called."""
        pace: Pace = vars(prepared).get("_dist_ckpt_pace") or cls(prepared, name, processes)
        prepared._dist_ckpt_pace = pace
        return pace

    def state_dict(self) -> dict[str, Any]:
        return {
            "ticks": self._ticks,
            "own_ticks": self._own_ticks,
            "processes": self._processes,
            "curves": [curve.record(self._ticks, self._processes) for curve in self._curves],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ticks = state["ticks"]
        if self._ticks != self._own_ticks:
            self._prepared.step = self._step
        elif vars(self._prepared).get("step") == self._step:
            del self._prepared.step
        # The factors by which the script may have stretched its schedule since the save.
        stretches = [Fraction(self._own_ticks, state["own_ticks"]), Fraction(self._processes, state["processes"])]
        fits = [curve.resume(saved, stretches) for curve, saved in zip(self._curves, state["curves"], strict=False)]
        if not all(fits) and not (dist.is_initialized() and dist.get_rank()):
            log.warning(
                "The function of %s is neither the saved one nor that one stretched to the new number of processes. "
                "Training goes on from the point whose learning rate is nearest to the saved one, and later rates "
                "differ from the first job's. Multiply all of the schedule's lengths by num_processes, or none.",
                self._name,
            )

    def _step(self, *args: Any, **kwargs: Any) -> None:
        prepared, scheduler = self._prepared, self._prepared.scheduler
        is_skipped = any(optimizer.step_was_skipped for optimizer in prepared.optimizers)
        if prepared.step_with_optimizer and (is_skipped or not prepared.gradient_state.sync_gradients):
            type(prepared).step(prepared, *args, **kwargs)  # makes no tick
            return
        for _ in range(self._ticks):
            # OneCycleLR raises past its end, and Accelerate guards it in this way.
            if getattr(scheduler, "_step_count", 0) <= getattr(scheduler, "total_steps", math.inf):
                scheduler.step(*args, **kwargs)


def _chained(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _chained(inner)
