"""Bringing one tier up to date with another, for a job's backup and for `dist-ckpt backup` alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from dist_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FormatVersionError,
    MissingFileError,
    StepMismatchError,
)
from dist_ckpt.events import Event
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.milestones import copy_milestones
from dist_ckpt.run.retention import Keep, surplus
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import ALL, RunView
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.tier import Tier


class Replicator(ABC):
    """Decides what to copy and in which order. A subclass says who moves the files, and who may delete."""

    def __init__(self, source: Run, target: Tier, report: Callable[[Event], object], *, recheck: bool = False) -> None:
        self.source, self.target, self.keep = source, target.run, target.keep
        self.failures: dict[CheckpointId, CheckpointError] = {}  # checkpoints that cannot be read at the source
        self.sound: set[CheckpointId] = set()  # verified at the target
        self.owner: str | None = None  # of the holds
        self._report, self._recheck = report, recheck
        self._milestones: set[str] = set()

    def catch_up(self, limit: CheckpointId | None = None) -> None:
        """Copy what the target lacks and would keep, newest first, up to `limit`."""
        tried = set(self.failures)
        while True:
            # Chosen afresh each time, so that a new commit goes first.
            waiting = [one for one in self._waiting() if one.id not in tried and (limit is None or one.id <= limit)]
            if waiting:
                tried.add(waiting[0].id)
                self._try(waiting[0])
            if limit is None or not waiting:  # a round beside a fast job may never end
                copy_milestones(self.source.store, self.target.store, self._milestones)
                copying.copy_pins(self.source.store, self.target)
                self._tidy({entry.id for entry in waiting[1:]})
            if not waiting:
                return

    def copy(self, checkpoint: Checkpoint, run: Run | None) -> None:
        """`run` is the checkpoint's run, if it has one."""
        summary, started = checkpoint.summary, self.target.runtime.monotonic()
        was_there = self.target.entry(summary.id).summary is not None
        with copying.copying(checkpoint, run.store if run else None, self.target.store, self.owner) as folder:
            size = self._copy_files(checkpoint, folder)
            copying.publish_copy(checkpoint, folder)
        self.sound.add(summary.id)
        if size or not was_there:
            self._report(Event("backed_up", summary.step, folder.url, size, self.target.runtime.monotonic() - started))

    @abstractmethod
    def _copy_files(self, checkpoint: Checkpoint, folder: Store) -> int:
        """Fill the folder with all but the manifest, and return the bytes to report."""

    @abstractmethod
    def _tidy(self, waiting: set[CheckpointId]) -> None:
        """Apply the target's retention. Folders that are `waiting` are copies to be continued."""

    def _waiting(self) -> list[Entry]:
        ours, theirs = self.source.view(ALL), self.target.view(ALL)
        pinned = pins.Marks(self.source.store).pinned
        keep, extra = self.keep, 0
        while True:
            missing = self._missing(ours, theirs, keep, pinned)
            # A checkpoint that could not be copied must not take a sound one's place among the last.
            failed = sum(entry.summary is not None and entry.id in self.failures for entry in missing)
            if self.keep.last is None or failed <= extra:
                break
            keep, extra = Keep(self.keep.last + failed, keep.every), failed
        if self.failures:
            # Nor may its absence make an abandoned checkpoint the target's latest.
            newest = theirs.commits[0].id if theirs.commits else None
            missing = [entry for entry in missing if entry.id in ours.line or (newest and newest >= entry.id)]
        if self._recheck:
            there = {entry.id for entry in theirs.commits if entry.summary} - self.sound
            missing += [entry for entry in ours.commits if entry.summary and entry.id in there]
        return missing

    def _missing(self, ours: RunView, theirs: RunView, keep: Keep, pinned: set[CheckpointId]) -> list[Entry]:
        both, there = ours.with_backup(theirs), {entry.id: entry for entry in theirs.commits}
        commits = list({entry.id: entry for entry in reversed(both.commits)}.values())[::-1]
        unwanted = {entry.id for entry in surplus(commits, both.line, keep)} - pinned
        missing = []
        for entry in ours.commits:
            copy = there.get(entry.id)
            if copy and entry.summary and copy.summary and copy.summary != entry.summary:
                raise copying.two_jobs(self.source.store, self.target.store, entry.id.generation)
            if entry.id not in unwanted and (copy is None or (entry.summary and copy.is_damaged)):
                missing.append(entry)
        return missing

    def _try(self, entry: Entry) -> None:
        try:
            self.copy(entry.open(), self.source)
        except (MissingFileError, CheckpointNotFoundError):
            self.source.forget(entry.id)  # retention came first
        except (CorruptCheckpointError, StepMismatchError, FormatVersionError) as error:
            self.source.forget(entry.id)
            if not is_deleted(entry.folder):
                self.failures[entry.id] = error
                self._report(Event("backup_failed", entry.id.step, entry.folder.url, detail=str(error)))
