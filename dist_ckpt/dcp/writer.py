"""DCP's planner and storage writer for one rank's share of a save."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from dist_ckpt.dcp.calls import call_alone, finished
from dist_ckpt.engine.share import Share
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.format.shards import write_shard
from dist_ckpt.state.tensors import memory_of
from dist_ckpt.storage import Store
from dist_ckpt.threads import map_parallel


def write_share(folder: Store, share: Share, span_bytes: Callable[[int], memoryview], workers: int) -> list[ShardFile]:
    """`span_bytes(n)` gives the data of the share's n-th span."""
    writer = _ShareWriter(folder, share, workers)
    call_alone(dcp.save, storage_writer=writer, planner=_SharePlanner(share, span_bytes))
    return writer.files


class _SharePlanner(dcp.SavePlanner):
    """Replicas were spread over the ranks before staging, so the local plan is final."""

    def __init__(self, share: Share, span_bytes: Callable[[int], memoryview]) -> None:
        self._share, self._span_bytes = share, span_bytes

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._share.write_items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return torch.frombuffer(self._span_bytes(write_item.index.index or 0), dtype=torch.uint8)


class _ShareWriter(dcp.StorageWriter):
    def __init__(self, folder: Store, share: Share, workers: int) -> None:
        self._folder, self._share, self._workers = folder, share, workers
        self.files: list[ShardFile] = []

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        files, items = self._share.files, iter(plan.items)
        items_of: list[Sequence[WriteItem]] = [list(itertools.islice(items, len(file.spans))) for file in files]

        def write(number: int) -> ShardFile:
            views = [memory_of(planner.resolve_data(item)) for item in items_of[number]]  # type: ignore[arg-type]
            return write_shard(self._folder, files[number], self._share.chunks, views)

        self.files = map_parallel(write, range(len(files)), self._workers)
        return finished([])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """The receipt and the manifest are written by the caller."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
