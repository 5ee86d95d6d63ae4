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
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dist_ckpt.dcp.calls import finished
from dist_ckpt.dcp.reader import chunk_metadata, read_tensors
from dist_ckpt.errors import CorruptCheckpointError, StateMismatchError, StepMismatchError, require_int, some
from dist_ckpt.events import log
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.keys import owner_of
from dist_ckpt.format.layout import Box, Grid
from dist_ckpt.integrations.dcp.items import Item, items_of
from dist_ckpt.integrations.dcp.location import Address
from dist_ckpt.protocol.group import by_rank
from dist_ckpt.run.places import Places
from dist_ckpt.run.run import Run
from dist_ckpt.run.search import Search
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.sources.subclasses import packed_record
from dist_ckpt.state.pinned import PinnedBuffers
from dist_ckpt.state.probing import plain_values
from dist_ckpt.state.reads import Action, ShardRead
from dist_ckpt.state.sharding import LocalShard, ShardBox
from dist_ckpt.state.source import Source, built
from dist_ckpt.state.tensors import CPU, new_tensor, torch_dtype
from dist_ckpt.state.uploads import Uploads
from dist_ckpt.storage import Location
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.transfer.gloo import rank_and_size
from dist_ckpt.transfer.host import host_budget, spare_host_bytes

_BATCH_BYTES = 256 * MIB  # of a second pass


class StorageReader(dcp.StorageReader):
    """Makes `dcp.load` read a run, at any world size. All ranks verify their bytes before any tensor changes.

    It reads what a `StorageWriter` saved under the names it was saved with. It reads what a `Checkpointer` saved
    under the names of its state, with models and optimizers as `get_state_dict` gives them, and the step as "step".

    Args:
        location: A run, or one checkpoint's folder: a path or a URL.
        step: The step to load. The default is the latest.
        storage_options: Options for the fsspec driver.

    Raises:
        UsageError: The location or the step is invalid.
        CheckpointError: Inside the `CheckpointException` of `dcp.load`. It is a `CorruptCheckpointError` if the data
            is damaged, a `StepMismatchError` if ranks found different checkpoints, and a `StateMismatchError` if
            `PerRank` state is asked for at another world size. Nothing was loaded then.

    Example:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, storage_reader=StorageReader("runs/a"))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    """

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
        run = Run(self._address.open())
        search = Search(Places(run), self._which)
        checkpoint = search.next()
        for event in search.skipped:
            log.warning("Skipped the damaged step %d: %s", event.step, event.detail)
        if checkpoint is None:
            raise run.no_checkpoint()
        self._load = _Load(checkpoint)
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
        rank, size = rank_and_size()
        self._saved_rank = rank if size == checkpoint.summary.world_size else None
        self._items = items_of(checkpoint, self._saved_rank)
        self._fetched: dict[ReadItem, Any] = {}

    def metadata(self) -> dcp.Metadata:
        @functools.cache  # most tensors share a layout
        def chunks(grid: Grid) -> list[ChunkStorageMetadata]:
            return [chunk_metadata(grid.box(number)) for number in range(grid.count)]

        def describe(item: Item) -> STORAGE_TYPES:
            if not item.is_tensor:
                return BytesStorageMetadata()
            stored = self.checkpoint.tensor(item.key, self._saved_rank)
            if record := packed_record(self.checkpoint, item.key, self._saved_rank):  # refused if it is asked for
                stored = stored._replace(
                    shape=record.shape, grid=Grid.covering(record.shape, [Box.whole(record.shape)])
                )
            properties = TensorProperties(torch_dtype(stored.dtype))
            return TensorStorageMetadata(properties, torch.Size(stored.shape), chunks(stored.grid))

        paths = {name: item.path for name, item in self._items.items() if item.path is not None}
        return dcp.Metadata({name: describe(item) for name, item in self._items.items()}, paths or None)

    def fetch(self, items: Sequence[ReadItem]) -> None:
        """Verify all that the items need, and keep it if the host has room."""
        if self._saved_rank is None:
            self._check_resize(items)
        values, tensors = _by_type(items)
        keys = dict.fromkeys(self._items[item.storage_index.fqn].key for item in tensors)
        if packed := [key for key in keys if packed_record(self.checkpoint, key, self._saved_rank)]:
            raise StateMismatchError(f"{some(packed)} is of a tensor subclass. Restore it with a Checkpointer.")
        self._fetched = self._read_values(values)
        if sum(map(self._size, tensors)) <= spare_host_bytes() / 2:
            self._fetched.update(self._read_tensors(tensors, Action.LOAD))
        else:
            self._read_tensors(tensors, Action.VERIFY)

    def deliver(self, items: Sequence[ReadItem], planner: dcp.LoadPlanner) -> None:
        fetched, self._fetched = self._fetched, {}
        values, tensors = _by_type(items)
        fetched.update(self._read_values([item for item in values if item not in fetched]))
        uploads = Uploads(PinnedBuffers(host_budget), map(self._size, tensors))
        with uploads.finishing():
            for batch in self._batches(tensors):
                fetched.update(self._read_tensors([item for item in batch if item not in fetched], Action.LOAD))
                for item in batch:
                    _hand_over(item, fetched.pop(item), planner, uploads)
        for item in values:
            planner.load_bytes(item, io.BytesIO(fetched[item]))

    def _check_resize(self, items: Sequence[ReadItem]) -> None:
        checkpoint, stored = self.checkpoint, self.checkpoint.contents
        keys = {self._items[item.storage_index.fqn].key for item in items}
        differing = sorted(key for key in keys if key in stored.per_rank_tensors or key in stored.per_rank_values)
        owners = (owner_of(key, stored.objects) for key in differing)
        if private := sorted({key for key in owners if key in stored.objects and stored.objects[key].private}):
            raise StateMismatchError(
                f"{some(private)} is per-rank state of {checkpoint.summary.world_size} ranks. Load it at that size, "
                "leave it out, or restore it with a Checkpointer and PerRank(..., on_resize=...)."
            )
        if differing and rank_and_size()[0] == 0:
            log.warning("%s differed between the saving ranks, and come from the lowest of them.", some(differing))

    def _stored(self, item: ReadItem) -> StoredTensor:
        return self.checkpoint.tensor(self._items[item.storage_index.fqn].key, self._saved_rank)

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
        reads = {}
        for item in items:
            stored, corner = self._stored(item), item.storage_index.offset or (0,) * len(item.lengths)
            box = Box(tuple(a + b for a, b in zip(corner, item.storage_offsets, strict=True)), tuple(item.lengths))
            copy = new_tensor(box.sizes, torch_dtype(stored.dtype), device)
            reads[item] = ShardRead(
                stored, LocalShard(copy, stored.shape, (ShardBox(box, Box.whole(box.sizes)),)), action
            )
        read_tensors(self.checkpoint, list(reads.values()))
        return {item: read.shard.local for item, read in reads.items()}

    def _read_values(self, items: Sequence[ReadItem]) -> dict[ReadItem, Any]:
        """The planner takes pickles, so it gets ones made here from the decoded values."""
        source = Source(self.checkpoint, self._saved_rank or 0, self.checkpoint.summary.world_size, allow_cast=False)
        names = {item: item.storage_index.fqn for item in items}
        planned = {item: source.subtree(name, self._items[name].tree) for item, name in names.items()}
        if source.report.problems:
            raise StateMismatchError(source.report.problems[0])
        if source.new_reads:
            read_tensors(self.checkpoint, source.new_reads)
        source.finish_reading()
        return {item: _pack(built(value)) for item, value in planned.items()}


def _hand_over(item: ReadItem, values: torch.Tensor, planner: dcp.LoadPlanner, uploads: Uploads) -> None:
    target = plain_values(resolved := planner.resolve_tensor(item), item.dest_index.fqn).detach()
    if target.shape != item.lengths:
        raise StateMismatchError(f"The planner gave {item.dest_index.fqn} another shape than it asked for.")
    uploads.send(target, values)  # on the current stream, so whatever the planner does next comes after it
    planner.commit_tensor(item, resolved.detach())


def _by_type(items: Sequence[ReadItem]) -> tuple[list[ReadItem], list[ReadItem]]:
    unique = dict.fromkeys(items)
    values = [item for item in unique if item.type == LoadItemType.BYTE_IO]
    return values, [item for item in unique if item.type != LoadItemType.BYTE_IO and item.lengths.numel()]


def _pack(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()
