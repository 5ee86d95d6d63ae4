"""What the simulated machine has, and what it has noticed. Tests read it, and may change its limits."""

import threading
from collections import Counter
from dataclasses import dataclass, field

DEVICES = 2  # only the first has memory, so that a tensor or a generator on the other shows as a mistake


@dataclass
class Machine:
    capacity: int = 2**32  # of the device
    pinnable: int = 2**32
    device_bytes: int = 0
    device_peak: int = 0
    pinned_bytes: int = 0
    pinned_peak: int = 0
    first_device: int = 0  # the current one of each new thread
    started: set = field(default_factory=set)  # the devices on which CUDA would have made a context
    counts: Counter = field(default_factory=Counter)  # waits, generator writes, and the bytes of each kind of copy
    faults: list = field(default_factory=list)

    def start_counting(self):
        self.counts.clear()
        self.device_peak, self.pinned_peak = self.device_bytes, self.pinned_bytes


machine = Machine()
lock = threading.RLock()
thread = threading.local()


def current_device():
    return getattr(thread, "device", machine.first_device)
