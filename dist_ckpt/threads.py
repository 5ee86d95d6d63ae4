"""Reusable daemon threads, and waits for them that Ctrl-C can end safely.

`concurrent.futures` joins its threads at exit, so a call stuck on a dead mount would hang the process for good.

A `KeyboardInterrupt` inside the standard library's events, futures or logging can leave their locks taken, and the
next thread to need one then hangs. So a call holds Ctrl-C back, and raises it at its end or while it waits.
"""

from __future__ import annotations

import functools
import inspect
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_HOLD_SECONDS = 1.0  # how long a call may go on after Ctrl-C. One that ends leaves the ranks in step.
_POLL_SECONDS = 0.05

_idle: list[queue.SimpleQueue[Any]] = []
_busy: dict[Future[Any], tuple[int, float]] = {}  # for each running call, the thread that started it, and when
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_busy.clear)


class _Hold:
    """The handler of SIGINT during a call. A repeated Ctrl-C gets through, in case the call is stuck elsewhere."""

    def __init__(self, previous: Callable[[int, FrameType | None], object]) -> None:
        self.is_open = False
        self._previous, self._pid = previous, os.getpid()
        self._pressed_at: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_open or self._pid != os.getpid():
            self._previous(number, frame)
        elif self._pressed_at is None:
            self._pressed_at = time.monotonic()
        else:
            self.pass_on(_HOLD_SECONDS)

    def pass_on(self, after: float = 0.0) -> None:
        pressed_at = self._pressed_at
        if pressed_at is not None and time.monotonic() - pressed_at >= after:
            self._pressed_at = None
            self._previous(signal.SIGINT, inspect.currentframe())


def _ctrl_c_handler() -> object:
    return signal.getsignal(signal.SIGINT) if threading.get_ident() == threading.main_thread().ident else None


def holding_ctrl_c(function: Callable[..., R], *arguments: Any) -> R:
    """Call `function`, which Ctrl-C then interrupts only in `patiently` and `allowing_ctrl_c`."""
    previous = _ctrl_c_handler()
    if not callable(previous):
        return function(*arguments)
    hold = _Hold(previous)
    try:
        signal.signal(signal.SIGINT, hold)
        return function(*arguments)
    finally:
        try:
            if _ctrl_c_handler() is hold:  # a handler that was set after ours stays
                signal.signal(signal.SIGINT, previous)
        finally:
            hold.is_open = True
            hold.pass_on()


def allowing_ctrl_c(function: Callable[..., R], *arguments: Any) -> R:
    """Call something that may be cut short anywhere, such as the user's own work."""
    hold = _ctrl_c_handler()
    if not isinstance(hold, _Hold) or hold.is_open:
        return function(*arguments)
    try:
        hold.is_open = True
        hold.pass_on()
        return function(*arguments)
    finally:
        hold.is_open = False


def patiently(wait: Callable[[float | None], bool], timeout: float | None = None) -> bool:
    """`wait(timeout)`, which a Ctrl-C that is held back may end."""
    hold = _ctrl_c_handler()
    if not isinstance(hold, _Hold):
        return wait(timeout)
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        hold.pass_on(_HOLD_SECONDS)
        left = max(0.0, deadline - time.monotonic())
        if (is_over := wait(min(left, _POLL_SECONDS))) or left <= _POLL_SECONDS:
            return is_over


def await_all(futures: Sequence[Future[Any]], timeout: float | None = None) -> bool:
    """Whether all are done in time."""
    return patiently(lambda seconds: not wait(futures, seconds).not_done, timeout)


def _serve(inbox: queue.SimpleQueue[Any]) -> None:
    while True:
        function, future = inbox.get()
        if not future.set_running_or_notify_cancel():
            _busy.pop(future, None)
            return
        try:
            outcome, finish = function(), future.set_result
        except BaseException as error:
            outcome, finish = error, future.set_exception
        del function
        _busy.pop(future, None)
        finish(outcome)
        _idle.append(inbox)  # only now: an interrupted caller may have left the future locked
        del outcome, finish, future  # an idle thread must not keep buffers alive


def start(function: Callable[[], R]) -> Future[R]:
    """Run `function` at once on a daemon thread."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="dist_ckpt", daemon=True).start()
    future: Future[R] = Future()
    try:
        _busy[future] = threading.get_ident(), time.monotonic()
        inbox.put((function, future))
    except BaseException:  # an interrupt, before or after the put
        if future.cancel():
            _busy.pop(future, None)
        raise
    return future


class LoopExecutor(ThreadPoolExecutor):
    """For a driver's event loop. The standard one refuses work once the script has ended, when a save may not have."""

    def submit(self, function: Callable[..., R], /, *arguments: Any, **keywords: Any) -> Future[R]:
        return start(functools.partial(function, *arguments, **keywords))


def join(since: float, timeout: float) -> None:
    """Wait for the calls that this thread has started since a time. An interrupt leaves them running."""
    me = threading.get_ident()
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and any(who == me and when >= since for who, when in _busy.copy().values()):
        allowing_ctrl_c(time.sleep, 0.002)


def map_parallel(function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """`map` on several threads. After a failure nothing new starts, and running calls end before it is raised."""
    if len(items) <= 1 or workers <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = list(reversed(range(len(items))))

    def drain() -> None:
        while True:
            try:
                index = waiting.pop()
            except IndexError:
                return
            try:
                results[index] = function(items[index])
            except BaseException:
                waiting.clear()
                raise

    try:
        futures = [start(drain) for _ in range(min(workers, len(items)))]
        await_all(futures)
    finally:
        waiting.clear()
    for future in futures:
        future.result()
    return results
