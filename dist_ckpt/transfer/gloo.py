"""The ranks of a real job, over a private gloo group."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch
import torch.distributed as dist

from dist_ckpt import threads
from dist_ckpt.errors import RankLostError, UsageError, some
from dist_ckpt.protocol.group import CALLS, Ballot, Group, Vote

_ROLL_CALL_SECONDS = 2.0
_GRACE_SECONDS = 3.0  # how long a rank that has failed, or that closes, waits to hear from the others
_PRESENT, _NOTES = "dist_ckpt/present", "dist_ckpt/notes"
_ADVICE = "Committed checkpoints are unharmed; restart the job."
_CLOSED = "called close() while this rank went on to another call. All ranks must make the same calls"


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class GlooGroup(Group):
    def __init__(self, timeout: float) -> None:
        super().__init__(*rank_and_size())
        self._timeout = timeout
        self._roll_call_seconds = min(_ROLL_CALL_SECONDS, timeout / 5)
        self._lost: str | None = None
        self._group: Any = None
        self._owed: Future[Any] | None = None  # the rest of an exchange that this rank did not wait for
        self._farewell: str | None = None  # the note to leave on closing
        if self.size > 1:
            limit = datetime.timedelta(seconds=timeout - self._roll_call_seconds)
            try:
                self._group = dist.new_group(backend="gloo", timeout=limit)
            except RuntimeError as error:
                raise RankLostError(f"Every rank must construct the Checkpointer, and not all did: {error}") from error

    def leave(self, note: str | None) -> None:
        """End the group without waiting, so that nobody waits for this rank. `note` completes "Rank 3"."""
        if self._group is None or self._lost is not None:
            return
        self._lost = f"Rank {self.rank} {(note or 'has left').rstrip('.')}. {_ADVICE}"
        if note and self._owed is None:  # an exchange that is owed has left its own note
            self._post(note)
        self._hang_up()

    def vote_to_close(self) -> None:
        """A vote that the others are late for stays open, in case there is a backup to wait for."""
        if self._owed is not None and not wait([self._owed], _GRACE_SECONDS).done:
            self.leave(None)
        with contextlib.suppress(RankLostError):
            self.settle()
        if self._group is None or self._lost is not None:
            return
        try:
            work, table = self._cast((CALLS.index("close"), 0, 0))
            self._last_vote = Vote(functools.partial(self._await, work, table))
            work.wait(datetime.timedelta(seconds=_GRACE_SECONDS))
        except (RuntimeError, ValueError) as error:  # a rank is late or gone, or the user has destroyed the group
            self._farewell = _CLOSED if "timed out" in str(error) else None
            return
        self._farewell = _CLOSED
        self.settle()
        self._farewell = None  # all ranks are closing

    def settle(self) -> None:
        if self._owed is not None and self._lost is None:
            threads.await_all([self._owed])
            self._owed = None
            if self._lost is None:  # the others were only slow
                self._post(None)
        super().settle()

    def close(self) -> None:
        self.leave(self._farewell)  # gloo's destructor would wait for a collective that is under way
        if self._owed is not None:
            wait([self._owed], self._roll_call_seconds)
        atexit.unregister(self._close_at_exit)
        group, self._group = self._group, None
        if group is not None:
            with contextlib.suppress(Exception):  # the user may have destroyed every group already
                dist.destroy_process_group(group)

    def _close_at_exit(self, pid: int) -> None:
        """A thread that returns from gloo while Python exits would abort the process."""
        if pid == os.getpid():
            self.leave(None)
            wait([self._owed] if self._owed else [], self._roll_call_seconds)

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        with self._collective():
            dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def _broadcast(self, value: Any) -> Any:
        values = [value]
        with self._collective():
            dist.broadcast_object_list(values, src=0, group=self._group)
        return values[0]

    def _exchange(self, ballot: Ballot) -> Callable[[], Sequence[Ballot]]:
        if self.size == 1:
            if rank_and_size()[1] > 1:
                raise UsageError("This Checkpointer knows of no other rank. Construct it after init_process_group().")
            return lambda: [ballot]
        with self._collective():
            return functools.partial(self._await, *self._cast(ballot))

    def _cast(self, ballot: Ballot) -> tuple[Any, torch.Tensor]:
        table = torch.zeros(self.size, len(ballot), dtype=torch.int64, device="cpu")
        table.numpy()[self.rank] = ballot
        return dist.all_reduce(table, group=self._group, async_op=True), table

    def _await(self, work: Any, table: torch.Tensor) -> Sequence[Ballot]:
        with self._collective():
            work.wait()
        return table.tolist()

    def _agree_briefly(self, agree: Callable[[], object], note: str) -> None:
        """The exchange goes on in a thread, so the group stays usable if the others were only slow."""
        owed = threads.start(agree)
        if wait([owed], _GRACE_SECONDS).done or self._lost is not None:
            owed.result()
        self._owed = owed
        atexit.register(self._close_at_exit, os.getpid())
        self._post(note)

    @contextlib.contextmanager
    def _patience(self) -> Iterator[None]:
        finished = threading.Event()

        def beat() -> None:
            while True:
                busy = torch.tensor([int(not finished.wait(self._timeout / 5))], device="cpu")
                with self._collective():
                    dist.all_reduce(busy, group=self._group)
                if not busy.item():
                    return

        beating = threads.start(beat)
        try:
            yield
        finally:
            finished.set()
        threads.await_all([beating])
        beating.result()

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        if self._lost is None and self._group is None:
            raise UsageError("This Checkpointer is closed.")
        if self._lost is not None:  # gloo cannot use a group again after a failure
            raise RankLostError(self._lost)
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if not dist.is_initialized():
                raise UsageError(
                    "The process group was destroyed too early. Leave the Checkpointer's `with` block, or call "
                    "close(), before destroy_process_group()."
                ) from error
            if self._lost is None:
                self._lost = f"A rank was lost. {_ADVICE}"
                self._hang_up()  # others may be waiting for this rank, and not for the lost one
                self._lost = f"{self._roll_call()}. {_ADVICE}"
            raise RankLostError(self._lost) from error

    def _hang_up(self) -> None:
        """gloo has no abort, but closes all of a group's connections when a receive times out."""
        for peer in set(range(self.size)) - {self.rank}:  # one that is gone already fails without timing out
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.zeros(1, device="cpu")], peer, 0).wait(datetime.timedelta(milliseconds=1))

    def _post(self, note: str | None) -> None:
        """Say why this rank may stop answering. None takes that back."""
        self._on_store(lambda store: store.append(_NOTES, json.dumps([self.rank, note and note[:2000]]) + "\n"))

    def _roll_call(self) -> str:
        """gloo does not say whom it waited for, so the ranks that saw the failure sign a list."""
        absent: list[int] = []
        notes: dict[int, str] = {}

        def call(store: Any) -> None:
            store.append(_PRESENT, f"{self.rank},")
            while time.monotonic() < deadline:
                posted = dict(map(json.loads, store.get(_NOTES).splitlines())) if store.check([_NOTES]) else {}
                notes.update({rank: note for rank, note in posted.items() if note})
                present = {int(rank) for rank in store.get(_PRESENT).split(b",")[:-1]}
                absent[:] = [rank for rank in range(self.size) if rank not in present]
                if notes or len(absent) <= 1:
                    return
                time.sleep(self._roll_call_seconds / 20)

        deadline = time.monotonic() + 0.8 * self._roll_call_seconds
        self._on_store(call)
        for rank, note in list(notes.items()):  # the first is the likeliest cause of the others
            return f"Rank {rank} {note.rstrip('.')}"
        who = f"Rank {some(absent)}" if absent else "A rank"
        return f"{who} died, or did not answer within the timeout of {self._timeout:g} s"

    def _on_store(self, function: Callable[[Any], object]) -> None:
        """The store's host may be the silent one, so this gives up soon, and raises nothing."""
        group = self._group
        wait([threads.start(lambda: function(group.get_group_store().clone()))], 0.8 * self._roll_call_seconds)
