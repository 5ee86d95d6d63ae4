"""The model and optimizer containers of torchtitan, which is never imported.

Their state dicts are flat, by parameter name, and their `load_state_dict` passes over any name that does not match.
So the names are checked here. Each rank reads only the entries of its own model parts, whichever rank saved them.
"""

from __future__ import annotations

from typing import Any

import torch

from dist_ckpt.format.keys import child_key
from dist_ckpt.format.tree import TAG, Tree
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.source import Source, malformed
from dist_ckpt.state.tensors import torch_dtype
from dist_ckpt.state.wrapper import WrapperAdapter, entries_of

_CONTAINERS = ("ModelWrapper", "OptimizersContainer")


def is_container(obj: Any) -> bool:
    """A subclass with a state dict of its own, such as the one for torchft, is an ordinary wrapper."""
    owner = next((cls for cls in type(obj).__mro__ if "state_dict" in vars(cls)), object)
    return owner.__name__ in _CONTAINERS and owner.__module__.startswith("torchtitan.")


class ContainerAdapter(WrapperAdapter):
    _is_incomplete = False

    def _saved_tree(self, source: Source) -> Tree:
        live = self.obj.state_dict()
        saved = self._entries(source.checkpoint.value(self.key, source.saved_rank))
        for rank in sorted(set(source.checkpoint.value_sources(self.key) or ()) - {-1}):
            if any(repr(name) not in saved for name in live):
                saved = self._entries(source.checkpoint.value(self.key, rank)) | saved
        for name, value in live.items():
            if repr(name) not in saved:
                self._is_incomplete = True
                if isinstance(value, torch.Tensor):
                    source.report.note_missing(child_key(self.key, name))
        source.require_all_tensors(self.key)
        return {TAG: "dict", "items": [list(saved[repr(name)]) for name in live if repr(name) in saved]}

    def _entries(self, tree: Tree) -> dict[str, tuple[Tree, Tree]]:
        entries = entries_of(tree)
        if entries is None:
            raise malformed(self.key)
        return entries

    def _place(self, source: Source, node: Tree, stored: StoredTensor, like: torch.Tensor | None) -> torch.Tensor:
        if like is not None and tuple(like.shape) != stored.shape:
            source.report.refuse(
                f"{stored.key} has shape {stored.shape} in the checkpoint and {tuple(like.shape)} here."
            )
        elif like is not None:
            source.may_cast(stored.key, torch_dtype(stored.dtype), like.dtype)
        return super()._place(source, node, stored, like)

    def load(self, value: Any) -> None:
        super().load({**self.obj.state_dict(), **value} if self._is_incomplete else value)
