"""Taking each new checkpoint of a run once, beside the job that writes them."""

from __future__ import annotations

from collections.abc import Iterator

from dist_ckpt.errors import CorruptCheckpointError, StorageError
from dist_ckpt.events import log
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.reader.saved import SavedCheckpoint
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.run import MAX_LISTINGS, Run
from dist_ckpt.run.view import RunView

_FIRST = CheckpointId(0, 0, 0)
_SHORTEST_PAUSE, _LONGEST_LOCAL_PAUSE, _LONGEST_PAUSE = 0.1, 1.0, 5.0


def open_if_there(entry: Entry) -> SavedCheckpoint | None:
    """None, with a warning, if it has been deleted or its manifest is damaged."""
    for is_last_try in (False, True):
        try:
            return SavedCheckpoint(entry)
        except (CorruptCheckpointError, StorageError) as error:
            if is_deleted(entry.folder):
                log.warning("Step %d is passed over: %s was deleted meanwhile.", entry.id.step, entry.folder.url)
                break
            if isinstance(error, CorruptCheckpointError):
                log.warning("Step %d is passed over, because it is damaged: %s", entry.id.step, error)
                break
            if is_last_try:
                raise
    return None


class Follower(Iterator[SavedCheckpoint]):
    """It begins with the latest checkpoint. It is no generator, so that it can go on after an error or Ctrl-C."""

    def __init__(self, run: Run, timeout: float) -> None:
        self._run, self._timeout = run, timeout
        view = run.view()
        self._alone = view.entries if view.is_one_checkpoint else None
        self._run_id = view.head.run_id if view.head else None
        self._start = view.head.id if view.head else _FIRST  # no checkpoint before it is wanted
        self._taken: set[tuple[CheckpointId, str]] = set()
        self._last: CheckpointId | None = None
        self._longest_pause = _LONGEST_LOCAL_PAUSE if run.store.is_local() else _LONGEST_PAUSE

    def __next__(self) -> SavedCheckpoint:
        runtime = self._run.runtime
        started = runtime.monotonic()
        while True:
            waited = runtime.monotonic() - started  # before the look, so that the last one begins after the timeout
            is_last_look = waited >= self._timeout
            if (is_last_look or self._alone or self._has_news()) and (entry := self._next_entry()):
                saved = open_if_there(entry)
                self._taken.add((entry.id, entry.job))
                self._start = self._last = entry.id
                if saved is not None:
                    return saved
            elif is_last_look or self._alone:
                raise StopIteration
            else:
                runtime.sleep(min(max(_SHORTEST_PAUSE, waited / 4), self._longest_pause, self._timeout - waited))

    def _next_entry(self) -> Entry | None:
        """Asked anew for each checkpoint, as a rollback may have abandoned those that were waiting."""
        if self._alone:
            return None if self._taken else self._alone[0]
        for _ in range(MAX_LISTINGS):
            view = self._run.view()
            if not view.commits:
                return None
            # This listing begins after the newest commit was seen, so it lacks nothing that came before that.
            ids = self._run.ids()
            entry = self._first_waiting(view, ids)
            if entry or view.commits[0].id in ids:  # or else retention has been quicker, and there is a newer one
                return entry
        raise self._run.outrun()

    def _first_waiting(self, view: RunView, ids: list[CheckpointId]) -> Entry | None:
        if view.head and view.head.run_id != self._run_id:  # the folder was emptied, and the ids may begin again
            self._run_id, self._start = view.head.run_id, _FIRST
        waiting = [found for found in ids if self._start <= found <= view.commits[0].id]
        for found in reversed(waiting):
            entry = self._run.entry(found)
            if not entry.committed or (found, entry.job) in self._taken or not view.line.includes(found, entry.job):
                continue
            again = (self._run.entry(later) for later in waiting if later > found and later.step == found.step)
            if not any(one.summary and view.line.includes(one.id, one.job) for one in again):
                return entry
        return None

    def _has_news(self) -> bool:
        """One listing, and a look into each folder that a save is still writing. What it misses, the next one finds."""
        ids = self._run.ids()
        if self._last not in ids:
            return bool(ids)
        return any(self._run.entry(found).committed for found in ids if found > self._start)
