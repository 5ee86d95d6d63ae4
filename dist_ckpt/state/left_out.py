"""Warnings of state that a module visibly has, and that its state dict leaves out."""

from __future__ import annotations

import random
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dist_ckpt.errors import some
from dist_ckpt.state.fsdp1 import units_of
from dist_ckpt.state.module_names import ModuleNames
from dist_ckpt.state.warn import not_yet_said, warn_safely

_CHANGING = (torch.Tensor, np.ndarray, torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_COUNTERS = {"iter", "iters", "iteration", "iterations", "step", "steps", "count", "counter", "calls"}


class Witness(ABC):
    """An object of the state that knows what else belongs in it."""

    @abstractmethod
    def unsaved(self, objects: Iterable[Any]) -> Iterator[str]:
        """A warning for each thing that the state's `objects` lack."""


def warn_of_unsaved_state(objects: Mapping[str, Any]) -> None:
    """`objects` are all the objects of the state, by key."""
    for key, root in objects.items():
        if isinstance(root, nn.Module):
            _warn_of_metrics(key, root)
            warn_of_hooks(key, root, list(objects.values()), "add it to the state inside PerRank")
        elif isinstance(root, Witness) and not (dist.is_initialized() and dist.get_rank()):
            for message in not_yet_said(root, list(root.unsaved(objects.values()))):
                warn_safely(message)


def warn_of_hooks(key: str, root: nn.Module, objects: list[Any], way_in: str) -> None:
    """`way_in` tells the user how an object gets into a checkpoint."""
    for module in root.modules():
        for hook, state in module._comm_hooks if isinstance(module, DistributedDataParallel) else ():
            name = getattr(hook, "__name__", type(hook).__name__)
            if _is_stateful(state) and not _is_kept(state, objects) and not_yet_said(root, [name]):
                warn(
                    root,
                    f"The DDP communication hook {name} of {key} keeps state in a {type(state).__name__}, which is "
                    "not saved, so a resumed run will differ. Give that object state_dict() and load_state_dict(), "
                    f"{way_in}, and build DDP with find_unused_parameters=True so that its "
                    "buckets stay the same.",
                )


def warn(root: nn.Module, message: str) -> None:
    """One replica speaks for all. Without a wrapper the module may be a pipeline stage, which no other rank has."""
    wrappers = [root] if isinstance(root, DistributedDataParallel) else units_of(root)[:1]
    if not wrappers or dist.get_rank(wrappers[0].process_group) == 0:
        warn_safely(message)


def _warn_of_metrics(key: str, root: nn.Module) -> None:
    """A metric that is empty, as a validation metric is between its runs, has nothing to lose."""
    metric_type = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    if metric_type is None:
        return
    names = [
        f"{key}/{ModuleNames(root).locate(f'{name}.').plain_name}".rstrip("./")
        for name, module in root.named_modules()
        if isinstance(module, metric_type) and module.update_called and not all(module._persistent.values())
    ]
    if fresh := not_yet_said(root, names):
        warn(
            root,
            f"The metrics {some(fresh, 20)} are not persistent, so what they have accumulated is not saved. "
            "Call persistent(True) on each of them after building it.",
        )


def _is_stateful(state: Any) -> bool:
    """Whether a hook's state has more in it than settings and process groups."""
    return any(
        isinstance(value, _CHANGING) or (type(value) is int and not _COUNTERS.isdisjoint(name.split("_")[-1:]))
        for name, value in _parts("", state, depth=4)
        if not name.startswith(("start_", "warm"))
    )


def _is_kept(state: Any, objects: list[Any]) -> bool:
    """Whether it is in the state, or an object that is there refers to it."""
    others = (obj for obj in objects if not isinstance(obj, nn.Module | torch.optim.Optimizer))
    is_listed = any(obj is state for obj in objects)
    return is_listed or any(value is state for obj in others for _, value in _parts("", obj, depth=2))


def _parts(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """A value and what it refers to, each with the name of its attribute."""
    yield name, value
    if not depth or isinstance(value, (*_CHANGING, nn.Module, dist.ProcessGroup, weakref.ref)) or callable(value):
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = [("", item) for item in value]
    else:
        slots = [slot for cls in type(value).__mro__ for slot in vars(cls).get("__slots__", ())]
        items = [*getattr(value, "__dict__", {}).items(), *((slot, getattr(value, slot, None)) for slot in slots)]
    for inner_name, item in items:
        yield from _parts(inner_name if isinstance(inner_name, str) else "", item, depth - 1)
