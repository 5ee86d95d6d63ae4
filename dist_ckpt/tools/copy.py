"""`dist-ckpt backup`: one process copies a run, or one checkpoint, into another run."""

from __future__ import annotations

import functools
from collections.abc import Callable

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, MissingFileError, StorageError, UsageError
from dist_ckpt.events import Event, Meter, log
from dist_ckpt.format.names import CheckpointId, is_own_file
from dist_ckpt.run import pins
from dist_ckpt.run.deletion import delete_all
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.run.places import diverged, may_supersede, require_two_places
from dist_ckpt.run.prune import require_sound
from dist_ckpt.run.retention import Keep, leftovers, surplus
from dist_ckpt.run.run import MAX_LISTINGS, Run
from dist_ckpt.run.search import OvertakenError, with_checkpoint
from dist_ckpt.run.view import RunView, Which
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.storage.local import final_name
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.mending import mend_links
from dist_ckpt.tiers.replicator import Replicator
from dist_ckpt.tiers.tier import Tier


class CopyCommand(Replicator):
    """Reports "backed_up", "backup_failed" (a checkpoint that cannot be read) and "deleted" (at the target)."""

    def __init__(
        self,
        source: Run,
        target: Run,
        keep: Keep,
        report: Callable[[Event], object],
        meter: Meter,
        *,
        workers: int,
        recheck: bool = False,
    ) -> None:
        if target.is_one_checkpoint():
            raise UsageError(f"{target.url} is one checkpoint, and is never written to. Copy to a run's folder.")
        require_two_places(source.store, target.store)
        super().__init__(source, Tier(target, keep), report, recheck=recheck)
        self._meter, self._workers = meter, workers
        self._may_delete = False
        self._mended: set[CheckpointId] = set()

    def copy_once(self, which: Which | None = None) -> None:
        """Copy one checkpoint, or by default all that the source has now."""
        run = self.source.run
        if which is not None or run.is_one_checkpoint():
            with_checkpoint(run, "latest" if which is None else which, self._copy_chosen)
            self.tidy()
            self._mend_links()
            return
        for _ in range(MAX_LISTINGS):
            # A job that saves faster than this copies must not keep it going for ever: newer commits are left.
            if not self._refresh().commits:
                raise run.no_checkpoint()
            if self.catch_up():
                self.copy_milestones()
                self._mend_links()
                return
        raise run.outrun()

    def follow(self, interval: float) -> None:
        """Mirror a live run until interrupted. Only the first round fails when a store does."""
        run = self.source.run
        if run.is_one_checkpoint():
            raise UsageError(f"{run.url} is one checkpoint, which never changes. Follow the run's folder.")
        if not run.ids():
            log.warning("There is no checkpoint in %s yet. Waiting for one.", run.url)
        self._follow_once(interval)
        while True:
            run.runtime.sleep(interval)
            try:
                self._follow_once(interval)
            except (StorageError, CorruptCheckpointError) as error:
                log.warning("%s Trying again in %g s.", error, interval)

    def tidy(self, spare: CheckpointId | None = None, *, is_full: bool = False) -> None:
        target, view = self.target, self.target.view()
        doomed = surplus(view, self.keep, is_full=is_full) if self._may_delete else []
        # The generation of what is being copied has its fence there, so nothing before it is still being saved.
        if self._may_delete and (spare is None or spare.generation in self._staked):
            bound = spare or target.newest
            doomed += [one for one in leftovers(view, bound.generation) if one.id < bound]
        marks = pins.Marks(target.store) if doomed else None
        doomed = [one for one in doomed if marks and one.id != spare and not marks.protect(one, is_full=is_full)]
        if any(entry.committed for entry in doomed):
            try:
                require_sound(target, view.commits[0], self._meter)
            except (CorruptCheckpointError, MissingFileError) as error:
                if spare is None and isinstance(error, CorruptCheckpointError):
                    raise
                doomed = [entry for entry in doomed if not entry.committed]
        for failure in delete_all(target, sorted(doomed, key=lambda entry: entry.id), self._report, is_full=is_full):
            raise failure

    def _refresh(self) -> RunView:
        theirs = self.target.refresh()  # first: what a live job has copied there is then known at the source
        ours = self.source.refresh()
        self._may_delete = self.compare(ours, theirs)
        return ours

    def _follow_once(self, interval: float) -> None:
        """It looks for a newer checkpoint after each `interval` of copying."""
        clock, is_done = self.source.run.runtime.monotonic, False
        while not is_done:
            self._refresh()
            is_done = self.catch_up(functools.partial(lambda deadline: clock() > deadline, clock() + interval))
            self.copy_milestones()
        self._mend_links()

    def _mend_links(self) -> None:
        """Damage to a shared file is also in checkpoints that only the target still has."""
        if self._recheck:
            mend_links(self.target, self.clone_rules, self._mended, self._report)

    def _copy_chosen(self, checkpoint: Checkpoint) -> None:
        summary, theirs = checkpoint.summary, self.target.refresh()
        around = Run(checkpoint.folder).around()
        run = around[0] if around and around[1] == summary.id else None
        chosen = RunView(checkpoint.url, run.ids() if run else [], [Entry.of(checkpoint)])
        # An old checkpoint is compared by way of its run's latest, which knows more.
        self._may_delete = self.compare(run.view() if run else chosen, theirs)
        there = next((entry for entry in theirs.commits if entry.id == summary.id), None)
        if there and there.summary and there.summary != summary:
            raise diverged(chosen, theirs)
        if theirs.tip and theirs.tip.id < summary.id and not may_supersede(chosen, theirs.tip):
            raise diverged(chosen, theirs)
        if run is not None:
            self.source = Ledger(run)
            self.read_pins()
        if there is None or there.summary is None or self._recheck:
            try:
                self.copy(checkpoint, run.store if run else None)
            except CheckpointNotFoundError as error:  # retention came before the hold
                raise OvertakenError(str(error)) from error

    def _copy_files(self, checkpoint: Checkpoint, folder: Store) -> int:
        summary = checkpoint.summary
        unfinished = [name for name in folder.names() if is_own_file(name) and final_name(name) != name]
        if unfinished and not pins.Marks(self.target.store).is_held_by_job(summary.id):
            folder.delete_many(unfinished)  # of a copy that was killed
        with self._meter(f"Copying step {summary.step}", summary.bytes) as progress:
            ranks = range(summary.world_size)
            return copying.copy_ranks(
                checkpoint, folder, ranks, self.clone_rules, workers=self._workers, progress=progress
            )
