"""The chunks that one rank writes, and the files that they go into."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from dist_ckpt.engine.plan import Orders
from dist_ckpt.format.layout import Box, Grid
from dist_ckpt.format.shards import Chunk, plan_files
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.sharding import Part
from dist_ckpt.state.tensors import part_of


class Share:
    """Holds no tensors, so it is reused from save to save."""

    def __init__(
        self, rank: int, capture: Capture, orders: Orders, per_rank: Collection[str], own: Collection[str]
    ) -> None:
        """`per_rank` are the tensors that differ between ranks, and `own` those of them that this rank stores."""

        @functools.cache
        def grid_of(layout: int) -> tuple[Grid, list[int]]:
            return orders.layouts[layout].grid(), orders.layouts[layout].owner_list()

        @functools.cache
        def mine(layout: int, parts: tuple[Part, ...]) -> list[tuple[int, Box, Box]]:
            return owned_chunks(rank, *grid_of(layout), parts)

        self.chunks: list[Chunk] = []
        self._local_boxes: list[Box] = []
        for key, (_, dtype, held) in capture.tensors.items():
            if key not in per_rank:
                found = mine(orders.tensors[key].layout, held.parts)
            else:
                found = [(0, *part) for part in held.parts] if key in own else []
            for number, box, local in found:
                self.chunks.append(Chunk(key, number, dtype, box))
                self._local_boxes.append(local)
        self.files = plan_files(rank, self.chunks)
        self.size = sum(chunk.size for chunk in self.chunks)

    def tensors(self, capture: Capture) -> list[torch.Tensor]:
        """The live data of each chunk."""
        boxes = zip(self.chunks, self._local_boxes, strict=True)
        return [part_of(capture.tensors[chunk.key].held.local, box) for chunk, box in boxes]

    @functools.cached_property
    def write_items(self) -> list[WriteItem]:
        """One for each span of each file, in order: a run of a chunk's bytes."""
        as_bytes = TensorProperties(torch.uint8)
        items: list[WriteItem] = []
        for index, start, size in (span for file in self.files for span in file.spans):
            chunk = self.chunks[index]
            run = ChunkStorageMetadata(torch.Size([start]), torch.Size([size]))
            data = TensorWriteData(run, as_bytes, torch.Size([chunk.size]))
            items.append(
                WriteItem(MetadataIndex(chunk.key, chunk.box.offsets, len(items)), WriteItemType.SHARD, None, data)
            )
        return items


def owned_chunks(rank: int, grid: Grid, owners: Sequence[int], parts: Sequence[Part]) -> list[tuple[int, Box, Box]]:
    """The number of each chunk that `rank` writes, its box, and its box in the rank's own tensor."""
    found = []
    for part in parts:
        for number in grid.chunks_in(part.box):
            if owners[number] == rank:
                box = grid.box(number)
                found.append((number, box, part.locate(box)))
    return found
