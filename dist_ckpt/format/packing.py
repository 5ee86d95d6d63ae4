"""Packing for incremental saves: bytes that change and bytes that do not go into separate files.

A reader expects a chunk's pieces in order. So a file holds either whole chunks or one piece, and any set of such files
is in order once it is sorted.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.keys import path_of
from dist_ckpt.format.shards import FILE_BYTES, MAX_PIECES_PER_FILE, Chunk, PlannedPiece
from dist_ckpt.storage.buffers import MIB

_LARGE_BYTES = FILE_BYTES // 16
_MAX_SMALL_FILES = 32
_BYTES_PER_CUT = 16 * MIB  # a chunk whose changes are more scattered than this is written whole

# The unit in which changes are found: one MiB of a chunk, or its remainder. It is the chunk's index and an offset.
Segment = tuple[int, int]
Packed = list[PlannedPiece]  # one file


def segments_of(pieces: Iterable[PlannedPiece]) -> list[Segment]:
    return [(index, at) for index, start, size in pieces for at in range(start, start + size, MIB)]


def pieces_of(chunks: Sequence[Chunk], segments: Iterable[Segment]) -> list[PlannedPiece]:
    """Neighbours are joined."""
    pieces: list[PlannedPiece] = []
    for index, start in segments:
        size = min(MIB, chunks[index].size - start)
        if pieces and pieces[-1].index == index and pieces[-1].start + pieces[-1].size == start:
            _, start, before = pieces.pop()
            size += before
        pieces.append(PlannedPiece(index, start, size))
    return pieces


def repack(
    chunks: Sequence[Chunk], before: Sequence[Packed], is_unchanged: Mapping[Segment, bool], frozen: Container[str]
) -> tuple[list[Packed], list[Packed]]:
    """Returns the files of `before` that stay as they are, and new files for all the rest.

    A segment that `is_unchanged` does not know has never been saved. `frozen` are the keys of frozen parameters.
    """
    kept = [file for file in before if all(map(is_unchanged.get, segments_of(file)))]
    small = [file for file in kept if sum(piece.size for piece in file) < _LARGE_BYTES]
    if len(small) > _MAX_SMALL_FILES:  # each save may add one, so they are joined now and then
        kept = [file for file in kept if file not in small]
    placed = {segment for file in kept for segment in segments_of(file)}
    files: list[Packed] = []
    groups: dict[object, list[PlannedPiece]] = collections.defaultdict(list)
    for index, chunk in enumerate(chunks):
        whole = PlannedPiece(index, 0, chunk.size)
        left = [segment for segment in segments_of([whole]) if segment not in placed]
        runs = [run for _, alike in itertools.groupby(left, is_unchanged.get) for run in pieces_of(chunks, alike)]
        if chunk.size < _LARGE_BYTES or len(runs) > 3 + chunk.size // _BYTES_PER_CUT:
            runs = pieces_of(chunks, left)
        if runs == [whole] and chunk.size <= FILE_BYTES:
            is_new = left[0] not in is_unchanged
            groups[_kin(chunk, frozen) if is_new else all(map(is_unchanged.get, left))].append(whole)
        else:
            files += [[piece] for run in runs for piece in _cut(run)]
    return kept, files + [file for group in groups.values() for file in _fill(chunks, group)]


def _cut(run: PlannedPiece) -> Iterator[PlannedPiece]:
    end = run.start + run.size
    return (PlannedPiece(run.index, at, min(FILE_BYTES, end - at)) for at in range(run.start, end, FILE_BYTES))


def _fill(chunks: Sequence[Chunk], wholes: Iterable[PlannedPiece]) -> list[Packed]:
    files: list[Packed] = []
    room = 0
    for piece in sorted(wholes, key=lambda piece: -ITEM_SIZES[chunks[piece.index].dtype]):  # so none needs padding
        if piece.size > room or len(files[-1]) == MAX_PIECES_PER_FILE:
            files.append([])
            room = FILE_BYTES
        files[-1].append(piece)
        room -= piece.size
    return files


def _kin(chunk: Chunk, frozen: Container[str]) -> object:
    """A guess at which new chunks will change together. A wrong one costs a write of their files in a later save."""
    if chunk.key in frozen:
        return "frozen"
    return chunk if chunk.size >= _LARGE_BYTES else (path_of(chunk.key)[0], chunk.size.bit_length() // 4)
