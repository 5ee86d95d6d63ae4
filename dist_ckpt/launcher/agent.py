"""torchrun, made to say how the job ended, and to end a clean preemption with no traceback. It is run as a script."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

# torchrun ends with SIGTERM the workers that are slower to exit than the first.
_PREEMPTED_CODES = {75, -signal.SIGTERM}
_SAVE_AND_STOP = {signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}
_ENDING_FILE = os.environ.pop("DIST_CKPT_ENDING_FILE", None)  # set for a job of several nodes


def _is_shutting_down() -> bool:
    error = sys.exc_info()[1]
    while error is not None and type(error).__name__ != "SignalException":
        error = error.__context__
    return error is not None


def _ignoring_repeats(install: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
    """Wrap `signal.signal`, so that a second notice cannot interrupt the wait for the workers' save.

    torchrun gets two when a scheduler signals every process, since `resume` passes its own on.
    """

    def install_guarded(number: int, handler: Any) -> Any:
        def guarded(number: int, frame: FrameType | None) -> None:
            if not _is_shutting_down():
                handler(number, frame)

        return install(number, guarded if number in _SAVE_AND_STOP and callable(handler) else handler)

    return install_guarded


def _is_clean_preemption(error: Exception) -> bool:
    if not os.path.exists(json.loads(os.environ["DIST_CKPT_RESUME"])["preempted_file"]):
        return False
    if type(error).__name__ == "ChildFailedError":
        return {failure.exitcode for failure in vars(error)["failures"].values()} <= _PREEMPTED_CODES
    return type(error).__name__ == "SignalException"


def _note_ending(ending: str) -> None:
    if _ENDING_FILE:
        with contextlib.suppress(OSError):
            Path(_ENDING_FILE).write_text(ending)


def _watch_exit_barrier() -> None:
    """torchrun exits 0 if its own workers did. Only its last barrier shows that every other node's did too."""
    store = importlib.import_module("torch.distributed.elastic.utils.store")
    barrier = store.barrier

    def noting(*args: Any, **options: Any) -> None:
        barrier(*args, **options)
        if "terminal_state" in options.get("key_prefix", ""):
            _note_ending("finished")

    vars(store)["barrier"] = noting


if __name__ == "__main__":
    if _ENDING_FILE:
        _watch_exit_barrier()
    signal.signal = _ignoring_repeats(signal.signal)  # type: ignore[assignment]
    try:
        runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
    except Exception as error:
        is_own_failure = type(error).__name__ in ("ChildFailedError", "SignalException")
        _note_ending("failed" if is_own_failure else "left out")
        if not _is_clean_preemption(error):
            raise
        raise SystemExit(1) from None
