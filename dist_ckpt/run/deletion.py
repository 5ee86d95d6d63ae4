"""Deleting safely, beside jobs, copies and pins."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, MissingFileError, StorageError
from dist_ckpt.events import Event, Progress
from dist_ckpt.format.names import MANIFEST, is_own_file
from dist_ckpt.run import pins
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.sources.verify import verify
from dist_ckpt.storage import Store


def require_firm(ledger: Ledger, entry: Entry, progress: Progress | None = None) -> None:
    """Before anything older goes on its account: a checkpoint must be whole, durable, and not about to be swept.

    With `progress` every byte is read, and without it only receipts and sizes. `MissingFileError` if it is gone.
    """
    if entry.id in ledger.firm:
        return
    try:
        damage = verify(entry.open(), read_data=progress is not None, progress=progress)
        pins.require_present(ledger.store, entry.id)
        if damage:
            raise CorruptCheckpointError(str(damage[0]))
        entry.folder.sync()  # whoever published it may have been killed before that
    except (CheckpointNotFoundError, CorruptCheckpointError, StorageError) as error:
        if isinstance(error, CheckpointNotFoundError) or is_deleted(entry.folder):
            raise MissingFileError(f"{entry.folder.url} has been deleted, or is being deleted now.") from error
        raise
    ledger.firm.add(entry.id)


def delete_all(
    ledger: Ledger, doomed: Sequence[Entry], report: Callable[[Event], object], *, is_full: bool = False
) -> list[StorageError]:
    """What fails is returned, and stays in the ledger."""
    failures, runtime = [], ledger.store.runtime
    patience = ledger.store.deadline / 2  # a silent store must cost one deadline, not one for each folder
    for entry in doomed:
        started = runtime.monotonic()
        try:
            freed = delete_entry(ledger, entry, is_full=is_full)
        except StorageError as error:
            failures.append(error)
            patience -= runtime.monotonic() - started
            if patience < 0:
                break
            continue
        if freed is not None:
            detail = "" if entry.committed else "an attempt that was never committed"
            report(Event("deleted", entry.id.step, entry.folder.url, freed, runtime.monotonic() - started, detail))
    return failures


def delete_entry(ledger: Ledger, entry: Entry, *, is_full: bool = False) -> int | None:
    """Returns the bytes freed, or None if the folder was left alone."""
    store, found = ledger.store, entry.id
    folder = store.child(found.folder)
    if entry.is_damaged and not ledger.reread(found).is_damaged:
        return None
    with _announced(store, entry):
        if pins.Marks(store).protect(entry, is_full=is_full):
            return None
        if store.remove_link(found.folder):  # what it points to is not ours
            ledger.drop(found)
            return 0
        if entry.committed:
            # Durably first: a crash must not leave a manifest whose files are gone.
            ledger.run.forget(found)
            folder.delete(MANIFEST)
            ledger.drop(found)
            ledger.begin(found)
        sizes = {name: size for name, size in folder.sizes().items() if is_own_file(name)}
        if MANIFEST in sizes:  # committed since the listing
            ledger.reread(found)
            return None
        shared = {name for name, link in folder.links().items() if link.names > 1}
        if sizes:
            _sync_unless_gone(folder)
            folder.delete_many(list(sizes))
            if not entry.committed:
                folder.delete(MANIFEST)  # a fenced job may have published it just now, over files that are gone
        store.remove_folder(found.folder)
    ledger.drop(found)
    return entry.manifest_size + sum(size for name, size in sizes.items() if name not in shared) if sizes else None


@contextlib.contextmanager
def _announced(store: Store, entry: Entry) -> Iterator[None]:
    """A store too full for a mark takes no pin or copy either, and must still be freed."""
    with contextlib.ExitStack() as marked:
        try:
            marked.enter_context(pins.marking(store, entry.id, "deleting"))
        except StorageError as error:
            if not error.is_full:
                raise
        yield


def _sync_unless_gone(folder: Store) -> None:
    try:
        folder.sync()
    except StorageError:
        if folder.names():
            raise
