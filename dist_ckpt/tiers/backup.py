"""A job's background backup.

Rank zero chooses a checkpoint and puts a hold on it; the other ranks see the hold and copy their own files. They
meet only on storage, so a slow backup cannot hold up a collective.
"""

from __future__ import annotations

import collections
from abc import ABC, abstractmethod

from dist_ckpt.errors import FencedError, UsageError
from dist_ckpt.events import Event, Reporter, log
from dist_ckpt.format.manifest import Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.branch import Branch
from dist_ckpt.run.cloning import CloneRules
from dist_ckpt.run.lease import Lease
from dist_ckpt.run.run import Run
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.threads import patiently
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.job_replicator import JobReplicator
from dist_ckpt.tiers.tier import Tier

_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 30.0
_LONGEST_POLL = 2.0
_WAIT_FOR_HOLD_SECONDS = 30.0  # after which a rank leaves its files to rank zero
_WAIT_FOR_OLDER_SECONDS = 1.0


class Backup(ABC):
    """One rank's thread. It touches no store while it has nothing to do."""

    def __init__(self, run: Store) -> None:
        self._runtime = run.runtime
        self._woken = self._runtime.latch()
        self._is_started = self._is_stopped = False

    @abstractmethod
    def restored(self, found: CheckpointId) -> None:
        """The job begins from this checkpoint, which the backup may lack."""

    @abstractmethod
    def committed(self, found: CheckpointId) -> None: ...

    def made_milestone(self) -> None:  # noqa: B027
        pass

    def wait(self, seconds: float) -> None:  # noqa: B027
        """On rank zero: wait until all is copied, or cannot be."""

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()

    @abstractmethod
    def _round(self) -> float | None:
        """Returns the longest that the thread may then sleep, or None if there is nothing left to do."""

    def _wake(self) -> None:
        self._woken.set()
        if not self._is_started:
            self._runtime.spawn(self._work, "backup")
            self._is_started = True

    def _work(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            self._woken.clear()
            if self._is_stopped:
                return
            longest = self._round()
            is_woken = self._woken.wait(None if longest is None else min(pause, longest))
            pause = _SHORTEST_PAUSE if is_woken else min(2 * pause, _LONGEST_PAUSE)


class LeadingBackup(Backup):
    def __init__(self, run: Tier, target: Tier, lease: Lease, branch: Branch, report: Reporter, size: int) -> None:
        super().__init__(run.run.store)
        self._replicator = JobReplicator(run, target, lease, branch, report, size, lambda: self._is_stopped)
        self._branch, self._report = branch, report
        self._news: collections.deque[Summary] = collections.deque()
        self._latest: CheckpointId | None = None
        self._requested = self._settled = 0  # counts the calls that ask for a round, and the last that needs no other
        self._progressed = self._runtime.latch()
        self._has_committed, self._has_milestones = False, True
        self._refusal = ""  # why no further try would copy anything
        self._reported_at = -_LONGEST_PAUSE

    def restored(self, found: CheckpointId) -> None:
        self._latest = found
        self._replicator.shared.add(found)
        self._request()

    def committed(self, found: CheckpointId) -> None:
        assert self._branch.head is not None
        self._latest, self._has_committed = found, True
        self._replicator.shared.add(found)
        self._news.append(self._branch.head)
        self._request()

    def made_milestone(self) -> None:
        self._has_milestones = True
        self._request()

    def wait(self, seconds: float) -> None:
        if not self._is_started:
            return
        self.made_milestone()  # an evaluator may have added one
        request, give_up = self._requested, self._runtime.monotonic() + seconds
        while self._settled < request and patiently(
            self._progressed.wait, max(0.0, give_up - self._runtime.monotonic())
        ):
            self._progressed.clear()
        newest = self._replicator.target.view().commits[:1]
        if self._latest is not None and not any(entry.id >= self._latest for entry in newest):
            log.warning(
                "Step %d is committed in %s but is not in the backup. %s",
                self._latest.step,
                self._replicator.source.run.url,
                self._refusal or "`dist-ckpt backup` can copy it.",
            )

    def _request(self) -> None:
        self._requested += 1
        self._reported_at = -_LONGEST_PAUSE
        self._wake()

    def _round(self) -> float | None:
        request, replicator, self._refusal = self._requested, self._replicator, ""
        try:
            is_done = False
            while not is_done:
                is_done = replicator.advance(self._news)
                if self._has_milestones or replicator.target.is_stale:  # it may have been emptied
                    self._has_milestones = False
                    replicator.copy_milestones()
        except Exception as error:
            replicator.source.is_stale = replicator.target.is_stale = self._has_milestones = True
            is_final = isinstance(error, UsageError | FencedError)
            self._refusal = str(error) if is_final else ""
            self._complain(error, is_final)
            # A job that has saved nothing, such as an evaluator, does not stay for the sake of another's checkpoints.
            if is_final or not self._has_committed:
                self._settle(request)
            return None if is_final else _LONGEST_PAUSE
        self._settle(request)
        return None

    def _settle(self, request: int) -> None:
        self._settled = request
        self._progressed.set()

    def _complain(self, error: Exception, is_final: bool) -> None:
        now = self._runtime.monotonic()
        if not self._is_stopped and now - self._reported_at >= _LONGEST_PAUSE / 2:
            self._reported_at = now
            outlook = "without its backup" if is_final else "and the backup will be tried again"
            step, url = self._latest.step if self._latest else 0, self._replicator.target.run.url
            self._report(Event("backup_failed", step, url, detail=f"{error} Training goes on, {outlook}."))


class FollowingBackup(Backup):
    def __init__(self, run: Store, target: Store, rules: CloneRules, job: str, rank: int, size: int) -> None:
        super().__init__(run)
        self._rules = rules
        self._run, self._target, self._job, self._rank, self._size = run, Run(target), job, rank, size
        self._pending: set[CheckpointId] = set()
        self._newest: CheckpointId | None = None
        self._active_at = 0.0

    def restored(self, found: CheckpointId) -> None:
        self.committed(found)

    def committed(self, found: CheckpointId) -> None:
        self._pending.add(found)
        self._newest, self._active_at = found, self._runtime.monotonic()
        self._wake()

    def _round(self) -> float | None:
        pending = sorted(self._pending, reverse=True)
        try:
            held = pins.Marks(self._run).marked("hold", self._job)
            for found in pending:
                if (found in held or found == self._newest) and self._target.entry(found).committed:
                    self._pending.discard(found)
                elif found in held:
                    self._copy_own(found)
                    self._pending.discard(found)
                self._target.forget(found)
            if held:
                self._active_at = self._runtime.monotonic()
        except Exception as error:
            log.info("Rank %d could not copy its files, which rank 0 will do: %s", self._rank, error)
        patience = _WAIT_FOR_HOLD_SECONDS if self._newest in self._pending else _WAIT_FOR_OLDER_SECONDS
        if self._runtime.monotonic() - self._active_at > patience:
            self._pending.difference_update(pending)
        return _LONGEST_POLL if self._pending else None

    def _copy_own(self, found: CheckpointId) -> None:
        checkpoint = Checkpoint(self._run.child(found.folder))
        ranks = range(self._rank, checkpoint.summary.world_size, self._size)
        folder = self._target.store.child(found.folder)
        copying.copy_ranks(checkpoint, folder, ranks, self._rules, cancelled=lambda: self._is_stopped)
