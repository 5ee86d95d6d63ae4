"""Finding a checkpoint that loads: past damaged ones, and beside a job whose retention is deleting."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from dist_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    MissingFileError,
    StorageError,
)
from dist_ckpt.events import Event, log
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.places import Places
from dist_ckpt.run.run import MAX_LISTINGS, Run
from dist_ckpt.run.view import Which
from dist_ckpt.sources.checkpoint import Checkpoint

R = TypeVar("R")


class OvertakenError(CheckpointNotFoundError):
    """Retention has begun to delete the chosen checkpoint, so "latest" or "best" now means another."""


class Search:
    """Offers one checkpoint after another. Whoever reads one, and finds it damaged or gone, says so with `reject`."""

    def __init__(self, places: Places, which: Which) -> None:
        self.skipped: list[Event] = []
        self._places, self._which = places, which
        self._offered: Entry | None = None
        self._deletions = 0
        if places.outage:
            log.warning("The backup cannot be reached, so only %s is searched. %s", places.run.url, places.outage)

    def next(self) -> Checkpoint | None:
        """None only if the run has no checkpoint at all."""
        while entry := self.next_entry():
            try:
                return entry.open()
            except (CorruptCheckpointError, MissingFileError) as error:
                self.reject(error)
        return None

    def next_entry(self) -> Entry | None:
        view = self._places.view(self._which, whole=bool(self.skipped))
        damaged = {event.location for event in self.skipped}
        self._offered = next((entry for entry in view.candidates(self._which) if entry.folder.url not in damaged), None)
        if self._offered is None:
            self._require_empty()
        return self._offered

    def reject(self, error: CheckpointError, *, fall_back: bool = True) -> None:
        entry, run = self._offered, self._places.run
        assert entry is not None
        is_gone, is_alone = is_deleted(entry.folder), entry.folder.url == run.url
        if is_gone and is_alone:
            raise CheckpointNotFoundError(f"{run.url} was deleted while it was being read.") from None
        if is_gone or (fall_back and isinstance(error, MissingFileError)):
            for place in self._places.runs:
                place.forget(entry.id)
            self._deletions += 1
            if self._deletions == MAX_LISTINGS:
                raise run.outrun()
        elif is_alone or not fall_back:
            raise error
        else:
            self.skipped.append(Event("skipped", entry.id.step, entry.folder.url, detail=str(error)))

    def _require_empty(self) -> None:
        url = self._places.run.url
        if self.skipped:
            causes = " ".join(event.detail for event in self.skipped[:5])
            what = "Every checkpoint" if self._which == "latest" else "The requested checkpoint"
            raise CorruptCheckpointError(
                f"{what} in {url} is damaged, and nothing was restored. {causes} "
                "`dist-ckpt verify --all` shows which checkpoints are sound."
            )
        if self._places.outage:
            raise StorageError(
                f"{url} has no checkpoint and its backup cannot be reached, so this may not be a fresh run. "
                f"{self._places.outage}"
            )


def with_entry(run: Run, which: Which, work: Callable[[Entry], R]) -> R:
    """For a command, which never moves on from a damaged checkpoint, but chooses again if a job deletes it."""
    search = Search(Places(run), which)
    while entry := search.next_entry():
        try:
            return work(entry)
        except (CorruptCheckpointError, MissingFileError) as error:
            search.reject(error, fall_back=False)
        except OvertakenError as error:
            if isinstance(which, int):
                raise
            search.reject(MissingFileError(str(error)))
    raise run.no_checkpoint()


def with_checkpoint(run: Run, which: Which, work: Callable[[Checkpoint], R]) -> R:
    return with_entry(run, which, lambda entry: work(entry.open()))
