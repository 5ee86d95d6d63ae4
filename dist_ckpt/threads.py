"""Reusable daemon threads.

`concurrent.futures` joins its threads at exit, so a call stuck on a dead mount would hang the process for good.
"""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_idle: list[queue.SimpleQueue[Any]] = []
_busy: dict[Future[Any], tuple[int, float]] = {}  # for each running call, the thread that started it, and when
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_busy.clear)


def _serve(inbox: queue.SimpleQueue[Any]) -> None:
    while True:
        function, future = inbox.get()
        if not future.set_running_or_notify_cancel():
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


def join(since: float, timeout: float) -> None:
    """Wait for the calls that this thread has started since a time. An interrupt leaves them running."""
    me, deadline = threading.get_ident(), time.monotonic() + timeout
    while time.monotonic() < deadline and any(who == me and when >= since for who, when in _busy.copy().values()):
        time.sleep(0.002)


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
        wait(futures)
    finally:
        waiting.clear()
    for future in futures:
        future.result()
    return results
