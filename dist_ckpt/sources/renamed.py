"""A checkpoint under other names. An optimizer's state follows its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from dist_ckpt.format.keys import ZEROS, group_key, is_group_key, join_key, owner_of, split_key, state_key
from dist_ckpt.format.tree import Tree, tag_of
from dist_ckpt.sources.contents import module_entries
from dist_ckpt.sources.readable import ChunkRead, Readable, StoredTensor, Verified
from dist_ckpt.sources.renaming import NewNames, Renaming

_HIDDEN = "%skipped/"  # belongs to no object, yet a tied weight that is not skipped can still refer to it


class Renamed(Readable):
    def __init__(self, inner: Readable, renaming: Renaming) -> None:
        self.url, self.summary, self.config, self._inner = inner.url, inner.summary, inner.config, inner
        self._objects = inner.contents.objects
        self.names: dict[str, NewNames] = {}  # by module
        self._entries: dict[str, str] = {}  # the new keys of the modules' entries
        for module in (key for key, entry in self._objects.items() if entry.kind == "module"):
            entries = module_entries(inner, module)
            self.names[module] = renaming.new_names(module, entries)
            for old, new in self.names[module].items():
                self._entries[entries[old]] = _HIDDEN + entries[old] if new is None else join_key(module, new)
        self._new_keys = {key: self._new_key(key) for key in (*inner.tensor_keys(), *inner.value_keys())}
        self._old_keys = {new: old for old, new in self._new_keys.items()}
        tables: dict[str, Any] = {
            name: {self._new_keys[key]: entry for key, entry in getattr(inner.contents, name).items()}
            for name in ("tensors", "values", "per_rank_tensors", "per_rank_values")
        }
        self.contents = msgspec.structs.replace(inner.contents, **tables)

    def value(self, key: str, rank: int | None = None) -> Tree:
        tree = self._inner.value(self._old_keys.get(key, key), rank)
        if key == ZEROS and isinstance(tree, list):
            return [self._new_keys.get(one, one) for one in tree]
        if self._is_group(key) and isinstance(tree, dict):
            lists = {name: tree[name] for name in ("params", "frozen") if isinstance(tree.get(name), list)}
            tree = tree | {name: [self._entries.get(one, one) for one in keys] for name, keys in lists.items()}
        return self._with_new_keys(tree)

    def tensor(self, key: str, rank: int | None = None) -> StoredTensor:
        return self._inner.tensor(self._old_keys.get(key, key), rank)._replace(key=key)

    def read(self, reads: Sequence[ChunkRead], audited: Sequence[int] = (), *, once: bool = False) -> int:
        return self._inner.read(self._as_stored(reads), audited, once=once)

    def verify(self, reads: Sequence[ChunkRead], audited: Sequence[int] = ()) -> AbstractContextManager[Verified]:
        return self._inner.verify(self._as_stored(reads), audited)

    def is_local(self) -> bool:
        return self._inner.is_local()

    def _as_stored(self, reads: Sequence[ChunkRead]) -> list[ChunkRead]:
        return [read._replace(tensor=read.tensor._replace(key=self._old_keys[read.tensor.key])) for read in reads]

    def _is_group(self, key: str) -> bool:
        owner = owner_of(key, self._objects)
        return owner in self._objects and self._objects[owner].kind == "optimizer" and is_group_key(key, owner)

    def _new_key(self, key: str) -> str:
        owner = owner_of(key, self._objects)
        if owner not in self._objects or self._objects[owner].kind != "optimizer":
            return self._moved(key)
        if key.startswith(start := state_key(owner, "")):
            moved = self._moved(key.removeprefix(start))
            return _HIDDEN + key if moved.startswith(_HIDDEN) else start + moved
        if key.startswith(start := group_key(owner, 0, [""])):
            return _HIDDEN + key if self._is_all_skipped(key) else start + self._moved(key.removeprefix(start))
        return key

    def _moved(self, key: str) -> str:
        """For a module's entry, or anything under it."""
        entry = key
        while entry and entry not in self._entries:
            entry = split_key(entry)[0]
        return self._entries[entry] + key[len(entry) :] if entry else key

    def _is_all_skipped(self, group: str) -> bool:
        is_value = group in self._inner.contents.values or group in self._inner.contents.per_rank_values
        record = self._inner.value(group) if is_value else None
        names = record.get("params") if isinstance(record, dict) else None
        return bool(names) and all(self._entries.get(name, "").startswith(_HIDDEN) for name in names or ())

    def _with_new_keys(self, tree: Tree) -> Tree:
        if isinstance(tree, list):
            return [self._with_new_keys(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        if tag_of(tree) != "tensor":
            return {name: self._with_new_keys(item) for name, item in tree.items()}
        node = tree | {name: self._new_keys.get(tree[name], tree[name]) for name in ("key", "like") if name in tree}
        if isinstance(memory := node.get("memory"), dict) and "of" in memory:
            node["memory"] = memory | {"of": self._new_keys.get(memory["of"], memory["of"])}
        return node
