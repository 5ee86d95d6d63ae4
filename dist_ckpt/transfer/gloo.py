"""The ranks of a real job, over a private gloo group."""

from __future__ import annotations

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any

import torch
import torch.distributed as dist

from dist_ckpt import threads
from dist_ckpt.errors import RankLostError, UsageError, some
from dist_ckpt.protocol.group import Ballot, Group

_ROLL_CALL_SECONDS = 2.0


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class GlooGroup(Group):
    def __init__(self, timeout: float) -> None:
        super().__init__(*rank_and_size())
        self._timeout = timeout
        self._roll_call_seconds = min(_ROLL_CALL_SECONDS, timeout / 5)
        self._lost: str | None = None
        self._group: Any = None
        if self.size > 1:
            limit = datetime.timedelta(seconds=timeout - self._roll_call_seconds)
            try:
                self._group = dist.new_group(backend="gloo", timeout=limit)
            except RuntimeError as error:
                raise RankLostError(f"Every rank must construct the Checkpointer, and not all did: {error}") from error

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            with contextlib.suppress(Exception):  # the user may have destroyed every group already
                dist.destroy_process_group(group)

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
        table = torch.zeros(self.size, len(ballot), dtype=torch.int64, device="cpu")
        table.numpy()[self.rank] = ballot
        with self._collective():
            work: Any = dist.all_reduce(table, group=self._group, async_op=True)

        def ballots() -> Sequence[Ballot]:
            with self._collective():
                work.wait()
            return table.tolist()

        return ballots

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
            absent = self._roll_call()
            who = f"Rank {some(absent)}" if absent else "A rank"
            self._lost = (
                f"{who} died, or did not answer within the timeout of {self._timeout:g} s. "
                "Committed checkpoints are unharmed; restart the job."
            )
            raise RankLostError(self._lost) from error

    def _roll_call(self) -> list[int]:
        """gloo does not say whom it waited for, so the ranks that saw the failure sign a list."""
        absent: list[int] = []

        def call() -> None:
            store = self._group.get_group_store().clone()
            store.append("dist_ckpt/present", f"{self.rank},")
            while time.monotonic() < deadline:
                present = {int(rank) for rank in store.get("dist_ckpt/present").split(b",")[:-1]}
                absent[:] = [rank for rank in range(self.size) if rank not in present]
                if len(absent) <= 1:
                    return
                time.sleep(self._roll_call_seconds / 20)

        deadline = time.monotonic() + 0.8 * self._roll_call_seconds
        wait([threads.start(call)], 0.8 * self._roll_call_seconds)  # the store's host may be the silent one
        return list(absent)
