"""The one save that may be in flight."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from dist_ckpt.events import log
from dist_ckpt.runtime import Runtime


class BackgroundSave:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ended = runtime.latch()
        self._future: Future[str] | None = None

    @property
    def is_open(self) -> bool:
        """Whether a save was started whose outcome has not been collected. The same on all ranks."""
        return self._future is not None

    @property
    def is_writing(self) -> bool:
        return self._future is not None and not self._future.done()

    @property
    def has_failed(self) -> bool:
        return self._future is not None and self._future.done() and self._future.exception() is not None

    def start(self, step: int, finish: Callable[[], str]) -> Future[str]:
        future: Future[str] = Future()
        future.set_running_or_notify_cancel()
        ended = self._runtime.latch()
        future.add_done_callback(lambda _: ended.set())

        def run() -> None:
            try:
                future.set_result(finish())
            except BaseException as error:
                log.error("The background save of step %d failed: %s", step, error)  # in case nobody asks
                future.set_exception(error)

        # Not a daemon: a script that ends without waiting still gets its checkpoint.
        self._runtime.spawn(run, "save", daemon=False)
        self._future, self._ended = future, ended
        return future

    def collect(self) -> None:
        """Wait, and raise the save's failure, once."""
        if self._future is not None:
            self._ended.wait()
            future, self._future = self._future, None
            future.result()
