"""The modules, optimizers and schedulers behind a wrapper, and the check of their classes."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import MAX_VALUE_DEPTH

Held = Mapping[str, Any]  # by their path of attributes

# A wrapper may also refer to a whole data set, so the search is bounded.
_MAX_DEPTH = 4
_MAX_VISITS = 20_000
_SOUGHT = (torch.nn.Module, Optimizer, LRScheduler)
_OPAQUE = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, torch.Tensor)
_OPTIMIZER_PARTS = ("state", "param_groups", "defaults")


def held_by(wrapper: Any, *, with_tensors: bool = False) -> Held:
    """What the wrapper refers to, nearest first. It may save only some of it."""
    first = itertools.chain(_members(wrapper), _free_variables(wrapper))
    found, seen, visits = {}, {id(wrapper)}, _MAX_VISITS
    queue: deque[tuple[str, int, Iterable[tuple[Any, Any]]]] = deque([("", 1, first)])
    while queue and visits:
        path, depth, members = queue.popleft()
        for name, value in list(itertools.islice(members, visits // 2 + 1)):
            visits -= 1
            cls = type(value)  # isinstance would ask a proxy, which may raise
            if with_tensors and issubclass(cls, torch.Tensor):
                found[f"{path}{name}"] = value
            if issubclass(cls, _OPAQUE) or id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(cls, _SOUGHT):
                found[f"{path}{name}"] = value
            if depth < _MAX_DEPTH and not issubclass(cls, torch.nn.Module | LRScheduler):
                queue.append((f"{path}{name}.", depth + 1, _members(value)))
    return found


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    cls, members = type(value), {}
    if issubclass(cls, list | tuple) and not hasattr(cls, "state_dict"):
        return enumerate(value)
    if issubclass(cls, dict) and not hasattr(cls, "state_dict"):
        return ((name if type(name) is str else index, one) for index, (name, one) in enumerate(dict.items(value)))
    with contextlib.suppress(AttributeError, TypeError):
        members.update(object.__getattribute__(value, "__dict__"))
    for name in getattr(cls, "__slots__", ()):
        with contextlib.suppress(AttributeError):
            members[name] = object.__getattribute__(value, name)
    if issubclass(cls, Optimizer):
        return [(name, one) for name, one in members.items() if name not in _OPTIMIZER_PARTS]
    return members.items()


def _free_variables(wrapper: Any) -> Iterable[tuple[str, Any]]:
    """A class that is defined in the training script may use the script's variables."""
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(wrapper, Optimizer):
            variables = inspect.getclosurevars(wrapper.state_dict)
            return [*variables.nonlocals.items(), *variables.globals.items()]
    return []


def saved_classes(held: Held, state: Any) -> tuple[tuple[str, str, str], ...]:
    """Those of the optimizers and schedulers whose settings can be seen in the wrapper's state dict."""
    classes = _classes(held)
    names = set(_names_in(state)) if classes else set()
    return tuple(one for one in classes if (settings := _settings(held[one[1]])) and settings <= names)


def class_mismatch(key: str, saved: ObjectEntry, held: Held) -> str | None:
    """Attributes may have been renamed, and pipeline stages may each have had another class at one path."""
    live = _classes(held) if saved.holds else []
    at_path = {(kind, path): name for kind, path, name in live}
    of_kind: dict[str, set[str]] = {}
    for kind, _, name in live:
        of_kind.setdefault(kind, set()).add(name)
    were: dict[tuple[str, str], set[str]] = {}
    for kind, path, name in saved.holds:
        were.setdefault((kind, path), set()).add(name)
    for (kind, path), names in were.items():
        here = {at_path[kind, path]} if (kind, path) in at_path else of_kind.get(kind)
        if here and not here & names:
            return (
                f"The {kind} inside {key} is {' or '.join(sorted(names))} in the checkpoint and "
                f"{' or '.join(sorted(here))} here. Build it as it was, or leave {key} out with only=."
            )
    return None


def scheduler_class(scheduler: Any) -> str:
    inner = ", ".join(map(scheduler_class, getattr(scheduler, "_schedulers", ())))
    return type(scheduler).__name__ + (f"({inner})" if inner else "")


def _classes(held: Held) -> list[tuple[str, str, str]]:
    return [
        ("optimizer", path, type(one).__name__)
        if isinstance(one, Optimizer)
        else ("scheduler", path, scheduler_class(one))
        for path, one in held.items()
        if isinstance(one, Optimizer | LRScheduler)
    ]


def _settings(one: Any) -> set[str]:
    if not isinstance(one, Optimizer):
        return {"_last_lr"}
    groups = getattr(one, "param_groups", None)
    return set(groups[0]) - {"params", "param_names"} if groups else set()


def _names_in(state: Any) -> Iterator[str]:
    """The last part of every dict key, since DCP may flatten a path into one key."""
    stack, seen = [(state, 0)], set()
    while stack:
        value, depth = stack.pop()
        if id(value) not in seen and depth <= MAX_VALUE_DEPTH and isinstance(value, dict | list | tuple):
            seen.add(id(value))
            if isinstance(value, dict):
                yield from (name.rpartition(".")[2] for name in value if isinstance(name, str))
            children = value.values() if isinstance(value, dict) else value
            stack.extend((child, depth + 1) for child in children if isinstance(child, dict | list | tuple))
