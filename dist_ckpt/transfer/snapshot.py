"""The host copy from which a background save writes, and through which a restore reads."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence

import torch

from dist_ckpt.errors import CheckpointError
from dist_ckpt.format.shards import FILE_BYTES
from dist_ckpt.state.copying import copy_out
from dist_ckpt.state.tensors import copy_into, is_flat, memory_of, tensor_over
from dist_ckpt.storage.buffers import allocate, discard, round_up
from dist_ckpt.transfer.host import copy_all, spare_host_bytes

_ALIGNMENT = 64
_PIN_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable

Form = tuple[torch.dtype, Sequence[int]]  # a dtype and a shape


class Snapshot:
    """Allocated once and reused, since touching new memory costs several times as much as copying."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self.release()

    def release(self) -> None:
        self._memory, self._is_pinned = memoryview(bytearray()), False
        self._forms: Sequence[Form] = []
        self._tensors: list[torch.Tensor] = []

    def tensors(self, forms: Sequence[Form]) -> list[torch.Tensor]:
        """Flat host tensors with any contents, which the next call takes back. None may be empty."""
        if forms != self._forms:
            sizes = _sizes(forms)
            if (total := sum(round_up(size, _ALIGNMENT) for size in sizes)) > len(self._memory):
                self.release()
                self._memory = allocate(round_up(total + total // 64, FILE_BYTES))  # untouched room to grow is free
            memory, tensors = self._memory, []
            for (dtype, shape), size in zip(forms, sizes, strict=True):
                tensors.append(tensor_over(memory[:size], dtype, shape))
                memory = memory[round_up(size, _ALIGNMENT) :]
            self._forms, self._tensors = forms, tensors
        return self._tensors

    def rest(self) -> None:
        """The contents are no longer needed. Memory that training might miss is left for the kernel to take back."""
        if not self._is_pinned and len(self._memory) > spare_host_bytes() / 4:
            discard(self._memory)

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The devices must have been synchronized."""
        size = sum(tensor.nbytes for tensor in tensors)
        if len(self._memory) > size + 2 * FILE_BYTES + size // 32 + _ALIGNMENT * len(tensors):
            self.release()  # a restore read all replicas
        copies, flat = self.tensors([(tensor.dtype, tensor.shape) for tensor in tensors]), []
        try:
            for copy, tensor in zip(copies, tensors, strict=True):
                if is_flat(tensor):
                    flat.append((memory_of(copy), memory_of(tensor)))
                elif tensor.is_cuda:
                    with torch.cuda.stream(self._stream(tensor.device)):
                        self._pin()
                        _copy_from_device(copy, tensor)
                else:
                    copy_into(copy, tensor)
            copy_all(flat)
        finally:
            for stream in self._streams.values():
                stream.synchronize()
        return copies

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]

    def _pin(self) -> None:
        """In place: torch's own pinned memory is rounded up to a power of two, and is never given back."""
        if not self._is_pinned:
            address, cuda = tensor_over(self._memory, torch.uint8, (-1,)).data_ptr(), torch.cuda.cudart()
            if code := int(cuda.cudaHostRegister(address, len(self._memory), _PIN_FOR_ALL_DEVICES)):
                raise CheckpointError(f"Cannot pin {len(self._memory)} bytes of host memory (CUDA error {code}).")
            weakref.finalize(self._memory.obj, _unpin, address, os.getpid()).atexit = False
            self._is_pinned = True


def _sizes(forms: Sequence[Form]) -> list[int]:
    return [dtype.itemsize * torch.Size(shape).numel() for dtype, shape in forms]


def _unpin(address: int, pid: int) -> None:
    if pid == os.getpid():  # a forked worker cannot use CUDA
        torch.cuda.cudart().cudaHostUnregister(address)


def _copy_from_device(copy: torch.Tensor, tensor: torch.Tensor) -> None:
    """torch first makes a strided tensor contiguous on its device, which must take little room there."""
    if tensor.is_contiguous():
        copy_into(copy, tensor, non_blocking=True)
        return
    for start in range(0, tensor.nbytes, FILE_BYTES):
        copy_out(tensor, start, memory_of(copy)[start : start + FILE_BYTES], non_blocking=True)
