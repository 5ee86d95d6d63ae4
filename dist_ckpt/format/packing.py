"""Packing for incremental saves: bytes that change and bytes that do not go into separate files."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable, Mapping, Sequence

from dist_ckpt.format.keys import path_of
from dist_ckpt.format.shards import FILE_BYTES, Chunk, PlannedPiece, pack
from dist_ckpt.storage.buffers import MIB

_LARGE_BYTES = FILE_BYTES // 16
_MAX_SMALL_FILES = 32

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
    groups: dict[object, list[Segment]] = collections.defaultdict(list)
    for segment in segments_of(PlannedPiece(index, 0, chunk.size) for index, chunk in enumerate(chunks)):
        if segment not in placed:
            known = is_unchanged.get(segment)
            groups[_kin(chunks[segment[0]], frozen) if known is None else known].append(segment)
    return kept, [file for group in groups.values() for file in pack(chunks, pieces_of(chunks, group))]


def _kin(chunk: Chunk, frozen: Container[str]) -> object:
    """A guess at which new chunks will change together. A wrong one costs a write of their files in a later save."""
    if chunk.key in frozen:
        return "frozen"
    return chunk if chunk.size >= _LARGE_BYTES else (path_of(chunk.key)[0], chunk.size.bit_length() // 4)
