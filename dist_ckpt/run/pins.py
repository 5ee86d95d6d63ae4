"""Pins, and the short-lived marks that let pinning, copying and deleting run side by side.

Each party writes its own mark and then looks for the other's, so at least one of two rivals sees the other.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from dist_ckpt.errors import CheckpointNotFoundError, StorageError
from dist_ckpt.format.names import MANIFEST, PINS, CheckpointId
from dist_ckpt.storage import Store

_MARK_SECONDS = 900
_MARK = re.compile(r"(.+)\.(hold|deleting)-([0-9]{1,12})-(\w+)")


class Mark(NamedTuple):
    name: str
    id: CheckpointId
    kind: str
    expired: bool
    owner: str


class Marks:
    """One listing of `pins/`."""

    def __init__(self, run: Store) -> None:
        names = run.names(PINS)
        self.pinned = {found for found in map(CheckpointId.parse, names) if found}
        self.timed = [
            Mark(match[0], found, match[2], int(match[3]) < run.runtime.time(), match[4])
            for match in map(_MARK.fullmatch, names)
            if match and (found := CheckpointId.parse(match[1]))
        ]

    def marked(self, kind: str, owner: str | None = None) -> set[CheckpointId]:
        return {
            mark.id for mark in self.timed if mark.kind == kind and owner in (None, mark.owner) and not mark.expired
        }

    @property
    def protected(self) -> set[CheckpointId]:
        return self.pinned | self.marked("hold")


def job_owner(generation: int) -> str:
    return f"g{generation}"


def pin(run: Store, found: CheckpointId) -> None:
    if found in Marks(run).pinned:
        return
    run.put(f"{PINS}/{found.folder}", b"")
    try:
        require_present(run, found)
    except CheckpointNotFoundError:
        unpin(run, found)
        raise


def unpin(run: Store, found: CheckpointId) -> None:
    run.delete(f"{PINS}/{found.folder}")


def require_present(run: Store, found: CheckpointId) -> None:
    """After a pin or a hold is written: check that it came in time."""
    if found in Marks(run).marked("deleting") or MANIFEST not in run.names(found.folder):
        raise CheckpointNotFoundError(f"{run.url_of(found.folder)} has been deleted, or is being deleted now.")


@contextlib.contextmanager
def marking(run: Store, found: CheckpointId, kind: str, owner: str | None = None) -> Iterator[None]:
    """Mark a checkpoint for as long as the block runs. The mark of a killed process expires by itself."""
    runtime = run.runtime
    owner = owner or runtime.token(4)
    finished, removed = runtime.latch(), runtime.latch()

    def write() -> str:
        path = f"{PINS}/{found.folder}.{kind}-{int(runtime.time()) + _MARK_SECONDS}-{owner}"
        run.put(path, b"")
        return path

    def renew(path: str) -> None:
        try:
            while not finished.wait(_MARK_SECONDS / 3):
                with contextlib.suppress(StorageError):
                    old, path = path, write()
                    run.delete(old)
            with contextlib.suppress(StorageError):
                run.delete(path)
        finally:
            removed.set()

    runtime.spawn(functools.partial(renew, write()), "mark")
    try:
        yield
    finally:
        finished.set()
        removed.wait()


def drop_dead_marks(run: Store, marks: Marks, generation: int | None) -> None:
    """Remove expired marks, and those of the jobs before `generation`."""
    for mark in marks.timed:
        of_job = re.fullmatch(r"g([0-9]+)", mark.owner)
        if mark.expired or (of_job and generation and int(of_job[1]) < generation):
            run.delete(f"{PINS}/{mark.name}")
