"""torchrun, made to end a clean preemption calmly: with one shutdown, and no traceback. It is run as a script."""

from __future__ import annotations

import json
import os
import runpy
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

# torchrun ends with SIGTERM the workers that are slower to exit than the first.
_PREEMPTED_CODES = {75, -signal.SIGTERM}
_SAVE_AND_STOP = {signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}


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


if __name__ == "__main__":
    signal.signal = _ignoring_repeats(signal.signal)  # type: ignore[assignment]
    try:
        runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
    except Exception as error:
        if not _is_clean_preemption(error):
            raise
        raise SystemExit(1) from None
