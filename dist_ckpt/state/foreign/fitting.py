"""Gives another tool's checkpoint the contents that ours would have had, so that one restore serves both."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from dist_ckpt.errors import StateMismatchError, UsageError, some
from dist_ckpt.format.keys import child_key, is_chosen, is_under
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.sources.foreign.catalog import FileTensor
from dist_ckpt.sources.foreign.checkpoint import ForeignCheckpoint
from dist_ckpt.sources.renaming import NewNames, Renaming
from dist_ckpt.state import rng
from dist_ckpt.state.adapter import Adapter
from dist_ckpt.state.foreign.locating import locate
from dist_ckpt.state.foreign.modules import ForeignModule
from dist_ckpt.state.foreign.optimizers import ForeignOptimizer
from dist_ckpt.state.foreign.values import ForeignEncoder, unflattened_like
from dist_ckpt.state.live import LiveState
from dist_ckpt.state.module import ModuleAdapter
from dist_ckpt.state.optimizer import OptimizerAdapter
from dist_ckpt.state.plain import FolderAdapter, PlainAdapter, content_of
from dist_ckpt.state.stateful import DataAdapter, SchedulerAdapter
from dist_ckpt.state.wrapper import WrapperAdapter


class Fitted(NamedTuple):
    only: Collection[str] | None  # bare weights are for their module alone
    names: dict[str, NewNames]  # by module


def fit(
    checkpoint: ForeignCheckpoint, live: LiveState, only: Collection[str] | None, renaming: Renaming, *, may_grow: bool
) -> Fitted:
    if may_grow and not checkpoint.catalog.has_whole_shapes:
        raise UsageError(
            f"{checkpoint.url} holds shards without the shapes of their tensors, so allow_grow=True would hide a "
            "missing file. Consolidate the shards first."
        )
    live.name_parameters()
    adapters = {one.key: getattr(one, "inner", one) for one in live.adapters}
    adapters = {key: one for key, one in adapters.items() if not isinstance(one, FolderAdapter)}
    found = locate(checkpoint.catalog.state, {key: one.kind for key, one in adapters.items()}, only, checkpoint.url)
    only = tuple(found.values) if found.is_bare and only is None else only
    modules = {
        key: ForeignModule(one, found.values.get(key, {}), renaming)
        for key, one in adapters.items()
        if isinstance(one, ModuleAdapter)
    }
    contents = checkpoint.contents
    contents.objects.update(dict.fromkeys(found.others, ObjectEntry("value")))
    for key, saved in found.values.items():
        adapter = adapters[key]
        contents.objects[key] = adapter.entry()
        if not is_chosen(key, only):
            if key in modules and may_grow:  # its optimizer's state follows the shapes
                modules[key].add_to(checkpoint)
            continue
        if key in modules:
            modules[key].add_to(checkpoint)
        elif isinstance(adapter, OptimizerAdapter):
            ForeignOptimizer(adapter, saved, modules).add_to(checkpoint, may_grow=may_grow)
        else:
            inner = {id(one): name for name, one in found.values.items() if name != key and is_under(name, key)}
            value = _value(checkpoint, adapter, saved, set(inner))
            contents.values[key] = ForeignEncoder(checkpoint, inner).encode(value, key)
    if not any(is_chosen(key, only) for key in found.values):
        raise StateMismatchError(
            f"{checkpoint.url} has nothing for {some(only or adapters)}. It has: "
            f"{some(child_key('', name).lstrip('/') for name in checkpoint.catalog.state)}. "
            "Give the objects of the state the names that the checkpoint uses."
        )
    return Fitted(only, {key: module.names for key, module in modules.items() if key in found.values})


def _value(checkpoint: ForeignCheckpoint, adapter: Adapter, saved: Any, inner: set[int]) -> Any:
    if isinstance(adapter, rng.StreamAdapter) and isinstance(saved, FileTensor):  # as torch.Generator gives it
        return checkpoint.bytes_of(saved)
    live = _live_value(adapter)
    if checkpoint.catalog.is_flattened:
        saved = unflattened_like(saved, live, inner)
    if isinstance(adapter, SchedulerAdapter):
        # The file does not name the scheduler's class, and load_state_dict would take any other's state.
        has = saved if isinstance(saved, dict) else {}
        if lacking := [name for name in live or () if name not in has and not name.startswith("_")]:
            raise StateMismatchError(
                f"The checkpoint's entry for {adapter.key} lacks {some(lacking)}, so it is not of a "
                f"{type(adapter.obj).__name__}. Build the scheduler as it was, or leave it out with only=."
            )
    return dict(saved) if isinstance(adapter, PlainAdapter) and isinstance(saved, dict) else saved


def _live_value(adapter: Adapter) -> Any:
    if isinstance(adapter, PlainAdapter):
        return content_of(adapter.obj)
    if isinstance(adapter, SchedulerAdapter | DataAdapter | WrapperAdapter):
        optimizers = (one for one in adapter.held.values() if isinstance(one, torch.optim.Optimizer))
        unused = [one for one in optimizers if getattr(one, "state", None) == {}]
        try:
            with contextlib.suppress(Exception):  # an object that has not run yet may have no state to show
                return adapter.obj.state_dict()
        finally:
            for optimizer in unused:  # DCP's get_state_dict takes a step to fill them
                optimizer.state.clear()
    return None
