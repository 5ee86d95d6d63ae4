"""Bringing one tier up to date with another, for a job's backup and for `dist-ckpt backup` alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from dist_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    DivergedError,
    FormatVersionError,
    MissingFileError,
    StepMismatchError,
    StorageError,
)
from dist_ckpt.events import Event
from dist_ckpt.format.claim import Claim
from dist_ckpt.format.names import PINS, CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.generations import note_commit, stake
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.run.milestones import copy_milestones
from dist_ckpt.run.places import diverged, has_seen, require_same_run
from dist_ckpt.run.retention import surplus
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import RunView
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.tier import Tier


class Replicator(ABC):
    """Decides what to copy and in which order. A subclass says who moves the files, and who may delete."""

    def __init__(self, source: Run, target: Tier, report: Callable[[Event], object], *, recheck: bool = False) -> None:
        self.source, self.target, self.keep = Ledger(source), Ledger(target.run), target.keep
        self.failures: dict[CheckpointId, CheckpointError] = {}  # checkpoints that no further try would copy
        self._report, self._recheck = report, recheck
        self._staked: set[int] = set()  # generations whose claims are at the target
        self._has_noted_commit = False
        self._pinned: set[CheckpointId] = set()  # at the source
        self._milestones: set[str] = set()

    def compare(self, ours: RunView, theirs: RunView) -> bool:
        """Whether the source's history leads. False if the target's does, and `DivergedError` if neither."""
        require_same_run(ours, theirs)
        if theirs.tip is None or has_seen(ours, theirs.tip):
            return True
        if ours.tip is None or has_seen(theirs, ours.tip):
            return False
        raise diverged(ours, theirs)

    def catch_up(self, is_outdated: Callable[[], bool] = lambda: False) -> bool:
        """Copy what the target lacks and would keep, newest first. False if it stopped to look at the source again.

        One checkpoint that a store refuses does not hold up the others. Its error is raised at the end.
        """
        self.read_pins()
        tried, refusal = set(self.failures), None
        while waiting := [entry for entry in self._waiting() if entry.id not in tried]:
            for entry in waiting:
                tried.add(entry.id)
                try:
                    is_copied = self._try(entry)
                except StorageError as error:
                    # An older one must not become the target's latest. After two errors, the store is at fault.
                    if refusal is not None or not self._is_behind_target(entry.id):
                        raise
                    refusal, is_copied = error, False
                if refusal is None and (self.source.is_stale or is_outdated()):
                    return False
                if not is_copied:  # another may take its place among those to keep
                    break
        if refusal is not None:
            raise refusal
        self.tidy()
        return True

    def copy(self, checkpoint: Checkpoint, run: Store | None) -> None:
        """`run` is the checkpoint's run, if it has one."""
        summary, target, runtime = checkpoint.summary, self.target, self.target.store.runtime
        started, was_there = runtime.monotonic(), target.has_commit(summary.id)
        try:
            size = self._fill_and_publish(checkpoint, run)
        except StorageError as error:
            if not error.is_full:
                raise
            target.refresh()
            self._check_target(checkpoint)
            self.tidy(summary.id, is_full=True)
            size = self._fill_and_publish(checkpoint, run)
        target.commit(summary)
        target.firm.add(summary.id)
        if summary.id in self._pinned:
            target.store.put(f"{PINS}/{summary.id.folder}", b"")
        if size or not was_there:
            url = target.store.url_of(summary.id.folder)
            self._report(Event("backed_up", summary.step, url, size, runtime.monotonic() - started))

    def read_pins(self) -> None:
        """Bring along the pins of what the target has already."""
        source, target = self.source, self.target
        self._pinned = pins.Marks(source.store).pinned
        for found in sorted(self._pinned - pins.Marks(target.store).pinned if self._pinned else ()):
            if target.has_commit(found):
                target.store.put(f"{PINS}/{found.folder}", b"")
            elif not source.has_commit(found):
                source.reread(found)

    def copy_milestones(self) -> None:
        copy_milestones(self.source.store, self.target.store, self._milestones)

    @abstractmethod
    def tidy(self, spare: CheckpointId | None = None, *, is_full: bool = False) -> None:
        """Apply the target's retention, if this replicator may. `spare` is about to be copied."""

    @abstractmethod
    def _copy_files(self, checkpoint: Checkpoint, folder: Store) -> int:
        """Fill the folder with all but the manifest, verified there, and return the bytes to report."""

    def _begin(self, checkpoint: Checkpoint, folder: Store) -> str | None:
        """Returns the owner of this copy's holds."""
        return None

    def _check_target(self, checkpoint: Checkpoint) -> None:
        """Just before a copy becomes the target's latest: refuse if the target has moved on."""
        if not self._is_behind_target(checkpoint.summary.id):
            theirs, ours = (
                self.target.run.view(),
                RunView(self.source.run.url, self.source.view().ids, [Entry.of(checkpoint)]),
            )
            if theirs.tip and theirs.tip.id < checkpoint.summary.id and not has_seen(ours, theirs.tip):
                raise diverged(ours, theirs)

    def _is_behind_target(self, found: CheckpointId) -> bool:
        return found <= self.target.newest

    def _fill_and_publish(self, checkpoint: Checkpoint, run: Store | None) -> int:
        summary, store = checkpoint.summary, self.target.store
        if summary.generation not in self._staked:
            if not stake(
                store, summary.generation, Claim(summary.job_id, summary.run_id, summary.lineage, summary.ancestry)
            ):
                raise DivergedError(
                    f"Generation {summary.generation} is one job's in {checkpoint.url} and another's in {store.url}, "
                    "so its checkpoints are not copied: the two would share folder names. Later generations are."
                )
            self._staked.add(summary.generation)
        if not self._has_noted_commit:
            note_commit(store)
            self._has_noted_commit = True
        if self.keep.last is not None or not self._is_behind_target(summary.id):
            self.tidy(summary.id)  # the room that this copy needs
        self.target.begin(summary.id)
        folder = store.child(summary.id.folder)
        with copying.holding(summary.id, run, store, self._begin(checkpoint, folder)):
            size = self._copy_files(checkpoint, folder)
            self._check_target(checkpoint)
            copying.publish_copy(checkpoint, folder)
        return size

    def _waiting(self) -> list[Entry]:
        """Newest first."""
        ours, theirs = self.source.view(), self.target.view()
        there = {entry.id: entry for entry in theirs.commits}
        missing = [one for one in ours.commits if one.id not in there or (one.summary and there[one.id].is_damaged)]
        leads = self.compare(ours, theirs)
        # A checkpoint that could not be copied must not take a sound one's place among those to keep.
        entries = {**there, **{entry.id: entry for entry in missing if entry.id not in self.failures}}
        both = RunView(theirs.url, [], [entries[found] for found in sorted(entries, reverse=True)])
        both.line = ours.line if leads and ours.tip else theirs.line
        unwanted = {entry.id for entry in surplus(both, self.keep)} - self._pinned
        missing = [entry for entry in missing if entry.id not in unwanted]
        if ours.tip and ours.tip.id in self.failures:
            # Nor may its absence make the target's latest one that is abandoned, or that has not seen the one there.
            tip = theirs.tip
            missing = [
                entry
                for entry in missing
                if (tip and entry.id < tip.id)
                or (entry in ours.current and (tip is None or entry.line.has_seen(tip.id, tip.job)))
            ]
        if self._recheck:
            missing += [
                one for one in ours.commits if one.summary and one.id in there and one.id not in self.target.firm
            ]
        return missing

    def _try(self, entry: Entry) -> bool:
        """False if it could not be copied."""
        source = self.source
        try:
            self.copy(source.run.entry(entry.id).open(), source.store)
        except (
            MissingFileError,
            CheckpointNotFoundError,
            CorruptCheckpointError,
            StepMismatchError,
            FormatVersionError,
            DivergedError,
        ) as error:
            if isinstance(error, DivergedError) and entry.id.generation in self._staked:
                raise
            if isinstance(error, MissingFileError | CheckpointNotFoundError) or is_deleted(entry.folder):
                source.is_stale |= entry.id == source.newest  # retention came first
                source.drop(entry.id)
            else:
                self.failures[entry.id] = error
                self._report(Event("backup_failed", entry.id.step, entry.folder.url, detail=str(error)))
        else:
            return True
        return False
