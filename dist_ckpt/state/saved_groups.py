"""A checkpoint's parameter groups, and those of them that `add_param_group` added during the run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from dist_ckpt.format.keys import is_group_key, owner_of, split_key
from dist_ckpt.format.tree import Tree
from dist_ckpt.sources.readable import Readable
from dist_ckpt.state.source import Source, malformed

AddedGroup = dict[str, torch.Tensor]  # its parameters, by key


class SavedGroups:
    """Serves all optimizers of one restore, of which there may be one for each parameter."""

    def __init__(self, checkpoint: Readable, parameters: Mapping[str, torch.Tensor]) -> None:
        """Only groups of these `parameters` are added back."""
        self._parameters = parameters
        self._keys: dict[str, list[str]] = {}
        self._counts: dict[int, int] = {}
        self._frozen: set[str] = set()
        for key in filter(is_group_key, checkpoint.value_keys()):
            owner = owner_of(key, checkpoint.contents.objects)
            if is_group_key(key, owner):
                self._keys.setdefault(owner, []).append(key)

    def records(self, source: Source, optimizer: str) -> dict[str, Tree]:
        keys = filter(source.has_value, self._keys.get(optimizer, ()))
        return {key: group_record(source.checkpoint.value(key, source.saved_rank), key) for key in keys}

    def plan_additions(self, records: Mapping[str, Tree], optimizer: Any) -> list[AddedGroup]:
        """The saved groups beyond the optimizer's last. Pipeline stages each saved a part of one."""
        present = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        later: dict[int, AddedGroup] = {}
        for record in records.values():
            known = {name: self._parameters[name] for name in record["params"] if name in self._parameters}
            # Without "frozen", the checkpoint cannot tell whether a parameter that is frozen here should stay so.
            is_clear = "frozen" in record or all(parameter.requires_grad for parameter in known.values())
            is_new = known and present.isdisjoint(map(id, known.values()))
            if record["index"] >= len(optimizer.param_groups) and is_new and is_clear:
                later.setdefault(record["index"], {}).update(known)
                present.update(map(id, known.values()))
                self._frozen.update(record.get("frozen", ()))
        if later:
            self._counts[id(optimizer.param_groups)] = len(optimizer.param_groups) + len(later)
        return [later[index] for index in sorted(later)]

    def grown_count(self, optimizer: Any) -> int | None:
        """How many groups the optimizer will have, if the restore adds some."""
        return self._counts.get(id(getattr(optimizer, "param_groups", None)))

    def add(self, optimizer: Any, group: AddedGroup, options: Mapping[str, Any]) -> None:
        present = {id(parameter) for one in optimizer.param_groups for parameter in one["params"]}
        if not present.isdisjoint(map(id, group.values())):  # an optimizer around this one has added it
            return
        for name, parameter in group.items():
            if name not in self._frozen:  # the script unfroze it at a step that will not run again
                parameter.requires_grad_()
        has_names = any("param_names" in one for one in optimizer.param_groups)
        parameters = [(split_key(name)[1], one) if has_names else one for name, one in group.items()]
        optimizer.add_param_group({**options, "params": parameters})


def group_record(tree: Tree, key: str) -> Tree:
    shaped = isinstance(tree, dict) and isinstance(tree.get("index"), int) and "options" in tree
    lists = [tree.get("params"), tree.get("frozen", [])] if shaped else [None]
    if not all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists):
        raise malformed(key)
    return tree
