"""`dist-ckpt backup`: one process copies a run, or one checkpoint, into another run."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable

from dist_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FormatVersionError,
    MissingFileError,
    StepMismatchError,
    StorageError,
    UsageError,
)
from dist_ckpt.events import Event, log
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.format.names import CheckpointId, is_own_file
from dist_ckpt.run import backup, pins
from dist_ckpt.events import Meter
from dist_ckpt.run.catalog import Catalog, Entry, is_checkpoint_folder
from dist_ckpt.run.choose import MAX_LISTINGS, is_deleted, no_checkpoint, run_around, with_checkpoint
from dist_ckpt.run.history import History, line_of
from dist_ckpt.run.milestones import copy_milestones
from dist_ckpt.run.retention import Keep
from dist_ckpt.run.search import check_same_run
from dist_ckpt.run.upkeep import prune
from dist_ckpt.storage import Store
from dist_ckpt.storage.local import LocalStore, final_name


class Copier:
    """Reports "backed_up", "backup_failed" (a checkpoint that cannot be read) and "deleted" (at the target)."""

    def __init__(
        self,
        source: Store,
        target: Store,
        keep: Keep,
        report: Callable[[Event], object],
        meter: Meter,
        *,
        workers: int,
        recheck: bool = False,
    ) -> None:
        if is_checkpoint_folder(target):
            raise UsageError(f"{target.url} is one checkpoint, and is never written to. Copy to a run's folder.")
        if _is_same_place(source, target):
            raise UsageError(f"{target.url} is where the checkpoints already are. Copy to another location.")
        self._source, self._target = Run(source), Run(target)
        self._keep, self._report, self._meter, self._workers, self._recheck = keep, report, meter, workers, recheck
        self._sound: set[CheckpointId] = set()  # verified at the target
        self._milestones: set[str] = set()
        self.failures: dict[CheckpointId, CheckpointError] = {}

    def copy_once(self, which: str | int | None = None) -> None:
        """Copy one checkpoint, or by default all that the source has now."""
        source = self._source.run
        if which is not None or is_checkpoint_folder(source):
            with_checkpoint(source, "latest" if which is None else which, self._copy_chosen)
            self._tidy()
            return
        with_nothing = 0
        for _ in range(MAX_LISTINGS):
            check_same_run(source, self._target.run)
            # A job that saves faster than this copies must not keep it going for ever: newer commits are left.
            newest = next(History([self._source]).commits(), None)
            if newest is None:
                with_nothing += 1
                if with_nothing == 2:
                    raise no_checkpoint(source)
            elif self._catch_up(newest.id):
                return
        raise StorageError(f"Checkpoints in {source.url} are deleted faster than they can be copied. Pin one.")

    def follow(self, interval: float) -> None:
        """Mirror a live run until interrupted. Only the first round fails when a store does."""
        source = self._source.run
        if is_checkpoint_folder(source):
            raise UsageError(f"{source.url} is one checkpoint, which never changes. Follow the run's folder.")
        if not self._source.ids():
            log.warning("There is no checkpoint in %s yet. Waiting for one.", source.url)
        is_first = True
        while True:
            try:
                check_same_run(source, self._target.run)
                self._catch_up(None)
            except (StorageError, CorruptCheckpointError) as error:
                if is_first:
                    raise
                log.warning("%s Trying again in %g s.", error, interval)
            is_first = False
            time.sleep(interval)

    def _catch_up(self, limit: CheckpointId | None) -> bool:
        """Copy what is missing, up to `limit`. False if retention took `limit` first."""
        tried = set(self.failures)
        while True:
            # Chosen afresh each time, so that the newest goes first.
            waiting = (one for one in self._waiting() if one.id not in tried and (limit is None or one.id <= limit))
            entry = next(waiting, None)
            if entry is None:
                break
            tried.add(entry.id)
            self._try(entry)
            if limit is None:  # a round beside a fast job may never end
                self._copy_rest()
        self._copy_rest()
        return limit is None or limit in self.failures or self._has(limit)

    def _has(self, limit: CheckpointId) -> bool:
        newest = next(History([self._target]).commits(), None)
        return newest is not None and newest.id >= limit

    def _waiting(self) -> list[Entry]:
        keep, extra = self._keep, 0
        while True:
            missing = backup.missing_from(self._source, self._target, keep)
            # A checkpoint that could not be copied must not take a sound one's place among the last.
            failed = sum(entry.summary is not None and entry.id in self.failures for entry in missing)
            if self._keep.last is None or failed <= extra:
                break
            keep, extra = Keep(self._keep.last + failed, keep.every), failed
        if self.failures:
            # Nor may its absence make an abandoned checkpoint the target's latest.
            line = line_of(History([self._source]).commits())
            missing = [entry for entry in missing if entry.id in line or self._has(entry.id)]
        if self._recheck:
            there = {entry.id for entry in self._target.entries() if entry.summary} - self._sound
            missing += [entry for entry in self._source.entries() if entry.summary and entry.id in there]
        return missing

    def _try(self, entry: Entry) -> None:
        try:
            self._copy(entry.open(), self._source.run)
        except (MissingFileError, CheckpointNotFoundError):
            self._source.forget(entry.id)  # retention came first
        except (CorruptCheckpointError, StepMismatchError, FormatVersionError) as error:
            self._source.forget(entry.id)
            if not is_deleted(entry.folder):
                self.failures[entry.id] = error
                self._report(Event("backup_failed", entry.id.step, entry.folder.url, detail=str(error)))

    def _copy_chosen(self, checkpoint: Checkpoint) -> None:
        summary, target = checkpoint.summary, self._target.run
        latest, there = History([self._target]).latest_summary(), self._target.entry(summary.id).summary
        if (latest and latest.run_id != summary.run_id) or (there and there != summary):
            raise UsageError(
                f"{checkpoint.folder.url} and {target.url} are of two different runs, which must not be mixed. "
                "Copy to a new location."
            )
        around = run_around(checkpoint.folder)
        run = around[0] if around and around[1] == summary.id else None
        if there is None or self._recheck:
            self._copy(checkpoint, run)
        if run is not None:
            backup.copy_pins(run, self._target)

    def _copy(self, checkpoint: Checkpoint, run: Store | None) -> None:
        summary, started = checkpoint.summary, time.monotonic()
        was_there = self._target.entry(summary.id).summary is not None
        with backup.copying(checkpoint, run, self._target.run) as folder:
            leftovers = [name for name in folder.names() if is_own_file(name) and final_name(name) != name]
            with self._meter(f"Copying step {summary.step}", summary.bytes) as progress:
                ranks = range(summary.world_size)
                written = backup.copy_ranks(checkpoint, folder, ranks, workers=self._workers, progress=progress)
            for name in leftovers:  # of a copy that was killed
                folder.delete(name)
            backup.publish_copy(checkpoint, folder)
        self._sound.add(summary.id)
        if written or not was_there:
            self._report(Event("backed_up", summary.step, folder.url, written, time.monotonic() - started))

    def _copy_rest(self) -> None:
        copy_milestones(self._source.run, self._target.run, self._milestones)
        backup.copy_pins(self._source.run, self._target)
        self._tidy()

    def _tidy(self) -> None:
        if self._keep.last is not None and self._target.ids():
            for entry, freed in prune(self._target, self._keep, self._meter, sound=self._sound):
                self._report(Event("deleted", entry.id.step, entry.folder.url, freed))


def _is_same_place(source: Store, target: Store) -> bool:
    """With other options, one URL may name another server. Only on the same one does a mark show at both ends."""
    if isinstance(source, LocalStore) and isinstance(target, LocalStore):
        return os.path.realpath(source.root) == os.path.realpath(target.root)
    if source.url != target.url:
        return False
    owner = secrets.token_hex(4)
    with contextlib.suppress(StorageError), pins.lease(source, CheckpointId(0, 0, 0), "hold", owner):
        return bool(pins.Marks(target).marked("hold", owner))
    return False
