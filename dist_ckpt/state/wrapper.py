"""Objects whose state dict is stored as it is, and may be made of those of modules and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch

from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import TAG, Tree, tag_of, tensor_nodes
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.held import Held, held_by, saved_classes
from dist_ckpt.state.loans import device_storages, storage_of
from dist_ckpt.state.source import Source
from dist_ckpt.state.stateful import StatefulAdapter

_MAPPINGS = ("dict", "ordered_dict", "defaultdict")


class WrapperAdapter(StatefulAdapter):
    """Only the object's own `load_state_dict` knows what its state dict means, so that is never taken apart."""

    def __init__(self, key: str, obj: Any, state: Any = None) -> None:
        """`state` is the state dict, if that has been asked for already."""
        super().__init__(key, obj)
        self._state = state
        self._holds: tuple[tuple[str, str, str], ...] = ()
        self._storages: set[Hashable] = set()  # on devices, of the tensors, modules and optimizers that it holds
        self._made_up: list[tuple[Any, dict[Any, Any]]] = []  # optimizers, and the state that state_dict() gave them

    @functools.cached_property
    def held(self) -> Held:
        return held_by(self.obj)

    def entry(self) -> ObjectEntry:
        is_optimizer = isinstance(self.obj, torch.optim.Optimizer)
        return ObjectEntry(self.kind, type(self.obj).__name__ if is_optimizer else "", holds=self._holds)

    def capture(self, out: Capture) -> None:
        state = self.obj.state_dict() if self._state is None else self._state
        out.add_value(self.key, state)
        self._holds = saved_classes(self.held, state)

    def plan(self, source: Source) -> None:
        optimizers = (one for one in self.held.values() if isinstance(one, torch.optim.Optimizer))
        unused = [one for one in optimizers if getattr(one, "state", None) == {}]
        try:
            super().plan(source)
        finally:
            for optimizer in unused:  # DCP's get_state_dict takes a step to fill them, and the restore may be refused
                if device_storages([optimizer]):
                    self._made_up.append((optimizer, dict(optimizer.state)))
                optimizer.state.clear()

    def apply(self) -> None:
        for optimizer, state in self._made_up:  # or set_state_dict would allocate it once more
            if not optimizer.state:
                optimizer.state.update(state)
        super().apply()

    def _place(self, source: Source, node: Tree, stored: StoredTensor, like: torch.Tensor | None) -> torch.Tensor:
        """A device may have no room for a second model, so the wrapper gets its own tensors back, restored."""
        if like is not None and not node.get("parameter") and storage_of(like) in self._storages:
            alias = source.reuse(node, stored, like.detach())
            if alias is not None:
                return source.loans.lend(alias)
        return source.new(node, stored, like)

    def _saved_tree(self, source: Source) -> Tree:
        """After a resize, any rank may need what only one had: a pipeline stage's layers, or an owner's momentum."""
        tree = source.tree(self.key)
        if source.saved_rank is None and self.held:
            for rank in sorted(set(source.checkpoint.value_sources(self.key) or ()) - {-1})[1:]:
                tree = completed(tree, source.checkpoint.value(self.key, rank))
        return tree

    def _live_tensors(self) -> dict[str, torch.Tensor]:
        tensors = super()._live_tensors()
        if not all(tensor.is_cpu for tensor in tensors.values()):
            self._storages = device_storages([self.obj, *held_by(self.obj, with_tensors=True).values()])
        return tensors


def completed(tree: Tree, other: Tree) -> Tree:
    """`tree`, with the entries that only `other` has in any dict where some of those are tensors."""
    if isinstance(tree, list) and isinstance(other, list) and len(tree) == len(other):
        return list(map(completed, tree, other))
    mine, theirs = entries_of(tree), entries_of(other)
    if mine is None or theirs is None:
        return tree
    entries = {label: (name, completed(one, theirs.get(label, (name, None))[1])) for label, (name, one) in mine.items()}
    lacking = {label: entry for label, entry in theirs.items() if label not in mine}
    if any(tensor_nodes([one for _, one in lacking.values()])):
        entries.update(lacking)
    items = [list(entry) for entry in entries.values()]
    return {**tree, "items": items} if TAG in tree else {TAG: "dict", "items": items}


def entries_of(tree: Tree) -> dict[str, tuple[Tree, Tree]] | None:
    """A stored dict's keys and values, by a text that stands for the key."""
    if isinstance(tree, dict) and TAG not in tree:
        return {repr(name): (name, one) for name, one in tree.items()}
    items = tree.get("items") if tag_of(tree) in _MAPPINGS else None
    if isinstance(items, list) and all(isinstance(item, list) and len(item) == 2 for item in items):
        return {repr(name): (name, one) for name, one in items}
    return None
