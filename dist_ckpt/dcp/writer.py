"""Writing one rank's shard through `dcp.save`. The planner says what there is, and the writer how it is stored."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from dist_ckpt.dcp.calls import call_alone, finished
from dist_ckpt.format.layout import Box
from dist_ckpt.format.packing import Packed
from dist_ckpt.format.receipt import Receipt, ShardFile
from dist_ckpt.format.shards import Chunk, FilePlan, PieceBytes, plan_files, write_shard
from dist_ckpt.run.commit import ShardReport, write_receipt
from dist_ckpt.run.incremental import EachFile
from dist_ckpt.state.copying import ScatteredBytes
from dist_ckpt.state.pinned import ByteRange, PinnedBuffers
from dist_ckpt.state.tensors import DTYPE_NAMES, torch_dtype
from dist_ckpt.storage import Store

_WRITERS_THAT_COPY = 3  # each holds one file's data, which bounds the extra memory
_WRITERS_FROM_DEVICES = 8  # each holds a pinned buffer of one file's size

ChunkData = torch.Tensor | ScatteredBytes
# Makes the files of these chunks in a packing of its own. Returns them, and how many of their bytes it did not write.
Fill = Callable[[Sequence[Chunk], EachFile], tuple[list[ShardFile], int]]


class ChunkPlanner(dcp.SavePlanner):
    """One write item for each chunk. Replicas were spread over the ranks beforehand, so the local plan is final."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self._plan = dcp.SavePlan([_write_item(chunk) for chunk in chunks])
        self._tensors: dict[tuple[str, int | None], ChunkData] = {}

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self._tensors = state_dict["chunks"]

    def create_local_plan(self) -> dcp.SavePlan:
        return self._plan

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Any:
        return self._tensors.pop((write_item.index.fqn, write_item.index.index))  # a reused planner keeps no tensor


class _Packing(NamedTuple):
    items: list[WriteItem]
    chunks: list[Chunk]
    files: list[FilePlan]


class ShardWriter(dcp.StorageWriter):
    """Keeps its plan and its packing for as long as the chunks stay the same."""

    def __init__(self, buffers: PinnedBuffers) -> None:
        self._buffers = buffers
        self._planner = ChunkPlanner([])
        self._packing = _Packing([], [], [])
        self._files: list[ShardFile] = []

    def write(
        self,
        folder: Store,
        receipt: Receipt,
        chunks: Sequence[Chunk],
        tensors: Sequence[ChunkData],
        fill: Fill | None = None,
    ) -> ShardReport:
        """Write the chunks, whose data is in `tensors`, and then `receipt` with the list of their files."""
        if chunks is not self._planner.chunks:
            self._planner = ChunkPlanner(chunks)
        self._folder, self._receipt, self._fill = folder, receipt, fill
        state = {"chunks": {(chunk.key, chunk.number): tensor for chunk, tensor in zip(chunks, tensors, strict=True)}}
        call_alone(dcp.save, state, storage_writer=self, planner=self._planner)
        return self._report

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        if plan.items is not self._packing.items:
            chunks = [_chunk_of(item) for item in plan.items]
            self._packing = _Packing(plan.items, chunks, plan_files(self._receipt.rank, chunks))
        return dataclasses.replace(plan, storage_data=self._packing)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        folder, (_, chunks, files) = self._folder, plan.storage_data
        each = functools.partial(self._each_file, [planner.resolve_data(item) for item in plan.items])

        def write(number: int, views: Sequence[PieceBytes]) -> ShardFile:
            return write_shard(folder, files[number], chunks, views)

        written = self._fill(chunks, each) if self._fill else (each(write, [file.pieces for file in files]), 0)
        self._files, self._cloned_bytes = written
        sizes: collections.Counter[tuple[str, int | None]] = collections.Counter()
        for piece in (piece for file in self._files for piece in file.pieces):
            sizes[piece.key, piece.chunk] += piece.size
        return finished([WriteResult(one.index, sizes[one.index.fqn, one.index.index], None) for one in plan.items])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        receipt = msgspec.structs.replace(self._receipt, files=self._files)
        report = write_receipt(self._folder, receipt, sum(result.size_in_bytes for result in results[0]))
        self._report = report._replace(cloned_bytes=self._cloned_bytes)

    def _each_file(
        self, tensors: Sequence[Any], function: Callable[[int, Sequence[PieceBytes]], Any], files: Sequence[Packed]
    ) -> list[Any]:
        live = {index: one for index, one in enumerate(tensors) if isinstance(one, torch.Tensor)}
        on_devices = {index for index, one in live.items() if not one.is_cpu}
        room = max((sum(one.size for one in file if one.index in on_devices) for file in files), default=0)

        def call(number: int) -> Any:
            pieces = files[number]
            ranges = [ByteRange(live[index], *run) for index, *run in pieces if index in live]
            with self._buffers.fetched(ranges, room) as fetched:
                rest = iter(fetched)
                views = [next(rest) if index in live else tensors[index].part(*run) for index, *run in pieces]
                return function(number, views)

        workers = self._folder.writers
        if any(one.is_cpu and not one.is_contiguous() for one in live.values()):
            workers = min(workers, _WRITERS_THAT_COPY)
        if room:
            workers = min(workers, _WRITERS_FROM_DEVICES, self._buffers.affordable(room))
        return self._folder.runtime.map(call, range(len(files)), workers)

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def box_of(data: TensorWriteData) -> Box:
    return Box(tuple(data.chunk.offsets), tuple(data.chunk.sizes))


def _write_item(chunk: Chunk) -> WriteItem:
    box, properties = ChunkStorageMetadata(*map(torch.Size, chunk.box)), TensorProperties(torch_dtype(chunk.dtype))
    data = TensorWriteData(box, properties, torch.Size(chunk.shape))
    return WriteItem(MetadataIndex(chunk.key, box.offsets, chunk.number), WriteItemType.SHARD, tensor_data=data)


def _chunk_of(item: WriteItem) -> Chunk:
    data = item.tensor_data
    assert data is not None and item.index.index is not None
    return Chunk(item.index.fqn, item.index.index, DTYPE_NAMES[data.properties.dtype], tuple(data.size), box_of(data))
