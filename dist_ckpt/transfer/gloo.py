"""The ranks of a real job, over private gloo connections."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import operator
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist

from dist_ckpt import threads
from dist_ckpt.errors import RankLostError, UsageError, some
from dist_ckpt.protocol.group import Group, RelayConnectError, RelayError, Tally, Vote
from dist_ckpt.transfer.board import Board
from dist_ckpt.transfer.links import ConnectError, Links
from dist_ckpt.transfer.rank_tree import RankTree

_ROLL_CALL_SECONDS = 2.0
_GRACE_SECONDS = 3.0  # how long a rank that has failed, or that closes, waits to hear from the others
_ADVICE = "Committed checkpoints are unharmed; restart the job."
_CLOSED = "called close() while this rank went on to another call. All ranks must make the same calls"

# Ranks construct their groups in the same order, so a count for each default group names them alike.
_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class GlooGroup(Group):
    """It takes only the key-value store from the default group, whatever that group's backend and device are."""

    _clean_since = time.time()  # a failed set-up from before this belongs to an earlier job

    def __init__(self, timeout: float) -> None:
        super().__init__(*rank_and_size())
        self._timeout = timeout
        self._roll_call_seconds = min(_ROLL_CALL_SECONDS, timeout / 5)
        self._lost: str | None = None
        self._inquiry = threading.Lock()
        self._is_open = self._is_set_up = False
        self._voting: Future[Tally] | None = None
        self._relays: Links | None = None  # during slow work, whose failure must leave the tree usable
        self._slow_works = itertools.count()
        self._owed: Future[Any] | None = None  # the rest of an exchange that this rank did not wait for
        self._farewell: str | None = None  # the note to leave on closing
        if self.size > 1:
            try:
                self._set_up()
            except BaseException:
                self.close()
                GlooGroup._clean_since = time.time()
                raise

    def leave(self, note: str | None) -> None:
        """End the group without waiting, so that nobody waits for this rank. `note` completes "Rank 3"."""
        if not self._is_open or self._lost is not None:
            return
        self._lost = f"Rank {self.rank} {(note or 'has left').rstrip('.')}. {_ADVICE}"
        if note and self._owed is None:  # an exchange that is owed has left its own note
            self._links.board.post(note)
        self._links.hang_up()

    def vote_to_close(self) -> None:
        """A vote that the others are late for stays open, in case there is a backup to wait for."""
        if self._owed is not None and not wait([self._owed], _GRACE_SECONDS).done:
            self.leave(None)
        with contextlib.suppress(RankLostError):
            self.settle()
        if not self._is_open or self._lost is not None:
            return
        voting = self._cast(Tally.of("close", 0))
        self._last_vote = Vote(functools.partial(self._await, voting))
        self._farewell = _CLOSED
        if not wait([voting], _GRACE_SECONDS).done:
            return
        if voting.exception() is None:
            self.settle()
        self._farewell = None  # all ranks are closing, or one is gone

    def settle(self) -> None:
        if self._owed is not None and self._lost is None:
            threads.await_all([self._owed])
            self._owed = None
            if self._lost is None:  # the others were only slow
                self._links.board.post(None)
        super().settle()

    def relay(self, outgoing: memoryview, to: int, incoming: memoryview, source: int) -> None:
        sent, received = {to: outgoing} if outgoing.nbytes else {}, {source: incoming} if incoming.nbytes else {}
        self.settle()
        if not sent and not received:
            return
        if (relays := self._relays) is None:
            with self._collective():
                self._links.relay(sent, received)
            return
        try:
            relays.relay(sent, received)
        except ConnectError as error:
            raise RelayConnectError(f"This rank {error}.") from error
        except RuntimeError as error:
            raise RelayError(f"A relay with rank {some(sorted({*sent, *received}))} broke off: {error}") from error

    def close(self) -> None:
        if self._is_open:
            self.leave(self._farewell)
            wait([work for work in (self._owed, self._voting) if work], self._roll_call_seconds)
            self._links.close(self._roll_call_seconds)
            atexit.unregister(self._close_at_exit)
            self._is_open = False
            del self._links, self._tree  # they would keep the store's server up after destroy_process_group()

    def _close_at_exit(self, pid: int) -> None:
        """A thread that returns from gloo while Python exits would abort the process."""
        if pid == os.getpid():
            self.close()

    def _set_up(self) -> None:
        world: Any = dist.group.WORLD
        store = dist.PrefixStore(
            f"dist_ckpt/{next(_numbers.setdefault(world, itertools.count()))}", world.get_group_store()
        )
        board = Board(store, self.rank, self.size, 0.8 * self._roll_call_seconds, self._clean_since)
        self._links = Links(self.rank, board, self._timeout - self._roll_call_seconds)
        self._tree = RankTree(self._links, self.rank, self.size)
        self._is_open = True
        atexit.register(self._close_at_exit, os.getpid())
        with self._collective():
            self._links.connect(self._tree.neighbours)
            # All ranks succeed or none does, and they go on under a name that no earlier job has used in this store.
            self._links.board = board.part(self._tree.combine(secrets.token_hex(8), operator.itemgetter(0)))
        self._is_set_up = True

    def _gather(self, value: Any) -> list[Any]:
        with self._collective():
            return self._tree.gather(value)

    def _broadcast(self, value: Any) -> Any:
        with self._collective():
            return self._tree.broadcast(value)

    def _exchange(self, ballot: Tally) -> Callable[[], Tally]:
        if self.size == 1:
            if rank_and_size()[1] > 1:
                raise UsageError("This Checkpointer knows of no other rank. Construct it after init_process_group().")
            return lambda: ballot
        with self._collective():
            if not dist.is_initialized():
                raise UsageError(
                    "The process group was destroyed too early. Leave the Checkpointer's `with` block, or call "
                    "close(), before destroy_process_group()."
                )
            return functools.partial(self._await, self._cast(ballot))

    def _cast(self, ballot: Tally) -> Future[Tally]:
        """On a thread, since this rank passes the others' votes on while it trains."""
        self._voting = threads.start(functools.partial(self._tree.combine, ballot, Tally.join))
        return self._voting

    def _await(self, voting: Future[Tally]) -> Tally:
        with self._collective():
            return voting.result()

    def _agree_briefly(self, agree: Callable[[], object], note: str) -> str:
        """The exchange goes on in a thread, so the group stays usable if the others were only slow."""
        owed = threads.start(agree)
        if wait([owed], _GRACE_SECONDS).done or self._lost is not None:
            owed.result()
        self._owed = owed
        earlier = self._links.board.notes()
        self._links.board.post(note)
        return f"{_first(earlier)}. " if earlier else ""

    @contextlib.contextmanager
    def _patience(self) -> Iterator[None]:
        finished = threading.Event()
        with self._collective():
            branch = self._links.branch(f"relays/{next(self._slow_works)}")

        def beat() -> None:
            is_any_busy = True
            while is_any_busy:
                is_busy = not finished.wait(self._timeout / 5)
                with self._collective():
                    is_any_busy = self._tree.combine(is_busy, any)

        with branch as self._relays:
            beating = threads.start(beat)
            try:
                yield
            finally:
                self._relays = None
                finished.set()
            threads.await_all([beating])
        beating.result()

    def _end_relays(self) -> None:
        if relays := self._relays:
            relays.hang_up()
            relays.board.raise_alarm()

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        if self._lost is None and not self._is_open:
            raise UsageError("This Checkpointer is closed.")
        try:
            if self._lost is None:
                yield
                return
            cause = None
        except RuntimeError as error:
            cause = error
        with self._inquiry:  # the heartbeat and a relay may both see the failure
            if self._lost is None:
                self._lost = f"A rank was lost. {_ADVICE}"
                self._links.hang_up()
                self._lost = f"{self._find_cause(cause)}. {_ADVICE}"
        raise RankLostError(self._lost) from cause

    def _find_cause(self, error: Exception | None) -> str:
        board = self._links.board
        if isinstance(error, ConnectError):
            board.post(str(error))
        notes, absent = board.roll_call()
        if isinstance(error, ConnectError):
            notes.setdefault(self.rank, str(error))  # the store may be what failed
        if notes:
            return _first(notes)
        who = f"Rank {some(absent)}" if absent else "A rank"
        rule = "" if self._is_set_up else ". Every rank must construct the Checkpointer"
        return f"{who} died, or did not answer within the timeout of {self._timeout:g} s{rule}"


def _first(notes: dict[int, str]) -> str:
    """The earliest note is the likeliest cause of the others."""
    rank, note = next(iter(notes.items()))
    return f"Rank {rank} {note.rstrip('.')}"
