"""How a tensor is cut into chunks, and which rank stores each."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

MAX_DIMENSIONS = 64
MAX_ELEMENTS = 2**42
MAX_CHUNKS = 2**20

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: Box) -> Box:
        """The same part, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.offsets, outer.offsets, strict=True)), self.sizes)

    def flat_range(self, shape: Shape) -> tuple[int, int]:
        """The shortest run of elements, in a row-major tensor of `shape`, that holds this box."""
        first = last = 0
        for offset, size, length in zip(self.offsets, self.sizes, shape, strict=True):
            first, last = first * length + offset, last * length + offset + size - 1
        return first, last + 1


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up elements `start` to `stop` of a row-major tensor, in order."""
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        rows = 0 if inside else (stop - start) // row
        if rows:
            yield Box((index,) + (0,) * (len(shape) - 1), (rows, *shape[1:]))
            start += rows * row
        else:
            end = min(row, inside + stop - start)
            for box in boxes_of_range(shape[1:], inside, end):
                yield Box((index, *box.offsets), (1, *box.sizes))
            start += end - inside


class Layout(msgspec.Struct, frozen=True):
    """A grid of chunks as stored: run-length coded, so its size does not grow with the number of ranks."""

    shape: Shape
    cuts: tuple[tuple[tuple[int, int], ...], ...]  # for each dimension: (length of a chunk, how many in a row)
    owners: tuple[tuple[int, int, int], ...]  # for chunks in row-major order: (first rank, stride, how many)

    @staticmethod
    def of(grid: Grid, owners: Iterable[int]) -> Layout:
        lengths = ([b - a for a, b in itertools.pairwise(edges)] for edges in grid.edges)
        cuts = tuple(tuple((size, len(list(run))) for size, run in itertools.groupby(sizes)) for sizes in lengths)
        runs: list[tuple[int, int, int]] = []
        for owner in owners:
            first, stride, count = runs[-1] if runs else (0, 0, 0)
            if count == 1 or (count and owner == first + stride * count):
                runs[-1] = (first, (owner - first) // count, count + 1)
            else:
                runs.append((owner, 0, 1))
        return Layout(grid.shape, cuts, tuple(runs))

    @property
    def chunk_count(self) -> int:
        return math.prod(sum(count for _, count in cuts) for cuts in self.cuts)

    def grid(self) -> Grid:
        lengths = (itertools.chain.from_iterable(itertools.starmap(itertools.repeat, cuts)) for cuts in self.cuts)
        return Grid([[0, *itertools.accumulate(sizes)] for sizes in lengths])

    def owner_list(self) -> list[int]:
        return [first + stride * index for first, stride, count in self.owners for index in range(count)]

    def problem(self, world_size: int) -> str | None:
        """What makes a stored layout impossible. Expands nothing, so absurd numbers cost no time."""
        if problem := shape_problem(self.shape):
            return problem
        if len(self.cuts) != len(self.shape):
            return f"cuts for {len(self.cuts)} dimensions in shape {self.shape}"
        for length, cuts in zip(self.shape, self.cuts, strict=True):
            if any(size < 1 or not 1 <= count <= MAX_CHUNKS for size, count in cuts):
                return "an empty or absurd run of chunks"
            covered = sum(size * count for size, count in cuts)
            if covered != length:
                return f"{'overlapping' if covered > length else 'missing'} chunks: they cover {covered} of {length}"
            if sum(count for _, count in cuts) > MAX_CHUNKS:
                return f"more than {MAX_CHUNKS} chunks"
        if self.chunk_count > MAX_CHUNKS:
            return f"more than {MAX_CHUNKS} chunks"
        for first, stride, count in self.owners:
            if count < 1 or not (0 <= first < world_size and 0 <= first + stride * (count - 1) < world_size):
                return f"a chunk on a rank outside the world of {world_size}"
        owned = sum(count for _, _, count in self.owners)
        if owned != self.chunk_count:
            kind = "overlapping" if owned > self.chunk_count else "missing"
            return f"{kind} chunks: {owned} owners for {self.chunk_count} chunks"
        return None


def shape_problem(shape: Shape) -> str | None:
    if len(shape) > MAX_DIMENSIONS:
        return f"{len(shape)} dimensions, past the limit of {MAX_DIMENSIONS}"
    if any(length < 0 for length in shape) or math.prod(length or 1 for length in shape) > MAX_ELEMENTS:
        return f"the absurd shape {shape}"
    return None


class Grid:
    """The edges of the chunks along each dimension. A tensor with no elements has no chunks."""

    def __init__(self, edges: list[list[int]]) -> None:
        self.edges = edges
        self.shape = tuple(along[-1] for along in edges)
        self.count = math.prod(len(along) - 1 for along in edges)

    @staticmethod
    def covering(shape: Shape, boxes: Iterable[Box]) -> Grid:
        """The coarsest grid in which every box is made of whole chunks."""
        edges = [{0, length} for length in shape]
        for box in boxes:
            for along, offset, size in zip(edges, *box, strict=True):
                along.update((offset, offset + size))
        return Grid([sorted(along) for along in edges])

    def box(self, chunk: int) -> Box:
        offsets, sizes = [], []
        for along in reversed(self.edges):
            chunk, index = divmod(chunk, len(along) - 1)
            offsets.append(along[index])
            sizes.append(along[index + 1] - along[index])
        return Box(tuple(offsets[::-1]), tuple(sizes[::-1]))

    def chunks_in(self, box: Box) -> list[int]:
        """The chunks that overlap `box`."""
        chunks = [0]
        for along, offset, size in zip(self.edges, *box, strict=True):
            span = range(bisect.bisect_right(along, offset) - 1, bisect.bisect_left(along, offset + size))
            chunks = [chunk * (len(along) - 1) + index for chunk in chunks for index in span] if size else []
        return chunks


def tile(shape: Shape, boxes: Mapping[Box, Sequence[int]]) -> tuple[Grid, list[Sequence[int]]]:
    """The grid for boxes held by ranks, and each chunk's holders. `ValueError` unless they tile the tensor."""
    grid = Grid.covering(shape, boxes)
    if grid.shape != shape or any(along[0] < 0 for along in grid.edges):
        raise ValueError("a shard lies outside the tensor")
    if grid.count > MAX_CHUNKS:
        raise ValueError(f"it has more than {MAX_CHUNKS} chunks")
    holders: list[Sequence[int]] = [()] * grid.count
    for box, ranks in boxes.items():
        for chunk in grid.chunks_in(box):
            if holders[chunk]:
                raise ValueError(f"the shards of ranks {holders[chunk][0]} and {ranks[0]} overlap")
            holders[chunk] = ranks
    if not all(holders):
        raise ValueError(f"no rank holds the part at {grid.box(holders.index(())).offsets}")
    return grid, holders
