"""Restored tensors that a wrapper gets as aliases of its own, so that a device holds no second copy of them.

Its `load_state_dict` may overwrite its own tensors before it reads the given ones, as one that first resets the model
does. An alias therefore gets memory of its own just before anything writes to what it shares.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dist_ckpt.state.flattening import local_of
from dist_ckpt.state.memory import is_ordinary


def storage_of(tensor: Any) -> Hashable:
    """None unless it is an ordinary tensor on a device, or a DTensor of such."""
    local = local_of(tensor)
    return (local.device, local.untyped_storage().data_ptr()) if is_ordinary(local) and not local.is_cpu else None


def device_storages(objects: Iterable[Any]) -> set[Hashable]:
    """Those of the tensors among them, of the modules' tensors, and of the optimizers' state."""
    tensors: list[Any] = []
    for obj in objects:
        if isinstance(obj, torch.Tensor):
            tensors.append(obj)
        elif isinstance(obj, torch.nn.Module):
            tensors += [*obj.parameters(), *obj.buffers()]
        elif isinstance(obj, torch.optim.Optimizer) and isinstance(getattr(obj, "state", None), dict):
            tensors += tree_leaves(list(obj.state.values()))
    return {storage_of(one) for one in tensors if isinstance(one, torch.Tensor)} - {None}


class Loans:
    def __init__(self) -> None:
        self._aliases: dict[Hashable, list[torch.Tensor]] = {}

    def lend(self, alias: torch.Tensor) -> torch.Tensor:
        self._aliases.setdefault(storage_of(alias), []).append(local_of(alias))
        return alias

    def guarded(self) -> contextlib.AbstractContextManager[Any]:
        return _CopyOnWrite(self._aliases) if self._aliases else contextlib.nullcontext()


class _CopyOnWrite(TorchDispatchMode):
    def __init__(self, aliases: dict[Hashable, list[torch.Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._aliases = aliases

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable and not (func is torch.ops.aten.copy_.default and _is_same(*args[:2])):
            for place, argument in enumerate(func._schema.arguments):
                if argument.alias_info and argument.alias_info.is_write:
                    self._separate(args[place] if place < len(args) else kwargs.get(argument.name))
        return func(*args, **kwargs)

    def _separate(self, written: Any) -> None:
        for tensor in tree_leaves(written):
            for alias in self._aliases.pop(storage_of(tensor), ()) if isinstance(tensor, torch.Tensor) else ():
                alias.data = alias.clone()


def _is_same(target: Any, source: Any) -> bool:
    if not isinstance(source, torch.Tensor) or storage_of(target) is None or storage_of(target) != storage_of(source):
        return False
    one, other = ((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in map(local_of, (target, source)))
    return one == other
