"""The one save that may be in flight."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from dist_ckpt.events import log
from dist_ckpt.runtime import Latch, Runtime
from dist_ckpt.threads import await_all, holding_ctrl_c, patiently

_HEAD_START = 0.05  # the seconds after which a save begins even if its `start` was interrupted


class _Outcome(Future[str]):
    """The user waits for it outside any call, where Ctrl-C could leave it locked against the saving thread."""

    def done(self) -> bool:
        return holding_ctrl_c(super().done)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        holding_ctrl_c(await_all, [self], timeout)
        return holding_ctrl_c(super().exception, 0)

    def result(self, timeout: float | None = None) -> str:
        holding_ctrl_c(await_all, [self], timeout)
        return holding_ctrl_c(super().result, 0)


class _Flight:
    def __init__(self, ended: Latch) -> None:
        self.ended = ended
        self.error: BaseException | None = None
        self.is_started = self.is_seen = False
        self._fate: dict[str, bool] = {}

    def runs(self, proposal: bool) -> bool:
        """The first proposal stands. An interrupted `start` cannot know whether its thread exists."""
        return self._fate.setdefault("runs", proposal)


class BackgroundSave:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._flight: _Flight | None = None

    @property
    def is_open(self) -> bool:
        """Whether a save was started whose outcome has not been collected. The same on all ranks."""
        return self._flight is not None

    @property
    def is_unseen(self) -> bool:
        """Whether it is open, and this rank has not waited for it."""
        return self._flight is not None and not self._flight.is_seen

    @property
    def is_writing(self) -> bool:
        flight = self._flight
        return flight is not None and flight.runs(flight.is_started) and not flight.ended.is_set()

    @property
    def has_failed(self) -> bool:
        return self._flight is not None and self._flight.error is not None

    def start(self, step: int, finish: Callable[[], str]) -> Future[str]:
        future = _Outcome()
        future.set_running_or_notify_cancel()
        flight, is_let_go = _Flight(self._runtime.latch()), self._runtime.latch()
        future.add_done_callback(lambda _: flight.ended.set())

        def run() -> None:
            if not flight.runs(True):
                return
            is_let_go.wait(_HEAD_START)  # or it would keep the GIL from the caller, who is about to return
            try:
                future.set_result(finish())
            except BaseException as error:
                log.error("The background save of step %d failed: %s", step, error)  # in case nobody asks
                flight.error = error
                future.set_exception(error)

        self._flight = flight  # first, so that no save runs untracked
        # Not a daemon: a script that ends without waiting still gets its checkpoint.
        self._runtime.spawn(run, "save", daemon=False)
        flight.is_started = True
        is_let_go.set()
        return future

    def outlast(self) -> None:
        """Wait, and leave the outcome for a later call to report."""
        if self._flight is not None and self.is_writing:
            patiently(self._flight.ended.wait)

    def outlasts(self, seconds: float) -> bool:
        """Whether the save is still being written after that long."""
        return self._flight is not None and self.is_writing and not self._flight.ended.wait(seconds)

    def wait(self) -> None:
        """Wait, and raise the save's failure, once. The save stays open, since other ranks may not be waiting."""
        flight = self._flight
        if flight is not None and not flight.is_seen:
            if self.is_writing:
                patiently(flight.ended.wait)
            flight.is_seen = True
            if flight.error is not None:
                raise flight.error

    def collect(self, *, is_news: bool = True) -> None:
        """On all ranks together: wait, and raise the save's failure if it is news to any of them."""
        flight = self._flight
        if flight is not None:
            if self.is_writing:
                patiently(flight.ended.wait)
            self._flight = None
            if is_news and flight.error is not None:
                raise flight.error
