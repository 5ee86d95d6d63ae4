"""A job's background backup.

Rank zero chooses a checkpoint and puts a hold on it; the other ranks see the hold and copy their own files. They
meet only on storage, so a slow backup cannot hold up a collective.
"""

from __future__ import annotations

import threading
import time

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, MissingFileError
from dist_ckpt.events import Event, Reporter, log
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run import backup, pins
from dist_ckpt.run.catalog import Catalog, Entry
from dist_ckpt.run.milestones import copy_milestones
from dist_ckpt.run.retention import Keep, apply_retention
from dist_ckpt.run.search import check_same_run
from dist_ckpt.storage import Store

_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 30.0
_LONGEST_POLL = 2.0
_PATIENCE = 10.0  # before rank zero copies the files of a rank that shows no progress


class Mirror:
    def __init__(self, run: Store, target: Store, keep: Keep, report: Reporter, rank: int, world_size: int) -> None:
        self._source, self._target = Run(run), Run(target)
        self._keep, self._report, self._rank, self._world_size = keep, report, rank, world_size
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._latest: CheckpointId | None = None
        self._requested = 0  # counts the calls that ask for another round
        self._answered = 0  # the last request to have had a whole round
        self._stopped = False
        self._copied: set[CheckpointId] = set()
        self._damaged: set[CheckpointId] = set()
        self._milestones: set[str] = set()

    def notify(self, committed: CheckpointId | None = None) -> int:
        """There is something new to copy."""
        with self._changed:
            self._latest = committed or self._latest
            self._requested += 1
            if self._thread is None and self._latest is not None:
                self._thread = threading.Thread(target=self._work, name="dist_ckpt-backup", daemon=True)
                self._thread.start()
            self._changed.notify_all()
            return self._requested

    def wait(self, seconds: float) -> None:
        """On rank zero: wait for one more round, which copies what is left or fails."""
        if self._rank != 0 or self._latest is None:
            return
        request = self.notify()
        with self._changed:
            self._changed.wait_for(lambda: self._answered >= request, seconds)
        if self._latest not in self._copied:
            log.warning(
                "Step %d is committed in %s but is not in the backup. `dist-ckpt backup` can copy it.",
                self._latest.step,
                self._source.run.url,
            )

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _work(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._stopped and self._latest is not None:
            request, latest = self._requested, self._latest
            timeout: float | None
            try:
                if self._rank == 0:
                    self._lead(latest)
                else:
                    self._follow(latest)
                timeout = None if self._rank == 0 else min(pause, _LONGEST_POLL)
            except Exception as error:
                if self._stopped:
                    return
                detail = f"{error} Training goes on, and the backup will be tried again."
                if self._rank == 0:
                    self._report(Event("backup_failed", latest.step, self._target.run.url, detail=detail))
                else:
                    log.info("Rank %d could not copy its files: %s", self._rank, detail)
                timeout = pause = min(max(pause, 1.0), _LONGEST_PAUSE)
            with self._changed:
                self._answered = request
                self._changed.notify_all()
                woken = self._changed.wait_for(lambda: self._stopped or self._requested > self._answered, timeout)
            pause = _SHORTEST_PAUSE if woken else min(2 * pause, _LONGEST_PAUSE)

    def _share(self, checkpoint: Checkpoint) -> range:
        return range(self._rank, checkpoint.summary.world_size, self._world_size)

    def _follow(self, latest: CheckpointId) -> None:
        for found in pins.Marks(self._source.run).marked("hold", pins.job_owner(latest.generation)) - self._copied:
            if not self._target.entry(found).committed:
                checkpoint = self._source.entry(found).open()
                folder = self._target.run.child(found.folder)
                backup.copy_ranks(checkpoint, folder, self._share(checkpoint), cancelled=lambda: self._stopped)
            self._copied.add(found)

    def _lead(self, latest: CheckpointId) -> None:
        source, target = self._source.run, self._target.run
        check_same_run(source, target)
        tried = set(self._damaged)
        while not self._stopped:
            # Chosen afresh each time, so that the newest commit goes first.
            waiting = backup.missing_from(self._source, self._target, self._keep)
            entry = next((entry for entry in waiting if entry.summary and entry.id not in tried), None)
            if entry is not None:
                tried.add(entry.id)
                self._copy(entry, pins.job_owner((self._latest or latest).generation))
            copy_milestones(source, target, self._milestones)
            backup.copy_pins(source, self._target)
            # Folders without a manifest that are still waiting are copies to be continued.
            spare = {waiter.id for waiter in waiting} - tried
            generation = (self._latest or latest).generation
            for failure in apply_retention(self._target, self._keep, self._report, generation, spare):
                log.warning("An old backup could not be deleted; trying again after the next one. %s", failure)
            if entry is None:
                return

    def _copy(self, entry: Entry, owner: str) -> None:
        started = time.monotonic()
        try:
            checkpoint = entry.open()
            with backup.copying(checkpoint, self._source.run, self._target.run, owner) as folder:
                backup.copy_ranks(checkpoint, folder, self._share(checkpoint), cancelled=lambda: self._stopped)
                late = self._await_others(checkpoint, folder, max(_PATIENCE, 2 * (time.monotonic() - started)))
                backup.copy_ranks(checkpoint, folder, late, cancelled=lambda: self._stopped)
                backup.publish_copy(checkpoint, folder)
        except (MissingFileError, CheckpointNotFoundError):
            self._source.forget(entry.id)  # retention came first
        except CorruptCheckpointError as error:
            self._damaged.add(entry.id)
            self._report(Event("backup_failed", entry.id.step, self._target.run.url, detail=str(error)))
        else:
            self._copied.add(entry.id)
            size = checkpoint.summary.bytes
            self._report(Event("backed_up", entry.id.step, folder.url, size, time.monotonic() - started))

    def _await_others(self, checkpoint: Checkpoint, folder: Store, patience: float) -> list[int]:
        """Returns the ranks whose files stopped arriving."""
        seen: dict[str, int] = {}
        since, pause = time.monotonic(), _SHORTEST_PAUSE
        while True:
            visible = folder.sizes()
            late = backup.unfinished_ranks(checkpoint, visible)
            if visible != seen:
                seen, since = visible, time.monotonic()
            if not late or self._stopped or time.monotonic() - since > patience:
                return late
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL)
