"""Running torchrun: its environment, the signals that it is passed, and the exit code."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec

from dist_ckpt.errors import EXIT_PREEMPTED
from dist_ckpt.events import log
from dist_ckpt.launcher.finish import FinishMark
from dist_ckpt.run.handoff import Handoff

_AGENT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "agent.py")
# -P keeps the files beside it from replacing one of torchrun's imports.
_TORCHRUN = [sys.executable, *(["-P"] if sys.version_info >= (3, 11) else []), _AGENT]

_DEFAULTS = {
    # With a shared store, restarted workers read the addresses of the workers before them, and fail to connect.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    # Otherwise SIGUSR1 kills torchrun and leaves its workers running.
    "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
}
# What torchrun is sent for each. Workers would die of a hang-up without saving.
_SAVE_AND_STOP = {signal.SIGTERM: signal.SIGTERM, signal.SIGUSR1: signal.SIGUSR1, signal.SIGHUP: signal.SIGTERM}
_STOP_NOW = (signal.SIGINT, signal.SIGQUIT)
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
_MARK_SECONDS = 15.0  # the other nodes close the rendezvous a moment before they leave their mark


class Launcher:
    """Inside its block, a signal ends the command until torchrun runs, and goes to torchrun from then on.

    The handlers are there from the start because a container's first process ignores a signal that has none.
    """

    def __init__(self) -> None:
        self._previous: dict[signal.Signals, Any] = {}
        self._received: list[signal.Signals] = []
        self._is_starting = self._has_asked_to_save = False
        self._torchrun: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Launcher:
        for number in (*_SAVE_AND_STOP, *_STOP_NOW):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                self._previous[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def run(
        self,
        arguments: list[str],
        folder: str | None,
        handoff: Handoff,
        mark: FinishMark | None = None,
        typed: Sequence[str] = (),
    ) -> int:
        """Run torchrun to its end, and return the code to exit with. `typed` are the locations as they were given."""
        with tempfile.TemporaryDirectory(prefix="dist-ckpt-", ignore_cleanup_errors=True) as scratch:
            note = os.path.abspath(os.path.join(scratch, "preempted"))
            handoff = msgspec.structs.replace(handoff, preempted_file=note)
            ending_file = Path(note).with_name("ending")  # agent.py writes "finished", "failed" or "left out"
            variables = handoff.environment(typed) | ({"DIST_CKPT_ENDING_FILE": str(ending_file)} if mark else {})
            self._is_starting = True
            self._torchrun = subprocess.Popen(
                [*_TORCHRUN, *arguments],
                cwd=folder,
                env={**_DEFAULTS, **os.environ, **variables},
                start_new_session=True,  # or it would get a terminal's signals twice
                preexec_fn=_stop_when_orphaned(),
            )
            for number in list(self._received):
                self._forward(number)
            # A blocking wait would sleep through a signal that comes just before it, or that another thread takes.
            while (code := self._torchrun.poll()) is None:
                time.sleep(_POLL_SECONDS)
            if os.path.exists(note) and not set(_STOP_NOW).intersection(self._received):
                return EXIT_PREEMPTED
            ending = ending_file.read_text() if ending_file.exists() else ""
        if mark and not self._received:
            if ending == "finished":
                mark.leave()
            elif ending == "failed":
                mark.withdraw()
            elif ending == "left out" and self._appears(mark):
                log.warning("This node could not join the job, because the job has finished. Nothing is left to do.")
                return 0
        if code != 0 and self._received:
            return 128 + self._received[-1]
        return code if code >= 0 else 128 - code

    def _appears(self, mark: FinishMark) -> bool:
        deadline = time.monotonic() + _MARK_SECONDS
        while not mark.is_there():
            if self._received or time.monotonic() >= deadline:
                return False
            time.sleep(1)
        return True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._is_starting:
            raise SystemExit(128 + number)
        self._received.append(signal.Signals(number))
        self._forward(signal.Signals(number))

    def _forward(self, number: signal.Signals) -> None:
        if self._torchrun is None:
            return
        if number in _STOP_NOW:
            self._torchrun.send_signal(number)
        elif not self._has_asked_to_save:  # agent.py ignores a repeat only while torchrun is shutting down
            self._has_asked_to_save = True
            self._torchrun.send_signal(_SAVE_AND_STOP[number])


def _stop_when_orphaned() -> Callable[[], object] | None:
    """On Linux, torchrun gets a SIGTERM if this process is killed outright."""
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        return lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
    return None
