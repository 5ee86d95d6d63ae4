"""Files that are kept open for a while, without using up the process's descriptors."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Sequence

_SHARE_OF_LIMIT = 8  # one in this many of the process's descriptors may be taken


class OpenFiles:
    def __init__(self) -> None:
        self.descriptors: dict[str, int] = {}
        self._limits: tuple[int, int] | None = None  # to put back

    def open(self, paths: Sequence[str]) -> None:
        """As many as the hard limit has room for. A file that cannot be opened is left for its reader to report."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = soft // _SHARE_OF_LIMIT
        if len(paths) > room and soft < hard:
            more = min(len(paths), hard - soft)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft + more, hard))
            room, self._limits = room + more, (soft, hard)
        for path in paths[:room]:
            with contextlib.suppress(OSError):
                self.descriptors[path] = os.open(path, os.O_RDONLY)

    def close(self) -> None:
        while self.descriptors:
            with contextlib.suppress(OSError):
                os.close(self.descriptors.popitem()[1])
        if self._limits:
            resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)
