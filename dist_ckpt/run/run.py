"""The checkpoints at one location."""

from __future__ import annotations

import functools

from dist_ckpt.errors import CheckpointNotFoundError, StorageError, UsageError
from dist_ckpt.format.manifest import Summary
from dist_ckpt.format.names import GENERATIONS, MANIFEST, CheckpointId, is_own_file
from dist_ckpt.run.entry import Entry, read_entry
from dist_ckpt.run.view import ALL, RunView, Which
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.foreign.names import others_checkpoints
from dist_ckpt.storage import Store

MAX_LISTINGS = 20


class Run:
    """A run's folder, or one checkpoint's. It remembers the summaries it has read, since a manifest never changes."""

    def __init__(self, store: Store) -> None:
        self.store, self.url, self.runtime = store, store.url, store.runtime
        self._known: dict[CheckpointId, Entry] = {}

    def with_deadline(self, seconds: float) -> Run:
        other = Run(self.store.with_deadline(seconds))
        other._known = dict(self._known)
        return other

    def view(self, which: Which = "latest") -> RunView:
        """One listing that a live job's retention has not misled, with the manifests that `which` depends on."""
        earlier = None
        for _ in range(MAX_LISTINGS):
            names = self._names(which)
            if self._is_one_checkpoint(names):
                return RunView.of_one(Entry.of(Checkpoint(self.store)))
            ids = self._ids(names)
            view = RunView(self.url, ids, self._read(ids, which))
            # A listing is no snapshot, so "nothing" is believed only when two agree.
            if (view.commits or ids == earlier) and not self._was_overtaken(view, which):
                return view
            earlier = ids
        raise self.outrun()

    def ids(self) -> list[CheckpointId]:
        """Newest first."""
        return self._ids(self.store.names())

    def entries(self) -> list[Entry]:
        """Newest first. Unlike a view, this may miss a commit that is made meanwhile."""
        return self._read(self._ids(self._names(ALL)), ALL)

    def entry(self, found: CheckpointId) -> Entry:
        entry = self._known.get(found) or read_entry(self.store, found)
        if entry.summary is not None:
            self._known[found] = entry
        return entry

    def remember(self, summary: Summary, manifest_size: int) -> Entry:
        folder = self.store.child(summary.id.folder)
        entry = self._known[summary.id] = Entry(summary.id, folder, summary, manifest_size=manifest_size)
        return entry

    def forget(self, found: CheckpointId) -> None:
        self._known.pop(found, None)

    def is_one_checkpoint(self) -> bool:
        """Whether the location is one checkpoint and not a run. Refuses those that only look like an empty run."""
        return self._is_one_checkpoint(self.store.names())

    def others_checkpoints(self) -> list[str]:
        """Another tool's checkpoints here, if there is none of ours. It refuses as `is_one_checkpoint` does."""
        names = self.store.names()
        has_ours = self._is_one_checkpoint(names) or any(map(CheckpointId.parse, names))
        return [] if has_ours else others_checkpoints(names)

    def around(self) -> tuple[Run, CheckpointId] | None:
        """For one checkpoint: the run that it is part of, and its id there. None if it was copied out of its run."""
        found, parent = CheckpointId.parse(self.store.name), self.store.parent()
        return (Run(parent), found) if found and parent.names(GENERATIONS) else None

    def require_written(self) -> None:
        """A run may have no checkpoint yet, but a place where no job has written is most likely a typing mistake."""
        if not any(name == GENERATIONS or CheckpointId.parse(name) for name in self.store.names()):
            raise self.no_checkpoint()

    def no_checkpoint(self) -> CheckpointNotFoundError:
        return CheckpointNotFoundError(f"There is no checkpoint in {self.url}. Check the location.")

    def outrun(self) -> StorageError:
        return StorageError(
            f"Checkpoints in {self.url} are deleted faster than they can be read. "
            "Pin one and give its step, or raise the writing job's keep_last."
        )

    def _names(self, which: Which) -> list[str]:
        """The search for the latest stops at the first manifest, so old folders cost it nothing, even empty ones."""
        return self.store.names() if which == "latest" else self.store.live_names()

    def _ids(self, names: list[str]) -> list[CheckpointId]:
        ids = sorted(filter(None, map(CheckpointId.parse, names)), reverse=True)
        known = self._known
        self._known = {found: entry for found in ids if (entry := known.get(found))}
        return ids

    def _read(self, ids: list[CheckpointId], which: Which) -> list[Entry]:
        if which in (ALL, "best"):
            return self.store.map(functools.partial(self._entry_in_time, []), ids)
        entries, has_head = [], False
        read = functools.partial(self._entry_in_time, [])
        for found in ids:
            if not has_head or found.step == which:
                entries.append(read(found))
                has_head |= entries[-1].summary is not None
        return entries

    def _entry_in_time(self, failed_seconds: list[float], found: CheckpointId) -> Entry:
        """A manifest that the store refuses is passed over, but a store that fails on all must not cost all day."""
        started = self.runtime.monotonic()
        entry = self.entry(found)
        if isinstance(entry.error, StorageError):
            failed_seconds.append(self.runtime.monotonic() - started)
            if sum(failed_seconds) > self.store.deadline / 2:
                raise entry.error
        return entry

    def _was_overtaken(self, view: RunView, which: Which) -> bool:
        """Whether a folder that had no manifest may have lost it to a live job's retention since the listing.

        What was read then makes an old checkpoint, or none, look like the latest. Retention deletes only after a
        newer commit, so that commit is looked for: oldest first, and then among folders that are new.
        """
        oldest = None
        for found in (entry.id for entry in reversed(view.entries) if not entry.committed):
            if not self.entry(found).committed:
                oldest = oldest or found
            elif oldest is not None:
                return True
        if oldest is None:
            return False
        return any(found > oldest for found in set(self._ids(self._names(which))) - set(view.ids))

    def _is_one_checkpoint(self, names: list[str]) -> bool:
        if any(map(CheckpointId.parse, names)):
            return False
        if MANIFEST in names:
            return True
        if any(map(is_own_file, names)) or CheckpointId.parse(self.store.name):
            raise UsageError(
                f"{self.url} has no {MANIFEST}: that checkpoint was never committed, or has been deleted. "
                "Give the run's folder to get its latest checkpoint."
            )
        if ".metadata" in names:
            raise UsageError(
                f"{self.url} is a stock DCP checkpoint. Give the run a new location, and load this one with "
                "Checkpointer.restore(source=...) or with dcp.load."
            )
        return False
