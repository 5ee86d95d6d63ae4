"""Exit codes, as docs/commands.md lists them. Typer supplies the one for Ctrl-C."""

from __future__ import annotations

import enum

from dist_ckpt import errors


class Exit(enum.IntEnum):
    OK = 0
    FOUND = 1  # differences, or NaN and inf
    USAGE = 2
    NOT_FOUND = 3
    DAMAGED = 4
    STORAGE = 5
    FAILED = 6
    PIPE_CLOSED = 141  # as if by SIGPIPE


_CODES: tuple[tuple[type[Exception], Exit], ...] = (
    (errors.UsageError, Exit.USAGE),
    (errors.CheckpointNotFoundError, Exit.NOT_FOUND),
    (errors.CorruptCheckpointError, Exit.DAMAGED),
    (errors.StepMismatchError, Exit.DAMAGED),
    (errors.StorageError, Exit.STORAGE),
    (OSError, Exit.STORAGE),
)


def exit_for(error: BaseException) -> Exit:
    return next((code for kind, code in _CODES if isinstance(error, kind)), Exit.FAILED)
