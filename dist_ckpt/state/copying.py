"""Copies between tensors on any device, with any strides, and flat host memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from dist_ckpt.format.layout import Box, boxes_of_range
from dist_ckpt.state.tensors import copy_into, is_flat, memory_of, new_tensor, part_of, tensor_over


def boxes_in(
    memory: memoryview, dtype: torch.dtype, shape: Sequence[int], start: int
) -> Iterator[tuple[Box, torch.Tensor]]:
    """`memory` holds a row-major tensor's bytes from `start` on. Yields them as boxes of that tensor."""
    width = dtype.itemsize
    for box in boxes_of_range(tuple(shape), start // width, (start + len(memory)) // width):
        yield box, tensor_over(memory[: box.elements * width], dtype, box.sizes)
        memory = memory[box.elements * width :]


def copy_out(tensor: torch.Tensor, start: int, memory: memoryview, *, non_blocking: bool = False) -> None:
    """Fill `memory` with the tensor's row-major bytes from `start` on."""
    for box, target in boxes_in(memory, tensor.dtype, tensor.shape, start):
        copy_into(target, part_of(tensor, box), non_blocking=non_blocking)


def bytes_of(tensor: torch.Tensor, start: int, size: int) -> memoryview:
    """A range of the tensor's row-major bytes: its own memory if possible, and a copy if not."""
    if is_flat(tensor):
        return memory_of(tensor)[start : start + size]
    memory = memory_of(new_tensor((size,), torch.uint8, torch.device("cpu")))
    copy_out(tensor, start, memory)
    return memory


def synchronize(tensors: Sequence[torch.Tensor]) -> None:
    """Wait for the devices of these tensors: our threads and streams are not ordered after the caller's."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        torch.accelerator.synchronize(device)
