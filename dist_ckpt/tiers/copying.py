"""Copying checkpoints between stores: verified on the way out and again where they land, manifest last."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError, StorageError, UsageError
from dist_ckpt.events import Progress
from dist_ckpt.format.claim import Claim, read_claim
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, seal
from dist_ckpt.format.names import MANIFEST, PINS, generation_path, receipt_name
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.run import commit, pins
from dist_ckpt.run.entry import read_entry
from dist_ckpt.run.run import Run
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.verify import buffers_for, read_and_check
from dist_ckpt.storage import Store


@contextlib.contextmanager
def copying(checkpoint: Checkpoint, source: Store | None, target: Store, owner: str | None = None) -> Iterator[Store]:
    """Keep retention away at both ends, and yield the folder to fill. `source` is the checkpoint's run, if any."""
    summary = checkpoint.summary
    claim = Claim(summary.job_id, summary.run_id, summary.lineage)
    if not target.create(generation_path(summary.generation), seal(claim)):
        theirs = read_claim(target, summary.generation)
        if theirs is not None and theirs != claim:
            raise two_jobs(source or checkpoint.folder, target, summary.generation)
    with contextlib.ExitStack() as held:
        held.enter_context(pins.marking(target, summary.id, "hold", owner))
        if source is not None:
            with contextlib.suppress(StorageError):  # a read-only source can still be copied
                held.enter_context(pins.marking(source, summary.id, "hold", owner))
            pins.require_present(source, summary.id)
        yield target.child(summary.id.folder)


def copy_ranks(
    checkpoint: Checkpoint,
    folder: Store,
    ranks: Iterable[int],
    *,
    workers: int = 2,
    progress: Progress | None = None,
    cancelled: Callable[[], bool] = lambda: False,
) -> int:
    """Copy these ranks' files, then their receipts. Returns the bytes written; sound files are not sent again."""
    ranks = list(ranks)
    checkpoint.fetch_receipts(ranks)
    present = folder.sizes()
    files = [(rank, file) for rank in ranks for file in checkpoint.receipt(rank).files]
    buffers = buffers_for(files)

    def copy_file(item: tuple[int, ShardFile]) -> int:
        rank, file = item
        if cancelled():
            raise StorageError(f"The copy to {folder.url} was stopped before it finished.")
        with buffers.borrow() as buffer:
            data = buffer[: file.size]
            needed = present.get(file.name) != file.size or read_and_check(folder, rank, file, data) is not None
            if needed:
                if damage := read_and_check(checkpoint.folder, rank, file, data):
                    raise CorruptCheckpointError(str(damage))
                folder.write(file.name, [data], file.size)
                if damage := read_and_check(folder, rank, file, data):
                    raise StorageError(f"The copy did not arrive whole: {damage}")
        if progress:
            progress(file.size)
        return file.size if needed else 0

    def copy_receipt(rank: int) -> int:
        name, data = receipt_name(rank), checkpoint.receipt_bytes(rank)
        if name in present and _holds(folder, name, data):
            return 0
        folder.put(name, data)
        if not _holds(folder, name, data):
            raise StorageError(f"The copy did not arrive whole: {folder.url_of(name)} differs from its source.")
        return len(data)

    written = sum(folder.runtime.map(copy_file, files, workers))
    if written:
        folder.sync()
    return written + sum(folder.runtime.map(copy_receipt, ranks, workers))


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


def publish_copy(checkpoint: Checkpoint, folder: Store) -> None:
    visible = folder.sizes()
    if unfinished_ranks(checkpoint, visible):
        raise StorageError(f"Files vanished from {folder.url} during the copy.")
    if MANIFEST in visible and read_entry(folder.parent(), checkpoint.summary.id).is_damaged:
        folder.delete(MANIFEST)
    commit.publish(folder, checkpoint.manifest_bytes)


def copy_pins(source: Store, target: Run) -> None:
    for found in sorted(pins.Marks(source).pinned - pins.Marks(target.store).pinned):
        if target.entry(found).committed:
            target.store.put(f"{PINS}/{found.folder}", b"")


def _holds(folder: Store, name: str, data: bytes) -> bool:
    try:
        return folder.read(name, MAX_DOCUMENT_BYTES) == data
    except (MissingFileError, CorruptCheckpointError):
        return False


def two_jobs(source: Store, target: Store, generation: int) -> UsageError:
    return UsageError(
        f"Generation {generation} was written by one job in {source.url} and by another in {target.url}: their "
        "histories have parted and must not be mixed. Copy to a new location."
    )
