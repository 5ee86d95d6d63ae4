"""Agreement between ranks, over a private gloo group. A failure anywhere becomes the same error everywhere."""

from __future__ import annotations

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from dist_ckpt import errors
from dist_ckpt.errors import CheckpointError, RankLostError, StepMismatchError, UsageError, some
from dist_ckpt.storage import threads

T = TypeVar("T")
R = TypeVar("R")

CALLS = ("save", "maybe_save", "restore", "milestone")
_ROLL_CALL_SECONDS = 2.0
# When ranks fail differently. Damage comes last, since it alone leads to a fallback.
_PRECEDENCE = {"PartialRestoreError": 0, "FencedError": 1, "CorruptCheckpointError": 3}


class _Failure(NamedTuple):
    kind: str
    message: str


class Ranks:
    """Each thread that runs collectives needs its own."""

    def __init__(self, timeout: float) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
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

    def agree(
        self,
        local: Callable[[], T],
        decide: Callable[[list[T]], R] = lambda _: None,  # type: ignore[assignment,return-value]
        *,
        slow: bool = False,
    ) -> R:
        """Run `local` on every rank, then `decide` on rank zero with their results, and give all ranks its answer.

        With `slow`, `local` may take longer than the timeout; it must then have deadlines of its own.
        """
        with self._heartbeat() if slow and self.size > 1 else contextlib.nullcontext():
            mine, cause = _attempt(local)
        gathered: list[Any] = [mine]
        if self.size > 1:
            gathered = [None] * self.size
            with self._collective():
                dist.gather_object(mine, gathered if self.rank == 0 else None, dst=0, group=self._group)
        answer: list[Any] = [None]
        if self.rank == 0:
            answer[0] = _merge(gathered) if self.size > 1 else mine if cause else None
            if answer[0] is None:
                answer[0], cause = _attempt(lambda: decide(gathered))
        if self.size > 1:
            with self._collective():
                dist.broadcast_object_list(answer, src=0, group=self._group)
        if isinstance(answer[0], _Failure):
            raise getattr(errors, answer[0].kind, CheckpointError)(answer[0].message) from cause
        return answer[0]  # type: ignore[no-any-return]

    def lead(self, action: Callable[[], R]) -> R:
        """Rank zero does something on storage, and all ranks get the outcome."""
        return self.agree(lambda: action() if self.rank == 0 else None, lambda results: results[0], slow=True)  # type: ignore[return-value]

    def vote(self, call: str, step: int, flags: int = 0) -> Callable[[], int]:
        """Start a vote without waiting. The returned function gives the flags that any rank raised.

        Every collective call of the library opens with a vote, so that ranks in different calls or at different
        steps find out, rather than exchange messages that do not match.
        """
        if self.size == 1:
            if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
                raise UsageError("This Checkpointer knows of no other rank. Construct it after init_process_group().")
            return lambda: flags
        table = torch.zeros(self.size, 3, dtype=torch.int64, device="cpu")
        rows = table.numpy()
        rows[self.rank] = CALLS.index(call), step, flags
        with self._collective():
            work = dist.all_reduce(table, group=self._group, async_op=True)

        def count() -> int:
            with self._collective():
                work.wait()  # type: ignore[union-attr]
            calls, steps, raised = rows.T.tolist()
            if len(set(calls)) > 1:
                raise UsageError(f"All ranks must make the same call: {by_rank([CALLS[c] + '()' for c in calls])}.")
            if len(set(steps)) > 1:
                raise StepMismatchError(
                    f"Ranks passed different steps to {call}(): {by_rank([f'step {s}' for s in steps])}. "
                    "Nothing was saved for them."
                )
            result = 0
            for value in set(raised):
                result |= value
            return result

        return count

    @contextlib.contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """While any rank is at work, all ranks meet often enough that only true silence times out."""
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


def by_rank(texts: Sequence[str]) -> str:
    """For example "step 3 on ranks 0, 2; step 4 on rank 1"."""
    return "; ".join(f"{text} on {ranks}" for text, ranks in _grouped(dict(enumerate(texts)))[:8])


def _grouped(texts: dict[int, str]) -> list[tuple[str, str]]:
    ranks: dict[str, list[int]] = {}
    for rank, text in texts.items():
        ranks.setdefault(text, []).append(rank)
    return [(text, f"rank{'s' * (len(group) > 1)} {some(group)}") for text, group in ranks.items()]


def _attempt(action: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return action(), None
    except CheckpointError as error:
        return _Failure(type(error).__name__, str(error)), error
    except Exception as error:
        return _Failure("CheckpointError", repr(error)), error


def _merge(results: Sequence[Any]) -> _Failure | None:
    failures = {rank: result for rank, result in enumerate(results) if isinstance(result, _Failure)}
    if not failures:
        return None
    kind = min((failure.kind for failure in failures.values()), key=lambda kind: _PRECEDENCE.get(kind, 2))
    groups = _grouped({rank: failure.message for rank, failure in failures.items()})
    rest = f" ({len(groups) - 3} more failures.)" if len(groups) > 3 else ""
    return _Failure(kind, " ".join(f"On {ranks}: {text}" for text, ranks in groups[:3]) + rest)
