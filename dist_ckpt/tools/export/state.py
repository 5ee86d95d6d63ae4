"""A checkpoint as the nested state dict that an export writes: one rank's copy, with the weights cast."""

from __future__ import annotations

from typing import Any

import torch

from dist_ckpt.events import Meter, Progress
from dist_ckpt.sources.boxes import read_boxes
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.tensors import CPU, memory_of, new_tensor, torch_dtype
from dist_ckpt.state.whole import WholeState, whole_tensors
from dist_ckpt.storage.buffers import copy_bytes
from dist_ckpt.tools.export.casting import cast_bytes
from dist_ckpt.tools.export.options import ExportOptions


class PlainState(WholeState):
    def __init__(self, checkpoint: Checkpoint, options: ExportOptions, meter: Meter, *, by_name: bool) -> None:
        super().__init__(checkpoint, options.rank, options.only, by_name=by_name)
        self.tensors = self._read_tensors(checkpoint, options, meter)

    def _read_tensors(self, checkpoint: Checkpoint, options: ExportOptions, meter: Meter) -> dict[str, Any]:
        keys, weights = self.tensor_keys(), set(self.weight_keys())
        options.check_rank(checkpoint, [*keys, *self._trees])
        packed = options.inner_tensors(checkpoint, keys)
        plain = [checkpoint.tensor(key, options.rank) for key in keys if key not in packed]
        cast = {one.key: one for one in plain if one.key in weights and options.dtype_for(one.dtype) != one.dtype}
        plain = [one for one in plain if one.key not in cast]
        as_stored = [*plain, *(part for parts in packed.values() for part in parts.values())]
        with meter("Reading", sum(one.size for one in (*as_stored, *cast.values()))) as progress:
            rest = iter(whole_tensors(checkpoint, as_stored, progress))
            converted = _cast_tensors(checkpoint, list(cast.values()), options, progress)
        tensors: dict[str, Any] = {one.key: next(rest) for one in plain} | dict(zip(cast, converted, strict=True))
        return tensors | {key: {name: next(rest) for name in parts} for key, parts in packed.items()}


def _cast_tensors(
    checkpoint: Checkpoint, stored: list[StoredTensor], options: ExportOptions, progress: Progress
) -> list[torch.Tensor]:
    """A box at a time, so that no tensor is held in both dtypes."""
    tensors = [new_tensor(one.shape, torch_dtype(options.dtype_for(one.dtype)), CPU) for one in stored]
    unfilled = [memory_of(tensor) for tensor in tensors]
    for index, one, data in read_boxes(checkpoint, stored):
        part = cast_bytes(data, one, options.dtype_for(one.dtype))
        copy_bytes(unfilled[index][: len(part)], part)
        unfilled[index] = unfilled[index][len(part) :]
        progress(len(data))
    return tensors
