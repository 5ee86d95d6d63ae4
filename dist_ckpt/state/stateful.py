"""Anything with `state_dict` and `load_state_dict`."""

from __future__ import annotations

import contextlib
import weakref
from abc import ABC, abstractmethod
from typing import Any

import torch

from dist_ckpt.errors import StateMismatchError, some
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import Tree
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.adapter import Adapter, dense_tensors
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.held import scheduler_class
from dist_ckpt.state.saved_groups import SavedGroups
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import torch_dtype


class StatefulAdapter(Adapter):
    kind = "stateful"
    order = 3

    def capture(self, out: Capture) -> None:
        out.add_value(self.key, self.obj.state_dict())

    def plan(self, source: Source) -> None:
        like = self._live_tensors()
        for tensor in like.values():
            source.templates.add(tensor)
        self._at_risk: dict[str, torch.dtype] = {}

        def place(node: Tree, stored: StoredTensor) -> torch.Tensor:
            template = like.get(stored.key)
            if template is not None and template.dtype != torch_dtype(stored.dtype) and not source.allow_cast:
                self._at_risk[stored.key] = torch_dtype(stored.dtype)
            return self._place(source, node, stored, template)

        self._planned = source.subtree(self.key, self._saved_tree(source), place)

    def apply(self) -> None:
        super().apply()
        # Only now can we tell whether the object takes the saved tensor or copies it into its own.
        now = self._live_tensors() if self._at_risk else {}
        if cast := [key for key, dtype in self._at_risk.items() if key in now and now[key].dtype != dtype]:
            raise StateMismatchError(f"it cast {some(cast)} to another dtype; see allow_cast=True")

    def check(self, state: Any) -> None:
        if isinstance(self.obj, torch.amp.GradScaler) and bool(state) != self.obj.is_enabled():
            was = "enabled" if state else "disabled"
            raise StateMismatchError(f"{self.key} was {was} when saved. Build it alike, or leave it out with only=.")

    def _place(self, source: Source, node: Tree, stored: StoredTensor, like: torch.Tensor | None) -> torch.Tensor:
        return source.new(node, stored, like)

    def _saved_tree(self, source: Source) -> Tree:
        return source.tree(self.key)

    def _live_tensors(self) -> dict[str, torch.Tensor]:
        with contextlib.suppress(Exception):  # an object that has not run yet may have no state to show
            return dense_tensors(self.obj.state_dict(), self.key)
        return {}


class SchedulerAdapter(StatefulAdapter):
    """A scheduler's `load_state_dict` accepts anything, so the checks are ours."""

    kind = "scheduler"
    saved_groups: SavedGroups

    def entry(self) -> ObjectEntry:
        return ObjectEntry(self.kind, scheduler_class(self.obj))

    def check(self, state: Any) -> None:
        saved, live = _outline(state), _outline(self.obj.state_dict())
        # A script that adds a group may extend the scheduler's lists too. Only functions cannot be restored.
        grown = self.saved_groups.grown_count(getattr(self.obj, "optimizer", None))
        if saved != live and not (grown and saved == grown and "lr_lambdas" not in state):
            raise StateMismatchError(
                f"{self.key} was saved for {saved} parameter groups, and is built for {live} here (a list stands "
                "for inner schedulers). Build it as it was, or leave it out with only=."
            )


def _outline(state: Any) -> Any:
    if not isinstance(state, dict):
        return "no"
    if isinstance(state.get("_schedulers"), list):
        return [_outline(inner) for inner in state["_schedulers"]]
    rates = state.get("base_lrs", state.get("min_lrs"))  # ReduceLROnPlateau has only the latter
    return len(rates) if isinstance(rates, list | tuple) else None


# Every loader of ours that exists, so that one which the state lacks can be warned of.
LIVE_POSITIONS: weakref.WeakValueDictionary[int, DataPosition] = weakref.WeakValueDictionary()


class DataPosition(ABC):
    """A place in the data that is the same on all ranks."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        position = super().__new__(cls)
        LIVE_POSITIONS[id(position)] = position
        return position

    @abstractmethod
    def _check_state(self, state: Any) -> None:
        """Raise `StateMismatchError` unless `load_state_dict` would resume exactly."""

    @abstractmethod
    def _data_parallel_place(self) -> tuple[int, int]:
        """This process's data-parallel rank and size."""


class DataAdapter(StatefulAdapter):
    kind = "data"

    def capture(self, out: Capture) -> None:
        out.add_value(self.key, self.obj.state_dict(), Role.SHARED)

    def check(self, state: Any) -> None:
        self.obj._check_state(state)
