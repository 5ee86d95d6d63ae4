"""What this process has open, and what it has sent over TCP, by the kernel's count. Linux only."""

import contextlib
import os
import socket
import struct

_DATA_SEGMENTS_OUT, _BYTES_SENT = 156, 200  # offsets in struct tcp_info


def descriptors():
    """What each open descriptor refers to."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


class Wire:
    """Counts only what is opened after it was made, and so not the training group's connections."""

    def __init__(self):
        self._before = descriptors()

    def opened(self):
        return {number: target for number, target in descriptors().items() if self._before.get(number) != target}

    def cost(self, call, *args):
        """The segments with data, and their bytes, that this process sends during a call."""
        before = self._sent()
        call(*args)
        return tuple(now - then for now, then in zip(self._sent(), before, strict=True))

    def _sent(self):
        segments = size = 0
        for number, target in self.opened().items():
            if target.startswith("socket:"):
                with socket.socket(fileno=os.dup(number)) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232)
                segments += struct.unpack_from("I", info, _DATA_SEGMENTS_OUT)[0]
                size += struct.unpack_from("Q", info, _BYTES_SENT)[0]
        return segments, size
