"""Finding out, before anything is stored, whether a filesystem can do what commits and retention need."""

from __future__ import annotations

import contextlib
import errno
import os
import threading

from dist_ckpt.storage import file_calls
from dist_ckpt.storage.mount_errors import REFUSED


class Trial:
    """One that fails is made again at the next write, since a permission may have lapsed only for a moment."""

    def __init__(self) -> None:
        self.is_passed = False
        self._lock = threading.Lock()
        self._left: list[str] = []
        self._flaw = ""

    def run(self, first: str, second: str) -> str:
        """Takes two new names. Returns what the filesystem refuses, or ""."""
        with self._lock:
            refusal = self._clear()
            if not refusal and not self.is_passed:  # files that cannot be deleted must not pile up
                self._left = [first, second]
                try:
                    self._flaw = _rename_twice(first, second)
                finally:
                    refusal = self._clear()
                self.is_passed = not (self._flaw or refusal)
            return " and ".join(filter(None, [self._flaw, refusal]))

    def _clear(self) -> str:
        for path in self._left:
            try:
                file_calls.unlink(path)
            except OSError as error:
                if file_calls.status(path):
                    return f"{_refusal('delete a file', error)}, so the empty file {path} is left"
        self._left = []
        return ""


def _rename_twice(first: str, second: str) -> str:
    for action in ("rename a file", "replace a file"):
        with file_calls.creating(first):
            pass
        try:
            with contextlib.suppress(FileNotFoundError):  # it was sent twice
                os.replace(first, second)
        except OSError as error:
            return _refusal(action, error)
    return ""


def _refusal(action: str, error: OSError) -> str:
    if error.errno not in REFUSED | {errno.EACCES, errno.EEXIST}:
        raise error
    return f"refuses to {action} ({error.strerror})"
