"""What the leader does to a run on behalf of its job."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from dist_ckpt.errors import CheckpointError, FencedError, StorageError, UsageError
from dist_ckpt.events import Reporter, log
from dist_ckpt.format.claim import Claim, read_claim
from dist_ckpt.format.document import seal
from dist_ckpt.format.manifest import Contents, Manifest, Metric, Provenance, Summary, store_metrics
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.format.tree import Tree
from dist_ckpt.protocol.metrics import plain_metrics
from dist_ckpt.protocol.settings import Settings
from dist_ckpt.run import commit, milestones
from dist_ckpt.run.branch import Branch
from dist_ckpt.run.commit import Attempt, ShardReport
from dist_ckpt.run.lease import Lease, check_fence
from dist_ckpt.run.retention import Keep, apply_retention
from dist_ckpt.run.run import Run
from dist_ckpt.run.search import BACKUP_PROBE_SECONDS
from dist_ckpt.storage import Store

_CLEANUP_SECONDS = 3.0


class Coordinator:
    """Every rank has one, so that all can name the same step, but only the leader's is ever called."""

    def __init__(self, settings: Settings, report: Reporter) -> None:
        self.run = Run(settings.store)
        self.lease, self.branch = Lease(self.run), Branch(settings.best_rule)
        self._settings, self._report = settings, report
        self._backup = Run(settings.backup.with_deadline(BACKUP_PROBE_SECONDS)) if settings.backup else None
        self._missed_backup = False
        self._provenance = Provenance()
        self._attempts = 0
        self._metrics: dict[str, Metric] = {}  # of the attempt under way
        self._unsettled: set[CheckpointId] = set()  # manifests that may yet appear

    def open(self) -> None:
        self._provenance = self._settings.provenance()  # the git commit may move on before the first save
        self.run.is_one_checkpoint()  # refuses places that only look like an empty run
        self.lease.generation = self.run.highest_generation()
        try:
            self.lease.generation = max(self.lease.generation, self._backup.highest_generation() if self._backup else 0)
        except StorageError:  # a backup never stops training; restore() reports it
            self._missed_backup = True

    def continue_from(self, summary: Summary | None, rollback: int | None = None) -> None:
        """Note a full restore. Going back within a job starts a new generation, which records the branch."""
        if summary != self.branch.head or self._unsettled:
            self.lease.claim = None
        self.branch.continue_from(summary, rollback)

    def claim(self) -> Claim:
        lease, head = self.lease, self.branch.head
        if lease.claim is None:
            # The checks come first, so that a script that may not save fences nobody.
            latest = self._check_may_save()
            previous = head or latest or read_claim(self.run.store, lease.generation)
            if self._missed_backup and head and head.generation > self.run.highest_generation():
                lease.generation = head.generation  # from a backup that was out of reach when the job began
            lease.take(Claim(lease.job_id, previous.run_id if previous else lease.job_id, self.branch.line.lineage))
            self._attempts = 0
            if latest and latest.id not in self.branch.line:
                log.warning(
                    "This job goes on from %s, so its saves will supersede %s.",
                    f"step {head.step}" if head else "the beginning",
                    self.run.store.url_of(latest.id.folder),
                )
        assert lease.claim is not None
        return lease.claim

    def improves(self, metrics: object) -> bool | None:
        return self.branch.improves(plain_metrics(metrics))

    def begin(self, step: int, metrics: object = None) -> Attempt:
        self._metrics = plain_metrics(metrics)
        job_id = self.claim().job_id
        self._attempts += 1
        return Attempt(CheckpointId(self.lease.generation, self._attempts, step), job_id)

    def commit(
        self, attempt: Attempt, contents: Contents, reports: Sequence[ShardReport], planned_bytes: Sequence[int]
    ) -> Summary:
        folder = self.run.store.child(attempt.id.folder)
        commit.check_reports(folder, attempt.id, reports, planned_bytes)
        summary, receipts = self._summary(attempt.id, reports), [report.checksum for report in reports]
        manifest = seal(Manifest(summary, contents, receipts, self._settings.config, self._provenance))
        self.lease.check()
        self._unsettled.add(attempt.id)
        commit.publish(folder, manifest)
        self._unsettled.clear()  # whatever became of earlier attempts, this one supersedes them
        self.run.remember(summary)
        self.branch.head = summary
        try:
            # A successor may have chosen its starting point before this commit, so it must not be acknowledged.
            self.lease.check()
        except FencedError:
            with contextlib.suppress(StorageError):
                commit.withdraw_if_swept(folder, reports)
            raise
        return summary

    def tidy(self) -> None:
        """Apply retention after a commit. Whatever goes wrong, the commit stands."""
        try:
            failures = self._retain(self.run, self._settings.keep)
        except FencedError:
            return
        except CheckpointError as error:
            failures = [StorageError(str(error))]
        for failure in failures:
            log.warning("An old checkpoint could not be deleted; trying again after the next save. %s", failure)

    def after_failure(self) -> None:
        """Give back the space of attempts that failed, so that a full disk can take the next save.

        Raises `FencedError` if the true cause was a successor that swept this job's files.
        """
        with contextlib.suppress(StorageError):
            run = self.run.with_deadline(_CLEANUP_SECONDS)
            self.lease.check_owner(run)
            self._retain(run, Keep())
            # The last commit's retention may have been cut short. On a disk with room for just one more checkpoint,
            # no save would ever succeed and finish it.
            if self.branch.head and not self._unsettled and self.branch.head == run.view().head:
                self._retain(run, self._settings.keep)

    def find_milestone(self, name: str, step: int) -> tuple[Store, milestones.Record] | None:
        found = milestones.find_milestone(self.run.store, name, step, self.branch.line)
        if found is None and self._backup is not None:
            try:
                found = milestones.find_milestone(self._backup.store, name, step, self.branch.line)
            except StorageError as error:
                log.warning("The backup could not be searched for the milestone %r. %s", name, error)
        return found

    def commit_milestone(
        self, name: str, step: int, results: list[Tree], files: Mapping[str, bytes], notes: dict[str, Any] | None
    ) -> tuple[Store, milestones.Record]:
        check_fence(self.run, self.lease.generation)
        after = self.branch.head.id.folder if self.branch.head else None
        record = milestones.Record(name, step, after, self.run.runtime.time(), results, {}, notes, self._provenance)
        return milestones.commit_milestone(self.run.store, record, files), record

    def _retain(self, run: Run, keep: Keep) -> list[StorageError]:
        return apply_retention(run, keep, self._report, self.lease.generation, self._unsettled)

    def _summary(self, found: CheckpointId, reports: Sequence[ShardReport]) -> Summary:
        claim, branch = self.claim(), self.branch
        return Summary(
            step=found.step,
            generation=found.generation,
            attempt=found.attempt,
            world_size=len(reports),
            run_id=claim.run_id,
            job_id=claim.job_id,
            created=self.run.runtime.time(),
            bytes=sum(sum(report.files.values()) for report in reports),
            lineage=claim.lineage,
            rollback=branch.rollback,
            stored_metrics=store_metrics(self._metrics),
            best_rule=branch.best_rule,
            best_value=branch.best_value_with(self._metrics),
        )

    def _check_may_save(self) -> Summary | None:
        view = self.run.view()
        if view.is_one_checkpoint:
            raise UsageError(
                f"{self.run.url} is one checkpoint, not a run, and is never written to. "
                "Give a new location, and load this one with restore(source=...)."
            )
        if self._backup is not None and not self._missed_backup:
            with contextlib.suppress(StorageError):
                view = view.with_backup(self._backup.view())
        if self._settings.start_over and self.branch.head is None:
            return view.head
        if view.commits and not self.branch.has_restored:
            check_fence(self.run, self.lease.generation)  # they may be a rival's, from after this job began
            raise UsageError(
                f"{self.run.url} already has checkpoints, and this job has not restored one in full. Call restore() "
                "before saving, choose another location, or pass start_over=True to begin a new history here."
            )
        if view.head and view.head.best_rule:
            self.branch.inherit_rule(view.head.best_rule, self.run.url)
        return view.head
