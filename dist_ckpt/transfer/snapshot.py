"""The host copy from which a background save writes, and through which a restore reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dist_ckpt.format.shards import FILE_BYTES
from dist_ckpt.state.copying import ScatteredBytes, finishing_copies, queue_copy_out
from dist_ckpt.state.pinned import BUFFER_BYTES, PinnedBuffers, buffer_size
from dist_ckpt.state.tensors import memory_of, tensor_over
from dist_ckpt.storage.buffers import MIB, allocate, discard, round_up
from dist_ckpt.transfer.host import copy_all, host_budget, spare_host_bytes

_ALIGNMENT = 64

Form = tuple[torch.dtype, Sequence[int]]  # a dtype and a shape


class _PinnedCopies(NamedTuple):
    """Where the tensors of devices go."""

    sizes: list[int]
    buffers: list[torch.Tensor]
    targets: list[list[tuple[int, torch.Tensor]]]  # for each tensor: a place in its bytes, and where they go from there
    copies: list[ScatteredBytes]


class Snapshot:
    """Allocated once and reused, since touching new memory costs several times as much as copying.

    Tensors on the host are copied to ordinary memory, and only those on a device to pinned buffers. A snapshot that
    is made `beside` another gets only what that one leaves of the budget.
    """

    _memory: memoryview
    _forms: Sequence[Form]
    _tensors: list[torch.Tensor]

    def __init__(self, beside: Snapshot | None = None) -> None:
        self._beside = beside
        self.buffers = PinnedBuffers(self._budget)
        self.release()

    @property
    def held(self) -> int:
        return len(self._memory) + self.buffers.held

    def _budget(self, held: int) -> float:
        other = self._beside.held if self._beside else 0
        return host_budget(held + other) - other

    def release(self) -> None:
        self.release_pageable()
        self._pinned = _PinnedCopies([], [], [], [])
        self.buffers.release()

    def vacate(self) -> PinnedBuffers:
        """Give up the contents, so that all pinned buffers are free for other copies."""
        pinned, self._pinned = self._pinned, _PinnedCopies([], [], [], [])
        self.buffers.give_back(pinned.buffers)
        return self.buffers

    def make_room(self, size: int) -> bool:
        """Whether `tensors` of this size are within the budget. Pinned buffers are given up if that makes them so."""
        if size <= len(self._memory):
            return True
        budget = self._budget(self.held)
        if size <= budget < size + self.buffers.held:
            self.release()
        return size <= budget

    def _fits(self, size: int) -> bool:
        """Whether a copy of this size is within the budget."""
        return size <= self.held or size <= self._budget(self.held)

    def tensors(self, forms: Sequence[Form]) -> list[torch.Tensor]:
        """Flat host tensors with any contents, which the next call takes back. None may be empty."""
        if forms != self._forms:
            sizes = _sizes(forms)
            if (total := sum(round_up(size, _ALIGNMENT) for size in sizes)) > len(self._memory):
                self.release_pageable()
                self._memory = allocate(round_up(total + total // 64, 2 * MIB))  # untouched room to grow is free
            memory, tensors = self._memory, []
            with torch.inference_mode(False):  # they outlive the caller's mode
                for (dtype, shape), size in zip(forms, sizes, strict=True):
                    tensors.append(tensor_over(memory[:size], dtype, shape))
                    memory = memory[round_up(size, _ALIGNMENT) :]
            self._forms, self._tensors = forms, tensors
        return self._tensors

    def rest(self) -> None:
        """The contents are no longer needed. Memory that training might miss is left for the kernel to take back."""
        if len(self._memory) > spare_host_bytes() / 4:
            discard(self._memory)

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor | ScatteredBytes] | None:
        """None if there is no memory for it. The devices must have been synchronized."""
        on_host, on_devices = [one for one in tensors if one.is_cpu], [one for one in tensors if not one.is_cpu]
        host_bytes, sizes = sum(one.nbytes for one in on_host), [one.nbytes for one in on_devices]
        if len(self._memory) > host_bytes + 2 * FILE_BYTES + host_bytes // 32 + _ALIGNMENT * len(on_host):
            self.release_pageable()  # a restore read more than a save writes
        if not self._fits(host_bytes + sum(sizes)):
            return None
        try:
            copies = self.tensors([(one.dtype, one.shape) for one in on_host])
            if sizes != self._pinned.sizes:
                self._pinned = _lay_out(on_devices, self.vacate())
        except (MemoryError, OSError):
            self.release()
            return None
        with finishing_copies({one.device for one in on_devices}):
            for tensor, targets in zip(on_devices, self._pinned.targets, strict=True):
                for start, target in targets:
                    queue_copy_out(tensor, start, target)
            copy_all(zip(copies, on_host, strict=True))  # while the devices work
        from_host, from_devices = iter(copies), iter(self._pinned.copies)
        return [next(from_host) if one.is_cpu else next(from_devices) for one in tensors]

    def release_pageable(self) -> None:
        self._memory = memoryview(bytearray())
        self._forms, self._tensors = [], []


def _sizes(forms: Sequence[Form]) -> list[int]:
    return [dtype.itemsize * torch.Size(shape).numel() for dtype, shape in forms]


def _lay_out(tensors: Sequence[torch.Tensor], pool: PinnedBuffers) -> _PinnedCopies:
    """Fills one buffer after another. A tensor goes on in the next buffer after a whole number of MiB."""
    laid = _PinnedCopies([one.nbytes for one in tensors], [], [], [])
    left, used, room = sum(round_up(size, _ALIGNMENT) for size in laid.sizes), 0, 0
    for tensor, size in zip(tensors, laid.sizes, strict=True):
        targets, start = [], 0
        while start < size:
            count = size - start if size - start <= room else room // MIB * MIB
            if not count:
                # The last buffers halve in size, so that little is pinned in vain.
                wanted = left if left <= 4 * MIB else min(BUFFER_BYTES, buffer_size(left + 1) // 2)
                laid.buffers.append(pool.take(wanted, tensor.device))
                used, room = 0, len(laid.buffers[-1])
                continue
            targets.append((start, laid.buffers[-1][used : used + count]))
            taken = round_up(count, _ALIGNMENT)
            start, used, room, left = start + count, used + taken, room - taken, left - taken
        laid.targets.append(targets)
        laid.copies.append(ScatteredBytes([(at, memory_of(target)) for at, target in targets], size))
    return laid
