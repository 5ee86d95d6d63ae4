"""The public class."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from dist_ckpt.errors import require_seconds
from dist_ckpt.events import Event, Reporter
from dist_ckpt.protocol.group import require_same
from dist_ckpt.protocol.job import Job
from dist_ckpt.protocol.milestone import MilestoneCall
from dist_ckpt.protocol.settings import Settings
from dist_ckpt.run.retention import Best
from dist_ckpt.run.view import parse_which
from dist_ckpt.schedule.notices import CloudNotice
from dist_ckpt.schedule.policy import Policy
from dist_ckpt.schedule.scheduler import Scheduler
from dist_ckpt.sources.renaming import Renaming
from dist_ckpt.state.live import LiveState
from dist_ckpt.storage import Location
from dist_ckpt.threads import holding_ctrl_c
from dist_ckpt.transfer.gloo import GlooGroup
from dist_ckpt.transfer.interrupts import Guard, InterruptibleWork
from dist_ckpt.transfer.loading import LiveLoader, Restored, RestoreOptions
from dist_ckpt.transfer.milestone import Files, Milestone, decode_results
from dist_ckpt.transfer.saving import LiveShard
from dist_ckpt.transfer.snapshot import Snapshot


class Checkpointer:
    """Saves a job's state to a run, and restores it at any world size.

    Every rank constructs it, after `init_process_group` if there is a group, and makes the same calls in the same
    order. A failure on one rank is raised on all of them as the same `CheckpointError`. Use it in a `with` block,
    or call `close()`.

    Args:
        location: The run: a folder that all ranks share, or a URL such as "s3://bucket/run".
        state: Names for the objects to save, such as modules, optimizers, schedulers, loaders and dicts. A restore
            changes them in place. The global random generators are always included.
        every_steps: Makes `maybe_save` save whenever the step reaches a multiple of this number.
        every_seconds: Makes `maybe_save` save when this much time has passed since the last save.
        keep_last: How many of the newest steps to keep. By default no checkpoint is deleted.
        keep_every: With `keep_last`, also keeps the steps that are multiples of this number.
        best: A `Best`, which also keeps the checkpoints with the best value of a metric.
        config: A dict, dataclass or `argparse.Namespace` to store. A restore warns if it has changed.
        start_over: Allows saving without a restore in a run that has checkpoints, which begins a new history.
        notice: "aws", "gcp", "azure" or a `CloudNotice`, to treat that cloud's preemption notice like SIGTERM.
        incremental: Clones the files whose bytes have not changed, such as those of frozen weights, from an earlier
            checkpoint instead of writing them. Each checkpoint is still complete by itself.
        local_dir: A folder on each node's own disk or in /dev/shm. Every save is also made there, with a copy of each
            file on another node, and `restore` looks there too.
        local_every_steps: Makes `maybe_save` also save on the nodes alone, at each multiple of this number.
        backup_to: A second location. Each checkpoint is copied there in the background, and `restore` looks there too.
        backup_keep_last: Like `keep_last`, for the backup.
        backup_keep_every: Like `keep_every`, for the backup.
        backup_timeout: How many seconds the end of the job waits for the last copy. The default is `timeout`.
        timeout: How many seconds a rank may stay silent. One storage request gets 80% of it, retries included.
        storage_options: Options for the fsspec driver of `location`.
        backup_storage_options: Options for the driver of `backup_to`. The default is `storage_options`.
        on_event: A function that gets an `Event` for each save, restore, copy and deletion, from any thread.

    Raises:
        UsageError: An argument is invalid, or the ranks gave different locations or schedules.
        UnsupportedStateError: An object in `state` cannot be restored in place.
        StorageError: The location cannot be listed.
        RankLostError: Not every rank constructed the `Checkpointer`.

    Example:
        state = {"model": model, "optimizer": optimizer}
        with Checkpointer("runs/a", state, every_steps=100, keep_last=3) as ckpt:
            restored = ckpt.restore()
            for step in range(restored.step + 1 if restored else 1, 1001):
                train_one_step()
                ckpt.maybe_save(step)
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
        incremental: bool = False,
        local_dir: Location | None = None,
        local_every_steps: int | None = None,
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
        arguments = {name: value for name, value in locals().items() if name != "self"}
        self._state, self._snapshot = state, Snapshot()
        spare = Snapshot(beside=self._snapshot)
        with contextlib.ExitStack() as on_failure:
            group, background = (on_failure.enter_context(contextlib.closing(GlooGroup(timeout))) for _ in range(2))
            # Checked inside a collective, so that one rank's bad argument is an error on all.
            group.decide(require_same("give the same location and schedule"), self._configure, arguments)
            local = None if local_dir is None else on_failure.enter_context(contextlib.closing(GlooGroup(timeout)))
            for_nodes = (local, LiveShard(state, group.rank, spare, is_spare=True)) if local else None
            shard = LiveShard(state, group.rank, self._snapshot)
            report = Reporter(on_event, logs=group.rank == 0, place=self._settings.placed)
            self._job = job = Job(self._settings, group, background, shard, report, for_nodes)
            on_failure.pop_all()
        backgrounds = [(background, job.in_flight), *([(local, job.local.in_flight)] if local and job.local else [])]
        self._group, self._guard = group, Guard(group, backgrounds, [self._snapshot, spare], timeout)
        self._scheduler = Scheduler(self._job, self._policy, self._notice)

    def __enter__(self) -> Checkpointer:
        self._job.require_open()
        if self._policy.relies_on_maybe_save:  # only that answers a signal, so a job without it must not catch one
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self._scheduler.close)
                holding_ctrl_c(self._scheduler.watch)
                on_failure.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None = None, *rest: object) -> None:
        holding_ctrl_c(self._close, error, kind is not None)

    def close(self) -> None:
        """Waits for the save in flight and the last backup, and then releases everything. It never saves.

        While an exception is being handled, as in a `finally` clause, it does not wait for the other ranks.

        Raises:
            UsageError: Another rank is in a different call.
            CheckpointError: The save in flight failed.
        """
        holding_ctrl_c(self._close, sys.exc_info()[1], False)

    def save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> str:
        """Saves the state, and returns once the checkpoint is committed. Call it after `optimizer.step()`.

        Args:
            step: The number of the checkpoint, which must be the same on all ranks. The later save of a step wins.
            metrics: Numbers, one-element tensors or strings to store. Only those passed on rank 0 are stored.

        Returns:
            The location of the checkpoint's folder.

        Raises:
            UsageError: The run has checkpoints, and this job has neither restored one nor passed `start_over`.
            StepMismatchError: The ranks passed different steps.
            StateMismatchError: Replicas differ between ranks.
            UnsupportedStateError: The state holds something that could not be restored.
            PartialRestoreError: An earlier restore failed halfway.
            FencedError: A newer job has taken over the run.
            StorageError: The store refused or did not answer. Earlier checkpoints are unharmed.
            RankLostError: A rank died or stayed silent.

        Example:
            ckpt.save(step, metrics={"loss": loss})
        """
        return self._guard.run("save", lambda: self._job.save(self._job.meet("save", step), metrics))

    def save_async(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> Future[str]:
        """Copies the state to host memory, and writes it in the background while training goes on.

        It first waits for the save before it. A failure in the background is logged, and is raised by the next call
        or on leaving the `with` block. A rank that has too little free memory for the copy waits for the commit.

        Args:
            step: As for `save`.
            metrics: As for `save`.

        Returns:
            A future of the checkpoint's location, which is done once the checkpoint is committed.

        Raises:
            CheckpointError: Any error of `save`, from this save or from the one before it.

        Example:
            ckpt.save_async(step)
            train_one_step()
            ckpt.wait()
        """
        return self._guard.run("save_async", lambda: self._job.save_async(self._job.meet("save", step), metrics))

    def wait(self) -> None:
        """Waits for the saves in flight, local ones too. Unlike the other calls, it may be made on some ranks only.

        Raises:
            CheckpointError: The save to `location` failed.
        """
        holding_ctrl_c(self._job.wait)

    def maybe_save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> bool:
        """Starts a background save if one is due. Call it after every optimizer step.

        If any rank has received SIGTERM, SIGUSR1 or the cloud's notice, it saves at once and raises `Preempted`.

        Args:
            step: The number of steps taken so far, which must be the same on all ranks.
            metrics: As for `save`.

        Returns:
            Whether a save to `location` was started. One on the nodes alone does not count.

        Raises:
            Preempted: The job was asked to stop, and this step is committed. Uncaught, it exits with code 75.
            CheckpointError: Any error of `save`, from this save or from the one in flight.

        Example:
            optimizer.step()
            ckpt.maybe_save(step)
        """
        return self._guard.run("maybe_save", lambda: self._scheduler.maybe_save(step, metrics))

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
        rename: Mapping[str, str] | Callable[[str], str] | None = None,
        skip: str | Iterable[str] | None = None,
        allow_grow: bool = False,
    ) -> Restored | None:
        """Loads a checkpoint into the state. All ranks check and verify it before any live object changes.

        Args:
            which: "latest", "best" or a step. Only "latest" falls back to an older checkpoint if one is damaged.
            source: Another run or one checkpoint's folder to read from, or what another tool wrote: a safetensors
                file or folder, a `torch.save` file or a stock DCP folder. Bare weights go into the module that `only`
                names, or into the state's one module.
            only: The name of one object in the state, or several. Nothing else is read.
            rng: Whether to restore the global random generators. The default is yes, or no if `only` is given.
            allow_cast: Casts stored tensors to the dtypes of the live ones.
            allow_missing: Tolerates names that the checkpoint lacks. Those objects stay as they are.
            allow_extra: Tolerates names that the state lacks.
            strict_config: Makes a changed `config` an error instead of a warning.
            read_back: Afterwards compares the live tensors, on their devices, with the stored bits.
            low_memory: True verifies in one pass and reads again in a second. False reads once, into a copy. By
                default a local disk is read twice, and any other store only if there is no room for the copy.
            rename: Old prefixes with their new ones, or a function, for the checkpoint's names within a module.
            skip: One or several globs of names within a module. They are ignored in the checkpoint and in the state.
            allow_grow: Lets a smaller stored tensor fill the leading corner of a module's. The rest stays as built.

        Returns:
            A `Restored`, or None if "latest" was asked for and the run has never had a checkpoint.

        Raises:
            CheckpointNotFoundError: The step, the best checkpoint or the `source` does not exist.
            StateMismatchError: Names, shapes or dtypes do not fit the state. Nothing has changed.
            CorruptCheckpointError: The checkpoint is damaged, and there is none to fall back to. Or the run has had
                checkpoints, and they are gone.
            DivergedError: The run and its backup hold histories that have parted.
            FormatVersionError: A newer release wrote the checkpoint.
            UnsupportedStateError: The `source` holds a pickle that could run code.
            StorageError: The store refused or did not answer.
            PartialRestoreError: An object failed after others had changed. Saves are refused until a restore succeeds.
            UsageError: An argument is invalid, or differs between ranks.

        Example:
            if ckpt.restore() is None:
                ckpt.restore("best", source="runs/pretrained", only="model", skip="head.*")
        """

        def restore() -> Restored | None:
            # A bad argument is raised before the ranks meet, or it would leave the others in a collective.
            flags = allow_cast, allow_missing, allow_extra, strict_config, read_back, low_memory
            options = RestoreOptions.of(only, rng, *flags, Renaming.of(rename, skip), allow_grow)
            loader = LiveLoader(self._state, options, self._settings.config, self._job.group, self._snapshot)
            wanted, store = parse_which(which), self._settings.open_source(source)
            self._job.meet("restore", 0)
            with loader.loading():
                done = self._job.restore(loader, wanted, store)
            return loader.result(done.skipped, done.verdict, done.tier) if done else None

        return self._guard.run("restore", restore)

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
        """Does a piece of work, such as an evaluation, once for a step. A restarted job gets the stored results.

        Call it before that step's `maybe_save`, because a job that resumes from the step does not come back to it.
        It takes no run over, so an evaluator may call it beside a live trainer.

        Args:
            name: A plain file name that tells this work from other work at the same step.
            step: The step that the results belong to.
            items: What to work on. Each rank gets every world-size-th item.
            work: A function that takes a rank's items and returns one result for each.
            files: A function that takes all results, on rank 0, and returns file names with their bytes or paths.
            provenance: A dict, dataclass or `argparse.Namespace` to store with the results.

        Returns:
            A `Milestone` with the results in the items' order.

        Raises:
            UsageError: A name is invalid, the ranks disagree, or `work` returned the wrong number of results.
            UnsupportedStateError: A result cannot be stored.
            CheckpointError: `work` or `files` raised, or the store failed. Nothing was committed.

        Example:
            done = ckpt.milestone("eval", step, range(len(dataset)), lambda indices: [score(i) for i in indices])
        """
        job, user = self._job, InterruptibleWork(items, work, files)
        results, stored, reused = self._guard.run(
            "milestone", lambda: job.milestone(MilestoneCall(name, job.meet("milestone", step), user, provenance))
        )
        return Milestone(decode_results(results), stored, reused)

    def _close(self, error: BaseException | None, is_abandoned: bool) -> None:
        with contextlib.closing(self._scheduler):
            if error is not None or is_abandoned:
                is_news = error is not None and not isinstance(error, SystemExit)
                self._group.leave(f"left the job with {error!r}" if is_news else None)
            if is_abandoned:
                self._job.abandon()
            else:
                self._guard.run("close", self._job.close)

    def _configure(self, arguments: dict[str, Any]) -> str:
        """Returns what must be the same on all ranks."""
        LiveState(self._state)
        self._settings, self._policy, notice = (
            Settings.checked(arguments),
            Policy.checked(arguments),
            arguments["notice"],
        )
        self._notice = notice if notice is None or isinstance(notice, CloudNotice) else CloudNotice(notice)
        places = [store.url for store in self._settings.stores] + ["a local_dir"] * bool(self._settings.local_dir)
        return f"{' and '.join(places)} with {self._policy}"
