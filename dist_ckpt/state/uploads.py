"""Copies to devices through a few pinned buffers. The host waits for a device only when it needs a buffer back."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from dist_ckpt.format.layout import boxes_of_range
from dist_ckpt.state.devices import using
from dist_ckpt.state.pinned import PinnedBuffers
from dist_ckpt.state.tensors import copy_into, part_of
from dist_ckpt.storage.buffers import KIB, MIB, round_up

_BUFFER_BYTES = 16 * MIB
_BUFFERS = 4
_ALIGNMENT = 16  # the widest element


@dataclass
class _Slot:
    buffer: torch.Tensor
    used: int = 0
    streams: set[torch.Stream] = field(default_factory=set)  # that have been told to read it
    events: list[torch.Event] = field(default_factory=list)  # that follow those reads, once it is full


class Uploads:
    """Any thread may `send`, inside `finishing`. `sizes` are those of the tensors, so that little is pinned in vain."""

    def __init__(self, pool: PinnedBuffers, sizes: Iterable[int]) -> None:
        total = sum(round_up(size, _ALIGNMENT) for size in sizes)
        self._pool, self._size = pool, min(max(total, KIB), _BUFFER_BYTES)
        self._limit = min(_BUFFERS, pool.affordable(self._size)) if total > self._size else 1
        self._turns = threading.Semaphore(max(1, self._limit - 1))  # a device empties one while the others are filled
        self._lock = threading.Lock()
        self._open: list[_Slot] = []
        self._full: deque[_Slot] = deque()
        self._count, self._has_failed = 0, False

    def send(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Fill `target` from the host, as `copy_into` does. `values` may change as soon as this returns."""
        count, step = target.numel(), self._size // target.element_size()
        if target.is_cpu or target.is_meta or not count:
            with torch.inference_mode(target.is_inference()):
                copy_into(target, values)
        elif count <= step:
            self._stage(target, values)
        else:
            for start in range(0, count, step):
                for box in boxes_of_range(tuple(target.shape), start, min(start + step, count)):
                    self._stage(part_of(target, box), part_of(values, box))

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Waits for what the block has sent, even after an error, and gives the buffers back."""
        try:
            yield
        except BaseException:
            self._has_failed = True  # a read that has timed out may still come, and keeps the buffer that it has
            raise
        finally:
            with self._lock:
                slots, self._open, self._full, self._count = [*self._open, *self._full], [], deque(), 0
            for stream in {stream for slot in slots for stream in slot.streams}:
                stream.synchronize()
            self._pool.give_back(slot.buffer for slot in slots)

    def _stage(self, target: torch.Tensor, values: torch.Tensor) -> None:
        device, size = target.device, target.nbytes
        with self._turns, using(device), torch.inference_mode(target.is_inference()):
            if self._has_failed:
                return
            slot = self._slot_for(size, device)
            try:
                staged = slot.buffer[slot.used : slot.used + size].view(target.dtype).view(target.shape)
                slot.used += round_up(size, _ALIGNMENT)
                slot.streams.add(torch.accelerator.current_stream(device))
                copy_into(staged, values)
                copy_into(target, staged, non_blocking=True)
            finally:
                with self._lock:
                    self._open.append(slot)

    def _slot_for(self, size: int, device: torch.device) -> _Slot:
        with self._lock:
            while self._open:
                slot = self._open.pop()
                if slot.used + size <= len(slot.buffer):
                    return slot
                slot.events = [stream.record_event() for stream in slot.streams]
                self._full.append(slot)
            if not self._full or (self._count < self._limit and not all(one.query() for one in self._full[0].events)):
                self._count += 1
                return _Slot(self._pool.take(self._size, device))
            oldest = self._full.popleft()
        _await(oldest.events)
        return _Slot(oldest.buffer)


def _await(events: Iterable[torch.Event]) -> None:
    for event in events:
        event.synchronize()
