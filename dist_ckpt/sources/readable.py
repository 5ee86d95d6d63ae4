"""What a restore, an export or a comparison needs from stored state, wherever and however it is stored."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box, Grid, Shape
from dist_ckpt.format.manifest import Contents, Summary
from dist_ckpt.format.tree import Tree

# Called with verified bytes and their position in the chunk. They are valid only during the call.
Consumer = Callable[[int, memoryview], None]


class StoredTensor(NamedTuple):
    key: str
    dtype: str
    shape: Shape
    grid: Grid
    owners: list[int]  # of each chunk
    is_stacked: bool = False  # each chunk was saved as a whole tensor of its owner

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class ChunkRead(NamedTuple):
    """Bytes `start` to `stop` of a chunk, and where they go: into memory, to a consumer, or nowhere."""

    tensor: StoredTensor
    chunk: int
    chunk_bytes: int
    start: int
    stop: int
    sink: memoryview | Consumer | None = None
    box: Box | None = None  # if given, a consumer needs only the bytes of this part of the chunk

    @staticmethod
    def covering(tensor: StoredTensor, chunk: int, shape: Shape, box: Box) -> ChunkRead:
        """The shortest run of bytes that holds `box`, which is counted from the corner of a chunk of `shape`."""
        width, elements = ITEM_SIZES[tensor.dtype], math.prod(shape)
        start, stop = (0, elements) if box.sizes == shape else box.flat_range(shape)
        return ChunkRead(tensor, chunk, elements * width, start * width, stop * width, box=box)


class Verified(NamedTuple):
    """Reads that have been fetched and found sound, and whose sinks have got nothing yet."""

    size: int  # the bytes that one pass fetches
    deliver: Callable[[], None]  # fetches them again, and checks each block before its sink gets it


class Readable(ABC):
    url: str
    summary: Summary
    contents: Contents
    config: dict[str, Any] | None
    has_checksums = True

    @property
    def saved_world_size(self) -> int:
        return self.summary.world_size

    @abstractmethod
    def value(self, key: str, rank: int | None = None) -> Tree:
        """A value as `rank` saved it; by default, as the lowest rank that had it did."""

    @abstractmethod
    def tensor(self, key: str, rank: int | None = None) -> StoredTensor: ...

    @abstractmethod
    def read(self, reads: Sequence[ChunkRead], audited: Sequence[int] = (), *, once: bool = False) -> int:
        """Fetch and verify, and return the bytes fetched. What describes the `audited` ranks' data is checked too.

        `once` says that these bytes will not be read again soon, so they need not be cached.
        """

    @abstractmethod
    def verify(self, reads: Sequence[ChunkRead], audited: Sequence[int] = ()) -> AbstractContextManager[Verified]:
        """The first of two passes. Local files stay open within the block, so deleting them does no harm."""

    @abstractmethod
    def is_local(self) -> bool:
        """See `Store.is_local`."""

    def for_sole_reader(self) -> Readable:
        """For `verify`, where no other rank of this host wants the same bytes. One that reads twice needs the cache."""
        return self

    def tensor_keys(self) -> list[str]:
        return [*self.contents.tensors, *self.contents.per_rank_tensors]

    def value_keys(self) -> list[str]:
        return [*self.contents.values, *self.contents.per_rank_values]

    def value_sources(self, key: str) -> list[int] | None:
        """For a value that differs between ranks: whose receipt has each rank's copy, or -1."""
        number = self.contents.per_rank_values.get(key)
        return None if number is None else self.contents.sources[number]

    def tensor_sources(self, key: str) -> list[int] | None:
        number = self.contents.per_rank_tensors.get(key)
        return None if number is None else self.contents.sources[number]

    def all_tensors(self) -> Iterator[StoredTensor]:
        """Every stored tensor, with each distinct copy of those that differ between ranks."""
        for key in self.tensor_keys():
            for rank in sorted(set(self.tensor_sources(key) or [0]) - {-1}):
                yield self.tensor(key, rank)
