"""What the leader does to a run on behalf of its job."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dist_ckpt.errors import FencedError, StorageError, UsageError, some
from dist_ckpt.events import Reporter, log
from dist_ckpt.format.claim import Claim, LocalUse, read_claim
from dist_ckpt.format.document import seal
from dist_ckpt.format.manifest import Contents, Manifest, Metric, Provenance, Summary, store_metrics
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.protocol.housekeeping import Housekeeper
from dist_ckpt.protocol.metrics import Metrics
from dist_ckpt.protocol.settings import Settings
from dist_ckpt.run import commit
from dist_ckpt.run.branch import Branch
from dist_ckpt.run.cloning import CloneRules
from dist_ckpt.run.commit import Attempt, ShardReport
from dist_ckpt.run.generations import note_commit
from dist_ckpt.run.lease import Held, Lease
from dist_ckpt.run.local_history import LocalHistory, LocalLine
from dist_ckpt.run.places import BACKUP_PROBE_SECONDS, Places, require_same_run, require_two_places
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import ALL, RunView


class LocalAttempt(NamedTuple):
    summary: Summary  # without its sizes
    subfolder: str  # of `local_dir`


class Coordinator:
    """Every rank has one, so that all can name the same step, but only the leader's methods are ever called."""

    def __init__(self, settings: Settings, report: Reporter) -> None:
        self.settings, self.run = settings, Run(settings.store)
        self.backup = Run(settings.backup.with_deadline(BACKUP_PROBE_SECONDS)) if settings.backup else None
        self.branch = Branch(settings.best_rule)
        self.lease = Lease(self.run.store, self.backup.store if self.backup else None, self.branch)
        self.housekeeper = Housekeeper(self.run, settings.keep, self.lease, self.branch, report)
        self.provenance = Provenance()
        self.metrics = Metrics(self.branch.best_rule)
        self._backup_seen: RunView | None = None
        self._restore_missed_backup = self._needs_generation = self._has_committed = False
        self.local_line = LocalLine()
        self._local_subfolder = ""
        # By generation. Saves of both kinds draw from it, from two threads, so their ids are in the order of age.
        self._attempts: dict[int, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))
        self._attempt_metrics: dict[str, Metric] = {}
        if settings.start_over:
            self.branch.line, self.branch.has_gone_back = self.branch.line.forked(-1, self.run.runtime.token(4)), True

    def open(self) -> str:
        """Returns the job's id."""
        self.provenance = self.settings.provenance()  # the git commit may move on before the first save
        if others := self.run.others_checkpoints():  # also refuses places that only look like an empty run
            log.warning(
                "%s holds another tool's checkpoints (%s) and none of dist_ckpt's, so restore() does not load them. "
                "To go on from one, call restore(source=%r).",
                self.run.url,
                some(reversed(others), 3),
                self.run.store.url_of(others[-1]),
            )
        self.lease.note(self.run.store)
        if self.backup is not None:
            with contextlib.suppress(StorageError):  # a backup never stops training; restore() reports it
                if self.backup.is_one_checkpoint():
                    raise UsageError(f"{self.backup.url} is one checkpoint. Give a run's folder as backup_to.")
                self.lease.note(self.backup.store)
                self._backup_seen = self.backup.view()
        return self.lease.job_id

    def places(self) -> Places:
        backup = self.settings.backup
        return Places(Run(self.settings.store), Run(backup) if backup else None, self._backup_seen)

    def continue_from(self, summary: Summary | None, places: Places | None = None, *, on_purpose: bool = False) -> None:
        """Note a full restore. Going back within a job starts a new generation, which records the branch."""
        # Local checkpoints may have followed the head, and only a claim can leave those behind.
        self._needs_generation |= summary != self.branch.head or self.settings.local_dir is not None
        self.branch.continue_from(summary, self.run.runtime.token(4) if on_purpose else None)
        self._note_places(places)

    def continue_from_nodes(self, local: Summary, base: Summary | None, places: Places, *, on_purpose: bool) -> None:
        """The same for a restore from the nodes. `base` is the newest in the places that `local` descends from."""
        self._needs_generation = True
        self.branch.continue_from_nodes(local, base, self.run.runtime.token(4) if on_purpose else None)
        self._note_places(places)

    def _note_places(self, places: Places | None) -> None:
        self._restore_missed_backup = places is not None and places.outage is not None
        for view in places.views if places else ():
            self.branch.see(view)

    def claim(self) -> Held:
        if self.lease.held is None or self._needs_generation or self.lease.needs_renewal:
            self._take_over()
        assert self.lease.held is not None
        return self.lease.held

    def improves(self, metrics: object) -> bool | None:
        return self.branch.improves(self.metrics.plain(metrics))

    def begin(self, step: int, metrics: object = None) -> Attempt:
        self._attempt_metrics = self.metrics.of_save(metrics, has_best=self.branch.best is not None)
        return self.begin_again(step)

    def begin_again(self, step: int) -> Attempt:
        generation, claim = self.claim()
        found = CheckpointId(generation, next(self._attempts[generation]), step)
        rules = CloneRules(self.settings.keep, self.housekeeper.is_hurried) if self.settings.incremental else None
        return Attempt(found, claim.job_id, self.housekeeper.begin(found), rules)

    def begin_locally(self, step: int, metrics: object, beside: Attempt | None) -> LocalAttempt | None:
        """It asks nothing of the location. `beside` saves the same state there. None if no generation is held."""
        plain, held = self.metrics.plain(metrics), self.lease.held
        if held is None:
            return None
        found = beside.id if beside else CheckpointId(held.generation, next(self._attempts[held.generation]), step)
        summary = self._summary(held.claim, found, plain, ())
        self.local_line.begun(summary)
        return LocalAttempt(summary, self._local_subfolder)

    def manifest(self, summary: Summary, contents: Contents, reports: Sequence[ShardReport]) -> bytes:
        receipts = [report.checksum for report in reports]
        return seal(Manifest(summary, contents, receipts, self.settings.config, self.provenance))

    def commit(
        self, attempt: Attempt, contents: Contents, reports: Sequence[ShardReport], planned_bytes: Sequence[int]
    ) -> Summary:
        folder = self.run.store.child(attempt.id.folder)
        commit.check_reports(folder, attempt.id, reports, planned_bytes)
        assert self.lease.held is not None
        summary = self._summary(self.lease.held.claim, attempt.id, self._attempt_metrics, reports)
        manifest = self.manifest(summary, contents, reports)
        self.lease.check()
        # If this fails, the manifest may still appear at any time. A new generation then leaves it off the line.
        self._needs_generation = True
        self.housekeeper.unsettled.add(attempt.id)
        commit.publish(folder, manifest)
        self.branch.advance(summary)
        self._needs_generation = False
        self.housekeeper.committed(summary, len(manifest))
        try:
            # A successor may have chosen its starting point before this commit, so it must not be acknowledged.
            self.lease.check()
        except FencedError:
            with contextlib.suppress(StorageError):
                commit.withdraw_if_swept(folder, reports)
            raise
        self.housekeeper.acknowledged(summary)
        if not self._has_committed:
            with contextlib.suppress(StorageError):
                note_commit(self.run.store)
                self._has_committed = True
        return summary

    def require_may_write(self) -> tuple[RunView, RunView | None]:
        """Refuse a job that has not said how it relates to what is there. Returns a view of each place."""
        ours, theirs = self.run.view(), None
        if ours.is_one_checkpoint:
            raise UsageError(
                f"{self.run.url} is one checkpoint, not a run, and is never written to. "
                "Give a new location, and load this one with restore(source=...)."
            )
        if self.backup is not None:
            with contextlib.suppress(StorageError):
                theirs = self.backup.view()
                require_same_run(ours, theirs)
        if self.branch.has_restored or self.settings.start_over or self._has_committed:
            return ours, theirs
        if (
            ours.commits
            or (theirs and theirs.commits)
            or not Places(self.run, self.backup if theirs else None).require_new()
        ):
            self.lease.note(self.run.store)  # they may be a rival's, from after this job began
            raise UsageError(
                f"{self.run.url} already has checkpoints, and this job has not restored one in full. Call restore() "
                "before saving, choose another location, or pass start_over=True to begin a new history here. "
                "A restore that left out, renamed or grew anything does not count."
            )
        self._restore_missed_backup = theirs is None
        return ours, theirs

    def _take_over(self) -> None:
        """The checks come first, so that a script that may not save fences nobody."""
        lease, branch, self._needs_generation = self.lease, self.branch, True
        ours, theirs = self.require_may_write()
        if (
            theirs
            and self._restore_missed_backup
            and theirs.tip
            and not branch.line.has_seen(theirs.tip.id, theirs.tip.job)
        ):
            theirs = None  # this job has not chosen to supersede that, so the backup's thread will report it
        if self.backup and theirs:
            try:
                require_two_places(self.run.store, self.backup.store)
                lease.note(self.backup.store)
            except StorageError:
                theirs = None
        if self.settings.local_dir and not (branch.has_restored or self.settings.start_over or lease.held):
            self._require_no_work_on_nodes()
        views = [ours, theirs] if theirs else [ours]
        self._inherit(views)
        for view in views:
            branch.see(view)
        local = LocalUse(self.run.url, self.local_line.record()) if self.settings.local_dir else None
        claim = Claim(lease.job_id, self._run_id(views), *branch.line.record(), local)
        self._local_subfolder = claim.run_id  # as it is stored, since that is where a restore looks
        lease.take(claim, self.housekeeper.make_room_for_claim)
        if branch.head is None and not any(view.head for view in views):
            lease.join_earlier_run()
        self._supersede(register=theirs is not None)
        self._needs_generation = False

    def _require_no_work_on_nodes(self) -> None:
        """The first local save would sweep it away."""
        earlier = LocalHistory.read(self.run.store)
        if earlier and earlier.is_here and earlier.claim.job_id != self.lease.job_id:
            raise UsageError(
                f"An earlier job of {self.run.url} may have left checkpoints on its nodes, and this job has not "
                "restored one. Call restore() before saving, or pass start_over=True to begin a new history here."
            )

    def _inherit(self, views: list[RunView]) -> None:
        branch, heads = self.branch, [(view.head, view.url) for view in views if view.head]
        if not heads:
            return
        latest, url = max(heads, key=lambda head: head[0].id)
        if branch.head is not None or not self.settings.start_over:
            branch.inherit(latest, self.run.url)
        if not branch.line.includes(latest.id, latest.job):
            log.warning(
                "This job goes on from %s, so its saves will supersede %s.",
                f"step {branch.head.step}" if branch.head else "the beginning",
                f"{url}/{latest.id.folder}",
            )

    def _run_id(self, views: list[RunView]) -> str:
        """A job that began a moment earlier may yet commit, so its claim counts too."""
        known = self.branch.head or next((view.head for view in views if view.head), self.local_line.newest)
        for place in [self.run, self.backup][: len(views)] if known is None else ():
            if place and (claim := read_claim(place.store, self.lease.generation - (self.lease.held is None))):
                return claim.run_id
        return known.run_id if known else self.lease.job_id

    def _supersede(self, *, register: bool) -> None:
        """Now that earlier jobs are fenced, take note of all that they have left."""
        branch = self.branch
        views = [branch.take_over(self.run)]
        if register and self.backup:
            with contextlib.suppress(StorageError):  # the backup's thread tries again
                self.lease.register()
                if not self._restore_missed_backup:
                    views.append(branch.take_over(self.backup))
        if branch.needs_ranking(views):
            whole = [self.run.view(ALL)]
            if self.backup and views[1:]:
                with contextlib.suppress(StorageError):
                    whole.append(self.backup.view(ALL))
            branch.rank(whole, is_complete=len(whole) == len(self.settings.stores))

    def _summary(
        self, claim: Claim, found: CheckpointId, metrics: dict[str, Metric], reports: Sequence[ShardReport]
    ) -> Summary:
        branch = self.branch
        (lineage, ancestry), best = branch.line.record(found.generation), branch.best_with(found, metrics)
        return Summary(
            step=found.step,
            generation=found.generation,
            attempt=found.attempt,
            world_size=len(reports),
            run_id=claim.run_id,
            job_id=claim.job_id,
            created=self.run.runtime.time(),
            bytes=ShardReport.total(reports),
            lineage=lineage,
            rollback=branch.rollback,
            stored_metrics=store_metrics(metrics),
            best_rule=branch.best_rule,
            best_value=best.value if best else None,
            best_folder=best.id.folder if best and best.id else None,
            ancestry=ancestry,
            cloned=sum(report.cloned_bytes for report in reports) if self.settings.incremental else None,
        )
