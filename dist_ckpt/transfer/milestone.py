"""One rank's side of a milestone: the user's functions, and their results as trees."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dist_ckpt.errors import UsageError
from dist_ckpt.format.tree import TAG, Tree
from dist_ckpt.protocol.milestone import MilestoneWork
from dist_ckpt.run.milestones import check_name
from dist_ckpt.state.copying import bytes_of
from dist_ckpt.state.decode import decode
from dist_ckpt.state.encode import Encoder
from dist_ckpt.state.rng import keep_global_rng
from dist_ckpt.state.sharding import local_shard
from dist_ckpt.state.tensors import DTYPE_NAMES, tensor_over, torch_dtype

Files = Mapping[str, "bytes | os.PathLike[str]"]


@dataclass(frozen=True)
class Milestone:
    """What `Checkpointer.milestone` returns. It is the same on all ranks.

    Attributes:
        results: One result for each item, in the items' order.
        files: The name of each file that was stored with the results, and its location.
        reused: Whether the results were read from an earlier commit, so that no work was done now.

    Example:
        done = ckpt.milestone("eval", step, range(len(dataset)), evaluate)
        print(sum(done.results) / len(done.results))
    """

    results: list[Any]
    files: dict[str, str]
    reused: bool


@dataclass(frozen=True)
class UserWork(MilestoneWork):
    """The user's functions, which must leave the global random generators as they were."""

    items: Sequence[Any]
    work: Callable[[list[Any]], Iterable[Any]]
    files: Callable[[list[Any]], Files] | None

    def count(self) -> int:
        return len(self.items)

    def do(self, name: str, rank: int, size: int) -> list[Tree]:
        mine = [self.items[index] for index in range(rank, len(self.items), size)]
        with keep_global_rng():
            results = list(self.work(mine))
        if len(results) != len(mine):
            raise UsageError(f"The work of {name!r} returned {len(results)} results for {len(mine)} items.")
        return [Encoder(_inline_tensor).encode(result, f"A result of {name!r}") for result in results]

    def make_files(self, results: list[Tree]) -> dict[str, bytes]:
        with keep_global_rng():
            made = self.files(decode_results(results)) if self.files else {}
        for file in made:
            check_name("A milestone's file", file)
        return {file: data if isinstance(data, bytes) else Path(data).read_bytes() for file, data in made.items()}


def _inline_tensor(tensor: torch.Tensor, key: str) -> Tree:
    """A milestone has no shard files, so its tensors stand in the tree."""
    local, shape, _ = local_shard(tensor, key)
    if local.shape != shape:
        raise UsageError(f"{key} is a sharded tensor. Return its full_tensor() or to_local().")
    local = local.resolve_conj().resolve_neg()
    data = base64.b64encode(bytes_of(local, 0, local.nbytes)).decode()
    return {TAG: "tensor", "key": "", "dtype": DTYPE_NAMES[local.dtype], "shape": list(shape), "data": data}


def _tensor_from(node: Tree) -> torch.Tensor:
    data, dtype = bytearray(base64.b64decode(node["data"])), torch_dtype(node["dtype"])
    return tensor_over(memoryview(data), dtype, node["shape"]) if data else torch.empty(node["shape"], dtype=dtype)


def decode_results(trees: Tree) -> list[Any]:
    return list(decode(trees, "A milestone", _tensor_from))
