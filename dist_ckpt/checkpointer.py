"""The public class."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from dist_ckpt.engine.background import BackgroundSave
from dist_ckpt.engine.milestone import Files, Milestone, run_milestone
from dist_ckpt.engine.ranks import Ranks, by_rank
from dist_ckpt.engine.restore import Options, Restore, Restored
from dist_ckpt.engine.save import Saver, plain_metrics
from dist_ckpt.engine.staging import Staging
from dist_ckpt.errors import (
    CheckpointError,
    PartialRestoreError,
    Preempted,
    UsageError,
    require_int,
    require_seconds,
)
from dist_ckpt.events import Event, Reporter, log
from dist_ckpt.format.names import join_key
from dist_ckpt.run.choose import no_checkpoint
from dist_ckpt.run.handoff import Handoff
from dist_ckpt.run.job import Job
from dist_ckpt.run.mirror import Mirror
from dist_ckpt.run.provenance import current_provenance, flatten_config
from dist_ckpt.run.retention import Best, Keep, rule_of
from dist_ckpt.run.search import BACKUP_PROBE_SECONDS, Search, parse_which
from dist_ckpt.schedule.intervals import Flag, Schedule
from dist_ckpt.schedule.notices import CloudNotice, NoticeWatch
from dist_ckpt.schedule.signals import SignalWatch
from dist_ckpt.state.live import LiveState
from dist_ckpt.storage import Location, Store, open_store

_STORAGE_SHARE_OF_TIMEOUT = 0.8  # a silent store is then reported as such, before its rank looks silent


class Checkpointer:
    """Saves and restores `state` in the run at `location`. All ranks construct it, and make the same calls.

    docs/api.md describes every option.
    """

    def __init__(
        self,
        location: Location,
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        best: Best | None = None,
        config: object = None,
        start_over: bool = False,
        notice: str | CloudNotice | None = None,
        backup_to: Location | None = None,
        backup_keep_last: int | None = None,
        backup_keep_every: int | None = None,
        backup_timeout: float | None = None,
        timeout: float = 600.0,
        storage_options: Mapping[str, Any] | None = None,
        backup_storage_options: Mapping[str, Any] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        timeout = require_seconds("timeout", timeout)
        self._open_store = functools.partial(
            open_store, options=storage_options, deadline=timeout * _STORAGE_SHARE_OF_TIMEOUT
        )
        self._state, self._best = state, best
        self._ranks, self._background_ranks = Ranks(timeout), Ranks(timeout)
        self._report = Reporter(on_event, logs=self._ranks.rank == 0)
        self._in_flight = BackgroundSave()
        self._staging = Staging()
        self._signals = SignalWatch()
        self._notices: NoticeWatch | None = None
        self._mirror: Mirror | None = None
        self._backup: Store | None = None
        self._has_claimed = self._is_closed = self._is_partly_restored = self._was_preempted = False

        def set_up() -> str:
            LiveState(state)
            if not (best is None or isinstance(best, Best)):
                raise UsageError(f'best must be a dist_ckpt.Best, such as Best("val_loss", "min"), not {best!r}.')
            intervals = Schedule.checked(every_steps, every_seconds)
            self._schedule = Schedule(self._ranks, *intervals)
            self._config = flatten_config(config)
            self._keep = Keep.checked(keep_last, keep_every)
            self._notice = notice if notice is None or isinstance(notice, CloudNotice) else CloudNotice(notice)
            self._backup_timeout = (
                timeout if backup_timeout is None else require_seconds("backup_timeout", backup_timeout)
            )
            self._run = self._open_store(location)
            if backup_to is not None:
                options = storage_options if backup_storage_options is None else backup_storage_options
                self._backup = self._open_store(backup_to, options=options)
                if self._backup.url == self._run.url and backup_storage_options is None:
                    raise UsageError("backup_to must be another location than the run's.")
                keep = Keep.checked(backup_keep_last, backup_keep_every, "backup_")
                self._mirror = Mirror(self._run, self._backup, keep, self._report, self._ranks.rank, self._ranks.size)
            self._handoff = Handoff.from_environment()
            improving = bool(best and best.only_on_improvement)
            return f"{self._run.url} (backup {self._backup and self._backup.url}, every {intervals}, {improving=})"

        def open_job() -> None:
            current_provenance()  # notes the git commit now: it may move on before the first save
            rule = rule_of(best) if best else None
            self._job = Job(
                self._run,
                keep=self._keep,
                report=self._report,
                backup=self._backup,
                best_rule=rule,
                start_over=start_over,
            )

        try:
            self._ranks.agree(set_up, _compare_settings)
            self._ranks.lead(open_job)
        except BaseException:
            self._release()
            raise
        if self._handoff:
            self._handoff.note_preempted(None)
        self._saver = Saver(
            self._ranks,
            self._background_ranks,
            self._run,
            lambda: self._job,
            self._staging,
            self._report,
            lambda: (self._config, current_provenance()),
        )

    def __enter__(self) -> Checkpointer:
        self._require_open()
        if self._schedule.is_set:  # only maybe_save answers a signal, so a job that never calls it must not catch one
            self._watch()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        elif not self._is_closed:
            try:
                with contextlib.suppress(CheckpointError):  # it has been logged, and must not hide the first error
                    self.wait()
                if self._mirror and not self._was_preempted:
                    self._mirror.wait(self._backup_timeout)
            finally:
                self._release()

    def close(self) -> None:
        """Wait for the save in flight and the last backup, and release everything. It never saves."""
        if self._is_closed:
            return
        try:
            self._schedule.settle()
            try:
                self.wait()
            finally:
                self._wait_for_backup()
        finally:
            self._release()

    def save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> str:
        """Return, with the checkpoint's location, once it is committed."""
        return self._begin_save(self._open_call("save", step), metrics, stage=False)()

    def save_async(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> Future[str]:
        """Return once the state is copied. A failure is raised by the next call, or on leaving the block."""
        step = self._open_call("save", step)
        return self._in_flight.start(step, self._begin_save(step, metrics, stage=True))

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure."""
        self._in_flight.collect()

    def maybe_save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> bool:
        """Start a background save if one is due, and say whether. On preemption, commit and raise `Preempted`."""
        step = require_int("step", step, 0)
        self._require_open()
        self._watch()
        self._claim()
        if not self._schedule.has_advanced(step):
            return False
        flags = self._vote(step, metrics)
        if Flag.PREEMPTED in flags:
            self._save_and_stop(step, metrics)
        if Flag.FAILED in flags or (self._in_flight.is_open and Flag.WRITING not in flags):
            self.wait()
        improving = self._best is not None and self._best.only_on_improvement
        if not (Flag.DUE in flags or (improving and not self._schedule.is_set and Flag.NOT_BETTER not in flags)):
            return False
        self.wait()
        if improving and self._ranks.agree(lambda: None, lambda _: self._job.improves(plain_metrics(metrics))) is False:
            if Flag.DUE in flags and metrics:
                self._schedule.restart(step)
            return False
        self._in_flight.start(step, self._begin_save(step, metrics, stage=True))
        return True

    def restore(
        self,
        which: str | int = "latest",
        *,
        source: Location | None = None,
        only: str | Iterable[str] | None = None,
        rng: bool | None = None,
        allow_cast: bool = False,
        allow_missing: bool = False,
        allow_extra: bool = False,
        strict_config: bool = False,
        read_back: bool = False,
        low_memory: bool | None = None,
    ) -> Restored | None:
        """Load "latest", "best" or a step into the state. None only if the run has no checkpoint."""
        self._open_call("restore", 0)
        which = parse_which(which)
        names = (
            None
            if only is None
            else tuple(sorted(join_key("", name) for name in ([only] if isinstance(only, str) else only)))
        )
        with_rng = names is None if rng is None else rng
        options = Options(names, with_rng, allow_cast, allow_missing, allow_extra, strict_config, read_back, low_memory)
        own = [store for store in (self._run, self._backup) if store]
        stores = own if source is None else [self._open_store(source)]
        restore = Restore(self._ranks, self._state, stores, options, self._staging, lambda: self._config, self._report)
        steered = self._handoff if source is None and names is None and which == "latest" else None

        def search() -> Search:
            rollback = steered.steer(own) if steered else None
            return Search(stores[0], stores[1] if stores[1:] else None, which if rollback is None else rollback)

        try:
            restored = restore.run(f"{which!r} from {stores[0].url}", search)
        finally:
            self._is_partly_restored |= restore.has_touched and restore.summary is None
        if restored is None and (source is not None or which != "latest"):
            raise no_checkpoint(stores[0])
        summary = restore.summary
        if restore.is_whole:
            self._is_partly_restored = False
        is_own = summary and restored and any(restored.location == store.url_of(summary.id.folder) for store in own)
        if restored is None or (is_own and restore.is_whole):
            self._has_claimed = False
            self._schedule.restart(restored.step if restored else None)
            if self._ranks.rank == 0:
                self._job.continue_from(summary, steered.step if steered else None)
        if restored:
            restore.warn(restored)
        return restored

    def milestone(
        self,
        name: str,
        step: int,
        items: Sequence[Any],
        work: Callable[[list[Any]], Iterable[Any]],
        *,
        files: Callable[[list[Any]], Files] | None = None,
        provenance: object = None,
    ) -> Milestone:
        """Do `work` for this step once, across restarts.

        Each rank calls `work` with its slice of `items` and returns one result for each. Rank zero commits the
        results, with what `files(results)` returns: names to bytes or paths.
        """
        step = self._open_call("milestone", step)
        self._claim()
        backup = self._backup and self._backup.with_deadline(BACKUP_PROBE_SECONDS)
        done = run_milestone(self._ranks, lambda: self._job, backup, name, step, items, work, files, provenance)
        if self._mirror and not done.reused:
            self._mirror.notify()
        return done

    def _open_call(self, call: str, step: int) -> int:
        self._require_open()
        step = require_int("step", step, 0)
        self._schedule.settle()
        self._ranks.vote(call, step)()
        self.wait()
        return step

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError("This Checkpointer is closed. Make the call inside its `with` block.")

    def _claim(self) -> None:
        if self._is_partly_restored:
            raise PartialRestoreError("The state is partly restored, so saves are refused until a restore succeeds.")
        if not self._has_claimed:
            self._schedule.settle()
            self._ranks.lead(lambda: bool(self._job.claim()))
            self._has_claimed = True

    def _begin_save(self, step: int, metrics: object, *, stage: bool) -> Callable[[], str]:
        self._claim()
        write_and_commit = self._saver.begin(self._state, step, metrics, stage=stage)
        self._schedule.restart(step)

        def finish() -> str:
            committed = write_and_commit()
            if self._mirror:
                self._mirror.notify(committed)
            return self._run.url_of(committed.folder)

        return finish

    def _vote(self, step: int, metrics: object) -> Flag:
        mine = Flag(0)
        if self._signals.received or (self._notices and self._notices.received):
            mine |= Flag.PREEMPTED
        if self._in_flight.is_open:
            mine |= Flag.WRITING if self._in_flight.is_running else Flag.FAILED if self._in_flight.has_failed else 0
        unscheduled = bool(self._best and self._best.only_on_improvement and not self._schedule.is_set)
        if (
            unscheduled
            and self._ranks.rank == 0
            and not (isinstance(metrics, Mapping) and self._job.improves(plain_metrics(metrics)))
        ):
            mine |= Flag.NOT_BETTER
        # While a save is in flight the vote is counted at once, so that its failure stops all ranks at one step.
        return self._schedule.vote(step, mine, wait=unscheduled or self._in_flight.is_open)

    def _save_and_stop(self, step: int, metrics: object) -> None:
        with contextlib.suppress(CheckpointError):  # it has been logged, and this save makes up for it
            self.wait()
        self._begin_save(step, metrics, stage=False)()
        if self._ranks.rank == 0:
            log.warning("Preempted: step %d is committed.", step)
        if self._handoff:
            self._handoff.note_preempted(step)
        self._was_preempted = True
        with contextlib.suppress(CheckpointError):  # a rank that is killed now changes nothing
            self._wait_for_backup()
        raise Preempted(step)

    def _watch(self) -> None:
        self._signals.start()
        if self._notice and self._notices is None and os.environ.get("LOCAL_RANK", "0") == "0":
            self._notices = NoticeWatch(self._notice)

    def _wait_for_backup(self) -> None:
        """All ranks stay, because each copies its own files."""
        if mirror := self._mirror:
            self._ranks.lead(lambda: mirror.wait(self._backup_timeout))

    def _release(self) -> None:
        self._is_closed = True
        self._signals.stop()
        for helper in (self._notices, self._mirror):
            if helper:
                helper.stop()
        self._staging.release()
        self._ranks.close()
        self._background_ranks.close()


def _compare_settings(settings: list[str]) -> None:
    if len(set(settings)) > 1:
        raise UsageError(f"All ranks must give the same location and schedule: {by_rank(settings)}.")
