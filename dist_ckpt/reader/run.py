"""`open_run`."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

from dist_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    MissingFileError,
    UsageError,
    require_int,
    some,
)
from dist_ckpt.events import log
from dist_ckpt.reader import display
from dist_ckpt.reader.errors import InvalidKeyError, NotInRunError
from dist_ckpt.reader.follow import Follower, open_if_there
from dist_ckpt.reader.saved import SavedCheckpoint
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.places import Places
from dist_ckpt.run.run import Run
from dist_ckpt.run.search import Search
from dist_ckpt.run.view import ALL, Which
from dist_ckpt.storage import Location, Store, open_store

_DEADLINE_SECONDS = 300.0
_FIRST_ANSWER_SECONDS = 30.0  # a silent endpoint is most likely a mistyped one
_DISPLAY_SECONDS = 3.0


def open_run(location: Location, *, storage_options: Mapping[str, Any] | None = None) -> SavedRun:
    """Open a run for reading, with no model and no process group.

    Nothing is written and no other rank takes part, so this works on a read-only store, on one rank of a job, and
    beside the job that is training. The run that it returns looks at the store anew each time you use it:

    - `run.steps` lists the steps of the current history in ascending order.
    - `run[500]`, `run["latest"]` and `run["best"]` give a `SavedCheckpoint`. If there is no such checkpoint, they raise
      a `CheckpointNotFoundError` that is also a `KeyError`.
    - `for saved in run` goes through the checkpoints of `run.steps`. `len(run)` and `500 in run` refer to them too.
    - `run.follow(timeout=None)` yields the latest checkpoint, and then each new one as it is committed.

    Args:
        location: The run's folder, or one checkpoint's, as a path or a URL. If no job has written there yet, a warning
            is logged and the run is empty, since an evaluator may start before the trainer.
        storage_options: Options for the store's fsspec driver, such as `{"profile": "research"}`.

    Returns:
        The run, read-only.

    Raises:
        UsageError: `location` is not a path or a URL, or is a checkpoint's folder that has no manifest.
        StorageError: The store cannot be reached, the bucket does not exist, or access is denied.

    Example:
        run = open_run("s3://bucket/gpt")
        print(run.steps, run["latest"]["model/norm.weight"])
        for saved in run.follow(timeout=3600):
            model.load_state_dict(saved.state_dict("model"))
    """
    if not isinstance(storage_options, Mapping | None):
        raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    store = open_store(location, storage_options, _DEADLINE_SECONDS)
    first = Run(store.with_deadline(_FIRST_ANSWER_SECONDS))
    if not first.is_one_checkpoint() and not _is_written(first):
        log.warning("No job has written to %s yet. Check the location, unless its job is still to start.", store.url)
    return SavedRun(store)


class SavedRun:
    """The checkpoints at one location, read-only. `open_run` describes how to use it."""

    def __init__(self, store: Store) -> None:
        self._store = store  # each use makes its own `Run`, which would remember checkpoints that are half deleted
        self._warned: set[str] = set()

    @property
    def steps(self) -> list[int]:
        """The steps of the current history, ascending. One whose manifest is damaged is left out, with a warning."""
        return [entry.id.step for entry in self._history()]

    def follow(self, timeout: float | None = None) -> Iterator[SavedCheckpoint]:
        """Yield the checkpoint that is the latest now, if there is one, and then each new one once, oldest first.

        Checkpoints that are deleted, abandoned by a rollback or saved again before their turn are passed over. After
        a rollback, or when a step is saved again, a step may come a second time: it is then another checkpoint.

        Args:
            timeout: The seconds to wait for the next checkpoint before the iteration ends. The time that your loop's
                body takes does not count. None waits for ever, and 0 yields only what is there already.

        Raises:
            UsageError: `timeout` is negative or not a number.
            StorageError: The store failed for longer than it is retried. The iterator can be used again afterwards.

        Example:
            for saved in open_run("runs/gpt").follow(timeout=3600):
                try:
                    model.load_state_dict(saved.state_dict("model"))
                except CheckpointNotFoundError:
                    continue  # The trainer's keep_last deleted it during the read.
                print(saved.step, evaluate(model))
        """
        seconds: Any = math.inf if timeout is None else timeout
        if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
            raise UsageError(f"timeout must be None, or a number of seconds that is 0 or more, not {timeout!r}.")
        return Follower(Run(self._store), float(seconds))

    def __getitem__(self, which: str | SupportsIndex) -> SavedCheckpoint:
        which = _parse_which(which)
        try:
            saved = self._find(which)
        except CheckpointNotFoundError as error:
            if isinstance(which, str):
                raise NotInRunError(str(error)) from None
            saved = None
        if saved is None:
            raise self._not_found(which)
        if isinstance(which, int) and self._is_abandoned(saved):
            log.warning("Step %d (%s) is not of the current history: the run has gone back.", which, saved.location)
        return saved

    def __contains__(self, which: object) -> bool:
        if isinstance(which, SavedCheckpoint):
            return any(entry.folder.url == which.location for entry in self._history())
        with contextlib.suppress(InvalidKeyError, NotInRunError):
            which = _parse_which(which)
            return which in self.steps if isinstance(which, int) else bool(self[which])
        return False

    def __iter__(self) -> Iterator[SavedCheckpoint]:
        return filter(None, map(open_if_there, self._history()))

    def __reversed__(self) -> Iterator[SavedCheckpoint]:
        return filter(None, map(open_if_there, reversed(self._history())))

    def __len__(self) -> int:
        return len(self._history())

    def __repr__(self) -> str:
        entries, note = self._newest()
        steps = ", ".join(str(entry.id.step) for entry in entries)
        parts = filter(None, [steps and f"steps {steps}", note])
        return f"<Run {display.shown(self._store.url)}: {'; '.join(parts)}>"

    def _repr_html_(self) -> str:
        entries, note = self._newest()
        rows = [display.facts(entry.summary) for entry in entries if entry.summary]
        header = list(rows[0]) if rows else []
        return display.html_table(display.shown(self._store.url), [list(row.values()) for row in rows], header, note)

    def _history(self) -> list[Entry]:
        entries = _last_of_each_step(Run(self._store).view(ALL).current)
        for entry in entries:
            if entry.is_damaged:
                self._warn_of_damage(entry.id.step, str(entry.error))
        return [entry for entry in entries if not entry.is_damaged]

    def _warn_of_damage(self, step: int, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            log.warning("Step %d is passed over, because it is damaged: %s", step, cause)

    def _find(self, which: Which) -> SavedCheckpoint | None:
        search = Search(Places(Run(self._store)), which)
        while entry := search.next_entry():
            try:
                saved = SavedCheckpoint(entry)
            except (CorruptCheckpointError, MissingFileError) as error:
                search.reject(error, fall_back=which == "latest" or isinstance(error, MissingFileError))
            else:
                for event in search.skipped:
                    self._warn_of_damage(event.step, event.detail)
                return saved
        return None

    def _is_abandoned(self, saved: SavedCheckpoint) -> bool:
        return not Run(self._store).view().line.includes(saved._summary.id, saved._summary.job)

    def _not_found(self, which: Which) -> NotInRunError:
        url, steps = self._store.url, self.steps
        if steps and isinstance(which, int):
            nearest = sorted(sorted(steps, key=lambda step: abs(step - which))[: display.MAX_ROWS])
            label = "Its steps are" if nearest == steps else f"Of its {len(steps)} steps, the nearest are"
            return NotInRunError(f"{url} has no checkpoint of step {which}. {label}: {some(nearest, len(nearest))}.")
        if _is_written(Run(self._store)):
            return NotInRunError(f"{url} has no checkpoint yet. follow() waits for one.")
        return NotInRunError(f"There is no checkpoint in {url}, and no job has written there. Check the location.")

    def _newest(self) -> tuple[list[Entry], str]:
        """A few checkpoints and a remark. This reads few manifests, gives up soon and does not raise."""
        run = Run(self._store.with_deadline(_DISPLAY_SECONDS))
        try:
            view = run.view()
            ids = [found for found in view.ids if view.line.includes(found, "")]
            read = view.entries if view.is_one_checkpoint else run.store.map(run.entry, ids[: display.MAX_ROWS])
        except CheckpointError as error:
            return [], f"cannot be read now: {display.shown(error)}"
        entries = _last_of_each_step([one for one in read if one.committed and view.line.includes(one.id, one.job)])
        notes = [f"step {entry.id.step} cannot be read" for entry in entries if entry.error]
        notes += ["older ones are not shown"] * (len(ids) > display.MAX_ROWS) + ["no checkpoint"] * (not entries)
        return [entry for entry in entries if entry.summary], "; ".join(notes)


def _last_of_each_step(newest_first: list[Entry]) -> list[Entry]:
    by_step = {entry.id.step: entry for entry in reversed(newest_first)}
    return [by_step[step] for step in sorted(by_step)]


def _is_written(run: Run) -> bool:
    try:
        run.require_written()
    except CheckpointNotFoundError:
        return False
    return True


def _parse_which(which: object) -> Which:
    if isinstance(which, str) and which in ("latest", "best"):
        return which
    try:
        return require_int("The step", which, 0)
    except UsageError:
        raise InvalidKeyError(
            f'A run takes "latest", "best" or a step as an integer, not {which!r:.100}. '
            "To count from the end, write run[run.steps[-2]]."
        ) from None
