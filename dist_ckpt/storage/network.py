"""What the requests to all object stores have in common."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import fsspec.asyn

from dist_ckpt import threads

R = TypeVar("R")

PASSING_STATUSES = {408, 429, *range(500, 600)} - {501, 505, 507}
_MESSAGE_LENGTH = 400
_CANCEL_SECONDS = 5.0


def start(request: Coroutine[Any, Any, R]) -> Future[R]:
    """Run a request on the drivers' event loop."""
    loop = fsspec.asyn.get_loop()
    loop.set_default_executor(threads.LoopExecutor())
    return asyncio.run_coroutine_threadsafe(request, loop)


def finish(request: Awaitable[R], seconds: float, silence: str) -> R:
    """Returns only when the request has stopped, as it may be using the caller's memory. `silence` is the error."""
    stopped = threading.Event()

    async def limited() -> R:
        try:
            return await asyncio.wait_for(request, max(seconds, 0.001))
        except asyncio.TimeoutError as error:
            raise TimeoutError(str(error) or silence) from error
        finally:
            stopped.set()

    future = start(limited())
    try:
        threads.await_all([future])
    except BaseException:  # Ctrl-C. A read that went on would write into tensors that the next restore has filled.
        future.cancel()
        stopped.wait(_CANCEL_SECONDS)
        raise
    return future.result()


class StallWatch:
    """aiohttp's timeouts cover connecting and the reply, but not an upload that the server has stopped taking."""

    def __init__(self, silence: float) -> None:
        self._silence = silence
        self.note_progress()

    def note_progress(self) -> None:
        self._noted_at = time.monotonic()

    async def over(self, request: Coroutine[Any, Any, R]) -> R:
        sending = asyncio.ensure_future(request)
        try:
            while not sending.done():
                left = self._noted_at + self._silence - time.monotonic()
                if left <= 0:
                    raise TimeoutError(f"the upload made no progress for {self._silence:.3g} s")
                await asyncio.wait([sending], timeout=left)
            return sending.result()
        finally:
            sending.cancel()


def one_line(text: str) -> str:
    """A server or a driver chooses this text, and it ends up in a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[:_MESSAGE_LENGTH]).split()).rstrip(".")
