"""The names of a module's entries, with and without the wrappers around its parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

_HIDDEN_CHILD = "_checkpoint_wrapped_module"  # activation checkpointing leaves it out of a state dict's names
_WRAPPED_CHILDREN = ("_orig_mod", "_fsdp_wrapped_module", _HIDDEN_CHILD)


class Place(NamedTuple):
    plain_name: str  # without wrappers
    name: str  # in the state dict
    path: list[nn.Module]  # from the root down, as far as the name leads
    owner: nn.Module | None  # None if the name does not lead to a module


class ModuleNames:
    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._children: dict[int, dict[str, nn.Module]] = {}

    def locate(self, name: str, *, is_plain: bool = False) -> Place:
        """Takes a name of the state dict, in which some wrappers hide their part, or else a plain name."""
        module: nn.Module | None = self._root
        *rest, last = name.split(".")
        plain, full, path = [], [], []
        while module is not None:
            path.append(module)
            if id(module) not in self._children:
                self._children[id(module)] = dict(module.named_children())
            inner = self._children[id(module)]
            is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
            wrapped = "module" if is_parallel else next((child for child in _WRAPPED_CHILDREN if child in inner), None)
            if wrapped:
                module, rest = inner[wrapped], rest[1:] if rest[:1] == [wrapped] and not is_plain else rest
                full += [wrapped] if wrapped != _HIDDEN_CHILD else []
            elif rest:
                plain.append(rest.pop(0))
                full.append(plain[-1])
                child = inner.get(plain[-1], getattr(module, plain[-1], None))  # shared children are listed once
                module = child if isinstance(child, nn.Module) else None
            else:
                break
        plain += [part for part in rest if part not in _WRAPPED_CHILDREN]
        return Place(".".join([*plain, last]), ".".join([*full, *rest, last]) if is_plain else name, path, module)

    def buffers_left_out(self) -> Iterator[tuple[str, nn.Module, str]]:
        """Each buffer that is not persistent: its plain name, its module, and its name there."""
        for prefix, module in self._root.named_modules():
            for name in sorted(getattr(module, "_non_persistent_buffers_set", ())):
                yield self.locate(f"{prefix}.{name}" if prefix else name).plain_name, module, name
