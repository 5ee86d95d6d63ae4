"""`StorageWriter`. DCP's two collectives, after planning and after writing, carry the commit protocol."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from dist_ckpt.dcp.calls import finished
from dist_ckpt.dcp.writer import ShardWriter, box_of
from dist_ckpt.errors import StateMismatchError, StepMismatchError, UnsupportedStateError, UsageError, require_int
from dist_ckpt.events import Event, Reporter
from dist_ckpt.format.keys import DCP_INDEX, is_subclass_key, split_key
from dist_ckpt.format.layout import Box
from dist_ckpt.format.shards import Chunk
from dist_ckpt.format.tree import tensor_nodes
from dist_ckpt.integrations.dcp.coordinators import put_back, take_coordinator
from dist_ckpt.integrations.dcp.location import Address
from dist_ckpt.integrations.dcp.tiling import RankValues, Tiling
from dist_ckpt.protocol.coordinator import Coordinator
from dist_ckpt.protocol.group import by_rank, require_same
from dist_ckpt.protocol.settings import Settings
from dist_ckpt.run.commit import Attempt
from dist_ckpt.run.retention import Keep
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.copying import synchronize
from dist_ckpt.state.pinned import PinnedBuffers
from dist_ckpt.state.probing import plain_values
from dist_ckpt.state.sharding import local_shard
from dist_ckpt.state.tensors import part_of
from dist_ckpt.storage import Location
from dist_ckpt.transfer.host import host_budget

_NO_PLAN_CACHE = (
    "StorageWriter cannot work with enable_plan_caching=True, which would replay an earlier save's orders. "
    "Leave that option out."
)


class _Instructions(NamedTuple):
    """What the coordinator tells one rank."""

    rank: int
    attempt: Attempt
    items: dict[MetadataIndex, tuple[str, list[Chunk]]]  # the key of each, and its chunks


class _Uncommitted(NamedTuple):
    """What the coordinator keeps until the commit."""

    coordinator: Coordinator
    name: Hashable
    attempt: Attempt
    tiling: Tiling
    planned_bytes: list[int]
    started: float


class StorageWriter(dcp.StorageWriter):
    """Makes `dcp.save` and `dcp.async_save` add a checkpoint to a run, whole or not at all, and with no pickle.

    Args:
        location: The run: a folder that all ranks share, or a URL. Each save adds a folder to it.
        step: The number of the checkpoint. The default is one more than the latest.
        keep_last: How many of the newest steps to keep. By default no checkpoint is deleted.
        storage_options: Options for the fsspec driver.

    Raises:
        UsageError: An argument is invalid.
        CheckpointError: Inside the `CheckpointException` of `dcp.save`. It is an `UnsupportedStateError` for a value
            that only pickle could store, a `StepMismatchError` if ranks gave different steps, a `FencedError` if a
            later save overtook this one, and a `StorageError` if the store failed. Earlier checkpoints are unharmed.

    Example:
        dcp.save({"model": model.state_dict()}, storage_writer=StorageWriter("runs/a", step=100, keep_last=2))
    """

    def __init__(
        self,
        location: Location,
        *,
        step: int | None = None,
        keep_last: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._address = Address(location, storage_options)
        self._step = None if step is None else require_int("step", step, 0)
        self._keep = Keep.checked(keep_last, None)
        self._uncommitted: _Uncommitted | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_uncommitted": None}

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id is not None:
            self._address = Address(checkpoint_id, self._address.options)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return Address.is_valid(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UsageError("With use_collectives=False no rank knows when all have written. Leave that option out.")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        if not plan.usable:
            raise UsageError(_NO_PLAN_CACHE)
        return dataclasses.replace(plan, storage_data=(self._address.open().url, self._step))

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        started = time.monotonic()
        urls, steps = zip(*(one.storage_data for one in plans), strict=True)
        require_same("give the same location")(urls)
        if len(set(steps)) > 1:
            raise StepMismatchError(f"Ranks gave different steps: {by_rank([f'step {step}' for step in steps])}.")
        tiling = Tiling(plans)
        items = [{one.index: (tiling.keys[one.index.fqn], tiling.chunks_of(one)) for one in own.items} for own in plans]
        sizes = [sum(chunk.size for _, chunks in own.values() for chunk in chunks) for own in items]
        name = urls[0], repr(self._address.options), self._keep
        coordinator = take_coordinator(Settings(self._address.open(), self._keep, start_over=True), name)
        head = coordinator.branch.head
        attempt = coordinator.begin((head.step + 1 if head else 1) if self._step is None else self._step)
        if attempt.needs_room:
            coordinator.housekeeper.make_room()
        self._uncommitted = _Uncommitted(coordinator, name, attempt, tiling, sizes, started)
        return [
            dataclasses.replace(one, storage_data=_Instructions(rank, attempt, items[rank]))
            for rank, one in enumerate(plans)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        if getattr(planner, "_enable_plan_caching", False):  # at the first save, and not only when it hits
            raise UsageError(_NO_PLAN_CACHE)
        told: _Instructions = plan.storage_data
        parts: list[tuple[Chunk, torch.Tensor]] = []
        values, trees = Capture(), {}
        for item in plan.items:
            key, chunks = told.items[item.index]
            data = planner.resolve_data(item)
            if item.tensor_data is None:
                values.add_value(key, _unpack(data, item.index.fqn))
                trees[item.index.fqn] = values.values[key].tree
            else:
                local, box = _checked(data, item), box_of(item.tensor_data)
                parts += [(chunk, part_of(local, chunk.box.within(box))) for chunk in chunks]
        values.survey.finish()
        inner = _inner_chunks(values)
        shapes = {key: (tensor.dtype, tensor.shard.shape) for key, tensor in values.tensors.items()}
        chunks, tensors = [chunk for chunk, _ in parts + inner], [tensor for _, tensor in parts + inner]
        synchronize(tensors)
        folder = self._address.open().child(told.attempt.id.folder)
        folder.vouch()
        buffers = PinnedBuffers(host_budget)  # torch keeps their memory for the next save
        report = ShardWriter(buffers).write(folder, told.attempt.receipt(told.rank), chunks, tensors)
        extra = RankValues(trees, shapes, sum(chunk.size for chunk, _ in inner))
        return finished([WriteResult(MetadataIndex(DCP_INDEX), report.data_bytes, (report, extra))])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        assert self._uncommitted is not None
        (coordinator, name, attempt, tiling, planned, started), self._uncommitted = self._uncommitted, None
        reports, extras = zip(*(result.storage_data for (result,) in results), strict=True)
        sizes = [size + extra.size for size, extra in zip(planned, extras, strict=True)]
        summary = coordinator.commit(attempt, tiling.contents(extras), reports, sizes)
        location = coordinator.run.store.url_of(summary.id.folder)
        Reporter()(Event("committed", summary.step, location, summary.bytes, time.monotonic() - started))
        coordinator.housekeeper.tidy()
        put_back(coordinator, name)


def _unpack(data: Any, name: str) -> Any:
    """The planner pickled this value a moment ago, in this process. No stored byte is ever unpickled."""
    try:
        data.seek(0)
        return torch.load(data, weights_only=False)
    except Exception as error:
        raise UnsupportedStateError(f"The planner did not hand {name} over as torch.save bytes: {error!r}.") from error


def _checked(data: Any, item: WriteItem) -> torch.Tensor:
    assert item.tensor_data is not None
    local = local_shard(plain_values(data, item.index.fqn), item.index.fqn).local
    planned = item.tensor_data.properties.dtype, box_of(item.tensor_data)
    if local.dtype != planned[0] or (tuple(local.shape) != planned[1].sizes and (local.numel() or planned[1].elements)):
        raise StateMismatchError(
            f"{item.index.fqn} was planned as {planned[0]} of shape {planned[1].sizes}, and is {local.dtype} of shape "
            f"{tuple(local.shape)} on this rank. Nothing was saved."
        )
    return local.resolve_conj().resolve_neg()


def _inner_chunks(values: Capture) -> list[tuple[Chunk, torch.Tensor]]:
    """The tensors that DCP does not look for, such as those in a tuple."""
    for key, value in values.values.items():
        if is_subclass_key(key):
            raise UnsupportedStateError(f"{split_key(key)[0]} is a tensor subclass inside a value. Use a Checkpointer.")
        for node in tensor_nodes(value.tree):
            if "sharded" in node:
                raise UnsupportedStateError(
                    f"{node['key']} is a DTensor where DCP would keep only one rank's shard. Put it in a dict or list."
                )
    return [
        (Chunk(key, 0, dtype, shard.shape, Box.whole(shard.shape)), shard.local)
        for key, (_, dtype, shard) in values.tensors.items()
        if shard.local.numel()
    ]
