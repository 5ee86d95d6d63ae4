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

from dist_ckpt.state.copying import bytes_of, synchronize
from dist_ckpt.dcp.calls import finished
from dist_ckpt.engine.ranks import by_rank
from dist_ckpt.errors import StateMismatchError, StepMismatchError, UnsupportedStateError, UsageError, require_int
from dist_ckpt.events import Event, Reporter
from dist_ckpt.format.layout import Box
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.format.receipt import Receipt, ShardFile
from dist_ckpt.format.shards import Chunk, FilePlan, plan_files, write_shard
from dist_ckpt.format.tree import tensor_nodes
from dist_ckpt.integrations.dcp.index import INDEX
from dist_ckpt.integrations.dcp.jobs import put_back, take_job
from dist_ckpt.integrations.dcp.location import Address
from dist_ckpt.integrations.dcp.plan import Extra, Plan, box_of
from dist_ckpt.run.commit import write_receipt
from dist_ckpt.run.job import Job
from dist_ckpt.run.provenance import current_provenance
from dist_ckpt.run.retention import Keep
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.sharding import held_by_rank
from dist_ckpt.state.tensors import part_of
from dist_ckpt.storage import Location, Store
from dist_ckpt.threads import map_parallel

_NO_PLAN_CACHE = (
    "StorageWriter cannot work with enable_plan_caching=True, which would replay an earlier save's orders. "
    "Leave that option out."
)


class _Orders(NamedTuple):
    """What the coordinator tells one rank."""

    rank: int
    id: CheckpointId
    job_id: str
    items: dict[MetadataIndex, tuple[str, list[Chunk]]]  # the key of each, and its chunks


class _Attempt(NamedTuple):
    """What the coordinator keeps until the commit."""

    job: Job
    settings: Hashable
    id: CheckpointId
    plan: Plan
    planned_bytes: list[int]
    started: float


class StorageWriter(dcp.StorageWriter):
    """Makes `dcp.save` and `dcp.async_save` add a checkpoint to the run at `location`, whole or not at all.

    `step` labels it; by default it is one more than the latest. `keep_last` then deletes all but the newest steps.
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
        self._attempt: _Attempt | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_attempt": None}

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
        if len(set(urls)) > 1:
            raise UsageError(f"All ranks must give the same location: {by_rank(urls)}.")
        if len(set(steps)) > 1:
            raise StepMismatchError(f"Ranks gave different steps: {by_rank([f'step {step}' for step in steps])}.")
        plan = Plan(plans)
        items = [{item.index: (plan.keys[item.index.fqn], plan.chunks_of(item)) for item in one.items} for one in plans]
        sizes = [sum(chunk.size for _, chunks in own.values() for chunk in chunks) for own in items]
        settings = urls[0], repr(self._address.options), self._keep
        job = take_job(self._address.open(), self._keep, settings)
        found, job_id = job.begin((job.head.step + 1 if job.head else 1) if self._step is None else self._step)
        self._attempt = _Attempt(job, settings, found, plan, sizes, started)
        return [
            dataclasses.replace(one, storage_data=_Orders(rank, found, job_id, items[rank]))
            for rank, one in enumerate(plans)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        if getattr(planner, "_enable_plan_caching", False):  # at the first save, and not only when it hits
            raise UsageError(_NO_PLAN_CACHE)
        orders: _Orders = plan.storage_data
        parts: list[tuple[Chunk, torch.Tensor]] = []
        values, trees = Capture(), {}
        for item in plan.items:
            key, chunks = orders.items[item.index]
            data = planner.resolve_data(item)
            if item.tensor_data is None:
                values.add_value(key, _unpack(data, item.index.fqn))
                trees[item.index.fqn] = values.values[key].tree
            else:
                local, box = _checked(data, item), box_of(item.tensor_data)
                parts += [(chunk, part_of(local, chunk.box.within(box))) for chunk in chunks]
        inner = _inner_chunks(values)
        shapes = {key: (tensor.dtype, tensor.held.shape) for key, tensor in values.tensors.items()}
        folder, found = self._address.open().child(orders.id.folder), orders.id
        files = _write_files(folder, orders.rank, parts + inner)
        report = write_receipt(
            folder, Receipt(orders.rank, found.step, found.generation, found.attempt, orders.job_id, files)
        )
        extra = Extra(trees, shapes, sum(chunk.size for chunk, _ in inner))
        return finished([WriteResult(MetadataIndex(INDEX), report.data_bytes, (report, extra))])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        assert self._attempt is not None
        (job, settings, found, plan, planned, started), self._attempt = self._attempt, None
        reports, extras = zip(*(result.storage_data for (result,) in results), strict=True)
        sizes = [size + extra.size for size, extra in zip(planned, extras, strict=True)]
        summary = job.commit(
            found, plan.contents(extras), reports, sizes, metrics={}, config=None, provenance=current_provenance()
        )
        Reporter()(
            Event("committed", found.step, job.run.url_of(found.folder), summary.bytes, time.monotonic() - started)
        )
        job.tidy()
        put_back(job, settings)


def _unpack(data: Any, name: str) -> Any:
    """The planner pickled this value a moment ago, in this process. No stored byte is ever unpickled."""
    try:
        data.seek(0)
        return torch.load(data, weights_only=False)
    except Exception as error:
        raise UnsupportedStateError(f"The planner did not hand {name} over as torch.save bytes: {error!r}.") from error


def _checked(data: Any, item: WriteItem) -> torch.Tensor:
    assert item.tensor_data is not None
    local = held_by_rank(data, item.index.fqn).local
    planned = item.tensor_data.properties.dtype, box_of(item.tensor_data)
    if local.dtype != planned[0] or (tuple(local.shape) != planned[1].sizes and (local.numel() or planned[1].elements)):
        raise StateMismatchError(
            f"{item.index.fqn} was planned as {planned[0]} of shape {planned[1].sizes}, and is {local.dtype} of shape "
            f"{tuple(local.shape)} on this rank. Nothing was saved."
        )
    return local.resolve_conj().resolve_neg()


def _inner_chunks(values: Capture) -> list[tuple[Chunk, torch.Tensor]]:
    """The tensors that DCP does not look for, such as those in a tuple."""
    for value in values.values.values():
        for node in tensor_nodes(value.tree):
            if "sharded" in node:
                raise UnsupportedStateError(
                    f"{node['key']} is a DTensor where DCP would keep only one rank's shard. Put it in a dict or list."
                )
    return [
        (Chunk(key, 0, dtype, Box.whole(held.shape)), held.local)
        for key, (_, dtype, held) in values.tensors.items()
        if held.local.numel()
    ]


def _write_files(folder: Store, rank: int, parts: list[tuple[Chunk, torch.Tensor]]) -> list[ShardFile]:
    chunks, tensors = [chunk for chunk, _ in parts], [tensor for _, tensor in parts]
    synchronize(tensors)

    def write(file: FilePlan) -> ShardFile:
        return write_shard(folder, file, chunks, [bytes_of(tensors[index], *run) for index, *run in file.spans])

    return map_parallel(write, plan_files(rank, chunks), folder.writers)
