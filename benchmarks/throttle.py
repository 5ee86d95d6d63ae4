"""A loopback link to a server that carries only so many bytes a second, as one node's network does."""

import contextlib
import multiprocessing
import os
import socket
import threading
import time

_BYTES_AT_ONCE = 1 << 20


class _Pace:
    def __init__(self, rate):
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def spend(self, count):
        with self._lock:
            self._free_at = until = max(self._free_at, time.monotonic() - 0.02) + count / self._rate
        time.sleep(max(0, until - time.monotonic()))


def _carry(source, target, pace):
    """Through a pipe, so that the bytes cost the benchmark's cores little."""
    import fcntl

    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _BYTES_AT_ONCE)
    with contextlib.suppress(OSError):
        while count := os.splice(source.fileno(), into, _BYTES_AT_ONCE):
            pace.spend(count)
            while count:
                count -= os.splice(out, target.fileno(), count)
    for end in (source, target):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


def _serve(listener, port, rate):
    up, down = _Pace(rate), _Pace(rate)
    while True:
        ends = client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for end in ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for arguments in ((client, server, up), (server, client, down)):
            threading.Thread(target=_carry, args=arguments, daemon=True).start()


@contextlib.contextmanager
def throttled(endpoint, rate):
    """Yields another endpoint for the same server. Each direction carries `rate` bytes a second."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        arguments = listener, int(endpoint.rpartition(":")[2]), rate
        link = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
        link.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            link.kill()
            link.join()
