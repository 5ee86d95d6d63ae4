"""A job's background backup.

Rank zero chooses a checkpoint and puts a hold on it; the other ranks see the hold and copy their own files. They
meet only on storage, so a slow backup cannot hold up a collective.
"""

from __future__ import annotations

from dist_ckpt.errors import StorageError
from dist_ckpt.events import Event, Reporter, log
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run import pins
from dist_ckpt.run.retention import apply_retention
from dist_ckpt.run.run import Run
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.replicator import Replicator
from dist_ckpt.tiers.tier import Tier

_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 30.0
_LONGEST_POLL = 2.0
_PATIENCE = 10.0  # before rank zero copies the files of a rank that shows no progress


class Backup(Replicator):
    """One on each rank. Its runs must be its own, since what a run remembers is not guarded by a lock."""

    def __init__(self, run: Run, target: Tier, report: Reporter, rank: int, world_size: int) -> None:
        super().__init__(run, target, report)
        self._rank, self._world_size, self._runtime = rank, world_size, run.runtime
        self._woken, self._progressed = self._runtime.latch(), self._runtime.latch()
        self._latest: CheckpointId | None = None
        self._requested = 0  # counts the calls that ask for another round
        self._answered = 0  # the last request to have had a whole round
        self._is_started = self._is_stopped = False

    def notify(self, committed: CheckpointId | None = None) -> None:
        """There is something new to copy."""
        self._latest = committed or self._latest
        self._requested += 1
        self._woken.set()
        if self._latest is not None:
            self.owner = pins.job_owner(self._latest.generation)
            if not self._is_started:
                self._is_started = True
                self._runtime.spawn(self._work, "backup")

    def wait(self, seconds: float) -> None:
        """On rank zero: wait for one more round, which copies what is left or fails."""
        if self._rank != 0 or self._latest is None:
            return
        self.notify()
        request, give_up = self._requested, self._runtime.monotonic() + seconds
        while self._answered < request and self._progressed.wait(max(0.0, give_up - self._runtime.monotonic())):
            self._progressed.clear()
        if self._latest not in self.sound:
            log.warning(
                "Step %d is committed in %s but is not in the backup. `dist-ckpt backup` can copy it.",
                self._latest.step,
                self.source.url,
            )

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()

    def _work(self) -> None:
        pause = _SHORTEST_PAUSE
        while self._latest is not None:
            self._woken.clear()
            if self._is_stopped:
                return
            request, timeout = self._requested, None if self._rank == 0 else min(pause, _LONGEST_POLL)
            try:
                self._follow() if self._rank else self.catch_up()
            except Exception as error:
                if self._is_stopped:
                    return
                detail = f"{error} Training goes on, and the backup will be tried again."
                if self._rank == 0:
                    self._report(Event("backup_failed", self._latest.step, self.target.url, detail=detail))
                else:
                    log.info("Rank %d could not copy its files: %s", self._rank, detail)
                timeout = pause = min(max(pause, 1.0), _LONGEST_PAUSE)
            self._answered = request
            self._progressed.set()
            pause = _SHORTEST_PAUSE if self._woken.wait(timeout) else min(2 * pause, _LONGEST_PAUSE)

    def _follow(self) -> None:
        for found in sorted(pins.Marks(self.source.store).marked("hold", self.owner) - self.sound):
            if not self.target.entry(found).committed:
                self._copy_own(self.source.entry(found).open(), self.target.store.child(found.folder))
            self.sound.add(found)

    def _copy_own(self, checkpoint: Checkpoint, folder: Store) -> None:
        ranks = range(self._rank, checkpoint.summary.world_size, self._world_size)
        copying.copy_ranks(checkpoint, folder, ranks, cancelled=lambda: self._is_stopped)

    def _copy_files(self, checkpoint: Checkpoint, folder: Store) -> int:
        started = self._runtime.monotonic()
        self._copy_own(checkpoint, folder)
        late = self._await_others(checkpoint, folder, max(_PATIENCE, 2 * (self._runtime.monotonic() - started)))
        copying.copy_ranks(checkpoint, folder, late, cancelled=lambda: self._is_stopped)
        return checkpoint.summary.bytes

    def _await_others(self, checkpoint: Checkpoint, folder: Store, patience: float) -> list[int]:
        """Returns the ranks whose files stopped arriving."""
        seen: dict[str, int] = {}
        since, pause = self._runtime.monotonic(), _SHORTEST_PAUSE
        while True:
            visible = folder.sizes()
            late = copying.unfinished_ranks(checkpoint, visible)
            if visible != seen:
                seen, since = visible, self._runtime.monotonic()
            if not late or self._is_stopped or self._runtime.monotonic() - since > patience:
                return late
            self._runtime.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL)

    def _tidy(self, waiting: set[CheckpointId]) -> None:
        assert self._latest is not None
        if self._is_stopped:
            raise StorageError("The backup was stopped.")
        for failure in apply_retention(self.target, self.keep, self._report, self._latest.generation, waiting):
            log.warning("An old backup could not be deleted; trying again after the next one. %s", failure)
