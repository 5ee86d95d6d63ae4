"""Tensors and plain containers, restored in place."""

from __future__ import annotations

import argparse
import dataclasses
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dist_ckpt.errors import StateMismatchError
from dist_ckpt.format.tree import Tree, tensor_nodes
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.adapter import Adapter, dense_tensors
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.registry import attributes_of
from dist_ckpt.state.source import Source

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def is_plain(value: Any) -> bool:
    """Whether the value can be changed in place."""
    if dataclasses.is_dataclass(value):
        return not isinstance(value, type) and not value.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return isinstance(value, (torch.Tensor, np.ndarray, dict, list, set, deque, bytearray, *_NAMESPACES))


def content_of(obj: Any) -> Any:
    """The outermost container stays the live one, so its exact type need not be stored."""
    if (dataclasses.is_dataclass(obj) and not isinstance(obj, type)) or isinstance(obj, _NAMESPACES):
        return attributes_of(obj)
    return dict(obj) if isinstance(obj, dict) else obj


class PlainAdapter(Adapter):
    kind = "value"
    order = 1

    def __init__(self, key: str, obj: Any, inner_objects: dict[str, Any] | None = None) -> None:
        super().__init__(key, obj)
        self._inner_objects = inner_objects or {}

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(dense_tensors(content_of(self.obj), self.key).items())

    def capture(self, out: Capture) -> None:
        out.add_value(
            self.key, content_of(self.obj), objects={id(obj): key for key, obj in self._inner_objects.items()}
        )

    def plan(self, source: Source) -> None:
        live = self._live = dict(self.named_tensors())
        tree = source.tree(self.key)
        if self.key in live and isinstance(tree, dict) and next(tensor_nodes(tree), None) is tree:
            source.overwrite(self.key, source.stored(tree["key"]), live[self.key])
            return

        def place(node: Tree, stored: StoredTensor) -> torch.Tensor:
            tensor = live.get(stored.key)
            if (
                tensor is not None
                and tensor.is_leaf
                and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
            ):
                return source.overwrite(stored.key, stored, tensor)  # an optimizer may hold this very tensor
            reused = source.reuse(node, stored, tensor)
            return source.new(node, stored, tensor) if reused is None else reused

        self._planned = source.subtree(self.key, tree, place, self._inner_objects)

    def build(self, source: Source) -> None:
        source.check_ties(self._live)
        super().build(source)

    def apply(self) -> None:
        if self._planned is None:  # a lone tensor, which has been overwritten already
            self._clear_gradients()
        else:
            super().apply()

    def check(self, saved: Any) -> None:
        content = content_of(self.obj)
        if isinstance(content, torch.Tensor | np.ndarray) or isinstance(saved, torch.Tensor | np.ndarray):
            fits = _describe(saved) == _describe(content)
        elif dataclasses.is_dataclass(self.obj):
            fits = isinstance(saved, dict) and all(field.name in saved for field in dataclasses.fields(self.obj))
        else:
            fits = type(saved) is type(content)
        if not fits:
            raise StateMismatchError(
                f"{self.key} is {_describe(saved)} in the checkpoint and {_describe(content)} here, so it cannot be "
                "restored in place. Build it alike, or keep it inside a dict."
            )

    def load(self, value: Any) -> None:
        obj = self.obj
        if isinstance(obj, torch.Tensor):
            with torch.no_grad():
                obj.copy_(value)
        elif dataclasses.is_dataclass(obj) or isinstance(obj, _NAMESPACES):
            before = attributes_of(obj)
            for name in before.keys() - value.keys():
                delattr(obj, name)
            seen: set[int] = set()
            for name, child in value.items():
                setattr(obj, name, _merged(before.get(name), child, seen))
        else:
            _refill(obj, value, {id(obj)})
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        for _, tensor in self.named_tensors():
            if tensor.is_leaf:
                tensor.grad = None


class FolderAdapter(PlainAdapter):
    """A container that holds only objects. It is not saved itself, but may have had more in it when it was."""


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{getattr(value, 'layout', 'an array')} {tuple(value.shape)} of {value.dtype}"
    return f"a dict of {list(value)[:8]}" if isinstance(value, dict) else f"a {type(value).__name__}"


def _merged(live: Any, saved: Any, seen: set[int]) -> Any:
    """`live`, refilled, where that gives exactly `saved`: the user may hold a reference to an inner container."""
    if live is saved or type(live) is not type(saved) or id(live) in seen:
        return saved
    if isinstance(live, np.ndarray):
        fits = live.flags.writeable and live.flags.owndata and _describe(live) == _describe(saved)
    else:
        settings = [(getattr(one, "maxlen", 0), getattr(one, "default_factory", 0)) for one in (live, saved)]
        fits = isinstance(live, dict | list | set | deque) and settings[0] == settings[1]
    if not fits:
        return saved
    seen.add(id(live))
    _refill(live, saved, seen)
    return live


def _refill(live: Any, saved: Any, seen: set[int]) -> None:
    if isinstance(live, np.ndarray):
        live[...] = saved
    elif isinstance(live, dict):
        items = [(name, _merged(live.get(name), child, seen)) for name, child in saved.items()]
        live.clear()
        for name, child in items:  # not update(), which adds up in a Counter
            live[name] = child
        if hasattr(saved, "_metadata"):
            live._metadata = saved._metadata  # type: ignore[attr-defined]
    elif isinstance(live, list):
        live[:] = [*(_merged(old, new, seen) for old, new in zip(live, saved, strict=False)), *saved[len(live) :]]
    else:
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
