"""A folder whose files are replaced at every step, as a node's `local_dir` is."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator

from dist_ckpt.storage import file_calls
from dist_ckpt.storage.local import LocalStore


class RecyclingStore(LocalStore):
    """Writes over old files, because freeing and allocating the pages of /dev/shm costs more than filling them."""

    def recycle(self, path: str, heir: str) -> None:
        def call() -> None:
            with contextlib.suppress(FileNotFoundError):
                os.replace(self._full(path), _kept_for(self._full(heir)))

        self.prepare(heir)
        self._bounded("delete", path, call)

    @contextlib.contextmanager
    def _creating(self, temporary: str, target: str, size: int) -> Iterator[int]:
        fd = None
        with contextlib.suppress(OSError):
            os.rename(_kept_for(target), temporary)
            fd = os.open(temporary, os.O_WRONLY | os.O_NOFOLLOW)
        try:
            if fd is not None and _is_ours_alone(fd):
                os.ftruncate(fd, size)
                yield fd
                return
        finally:
            if fd is not None:
                os.close(fd)
        file_calls.unlink(temporary)
        with file_calls.creating(temporary) as new:
            yield new


def _kept_for(target: str) -> str:
    """It has the form of any other temporary file."""
    folder, name = os.path.split(target)
    return os.path.join(folder, f".{name}.{'0' * 12}.tmp")


def _is_ours_alone(fd: int) -> bool:
    """Linux grants a write lease only on a file that nobody else has open, such as a restore between its passes."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # breaking the lease would send SIGIO, which kills
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except (OSError, AttributeError):
        return False
    return os.fstat(fd).st_nlink == 1
