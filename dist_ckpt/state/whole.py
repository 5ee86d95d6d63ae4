"""Stored state as whole CPU tensors and Python values, with no live object to restore it into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dist_ckpt.events import Progress
from dist_ckpt.format.tree import Tree, tag_of, tensor_nodes
from dist_ckpt.sources import contents
from dist_ckpt.sources.boxes import read_whole
from dist_ckpt.sources.readable import Readable, StoredTensor
from dist_ckpt.sources.state_dict import StateDict
from dist_ckpt.state.decode import decode
from dist_ckpt.state.tensors import CPU, memory_of, new_tensor, torch_dtype


def whole_tensors(
    checkpoint: Readable, stored: Sequence[StoredTensor], progress: Progress = lambda done: None
) -> list[torch.Tensor]:
    tensors = [new_tensor(one.shape, torch_dtype(one.dtype), CPU) for one in stored]
    read_whole(checkpoint, zip(stored, map(memory_of, tensors), strict=True), progress)
    return tensors


class WholeState(StateDict):
    """Before `build`, a subclass fills `tensors` with what stands for each of `tensor_keys()`."""

    tensors: dict[str, Any]

    def weight_keys(self) -> list[str]:
        """The stored tensors that are entries of modules."""
        modules = [key for key, entry in self._objects.items() if entry.kind == "module"]
        entries = [key for module in modules for key in contents.module_entries(self._checkpoint, module).values()]
        weights = [key for key in entries if key not in self._trees]
        return weights + [self._trees[key]["key"] for key in entries if tag_of(self._trees.get(key)) == "tensor"]

    def tensor_keys(self) -> list[str]:
        inside_values = (node["key"] for node in tensor_nodes(list(self._trees.values())))
        return list(dict.fromkeys([*self.weight_keys(), *inside_values]))

    def _decode(self, key: str, tree: Tree, objects: dict[str, Any] | None = None) -> Any:
        return decode(tree, key, lambda node: self.tensors[node["key"]], objects, keep_unknown=True)

    def _object(self, key: str, built: dict[str, Any]) -> Any:
        value = super()._object(key, built)
        if self._objects[key].kind == "generator" and isinstance(value, bytes):  # as torch.Generator.set_state takes it
            return torch.frombuffer(bytearray(value), dtype=torch.uint8)
        return value
