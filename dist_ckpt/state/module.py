"""Modules, whatever wraps them."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.keys import join_key
from dist_ckpt.format.tree import tag_of
from dist_ckpt.state.adapter import Adapter, dense_tensors
from dist_ckpt.state.capture import Capture, Role, tensor_node
from dist_ckpt.state.source import Planned, Source, built
from dist_ckpt.state.tensors import is_dense, is_lazy, torch_dtype

_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")  # torch.compile, activation checkpointing


class ModuleAdapter(Adapter):
    """Each entry of the state dict has its own key, so that pipeline stages add up to one model."""

    kind = "module"
    order = 0

    def __init__(self, key: str, obj: nn.Module) -> None:
        super().__init__(key, obj)
        self._children: dict[int, dict[str, nn.Module]] = {}
        self._replaced: dict[str, Planned] = {}  # the entries that are not restored in place

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in self.obj.modules()):
            raise UnsupportedStateError(
                f"{self.key} uses FullyShardedDataParallel (FSDP1), which is not supported. "
                "Use torch.distributed.fsdp.fully_shard (FSDP2)."
            )
        # This also makes FSDP2 put its sharded parameters back after a forward pass with no backward.
        state: dict[str, Any] = self.obj.state_dict(**_accepted(self.obj.state_dict, keep_vars=True))
        return state

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        return {name: join_key(self.key, self._locate(name)[0]) for name in self._state}

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((self._keys[name], value) for name, value in self._state.items() if is_dense(value))

    def capture(self, out: Capture) -> None:
        for name, value in self._state.items():
            key = self._keys[name]
            if not is_dense(value):
                out.add_value(key, value)
                continue
            # Two buffers may be one tensor on some ranks only, so each is stored in its own right.
            is_parameter = isinstance(value, nn.Parameter)
            first = out.add_tensor(key, value, Role.SHARED if is_parameter else Role.LOOSE, may_alias=is_parameter)
            if first != key:
                out.add_tree(key, tensor_node(first, value))

    def plan(self, source: Source) -> None:
        for name, live in self._state.items():
            key = self._keys[name]
            stored_key = key if source.has_tensor(key) else None
            if source.has_value(key):
                tree = source.tree(key)
                if not (is_dense(live) and tag_of(tree) == "tensor"):
                    self._replaced[name] = self._plan_other(source, name, tree)
                    continue
                stored_key = stored_key or tree["key"]  # it has both if it was tied on some pipeline stages only
            if stored_key is None:
                source.report.note_missing(key)
                continue
            stored = source.stored(stored_key)
            if is_dense(live) and not self._takes_any_shape(name, live, stored.shape):
                source.overwrite(key, stored, live)
            elif is_lazy(live):
                source.may_cast(key, torch_dtype(stored.dtype), live.dtype)
                self._replaced[name] = source.new({}, stored)
            elif is_dense(live) or name.endswith("_extra_state"):
                self._replaced[name] = source.new({}, stored, live if is_dense(live) else None)
            else:
                source.report.refuse(f"{key} is a dense tensor in the checkpoint but not here.")

    def build(self, source: Source) -> None:
        self._value = {}
        for name, key in self._keys.items():
            source.check_ties([key])
            if name in self._replaced:
                self._value[name] = built(self._replaced[name])

    def apply(self) -> None:
        for name, value in self._value.items():
            live = self._state[name]
            if is_dense(live) and is_dense(value) and not name.endswith("_extra_state") and not is_lazy(live):
                live.data = value.to(live.device)
            self._state[name] = value
        # The tensors are in place already. This runs the module's hooks, and hands over all that is not a tensor.
        self.obj.load_state_dict(self._state, **_accepted(self.obj.load_state_dict, strict=False))
        for parameter in self.obj.parameters():
            parameter.grad = None

    def plan_for_rule(self, source: Source) -> Planned:
        return {
            name: source.value(key) if source.has_value(key) else source.new({}, source.stored(key))
            for name, key in self._keys.items()
            if source.has_value(key) or source.has_tensor(key)
        }

    def _plan_other(self, source: Source, name: str, tree: Any) -> Planned:
        key, live = self._keys[name], self._state[name]
        is_sparse = isinstance(live, torch.Tensor) and not is_dense(live)
        fits = is_sparse and tag_of(tree) == "sparse" and tree.get("shape") == list(live.shape)
        if isinstance(live, torch.Tensor) and not name.endswith("_extra_state") and not fits:
            source.report.refuse(f"{key} has another shape or layout in the checkpoint than here.")
        like = dense_tensors(live, key)
        return source.subtree(key, tree, lambda node, stored: source.new(node, stored, like.get(stored.key)))

    def _takes_any_shape(self, name: str, live: torch.Tensor, shape: tuple[int, ...]) -> bool:
        """Lazy parameters, extra state, and buffers that get their size from the data."""
        if is_lazy(live) or name.endswith("_extra_state"):
            return True
        if live.shape == shape or isinstance(live, nn.Parameter) or live.is_meta:
            return False
        return not live.numel() or 0 in shape or type(self._locate(name)[1]).__module__.startswith("torch.ao.")

    def _locate(self, name: str) -> tuple[str, nn.Module | None]:
        """The name without wrappers, and the module it belongs to. Some wrappers hide their part of the name."""
        module: nn.Module | None = self.obj
        *path, last = name.split(".")
        kept = []
        while module is not None:
            if id(module) not in self._children:
                self._children[id(module)] = dict(module.named_children())
            inner = self._children[id(module)]
            is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
            wrapped = "module" if is_parallel else next((child for child in _WRAPPED_CHILDREN if child in inner), None)
            if wrapped:
                module, path = inner[wrapped], path[1:] if path[:1] == [wrapped] else path
            elif path:
                kept.append(path.pop(0))
                child = inner.get(kept[-1], getattr(module, kept[-1], None))  # shared children are listed once
                module = child if isinstance(child, nn.Module) else None
            else:
                break
        return ".".join([*kept, *(part for part in path if part not in _WRAPPED_CHILDREN), last]), module


def _accepted(method: Callable[..., Any], **options: bool) -> dict[str, bool]:
    """The options that a method takes: a user's override may take none."""
    parameters = inspect.signature(method).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}
