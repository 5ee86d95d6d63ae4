"""Ranged reads of shard files, in parallel, with every block verified."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError, some
from dist_ckpt.format.document import checksum, read_twice
from dist_ckpt.format.receipt import Piece, ShardFile
from dist_ckpt.format.shards import is_sound
from dist_ckpt.sources.readable import ChunkRead
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import MIB, BufferPool, copy_bytes, round_up

_RANGE_BYTES = 4 * MIB
_CACHED_BYTES = 2 * MIB  # from the page cache: little enough to stay in the CPU's cache while it is hashed and copied
_SCRATCH_BYTES = 8 * MIB  # for each request
_SCRATCH_ALIGNMENT = 16  # the widest element


class PlacedPiece(NamedTuple):
    file: ShardFile
    offset: int  # in the file
    piece: Piece


class _BlockRange(NamedTuple):
    offset: int  # in the file
    size: int
    piece: Piece | None  # None for the header
    start: int  # in the piece
    direct: memoryview | None  # whole blocks that are read straight into place
    wanted: ChunkRead | None


class RangeReads:
    """Ranges of files, and the headers of some, planned once to be read any number of times.

    Blocks are read straight into their sinks and verified there. With `checks_first`, each goes through a small
    buffer instead, so that no sink ever gets a damaged byte.
    """

    def __init__(
        self,
        folder: Store,
        reads: Iterable[tuple[ChunkRead, list[PlacedPiece]]],
        headers: Iterable[ShardFile],
        *,
        checks_first: bool = False,
    ) -> None:
        self._is_in_cache = checks_first and folder.is_local()
        longest = _CACHED_BYTES if self._is_in_cache else _RANGE_BYTES
        files = {file.name: (file, [_BlockRange(0, file.header_size, None, 0, None, None)]) for file in headers}
        for wanted, pieces in reads:
            for placed in pieces:
                ranges = files.setdefault(placed.file.name, (placed.file, []))[1]
                ranges.extend(_ranges(wanted, placed, longest, checks_first))
        self.file_names = list(files)
        self.size = sum(blocks.size for _, ranges in files.values() for blocks in ranges)
        busy = max(_SCRATCH_BYTES, self.size // (2 * folder.readers))  # every reader has work
        limit = longest if self._is_in_cache else min(folder.read_bytes, busy)
        self._batches = [(file, batch) for file, ranges in files.values() for batch in _batches(ranges, limit)]
        self._scratch = BufferPool(max((sum(map(_room, batch)) for _, batch in self._batches), default=0))

    def run(self, folder: Store, *, delivers: bool = True) -> None:
        is_over = False

        def read(job: tuple[ShardFile, list[_BlockRange]]) -> None:
            if is_over:
                return
            with self._scratch.borrow() as scratch:
                buffers = read_twice(_read_batch, folder, *job, scratch)
                if delivers and not is_over:  # a read that has timed out must not write to a tensor later
                    _deliver(job[1], buffers)

        try:
            if self._is_in_cache:
                folder.map(read, self._batches)
            else:
                folder.runtime.map(read, self._batches, folder.readers)
        finally:
            is_over = True


def _ranges(wanted: ChunkRead, placed: PlacedPiece, longest: int, checks_first: bool) -> Iterator[_BlockRange]:
    piece, block = placed.piece, placed.piece.block
    start, stop = max(wanted.start - piece.start, 0), min(wanted.stop - piece.start, piece.size)
    if start >= stop:
        return
    at, end = start // block * block, min(round_up(stop, block), piece.size)
    whole_until = stop if stop == piece.size else stop // block * block
    while at < end:
        until, direct = min(end, at + max(1, longest // block) * block), None
        if isinstance(wanted.sink, memoryview) and not checks_first:
            if start <= at < whole_until:
                until = min(until, whole_until)
                direct = wanted.sink[piece.start + at - wanted.start : piece.start + until - wanted.start]
            else:  # only part of this block is wanted
                until = min(end, at + block)
        yield _BlockRange(placed.offset + at, until - at, piece, at, direct, wanted)
        at = until


def _batches(ranges: list[_BlockRange], limit: int) -> Iterator[list[_BlockRange]]:
    """Neighbouring ranges become one request."""
    batch: list[_BlockRange] = []
    scratch = 0
    for blocks in sorted(ranges, key=lambda blocks: blocks.offset):
        end, scratch = blocks.offset + blocks.size, scratch + _room(blocks)
        is_next = batch and blocks.offset == batch[-1].offset + batch[-1].size
        if batch and not (is_next and end - batch[0].offset <= limit and scratch <= _SCRATCH_BYTES):
            yield batch
            batch, scratch = [], _room(blocks)
        batch.append(blocks)
    if batch:
        yield batch


def _room(blocks: _BlockRange) -> int:
    return round_up(blocks.size, _SCRATCH_ALIGNMENT) if blocks.direct is None else 0


def _read_batch(folder: Store, file: ShardFile, batch: list[_BlockRange], scratch: memoryview) -> list[memoryview]:
    buffers = []
    for blocks in batch:
        buffers.append(scratch[: blocks.size] if blocks.direct is None else blocks.direct)
        scratch = scratch[_room(blocks) :]
    try:
        size = folder.read_into(file.name, batch[0].offset, buffers)
    except MissingFileError:
        raise CorruptCheckpointError(f"{folder.url_of(file.name)} is missing.") from None
    if size != file.size:
        raise CorruptCheckpointError(f"{folder.url_of(file.name)} has {size} bytes instead of {file.size}.")
    damaged = {
        blocks.piece.key if blocks.piece else "the header": None
        for blocks, data in zip(batch, buffers, strict=True)
        if not (is_sound(data, blocks.piece, blocks.start) if blocks.piece else checksum(data) == file.header_checksum)
    }
    if damaged:
        raise CorruptCheckpointError(f"{folder.url_of(file.name)} does not match its checksums in {some(damaged)}.")
    return buffers


def _deliver(batch: list[_BlockRange], buffers: list[memoryview]) -> None:
    for blocks, data in zip(batch, buffers, strict=True):
        wanted = blocks.wanted
        if blocks.direct is None and blocks.piece and wanted and wanted.sink is not None:
            position = blocks.piece.start + blocks.start
            start, stop = max(position, wanted.start), min(position + blocks.size, wanted.stop)
            part = data[start - position : stop - position]
            if isinstance(wanted.sink, memoryview):
                copy_bytes(wanted.sink[start - wanted.start : stop - wanted.start], part)
            else:
                wanted.sink(start, part)
