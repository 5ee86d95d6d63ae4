"""One job's right to write to a run, and its place in the run's history. Lives on rank zero."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Sequence
from typing import Any

from dist_ckpt.errors import CheckpointError, FencedError, StorageError, UsageError
from dist_ckpt.events import Reporter, log
from dist_ckpt.format.document import seal
from dist_ckpt.format.manifest import BestRule, Contents, Manifest, Metric, Provenance, Summary, store_metrics
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run import commit
from dist_ckpt.run.catalog import Catalog, is_checkpoint_folder
from dist_ckpt.run.generations import Claim, check_fence, check_owner, claim_generation, highest_generation, read_claim
from dist_ckpt.run.history import History, Line
from dist_ckpt.run.retention import Keep, apply_retention
from dist_ckpt.run.search import BACKUP_PROBE_SECONDS, check_same_run, newest_commits
from dist_ckpt.storage import Store

_CLEANUP_SECONDS = 3.0


class Job:
    def __init__(
        self,
        run: Store,
        *,
        keep: Keep,
        report: Reporter,
        backup: Store | None = None,
        best_rule: BestRule | None = None,
        start_over: bool = False,
    ) -> None:
        self.run = run
        self.best_rule = best_rule
        self.head: Summary | None = None  # the checkpoint that the live state descends from
        self._keep, self._report, self._start_over = keep, report, start_over
        self._catalog = Run(run)
        self._is_single_checkpoint = is_checkpoint_folder(run)
        self._backup: Store | None = None
        self.generation = highest_generation(run)
        if backup is not None:
            with contextlib.suppress(StorageError):  # a backup never stops training; restore() reports it
                backup = backup.with_deadline(BACKUP_PROBE_SECONDS)
                self.generation = max(self.generation, highest_generation(backup))
                self._backup = backup
        self._missed_backup = backup is not None and self._backup is None
        self._job_id = uuid.uuid4().hex
        self._claim: Claim | None = None
        self._unconfirmed: Claim | None = None  # a claim that failed, and may have been written all the same
        self._is_claim_guarded = True
        self._attempt = 0
        self._has_restored = False
        self._rollback: int | None = None
        self._unsettled: set[CheckpointId] = set()  # manifests that may yet appear

    @property
    def line(self) -> Line:
        return Line.of(self.head) if self.head else Line()

    def continue_from(self, summary: Summary | None, rollback: int | None = None) -> None:
        """Note a full restore. Going back within a job starts a new generation, which records the branch."""
        if summary != self.head or self._unsettled:
            self._claim = None
        self.head, self._has_restored = summary, True
        self._rollback = summary.rollback if summary and rollback is None else rollback

    def claim(self) -> Claim:
        if self._claim is None:
            # The checks come first, so that a script that may not save fences nobody.
            latest = self._check_may_save()
            previous = self.head or latest or read_claim(self.run, self.generation)
            run_id = previous.run_id if previous else self._job_id
            claim = Claim(self._job_id, run_id, self.line.lineage)
            if self._missed_backup and self.head and self.head.generation > highest_generation(self.run):
                self.generation = self.head.generation  # from a backup that was out of reach when the job began
            if (
                self._unconfirmed not in (None, claim)
                and read_claim(self.run, self.generation + 1) == self._unconfirmed
            ):
                self.generation += 1
            self._unconfirmed = claim
            self._is_claim_guarded = claim_generation(self.run, self.generation + 1, claim)
            self._claim, self._unconfirmed, self.generation, self._attempt = claim, None, self.generation + 1, 0
            if latest and latest.id not in self.line:
                log.warning(
                    "This job goes on from %s, so its saves will supersede %s.",
                    f"step {self.head.step}" if self.head else "the beginning",
                    self.run.url_of(latest.id.folder),
                )
        return self._claim

    def begin(self, step: int) -> tuple[CheckpointId, str]:
        """The next attempt's id, and the job's."""
        job_id = self.claim().job_id
        self._attempt += 1
        return CheckpointId(self.generation, self._attempt, step), job_id

    def improves(self, metrics: dict[str, Metric]) -> bool | None:
        """Whether these metrics beat the best so far; None if they cannot be compared."""
        rule = self.best_rule
        loss = rule.loss(metrics.get(rule.metric)) if rule else None
        if rule is None or loss is None:
            return None
        best = rule.loss(self._best_value())
        return best is None or loss < best

    def commit(
        self,
        found: CheckpointId,
        contents: Contents,
        reports: Sequence[commit.ShardReport],
        planned: Sequence[int],
        *,
        metrics: dict[str, Metric],
        config: dict[str, Any] | None,
        provenance: Provenance,
    ) -> Summary:
        claim, folder = self.claim(), self.run.child(found.folder)
        commit.check_reports(folder, found, reports, planned)
        rule = self.best_rule
        best: Any = metrics[rule.metric] if rule and self.improves(metrics) else self._best_value()
        summary = Summary(
            step=found.step,
            generation=found.generation,
            attempt=found.attempt,
            world_size=len(reports),
            run_id=claim.run_id,
            job_id=claim.job_id,
            created=time.time(),
            bytes=sum(sum(report.files.values()) for report in reports),
            lineage=claim.lineage,
            rollback=self._rollback,
            stored_metrics=store_metrics(metrics),
            best_rule=rule,
            best_value=None if best is None else float(best),
        )
        manifest = seal(Manifest(summary, contents, [report.checksum for report in reports], config, provenance))
        self._check_fence()
        self._unsettled.add(found)
        commit.publish(folder, manifest)
        self._unsettled.clear()  # whatever became of earlier attempts, this one supersedes them
        self._catalog.remember(summary)
        self.head = summary
        try:
            # A successor may have chosen its starting point before this commit, so it must not be acknowledged.
            self._check_fence()
        except FencedError:
            with contextlib.suppress(StorageError):
                commit.withdraw_if_swept(folder, reports)
            raise
        return summary

    def tidy(self) -> None:
        """Apply retention after a commit. Whatever goes wrong, the commit stands."""
        try:
            failures = apply_retention(self._catalog, self._keep, self._report, self.generation, self._unsettled)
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
            catalog = self._catalog.with_deadline(_CLEANUP_SECONDS)
            if not self._is_claim_guarded:
                check_owner(catalog.run, self.generation, self._job_id)
            apply_retention(catalog, Keep(), self._report, self.generation, self._unsettled)
            # The last commit's retention may have been cut short. On a disk with room for just one more checkpoint,
            # no save would ever succeed and finish it.
            if self.head and not self._unsettled and self.head == History([catalog]).latest_summary():
                apply_retention(catalog, self._keep, self._report, self.generation)

    def _check_fence(self) -> None:
        check_fence(self.run, self.generation)
        if not self._is_claim_guarded:
            check_owner(self.run, self.generation, self._job_id)

    def _best_value(self) -> float | None:
        return self.head.best_value if self.head and _same_metric(self.head.best_rule, self.best_rule) else None

    def _check_may_save(self) -> Summary | None:
        if self._is_single_checkpoint:
            raise UsageError(
                f"{self.run.url} is one checkpoint, not a run, and is never written to. "
                "Give a new location, and load this one with restore(source=...)."
            )
        commits = newest_commits(self._catalog)
        if self._backup is not None:
            with contextlib.suppress(StorageError):
                check_same_run(self.run, self._backup)
                commits += newest_commits(Run(self._backup))
        latest = max((entry.summary for entry in commits if entry.summary), key=lambda one: one.id, default=None)
        if self._start_over and self.head is None:
            return latest
        if commits and not self._has_restored:
            check_fence(self.run, self.generation)  # they may be a rival's, from after this job began
            raise UsageError(
                f"{self.run.url} already has checkpoints, and this job has not restored one in full. Call restore() "
                "before saving, choose another location, or pass start_over=True to begin a new history here."
            )
        if latest and latest.best_rule:
            rule = latest.best_rule
            if self.best_rule and not _same_metric(self.best_rule, rule):
                raise UsageError(
                    f"{self.run.url} ranks its checkpoints by {rule.metric!r} ({rule.mode}), not by "
                    f"{self.best_rule.metric!r} ({self.best_rule.mode}). Keep the rule, or start a new run from this "
                    "one with restore(source=...)."
                )
            self.best_rule = self.best_rule or rule  # leaving best= out must not delete the best
        return latest


def _same_metric(first: BestRule | None, second: BestRule | None) -> bool:
    return bool(first and second and (first.metric, first.mode) == (second.metric, second.mode))
