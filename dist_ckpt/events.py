"""What the library reports to `on_event` and to the `dist_ckpt` logger."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

log = logging.getLogger("dist_ckpt")

EventKind = Literal[
    "staged",
    "committed",
    "committed_locally",
    "local_failed",
    "backed_up",
    "backup_failed",
    "restored",
    "skipped",
    "deleted",
]
TierName = Literal["location", "backup", "local", "source"]

Progress = Callable[[int], object]  # called with each count of bytes done
# Given a label and a count of bytes, shows a piece of work for as long as its block runs.
Meter = Callable[[str, int], contextlib.AbstractContextManager[Progress]]


@dataclass(frozen=True)
class Event:
    """A report of something that happened to one checkpoint.

    A `Checkpointer` passes each event to its `on_event` callback, and on rank 0 also writes it to the `dist_ckpt`
    logger. The callback may be called from a background thread. If it raises, the exception is logged and ignored.

    Attributes:
        kind: What happened. Every rank reports these six kinds:
            "staged": This rank has copied its state for a background save, and training can go on.
            "committed": The checkpoint is complete in the run's location, and can be restored.
            "committed_locally": The checkpoint is complete on the nodes, with each file on two of them.
            "local_failed": The checkpoint could not be saved on the nodes. Training goes on.
            "restored": The checkpoint has been loaded into the state.
            "skipped": A restore passed over this checkpoint because it is damaged, or its nodes are gone.
            Only rank 0 reports the other three:
            "deleted": The checkpoint was removed from the run or from the backup.
            "backed_up": The checkpoint has been copied to the backup.
            "backup_failed": The checkpoint could not be copied to the backup. Training goes on.
        step: The step of the checkpoint.
        location: The path or URL of the checkpoint's folder. For "backup_failed", it is that of the backup.
        bytes: For "staged" and "restored", the bytes that this rank copied or read. For the two kinds of commit and
            "backed_up", the size of the whole checkpoint. For "deleted", the space that was freed. Otherwise 0.
        seconds: How long the work took. For "staged" this is how long training paused, and for a commit it is
            counted from the start of the save. It is 0 for "skipped" and "backup_failed".
        detail: More information as text, or an empty string. It describes the damage for "skipped", and the cause
            for "local_failed" and "backup_failed".
        written_bytes: For "committed", how many of the checkpoint's bytes were written. Otherwise it is 0.
        cloned_bytes: For "committed", the rest: what an incremental save took from earlier checkpoints.
        tier: Where the folder is: "location", "backup", "local" for the nodes, or "source" for another run or file.

    Example:
        def on_event(event):
            if event.kind == "committed":
                print(f"Saved step {event.step}: {event.bytes / 1e9:.1f} GB in {event.seconds:.1f} s")

        with Checkpointer("runs/gpt", {"model": model}, on_event=on_event) as ckpt:
            ckpt.restore()
            ckpt.save(100)
    """

    kind: EventKind
    step: int
    location: str
    bytes: int = 0
    seconds: float = 0.0
    detail: str = ""
    written_bytes: int = 0
    cloned_bytes: int = 0
    tier: TierName = "location"


class Reporter:
    """Logs events and hands them to the user's callback, which can never break a save.

    `place` gives each event its tier.
    """

    def __init__(
        self,
        callback: Callable[[Event], object] | None = None,
        *,
        logs: bool = True,
        place: Callable[[Event], Event] = lambda event: event,
    ) -> None:
        self._callback, self._logs, self._place = callback, logs, place
        self._is_failing_locally = False

    def __call__(self, event: Event) -> None:
        event = self._place(event)
        if self._logs:
            self._log(event)
        if self._callback is not None:
            try:
                self._callback(event)
            except Exception:
                log.exception("The on_event callback raised on %s", event)

    def _log(self, event: Event) -> None:
        what = event.kind.replace("_", " ")
        if event.kind == "local_failed":  # it may happen at every step
            level, self._is_failing_locally = logging.DEBUG if self._is_failing_locally else logging.WARNING, True
            text = "Step %d was not saved on the nodes. Saves to the run's location go on. %s"
            log.log(level, text, event.step, event.detail)
        elif event.kind in ("skipped", "backup_failed"):
            log.warning("step %d %s (%s): %s", event.step, what, event.location, event.detail)
        else:
            self._is_failing_locally &= event.kind != "committed_locally"
            size = f"{event.bytes / 1e6:.1f} MB"
            size += f" ({event.written_bytes / 1e6:.1f} MB written)" if event.cloned_bytes else ""
            log.info("step %d %s (%s): %s in %.2f s", event.step, what, event.location, size, event.seconds)
