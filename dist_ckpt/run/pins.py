"""Pins, and the short-lived marks that let pinning, copying and deleting run side by side.

Each party writes its own mark and then looks for the other's, so at least one of two rivals sees the other.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from dist_ckpt.errors import CheckpointNotFoundError, StorageError
from dist_ckpt.format.names import MANIFEST, PINS, CheckpointId
from dist_ckpt.run.entry import Entry
from dist_ckpt.storage import Store

_MARK_SECONDS = 900
_DELETION_PAUSES = (0, 0.05, 0.2, 1.0, 3.0)
_MARK = re.compile(r"(.+)\.(hold|deleting)-([0-9]{1,12})-(\w+)")
_JOB_OWNER = re.compile(r"g([0-9]+)(j\w+)?")


class Mark(NamedTuple):
    name: str
    id: CheckpointId
    kind: str
    expired: bool
    owner: str


class Marks:
    """One listing of `pins/`."""

    def __init__(self, run: Store) -> None:
        self._run, names = run, run.names(PINS)
        self.pinned = {found for found in map(CheckpointId.parse, names) if found}
        self.timed = [
            Mark(match[0], found, match[2], int(match[3]) < run.runtime.time(), match[4])
            for match in map(_MARK.fullmatch, names)
            if match and (found := CheckpointId.parse(match[1]))
        ]

    def marked(self, kind: str, job: str = "") -> set[CheckpointId]:
        return {mark.id for mark in self.timed if mark.kind == kind and mark.owner.endswith(job) and not mark.expired}

    def is_held_by_job(self, found: CheckpointId) -> bool:
        return any(mark.id == found and not mark.expired and _JOB_OWNER.fullmatch(mark.owner) for mark in self.timed)

    def protect(self, entry: Entry, *, is_full: bool = False) -> bool:
        """On a full store, an unfinished copy gives way. Its copier looks for a deletion before it trusts it."""
        return entry.id in self.pinned or (entry.id in self.marked("hold") and (entry.committed or not is_full))

    def drop_dead(self, generation: int = 0) -> None:
        """Remove expired marks, and the holds of the jobs before `generation`."""
        for mark in list(self.timed):
            of_job = _JOB_OWNER.fullmatch(mark.owner)
            if mark.expired or (mark.kind == "hold" and of_job and int(of_job[1]) < generation):
                self._run.delete(f"{PINS}/{mark.name}")
                self.timed.remove(mark)


def job_owner(generation: int, job: str) -> str:
    """With `job`, the hold asks that job's other ranks to copy their files."""
    return f"g{generation}j{job}" if job else f"g{generation}"


def pin(run: Store, found: CheckpointId) -> None:
    run.put(f"{PINS}/{found.folder}", b"")
    for pause in _DELETION_PAUSES:  # a deletion that is under way either ends, or sees the pin and gives up
        run.runtime.sleep(pause)
        is_doubtful = found in Marks(run).marked("deleting")
        if MANIFEST not in run.names(found.folder):
            unpin(run, found)
            raise CheckpointNotFoundError(f"{run.url_of(found.folder)} has been deleted.")
        if not is_doubtful:
            return
    raise StorageError(
        f"{run.url_of(found.folder)} has its pin, but a deletion that began earlier may still remove it. "
        f"Pin it again in {_MARK_SECONDS // 60} minutes to be sure."
    )


def unpin(run: Store, found: CheckpointId) -> None:
    run.delete(f"{PINS}/{found.folder}")


def require_present(run: Store, found: CheckpointId) -> None:
    """After a hold is written: check that it came in time."""
    if found in Marks(run).marked("deleting") or MANIFEST not in run.names(found.folder):
        raise CheckpointNotFoundError(f"{run.url_of(found.folder)} has been deleted, or is being deleted now.")


@contextlib.contextmanager
def marking(run: Store, found: CheckpointId, kind: str, owner: str | None = None) -> Iterator[None]:
    """Mark a checkpoint for as long as the block runs. The mark of a killed process expires by itself."""
    runtime = run.runtime
    owner = owner or runtime.token(4)
    finished, paths = runtime.latch(), []

    def write() -> None:
        paths.append(f"{PINS}/{found.folder}.{kind}-{int(runtime.time()) + _MARK_SECONDS}-{owner}")
        run.put(paths[-1], b"")

    def remove(old: list[str]) -> None:
        for path in old:
            with contextlib.suppress(StorageError):
                run.delete(path)

    def renew() -> None:
        while not finished.wait(_MARK_SECONDS / 3):
            with contextlib.suppress(StorageError):
                write()
                remove(paths[-2:] if finished.is_set() else paths[-2:-1])

    is_left = False
    try:
        write()
        runtime.spawn(renew, "mark")
        try:
            yield
        except StorageError:
            is_left = kind == "deleting"  # a request that failed may still take effect
            raise
    finally:
        finished.set()
        if not is_left:
            remove(paths[-2:])
