"""The host copy from which a background save writes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dist_ckpt.engine.copying import copy_all, copy_out
from dist_ckpt.format.shards import FILE_BYTES, FilePlan
from dist_ckpt.state.tensors import is_flat, memory_of
from dist_ckpt.storage.memory import allocate


class Staging:
    """One buffer for each shard file, allocated once. Their size is a power of two, which pinned memory rounds to."""

    def __init__(self) -> None:
        self._buffers: list[memoryview] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def release(self) -> None:
        self._buffers = []

    def stage(self, files: Sequence[FilePlan], tensors: Sequence[torch.Tensor]) -> list[memoryview]:
        """Copy every span, and return the copies in order. The devices must have been synchronized."""
        pinned = any(tensor.is_cuda for tensor in tensors)
        while len(self._buffers) < len(files):
            self._buffers.append(_pinned(FILE_BYTES) if pinned else allocate(FILE_BYTES))
        views, flat = [], []
        for file, buffer in zip(files, self._buffers, strict=False):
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

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]


def _pinned(size: int) -> memoryview:
    return memory_of(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
