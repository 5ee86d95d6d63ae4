"""What ranks tell each other through the job's key-value store: their addresses, and why they stopped answering.

Nothing here blocks inside the store, so all threads can share PyTorch's one connection to it. A connection more for
each rank would cost the store's host a descriptor for each.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple

import torch.distributed as dist

from dist_ckpt import threads

_PRESENT, _NOTES, _ALARM = "present", "notes", "alarm"
_LONGEST_PAUSE = 0.1


class RollCall(NamedTuple):
    notes: dict[int, str]
    absent: list[int]


class Board:
    """The store's host may be the silent one, so calls give up after `seconds`, and raise nothing.

    A store can outlive a job, so an alarm counts only if it was raised after the time `since`.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, seconds: float, since: float = 0.0) -> None:
        self._store: Any = store  # its stub lacks `append`
        self._rank, self._size, self._seconds, self._since = rank, size, seconds, since

    def part(self, name: str) -> Board:
        return Board(dist.PrefixStore(name, self._store), self._rank, self._size, self._seconds)

    def meeting(self, peer: int, is_over: threading.Event) -> Meeting:
        name = f"{min(self._rank, peer)}-{max(self._rank, peer)}"
        return Meeting(dist.PrefixStore(name, self._store), is_over)

    def post(self, note: str | None) -> None:
        """Say why this rank may stop answering. None takes that back."""
        self._briefly(lambda: self._store.append(_NOTES, json.dumps([self._rank, note and note[:2000]]) + "\n"))

    def notes(self) -> dict[int, str]:
        """By rank, the earliest first."""
        found: list[dict[int, str]] = [{}]
        self._briefly(lambda: found.append(self._read_notes()))
        return found[-1]

    def raise_alarm(self) -> None:
        """Tell the ranks that wait for a connection that it may never come."""
        self._briefly(lambda: self._store.set(_ALARM, repr(time.time())))

    def has_alarm(self) -> bool:
        """Whether a rank has seen a failure. This call alone waits for the store."""
        return bool(self._store.check([_ALARM])) and float(self._store.get(_ALARM)) > self._since

    def roll_call(self) -> RollCall:
        """A rank knows only its neighbours, so those that saw the failure sign a list."""
        store, found = self._store, [RollCall({}, [])]

        def call() -> None:
            store.set(_ALARM, repr(time.time()))
            store.append(_PRESENT, f"{self._rank},")
            while time.monotonic() < deadline:
                notes = self._read_notes()
                present = {int(rank) for rank in store.get(_PRESENT).split(b",")[:-1]}
                absent = [rank for rank in range(self._size) if rank not in present]
                found.append(RollCall(notes, absent))
                if notes or len(absent) <= 1:
                    return
                time.sleep(self._seconds / 16)

        deadline = time.monotonic() + self._seconds
        self._briefly(call)
        return found[-1]

    def _read_notes(self) -> dict[int, str]:
        notes: dict[int, str] = {}
        for rank, note in map(json.loads, self._store.get(_NOTES).splitlines() if self._store.check([_NOTES]) else []):
            if note:
                notes[rank] = note
            else:
                notes.pop(rank, None)
        return notes

    def _briefly(self, function: Callable[[], object]) -> None:
        wait([threads.start(function)], self._seconds)


class Meeting(dist.Store):
    """The store in which gloo swaps two ranks' addresses. Its wait lasts until `is_over` is set."""

    def __init__(self, store: dist.Store, is_over: threading.Event) -> None:
        super().__init__()
        self.has_met = False
        self._store, self._is_over = store, is_over
        self._known: dict[str, bytes] = {}
        self._own: list[str] = []

    def set(self, key: str, value: Any) -> None:
        self._known[key] = value  # gloo reads it back, perhaps after the other rank has taken it
        self._own.append(key)
        self._store.set(key, value)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        pause = 0.001
        while not all(map(self._take, keys)):
            if self._is_over.is_set():
                for key in self._own:  # emptied, since a `get` would block on a key that has just been deleted
                    self._store.set(key, "")
                raise TimeoutError("The other rank has not come.")
            self._is_over.wait(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._known[key]

    def _take(self, key: str) -> bool:
        if key not in self._known and self._store.check([key]) and (value := self._store.get(key)):
            self._known[key], self.has_met = value, True
            with contextlib.suppress(RuntimeError):  # a restarted job must not find this address
                self._store.delete_key(key)
        return key in self._known
