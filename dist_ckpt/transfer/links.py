"""One rank's connections to the few ranks that it talks to.

Each is a gloo group of two, which PyTorch's own groups know nothing of. One group of all ranks would connect every
pair. Its lazy mode does not, but cannot give up on a connection that is half made.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import struct
import threading
import time
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dist_ckpt import threads
from dist_ckpt.transfer.board import Board, Meeting

# gloo picks one of several interfaces by the tag's remainder. These all get the first, so one hang-up ends them all.
_NEVER, _HEAD, _BODY, _RELAY = (840 * 3 * number for number in range(4))
_END, _RECEIPT = 840, 2 * 840  # added to the tag of a large transfer

_LENGTH = struct.Struct("<Q")
_HEAD_BYTES = 256  # a message's length, and the message itself if it fits
_CONNECT_SECONDS = 30.0  # once both ranks are there
_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 0.5  # for threads to leave gloo, since one that is still in it may abort an exiting process
_FOR_GOOD = timedelta(days=3650)


class ConnectError(RuntimeError):
    """A connection failed for a reason other than a missing rank. The message completes "Rank 3"."""

    def __init__(self, peer: int, cause: object) -> None:
        name = os.environ.get("GLOO_SOCKET_IFNAME")
        setting = f"is {name!r}" if name else "is not set, so gloo uses the address of the host's name"
        cause = re.sub(r"\s+", " ", str(cause)).strip(" .")[:1000]
        super().__init__(
            f"could not connect to rank {peer} over gloo: {cause}. Its GLOO_SOCKET_IFNAME {setting}. On each node "
            "it must name a network interface that the other nodes can reach, such as eth0"
        )


class _Link:
    def __init__(self, meeting: Meeting, is_higher: bool, seconds: float) -> None:
        self.is_closed = False
        self._meeting, self._peer = meeting, int(not is_higher)  # gloo does not keep a Python store alive
        self._gloo: Any = dist.ProcessGroupGloo(meeting, int(is_higher), 2, timedelta(seconds=seconds))
        for work in [self.receive(_byte(), _HEAD), self.send(_byte(), _HEAD)]:  # TORCH_GLOO_LAZY_INIT connects here
            work.wait()

    def send(self, data: torch.Tensor, tag: int) -> Any:
        return self._gloo.send([data], self._peer, tag)

    def receive(self, data: torch.Tensor, tag: int) -> Any:
        return self._gloo.recv([data], self._peer, tag)

    def close_after(self, limit: timedelta) -> None:
        """Returns once the link is closed. gloo has no abort, but closes a connection when a receive times out."""
        with contextlib.suppress(RuntimeError):
            self.receive(_byte(), _NEVER).wait(limit)
        self.is_closed = True


class Links:
    """A call that fails hangs up on all ranks, as they may be waiting for this one, and raises `RuntimeError`.

    One thread at a time may use it, and any may hang up.
    """

    def __init__(self, rank: int, board: Board, seconds: float) -> None:
        self.board = board
        self._rank, self._seconds, self._limit = rank, seconds, timedelta(seconds=seconds)
        self._links: dict[int, _Link] = {}
        self._watches: list[Future[None]] = []
        self._needed: Collection[int] = ()
        self._branch: Links | None = None
        self._is_down = False

    def connect(self, peers: Collection[int]) -> None:
        """Make the connections that are missing. Each peer must do the same."""
        is_over = threading.Event()
        meetings = {peer: self.board.meeting(peer, is_over) for peer in peers if peer not in self._links}
        if not meetings:
            return
        with self._or_hang_up():
            if self._has_failed():
                raise RuntimeError("Another rank has failed.")
            calls = {peer: threads.start(functools.partial(self._call, peer, meetings[peer])) for peer in meetings}
            alarm = threads.start(functools.partial(self._await_alarm, is_over))
            try:
                self._await_calls(calls, meetings, alarm)
            finally:
                is_over.set()
                wait([*calls.values(), alarm], _SETTLE_SECONDS)

    def send(self, peers: Sequence[int], message: bytes | bytearray) -> None:
        is_short = _LENGTH.size + len(message) <= _HEAD_BYTES
        head = bytearray(_LENGTH.pack(len(message)) + (message if is_short else b"")).ljust(_HEAD_BYTES, b"\0")
        with self._or_hang_up():
            data = torch.frombuffer(head, dtype=torch.uint8)
            self._await([self._link(peer).send(data, _HEAD) for peer in peers])
            if not is_short:
                self._transfer(dict.fromkeys(peers, memoryview(message)), {}, _BODY)

    def receive(self, peers: Sequence[int], needed: Collection[int]) -> list[bytearray]:
        """A message from each peer. The wait ends early if one of the `needed` ranks hangs up."""
        messages, bodies = [bytearray(_HEAD_BYTES) for _ in peers], {}
        with self._or_hang_up():
            with self._needing(needed):
                heads = [torch.frombuffer(message, dtype=torch.uint8) for message in messages]
                self._await([self._link(peer).receive(head, _HEAD) for peer, head in zip(peers, heads, strict=True)])
            for index, head in enumerate(messages):
                (length,) = _LENGTH.unpack_from(head)
                if _LENGTH.size + length <= _HEAD_BYTES:
                    messages[index] = head[_LENGTH.size : _LENGTH.size + length]
                else:
                    messages[index] = bytearray(length)
                    bodies[peers[index]] = memoryview(messages[index])
            self._transfer({}, bodies, _BODY)
        return messages

    def relay(self, outgoing: Mapping[int, memoryview], incoming: Mapping[int, memoryview]) -> None:
        self.connect({*outgoing, *incoming})
        with self._or_hang_up(), self._needing(list(self._links)):  # none has finished, as a collective follows
            self._transfer(outgoing, incoming, _RELAY)

    @contextlib.contextmanager
    def branch(self, name: str) -> Iterator[Links]:
        """More links, which can fail while these go on. They are hung up when one of these closes."""
        self._branch = branch = Links(self._rank, self.board.part(name), self._seconds)
        try:
            if self._has_failed():
                branch.hang_up()
            yield branch
        finally:
            self._branch = None
            branch.close(_SETTLE_SECONDS)

    def hang_up(self) -> None:
        self._is_down = True
        for link in list(self._links.values()):
            if not link.is_closed:
                link.close_after(timedelta(milliseconds=1))

    def close(self, seconds: float) -> None:
        self.hang_up()
        wait(self._watches, seconds)
        self._links.clear()

    def _call(self, peer: int, meeting: Meeting) -> None:
        try:
            self._links[peer] = link = _Link(meeting, self._rank > peer, min(self._seconds, _CONNECT_SECONDS))
        except RuntimeError as error:
            _let_go(error)
            raise
        self._watches.append(threads.start(functools.partial(self._watch, link)))
        if self._is_down:
            self.hang_up()
            self._links.pop(peer, None)

    def _watch(self, link: _Link) -> None:
        """gloo waits on one link at a time, so without this a failure would stop at a rank that waits on another."""
        link.close_after(_FOR_GOOD)
        if branch := self._branch:
            branch.hang_up()
        with contextlib.suppress(RuntimeError), self._or_hang_up():
            self._require_needed()

    @contextlib.contextmanager
    def _needing(self, peers: Collection[int]) -> Iterator[None]:
        self._needed = peers
        try:
            self._require_needed()
            yield
        finally:
            self._needed = ()

    def _require_needed(self) -> None:
        for peer in self._needed:
            if self._link(peer).is_closed:
                raise RuntimeError(f"Rank {peer} has hung up.")

    def _await_calls(self, calls: dict[int, Future[None]], meetings: dict[int, Meeting], alarm: Future[None]) -> None:
        deadline = time.monotonic() + self._seconds
        while True:
            is_done = threads.await_all(list(calls.values()), _POLL_SECONDS)
            for peer, call in calls.items():
                if call.done() and (error := call.exception()):
                    raise ConnectError(peer, error) from error
            if is_done:
                return
            if alarm.done() or self._has_failed():
                raise RuntimeError("Another rank has failed.")
            if time.monotonic() > deadline:
                late = [peer for peer, call in calls.items() if not call.done()]
                if late and all(meetings[peer].has_met for peer in late):
                    raise ConnectError(late[0], "both ranks are there, but the connection timed out")
                raise RuntimeError(f"Timed out waiting for ranks {late}.")

    def _has_failed(self) -> bool:
        return self._is_down or any(link.is_closed for link in list(self._links.values()))

    def _await_alarm(self, is_over: threading.Event) -> None:
        while not is_over.wait(4 * _POLL_SECONDS) and not self.board.has_alarm():
            pass

    def _transfer(self, outgoing: Mapping[int, memoryview], incoming: Mapping[int, memoryview], tag: int) -> None:
        """gloo does not wake a transfer that is cut halfway. So each side first waits for one byte that follows it."""
        rest, ends, receipts = [], {}, []
        for peer, view in incoming.items():
            rest.append(self._link(peer).receive(_tensor(view), tag))
            ends[peer] = self._link(peer).receive(_byte(), tag + _END)
        for peer, view in outgoing.items():
            receipts.append(self._link(peer).receive(_byte(), tag + _RECEIPT))
            rest += [self._link(peer).send(_tensor(view), tag), self._link(peer).send(_byte(), tag + _END)]
        for peer, end in ends.items():
            end.wait(self._limit)
            rest.append(self._link(peer).send(_byte(), tag + _RECEIPT))
        self._await([*receipts, *rest])

    def _await(self, works: Sequence[Any]) -> None:
        for work in works:
            work.wait(self._limit)

    def _link(self, peer: int) -> _Link:
        link = self._links.get(peer)
        if link is None or self._is_down:
            raise RuntimeError("This rank has hung up.")
        return link

    @contextlib.contextmanager
    def _or_hang_up(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.hang_up()
            _let_go(error)
            raise


def _let_go(error: Exception) -> None:
    """Its frames would keep gloo's threads and descriptors until some collection, perhaps in a forked child."""
    traceback.clear_frames(error.__traceback__)


def _byte() -> torch.Tensor:
    return torch.frombuffer(bytearray(1), dtype=torch.uint8)


def _tensor(view: memoryview) -> torch.Tensor:
    """The same memory. It goes by the address, since torch warns of a view that is read-only."""
    memory: Any = (ctypes.c_char * view.nbytes).from_address(np.frombuffer(view, np.uint8).ctypes.data)
    memory.owner = view
    return torch.frombuffer(memory, dtype=torch.uint8)
