"""Filling one rank's tensors through `dcp.load`, from chunks of any layout."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dist_ckpt.dcp.calls import call_alone, finished
from dist_ckpt.errors import CheckpointError
from dist_ckpt.format.layout import Box, Grid
from dist_ckpt.sources.readable import ChunkRead, Readable, Verified
from dist_ckpt.state.copying import boxes_in, flat_bytes
from dist_ckpt.state.reads import Action, ShardRead
from dist_ckpt.state.sharding import ShardBox
from dist_ckpt.state.tensors import copy_into, memory_of, part_of, same_bits, torch_dtype
from dist_ckpt.state.uploads import Uploads

T = TypeVar("T")
_Send = Callable[[torch.Tensor, torch.Tensor], None]  # fills a target with values from the host


def read_tensors(
    source: Readable,
    reads: Sequence[ShardRead],
    audited: Sequence[int] = (),
    *,
    once: bool = False,
    uploads: Uploads | None = None,
) -> int:
    """Returns the bytes fetched. `uploads` speeds up reads to a device. See `Readable.read` for the other options."""
    return _load(reads, uploads, lambda wanted: source.read(wanted, audited, once=once))


def verify_tensors(
    source: Readable, reads: Sequence[ShardRead], audited: Sequence[int], held: contextlib.ExitStack, uploads: Uploads
) -> Verified:
    """The tensors are filled only when the result is told to deliver, which it can be until `held` is closed."""
    return _load(reads, uploads, lambda wanted: held.enter_context(source.verify(wanted, audited)))


def _load(reads: Sequence[ShardRead], uploads: Uploads | None, fetch: Callable[[list[ChunkRead]], T]) -> T:
    reader = _ChunkReader(fetch, uploads.send if uploads else _copy_now)
    call_alone(dcp.load, {"reads": reads}, storage_reader=reader, planner=ReadPlanner())
    return reader.result


def chunk_metadata(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))


class ReadPlanner(dcp.LoadPlanner):
    """Each rank plans alone, from the manifest. An item's `dest_index.index` is the number of its `ShardRead`."""

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self._reads: Sequence[ShardRead] = state_dict["reads"]

    def create_local_plan(self) -> dcp.LoadPlan:
        overlaps = functools.cache(_overlaps)  # most tensors share a layout
        items = [
            ReadItem(
                LoadItemType.TENSOR,
                MetadataIndex(stored.key, None, number),
                local_offsets,
                MetadataIndex(stored.key, None, chunk),
                chunk_offsets,
                lengths,
            )
            for number, (stored, shard, _) in enumerate(self._reads)
            for chunk, chunk_offsets, local_offsets, lengths in overlaps(stored.grid, shard.boxes)
        ]
        return dcp.LoadPlan(items, planner_data=self._reads)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        shard = self._reads[read_item.dest_index.index or 0].shard
        return shard.part(Box(read_item.dest_offsets, read_item.lengths))

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: Any) -> None:
        raise CheckpointError("The format has no opaque items.")

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        pass


def _overlaps(grid: Grid, boxes: tuple[ShardBox, ...]) -> list[tuple[int, torch.Size, torch.Size, torch.Size]]:
    """DCP's resharding. It is shown only the chunks nearby, so that its cost does not grow with the saving job."""
    numbers = sorted({number for part in boxes for number in grid.chunks_in(part.box)})
    chunks = [chunk_metadata(grid.box(number)) for number in numbers]
    saved = TensorStorageMetadata(TensorProperties(), torch.Size(grid.shape), chunks)
    found = []
    for item in create_read_items_for_chunk_list("", saved, [chunk_metadata(part.box) for part in boxes]):
        corner = boxes[item.dest_index.index or 0].local.offsets
        local_offsets = torch.Size([start + offset for start, offset in zip(corner, item.dest_offsets, strict=True)])
        found.append((numbers[item.storage_index.index or 0], item.storage_offsets, local_offsets, item.lengths))
    return found


class _ChunkReader(dcp.StorageReader, Generic[T]):
    result: T

    def __init__(self, fetch: Callable[[list[ChunkRead]], T], send: _Send) -> None:
        self._fetch, self._send = fetch, send

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata({})  # the planner has the layouts; listing every rank's chunks would not scale

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        reads = plan.planner_data
        targets = ((item, planner.resolve_tensor(item)) for item in plan.items)
        wanted = [_chunk_read(reads[item.dest_index.index], item, target, self._send) for item, target in targets]
        self.result = self._fetch(wanted)
        return finished(None)

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _copy_now(target: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()):
        copy_into(target, values)


def _chunk_read(read: ShardRead, item: ReadItem, target: torch.Tensor, send: _Send) -> ChunkRead:
    """The bytes of one stored chunk that `item` needs, and how they get to `target`."""
    (stored, _, action), chunk = read, item.storage_index.index or 0
    shape, box = stored.grid.box(chunk).sizes, Box(tuple(item.storage_offsets), tuple(item.lengths))
    wanted, dtype = ChunkRead.covering(stored, chunk, shape, box), torch_dtype(stored.dtype)

    def consume(position: int, data: memoryview) -> None:
        for present, values in boxes_in(data, dtype, shape, position):
            if common := present.overlap(box):
                into, values = part_of(target, common.within(box)), part_of(values, common.within(present))
                if action is Action.LOAD:
                    send(into, values)
                elif not same_bits(into, values.to(into.dtype)):
                    raise CheckpointError(f"{stored.key} does not hold the stored bits after the restore.")

    def consume_bytes(position: int, data: memoryview) -> None:
        start = position - wanted.start
        send(flat_bytes(target)[start : start + len(data)], torch.frombuffer(data, dtype=torch.uint8))

    if action is Action.VERIFY:
        return wanted
    is_run = target.dtype == dtype and target.is_contiguous() and wanted.stop - wanted.start == target.nbytes
    if action is Action.LOAD and is_run:
        return wanted._replace(sink=memory_of(target) if target.is_cpu else consume_bytes)
    return wanted._replace(sink=consume)
