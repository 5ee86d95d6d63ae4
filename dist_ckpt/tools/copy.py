"""`dist-ckpt backup`: one process copies a run, or one checkpoint, into another run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from dist_ckpt.errors import CorruptCheckpointError, StorageError, UsageError
from dist_ckpt.events import Event, Meter, log
from dist_ckpt.format.names import CheckpointId, is_own_file
from dist_ckpt.run import pins
from dist_ckpt.run.prune import prune
from dist_ckpt.run.retention import Keep
from dist_ckpt.run.run import MAX_LISTINGS, Run
from dist_ckpt.run.search import with_checkpoint
from dist_ckpt.run.view import Which
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.storage.local import LocalStore, final_name
from dist_ckpt.tiers import copying
from dist_ckpt.tiers.replicator import Replicator
from dist_ckpt.tiers.tier import Tier


class CopyCommand(Replicator):
    """Reports "backed_up", "backup_failed" (a checkpoint that cannot be read) and "deleted" (at the target)."""

    def __init__(
        self,
        source: Run,
        target: Run,
        keep: Keep,
        report: Callable[[Event], object],
        meter: Meter,
        *,
        workers: int,
        recheck: bool = False,
    ) -> None:
        if target.is_one_checkpoint():
            raise UsageError(f"{target.url} is one checkpoint, and is never written to. Copy to a run's folder.")
        if _is_same_place(source.store, target.store):
            raise UsageError(f"{target.url} is where the checkpoints already are. Copy to another location.")
        super().__init__(source, Tier(target, keep), report, recheck=recheck)
        self._meter, self._workers = meter, workers

    def copy_once(self, which: Which | None = None) -> None:
        """Copy one checkpoint, or by default all that the source has now."""
        if which is not None or self.source.is_one_checkpoint():
            with_checkpoint(self.source, "latest" if which is None else which, self._copy_chosen)
            self._tidy(set())
            return
        for _ in range(MAX_LISTINGS):
            commits = self.source.view().commits
            if not commits:
                raise self.source.no_checkpoint()
            # A job that saves faster than this copies must not keep it going for ever: newer commits are left.
            limit = commits[0].id
            self.catch_up(limit)
            if limit in self.failures or any(entry.id >= limit for entry in self.target.view().commits):
                return
        raise self.source.outrun()

    def follow(self, interval: float) -> None:
        """Mirror a live run until interrupted. Only the first round fails when a store does."""
        if self.source.is_one_checkpoint():
            raise UsageError(f"{self.source.url} is one checkpoint, which never changes. Follow the run's folder.")
        if not self.source.ids():
            log.warning("There is no checkpoint in %s yet. Waiting for one.", self.source.url)
        self.catch_up()
        while True:
            self.source.runtime.sleep(interval)
            try:
                self.catch_up()
            except (StorageError, CorruptCheckpointError) as error:
                log.warning("%s Trying again in %g s.", error, interval)

    def _copy_chosen(self, checkpoint: Checkpoint) -> None:
        summary = checkpoint.summary
        latest, there = self.target.view().head, self.target.entry(summary.id).summary
        if (latest and latest.run_id != summary.run_id) or (there and there != summary):
            raise UsageError(
                f"{checkpoint.url} and {self.target.url} are of two different runs, which must not be mixed. "
                "Copy to a new location."
            )
        around = Run(checkpoint.folder).around()
        run = around[0] if around and around[1] == summary.id else None
        if there is None or self._recheck:
            self.copy(checkpoint, run)
        if run is not None:
            copying.copy_pins(run.store, self.target)

    def _copy_files(self, checkpoint: Checkpoint, folder: Store) -> int:
        summary = checkpoint.summary
        leftovers = [name for name in folder.names() if is_own_file(name) and final_name(name) != name]
        with self._meter(f"Copying step {summary.step}", summary.bytes) as progress:
            ranks = range(summary.world_size)
            written = copying.copy_ranks(checkpoint, folder, ranks, workers=self._workers, progress=progress)
        for name in leftovers:  # of a copy that was killed
            folder.delete(name)
        return written

    def _tidy(self, waiting: set[CheckpointId]) -> None:
        if self.keep.last is not None and self.target.ids():
            for entry, freed in prune(self.target, self.keep, self._meter, sound=self.sound):
                self._report(Event("deleted", entry.id.step, entry.folder.url, freed))


def _is_same_place(source: Store, target: Store) -> bool:
    """With other options, one URL may name another server. Only on the same one does a mark show at both ends."""
    if isinstance(source, LocalStore) and isinstance(target, LocalStore):
        return os.path.realpath(source.root) == os.path.realpath(target.root)
    if source.url != target.url:
        return False
    owner = source.runtime.token(4)
    with contextlib.suppress(StorageError), pins.marking(source, CheckpointId(0, 0, 0), "hold", owner):
        return bool(pins.Marks(target).marked("hold", owner))
    return False
