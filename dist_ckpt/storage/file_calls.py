"""Calls on names in a filesystem that allow for being sent twice, and never take a failure for "absent"."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


def status(path: str, *, follow: bool = True) -> os.stat_result | None:
    """None if nothing is there. The tests in `os.path` would say that after any error."""
    try:
        return os.stat(path, follow_symlinks=follow)
    except (FileNotFoundError, NotADirectoryError):
        return None


def unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def make_folder(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)


@contextlib.contextmanager
def reading(path: str) -> Iterator[int]:
    try:
        fd = os.open(path, os.O_RDONLY)
    except NotADirectoryError as error:
        raise FileNotFoundError(path) from error
    try:
        yield fd
    finally:
        _abandon(fd)


@contextlib.contextmanager
def creating(path: str) -> Iterator[int]:
    """`path` is a new random name. NFS may report a failed write only when the file is closed."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:  # the request was sent twice
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666)
    try:
        yield fd
    except BaseException:
        _abandon(fd)
        raise
    os.close(fd)


def _abandon(fd: int) -> None:
    with contextlib.suppress(OSError):  # the descriptor is closed all the same
        os.close(fd)
