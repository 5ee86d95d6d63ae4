"""Checking a checkpoint without loading it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError, StepMismatchError, some
from dist_ckpt.events import Progress
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.names import receipt_name
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.format.shards import find_damage
from dist_ckpt.format.tree import tensor_nodes
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import BufferPool


@dataclass(frozen=True)
class Damage:
    file: str
    rank: int | None
    problem: str
    tensors: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.problem + (f" Affected: {some(self.tensors)}." if self.tensors else "")


def buffers_for(files: Iterable[tuple[int, ShardFile]]) -> BufferPool:
    return BufferPool(max((file.size for _, file in files), default=0))


def read_and_check(folder: Store, rank: int, file: ShardFile, buffer: memoryview) -> Damage | None:
    """Read a whole shard file into `buffer`, which has its size. Damage must show twice."""
    return _read_and_check(folder, rank, file, buffer) and _read_and_check(folder, rank, file, buffer)


def _read_and_check(folder: Store, rank: int, file: ShardFile, buffer: memoryview) -> Damage | None:
    url = folder.url_of(file.name)
    try:
        size = folder.read_into(file.name, 0, [buffer])
    except MissingFileError:
        return Damage(file.name, rank, f"{url} is missing.", list(dict.fromkeys(piece.key for piece in file.pieces)))
    damaged = find_damage(buffer[:size], file)
    if size != file.size:
        return Damage(file.name, rank, f"{url} has {size} bytes instead of {file.size}.", damaged)
    return Damage(file.name, rank, f"{url} does not match its checksums.", damaged) if damaged else None


def verify(checkpoint: Checkpoint, *, read_data: bool = True, progress: Progress | None = None) -> list[Damage]:
    """Everything that is wrong. Without `read_data`, shard files are checked for their size alone."""
    folder = checkpoint.folder

    def check_receipt(rank: int) -> Damage | None:
        try:
            checkpoint.receipt(rank)
        except (CorruptCheckpointError, StepMismatchError) as error:
            return Damage(receipt_name(rank), rank, str(error))
        return None

    by_rank = folder.runtime.map(check_receipt, range(checkpoint.summary.world_size), folder.readers)
    found = [damage for damage in by_rank if damage] or _check_coverage(checkpoint)
    files = [(rank, file) for rank, bad in enumerate(by_rank) if not bad for file in checkpoint.receipt(rank).files]
    sizes = {} if read_data else folder.sizes()
    buffers = buffers_for(files)

    def check_file(item: tuple[int, ShardFile]) -> Damage | None:
        rank, file = item
        if sizes.get(file.name) == file.size:
            return None
        with buffers.borrow() as buffer:
            damage = read_and_check(folder, rank, file, buffer[: file.size])
        if progress:
            progress(file.size)
        return damage

    return found + [damage for damage in folder.runtime.map(check_file, files, folder.writers) if damage]


def _check_coverage(checkpoint: Checkpoint) -> list[Damage]:
    try:
        for tensor in checkpoint.all_tensors():
            for chunk in range(tensor.grid.count):
                checkpoint.pieces(tensor, chunk, tensor.grid.box(chunk).elements * ITEM_SIZES[tensor.dtype])
        for key in checkpoint.contents.per_rank_values:
            for rank in set(checkpoint.value_sources(key) or ()) - {-1}:
                for node in tensor_nodes(checkpoint.value(key, rank)):
                    checkpoint.tensor(node["key"], rank)
    except CorruptCheckpointError as error:
        return [Damage("manifest.json", None, str(error))]
    return []
