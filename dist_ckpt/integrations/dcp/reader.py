"""`StorageReader`. It reads and verifies while DCP plans: that step is a collective, and changes no tensor."""

from __future__ import annotations

import dataclasses
import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dist_ckpt.dcp.calls import finished
from dist_ckpt.transfer.host import spare_host_bytes
from dist_ckpt.engine.ranks import by_rank
from dist_ckpt.dcp.reader import Action, Read, read_tensors, wanted_range
from dist_ckpt.errors import CorruptCheckpointError, StateMismatchError, StepMismatchError, require_int
from dist_ckpt.sources.checkpoint import Checkpoint, StoredTensor
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box, Grid
from dist_ckpt.sources.ranges import read_ranges
from dist_ckpt.integrations.dcp.index import Place, read_index, tree_at
from dist_ckpt.integrations.dcp.location import Address
from dist_ckpt.run.search import find_checkpoint
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import CPU, copy_into, new_tensor, torch_dtype
from dist_ckpt.storage import Location
from dist_ckpt.storage.buffers import MIB

_BATCH_BYTES = 256 * MIB  # of a second pass


class StorageReader(dcp.StorageReader):
    """Makes `dcp.load` read the latest checkpoint at `location`, or that of `step`, with every byte verified."""

    def __init__(
        self, location: Location, *, step: int | None = None, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._address = Address(location, storage_options)
        self._which = "latest" if step is None else require_int("step", step, 0)
        self._load: _Load

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id is not None:
            self._address = Address(checkpoint_id, self._address.options)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return Address.is_valid(checkpoint_id)

    # No **kwargs: DCP would answer one rank's failure by leaving the collectives on that rank alone.
    def read_metadata(self) -> dcp.Metadata:  # type: ignore[override]
        """Raises `CheckpointNotFoundError` if nothing has been committed."""
        self._load = _Load(find_checkpoint(self._address.open(), self._which))
        return self._load.metadata()

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        checkpoint = self._load.checkpoint
        try:
            self._load.fetch(plan.items)
        except CorruptCheckpointError as error:
            raise CorruptCheckpointError(
                f"{error} Nothing was loaded. `dist-ckpt verify --all` shows which checkpoints are sound, and "
                "StorageReader(..., step=) loads one."
            ) from None
        summary = checkpoint.summary
        return dataclasses.replace(plan, storage_data=f"{summary.id.folder} of job {summary.job_id}")

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        chosen = [plan.storage_data for plan in plans]
        if len(set(chosen)) > 1:
            raise StepMismatchError(
                f"Ranks found different checkpoints, and nothing was loaded: {by_rank(chosen)}. Give all the same "
                "location, and a step= if a job is still writing there."
            )
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        self._load.deliver(plan.items, planner)
        return finished(None)


class _Load:
    """One `dcp.load` on one rank."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._places: dict[str, Place] = read_index(checkpoint)
        self._fetched: dict[ReadItem, Any] = {}

    def metadata(self) -> dcp.Metadata:
        @functools.cache  # most tensors share a layout
        def chunks(grid: Grid) -> list[ChunkStorageMetadata]:
            return [ChunkStorageMetadata(*map(torch.Size, grid.box(number))) for number in range(grid.count)]

        def describe(place: Place) -> STORAGE_TYPES:
            if place.steps is not None:
                return BytesStorageMetadata()
            stored = self.checkpoint.tensor(place.key)
            properties = TensorProperties(torch_dtype(stored.dtype))
            return TensorStorageMetadata(properties, torch.Size(stored.shape), chunks(stored.grid))

        paths = {name: place.path for name, place in self._places.items() if place.path is not None}
        return dcp.Metadata({name: describe(place) for name, place in self._places.items()}, paths or None)

    def fetch(self, items: Sequence[ReadItem]) -> None:
        """Verify all that the items need, and keep it if the host has room."""
        values, tensors = _by_type(items)
        self._fetched = self._read_values(values)
        if sum(map(self._size, tensors)) <= spare_host_bytes() / 2:
            self._fetched.update(self._read_tensors(tensors, Action.LOAD))
        else:
            self._read_tensors(tensors, Action.VERIFY)

    def deliver(self, items: Sequence[ReadItem], planner: dcp.LoadPlanner) -> None:
        fetched, self._fetched = self._fetched, {}
        values, tensors = _by_type(items)
        fetched.update(self._read_values([item for item in values if item not in fetched]))
        for batch in self._batches(tensors):
            fetched.update(self._read_tensors([item for item in batch if item not in fetched], Action.LOAD))
            for item in batch:
                target = planner.resolve_tensor(item).detach()
                if target.shape != item.lengths:
                    raise StateMismatchError(f"The planner gave {item.dest_index.fqn} another shape than it asked for.")
                with torch.inference_mode(target.is_inference()):
                    copy_into(target, fetched.pop(item))
                planner.commit_tensor(item, target)
        for item in values:
            planner.load_bytes(item, io.BytesIO(fetched[item]))

    def _stored(self, item: ReadItem) -> StoredTensor:
        return self.checkpoint.tensor(self._places[item.storage_index.fqn].key)

    def _size(self, item: ReadItem) -> int:
        return item.lengths.numel() * ITEM_SIZES[self._stored(item).dtype]

    def _batches(self, items: Sequence[ReadItem]) -> Iterator[list[ReadItem]]:
        batch: list[ReadItem] = []
        size = 0
        for item in items:
            batch.append(item)
            size += self._size(item)
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        yield batch

    def _read_tensors(self, items: Sequence[ReadItem], action: Action) -> dict[ReadItem, torch.Tensor]:
        device = CPU if action is Action.LOAD else torch.device("meta")
        reads = [(item, self._stored(item)) for item in items]
        copies = {item: new_tensor(item.lengths, torch_dtype(stored.dtype), device) for item, stored in reads}
        reads = [(_numbered(item, stored), stored) for item, stored in reads]
        self.checkpoint.fetch_receipts(stored.owners[item.storage_index.index or 0] for item, stored in reads)
        wanted = [wanted_range(self.checkpoint, stored, item, copies[item], action) for item, stored in reads]
        if wanted:
            read_ranges(self.checkpoint, wanted)
        return copies

    def _read_values(self, items: Sequence[ReadItem]) -> dict[ReadItem, Any]:
        """The planner takes pickles, so it gets ones made here from the decoded values."""
        source = Source(self.checkpoint, 0, self.checkpoint.summary.world_size, allow_cast=False)
        pending = {}
        for item in items:
            name = item.storage_index.fqn
            pending[item] = source.subtree(name, tree_at(self.checkpoint, self._places[name]))
        if requests := source.findings.requests:
            read_tensors(self.checkpoint, [Read(request.stored, request.held) for request in requests])
        for build in source.findings.after_read:
            build()
        return {item: _pack(found.value) for item, found in pending.items()}


def _by_type(items: Sequence[ReadItem]) -> tuple[list[ReadItem], list[ReadItem]]:
    unique = dict.fromkeys(items)
    values = [item for item in unique if item.type == LoadItemType.BYTE_IO]
    return values, [item for item in unique if item.type != LoadItemType.BYTE_IO and item.lengths.numel()]


def _numbered(item: ReadItem, stored: StoredTensor) -> ReadItem:
    """A chunk is named by its offsets; its number is only a hint, which a planner may leave out."""
    offsets = tuple(item.storage_index.offset or (0,) * len(stored.shape))
    (number,) = stored.grid.chunks_in(Box(offsets, (1,) * len(offsets)))
    return dataclasses.replace(
        item, storage_index=MetadataIndex(item.storage_index.fqn, item.storage_index.offset, number)
    )


def _pack(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()
