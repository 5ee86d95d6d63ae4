"""torchrun, without the traceback that it prints after a clean preemption. It is run as a script."""

from __future__ import annotations

import json
import os
import runpy
import signal

# torchrun ends with SIGTERM the workers that are slower to exit than the first.
_PREEMPTED_CODES = {75, -signal.SIGTERM}


def _is_clean_preemption(error: Exception) -> bool:
    if not os.path.exists(json.loads(os.environ["DIST_CKPT_RESUME"])["preempted_file"]):
        return False
    if type(error).__name__ == "ChildFailedError":
        return {failure.exitcode for failure in vars(error)["failures"].values()} <= _PREEMPTED_CODES
    return type(error).__name__ == "SignalException"


if __name__ == "__main__":
    try:
        runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
    except Exception as error:
        if not _is_clean_preemption(error):
            raise
        raise SystemExit(1) from None
