"""Copies between tensors on any device, with any strides, and flat host memory."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch

from dist_ckpt.format.layout import Box, boxes_of_range
from dist_ckpt.state.devices import using
from dist_ckpt.state.tensors import CPU, as_bits, copy_into, is_flat, memory_of, new_tensor, part_of, tensor_over
from dist_ckpt.storage.buffers import KIB, MIB

# torch makes a strided tensor contiguous on its device before it copies it, so that is done a little at a time.
_STRIDED_STEPS = (16 * MIB, MIB, 16 * KIB)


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


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory, as a vector of bytes."""
    return as_bits(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)  # one element has any stride


def queue_copy_out(tensor: torch.Tensor, start: int, target: torch.Tensor) -> None:
    """Begin to fill `target`, which is bytes on the host, from a device. Call it inside `finishing_copies`."""
    if tensor.is_contiguous():
        target.copy_(flat_bytes(tensor)[start : start + len(target)], non_blocking=True)
        return
    memory = memory_of(target)
    for step in _STRIDED_STEPS:
        try:
            for at in range(0, len(memory), step):
                copy_out(tensor, start + at, memory[at : at + step], non_blocking=True)
            return
        except torch.OutOfMemoryError:
            if step == _STRIDED_STEPS[-1]:
                raise


@contextlib.contextmanager
def finishing_copies(devices: Collection[torch.device]) -> Iterator[None]:
    """Waits for the copies that the block has queued, even after an error: their buffers may be dropped next."""
    try:
        yield
    finally:
        for device in devices:
            torch.accelerator.current_stream(device).synchronize()


def bytes_of(tensor: torch.Tensor, start: int, size: int) -> memoryview:
    """A range of the tensor's row-major bytes: its own memory if possible, and a copy if not."""
    if is_flat(tensor):
        return memory_of(tensor)[start : start + size]
    memory = memory_of(new_tensor((size,), torch.uint8, CPU))
    copy_out(tensor, start, memory)
    return memory


def synchronize(tensors: Sequence[torch.Tensor]) -> None:
    """Wait for the devices of these tensors: our copies are not ordered after the work on the script's streams."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        with using(device):
            torch.accelerator.synchronize(device)


class ScatteredBytes:
    """A tensor's row-major bytes in several runs of host memory, each of which begins at a whole MiB of them."""

    def __init__(self, runs: Sequence[tuple[int, memoryview]], size: int) -> None:
        self._runs, self._size = runs, size

    def part(self, start: int, size: int) -> ScatteredBytes:
        runs = [(at - start, run) for at, run in self._runs if at < start + size and at + len(run) > start]
        return ScatteredBytes(runs, size)

    def __getitem__(self, where: slice) -> memoryview:
        start, stop, _ = where.indices(self._size)
        return next(run[start - at : stop - at] for at, run in self._runs if at <= start and stop <= at + len(run))
