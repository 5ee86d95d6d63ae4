"""An optimizer's state dict that another tool saved, as the records that our format has for each parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.errors import StateMismatchError, some
from dist_ckpt.format.keys import dotted, group_key, join_key, split_key, state_key, stray_key
from dist_ckpt.sources.foreign.catalog import FileTensor
from dist_ckpt.sources.foreign.checkpoint import ForeignCheckpoint
from dist_ckpt.state.foreign.modules import ForeignModule
from dist_ckpt.state.foreign.values import ForeignEncoder, tensors_in
from dist_ckpt.state.growing import has_grown
from dist_ckpt.state.optimizer import OptimizerAdapter
from dist_ckpt.state.ownership import is_stock
from dist_ckpt.state.tensors import DTYPE_NAMES, is_lazy

_NOT_OPTIONS = ("params", "param_names")


class ForeignOptimizer:
    def __init__(self, adapter: OptimizerAdapter, saved: Any, modules: Mapping[str, ForeignModule]) -> None:
        self._adapter, self._key, self._modules = adapter, adapter.key, modules
        self._live_groups = adapter.parameters_by_group()
        self._live = {key: parameter for group in self._live_groups for key, parameter in group}
        self._is_flat = isinstance(saved, dict) and "param_groups" not in saved
        saved = _unflattened(saved) if self._is_flat else saved
        groups = saved.get("param_groups") if isinstance(saved, dict) else None
        if not (groups and isinstance(groups, list) and all(_is_group(group) for group in groups)):
            raise self._mismatch("is not the state_dict of an optimizer")
        self._saved, self._groups = saved, groups
        self._states = {str(label): state for label, state in saved.get("state", {}).items()}

    def add_to(self, checkpoint: ForeignCheckpoint, *, may_grow: bool) -> None:
        values, keys = checkpoint.contents.values, self._keys()
        strays = {str(label): one for label, one in self._saved.get("parameters", {}).items()}
        for index, group in enumerate(self._in_live_order(keys)):
            labels = [label for label in map(str, group["params"]) if keys[label] is not None]
            names = [keys[label] or "" for label in labels]
            if group["params"] and not names:
                continue
            key = group_key(self._key, index, names)
            options = ForeignEncoder(checkpoint).encode(self._options(group, names), join_key(key, "options"))
            values[key] = {"index": index, "params": names, "options": options}
            for label, name in zip(labels, names, strict=True):
                values[state_key(self._key, name)] = self._record(checkpoint, name, self._states.get(label), may_grow)
                if label in strays:
                    key = stray_key(self._key, name)
                    values[key] = ForeignEncoder(checkpoint).encode(strays[label], key)
        rest = {
            "state": {label: state for label, state in self._states.items() if label not in keys},
            "other": {
                name: one for name, one in self._saved.items() if name not in ("state", "param_groups", "parameters")
            },
        }
        values[self._key] = ForeignEncoder(checkpoint).encode(rest, self._key)

    def _keys(self) -> dict[str, str | None]:
        """The key of the parameter that each of the source's numbers or names stands for. None if it is skipped."""
        labels = [label for group in self._groups for label in group["params"]]
        names = [name for group in self._groups for name in group.get("param_names", group["params"])]
        if len(names) == len(labels) and all(isinstance(name, str) for name in names):
            keys = self._by_name(names)
            return {str(label): keys[name] for label, name in zip(labels, names, strict=True)}
        return dict(zip(map(str, labels), self._by_place(), strict=True))

    def _by_name(self, names: list[str]) -> dict[str, str | None]:
        """Names are within the module, or else have the module's name in front."""
        owners = [key for key in dict.fromkeys(split_key(key)[0] for key in self._live) if key in self._modules]
        keys: dict[str, str | None] = {}
        for module in (self._modules[key] for key in owners):
            is_alone = len({split_key(key)[0] for key in self._live}) == 1
            prefix = "" if is_alone else f"{dotted(module.key)}."
            own = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
            first_keys = {
                key: self._adapter.known_parameters.get(id(one)) for key, one in module.adapter.named_tensors()
            }
            for old, new in module.new_names(own).items():
                key = new and join_key(module.key, new)
                first = first_keys.get(key or "")  # a tied weight's state is under its first name here
                keys[prefix + old] = first.name if first else key
        live = {name: key for key in self._live for name in (dotted(key), split_key(key)[1])}
        return {name: keys[name] if name in keys else live.get(name, join_key("", name)) for name in names}

    def _by_place(self) -> list[str | None]:
        saved, live = [len(group["params"]) for group in self._groups], list(map(len, self._live_groups))
        modules = [self._modules[key] for key in {split_key(key)[0] for key in self._live} if key in self._modules]
        if saved != live:
            raise self._mismatch(f"only numbers its parameters, and its groups have {saved} of them, not {live}")
        if self._adapter.has_flat_parameters:
            raise self._mismatch("only numbers its parameters, which fits FSDP1 only with use_orig_params=True")
        if any(module.is_renamed and not module.keeps_order() for module in modules):
            raise self._mismatch("only numbers its parameters, and rename= changes their order")
        keys = [key for group in self._live_groups for key, _ in group]
        return [key if self._is_loaded(key) else None for key in keys]

    def _is_loaded(self, key: str) -> bool:
        parent, name = split_key(key)
        module = self._modules.get(parent)
        # A parameter that the source has no weight for must not get the state of the one that was in its place.
        return module is None or (not module.skips(name) and (name in module.entries or not module.names))

    def _in_live_order(self, keys: Mapping[str, str | None]) -> list[dict[str, Any]]:
        """DCP's flattened form has a group for each parameter. Those that are equal join, as the live groups do."""
        if not self._is_flat:
            return self._groups  # type: ignore[no-any-return]
        places = {key: index for index, group in enumerate(self._live_groups) for key, _ in group}
        joined: dict[tuple[int, str], dict[str, Any]] = {}
        for group in self._groups:
            options = {name: value for name, value in sorted(group.items()) if name not in _NOT_OPTIONS}
            place = places.get(keys[group["params"][0]] or "", len(self._live_groups))
            joined.setdefault((place, repr(options)), {**options, "params": []})["params"] += group["params"]
        return [joined[place] for place in sorted(joined)]

    def _options(self, group: dict[str, Any], names: list[str]) -> dict[str, Any]:
        """The file does not name the optimizer's class, so its options must show that it is the same."""
        saved = {name: value for name, value in group.items() if name not in _NOT_OPTIONS}
        wanted, optimizer = set(names), self._adapter.obj
        places = (index for index, one in enumerate(self._live_groups) if any(key in wanted for key, _ in one))
        live = optimizer.param_groups[next(places, 0)]
        # An older torch lacks some switches, but none of the numbers.
        switches = {name: live[name] for name in optimizer.defaults if isinstance(live.get(name, 0), bool | None)}
        if lacking := [name for name in optimizer.defaults if name not in saved and name not in switches]:
            raise self._mismatch(f"lacks {some(lacking)}, so it is not of a {type(optimizer).__name__}")
        if isinstance(optimizer, torch.optim.AdamW) and saved.get("decoupled_weight_decay") is False:
            raise self._mismatch("is of an Adam, not of an AdamW")
        return switches | saved

    def _record(self, checkpoint: ForeignCheckpoint, name: str, state: Any, may_grow: bool) -> dict[str, Any]:
        parameter, (parent, own_name) = self._live.get(name), split_key(name)
        weight = self._modules[parent].entries.get(own_name) if parent in self._modules else None
        shaped = [tensor for tensor in tensors_in(state) if tensor.shape]
        if parameter is not None and not is_lazy(parameter):
            self._check_shapes(name, parameter, shaped, may_grow)
        dtype = weight.dtype if isinstance(weight, FileTensor) else shaped[0].dtype if shaped else None
        return {
            "state": ForeignEncoder(checkpoint).encode(state or None, state_key(self._key, name)),
            "dtype": dtype or DTYPE_NAMES[torch.float32 if parameter is None else parameter.dtype],
            # An older torch counted steps in Python, and load_state_dict makes a tensor of that.
            "derived": ["step"] if isinstance(state, dict) and isinstance(state.get("step"), int | float) else [],
        }

    def _check_shapes(self, name: str, parameter: torch.Tensor, state: list[FileTensor], may_grow: bool) -> None:
        shape, optimizer = tuple(parameter.shape), self._adapter.obj
        is_elementwise = is_stock(optimizer) and type(optimizer).__name__ not in ("Adafactor", "LBFGS")
        for tensor in state:
            if tensor.shape == shape or tensor.shape == (1,) or (may_grow and has_grown(tensor.shape, shape)):
                continue
            if is_elementwise or isinstance(parameter, DTensor):
                hint = " (see allow_grow=True)" if has_grown(tensor.shape, shape) else ""
                raise self._mismatch(f"has state of shape {tensor.shape} for {name}, which has the shape {shape}{hint}")

    def _mismatch(self, problem: str) -> StateMismatchError:
        return StateMismatchError(
            f"The checkpoint's entry for {self._key} {problem}. Build it as it was, or leave it out with only=."
        )


def _is_group(group: Any) -> bool:
    return isinstance(group, dict) and isinstance(group.get("params"), list)


def _unflattened(saved: dict[Any, Any]) -> dict[str, Any]:
    """For `flatten_optimizer_state_dict`, which torchtitan uses: "state.NAME.step" and "param_groups.NAME.lr"."""
    tables: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        table, _, rest = str(key).partition(".")
        name, _, field = rest.rpartition(".")
        if table not in tables or not name:
            return saved
        tables[table].setdefault(name, {})[field] = value
    groups = [
        {**{field: one for field, one in options.items() if field not in _NOT_OPTIONS}, "params": [name]}
        for name, options in tables["param_groups"].items()
    ]
    return {"state": tables["state"], "param_groups": groups}
