"""Calls that are cut short: by Ctrl-C in a wait, or at any line by another signal's handler."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from dist_ckpt import threads
from dist_ckpt.errors import CheckpointError, Preempted
from dist_ckpt.format.tree import Tree
from dist_ckpt.protocol.background import BackgroundSave
from dist_ckpt.transfer.gloo import GlooGroup
from dist_ckpt.transfer.milestone import UserWork
from dist_ckpt.transfer.snapshot import Snapshot

R = TypeVar("R")

_BRIEF_SECONDS = 5.0  # a stuck store must not hold up Ctrl-C for longer

# When this thread's interrupted restore began. It outlives the Checkpointer, as the next may fill the same tensors.
_restore = threading.local()


class InterruptibleWork(UserWork):
    """A milestone's functions may run for hours."""

    def do(self, name: str, rank: int, size: int) -> list[Tree]:
        return threads.allowing_ctrl_c(super().do, name, rank, size)

    def make_files(self, results: list[Tree]) -> dict[str, bytes]:
        return threads.allowing_ctrl_c(super().make_files, results)


class Guard:
    """After an interrupt, a single process goes on. Of several ranks none knows how far the others got, so all stop."""

    def __init__(
        self,
        group: GlooGroup,
        backgrounds: Sequence[tuple[GlooGroup, BackgroundSave]],
        snapshots: Sequence[Snapshot],
        timeout: float,
    ) -> None:
        self._group, self._backgrounds, self._snapshots, self._timeout = group, backgrounds, snapshots, timeout

    def run(self, name: str, call: Callable[[], R]) -> R:
        return threads.holding_ctrl_c(lambda: self._run(name, call))

    def _run(self, name: str, call: Callable[[], R]) -> R:
        started = time.monotonic()
        try:
            if name == "restore" and "since" in vars(_restore):
                threads.join(_restore.since, self._timeout)
                del _restore.since
            return call()
        except (CheckpointError, Preempted):  # these leave the ranks in step
            raise
        except BaseException as error:
            for snapshot in self._snapshots:
                snapshot.release()  # threads may still be writing to it
            if name == "restore":
                vars(_restore).setdefault("since", started)
            note = f"was interrupted in {name}() by {error!r}, which left the ranks out of step"
            self._group.leave(note)
            for background, in_flight in self._backgrounds:
                if not in_flight.is_writing:  # the others may have started a save without this rank
                    background.leave(note)
            threads.join(started, _BRIEF_SECONDS)
            raise
