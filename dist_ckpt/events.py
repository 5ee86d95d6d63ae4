"""What the library reports to `on_event` and to the `dist_ckpt` logger."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

log = logging.getLogger("dist_ckpt")

EventKind = Literal["staged", "committed", "backed_up", "backup_failed", "restored", "skipped", "deleted"]

Progress = Callable[[int], object]  # called with each count of bytes done
# Given a label and a count of bytes, shows a piece of work for as long as its block runs.
Meter = Callable[[str, int], contextlib.AbstractContextManager[Progress]]


@dataclass(frozen=True)
class Event:
    """One thing that happened to one checkpoint."""

    kind: EventKind
    step: int
    location: str
    bytes: int = 0
    seconds: float = 0.0
    detail: str = ""


class Reporter:
    """Logs events and hands them to the user's callback, which can never break a save."""

    def __init__(self, callback: Callable[[Event], object] | None = None, *, logs: bool = True) -> None:
        self._callback = callback
        self._logs = logs

    def __call__(self, event: Event) -> None:
        if self._logs:
            what = event.kind.replace("_", " ")
            if event.kind in ("skipped", "backup_failed"):
                log.warning("step %d %s (%s): %s", event.step, what, event.location, event.detail)
            else:
                size = event.bytes / 1e6
                log.info("step %d %s (%s): %.1f MB in %.2f s", event.step, what, event.location, size, event.seconds)
        if self._callback is not None:
            try:
                self._callback(event)
            except Exception:
                log.exception("The on_event callback raised on %s", event)


def no_meter(label: str, total: int) -> contextlib.AbstractContextManager[Progress]:
    return contextlib.nullcontext(lambda done: None)
