"""DCP's planner and storage reader for one rank's requests."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dist_ckpt.state.copying import boxes_in
from dist_ckpt.dcp.calls import call_alone, finished
from dist_ckpt.errors import CheckpointError
from dist_ckpt.sources.checkpoint import Checkpoint, StoredTensor
from dist_ckpt.format.layout import Box, Grid
from dist_ckpt.sources.ranges import Consumer, Wanted, read_ranges
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.state.sharding import Held, Part
from dist_ckpt.state.tensors import copy_into, is_flat, memory_of, part_of, same_bits, torch_dtype


class Action(enum.Enum):
    LOAD = enum.auto()
    VERIFY = enum.auto()  # check the stored bytes, and leave the tensor alone
    COMPARE = enum.auto()  # check that the tensor holds them


class Read(NamedTuple):
    stored: StoredTensor
    held: Held
    action: Action = Action.LOAD


def read_tensors(
    checkpoint: Checkpoint, reads: Sequence[Read], audited: Sequence[int] = (), *, once: bool = False
) -> int:
    """Returns the bytes fetched. The receipts and file headers of the `audited` ranks are checked as well."""
    reader = _RangeReader(checkpoint, reads, audited, once)
    call_alone(dcp.load, storage_reader=reader, planner=ReadPlanner(reads))
    return reader.bytes_read


def wanted_range(
    checkpoint: Checkpoint, stored: StoredTensor, item: ReadItem, target: torch.Tensor, action: Action
) -> Wanted:
    """The bytes of one stored chunk that `item` needs, and how they get to `target`."""
    chunk = item.storage_index.index or 0
    whole, box = stored.grid.box(chunk), Box(tuple(item.storage_offsets), tuple(item.lengths))
    dtype = torch_dtype(stored.dtype)
    start, stop = (0, box.elements) if box.sizes == whole.sizes else box.flat_range(whole.sizes)

    def consume(position: int, data: memoryview) -> None:
        for present, values in boxes_in(data, dtype, whole.sizes, position):
            if common := present.overlap(box):
                into, values = part_of(target, common.within(box)), part_of(values, common.within(present))
                if action is Action.LOAD:
                    with torch.inference_mode(into.is_inference()):
                        copy_into(into, values)
                elif not same_bits(into, values.to(into.dtype)):
                    raise CheckpointError(f"{stored.key} does not hold the stored bits after the restore.")

    sink: memoryview | Consumer | None = None if action is Action.VERIFY else consume
    if action is Action.LOAD and stop - start == box.elements and target.dtype == dtype and is_flat(target):
        sink = memory_of(target)
    width = dtype.itemsize
    return Wanted(checkpoint.pieces(stored, chunk, whole.elements * width), start * width, stop * width, sink)


class ReadPlanner(dcp.LoadPlanner):
    """Each rank plans alone, from the manifest."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self._reads = reads

    def create_local_plan(self) -> dcp.LoadPlan:
        overlaps = functools.cache(_overlaps)  # most tensors share a layout
        return dcp.LoadPlan(
            [
                ReadItem(
                    LoadItemType.TENSOR,
                    MetadataIndex(stored.key, None, number),
                    local_offsets,
                    MetadataIndex(stored.key, None, chunk),
                    chunk_offsets,
                    lengths,
                )
                for number, (stored, held, _) in enumerate(self._reads)
                for chunk, chunk_offsets, local_offsets, lengths in overlaps(stored.grid, held.parts)
            ]
        )

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        local = self._reads[read_item.dest_index.index or 0].held.local
        return part_of(local, Box(read_item.dest_offsets, read_item.lengths))

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: Any) -> None:
        raise CheckpointError("The format has no opaque items.")

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        pass


def _overlaps(grid: Grid, parts: tuple[Part, ...]) -> list[tuple[int, torch.Size, torch.Size, torch.Size]]:
    found = []
    for part in parts:
        for chunk in grid.chunks_in(part.box):
            if common := part.box.overlap(grid.box(chunk)):
                shapes = common.within(grid.box(chunk)).offsets, part.locate(common).offsets, common.sizes
                found.append((chunk, torch.Size(shapes[0]), torch.Size(shapes[1]), torch.Size(shapes[2])))
    return found


class _RangeReader(dcp.StorageReader):
    def __init__(self, checkpoint: Checkpoint, reads: Sequence[Read], audited: Sequence[int], once: bool) -> None:
        self._checkpoint, self._reads, self._audited, self._once = checkpoint, reads, audited, once
        self.bytes_read = 0

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata({})  # the planner has the layouts; listing every rank's chunks would not scale

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        checkpoint = self._checkpoint
        reads = [self._reads[item.dest_index.index or 0] for item in plan.items]
        owners = (
            read.stored.owners[item.storage_index.index or 0] for read, item in zip(reads, plan.items, strict=True)
        )
        checkpoint.fetch_receipts([*owners, *self._audited])
        wanted = (
            wanted_range(checkpoint, read.stored, item, planner.resolve_tensor(item), read.action)
            for read, item in zip(reads, plan.items, strict=True)
        )
        headers: Iterable[ShardFile] = (file for rank in self._audited for file in checkpoint.receipt(rank).files)
        self.bytes_read = read_ranges(checkpoint, wanted, headers, once=self._once)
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
