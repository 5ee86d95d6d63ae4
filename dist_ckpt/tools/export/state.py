"""A checkpoint as the nested state dict that its objects would have given, whole and on the CPU."""

from __future__ import annotations

from typing import Any

import torch

from dist_ckpt.events import Meter
from dist_ckpt.format.tree import Tree, tag_of, tensor_nodes
from dist_ckpt.sources import contents
from dist_ckpt.sources.boxes import read_boxes
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.state_dict import StateDict
from dist_ckpt.state.decode import decode
from dist_ckpt.state.tensors import CPU, memory_of, new_tensor, torch_dtype
from dist_ckpt.storage.buffers import copy_bytes
from dist_ckpt.tools.export.casting import cast_bytes
from dist_ckpt.tools.export.options import ExportOptions


class PlainState(StateDict):
    def __init__(self, checkpoint: Checkpoint, options: ExportOptions, meter: Meter, *, by_name: bool) -> None:
        super().__init__(checkpoint, options.rank, options.only, by_name=by_name)
        self.tensors = self._read_tensors(checkpoint, options, meter)

    def _read_tensors(self, checkpoint: Checkpoint, options: ExportOptions, meter: Meter) -> dict[str, Any]:
        modules = [key for key, entry in self._objects.items() if entry.kind == "module"]
        entries = [key for module in modules for key in contents.module_entries(checkpoint, module).values()]
        weights = [key for key in entries if key not in self._trees]
        weights += [self._trees[key]["key"] for key in entries if tag_of(self._trees.get(key)) == "tensor"]
        keys = dict.fromkeys([*weights, *(node["key"] for node in tensor_nodes(list(self._trees.values())))])
        options.check_rank(checkpoint, [*keys, *self._trees])
        packed = options.inner_tensors(checkpoint, keys)
        keys, cast = {key: None for key in keys if key not in packed}, set(weights) - packed.keys()
        stored = [checkpoint.tensor(key, options.rank) for key in keys]
        stored += [part for parts in packed.values() for part in parts.values()]
        dtypes = [options.dtype_for(one.dtype) if one.key in cast else one.dtype for one in stored]
        tensors = [new_tensor(one.shape, torch_dtype(dtype), CPU) for one, dtype in zip(stored, dtypes, strict=True)]
        unfilled = [memory_of(tensor) for tensor in tensors]
        with meter("Reading", sum(one.size for one in stored)) as progress:
            for index, one, data in read_boxes(checkpoint, stored):
                part = data.data if dtypes[index] == one.dtype else cast_bytes(data, one, dtypes[index])
                copy_bytes(unfilled[index][: len(part)], part)
                unfilled[index] = unfilled[index][len(part) :]
                progress(len(data))
        rest = iter(tensors)
        plain: dict[str, Any] = {key: next(rest) for key in keys}
        return plain | {key: {name: next(rest) for name in parts} for key, parts in packed.items()}

    def _decode(self, key: str, tree: Tree, objects: dict[str, Any] | None = None) -> Any:
        return decode(tree, key, lambda node: self.tensors[node["key"]], objects, keep_unknown=True)

    def _object(self, key: str, built: dict[str, Any]) -> Any:
        value = super()._object(key, built)
        if self._objects[key].kind == "generator" and isinstance(value, bytes):  # as torch.Generator.set_state takes it
            return torch.frombuffer(bytearray(value), dtype=torch.uint8)
        return value
