"""The Trainer's own state. It is restored early, and put in place once the Trainer has stopped resetting it."""

from __future__ import annotations

import contextlib
import copy
import time
from collections import Counter
from typing import Any

from transformers.trainer_callback import ExportableState

from dist_ckpt.integrations.transformers import internals
from dist_ckpt.integrations.transformers.feeds import Feed
from dist_ckpt.state.adapter import is_stateful

# The other fields of `TrainerState` describe this job: its rank, its arguments and its folders.
_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
)


class Progress:
    """What all ranks share. Only rank 0 saves it, since the logs are long and hold each rank's own timings."""

    def __init__(self, trainer: Any, feed: Feed) -> None:
        self._trainer, self._feed = trainer, feed
        self._started = time.monotonic()
        self.earlier_seconds = 0.0
        self.has_stopped_early = False

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self._trainer.state, name) for name in _FIELDS},
            "data_epoch": self._feed.epoch,
            "steps_in_epoch": self._feed.steps,
            "has_stopped_early": self.has_stopped_early,
            "seconds": self.earlier_seconds + time.monotonic() - self._started,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _FIELDS:
            setattr(self._trainer.state, name, state[name])
        self._feed.epoch, self._feed.steps = state["data_epoch"], state["steps_in_epoch"]
        self.has_stopped_early, self.earlier_seconds = state["has_stopped_early"], state["seconds"]


class RankProgress:
    """What differs by rank: the sums since the last log, and the callbacks."""

    def __init__(self, trainer: Any, feed: Feed) -> None:
        self._trainer, self._feed = trainer, feed
        self._restored: dict[str, Any] = {}
        self._built_with = {
            name: copy.deepcopy((_exported(one) or {}).get("args", {})) for name, one in self._callbacks().items()
        }
        self.is_in_place = False

    def state_dict(self) -> dict[str, Any]:
        if not self.is_in_place:
            return self._restored
        return {
            "sums": internals.sums_of(self._trainer),
            "callbacks": {name: self._state_of(name, one) for name, one in self._callbacks().items()},
            "data_mark": self._feed.mark,
            "is_training": self._trainer.model.training,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored, self._feed.mark = state, state["data_mark"]
        self._load_callbacks()

    def put_in_place(self) -> None:
        """The hooks that begin a job have run, and the first job has counted what they did."""
        self.is_in_place = True
        if self._restored:
            internals.set_sums(self._trainer, self._restored["sums"])
            self._trainer.model.train(self._restored["is_training"])  # TRL chooses by this which metrics to log
            self._load_callbacks()

    def _callbacks(self) -> dict[str, Any]:
        found, seen = {}, Counter[str]()
        for callback in self._trainer.callback_handler.callbacks:
            if is_stateful(callback) or isinstance(callback, ExportableState):
                name = type(callback).__name__
                found[f"{name}_{seen[name]}" if seen[name] else name] = callback
                seen[name] += 1
        return found

    def _state_of(self, name: str, callback: Any) -> dict[str, Any]:
        if is_stateful(callback):
            return {"state_dict": callback.state_dict()}
        state, built = _exported(callback) or {}, self._built_with.get(name, {})
        # An argument that training has not changed is a setting, which the next job may choose anew.
        changed = {key: value for key, value in state.get("args", {}).items() if _differs(value, built.get(key))}
        return {"attributes": {**changed, **state.get("attributes", {})}}

    def _load_callbacks(self) -> None:
        for name, callback in self._callbacks().items():
            saved = copy.deepcopy(self._restored["callbacks"].get(name, {}))
            if "state_dict" in saved:
                callback.load_state_dict(saved["state_dict"])
            for attribute, value in saved.get("attributes", {}).items():
                setattr(callback, attribute, value)


def resized(states: list[dict[str, Any]], rank: int, world_size: int) -> dict[str, Any]:
    """The Trainer logs the mean of the ranks' losses and the sum of their operations, so those stay as they were."""
    sums = {
        **states[0]["sums"],
        "loss": sum(one["sums"]["loss"] for one in states) / len(states),
        "flos": sum(one["sums"]["flos"] for one in states) if rank == 0 else 0,
    }
    return {**states[rank if rank < len(states) else 0], "sums": sums}


def _exported(callback: Any) -> dict[str, Any] | None:
    return None if is_stateful(callback) else dict(callback.state())


def _differs(value: Any, other: Any) -> bool:
    with contextlib.suppress(ValueError, RuntimeError):  # an array has no single truth value
        return bool(value != other)
    return True
