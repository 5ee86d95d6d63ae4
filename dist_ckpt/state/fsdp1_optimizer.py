"""An optimizer of an FSDP1 model, shown as the optimizer of the plain model."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dist_ckpt.errors import StateMismatchError, some
from dist_ckpt.format.keys import join_key, owner_of, state_key
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import tensor_nodes
from dist_ckpt.state.adapter import Adapter
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.fsdp1 import Slice
from dist_ckpt.state.module import ModuleAdapter
from dist_ckpt.state.optimizer import OptimizerAdapter
from dist_ckpt.state.sharding import FlatBoxes
from dist_ckpt.state.source import PlannedValue, Source, built
from dist_ckpt.state.stand_in import StandIn
from dist_ckpt.state.tensors import same_bits


def with_flat_optimizers(adapters: list[Adapter]) -> list[Adapter]:
    """Gives the optimizers of the FSDP1 models among `adapters` an adapter that knows those models."""
    owners = [getattr(adapter, "inner", adapter) for adapter in adapters]
    models = [one.flat_model for one in owners if isinstance(one, ModuleAdapter) and one.is_flat]
    slices = {number: found for model in reversed(models) for number, found in model.slices.items()}

    def is_flat(adapter: Adapter) -> bool:
        groups = adapter.obj.param_groups if isinstance(adapter, OptimizerAdapter) else ()
        return any(id(parameter) in slices for group in groups for parameter in group["params"])

    return [FlatOptimizerAdapter(one.key, one.obj, slices) if slices and is_flat(one) else one for one in adapters]


class FlatOptimizerAdapter(OptimizerAdapter):
    """For the length of each call, the optimizer has the plain parameters, and their slices of its state."""

    def __init__(self, key: str, obj: Any, slices: Mapping[int, list[Slice]]) -> None:
        super().__init__(key, obj)
        given = [parameter for group in obj.param_groups for parameter in group["params"]]
        self._slices = {parameter: slices[id(parameter)] for parameter in given if id(parameter) in slices}
        self._model_slices = slices
        self._joined: list[dict[str, PlannedValue]] = []  # the saved states that become one
        self.has_flat_parameters = any(len(ones) > 1 for ones in self._slices.values())

    def parameters_by_group(self) -> list[list[tuple[str, torch.Tensor]]]:
        with self._unflattened():
            return super().parameters_by_group()

    def specialized(self, saved: ObjectEntry | None) -> Adapter:
        """A state dict of the optimizer's own making is stored as each rank has it."""
        if (adapter := super().specialized(saved)) is not self or saved is not None:
            return adapter
        with self._unflattened():
            return super().specialized(None)

    def capture(self, out: Capture) -> None:
        with self._unflattened():
            super().capture(out)
        for one in (one for slices in self._slices.values() for one in slices):
            key = self._key_of(one)
            if not one.is_held:
                out.values.pop(key, None)  # that this rank has no state for it says nothing
                continue
            for node in tensor_nodes(out.values[key].tree) if key in out.values else ():
                tensor = out.tensors[node["key"]]
                if not isinstance(tensor.shard.boxes, FlatBoxes) and node["key"] != join_key(key, "step"):
                    out.tensors[node["key"]] = tensor._replace(role=Role.LOOSE)  # such as the norm of a rank's run

    def plan(self, source: Source) -> None:
        with self._unflattened():
            super().plan(source)
        for slices in self._model_slices.values() if self._added else ():
            if any(id(one.parameter) in self._names for one in slices):
                self._slices[slices[0].given] = slices
        planned: set[str] = set()
        used: set[str] = set()
        for given, slices in self._slices.items():
            keys = [key for key in map(self._key_of, _deciding(given, slices)) if source.has_value(key)]
            states = {key: source.subtree(key, source.tree(key)["state"]) for key in keys}
            self._joined.append(states)
            planned.update(map(self._key_of, slices))
            for key, state in states.items():
                self._check_is_elementwise(source, key, state)
                used.update([key, *(node["key"] for node in tensor_nodes(state.tree))])
        for key in source.report.borrowed.keys() - used:
            if owner_of(key, planned) in planned:  # another rank's, which is read and then dropped
                del source.report.borrowed[key]

    def build(self, source: Source) -> None:
        with self._unflattened():
            super().build(source)
        for planned in self._joined:
            states = {key: state for key, one in planned.items() if (state := built(one))}
            first = next(iter(states.values()), None)
            if not all(_agree(first, state) for state in states.values()):
                raise StateMismatchError(
                    f"{some(states, 4)} have taken different numbers of steps, or differ in another way, but are one "
                    "flat parameter here. Build FullyShardedDataParallel with use_orig_params=True."
                )

    def apply(self) -> None:
        count = len(self.obj.param_groups)
        with self._unflattened() as shown:
            super().apply()
        for group in self.obj.param_groups[count:]:
            self._flatten_added(group)
        state = self.obj.state
        before = {given: state.pop(given, {}) for given in self._slices}
        state.clear()
        for given, slices in self._slices.items():
            parts = [(one, shown[0].get(one.parameter)) for one in _deciding(given, slices)]
            if joined := _join(given, [(one, own) for one, own in parts if own], before[given]):
                state[given] = joined
            elif before[given] and not given.numel():  # Adagrad makes state even for an empty slice
                state[given] = before[given]
            given.grad = None
        state.update({name: own for name, own in shown[0].items() if not isinstance(name, StandIn)})

    @contextlib.contextmanager
    def _unflattened(self) -> Iterator[list[dict[Any, Any]]]:
        """Yields a list that is given the unflattened state as it is at the end."""
        optimizer = self.obj
        shown: list[dict[Any, Any]] = []
        state, groups = optimizer.state, [group["params"] for group in optimizer.param_groups]
        split: dict[Any, Any] = defaultdict(dict)
        for given, own in state.items():
            if not isinstance(given, torch.Tensor) or given not in self._slices:
                split[given] = own
            elif own:
                split.update({one.parameter: _split(given, own, one) for one in self._slices[given] if one.is_held})
        try:
            optimizer.state = split
            for group in optimizer.param_groups:
                group["params"] = [plain for given in group["params"] for plain in self._plain_parameters(given)]
            yield shown
        finally:
            shown.append(optimizer.state)
            optimizer.state = state
            for group, parameters in zip(optimizer.param_groups, groups, strict=False):
                group["params"] = parameters

    def _flatten_added(self, group: dict[str, Any]) -> None:
        """The restore has added back a group, with the plain parameters in it."""
        given_of = {one.parameter: given for given, slices in self._slices.items() for one in slices}
        for plain in group["params"]:
            given_of.get(plain, plain).requires_grad_(plain.requires_grad)
        group["params"] = list(dict.fromkeys(given_of.get(plain, plain) for plain in group["params"]))

    def _plain_parameters(self, given: torch.Tensor) -> list[torch.Tensor]:
        return [one.parameter for one in self._slices[given]] if given in self._slices else [given]

    def _key_of(self, one: Slice) -> str:
        return state_key(self.key, self._names[id(one.parameter)].name)

    def _check_is_elementwise(self, source: Source, key: str, state: PlannedValue) -> None:
        """State such as Shampoo's matrices describes a rank's run as a whole, and fits no other run."""
        is_whole = any(not isinstance(one, StandIn) and one.numel() > 1 for one in state.tensors.values())
        if is_whole and source.resized:
            source.report.refuse(
                f"{key} does not have one value for each element of its parameter, so it cannot be split anew for "
                f"FSDP1. Resume as it was saved, or leave {self.key} out with only=."
            )


def _deciding(given: torch.Tensor, slices: list[Slice]) -> list[Slice]:
    """The slices whose state this rank takes. With only padding it still counts steps; with nothing it takes none."""
    return [one for one in slices if one.is_held] or (slices if given.numel() else [])


def _split(given: torch.Tensor, state: dict[str, Any], one: Slice) -> dict[str, Any]:
    def part(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [part(name, item) for item in value]
        if type(value) is not torch.Tensor:
            return value
        if value.shape == given.shape and name != "step":
            return one.parameter.over(one.within(value))
        return value.clone() if value.numel() == 1 else value  # a plain optimizer counts for each parameter apart

    return {name: part(name, value) for name, value in state.items()}


def _join(given: torch.Tensor, parts: list[tuple[Slice, dict[str, Any]]], before: dict[str, Any]) -> dict[str, Any]:
    """A parameter with no state gets zeros, as it would have had in a flat parameter with no gradient of its own."""

    def join(values: list[Any], live: Any) -> Any:
        first = values[0]
        if isinstance(first, list):
            return [join(list(column), None) for column in zip(*values, strict=True)]
        if not isinstance(first, torch.Tensor):
            return first
        shape = given.shape if isinstance(first, StandIn) else first.shape
        fits = type(live) is torch.Tensor and (live.shape, live.dtype, live.device) == (
            shape,
            first.dtype,
            first.device,
        )
        if not isinstance(first, StandIn):
            return live.copy_(first) if fits else first
        if not fits and first.local.shape == shape:
            return first.local
        flat = live if fits else torch.empty(shape, dtype=first.dtype, device=first.device)
        end = 0
        for (one, _), value in zip(parts, values, strict=True):
            if value.local.numel():
                flat[end : one.offset].zero_()
                value.local.set_(one.within(flat).copy_(value.local))  # frees each part once it has been copied
                end = one.offset + value.local.numel()
        flat[end:].zero_()
        return flat

    with torch.no_grad():
        return {
            name: join([own[name] for _, own in parts], before.get(name)) for name in (parts[0][1] if parts else ())
        }


def _agree(first: Any, second: Any) -> bool:
    """Whether two states are equal in all that is not kept for each element."""
    if isinstance(first, StandIn) or isinstance(second, StandIn):
        return type(first) is type(second) and first.dtype == second.dtype
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return same_bits(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_agree(first[name], second[name]) for name in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_agree, first, second))
    return type(first) is type(second) and bool(first == second)
