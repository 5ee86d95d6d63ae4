"""Agreement between ranks. A failure on any rank becomes the same error on all."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from dist_ckpt import errors
from dist_ckpt.errors import CheckpointError, RankLostError, StepMismatchError, UsageError, some

T = TypeVar("T")
R = TypeVar("R")

# When ranks fail differently. Damage comes last, since it alone leads to a fallback.
_PRECEDENCE = {"PartialRestoreError": 0, "FencedError": 1, "CorruptCheckpointError": 3}
# Failures that another rank's failure can bring about. Only those with the lowest number are reported.
_ECHOES = {"RelayConnectError": 1, "RelayError": 2}


class RelayError(CheckpointError):
    """A relay broke off."""


class RelayConnectError(RelayError):
    """The connection for a relay could not be made."""


class _Failure(NamedTuple):
    kind: str
    message: str
    is_full: bool = False


class Tally(NamedTuple):
    """The votes of a range of ranks. It is as small as one vote while they are in step."""

    runs: list[tuple[str, int, int]]  # a call, its step, and how many ranks in a row are there
    flags: int  # those that any of the ranks raised

    @staticmethod
    def of(call: str, step: int, flags: int = 0) -> Tally:
        return Tally([(call, step, 1)], flags)

    @staticmethod
    def join(tallies: Sequence[Tally]) -> Tally:
        """They must be in the order of their ranks."""
        runs: list[tuple[str, int, int]] = []
        flags = 0
        for tally in tallies:
            flags |= tally.flags
            for call, step, count in tally.runs:
                before = runs.pop()[2] if runs and runs[-1][:2] == (call, step) else 0
                runs.append((call, step, before + count))
        return Tally(runs, flags)


class Vote:
    """A vote that has been cast. Counting it waits for the other ranks."""

    def __init__(self, tally: Callable[[], Tally]) -> None:
        self._tally: Callable[[], Tally] | None = tally
        self._flags = 0

    def count(self) -> int:
        """The flags that any rank raised. An error is raised once, and leaves no flags."""
        tally, self._tally = self._tally, None
        if tally is not None:
            runs, flags = tally()
            if len(runs) > 1:
                raise _out_of_step([(call, step) for call, step, count in runs for _ in range(count)])
            self._flags = flags
        return self._flags


class Group(ABC):
    """Rank zero is the leader. Each thread that runs collectives needs a group of its own.

    Work that is `slow` may take longer than the timeout, and must then have deadlines of its own.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._last_vote: Vote | None = None

    def decide(self, judge: Callable[[list[T]], R], work: Callable[..., T], *arguments: Any, slow: bool = False) -> R:
        """All ranks do the work, the leader judges their results, and all get its answer."""
        mine, cause = self._attempt(slow, work, *arguments)

        def agree() -> Any:
            results = self._gather(mine) if self.size > 1 else [mine]
            answer, error = self._merge(results), cause
            if self.rank == 0 and answer is None:
                answer, error = self._attempt(False, judge, results)
            return self._announce(answer, error)

        # The user's code may have failed before a collective of its own, in which the others now wait for good.
        # The outcome is an error whatever they say. That is not so after damage, which may lead to a fallback.
        if cause is not None and self.size > 1 and not slow and mine.kind != "CorruptCheckpointError":
            earlier = self._agree_briefly(agree, f"failed: {mine.message}")
            raise _error_of(mine._replace(message=f"{earlier}On rank {self.rank}: {mine.message}")) from cause
        return agree()  # type: ignore[no-any-return]

    def gather(self, work: Callable[..., T], *arguments: Any, slow: bool = False) -> list[T]:
        """All ranks do the work. The leader gets their results, and the others an empty list."""
        results: list[T] = []
        self.decide(results.extend, work, *arguments, slow=slow)
        return results

    def on_leader(self, work: Callable[..., R], *arguments: Any, slow: bool = True) -> R:
        """The leader does the work, and all ranks get its result."""
        result, cause = self._attempt(slow, work if self.rank == 0 else _nothing, *arguments)
        return self._announce(self._merge([result]) or result, cause)  # type: ignore[no-any-return]

    def vote(self, call: str, step: int, flags: int = 0) -> Vote:
        """Cast a vote without waiting.

        Every collective call of the library opens with a vote, so that ranks in different calls or at different
        steps find out, rather than exchange messages that do not match. The call "repeat" is a `maybe_save` whose
        step has not advanced.
        """
        self.settle()
        self._last_vote = Vote(self._exchange(Tally.of(call, step, flags)))
        return self._last_vote

    def vote_to_close(self) -> None:
        """Find out if a rank is in another call. One that is late or gone is no reason not to close."""
        with contextlib.suppress(RankLostError):
            self.vote("close", 0).count()

    def settle(self) -> None:
        """Count the vote that is still open, as must happen before any other message is sent."""
        if self._last_vote is not None:
            self._last_vote.count()

    @abstractmethod
    def relay(self, outgoing: memoryview, to: int, incoming: memoryview, source: int) -> None:
        """Send bytes to one other rank while receiving bytes from one, without copies.

        Both sides know the sizes, and an empty view skips its half. Each rank named costs a connection, so name only
        a few. It sends nothing until both ranks have named this one in a relay, and waits no longer than the timeout.

        Call it in `slow` work, and let its errors through: if the work fails on any rank, all relays end, all ranks
        get that failure, and the group stays usable. Between two collectives, any failure ends the group, but the
        connections are kept for later relays.
        """

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _gather(self, value: Any) -> list[Any]:
        """Every rank's value on the leader, and nothing elsewhere."""

    @abstractmethod
    def _broadcast(self, value: Any) -> Any: ...

    @abstractmethod
    def _exchange(self, ballot: Tally) -> Callable[[], Tally]:
        """Start joining all ranks' ballots. The returned function waits for the result."""

    @abstractmethod
    def _patience(self) -> contextlib.AbstractContextManager[None]:
        """While any rank is in this block, only true silence times out. All ranks leave it together."""

    @abstractmethod
    def _end_relays(self) -> None:
        """This rank's work has failed, so nobody may wait for its relays."""

    def _agree_briefly(self, agree: Callable[[], object], note: str) -> str:
        """Run `agree`, which raises. If it takes long, this may leave a note for the other ranks instead.

        It then returns what another rank has noted before, if any, as that may be the cause of this rank's failure.
        """
        agree()
        return ""

    def _attempt(self, slow: bool, work: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
        self.settle()
        with self._patience() if slow and self.size > 1 else contextlib.nullcontext():
            try:
                return work(*arguments), None
            except Exception as error:
                self._end_relays()
                if isinstance(error, CheckpointError):
                    return _Failure(type(error).__name__, str(error), getattr(error, "is_full", False)), error
                return _Failure("CheckpointError", repr(error)), error

    def _announce(self, answer: Any, cause: Exception | None) -> Any:
        if self.size > 1:
            answer = self._broadcast(answer)
        if isinstance(answer, _Failure):
            raise _error_of(answer) from cause
        return answer

    def _merge(self, results: Sequence[Any]) -> _Failure | None:
        failures = {rank: result for rank, result in enumerate(results) if isinstance(result, _Failure)}
        if not failures or self.size == 1:
            return failures.get(0)
        first = min(_ECHOES.get(failure.kind, 0) for failure in failures.values())
        failures = {rank: failure for rank, failure in failures.items() if _ECHOES.get(failure.kind, 0) == first}
        kind = min((failure.kind for failure in failures.values()), key=lambda kind: _PRECEDENCE.get(kind, 2))
        groups = _grouped({rank: failure.message for rank, failure in failures.items()})
        rest = f" ({len(groups) - 3} more failures.)" if len(groups) > 3 else ""
        message = " ".join(f"On {ranks}: {text}" for text, ranks in groups[:3]) + rest
        return _Failure(kind, message, any(failure.is_full for failure in failures.values()))


def require_same(rule: str) -> Callable[[Sequence[str]], None]:
    """A judge that refuses ranks whose texts differ. `rule` completes "All ranks must"."""

    def judge(texts: Sequence[str]) -> None:
        if len(set(texts)) > 1:
            raise UsageError(f"All ranks must {rule}: {by_rank(texts)}.")

    return judge


def _out_of_step(ballots: Sequence[tuple[str, int]]) -> CheckpointError:
    names = [call.replace("repeat", "maybe_save") + "()" for call, _ in ballots]
    if len(set(names)) > 1:
        return UsageError(f"All ranks must make the same call: {by_rank(names)}.")
    texts = [f"step {step}" + " (no advance)" * (call == "repeat") for call, step in ballots]
    return StepMismatchError(
        f"Ranks passed different steps to {names[0]}: {by_rank(texts)}. Nothing was saved for them."
    )


def _error_of(failure: _Failure) -> Exception:
    error: Exception = getattr(errors, failure.kind, CheckpointError)(failure.message)
    if isinstance(error, errors.StorageError):
        error.is_full = failure.is_full
    return error


def _nothing(*arguments: object) -> None:
    pass


def by_rank(texts: Sequence[str]) -> str:
    """For example "step 3 on ranks 0, 2; step 4 on rank 1"."""
    return "; ".join(f"{text} on {ranks}" for text, ranks in _grouped(dict(enumerate(texts)))[:8])


def _grouped(texts: dict[int, str]) -> list[tuple[str, str]]:
    ranks: dict[str, list[int]] = {}
    for rank, text in texts.items():
        ranks.setdefault(text, []).append(rank)
    return [(text, f"rank{'s' * (len(group) > 1)} {some(group)}") for text, group in ranks.items()]
