"""Streams and events. A kernel computes at once, but counts as running until something has waited for it.

Each stream knows how many operations of every stream come before its next one. Two uses of one allocation that
nothing orders are a fault. What a copy does to host memory is put off until the host waits for that copy.
"""

from collections import Counter, deque

import torch

from .machine import lock, machine, thread

_streams = []
_seen_by_host = Counter()


class Stream:
    stream_id = device_index = device_type = 0  # FSDP2 passes these to an operator that does nothing with them

    def __init__(self, device=None, *, priority=0):
        self.follows = Counter()
        self.in_flight = deque()  # of (number of the operation, what happens on the host when it ends)
        _streams.append(self)

    @property
    def device(self):
        return torch.device("sim", 0)

    def __enter__(self):
        thread.streams = [*getattr(thread, "streams", ()), self]
        return self

    def __exit__(self, *exception):
        thread.streams.pop()

    def launch(self, name, reads=(), writes=(), on_end=None):
        """`reads` and `writes` are allocations."""
        with lock:
            self.follows |= _seen_by_host
            self.follows[self] += 1
            use = self.follows[self], name
            for allocation in reads:
                self._require_after(allocation.writes, name)
                allocation.reads[self] = use
            for allocation in writes:
                self._require_after(allocation.writes, name)
                self._require_after(allocation.reads, name)
                allocation.writes, allocation.reads = {self: use}, {}
            if on_end:
                self.in_flight.append((self.follows[self], on_end))

    def _require_after(self, uses, name):
        for stream, (number, other) in uses.items():
            if self.follows[stream] < number:
                machine.faults.append(f"{name} races with {other} on another stream")

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.follows |= event.follows

    def wait_stream(self, other):
        self.follows |= other.follows

    def is_capturing(self):
        return False

    def query(self):
        return not self.in_flight

    def synchronize(self):
        _wait_for(self.follows)


class Event:
    def __init__(self, *arguments, **options):
        self.follows = Counter()

    def record(self, stream=None):
        self.follows = (stream or current_stream()).follows.copy()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return not self.follows - _seen_by_host

    def synchronize(self):
        _wait_for(self.follows)


_default = Stream()


def current_stream(device=None):
    return (getattr(thread, "streams", None) or [_default])[-1]


def wait_for_all():
    _wait_for(Counter({stream: stream.follows[stream] for stream in _streams}))


def copies_in_flight():
    return sum(len(stream.in_flight) for stream in _streams)


def _wait_for(operations):
    with lock:
        machine.counts["waits"] += 1
        for stream, count in list(operations.items()):
            _seen_by_host[stream] = max(_seen_by_host[stream], count)
            while stream.in_flight and stream.in_flight[0][0] <= count:
                stream.in_flight.popleft()[1]()
