"""Time, chance and threads. The protocol gets all three from here, so that a simulation can replay it from a seed."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from dist_ckpt import threads

T = TypeVar("T")
R = TypeVar("R")


class Latch(Protocol):
    """The calls of `threading.Event`."""

    def set(self) -> None: ...
    def clear(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...


class Runtime:
    """The real one. Every store carries a runtime, and the code that works on a store uses that."""

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def token(self, size: int) -> str:
        """`size` random bytes in hex. The global generators belong to the training run, and are not used."""
        return secrets.token_hex(size)

    def latch(self) -> Latch:
        return threading.Event()

    def spawn(self, function: Callable[[], object], name: str, *, daemon: bool = True) -> None:
        threading.Thread(target=function, name=f"dist_ckpt-{name}", daemon=daemon).start()

    def map(self, function: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
        return threads.map_parallel(function, items, workers)
