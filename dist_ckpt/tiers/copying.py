"""Copying checkpoints between stores: verified on the way out and again where they land, manifest last."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from dist_ckpt.errors import CorruptCheckpointError, FormatVersionError, StorageError
from dist_ckpt.events import Progress
from dist_ckpt.format.names import MANIFEST, CheckpointId, is_own_file, receipt_name
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.run import commit, pins
from dist_ckpt.run.cloning import CloneRules
from dist_ckpt.run.entry import read_entry
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.verify import buffers_for, read_and_check
from dist_ckpt.storage import Store
from dist_ckpt.tiers.neighbours import Neighbours


@contextlib.contextmanager
def holding(found: CheckpointId, source: Store | None, target: Store, owner: str | None) -> Iterator[None]:
    """Keep retention away at both ends. `source` is the checkpoint's run, if it has one."""
    with contextlib.ExitStack() as held:
        held.enter_context(pins.marking(target, found, "hold", owner))
        _require_no_deletion(target, found)
        if source is not None:
            with contextlib.suppress(StorageError):  # a read-only source can still be copied
                held.enter_context(pins.marking(source, found, "hold", owner))
            pins.require_present(source, found)
        yield


def copy_ranks(
    checkpoint: Checkpoint,
    folder: Store,
    ranks: Iterable[int],
    rules: CloneRules,
    *,
    workers: int = 2,
    progress: Progress | None = None,
    cancelled: Callable[[], bool] = lambda: False,
) -> int:
    """Copy these ranks' files, then their receipts. Returns the bytes put there; sound files are not sent again."""
    ranks = list(ranks)
    checkpoint.fetch_receipts(ranks)
    present = folder.sizes()
    files = [(rank, file) for rank in ranks for file in checkpoint.receipt(rank).files]
    buffers, neighbours = buffers_for(files), Neighbours(folder, checkpoint.summary.id, rules)

    def copy_file(item: tuple[int, ShardFile]) -> int:
        rank, file = item
        if cancelled():
            raise StorageError(f"The copy to {folder.url} was stopped before it finished.")
        with buffers.borrow() as buffer:
            data = buffer[: file.size]
            needed = present.get(file.name) != file.size or read_and_check(folder, rank, file, data) is not None
            if needed:
                place_file(folder, rank, file, data, neighbours, (checkpoint.folder, file))
        if progress:
            progress(file.size)
        return file.size if needed else 0

    def copy_receipt(rank: int) -> int:
        name, data = receipt_name(rank), checkpoint.receipt_bytes(rank)
        if name in present and folder.holds(name, data):
            return 0
        folder.put(name, data)
        if not folder.holds(name, data):
            raise StorageError(f"The copy did not arrive whole: {folder.url_of(name)} differs from its source.")
        return len(data)

    written = sum(folder.runtime.map(copy_file, files, workers))
    # Another copier may have cloned from the same origins meanwhile. Each looks afterwards, so one of them sees it.
    afterwards = Neighbours(folder, checkpoint.summary.id, rules)
    for rank, file in files:
        if afterwards.shares_too_much(file):
            with buffers.borrow() as buffer:
                place_file(folder, rank, file, buffer[: file.size], None, (checkpoint.folder, file))
    if files:
        folder.sync()  # also what an earlier copy left, which may have been killed before this
    return written + sum(folder.runtime.map(copy_receipt, ranks, workers))


def place_file(
    folder: Store,
    rank: int,
    file: ShardFile,
    data: memoryview,
    neighbours: Neighbours | None,
    source: tuple[Store, ShardFile],
) -> None:
    """Clone a file into the folder or else copy it from `source`, through `data`. Either way it is read back."""
    if neighbours and neighbours.clone(rank, file) and read_and_check(folder, rank, file, data) is None:
        return
    if damage := read_and_check(source[0], rank, source[1], data):
        raise CorruptCheckpointError(str(damage))
    folder.write(file.name, [data], file.size)
    if damage := read_and_check(folder, rank, file, data):
        raise StorageError(f"The copy did not arrive whole: {damage}")


def unfinished_ranks(checkpoint: Checkpoint, visible: dict[str, int]) -> list[int]:
    """The ranks whose receipt or files are not among `visible`."""
    ranks = range(checkpoint.summary.world_size)
    checkpoint.fetch_receipts(ranks)
    return [
        rank
        for rank in ranks
        if receipt_name(rank) not in visible
        or not commit.all_present({file.name: file.size for file in checkpoint.receipt(rank).files}, visible)
    ]


def unvouched_ranks(checkpoint: Checkpoint, folder: Store, ranks: Sequence[int]) -> list[int]:
    """Those of the ranks whose sound receipt is not there. A rank writes it once it has verified its files."""
    unfinished = set(unfinished_ranks(checkpoint, folder.sizes()))

    def is_vouched(rank: int) -> bool:
        return rank not in unfinished and folder.holds(receipt_name(rank), checkpoint.receipt_bytes(rank))

    return [rank for rank, vouched in zip(ranks, folder.map(is_vouched, ranks), strict=True) if not vouched]


def is_withheld(folder: Store) -> bool:
    """Whether a store that answers refuses one of the folder's files, as it does once they are archived."""
    names = [name for name in folder.sizes() if is_own_file(name)]
    try:
        Checkpoint(folder)
        folder.map(lambda name: folder.read_into(name, 0, [memoryview(bytearray(1))]), names)
    except (StorageError, CorruptCheckpointError, FormatVersionError) as error:
        return isinstance(error, StorageError) and bool(folder.names())
    return False


def publish_copy(checkpoint: Checkpoint, folder: Store) -> None:
    run, found, visible = folder.parent(), checkpoint.summary.id, folder.sizes()
    if unfinished_ranks(checkpoint, visible):
        raise StorageError(f"Files vanished from {folder.url} during the copy.")
    if MANIFEST in visible and read_entry(run, found).is_damaged:
        folder.delete(MANIFEST)
    # Whoever made the folder or wrote a receipt may have been killed before it was durable.
    run.sync()
    folder.sync()
    commit.publish(folder, checkpoint.manifest_bytes)
    # A sweep that has not announced itself by now will see the manifest, and one that is over shows in the files.
    _require_no_deletion(run, found)
    if unfinished_ranks(checkpoint, folder.sizes()) or not folder.holds(MANIFEST, checkpoint.manifest_bytes):
        folder.delete(MANIFEST)
        raise StorageError(f"The copy did not arrive whole in {folder.url}.")


def _require_no_deletion(run: Store, found: CheckpointId) -> None:
    if found in pins.Marks(run).marked("deleting"):
        raise StorageError(f"{run.url_of(found.folder)} is being deleted, and can be copied there once that is over.")
