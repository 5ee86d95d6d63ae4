"""Work that is done once for a step, across restarts, with each rank taking a slice."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dist_ckpt.state.copying import bytes_of
from dist_ckpt.engine.ranks import Ranks, by_rank
from dist_ckpt.errors import StorageError, UsageError
from dist_ckpt.events import log
from dist_ckpt.format.tree import TAG, Tree
from dist_ckpt.run import milestones
from dist_ckpt.run.generations import check_fence
from dist_ckpt.run.job import Job
from dist_ckpt.run.provenance import current_provenance, flatten_config
from dist_ckpt.state.decode import decode
from dist_ckpt.state.encode import Encoder
from dist_ckpt.state.rng import keep_global_rng
from dist_ckpt.state.sharding import held_by_rank
from dist_ckpt.state.tensors import DTYPE_NAMES, tensor_over, torch_dtype
from dist_ckpt.storage import Store

Files = Mapping[str, "bytes | os.PathLike[str]"]


@dataclass(frozen=True)
class Milestone:
    results: list[Any]  # one for each item, in the items' order
    files: dict[str, str]  # each file's name and where it is stored
    reused: bool  # whether an earlier job had committed it


def run_milestone(
    ranks: Ranks,
    job: Callable[[], Job],
    backup: Store | None,
    name: str,
    step: int,
    items: Sequence[Any],
    work: Callable[[list[Any]], Iterable[Any]],
    files: Callable[[list[Any]], Files] | None,
    provenance: object,
) -> Milestone:
    def describe() -> str:
        milestones.check_name("A milestone's name", name)
        flatten_config(provenance, "provenance")
        return f"{name!r} with {len(items)} items"

    def compare(asked: list[str]) -> None:
        if len(set(asked)) > 1:
            raise UsageError(f"All ranks must ask for the same milestone: {by_rank(asked)}.")

    def look() -> tuple[Tree, dict[str, str]] | None:
        found = milestones.find_milestone([job().run], name, step, job().line)
        if found is None and backup is not None:
            try:
                found = milestones.find_milestone([backup], name, step, job().line)
            except StorageError as error:
                log.warning("The backup could not be searched for the milestone %r. %s", name, error)
        return _outcome(*found) if found else None

    def do_slice() -> list[Tree]:
        mine = [items[index] for index in range(ranks.rank, len(items), ranks.size)]
        with keep_global_rng():
            results = list(work(mine))
        if len(results) != len(mine):
            raise UsageError(f"The work of {name!r} returned {len(results)} results for {len(mine)} items.")
        return [Encoder(_inline_tensor).encode(result, f"A result of {name!r}") for result in results]

    def commit() -> tuple[Tree, dict[str, str]]:
        trees = [slices[index % ranks.size][index // ranks.size] for index in range(len(items))]
        with keep_global_rng():
            made = files(_decoded(trees)) if files else {}
        for file in made:
            milestones.check_name("A milestone's file", file)
        contents = {file: data if isinstance(data, bytes) else Path(data).read_bytes() for file, data in made.items()}
        run, head = job().run, job().head
        check_fence(run, job().generation)
        described = flatten_config(provenance, "provenance"), current_provenance()
        return _outcome(
            *milestones.commit_milestone(run, name, step, head.id if head else None, trees, contents, *described)
        )

    slices: list[list[Tree]] = []
    ranks.agree(describe, compare)
    earlier = ranks.lead(look)
    if earlier is None:
        ranks.agree(do_slice, slices.extend)
    trees, stored = earlier or ranks.lead(commit)
    return Milestone(_decoded(trees), stored, reused=earlier is not None)


def _outcome(folder: Store, record: milestones.Record) -> tuple[Tree, dict[str, str]]:
    return record.results, {file: folder.url_of(file) for file in record.files}


def _inline_tensor(tensor: torch.Tensor, key: str) -> Tree:
    """A milestone has no shard files, so its tensors stand in the tree."""
    local, shape, _ = held_by_rank(tensor, key)
    if local.shape != shape:
        raise UsageError(f"{key} is a sharded tensor. Return its full_tensor() or to_local().")
    local = local.resolve_conj().resolve_neg()
    data = base64.b64encode(bytes_of(local, 0, local.nbytes)).decode()
    return {TAG: "tensor", "key": "", "dtype": DTYPE_NAMES[local.dtype], "shape": list(shape), "data": data}


def _tensor_from(node: Tree) -> torch.Tensor:
    data, dtype = bytearray(base64.b64decode(node["data"])), torch_dtype(node["dtype"])
    return tensor_over(memoryview(data), dtype, node["shape"]) if data else torch.empty(node["shape"], dtype=dtype)


def _decoded(trees: Tree) -> list[Any]:
    return list(decode(trees, "A milestone", _tensor_from))
