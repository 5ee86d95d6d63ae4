"""Whole tensors from their chunks, verified, a bounded box at a time and without torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dist_ckpt.events import Progress
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box, boxes_of_range
from dist_ckpt.sources.readable import ChunkRead, Readable, StoredTensor
from dist_ckpt.storage.buffers import MIB

MAX_BOX_BYTES = 16 * MIB
_BATCH_BYTES = 32 * MIB  # boxes are fetched together, so that small tensors share requests
_WHOLE_BATCH_BYTES = 256 * MIB  # only chunks that are not whole rows need memory besides their tensor's

_NUMPY_TYPES = {"bool", "complex64", "complex128", "float16", "float32", "float64"}
_NUMPY_TYPES |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
# Bits of mantissa, exponent bias, and the codes that mean NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF]),
    "float8_e4m3fnuz": (3, 8, [0x80]),
    "float8_e5m2fnuz": (2, 16, [0x80]),
}


class BoxBytes(NamedTuple):
    index: int  # type: ignore[assignment]  # of the tensor, among those asked for
    tensor: StoredTensor
    data: np.ndarray  # the tensor's next row-major bytes


def read_boxes(checkpoint: Readable, tensors: Iterable[StoredTensor]) -> Iterator[BoxBytes]:
    """The tensors' bytes in order. Where they are cut depends on shape and dtype alone, never on the layout."""
    batch: list[tuple[BoxBytes, Box]] = []
    size = 0
    for index, tensor in enumerate(tensors):
        for box in _boxes(tensor):
            data = np.empty(box.elements * ITEM_SIZES[tensor.dtype], np.uint8)
            batch.append((BoxBytes(index, tensor, data), box))
            size += len(data)
            if size >= _BATCH_BYTES:
                yield from fill_boxes(checkpoint, batch)
                batch, size = [], 0
    yield from fill_boxes(checkpoint, batch)


def read_whole(checkpoint: Readable, targets: Iterable[tuple[StoredTensor, memoryview]], progress: Progress) -> None:
    """Fill each memory with its tensor's row-major bytes. Every stored byte is fetched once."""
    batch: list[tuple[BoxBytes, Box]] = []
    size = 0
    for index, (tensor, memory) in enumerate(targets):
        if tensor.size:
            batch.append((BoxBytes(index, tensor, np.frombuffer(memory, np.uint8)), Box.whole(tensor.shape)))
            size += tensor.size
        if size >= _WHOLE_BATCH_BYTES:
            fill_boxes(checkpoint, batch)
            progress(size)
            batch, size = [], 0
    fill_boxes(checkpoint, batch)
    progress(size)


def _boxes(tensor: StoredTensor) -> Iterator[Box]:
    total, row = math.prod(tensor.shape), math.prod(tensor.shape[1:])
    step = MAX_BOX_BYTES // ITEM_SIZES[tensor.dtype]
    if 0 < row < step:
        step -= step % row
    for start in range(0, total, step):
        yield from boxes_of_range(tensor.shape, start, min(total, start + step))


def fill_boxes(checkpoint: Readable, batch: list[tuple[BoxBytes, Box]]) -> list[BoxBytes]:
    chunks = [(one, box, chunk) for one, box in batch for chunk in one.tensor.grid.chunks_in(box)]
    wanted, scattered = [], []
    for (_, tensor, data), box, chunk in chunks:
        whole, width = tensor.grid.box(chunk), ITEM_SIZES[tensor.dtype]
        common = box.overlap(whole)
        assert common is not None
        # Each box is one run of the tensor's elements, so its part of a chunk is one run of the chunk's.
        first, last = common.within(box).flat_range(box.sizes)
        sink = data[first * width : last * width]
        if last - first != common.elements:
            sink = np.empty(common.elements * width, np.uint8)
            part = tuple(slice(offset, offset + size) for offset, size in zip(*common.within(box), strict=True))
            scattered.append((data.view(f"V{width}").reshape(box.sizes)[part], sink))
        wanted.append(ChunkRead.covering(tensor, chunk, whole.sizes, common.within(whole))._replace(sink=sink.data))
    checkpoint.read(wanted)
    for target, source in scattered:
        target[...] = source.view(target.dtype).reshape(target.shape)
    return [one for one, _ in batch]


def as_numbers(data: np.ndarray, dtype: str) -> np.ndarray | None:
    """The values of these bytes, exactly. None for packed and opaque dtypes."""
    if dtype in _NUMPY_TYPES:
        return data.view(dtype)
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype == "float8_e5m2":
        return (data.astype(np.uint16) << 8).view(np.float16)
    if dtype in _FLOAT8 or dtype == "float8_e8m0fnu":
        numbers: np.ndarray = _float8_values(dtype)[data]
        return numbers
    if dtype in ("complex32", "bcomplex32"):
        parts = as_numbers(data, "float16" if dtype == "complex32" else "bfloat16")
        return None if parts is None else parts.astype(np.float32).view(np.complex64)
    return None


@functools.cache
def _float8_values(dtype: str) -> np.ndarray:
    codes = np.arange(256)
    if dtype == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    bits, bias, nans = _FLOAT8[dtype]
    exponent, fraction = (codes & 0x7F) >> bits, codes % 2**bits / 2**bits
    values = np.where(codes & 0x80, -1, 1) * (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[nans] = np.nan
    return np.asarray(values, np.float32)
