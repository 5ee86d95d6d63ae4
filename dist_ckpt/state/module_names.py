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
        self._children: dict[int, tuple[dict[str, nn.Module], str | None]] = {}
        self._owners: dict[tuple[str, bool], Place] = {}

    def locate(self, name: str, *, is_plain: bool = False) -> Place:
        """Takes a name of the state dict, in which some wrappers hide their part, or else a plain name."""
        last = name.rpartition(".")[2]
        way = name[: len(name) - len(last)], is_plain
        if way not in self._owners:
            self._owners[way] = self._follow(way[0].split(".")[:-1], is_plain)
        plain, full, path, owner = self._owners[way]
        return Place(plain + last, full + last if is_plain else name, path, owner)

    def _follow(self, rest: list[str], is_plain: bool) -> Place:
        """The place of an entry whose own name is empty."""
        module: nn.Module | None = self._root
        plain, full, path = [], [], []
        while module is not None:
            path.append(module)
            inner, wrapped = self._children.get(id(module)) or self._look_into(module)
            if wrapped:
                module, rest = inner[wrapped], rest[1:] if rest[:1] == [wrapped] and not is_plain else rest
                full += [wrapped] if wrapped != _HIDDEN_CHILD else []
            elif rest:
                plain.append(rest.pop(0))
                full.append(plain[-1])
                child = inner[plain[-1]] if plain[-1] in inner else getattr(module, plain[-1], None)  # a shared one
                module = child if isinstance(child, nn.Module) else None
            else:
                break
        plain += [part for part in rest if part not in _WRAPPED_CHILDREN]
        return Place(".".join([*plain, ""]), ".".join([*full, *rest, ""]), path, module)

    def _look_into(self, module: nn.Module) -> tuple[dict[str, nn.Module], str | None]:
        """Its children, and the name of the one that it wraps."""
        inner = dict(module.named_children())
        is_parallel = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
        wrapped = "module" if is_parallel else next(filter(inner.__contains__, _WRAPPED_CHILDREN), None)
        return self._children.setdefault(id(module), (inner, wrapped))

    def buffers_left_out(self) -> Iterator[tuple[str, nn.Module, str]]:
        """Each buffer that is not persistent: its plain name, its module, and its name there."""
        for prefix, module in self._root.named_modules():
            for name in sorted(getattr(module, "_non_persistent_buffers_set", ())):
                yield self.locate(f"{prefix}.{name}" if prefix else name).plain_name, module, name
