"""The page-locked host buffers through which every tensor on an accelerator is saved and restored.

They come from torch's allocator, which works on every accelerator and leaves no error pending when it fails. It rounds
each request up to a power of two, so a large copy is spread over many buffers of one such size.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from dist_ckpt.events import log
from dist_ckpt.format.shards import FILE_BYTES
from dist_ckpt.state.copying import bytes_of, finishing_copies, queue_copy_out
from dist_ckpt.state.devices import using
from dist_ckpt.state.tensors import CPU, memory_of, tensor_over
from dist_ckpt.storage.buffers import KIB, allocate, round_up

BUFFER_BYTES = FILE_BYTES
_SMALLEST_BYTES = 64 * KIB


class ByteRange(NamedTuple):
    """Some of a tensor's row-major bytes."""

    tensor: torch.Tensor
    start: int
    size: int


def buffer_size(size: int) -> int:
    return max(_SMALLEST_BYTES, 1 << (size - 1).bit_length())


class PinnedBuffers:
    """A pool. `budget(held)` says how many bytes it may have in all, now that it has `held`."""

    def __init__(self, budget: Callable[[int], float]) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self._owner = threading.get_ident()
        self._devices: set[torch.device] = set()  # for which torch's allocator has pinned memory
        self._free: list[torch.Tensor] = []
        self._can_pin = True
        self.held = 0

    def take(self, size: int, device: torch.device, room: int = 0) -> torch.Tensor:
        """At least `size` bytes. They are pageable, and so slower, if they cannot be pinned within the budget.

        A new buffer has at least `room` bytes, so that it will serve larger requests too.
        """
        with self._lock:
            fitting = [(len(one), index) for index, one in enumerate(self._free) if len(one) >= size]
            if fitting:
                return self._free.pop(min(fitting)[1])
            size = buffer_size(max(size, room))
            with torch.inference_mode(False):  # the buffer outlives the caller's mode
                buffer = self._pinned(size, device)
                buffer = tensor_over(allocate(size), torch.uint8, (size,)) if buffer is None else buffer
            self.held += size
            return buffer

    def give_back(self, buffers: Iterable[torch.Tensor]) -> None:
        """No copy to or from them may be in flight."""
        with self._lock:
            self._free += buffers

    def affordable(self, size: int) -> int:
        """How many buffers of a size may be in use at once. One always may."""
        return max(1, int(min(max(self._budget(self.held), self.held), 2**62)) // buffer_size(size))

    @contextlib.contextmanager
    def fetched(self, ranges: Sequence[ByteRange], room: int = 0) -> Iterator[list[memoryview]]:
        """The bytes of each range, after one wait for each device. Calls with the same `room` share their buffers."""
        places, size = {}, 0
        for index, one in enumerate(ranges):
            if not one.tensor.is_cpu:
                places[index] = round_up(size, one.tensor.element_size())
                size = places[index] + one.size
        if not places:
            yield [bytes_of(*one) for one in ranges]
            return
        devices = {ranges[index].tensor.device for index in places}
        buffer = self.take(size, next(iter(devices)), room)
        with finishing_copies(devices):
            for index, at in places.items():
                tensor, start, count = ranges[index]
                queue_copy_out(tensor, start, buffer[at : at + count])
        memory = memory_of(buffer)
        yield [
            memory[places[index] : places[index] + one.size] if index in places else bytes_of(*one)
            for index, one in enumerate(ranges)
        ]
        self.give_back([buffer])  # not after an error: a write that timed out may still be reading from it

    def release(self) -> None:
        self._free, self.held, self._can_pin = [], 0, True
        if self._devices and threading.get_ident() == self._owner:  # another thread could break a graph's capture
            self._empty_torch_cache()

    def _pinned(self, size: int, device: torch.device) -> torch.Tensor | None:
        if not self._can_pin or self.held + size > self._budget(self.held):
            return None
        try:
            with using(device):
                buffer = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)
        except (RuntimeError, MemoryError) as error:
            log.warning("Host memory cannot be pinned, so copies to and from %s are slower: %s", device, error)
            self._can_pin = False
            return None
        self._devices.add(device)
        return buffer

    def _empty_torch_cache(self) -> None:
        """Unpinning waits for the device. One that is busy may be stuck in a collective, so torch keeps the memory."""
        with contextlib.suppress(RuntimeError, AttributeError), using(next(iter(self._devices))):
            if all(torch.accelerator.current_stream(device).query() for device in self._devices):
                self._devices = set()
                (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
