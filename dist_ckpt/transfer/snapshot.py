"""The host copy from which a background save writes, and through which a restore reads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from dist_ckpt.state.copying import copy_all, copy_out
from dist_ckpt.transfer.host import spare_host_bytes
from dist_ckpt.format.shards import FILE_BYTES, FilePlan
from dist_ckpt.state.tensors import is_flat, memory_of
from dist_ckpt.storage.buffers import KIB, allocate, discard, round_up


class Staging:
    """Allocated once and reused, since touching new memory costs several times as much as copying."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())
        self._pinned: list[memoryview] = []  # one for each file: torch rounds pinned sizes up to a power of two
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def release(self) -> None:
        self._memory, self._pinned = memoryview(bytearray()), []

    def host_memory(self, size: int) -> memoryview:
        if size > len(self._memory):
            self._memory = allocate(round_up(size + size // 64, FILE_BYTES))  # untouched room to grow is free
        return self._memory[:size]

    def rest(self) -> None:
        """The contents are no longer needed. Memory that training might miss is left for the kernel to take back."""
        if len(self._memory) > spare_host_bytes() / 4:
            discard(self._memory)

    def stage(self, files: Sequence[FilePlan], tensors: Sequence[torch.Tensor]) -> list[memoryview]:
        """Copy every span, and return the copies in order. The devices must have been synchronized."""
        views, flat = [], []
        for file, buffer in zip(files, self._buffers(files, any(tensor.is_cuda for tensor in tensors)), strict=False):
            for index, start, size in file.spans:
                tensor, view, buffer = tensors[index], buffer[:size], buffer[size:]
                views.append(view)
                if is_flat(tensor):
                    flat.append((view, memory_of(tensor)[start : start + size]))
                elif tensor.is_cuda:
                    with torch.cuda.stream(self._stream(tensor.device)):
                        copy_out(tensor, start, view, non_blocking=True)
                else:
                    copy_out(tensor, start, view)
        copy_all(flat)
        for stream in self._streams.values():
            stream.synchronize()
        return views

    def _buffers(self, files: Sequence[FilePlan], pinned: bool) -> list[memoryview]:
        if pinned:
            self._memory = memoryview(bytearray())
            self._pinned += [_pinned(FILE_BYTES) for _ in files[len(self._pinned) :]]
            return self._pinned
        starts = [0, *itertools.accumulate(round_up(file.size - len(file.header), 4 * KIB) for file in files)]
        if len(self._memory) > starts[-1] + 2 * FILE_BYTES + starts[-1] // 32:  # a restore read all replicas
            self._memory = memoryview(bytearray())
        memory = self.host_memory(starts[-1])
        return [memory[start:stop] for start, stop in itertools.pairwise(starts)]

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]


def _pinned(size: int) -> memoryview:
    return memory_of(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
