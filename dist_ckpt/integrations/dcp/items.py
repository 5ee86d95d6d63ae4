"""A checkpoint as DCP's flat list of named items, whoever wrote it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from dist_ckpt.format.keys import DCP_INDEX
from dist_ckpt.format.names import MANIFEST
from dist_ckpt.format.tree import TAG, Tree, tag_of
from dist_ckpt.integrations.dcp.index import ItemPlace, Path
from dist_ckpt.sources import contents
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.state_dict import StateDict
from dist_ckpt.state.encode import MAPPINGS


class Item(NamedTuple):
    path: Path | None  # in the state dict, if the planner flattened it
    key: str  # of the stored tensor, or of the stored value that this is a part of
    is_tensor: bool
    tree: Tree = None


def items_of(checkpoint: Checkpoint, rank: int | None) -> dict[str, Item]:
    """A `StorageWriter` recorded DCP's names. A `Checkpointer`'s are those that `get_state_dict` gives."""
    if DCP_INDEX not in checkpoint.contents.values:
        return {
            ".".join(map(str, path)): item
            for path, item in _flatten(_UnreadStateDict(checkpoint, rank, by_name=True).build())
        }
    try:
        places = msgspec.convert(checkpoint.value(DCP_INDEX), list[tuple[str, ItemPlace]])
    except msgspec.ValidationError as error:
        raise checkpoint.damaged(MANIFEST, f"has a malformed list of DCP's names: {error}") from None
    return {name: _item_at(checkpoint, place) for name, place in places}


def _item_at(checkpoint: Checkpoint, place: ItemPlace) -> Item:
    if place.steps is None:
        return Item(place.path, place.key, True)
    tree = checkpoint.value(place.key)
    try:
        for step in place.steps:
            tree = (dict(tree["items"]) if isinstance(tree, dict) and TAG in tree else tree)[step]
    except (LookupError, TypeError, ValueError):
        raise checkpoint.damaged(MANIFEST, f"lacks a part of the value {place.key!r}") from None
    return Item(place.path, place.key, False, tree)


class _Leaf(NamedTuple):
    key: str
    tree: Tree

    def __repr__(self) -> str:  # by which the parts of one parameter group are told to be alike
        return repr(self.tree)


class _UnreadStateDict(StateDict):
    """Opens only the containers that DCP looks into, and reads no tensor."""

    def _decode(self, key: str, tree: Tree, objects: dict[str, Any] | None = None) -> Any:
        tag = tag_of(tree)
        if tag == "object":
            return (objects or {}).get(tree["name"])
        if tag in MAPPINGS:
            pairs = [(name if isinstance(name, str) else contents.value_text(name), one) for name, one in tree["items"]]
            return {name: self._decode(key, child, objects) for name, child in pairs}
        if isinstance(tree, dict) and tag is None:
            return {name: self._decode(key, child, objects) for name, child in tree.items()}
        if isinstance(tree, list) and _is_opened(tree):
            return [self._decode(key, child, objects) for child in tree]
        return _Leaf(key, tree)


def _is_opened(tree: Tree) -> bool:
    """DCP's rule: a list is opened if it holds a mapping or a tensor."""
    if isinstance(tree, list):
        return any(map(_is_opened, tree))
    return isinstance(tree, dict) and tag_of(tree) in (None, "tensor", "object", *MAPPINGS)


def _flatten(node: Any, path: Path = ()) -> Iterator[tuple[Path, Item]]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _flatten(child, (*path, str(name)))
    elif isinstance(node, list) and not all(isinstance(child, str) for child in node):
        for index, child in enumerate(node):
            yield from _flatten(child, (*path, index))
    elif not isinstance(node, _Leaf):
        yield path, Item(path, "", False, node)  # the step, or the names of a group's parameters
    elif tag_of(node.tree) == "tensor":
        yield path, Item(path, node.tree["key"], True)
    else:
        yield path, Item(path, node.key, False, node.tree)
