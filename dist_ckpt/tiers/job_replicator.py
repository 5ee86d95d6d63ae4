"""The leader's part of a job's backup."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from dist_ckpt.errors import DivergedError
from dist_ckpt.events import Reporter
from dist_ckpt.format.manifest import Summary, job_tag
from dist_ckpt.format.names import CheckpointId, receipt_name
from dist_ckpt.run import pins
from dist_ckpt.run.branch import Branch
from dist_ckpt.run.generations import check_fence
from dist_ckpt.run.lease import Lease
from dist_ckpt.run.places import outranks
from dist_ckpt.run.upkeep import apply_retention
from dist_ckpt.run.view import RunView
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.replicator import Replicator
from dist_ckpt.tiers.tier import Tier

_SHORTEST_POLL, _LONGEST_POLL = 0.05, 2.0
_PATIENCE = 10.0  # before rank zero copies the files of a rank that shows no progress


class JobReplicator(Replicator):
    """Until its generation is registered it only adds to the backup, as a command would, and deletes nothing."""

    def __init__(
        self,
        run: Tier,
        target: Tier,
        lease: Lease,
        branch: Branch,
        report: Reporter,
        size: int,
        is_stopped: Callable[[], bool],
    ) -> None:
        super().__init__(run.run, target, report)
        self.source_every = run.keep.every
        self.shared: set[CheckpointId] = set()  # those for which the other ranks are ready
        self._lease, self._branch, self._size, self._is_stopped = lease, branch, size, is_stopped
        self._registered: int | None = None  # the generation under which the target was last listed
        self._helped: set[int] = set()  # the ranks of the present checkpoint that others are to copy

    def advance(self, news: deque[Summary]) -> bool:
        """Take the job's new commits, and copy. False if that was cut short by a newer one."""
        self._refresh_target()
        # On a new branch, an older checkpoint may be the best or among the newest again.
        if self.source.is_stale or (news and news[-1].generation != self.source.newest.generation):
            self.source.refresh()
        while news:
            self.source.commit(news.popleft())
        ours = self.source.view()
        try:
            self.compare(ours, self.target.view())
        except DivergedError:
            if ours.tip and ours.tip.job == job_tag(self._lease.job_id):
                raise
            return True  # the restore has chosen between them, and the job's first commit will say so
        if not self.catch_up(lambda: bool(news)):
            return False
        for entry in self.source.view().entries:
            if entry.id != (ours.tip and ours.tip.id) and entry.id not in self._blocked:  # copied, or not wanted there
                self.source.drop(entry.id)
                self.shared.discard(entry.id)
        return True

    def compare(self, ours: RunView, theirs: RunView) -> bool:
        try:
            return super().compare(ours, theirs)
        except DivergedError:
            if self._registered is not None and outranks(ours, theirs, self.source.store, self.target.store):
                return True
            raise

    def tidy(self, spare: CheckpointId | None = None, *, is_full: bool = False) -> None:
        if self._registered is not None and not self._is_stopped():
            spared = [spare] if spare else []
            seen = self.source.view().line
            apply_retention(self.target, self.keep, self._report, self._registered, spared, is_full=is_full, seen=seen)

    def _refresh_target(self) -> None:
        lease, held = self._lease, self._lease.held
        if held is not None and not lease.is_registered and not lease.needs_renewal:
            tip = self.target.run.view().tip
            if tip is not None and not self._branch.line.has_seen(tip.id, tip.job):
                raise DivergedError(
                    f"The backup has {tip.folder.url}, which this job has not seen, so nothing is copied there. "
                    "The next restore chooses between the two histories, or asks you to."
                )
            lease.register()
        generation = held.generation if held and held == lease.held and lease.is_registered else None
        if self.target.is_stale or generation != self._registered:
            self._registered = None
            self.target.refresh()
            if generation is not None:
                check_fence(self.target.store, generation)  # after the listing: a successor's files are then not in it
            self._registered = generation

    def _check_target(self, checkpoint: Checkpoint) -> None:
        if self._registered is None:
            super()._check_target(checkpoint)
        elif not check_fence(self.target.store, self._lease.generation) and self._lease.is_registered:
            self._lease.register()
            self.forget_target()
        else:
            self._check_late_copies(checkpoint)

    def _check_late_copies(self, checkpoint: Checkpoint) -> None:
        """A copier of an earlier generation needs no claim, and may have added to the target since the takeover."""
        if self.target.newest.generation < checkpoint.summary.generation:
            self.target.is_stale = True
            self.compare(self._view_of(checkpoint), self.target.run.view())

    def _begin(self, checkpoint: Checkpoint, folder: Store) -> str:
        found, ranks = checkpoint.summary.id, range(checkpoint.summary.world_size)
        self._helped = set()
        if found in self.shared and self._size > 1:
            # A receipt shows that its rank has verified the files there, unless it is left from an earlier copy.
            present = folder.names()
            self._helped = {rank for rank in ranks if rank % self._size and receipt_name(rank) not in present}
        self.shared.discard(found)
        return pins.job_owner(self._lease.generation, job_tag(self._lease.job_id) if self._helped else "")

    def _copy_files(self, checkpoint: Checkpoint, folder: Store) -> int:
        runtime, helped = folder.runtime, self._helped
        started, own = (
            runtime.monotonic(),
            [rank for rank in range(checkpoint.summary.world_size) if rank not in helped],
        )
        copying.copy_ranks(checkpoint, folder, own, self.clone_rules, cancelled=self._is_stopped)
        if helped:
            self._await_others(checkpoint, folder, max(_PATIENCE, 2 * (runtime.monotonic() - started)))
            if late := copying.unvouched_ranks(checkpoint, folder, sorted(helped)):
                copying.copy_ranks(checkpoint, folder, late, self.clone_rules, cancelled=self._is_stopped)
        return checkpoint.summary.bytes

    def _await_others(self, checkpoint: Checkpoint, folder: Store, patience: float) -> None:
        """Until every rank's files are there, or stop arriving."""
        runtime, seen = folder.runtime, {}  # type: ignore[var-annotated]
        since, pause = runtime.monotonic(), _SHORTEST_POLL
        while copying.unfinished_ranks(checkpoint, visible := folder.sizes()) and not self._is_stopped():
            if visible != seen:
                seen, since = visible, runtime.monotonic()
            if runtime.monotonic() - since > patience:
                return
            runtime.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL)
