"""Ranged reads of files that have no checksums, in parallel and in bounded memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box, boxes_of_range
from dist_ckpt.sources.foreign.catalog import FileTensor, Part, row_major, span
from dist_ckpt.sources.foreign.stock_dcp import open_part
from dist_ckpt.sources.foreign.window import Window, read_at
from dist_ckpt.sources.readable import ChunkRead
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import KIB, MIB, BufferPool, allocate, copy_bytes, round_up

_REQUEST_BYTES = 8 * MIB
_GAP_BYTES = 256 * KIB  # a shorter run of bytes that are not wanted costs less than a second request
_MANY_REQUESTS = 128  # enough for a local store to batch them, and still keep all its readers busy
_ALIGNMENT = 16  # the widest element


class _Range(NamedTuple):
    file: str
    offset: int
    size: int
    wanted: ChunkRead
    position: int  # in the chunk


class Fetch:
    """Each read comes with a `Part` that is exactly its chunk."""

    def __init__(self, reads: Iterable[tuple[ChunkRead, Part]], sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._strided: list[tuple[ChunkRead, Part]] = []
        ranges: list[_Range] = []
        needed = 0
        for wanted, part in reads:
            needed += (wanted.box or part.box).elements * ITEM_SIZES[wanted.tensor.dtype]
            steps = zip(part.box.sizes, part.strides, row_major(part.box.sizes), strict=True)
            if all(length == 1 or stride == plain for length, stride, plain in steps):
                ranges += _ranges(wanted, part)
            else:
                self._strided.append((wanted, part))
        self._requests = list(_requests(sorted(ranges, key=lambda one: one[:2])))
        self.file_names = sorted({*(one.file for one in ranges), *(part.file for _, part in self._strided)})
        self.size = sum(one.size for one in ranges) + sum(_extent(*one)[1] for one in self._strided)
        self.is_tight = self.size <= 1.25 * needed  # if not, it passes over bytes that other ranks will want

    def run(self, views: Sequence[Store], *, in_place: bool = True) -> None:
        """`views` has the folder once for each of its readers, and no two threads use one of them at a time.

        Without `in_place` all goes through a buffer, so that a read that timed out cannot write to a sink later.
        """
        folder, idle, pool, is_over = views[0], list(views), BufferPool(_REQUEST_BYTES), False

        def is_direct(one: _Range) -> bool:
            return in_place and isinstance(one.wanted.sink, memoryview)

        def read(request: list[_Range]) -> None:
            if is_over:
                return
            with pool.borrow() as scratch:
                buffers, used = [], 0
                for one in request:
                    if is_direct(one):
                        buffers.append(one.wanted.sink[one.position - one.wanted.start :][: one.size])  # type: ignore[index]
                    else:
                        buffers.append(scratch[used : used + one.size])
                        used += round_up(one.size, _ALIGNMENT)
                file, view = request[0].file, idle.pop()
                try:
                    read_at(view, file, request[0].offset, buffers, self._sizes[file])
                finally:
                    idle.append(view)
                for one, data in zip(request, buffers, strict=True):
                    if not (is_direct(one) or is_over):
                        _deliver(one.wanted, one.position, data)

        try:
            if folder.is_local() and len(self._requests) > _MANY_REQUESTS:
                folder.map(read, self._requests)
            else:
                folder.runtime.map(read, self._requests, folder.readers)
        finally:
            is_over = True
        for wanted, part in self._strided:  # one at a time, since each may need its whole tensor in memory
            self._read_strided(folder, wanted, part)

    def _read_strided(self, folder: Store, wanted: ChunkRead, part: Part) -> None:
        (start, size), width, shape = _extent(wanted, part), ITEM_SIZES[wanted.tensor.dtype], part.box.sizes
        memory = allocate(size)

        for at in range(0, size, _REQUEST_BYTES):
            into = memory[at : at + _REQUEST_BYTES]
            read_at(folder, part.file, part.offset + start + at, [into], self._sizes[part.file])
        strides = [stride * width for stride in part.strides]
        for position in range(wanted.start, wanted.stop, _REQUEST_BYTES):
            for box in boxes_of_range(shape, position // width, min(position + _REQUEST_BYTES, wanted.stop) // width):
                values = np.ndarray(box.sizes, f"V{width}", memory, _first(box, part) * width - start, strides)
                _deliver(wanted, box.flat_range(shape)[0] * width, values.copy().reshape(-1).view(np.uint8).data)


def read_bytes(folder: Store, tensor: FileTensor, sizes: Mapping[str, int]) -> bytes:
    """For a small tensor that is not sharded, and whose value a plan depends on."""
    part = tensor.parts[0]
    if part.archive_bytes:
        part = open_part(folder, part, tensor.dtype, sizes[part.file])
    return Window(folder, part.file, sizes[part.file]).fetch(part.offset, tensor.size)


def narrowed(part: Part, box: Box, width: int) -> Part:
    """The place of a box that lies inside a part."""
    return part._replace(box=box, offset=part.offset + _first(box.within(part.box), part) * width)


def _first(box: Box, part: Part) -> int:
    return sum(offset * stride for offset, stride in zip(box.offsets, part.strides, strict=True))


def _extent(wanted: ChunkRead, part: Part) -> tuple[int, int]:
    """The start and size of the shortest run of a strided part's bytes that holds what is wanted."""
    width = ITEM_SIZES[wanted.tensor.dtype]
    boxes = list(boxes_of_range(part.box.sizes, wanted.start // width, wanted.stop // width))
    start = min(_first(box, part) for box in boxes)
    stop = max(_first(box, part) + span(box.sizes, part.strides) for box in boxes)
    return start * width, (stop - start) * width


def _ranges(wanted: ChunkRead, part: Part) -> Iterator[_Range]:
    for start, stop in _runs(wanted, part):
        for at in range(start, stop, _REQUEST_BYTES):
            yield _Range(part.file, part.offset + at, min(_REQUEST_BYTES, stop - at), wanted, at)


def _runs(wanted: ChunkRead, part: Part) -> Iterator[tuple[int, int]]:
    """A box of columns is read in several runs if the gaps between them are long enough."""
    box, shape, width = wanted.box, part.box.sizes, ITEM_SIZES[wanted.tensor.dtype]
    if box is None or isinstance(wanted.sink, memoryview):
        yield wanted.start, wanted.stop
        return
    strides, outer = row_major(shape), 0
    for dim in range(1, len(shape)):
        if (math.prod(shape[dim:]) - span(box.sizes[dim:], strides[dim:])) * width >= _GAP_BYTES:
            outer = dim
    length = span(box.sizes[outer:], strides[outer:]) * width
    for index in itertools.product(*map(range, box.sizes[:outer])):
        start = wanted.start + sum(step * stride for step, stride in zip(index, strides, strict=False)) * width
        yield start, start + length


def _requests(ranges: list[_Range]) -> Iterator[list[_Range]]:
    """Neighbouring ranges become one request."""
    request: list[_Range] = []
    room = 0
    for one in ranges:
        size = round_up(one.size, _ALIGNMENT)
        is_next = request and (one.file, one.offset) == (request[-1].file, request[-1].offset + request[-1].size)
        if not (is_next and size <= room):
            if request:
                yield request
            request, room = [], _REQUEST_BYTES
        request.append(one)
        room -= size
    if request:
        yield request


def _deliver(wanted: ChunkRead, position: int, data: memoryview) -> None:
    if isinstance(wanted.sink, memoryview):
        copy_bytes(wanted.sink[position - wanted.start :][: len(data)], data)
    elif wanted.sink is not None:
        wanted.sink(position, data)
