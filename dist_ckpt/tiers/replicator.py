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
from dist_ckpt.events import Event, log
from dist_ckpt.format.claim import Claim
from dist_ckpt.format.names import PINS, CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.cloning import CloneRules
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.generations import note_commit, stake
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.run.milestones import copy_milestones
from dist_ckpt.run.places import diverged, has_seen, may_supersede, require_same_run
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import RunView
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.backlog import Backlog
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
        self._blocked: set[CheckpointId] = set()  # whose folders at the target hold another history's checkpoints
        self.source_every: int | None = None  # the source's `keep_every`, if it is known

    @property
    def clone_rules(self) -> CloneRules:
        return CloneRules.of_copy(self.keep, self.source_every)

    def compare(self, ours: RunView, theirs: RunView) -> bool:
        """Whether the source's history leads. False if the target's does, and `DivergedError` if neither."""
        require_same_run(ours, theirs)
        if theirs.tip is None or may_supersede(ours, theirs.tip):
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
                    if is_copied and not self.source.is_stale:
                        self._copy_one_that_lasts(tried)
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
        target.commit(summary, len(checkpoint.manifest_bytes))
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
            entry = source.run.entry(found) if source.has_commit(found) else source.reread(found)
            if target.has_commit(found) and entry.job in ("", target.run.entry(found).job):
                target.store.put(f"{PINS}/{found.folder}", b"")

    def forget_target(self) -> None:
        """Someone has emptied it."""
        self.source.is_stale = self.target.is_stale = True
        self._staked, self._milestones, self._has_noted_commit = set(), set(), False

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
            theirs, ours = self.target.run.view(), self._view_of(checkpoint)
            if theirs.tip and theirs.tip.id < checkpoint.summary.id and not may_supersede(ours, theirs.tip):
                raise diverged(ours, theirs)

    def _view_of(self, checkpoint: Checkpoint) -> RunView:
        """The source as it was when that was its newest."""
        return RunView(self.source.run.url, self.source.view().ids, [Entry.of(checkpoint)])

    def _is_behind_target(self, found: CheckpointId) -> bool:
        return found <= self.target.newest

    def _fill_and_publish(self, checkpoint: Checkpoint, run: Store | None) -> int:
        summary, store = checkpoint.summary, self.target.store
        if not self._has_noted_commit:  # before the claim, which alone would let a job start afresh there
            note_commit(store)
            self._has_noted_commit = True
        self._stake(checkpoint)
        if self.keep.last is not None or not self._is_behind_target(summary.id):
            self.tidy(summary.id)  # the room that this copy needs
        self.target.begin(summary.id)
        folder = store.child(summary.id.folder)
        with copying.holding(summary.id, run, store, self._begin(checkpoint, folder)):
            size = self._copy_files(checkpoint, folder)
            self._check_target(checkpoint)
            copying.publish_copy(checkpoint, folder)
        return size

    def _stake(self, checkpoint: Checkpoint) -> None:
        summary, store = checkpoint.summary, self.target.store
        claim = Claim(summary.job_id, summary.run_id, summary.lineage, summary.ancestry)
        if summary.generation in self._staked or stake(store, summary.generation, claim):
            self._staked.add(summary.generation)
        elif summary.generation >= self.target.newest.generation:  # the other job may still be writing there
            raise DivergedError(
                f"Generation {summary.generation} is one job's in {checkpoint.url} and another's in {store.url}, "
                "so the two would share folder names. Its checkpoints are copied once the job has been restarted "
                "with that backup_to, and has saved."
            )

    def _backlog(self) -> Backlog:
        ours, theirs = self.source.view(), self.target.view()
        return Backlog(ours, theirs, leads=self.compare(ours, theirs), pinned=self._pinned, failed=self.failures)

    def _copy_one_that_lasts(self, tried: set[CheckpointId]) -> None:
        """A slow copy is always outdated when it ends, and must still get round to the best and the like."""
        lasting = self._backlog().lasting(self.keep.every or self.source_every)
        for entry in [entry for entry in lasting if entry.id not in tried and self._is_behind_target(entry.id)][:1]:
            self._try(entry)

    def _waiting(self) -> list[Entry]:
        """Newest first."""
        backlog = self._backlog()
        for blocker in backlog.blockers:
            if blocker.id not in self._blocked:
                log.warning(
                    "Step %d is not copied while %s holds a checkpoint of another history. Retention or "
                    "`dist-ckpt prune` removes that in time.",
                    blocker.id.step,
                    blocker.folder.url,
                )
        self._blocked = {blocker.id for blocker in backlog.blockers}
        unchecked = [entry for entry in backlog.copied if self._recheck and entry.id not in self.target.firm]
        return backlog.wanted(self.keep) + unchecked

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
                self._give_up(entry, error)
        except StorageError as error:
            if not (self._is_behind_target(entry.id) and copying.is_withheld(entry.folder)):
                raise
            self._give_up(entry, error)
        else:
            return True
        return False

    def _give_up(self, entry: Entry, error: CheckpointError) -> None:
        self.failures[entry.id] = error
        self._report(Event("backup_failed", entry.id.step, entry.folder.url, detail=str(error)))
