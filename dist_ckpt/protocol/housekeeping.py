"""When a job deletes from its run: after each commit, before its first save, and after a failure."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from dist_ckpt.errors import CheckpointError, StorageError
from dist_ckpt.events import Reporter, log
from dist_ckpt.format.manifest import Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.branch import Branch
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.generations import check_fence
from dist_ckpt.run.lease import Lease
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.run.retention import Keep
from dist_ckpt.run.run import Run
from dist_ckpt.run.upkeep import apply_retention
from dist_ckpt.threads import patiently

_CLEANUP_SECONDS = 3.0


class Housekeeper:
    def __init__(self, run: Run, keep: Keep, lease: Lease, branch: Branch, report: Reporter) -> None:
        self.unsettled: set[CheckpointId] = set()  # attempts whose manifests may yet appear
        self.damaged: set[CheckpointId] = set()  # as restores have found
        self._ledger, self._keep, self._lease, self._branch, self._report = Ledger(run), keep, lease, branch, report
        self._runtime = run.runtime
        self._attempt = CheckpointId(0, 0, 0)  # the newest
        self.is_hurried = False
        self._idle, self._may_go_on = self._runtime.latch(), self._runtime.latch()
        self._idle.set()

    def begin(self, found: CheckpointId) -> bool:
        """Returns whether the attempt should wait for `make_room`."""
        self._ledger.is_stale |= found.generation != self._attempt.generation
        self._attempt = found
        return (self._ledger.is_stale or not self._idle.is_set()) and not self.is_hurried

    def committed(self, summary: Summary, manifest_size: int) -> None:
        self.unsettled.clear()  # whatever became of earlier attempts, this one supersedes them
        self._ledger.commit(summary, manifest_size)

    def acknowledged(self, summary: Summary) -> None:
        self._ledger.firm.add(summary.id)

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """A job that is being preempted waits for no deletion."""
        self.is_hurried = True
        self._may_go_on.set()
        try:
            yield
        finally:
            self.is_hurried = False

    def make_room(self) -> None:
        """Finish what an earlier job or save left undone, so that this save needs no more room than any other."""
        patiently(self._idle.wait)
        self._retain_quietly()

    def tidy(self) -> None:
        """Apply retention after a commit. Whatever goes wrong, the commit stands."""
        if not self._idle.is_set():
            self._ledger.is_stale = True
            return
        idle, may_go_on = self._runtime.latch(), self._runtime.latch()

        def work() -> None:
            try:
                self._retain_quietly()
            finally:
                idle.set()
                may_go_on.set()

        try:
            self._idle, self._may_go_on = idle, may_go_on  # first: the next save may come before the thread runs
            if self.is_hurried:
                may_go_on.set()
            self._runtime.spawn(work, "retention")
        except BaseException:
            idle.set()
            raise
        patiently(may_go_on.wait)

    def after_failure(self, is_full: bool) -> bool:
        """Give back the space of the attempt that failed. Returns whether there is now room for more than that.

        Raises `FencedError` if the true cause was a successor that swept this job's files.
        """
        self._ledger.is_stale = True
        if is_full:
            patiently(self._idle.wait)
        with contextlib.suppress(StorageError):
            ledger = Ledger(self._ledger.run if is_full else self._ledger.run.with_deadline(_CLEANUP_SECONDS))
            ledger.refresh()
            self._lease.check(ledger.store)
            gone = self._retain(ledger, self._lease.generation, is_full=is_full, spare=set())
            return is_full and (self.is_hurried or any(entry.id != self._attempt for entry in gone))
        return False

    def make_room_for_claim(self, generation: int) -> None:
        """On a store too full for a claim, once that generation's fence is up."""
        ledger = Ledger(self._ledger.run)
        ledger.refresh()
        check_fence(ledger.store, generation)
        self._retain(ledger, generation - 1, is_full=True, spare=set())

    def _retain_quietly(self) -> None:
        ledger = self._ledger
        try:
            if ledger.is_stale:
                ledger.refresh()
            self._retain(ledger, self._attempt.generation, is_full=False, spare={self._attempt})
        except CheckpointError as error:
            log.warning("An old checkpoint could not be deleted; trying again after the next save. %s", error)

    def _retain(self, ledger: Ledger, last_finished: int, *, is_full: bool, spare: set[CheckpointId]) -> list[Entry]:
        # A newest checkpoint that is not this job's is a successor's, or one that this job has gone back from.
        newest, head = next(iter(ledger.view().commits), None), self._branch.head
        may_delete = is_full or (head is not None and newest is not None and newest.summary == head)
        if not is_full:
            spare = spare | self.unsettled
        keep = self._keep if may_delete else Keep()
        return apply_retention(ledger, keep, self._report, last_finished, spare, is_full=is_full, damaged=self.damaged)
