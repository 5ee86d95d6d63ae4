"""A module's own hooks for loading, which may resize its buffers or create them."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dist_ckpt.state.stand_in import StandIn
from dist_ckpt.state.tensors import is_dense, is_lazy
from dist_ckpt.storage.buffers import MIB

SMALL_BYTES = MIB  # up to this size, a rehearsal has a tensor's values
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_ALL_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", *_LOAD_HOOKS)
_INERT = ("torch.nn.", "torch.distributed.", "torch._dynamo.", "torch.jit.")  # their hooks resize no buffer


def state_of(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = module.state_dict(**_accepted(module.state_dict, keep_vars=True))
    return state


def load_into(module: nn.Module, state: Mapping[str, Any]) -> None:
    module.load_state_dict(state, **_accepted(module.load_state_dict, strict=False))


def has_load_hook(module: nn.Module) -> bool:
    hooks = [hook for name in _LOAD_HOOKS for hook in getattr(module, name).values()]
    return any(
        not _home(one).startswith(_INERT) for one in (module._load_from_state_dict, module.load_state_dict, *hooks)
    )


@contextlib.contextmanager
def without_hooks_of(package: str, modules: list[nn.Module]) -> Iterator[None]:
    """Keeps one package's hooks out of `state_dict` and `load_state_dict`."""
    tables = [(module, name, table) for module in modules for name in _ALL_HOOKS if (table := getattr(module, name))]
    for module, name, table in tables:
        vars(module)[name] = {number: hook for number, hook in table.items() if not _home(hook).startswith(package)}
    try:
        yield
    finally:
        for module, name, table in tables:
            vars(module)[name] = table


def rehearse(root: nn.Module, state: Mapping[str, Any], arriving: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict that the module would have after loading `state` with `arriving` in it.

    The hooks run on the module itself, since they may be closures over it, but with copies of its attributes.
    """
    modules = [module for module in root.modules() if not isinstance(module, torch.jit.ScriptModule)]
    attributes = [vars(module) for module in modules]
    asked = {id(state[name]) for name in arriving if name in state}
    doubles: dict[int, torch.Tensor] = {}

    def double(value: Any, is_nested: bool = False) -> Any:
        if isinstance(value, torch.Tensor) and not is_lazy(value):
            if id(value) not in doubles:
                doubles[id(value)] = _double(value, is_needed=id(value) in asked)
            return doubles[id(value)]
        if is_nested or not isinstance(value, dict | list | set):
            return value
        value = copy.copy(value)
        for index in () if isinstance(value, set) else list(value) if isinstance(value, dict) else range(len(value)):
            value[index] = double(value[index], is_nested=True)  # type: ignore[index]
        return value

    try:
        for module, own in zip(modules, attributes, strict=True):
            object.__setattr__(module, "__dict__", {name: double(value) for name, value in own.items()})
            vars(module)["set_extra_state"] = lambda _: None  # it may reach objects that were not copied
        entries = copy.copy(state)
        assert isinstance(entries, dict)
        for name, value in state.items():
            if is_lazy(value):
                del entries[name]
            else:
                entries[name] = double(value) if isinstance(value, StandIn) else doubles.get(id(value), value)
        entries.update({name: one.clone() if is_dense(one) else one for name, one in arriving.items()})
        with without_hooks_of("torch.distributed.fsdp", modules), warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            load_into(root, entries)
            return state_of(root)
    finally:
        for module, own in zip(modules, attributes, strict=True):
            object.__setattr__(module, "__dict__", own)


def _double(tensor: torch.Tensor, *, is_needed: bool) -> torch.Tensor:
    """Large and sharded tensors are doubled without their data."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    if (is_plain and (tensor.layout != torch.strided or tensor.is_quantized)) or (
        is_plain
        and tensor.untyped_storage().nbytes() >= min(tensor.nbytes, 1)
        and (is_needed or tensor.nbytes <= SMALL_BYTES)
    ):
        made = tensor.detach().clone()
    else:
        made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made


def _home(hook: Any) -> str:
    """The Python module that defines a hook."""
    hook = getattr(hook, "hook", hook)  # torch's wrapper
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _accepted(method: Callable[..., Any], **options: bool) -> dict[str, Any]:
    """The options that a method takes: a user's override may take none."""
    parameters = inspect.signature(method).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}
