"""Another tool's files, opened for reading as if they were a checkpoint of ours."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence

from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box, Grid, Shape, tile
from dist_ckpt.format.manifest import Contents, Summary, TensorEntry
from dist_ckpt.format.tree import Tree
from dist_ckpt.sources.foreign.catalog import FileTensor, Part
from dist_ckpt.sources.foreign.fetching import Fetch, narrowed, read_bytes
from dist_ckpt.sources.foreign.finding import Found
from dist_ckpt.sources.foreign.stock_dcp import open_part
from dist_ckpt.sources.foreign.window import read_at
from dist_ckpt.sources.readable import ChunkRead, Readable, StoredTensor, Verified
from dist_ckpt.storage import Store


class ForeignCheckpoint(Readable):
    """The files do not say which of their entries is a module or an optimizer, so the reader fills in `contents`.

    Its summary has one rank, since nothing in it is stored per rank. The owner of a chunk is the number of its part.
    """

    has_checksums = False
    _has_sole_reader = False

    def __init__(self, source: Store, found: Found) -> None:
        self.url, self.catalog, self.config, self.contents = source.url, found.catalog, None, Contents()
        self.summary = Summary(self.catalog.step, 0, 0, 1, "", "", 0.0, sum(self.catalog.sizes.values()))
        self._folder = source.parent() if found.is_file else source
        self._tensors: dict[str, FileTensor] = {}
        self._opened: dict[Part, Part] = {}
        self._layout = functools.cache(_layout)  # most tensors share one

    @property
    def saved_world_size(self) -> int:
        return self.catalog.world_size

    def add_tensor(self, key: str, tensor: FileTensor) -> None:
        self._tensors[key], self.contents.tensors[key] = tensor, TensorEntry(tensor.dtype, 0)

    def bytes_of(self, tensor: FileTensor) -> bytes:
        return read_bytes(self._folder, tensor, self.catalog.sizes)

    def value(self, key: str, rank: int | None = None) -> Tree:
        return self.contents.values[key]

    def tensor(self, key: str, rank: int | None = None) -> StoredTensor:
        tensor = self._tensors[key]
        grid, owners = self._layout(tensor.shape, tuple(part.box for part in tensor.parts))
        return StoredTensor(key, tensor.dtype, tensor.shape, grid, owners)

    def read(self, reads: Sequence[ChunkRead], audited: Sequence[int] = (), *, once: bool = False) -> int:
        fetch = self._plan(reads)
        fetch.run([self._folder.without_caching() if once and fetch.is_tight else self._folder] * self._folder.readers)
        return fetch.size

    @contextlib.contextmanager
    def verify(self, reads: Sequence[ChunkRead], audited: Sequence[int] = ()) -> Iterator[Verified]:
        """With no checksums, the first pass can only see that this rank finds each file, and finds it whole."""
        fetch, sizes, readers = self._plan(reads), self.catalog.sizes, self._folder.readers
        with contextlib.ExitStack() as held:
            if self._has_sole_reader and fetch.is_tight and self.is_local():
                # Direct I/O is a mode of an open file, so each thread needs files of its own.
                views = [held.enter_context(self._folder.holding(fetch.file_names)) for _ in range(readers)]
                views = [view.without_caching() for view in views]
            else:
                views = [held.enter_context(self._folder.holding(fetch.file_names))] * readers
            first = views[0]
            first.map(lambda name: read_at(first, name, 0, [memoryview(bytearray(1))], sizes[name]), fetch.file_names)
            yield Verified(fetch.size, functools.partial(fetch.run, views, in_place=self.is_local()))

    def for_sole_reader(self) -> Readable:
        view = copy.copy(self)
        view._has_sole_reader = True
        return view

    def is_local(self) -> bool:
        return self._folder.is_local()

    def _plan(self, reads: Sequence[ChunkRead]) -> Fetch:
        parts = [self._tensors[read.tensor.key].parts[read.tensor.owners[read.chunk]] for read in reads]
        pairs = list(zip(reads, parts, strict=True))
        closed = {part: read.tensor.dtype for read, part in pairs if part.archive_bytes and part not in self._opened}

        def opened(part: Part) -> Part:
            return open_part(self._folder, part, closed[part], self.catalog.sizes[part.file])

        self._opened.update(zip(closed, self._folder.map(opened, list(closed)), strict=True))
        chunks = (
            (
                read,
                narrowed(self._opened.get(part, part), read.tensor.grid.box(read.chunk), ITEM_SIZES[read.tensor.dtype]),
            )
            for read, part in pairs
        )
        return Fetch(chunks, self.catalog.sizes)


def _layout(shape: Shape, boxes: tuple[Box, ...]) -> tuple[Grid, list[int]]:
    grid, holders = tile(shape, {box: [number] for number, box in enumerate(boxes)})
    return grid, [numbers[0] for numbers in holders]
