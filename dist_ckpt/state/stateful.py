"""Anything with `state_dict` and `load_state_dict`."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from typing import Any

import torch

from dist_ckpt.errors import StateMismatchError, some
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import Tree
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.adapter import Adapter, dense_tensors, is_stateful
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import torch_dtype

_NOT_BEGUN = "not begun"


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
            return source.new(node, stored, template)

        self._planned = source.value(self.key, place)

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

    def _live_tensors(self) -> dict[str, torch.Tensor]:
        with contextlib.suppress(Exception):  # an object that has not run yet may have no state to show
            return dense_tensors(self.obj.state_dict(), self.key)
        return {}


class SchedulerAdapter(StatefulAdapter):
    """A scheduler's `load_state_dict` accepts anything, so the checks are ours."""

    kind = "scheduler"

    def entry(self) -> ObjectEntry:
        return ObjectEntry(self.kind, _class_names(self.obj))

    def check(self, state: Any) -> None:
        saved, live = _outline(state), _outline(self.obj.state_dict())
        if saved != live:
            raise StateMismatchError(
                f"{self.key} was saved for {saved} parameter groups, and is built for {live} here (a list stands "
                "for inner schedulers). Build it as it was, or leave it out with only=."
            )


def _class_names(scheduler: Any) -> str:
    inner = ", ".join(map(_class_names, getattr(scheduler, "_schedulers", ())))
    return type(scheduler).__name__ + (f"({inner})" if inner else "")


def _outline(state: Any) -> Any:
    if not isinstance(state, dict):
        return "no"
    if isinstance(state.get("_schedulers"), list):
        return [_outline(inner) for inner in state["_schedulers"]]
    rates = state.get("base_lrs", state.get("min_lrs"))  # ReduceLROnPlateau has only the latter
    return len(rates) if isinstance(rates, list | tuple) else None


def is_torchdata_loader(obj: Any) -> bool:
    return any(cls.__name__ == "StatefulDataLoader" for cls in type(obj).__mro__)


class TorchdataLoaderAdapter(StatefulAdapter):
    """torchdata's StatefulDataLoader draws from the global RNG whenever it makes an iterator."""

    def capture(self, out: Capture) -> None:
        # Asking a loader that has not begun would make its iterator, and the run would miss that draw.
        if getattr(self.obj, "_iterator", True) is not None or self.obj.next_iter_state is not None:
            out.add_value(self.key, self.obj.state_dict())
        else:
            streams = [generator.get_state() for generator in self._generators()]
            dataset = self.obj.dataset.state_dict() if is_stateful(self.obj.dataset) else None
            out.add_value(self.key, {_NOT_BEGUN: streams, "dataset": dataset})

    def load(self, value: Any) -> None:
        if _NOT_BEGUN in value:
            self.obj.load_state_dict({})
            for generator, state in zip(self._generators(), value[_NOT_BEGUN], strict=True):
                generator.set_state(state)
            if value["dataset"] is not None:
                self.obj.dataset.load_state_dict(value["dataset"])
        else:
            self.obj.load_state_dict(value)
            self.obj.state_dict()  # makes the iterator now, before the RNG is restored; the next iter() takes it over

    def _generators(self) -> list[torch.Generator]:
        owners = self.obj, self.obj.sampler, getattr(self.obj.batch_sampler, "sampler", None)
        return [one.generator for one in owners if isinstance(getattr(one, "generator", None), torch.Generator)]  # type: ignore[union-attr]

    def _live_tensors(self) -> dict[str, torch.Tensor]:
        return {}


class DataPosition(ABC):
    """A place in the data that is the same on all ranks."""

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
