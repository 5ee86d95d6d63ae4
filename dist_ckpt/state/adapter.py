"""The interface between one named object of the state and a checkpoint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch

from dist_ckpt.format.keys import child_key, item_key
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import MAX_VALUE_DEPTH
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.sharded_tensor import to_stand_in
from dist_ckpt.state.source import Planned, Source, built


class Adapter(ABC):
    """Serves one save or one restore. A restore calls `plan`, `build` and `apply`, each for all objects in turn."""

    kind: ClassVar[str]
    order: ClassVar[int]  # modules go first, since other objects refer to their tensors

    def __init__(self, key: str, obj: Any) -> None:
        self.key, self.obj = key, obj
        self._planned: Planned | None = None  # None if there is no value to build

    def entry(self) -> ObjectEntry:
        return ObjectEntry(self.kind)

    def specialized(self, saved: ObjectEntry | None) -> Adapter:
        """The adapter to use for this save, or for restoring `saved`, where only the state dict's form can tell."""
        return self

    @property
    def held(self) -> Mapping[str, Any]:
        """The modules, optimizers and schedulers that the object refers to, if it may be a wrapper of them."""
        return {}

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that this object restores in place, by which an optimizer can name its parameters."""
        return iter(())

    @abstractmethod
    def capture(self, out: Capture) -> None: ...

    @abstractmethod
    def plan(self, source: Source) -> None:
        """Check the checkpoint against the object, and ask for data. Changes nothing."""

    def build(self, source: Source) -> None:
        """Make and check the Python values, now that the tensors have been read. Changes nothing."""
        if self._planned is not None:
            self._value = built(self._planned)
            self.check(self._value)

    def apply(self) -> None:
        self.load(self._value)

    def plan_for_rule(self, source: Source) -> Planned:
        """The saved state as a user's resize rule sees it."""
        return source.value(self.key)

    def check(self, state: Any) -> None:  # noqa: B027
        """Refuse a state that the object would choke on or ignore."""

    def load(self, value: Any) -> None:
        """Take the saved state, or what a resize rule returned."""
        self.obj.load_state_dict(value)


def children(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """The items of a plain container that could hold more, with the keys that the encoder gives them."""
    scalars = (int, float, str, bool)
    if isinstance(value, dict):
        return ((child_key(key, name), child) for name, child in value.items() if type(child) not in scalars)
    if isinstance(value, list | tuple | deque):
        return ((item_key(key, index), child) for index, child in enumerate(value) if type(child) not in scalars)
    return iter(())


def leaves(value: Any, key: str, path: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """What lies inside nested plain containers. Cycles and great depth are left for the encoder to refuse."""
    if not isinstance(value, dict | list | tuple | deque) or (path and (is_stateful(value) or is_by_parameter(value))):
        yield key, value
    elif id(value) not in path and len(path) <= MAX_VALUE_DEPTH:
        for inner_key, child in children(value, key):
            yield from leaves(child, inner_key, (*path, id(value)))


def dense_tensors(value: Any, key: str) -> dict[str, torch.Tensor]:
    return {
        name: to_stand_in(leaf, name)
        for name, leaf in leaves(value, key)
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    }


def is_by_parameter(value: Any) -> bool:
    """Whether it is a dict of optimizers or the like, keyed by parameters or by layers that print alike."""
    first = next(iter(value), None) if isinstance(value, dict) and not is_stateful(value) else None
    has_twin_layers = isinstance(first, torch.nn.Module) and len(set(map(ascii, value))) < len(value)
    if not (isinstance(first, torch.Tensor) or has_twin_layers):
        return False
    parts = (part for one in value.values() for part in (one if isinstance(one, list | tuple) else [one]))
    return all(map(is_stateful, parts))


def is_stateful(value: Any) -> bool:
    has_methods = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return has_methods and not isinstance(value, type)
