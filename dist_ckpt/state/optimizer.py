"""Optimizers, by parameter name. The checkpoint decides which state exists; no step is ever taken."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.errors import StateMismatchError, UnsupportedStateError, some
from dist_ckpt.format.keys import group_key, join_key, split_key, state_key, stray_key, unnamed
from dist_ckpt.format.layout import Shape
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import Tree, tensor_nodes
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state import sharding
from dist_ckpt.state.adapter import Adapter, dense_tensors
from dist_ckpt.state.capture import Capture, LiveValue, Role
from dist_ckpt.state.grown_state import can_be_padded, shape_before_growth
from dist_ckpt.state.held import Held, held_by, saved_classes
from dist_ckpt.state.ownership import is_kept_elsewhere, is_stock, keeper, state_record, untouched
from dist_ckpt.state.saved_groups import AddedGroup, SavedGroups, group_record
from dist_ckpt.state.source import PlannedValue, Source, built, malformed
from dist_ckpt.state.tensors import CPU, DTYPE_NAMES, is_dense, is_lazy, new_tensor, same_bits, torch_dtype
from dist_ckpt.state.wrapper import WrapperAdapter

_NOT_OPTIONS = ("params", "param_names")


class ParameterName(NamedTuple):
    name: str
    role: Role  # of the optimizer's state for it
    is_stored: bool  # by another object of the state


class _GroupPlan(NamedTuple):
    options: list[PlannedValue]  # of each saved group that becomes this one; with none, it keeps its own
    mismatch: str
    counts_on_device: bool  # by the options that it will have after the restore


def hidden_optimizers(optimizer: Any) -> Iterator[tuple[str, torch.optim.Optimizer]]:
    """The optimizers inside a wrapper, such as SAM or Lookahead, whose inherited `state_dict` leaves them out."""
    if type(optimizer).state_dict is torch.optim.Optimizer.state_dict:
        for name, value in vars(optimizer).items():
            if isinstance(value, torch.optim.Optimizer) and value is not optimizer:
                yield name, value


class OptimizerAdapter(Adapter):
    """Each group and each parameter's state has its own key. Anything else is stored under the optimizer's."""

    kind = "optimizer"
    order = 2
    saved_groups: SavedGroups
    has_flat_parameters = False

    def __init__(self, key: str, obj: Any) -> None:
        super().__init__(key, obj)
        self.known_parameters: Mapping[int, ParameterName] = {}
        self._holds: tuple[tuple[str, str, str], ...] = ()
        self._added: list[AddedGroup] = []
        # ZeroRedundancyOptimizer keeps the groups, and an inner optimizer keeps this rank's part of the state.
        is_zero = any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(obj).__mro__)
        self._inner: Any = getattr(obj, "optim", None) if is_zero else obj
        if not isinstance(self._inner, torch.optim.Optimizer):
            raise UnsupportedStateError(f"{key} uses overlap_with_ddp=True, whose state cannot be read. Turn it off.")

    def entry(self) -> ObjectEntry:
        return ObjectEntry(self.kind, type(self._inner).__name__, holds=self._holds)

    def specialized(self, saved: ObjectEntry | None) -> Adapter:
        """A state dict of the optimizer's own making is stored as it is. Asking for one may take a step."""
        if saved is not None:
            return WrapperAdapter(self.key, self.obj) if saved.kind == WrapperAdapter.kind else self
        has_hooks = getattr(self._inner, "_optimizer_state_dict_post_hooks", None)
        if getattr(self._inner.state_dict, "__func__", None) is torch.optim.Optimizer.state_dict and not has_hooks:
            return self
        packed = self._inner.state_dict()
        return self if _is_usual(packed, self._inner) else WrapperAdapter(self.key, self.obj, packed)

    @functools.cached_property
    def held(self) -> Held:
        return {} if is_stock(self._inner) else held_by(self._inner)

    @functools.cached_property
    def _names(self) -> dict[int, ParameterName]:
        """A parameter that no other object has is named by its place among such, and stored here."""
        names: dict[int, ParameterName] = {}
        strays = 0
        for parameter in (one for group in self._with_added(self.obj) for one in group["params"]):
            if id(parameter) in self.known_parameters:
                names[id(parameter)] = self.known_parameters[id(parameter)]
            elif id(parameter) not in names:
                names[id(parameter)] = ParameterName(unnamed(str(strays)), Role.LOOSE, is_stored=False)
                strays += 1
        return names

    def parameters_by_group(self) -> list[list[tuple[str, torch.Tensor]]]:
        """With the keys that name them."""
        groups = [[(self._names[id(one)].name, one) for one in group["params"]] for group in self.obj.param_groups]
        del self._names  # a restore may yet add groups
        return groups

    def _with_added(self, optimizer: Any) -> list[dict[str, Any]]:
        return [*optimizer.param_groups, *({"params": list(group.values())} for group in self._added)]

    def _group_names(self, group: Mapping[str, Any]) -> list[str]:
        return [self._names[id(parameter)].name for parameter in group["params"]]

    def capture(self, out: Capture) -> None:
        packed = dict(self._inner.state_dict())
        self._holds, self._untouched = saved_classes(self.held, packed), untouched(self._inner)
        states, groups = dict(packed.pop("state")), packed.pop("param_groups")
        for index, (group, live) in enumerate(zip(groups, self.obj.param_groups, strict=True)):
            current = group if self._inner is self.obj else live
            options = {name: value for name, value in current.items() if name not in _NOT_OPTIONS}
            names = self._group_names(live)
            record = {"index": index, "params": names, "options": options}
            if index:  # a restore may have to add this group back
                record["frozen"] = [n for n, one in zip(names, live["params"], strict=True) if not one.requires_grad]
            out.add_value(group_key(self.key, index, names), record)
        owned = {
            number: parameter
            for group, live in zip(groups, self._inner.param_groups, strict=True)
            for number, parameter in zip(group["params"], live["params"], strict=True)
        }
        for number, parameter in owned.items():
            self._capture_state(out, parameter, states.pop(number, None))
        for group in self.obj.param_groups:
            for parameter in group["params"]:
                name = self._names[id(parameter)]
                if not name.is_stored and stray_key(self.key, name.name) not in out.values:
                    out.add_value(stray_key(self.key, name.name), parameter)
        out.add_value(self.key, {"state": states, "other": packed})

    def _capture_state(self, out: Capture, parameter: torch.Tensor, state: Any) -> None:
        name = self._names[id(parameter)]
        key = state_key(self.key, name.name)
        counts_in_python = isinstance(state, dict) and isinstance(state.get("step"), int)
        out.add_value(key, state, name.role if counts_in_python else Role.LOOSE, name.role)
        record = {"state": out.values[key].tree, "dtype": DTYPE_NAMES[parameter.dtype]}
        if isinstance(parameter, DTensor):
            record["sharded"] = True
        if not parameter.is_cpu:
            record["on_accelerator"] = True
        if isinstance(state, dict) and state is not self._inner.state.get(parameter):
            live = self._inner.state.get(parameter, {})
            # What state_dict() made up is for load_state_dict() to turn back.
            record["derived"] = [part for part in state if isinstance(part, str) and state[part] is not live.get(part)]
        out.values[key] = LiveValue(out.values[key].role, record)
        if name.role == Role.SHARED and not out.private and id(parameter) in self._untouched.parameters:
            out.add_tree(key, {**record, "untouched": self._untouched.parameters[id(parameter)]})

    def plan(self, source: Source) -> None:
        records = self.saved_groups.records(source, self.key)
        self._added = self.saved_groups.plan_additions(records, self.obj)
        self._groups = self._plan_groups(source, records)
        self._strays: set[str] = set()
        for group in self.obj.param_groups:
            for option in filter(is_dense, group.values()):
                source.reserve(option)
            for parameter in group["params"]:
                self._plan_stray(source, parameter)
        self._planned_states: dict[int, tuple[PlannedValue, list[str]]] = {}
        for group, plan in zip(self._with_added(self._inner), self._groups, strict=True):
            for parameter in group["params"]:
                name = self._names[id(parameter)].name
                key = state_key(self.key, name)
                if not source.has_value(key):
                    if not source.renaming.skips(split_key(name)[1]):
                        source.report.note_missing(key)
                    continue
                view = keeper(source, key)
                record = state_record(view.tree(key), key)
                is_dropped = not self._inner.state.get(parameter) and is_kept_elsewhere(source, key, record)
                live = dense_tensors(self._inner.state.get(parameter, {}), key)
                before = shape_before_growth(view, name, parameter) if source.allow_grow else None
                if before is not None and not can_be_padded(view, record["state"], before, parameter):
                    is_dropped = True  # it starts afresh
                place = functools.partial(
                    self._place, view, key, record, parameter, live, plan.counts_on_device, before
                )
                planned = view.subtree(key, None if is_dropped else record["state"], place)
                self._planned_states[id(parameter)] = planned, record.get("derived", [])
        self._planned = source.value(self.key)

    def build(self, source: Source) -> None:
        self._options = [_build_options(group) for group in self._groups]
        source.check_ties(self._strays)
        self._states = {number: (built(state), derived) for number, (state, derived) in self._planned_states.items()}
        super().build(source)

    def check(self, rest: Any) -> None:
        parts = [rest.get(name) for name in ("state", "other")] if isinstance(rest, dict) else [None]
        if not all(isinstance(part, dict) for part in (*parts, *(saved[0] for saved in self._options if saved))):
            raise malformed(self.key)

    def _plan_stray(self, source: Source, parameter: torch.Tensor) -> None:
        name = self._names[id(parameter)]
        key = stray_key(self.key, name.name)
        if not name.is_stored and source.has_value(key):
            self._strays.add(key)
            for node in tensor_nodes(source.tree(key)):
                source.overwrite(key, source.stored(node["key"]), parameter)

    def _plan_groups(self, source: Source, saved: Mapping[str, Tree]) -> list[_GroupPlan]:
        """Each live group's options. Pipeline stages each saved a part of a group, so groups match by parameter."""
        live_names = [self._group_names(group) for group in self._with_added(self.obj)]
        wanted = {name for names in live_names for name in names}
        group_of: dict[str, str] = {}
        for key, record in saved.items():
            group_of.update(dict.fromkeys(wanted.intersection(record["params"]), key))
        chosen: list[_GroupPlan] = []
        seen: set[str] = set()
        last_index = -1
        for index, names in enumerate(live_names):
            keys = list(dict.fromkeys(group_of[name] for name in names if name in group_of))
            if not names and source.has_value(group_key(self.key, index, names)):
                keys = [group_key(self.key, index, names)]
            records = [group_record(source.tree(key), key) for key in keys]
            differing = any(_comparable(one["options"]) != _comparable(records[0]["options"]) for one in records)
            if isinstance(self._inner, torch.optim.LBFGS):  # its history is of all parameters, flattened in order
                differing |= any(one["params"] != names for one in records)
            mismatch = (
                f"Parameter group {index} of {self.key} ({some(names, 3)}) does not match one group of the "
                "checkpoint. Build the groups as they were, in the same order."
            )
            if differing or seen.intersection(keys) or (records and max(one["index"] for one in records) < last_index):
                source.report.refuse(mismatch)
            seen.update(keys)
            last_index = min((one["index"] for one in records), default=last_index)
            options = [source.subtree(key, one["options"]) for key, one in zip(keys, records, strict=True)]
            in_force = records[0]["options"] if records else self.obj.param_groups[index]
            chosen.append(_GroupPlan(options, mismatch, _counts_on_device(in_force)))
        return chosen

    def _place(
        self,
        source: Source,
        key: str,
        record: Tree,
        parameter: torch.Tensor,
        live_state: Mapping[str, torch.Tensor],
        counts_on_device: bool,
        saved_shape: Shape | None,
        node: Tree,
        stored: StoredTensor,
    ) -> torch.Tensor:
        is_counter = stored.key == join_key(key, "step")
        dtype = torch_dtype(stored.dtype)
        if source.allow_cast and stored.dtype == record["dtype"] and not is_counter and stored.shape:
            source.may_cast(stored.key, dtype, parameter.dtype)
            dtype = parameter.dtype  # moments follow a parameter that is cast
        # Live state is restored where it lies, since a captured CUDA graph keeps its address.
        live = live_state.get(stored.key)
        is_offloaded = record.get("on_accelerator") and not node.get("accelerator")
        device = CPU if is_offloaded else parameter.device
        has_its_shape = not is_lazy(parameter) and stored.shape == tuple(parameter.shape)
        if stored.shape == saved_shape:  # the parameter has grown
            return source.padded(stored, sharding.new_like(parameter, dtype, device))
        if has_its_shape and not is_counter and ("sharded" in node) == ("sharded" in record):
            fits = (
                live is not None and live.dtype == dtype and live.device == device and _is_sharded_like(live, parameter)
            )
            reused = source.reuse(node, stored, live) if fits else None
            return reused if reused is not None else source.fill(stored, sharding.new_like(parameter, dtype, device))
        if "sharded" in node:
            fits = isinstance(live, DTensor) and live.device == device and sharding.describe(live) == node["sharded"]
            if fits and live.dtype == dtype and (reused := source.reuse(node, stored, live)) is not None:  # type: ignore[union-attr]
                return reused
            return source.new(node, stored, parameter if isinstance(parameter, DTensor) else None, dtype)
        # Scalars stay on the CPU unless the kernels that read them run on the device.
        if not (stored.shape or node.get("accelerator")):
            device = device if counts_on_device else CPU
        fits = live is not None and not isinstance(live, DTensor) and (live.dtype, live.device) == (dtype, device)
        reused = source.reuse(node, stored, live) if fits else None
        return reused if reused is not None else source.fill(stored, new_tensor(stored.shape, dtype, device))

    def apply(self) -> None:
        for added, options in zip(self._added, self._options[len(self._options) - len(self._added) :], strict=True):
            self.saved_groups.add(self.obj, added, options[0])
        packed: dict[Any, Any] = dict(self._value["state"])
        numbers: dict[int, int] = {}
        groups = []
        restored = []
        for saved, outer, inner in zip(self._options, self.obj.param_groups, self._inner.param_groups, strict=True):
            for parameter in inner["params"]:
                number = numbers.setdefault(id(parameter), len(numbers))
                state, derived = self._states.get(id(parameter), (self._inner.state.get(parameter), []))
                if state is not None:
                    packed[number] = state
                    restored.append((parameter, state, derived))
            kept = {name: value for name, value in outer.items() if name not in _NOT_OPTIONS}
            groups.append({**(saved[0] if saved else kept), "params": [numbers[id(p)] for p in inner["params"]]})
        before = [(group, dict(group)) for group in self._inner.param_groups]
        self._inner.load_state_dict({**self._value["other"], "state": packed, "param_groups": groups})
        self._reconnect_groups(before, groups)
        # load_state_dict casts state to its parameter's dtype and mangles strings, so what was saved goes back.
        for parameter, state, derived in restored:
            live = self._inner.state.get(parameter)
            if isinstance(live, dict) and isinstance(state, dict):
                live.update({name: value for name, value in state.items() if name in live and name not in derived})
            elif isinstance(live, torch.Tensor) and isinstance(state, torch.Tensor):
                self._inner.state[parameter] = state
        for outer, inner in zip(self.obj.param_groups, self._inner.param_groups, strict=True):
            outer.update({name: value for name, value in inner.items() if name not in _NOT_OPTIONS})
            for parameter in outer["params"]:
                parameter.grad = None

    def _reconnect_groups(
        self, before: list[tuple[dict[str, Any], dict[str, Any]]], saved: list[dict[str, Any]]
    ) -> None:
        """load_state_dict makes new groups and new rate tensors, but the script may still hold the old ones."""
        written: dict[int, torch.Tensor] = {}
        for index, ((group, old), options) in enumerate(zip(before, saved, strict=True)):
            loaded = dict(self._inner.param_groups[index])
            for name, value in options.items():
                live: Any = old.get(name)
                if is_dense(value) and is_dense(live) and (live.shape, live.dtype) == (value.shape, value.dtype):
                    is_free = written.setdefault(id(live), value) is value  # groups that share it now may not have
                    with torch.no_grad():
                        loaded[name] = live.copy_(value) if is_free else value
            group.clear()
            group.update(loaded)
            self._inner.param_groups[index] = group


def _is_usual(packed: Any, optimizer: Any) -> bool:
    """Whether a state dict numbers the parameters of the optimizer's own groups, as torch's do."""
    try:
        saved, live = ([group["params"] for group in one] for one in (packed["param_groups"], optimizer.param_groups))
        is_numbered = all(type(number) is int for numbers in saved for number in numbers)
        has_state = isinstance(packed["state"], Mapping) and isinstance(optimizer.state, Mapping)
        return has_state and is_numbered and list(map(len, saved)) == list(map(len, live))
    except (LookupError, TypeError, AttributeError):
        return False


def _build_options(group: _GroupPlan) -> list[Any]:
    """Saved groups that become one must agree in the options that are tensors too."""
    options = list(map(built, group.options))
    first, *others = [dense_tensors(one, "") for one in options] or [{}]
    if any(one.keys() != first.keys() or not all(same_bits(one[k], first[k]) for k in one) for one in others):
        raise StateMismatchError(group.mismatch)
    return options


def _comparable(options: Tree) -> Tree:
    """The options without the keys of their tensors, which differ between stages."""
    if not isinstance(options, dict):
        return options
    return {name: None if any(tensor_nodes(value)) else value for name, value in options.items()}


def _counts_on_device(options: Tree) -> bool:
    return isinstance(options, dict) and bool(options.get("capturable") or options.get("fused"))


def _is_sharded_like(tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
    layouts = [(getattr(t, "placements", None), getattr(t, "device_mesh", None)) for t in (tensor, parameter)]
    return layouts[0] == layouts[1]
