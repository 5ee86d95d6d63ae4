"""One rank of a job, from opening its run to closing it. All ranks make the same calls in the same order."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from dist_ckpt.errors import CheckpointError, PartialRestoreError, Preempted, RankLostError, UsageError, require_int
from dist_ckpt.events import Event, Reporter, TierName, log
from dist_ckpt.format.manifest import Summary, job_tag
from dist_ckpt.protocol.background import BackgroundSave
from dist_ckpt.protocol.coordinator import Coordinator, LocalAttempt
from dist_ckpt.protocol.group import Group
from dist_ckpt.protocol.local.tier import LocalTier
from dist_ckpt.protocol.milestone import MilestoneCall, Outcome
from dist_ckpt.protocol.restore import Loader, Restore
from dist_ckpt.protocol.save import Save
from dist_ckpt.protocol.settings import Settings
from dist_ckpt.protocol.staging import Shard, Staged
from dist_ckpt.run.cloning import CloneRules
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import Which
from dist_ckpt.storage import Store
from dist_ckpt.tiers.backup import Backup, FollowingBackup, LeadingBackup
from dist_ckpt.tiers.tier import Tier

_STUCK_SECONDS = 5.0


class Unsaved(NamedTuple):
    """The work that a restore from the nodes has brought back, and that the location lacks."""

    after_step: int
    seconds: float


class Anchor(NamedTuple):
    """The step at which the state was last saved or restored, and when."""

    step: int | None
    time: float
    unsaved: Unsaved | None = None


class Job:
    """`group` serves the training thread, and `background` whichever thread is writing a save.

    A job that saves on its nodes too needs a third group and a second shard, in `for_nodes`.
    """

    def __init__(
        self,
        settings: Settings,
        group: Group,
        background: Group,
        shard: Shard,
        report: Reporter,
        for_nodes: tuple[Group, Shard] | None = None,
    ) -> None:
        self.settings, self.group, self.runtime = settings, group, settings.store.runtime
        self.coordinator = Coordinator(settings, report)
        self.in_flight = BackgroundSave(self.runtime)
        self.anchor = Anchor(None, self.runtime.monotonic())
        self.is_closed = False
        self._background, self._shard, self._report = background, shard, report
        self._has_claimed = self._has_restored = self._is_partly_restored = self._was_preempted = False
        self._evaluated: Summary | None = None  # see `MilestoneCall.run`
        self.local = LocalTier(self.coordinator, *for_nodes, report) if for_nodes else None
        self._backup = self._open_backup(group.on_leader(self.coordinator.open))
        settings.store.vouch()
        if settings.handoff:
            settings.handoff.note_preempted(None)

    def require_open(self) -> None:
        if self.is_closed:
            raise UsageError("This Checkpointer is closed. Make the call inside its `with` block.")

    def meet(self, call: str, step: int) -> int:
        """Open a call: all ranks must be in it, at one step, with no save in flight."""
        self.require_open()
        step = require_int("step", step, 0)
        is_news = self.group.vote(call, step, int(self.in_flight.is_unseen)).count()
        self._collect_local()
        self.in_flight.collect(is_news=bool(is_news))
        return step

    def wait(self) -> None:
        if self.local:
            self.local.in_flight.wait()
        self.in_flight.wait()

    @property
    def has_claimed(self) -> bool:
        return self._has_claimed

    def claim(self) -> None:
        self._require_whole()
        if not self._has_claimed:
            self.group.on_leader(self.coordinator.claim)
            self._has_claimed = True

    def save(self, step: int, metrics: object) -> str:
        """The nodes come second, so that no restart finds a job's last step there and never saves it."""
        staged, save, on_nodes = self._begin(step, metrics, copy=False)
        try:
            location = self._finish(save)
        except BaseException:
            if on_nodes:
                staged.let_go()
            raise
        with self._beside(staged, on_nodes):
            return location

    def save_async(self, step: int, metrics: object) -> Future[str]:
        staged, save, on_nodes = self._begin(step, metrics, copy=True)
        with self._beside(staged, on_nodes):
            future = self.in_flight.start(step, functools.partial(self._finish, save))
            if staged.reads_live_state:  # only this rank waits: the others may have had memory for their copies
                self.in_flight.outlast()
        return future

    def save_locally(self, step: int, metrics: object) -> None:
        """On the nodes alone. It waits for the local save before it, and never for an upload."""
        local = self.local
        assert local is not None
        self.claim()
        self._collect_local()
        attempt = self.group.on_leader(local.begin, step, metrics, None, slow=False)
        if attempt is not None:
            staged = Staged(self.group, local.spare if self.in_flight.is_open else self._shard, self.runtime)
            if staged.take(copy=True, writers=1):
                self._announce(staged, step, local.url_of(attempt), "local")
            with self._beside(staged, attempt):
                pass

    def save_and_stop(self, step: int, metrics: object) -> None:
        if self.local and self.in_flight.is_open and not self._is_local_stuck():
            self.save_locally(step, metrics)  # the node may be gone before that upload and the next have ended
        with self.coordinator.housekeeper.hurried():
            with contextlib.suppress(CheckpointError):  # it has been logged, and this save makes up for it
                self.in_flight.collect()
            staged, save, on_nodes = self._begin(step, metrics, copy=False, is_local_stuck=self._is_local_stuck())
            with self._beside(staged, on_nodes):
                self._finish(save)
        if self.group.rank == 0:
            log.warning("Preempted: step %d is committed.", step)
        if self.settings.handoff:
            self.settings.handoff.note_preempted(step)
        self._was_preempted = True
        with contextlib.suppress(CheckpointError):  # a rank that is killed now changes nothing
            self._wait_for_backup()
        raise Preempted(step)

    def restore(self, loader: Loader, which: Which, source: Store | None = None) -> Restore | None:
        """None only if "latest" finds that the job's own run has no checkpoint."""
        restore, summary = Restore(self.group, self.coordinator, loader, self._report, which, source, self.local), None
        with restore:
            if is_found := restore.prepare():
                was_partly_restored, self._is_partly_restored = self._is_partly_restored, True
                restore.apply()
        if is_found:
            summary, is_whole = restore.checkpoint.summary, loader.covers(restore.checkpoint)
            self._is_partly_restored = was_partly_restored and not is_whole
            if loader.is_altered or not restore.checkpoint.has_checksums:  # no checkpoint of this run is that state
                self._evaluated = None
                return restore
            if restore.tier == "source":
                return restore
            if not is_whole:
                self._evaluated = None if self._has_restored or self._has_claimed else summary
                return restore
        self._has_restored, self._has_claimed, self._evaluated = True, False, None
        base, unsaved = restore.base, None
        if summary and restore.tier == "local" and not (base and base.id == summary.id):
            unsaved = Unsaved(base.step, summary.created - base.created) if base else Unsaved(0, math.inf)
        self.anchor = Anchor(summary.step if summary else None, self.runtime.monotonic(), unsaved)
        if self.group.rank == 0:
            restore.hand_over(summary)
        if self.local:
            self.local.continue_from(summary if restore.tier == "local" else None, restore.seen_on_node)
        if self._backup and (stored := base if restore.tier == "local" else summary):
            self._backup.restored(stored.id)
        return restore if summary else None

    def milestone(self, call: MilestoneCall) -> Outcome:
        self._require_whole()
        outcome = call.run(self.group, self.coordinator, None if self._has_claimed else self._evaluated)
        if self._backup and not outcome.reused:
            self._backup.made_milestone()
        return outcome

    def close(self) -> None:
        if self.is_closed:
            return
        try:
            if self.anchor.unsaved and self.group.rank == 0:
                text = "Step %d came from the nodes, and nothing has been saved to %s since. To keep it, call save()."
                log.warning(text, self.anchor.step, self.settings.store.url)
            self.group.vote_to_close()
            try:
                self.wait()
            finally:
                with contextlib.suppress(RankLostError):  # then rank zero finishes the backup alone
                    self._wait_for_backup()
                    self._release()
        except KeyboardInterrupt:  # the wait that it has ended must not begin again
            self._release()
            raise
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Close after an exception, which the other ranks may not have had: nothing here waits for them."""
        if self.is_closed:
            return
        try:
            with contextlib.suppress(CheckpointError):  # it has been logged, and must not hide the first error
                self._collect_local()
                self.in_flight.collect()
            if self._backup and not self._was_preempted:
                self._backup.wait(self.settings.backup_timeout)
        finally:
            self._release()

    def _open_backup(self, job_id: str) -> Backup | None:
        settings, group, coordinator = self.settings, self.group, self.coordinator
        if settings.backup is None:
            return None
        if group.rank != 0:
            rules = CloneRules.of_copy(settings.backup_keep, settings.keep.every)
            return FollowingBackup(settings.store, settings.backup, rules, job_tag(job_id), group.rank, group.size)
        # Its thread has runs of its own.
        run, tier = Tier(Run(settings.store), settings.keep), Tier(Run(settings.backup), settings.backup_keep)
        return LeadingBackup(run, tier, coordinator.lease, coordinator.branch, self._report, group.size)

    def _require_whole(self) -> None:
        if self._is_partly_restored:
            raise PartialRestoreError("The state is partly restored, so saves are refused until a restore succeeds.")

    def _begin(
        self, step: int, metrics: object, *, copy: bool, is_local_stuck: bool = False
    ) -> tuple[Staged, Save, LocalAttempt | None]:
        """A save to the location is made on the nodes too, from the same snapshot."""
        group, local, shard = self.group, self.local, self._shard
        self.claim()
        if local and is_local_stuck:
            shard = local.spare if local.is_using(shard) else shard
            local = None
        else:
            self._collect_local()
        staged = Staged(group, shard, self.runtime)
        save = Save(staged, group.on_leader(self.coordinator.begin, step, metrics), self.coordinator, self._report)
        on_nodes = group.on_leader(local.begin, step, metrics, save.attempt, slow=False) if local else None
        if staged.take(copy=copy, writers=2 if on_nodes else 1):
            self._announce(staged, step, save.folder.url, "location")
        self.anchor = Anchor(step, self.runtime.monotonic())
        return staged, save, on_nodes

    def _announce(self, staged: Staged, step: int, url: str, tier: TierName) -> None:
        size, seconds = staged.division.planned_bytes[self.group.rank], self.runtime.monotonic() - staged.started
        self._report(Event("staged", step, url, size, seconds, tier=tier))

    @contextlib.contextmanager
    def _beside(self, staged: Staged, attempt: LocalAttempt | None) -> Iterator[None]:
        """Start the local save, if there is one. After the block, no write that may count reads the live state."""
        local, failure = self.local if attempt else None, None
        try:
            if local and attempt:
                local.start(staged, attempt)
            try:
                yield
            except CheckpointError as error:  # the nodes may still take what the location has refused
                failure = error
            if local and staged.reads_live_state:
                local.in_flight.outlast()
        except BaseException:
            if staged.reads_live_state:
                staged.spoil()
            raise
        if failure:
            raise failure

    def _is_local_stuck(self) -> bool:
        """A node's disk that hangs must not use up the time that a preempted job has left."""
        return bool(self.local and self.group.decide(any, self.local.in_flight.outlasts, _STUCK_SECONDS, slow=True))

    def _collect_local(self) -> None:
        if self.local:
            self.local.in_flight.collect()

    def _finish(self, save: Save) -> str:
        try:
            save.finish(self._background)
        finally:  # an interrupt may come after the commit
            if self._backup and save.is_committed:
                self._backup.committed(save.attempt.id)
        return save.folder.url

    def _wait_for_backup(self) -> None:
        """All ranks stay, because each copies its own files."""
        if self._backup:
            self.group.on_leader(self._backup.wait, self.settings.backup_timeout)

    def _release(self) -> None:
        self.is_closed = True
        self.coordinator.metrics.warn_if_awaited()
        if self._backup:
            self._backup.stop()
        if self.local:
            self.local.release()
        self._shard.release()
        self.group.close()
        self._background.close()
