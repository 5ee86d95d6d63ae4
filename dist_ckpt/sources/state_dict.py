"""Stored state as the nested dict that its objects' `state_dict()` would have given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from dist_ckpt.errors import CorruptCheckpointError, UsageError, some
from dist_ckpt.format.keys import (
    dict_path,
    dotted,
    is_chosen,
    is_group_key,
    is_subclass_key,
    is_under,
    owner_of,
    path_of,
    split_key,
    state_key,
    stray_key,
)
from dist_ckpt.format.tree import TAG, Tree
from dist_ckpt.sources import contents
from dist_ckpt.sources.readable import Readable


class StateDict(ABC):
    """`by_name` keys optimizer state by parameter name, as DCP's `get_state_dict` does, and not by number."""

    def __init__(self, checkpoint: Readable, rank: int | None, only: Collection[str] = (), *, by_name: bool) -> None:
        self._checkpoint, self._rank, self._by_name = checkpoint, rank, by_name
        self._objects = {key: one for key, one in checkpoint.contents.objects.items() if is_chosen(key, only or None)}
        for name in only:
            if not any(is_under(key, name) for key in self._objects):
                choices = some(checkpoint.contents.objects, 20)
                raise UsageError(f"There is no object named {name!r} in {checkpoint.url}. It has: {choices}.")
        keys = (key for key in checkpoint.value_keys() if owner_of(key, checkpoint.contents.objects) in self._objects)
        self._trees = {key: checkpoint.value(key, rank) for key in keys if not is_subclass_key(key)}

    def build(self) -> dict[Any, Any]:
        built: dict[str, Any] = {}
        for key in sorted(self._objects, key=lambda key: -len(path_of(key))):  # a container after what it holds
            try:
                built[key] = self._object(key, built)
            except (KeyError, TypeError, AttributeError) as error:
                raise CorruptCheckpointError(f"The stored object {key!r} is malformed: {error!r}.") from error
        state: dict[Any, Any] = {}
        for key in self._objects:
            if "/" not in key or owner_of(split_key(key)[0], self._objects) not in self._objects:
                *folders, name = dict_path(key)
                place = state
                for folder in folders:
                    place = place.setdefault(folder, {})
                place[name] = built[key]
        state.setdefault("step", self._checkpoint.summary.step)
        return state

    @abstractmethod
    def _decode(self, key: str, tree: Tree, objects: dict[str, Any] | None = None) -> Any:
        """What stands for a stored value. `objects` are those built so far, by key."""

    def _object(self, key: str, built: dict[str, Any]) -> Any:
        kind = self._objects[key].kind
        if kind == "module":
            return {
                name: self._decode(entry, self._trees.get(entry, {TAG: "tensor", "key": entry}))
                for name, entry in contents.module_entries(self._checkpoint, key).items()
            }
        if kind == "optimizer":
            return self._optimizer(key)
        if kind == "data":
            return self._decode(key, contents.object_tree(self._checkpoint, key, self._rank))
        return self._decode(key, self._trees[key], built)

    def _optimizer(self, key: str) -> dict[str, Any]:
        groups = self._groups(key)
        names = list(dict.fromkeys(name for group in groups for name in group["params"]))
        labels = dict(zip(names, _parameter_names(names) if self._by_name else range(len(names)), strict=True))
        rest = self._decode(key, self._trees[key])
        packed = {**rest["other"], "state": dict(rest["state"])}
        for name, label in labels.items():
            own, stray = state_key(key, name), stray_key(key, name)
            if (state := self._trees[own]["state"]) is not None:
                packed["state"][label] = self._decode(own, state)
            if stray in self._trees:
                packed.setdefault("parameters", {})[label] = self._decode(stray, self._trees[stray])
        packed["param_groups"] = [{**group, "params": [labels[name] for name in group["params"]]} for group in groups]
        return packed

    def _groups(self, key: str) -> list[dict[str, Any]]:
        records = [
            {**tree, "options": self._decode(name, tree["options"])}
            for name, tree in self._trees.items()
            if is_group_key(name, key)
        ]
        return [{**options, "params": names} for options, names in joined_groups(records)]


def joined_groups(records: list[Tree]) -> list[tuple[Any, list[str]]]:
    """Each group's options and parameters. Pipeline stages each saved a part, with the same place and options."""
    groups: dict[tuple[int, str], tuple[Any, dict[str, None]]] = {}
    for record in sorted(records, key=lambda record: record["index"]):
        _, names = groups.setdefault((record["index"], repr(record["options"])), (record["options"], {}))
        names.update(dict.fromkeys(record["params"]))
    return [(options, list(names)) for options, names in groups.values()]


def _parameter_names(keys: list[str]) -> list[str]:
    """Names within the module if the parameters are all of one, and with their objects' names in front if not."""
    if len({split_key(key)[0] for key in keys}) == 1:
        return [split_key(key)[1] for key in keys]
    return [dotted(key) for key in keys]
