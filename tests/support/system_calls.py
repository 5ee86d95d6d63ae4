"""Makes the system calls of the storage package fail, on any filesystem."""

import os
import threading

from dist_ckpt.storage import file_calls, file_io, local, open_files, trial

CALLS = ("open", "close", "read", "preadv", "write", "ftruncate", "fsync", "stat", "fstat", "listdir")
CALLS += ("mkdir", "rmdir", "replace", "link", "unlink")


class SystemCalls:
    """Stands in for `os`. `choose(name, args)` gives the error number of a call that is to fail."""

    def __init__(self, monkeypatch):
        self.made, self.failed = [], []
        self._choose, self._after, self._lock = lambda name, args: None, False, threading.Lock()
        for module in (file_calls, file_io, local, open_files, trial):
            monkeypatch.setattr(module, "os", self)

    def fail(self, choose, *, after=False):
        """With `after`, the call takes effect all the same."""
        self.made, self.failed, self._choose, self._after = [], [], choose, after

    def fail_once(self, call, code, containing="", *, after=False):
        def choose(name, args):
            return code if name == call and not self.failed and containing in _paths(name, args) else None

        self.fail(choose, after=after)

    def __getattr__(self, name):
        real = getattr(os, name)
        if name not in CALLS:
            return real

        def call(*args, **options):
            with self._lock:
                self.made.append(name)
                if code := self._choose(name, args):
                    self.failed.append(name)
            if not code:
                return real(*args, **options)
            if self._after or name == "close":  # Linux frees the descriptor whatever it reports
                try:
                    result = real(*args, **options)
                    if name == "open":
                        os.close(result)
                except OSError:
                    pass
            raise OSError(code, os.strerror(code))

        return call


def _paths(name, args):
    if isinstance(args[0], int):
        return os.readlink(f"/proc/self/fd/{args[0]}")
    return " ".join(args[:2]) if name in ("replace", "link") else args[0]
