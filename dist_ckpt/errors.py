"""Every error the library raises. Each holds one message, so that it can cross ranks as plain data."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

EXIT_PREEMPTED = 75  # EX_TEMPFAIL


class CheckpointError(Exception):
    """Base of the library's errors."""


class UsageError(CheckpointError, ValueError):
    """An argument or a sequence of calls that cannot work."""


class CheckpointNotFoundError(CheckpointError):
    """The run has no checkpoint that answers the request."""


class CorruptCheckpointError(CheckpointError):
    """Stored bytes are missing, damaged or belong to another checkpoint."""


class FormatVersionError(CheckpointError):
    """The checkpoint was written by a newer release."""


class StateMismatchError(CheckpointError):
    """The checkpoint does not fit the live objects, or replicas differ between ranks."""


class StepMismatchError(CheckpointError):
    """Ranks, or the parts of a checkpoint, disagree about the step."""


class UnsupportedStateError(CheckpointError):
    """The state holds something that could not be restored, so it is not saved."""


class PartialRestoreError(CheckpointError):
    """A restore failed after live objects had begun to change."""


class FencedError(CheckpointError):
    """A newer job has taken over the run."""


class StorageError(CheckpointError):
    """The store refused a request or did not answer in time."""


class MissingFileError(StorageError):
    """The store answered that a file does not exist."""


class RankLostError(CheckpointError):
    """A rank died or stayed silent for the whole timeout."""


class Preempted(SystemExit):
    """The job was asked to stop and `step` is committed. Uncaught, it ends the process with code 75."""

    def __init__(self, step: int) -> None:
        super().__init__(EXIT_PREEMPTED)
        self.step = step


def some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items as text, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def require_int(name: str, value: object, minimum: int) -> int:
    """Accept what can index a list (NumPy and torch integers too), except bool."""
    try:
        number: int = value.__index__()  # type: ignore[attr-defined]
    except (AttributeError, TypeError):
        number = minimum - 1
    if isinstance(value, bool) or not minimum <= number < 2**62:
        raise UsageError(f"{name} must be an integer from {minimum} to 2**62, not {value!r}.")
    return number


def require_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1e9:
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)
