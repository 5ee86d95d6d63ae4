"""One rank's share of a global batch."""

from __future__ import annotations

import os

import torch.distributed as dist

from dist_ckpt.errors import UsageError, require_int


def data_parallel_place(rank: int | None, size: int | None) -> tuple[int, int]:
    if (rank is None) != (size is None):
        raise UsageError("Give both dp_rank and dp_size, or neither.")
    if rank is None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if rank is None:  # under torchrun, before init_process_group
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    rank = require_int("dp_rank", rank, 0)
    return rank, require_int("dp_size", size, rank + 1)


def micro_batches(per_rank: int, micro_batch_size: int | None) -> int:
    if micro_batch_size is None or require_int("micro_batch_size", micro_batch_size, 1) >= per_rank:
        return 1
    if per_rank % micro_batch_size:
        fitting = [size for size in range(micro_batch_size, 0, -1) if per_rank % size == 0]
        raise UsageError(
            f"Each rank's {per_rank} samples cannot be cut into micro-batches of {micro_batch_size}. "
            f"Sizes that would do: {', '.join(map(str, fitting[:6]))}."
        )
    return per_rank // int(micro_batch_size)
