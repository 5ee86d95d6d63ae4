"""The one save that may be in flight."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from dist_ckpt.events import log


class BackgroundSave:
    def __init__(self) -> None:
        self._future: Future[str] | None = None

    @property
    def is_open(self) -> bool:
        """Whether a save was started whose outcome has not been collected. The same on all ranks."""
        return self._future is not None

    @property
    def is_running(self) -> bool:
        return self._future is not None and not self._future.done()

    @property
    def has_failed(self) -> bool:
        return self._future is not None and self._future.done() and self._future.exception() is not None

    def start(self, step: int, finish: Callable[[], str]) -> Future[str]:
        future: Future[str] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(finish())
            except BaseException as error:
                log.error("The background save of step %d failed: %s", step, error)  # in case nobody asks
                future.set_exception(error)

        # Not a daemon: a script that ends without waiting still gets its checkpoint.
        threading.Thread(target=run, name="dist_ckpt-save", daemon=False).start()
        self._future = future
        return future

    def collect(self) -> None:
        """Wait, and raise the save's failure, once."""
        if self._future is not None:
            wait([self._future])
            future, self._future = self._future, None
            future.result()
