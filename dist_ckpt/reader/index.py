"""The keys that a user can ask a checkpoint for. No tensor is read to find them."""

from __future__ import annotations

import difflib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from dist_ckpt.errors import some
from dist_ckpt.format.keys import (
    is_group_key,
    item_key,
    join_key,
    owner_of,
    path_of,
    state_key,
    stray_key,
    unnamed,
)
from dist_ckpt.format.tree import TAG, Tree, tag_of
from dist_ckpt.reader.errors import InvalidKeyError
from dist_ckpt.sources import contents
from dist_ckpt.sources.readable import Readable
from dist_ckpt.sources.state_dict import joined_groups

_SEQUENCE_TAGS = ("tuple", "deque")
_NAMESPACE_TAGS = ("namespace", "simple_namespace")


class Item(NamedTuple):
    """A part of an object."""

    tree: Tree
    stored_key: str  # of the value that it lies in
    is_leaf: bool


class KeyIndex:
    """Every key has an escaped spelling, which is unique. Its plain spelling is used too, unless that is ambiguous."""

    def __init__(self, checkpoint: Readable) -> None:
        self._checkpoint, self._objects = checkpoint, checkpoint.contents.objects
        self._items: dict[str, dict[str, Item]] = {}  # by object, since one may need receipts that another does not
        paths = map(path_of, self._objects)
        prefixes = ("/".join(path[:end]) for path in paths for end in range(1, len(path) + 1))
        self._wholes = {key for key in prefixes if key in self._objects or self._owner(key) is None}

    @functools.cached_property
    def leaves(self) -> list[str]:
        return [name for name, key in self._names.items() if (item := self._item(key)) and item.is_leaf]

    def resolve(self, name: object) -> str | None:
        """The escaped spelling."""
        if not isinstance(name, str):
            return None
        return name if name in self._wholes or self._item(name) else self._names.get(name)

    def part(self, key: str) -> Item | None:
        """None for a whole object, and for a dict that holds only objects."""
        return None if key in self._wholes else self._item(key)

    def object_names(self) -> list[str]:
        return [_plain(key) for key in self._objects]

    def no_such_key(self, name: object) -> InvalidKeyError:
        if not isinstance(name, str):
            return InvalidKeyError(f'A key is a string such as "model/norm.weight", not {name!r:.100}. See keys().')
        text = name[:300]
        near = [key for key in self.leaves if key.endswith(f"/{text}") or key.replace("/", ".") == text]
        near = near or difflib.get_close_matches(text, self._names, 5)
        hint = f"The nearest keys are: {some(near, 5)}." if near else f"Its objects are: {some(self.object_names())}."
        return InvalidKeyError(f"{self._checkpoint.url} has no key {text!r}. {hint} keys() lists them all.")

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        inside = (key for owner in self._objects for key in self._items_of(owner))
        plain = {key: _plain(key) for key in (*inside, *sorted(self._wholes))}
        uses = Counter(plain.values())
        return {name if uses[name] == 1 and name not in plain else key: key for key, name in plain.items()}

    def _owner(self, key: str) -> str | None:
        owner = owner_of(key, self._objects)
        return owner if owner in self._objects else None

    def _item(self, key: str) -> Item | None:
        owner = self._owner(key)
        return None if owner is None else self._items_of(owner).get(key)

    def _items_of(self, owner: str) -> dict[str, Item]:
        if owner not in self._items:
            with contents.well_formed():
                items = {key: item for root in self._roots(owner) for key, item in _walk(*root)}
            self._items[owner] = items or {owner: Item({}, owner, True)}
        return self._items[owner]

    def _roots(self, owner: str) -> Iterator[tuple[str, Tree, str]]:
        """The key of each value of an object, its tree, and the key that it is stored under."""
        checkpoint, kind = self._checkpoint, self._objects[owner].kind
        if kind == "module":
            for key in contents.module_entries(checkpoint, owner).values():
                is_value = contents.is_value(checkpoint, key)
                yield key, checkpoint.value(key) if is_value else {TAG: "tensor", "key": key}, key
        elif kind == "optimizer":
            yield from self._optimizer_roots(owner)
        else:
            yield owner, contents.object_tree(checkpoint, owner), owner

    def _optimizer_roots(self, owner: str) -> Iterator[tuple[str, Tree, str]]:
        checkpoint = self._checkpoint
        records = [checkpoint.value(key) for key in checkpoint.value_keys() if is_group_key(key, owner)]
        groups = joined_groups(records)
        for name in dict.fromkeys(name for _, names in groups for name in names):
            own, stray = state_key(owner, name), stray_key(owner, name)
            if state := checkpoint.value(own)["state"]:
                yield own, state, own
            if contents.is_value(checkpoint, stray):
                yield stray, checkpoint.value(stray), stray
        trees = [_with_entry(options, "params", list(map(_plain, names))) for options, names in groups]
        yield join_key(owner, "param_groups"), trees, owner
        rest = checkpoint.value(owner)
        for key, tree in (*_children(join_key(owner, "state"), rest["state"]), *_children(owner, rest["other"])):
            yield key, tree, owner


def _walk(key: str, tree: Tree, stored_key: str) -> Iterator[tuple[str, Item]]:
    if tag_of(tree) != "object":  # that has keys of its own
        children = _children(key, tree)
        yield key, Item(tree, stored_key, not children)
        for child in children:
            yield from _walk(*child, stored_key)


def _children(key: str, tree: Tree) -> list[tuple[str, Tree]]:
    """Dicts are opened, and so are the sequences that hold a dict or a tensor."""
    tag = tag_of(tree)
    if tag in _NAMESPACE_TAGS:
        return _children(key, tree["value"])
    if tag in contents.MAPPING_TAGS:
        return [(_child_key(key, name), child) for name, child in tree["items"]]
    if isinstance(tree, dict) and tag is None:
        return [(join_key(key, name), child) for name, child in tree.items()]
    items = _sequence(tree)
    return [(item_key(key, index), item) for index, item in enumerate(items)] if any(map(_opens, items)) else []


def _sequence(tree: Tree) -> list[Tree]:
    items: list[Tree] = tree if isinstance(tree, list) else tree["items"] if tag_of(tree) in _SEQUENCE_TAGS else []
    return items


def _opens(tree: Tree) -> bool:
    tags = (None, "tensor", "sparse", "numpy", "object", *contents.MAPPING_TAGS, *_NAMESPACE_TAGS)
    is_numpy_scalar = tag_of(tree) == "numpy" and tree["shape"] is None
    return (isinstance(tree, dict) and tag_of(tree) in tags and not is_numpy_scalar) or any(
        map(_opens, _sequence(tree))
    )


def _child_key(parent: str, name: Tree) -> str:
    if isinstance(name, str):
        return join_key(parent, name)
    return f"{parent}/{unnamed(contents.value_text(name) if isinstance(name, dict | list) else repr(name))}"


def _with_entry(mapping: Tree, name: str, value: Any) -> Tree:
    return {**mapping, "items": [*mapping["items"], [name, value]]} if TAG in mapping else {**mapping, name: value}


def _plain(key: str) -> str:
    """The names as the user wrote them."""
    if "%" not in key:
        return key
    return "/".join(unquote(name.removeprefix(unnamed(""))) for name in path_of(key) if name != "%inner")
