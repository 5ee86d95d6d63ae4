"""How DCP's flattened names map to the objects and keys of a checkpoint.

The state dict is stored nested again, so that the commands show and export it like any other. A dict of tensors
becomes a module, and tensors at the top level become the module "model".
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.keys import DCP_INDEX, join_key
from dist_ckpt.format.manifest import Contents, ObjectEntry
from dist_ckpt.format.tree import TAG, Tree

_MODEL_NAMES = ("model", "module", "state_dict")

Path = tuple[str | int, ...]


class ItemPlace(msgspec.Struct, array_like=True):
    """Where one of DCP's items is stored."""

    path: Path | None  # in the saved state dict, if the planner flattened it
    key: str
    steps: Path | None  # None for a tensor; for a value, the way to it inside the stored value `key`


class Index:
    """Made on the coordinator, once the plan names every item."""

    def __init__(self, paths: Mapping[str, Path | None], tensors: Collection[str]) -> None:
        self.keys: dict[str, str] = {}  # what each item's own tensors are stored under
        self._paths, self._tensors = paths, tensors
        self._places: dict[str, ItemPlace] = {}
        self._objects: dict[str, ObjectEntry] = {}
        self._values: dict[str, Any] = {}  # nested dicts whose leaves are DCP's names
        top: dict[Any, Any] = {}
        for name, path in paths.items():
            _insert(top, path or (name,), name)
        loose = [part for part, node in top.items() if self._is_weight(node)]
        if "model" not in top and any(top[part] in tensors for part in loose):
            top["model"] = {part: top.pop(part) for part in loose}
        for part, node in top.items():
            self._add_object(join_key("", str(part)), node, may_be_module=True)

    def fill(self, contents: Contents, trees: Mapping[str, Tree]) -> None:
        """`trees` are the encoded items that are not tensors."""

        def build(node: Any) -> Tree:
            if isinstance(node, str):
                return {TAG: "tensor", "key": self.keys[node]} if node in self._tensors else trees[node]
            if all(isinstance(part, int) for part in node):
                return [build(node[index]) if index in node else None for index in range(max(node) + 1)]
            if TAG in node:
                return {TAG: "dict", "items": [[part, build(child)] for part, child in node.items()]}
            return {part: build(child) for part, child in node.items()}

        contents.objects.update(self._objects)
        contents.values.update((key, build(node)) for key, node in self._values.items())
        contents.values[DCP_INDEX] = msgspec.to_builtins([(name, self._places[name]) for name in self._paths])

    def _is_weight(self, node: Any) -> bool:
        return isinstance(node, str) and (node in self._tensors or node.endswith("_extra_state"))

    def _is_module(self, node: Any) -> bool:
        return isinstance(node, dict) and all(isinstance(p, str) and self._is_weight(n) for p, n in node.items())

    def _add_object(self, key: str, node: Any, *, may_be_module: bool) -> None:
        if may_be_module and self._is_module(node):
            self._objects[key] = ObjectEntry("module")
            for part, name in node.items():
                if name not in self._tensors:
                    self._values[join_key(key, part)] = name
                self._add_items(name, join_key(key, part), join_key(key, part), ())
        elif isinstance(node, dict) and any(self._is_module(node.get(part)) for part in _MODEL_NAMES):
            for part, child in node.items():  # one Stateful that holds the model and the rest
                self._add_object(join_key(key, part), child, may_be_module=part in _MODEL_NAMES)
        else:
            self._objects[key], self._values[key] = ObjectEntry("stateful"), node
            self._add_items(node, key, key, ())

    def _add_items(self, node: Any, key: str, value_key: str, steps: Path) -> None:
        if isinstance(node, dict):
            for part, child in node.items():
                self._add_items(child, join_key(key, str(part)), value_key, (*steps, part))
            return
        self.keys[node], path = key, self._paths[node]
        self._places[node] = ItemPlace(path, key, None) if node in self._tensors else ItemPlace(path, value_key, steps)


def _insert(node: Any, path: Path, name: str) -> None:
    for depth, part in enumerate(path, 1):
        is_alike = isinstance(node, dict) and type(next(iter(node), part)) is type(part)
        if not is_alike or (depth == len(path) and part in node):
            raise UnsupportedStateError(f"The ranks nest {name} in different ways. Give it one structure on all.")
        node = node.setdefault(part, name if depth == len(path) else {})
