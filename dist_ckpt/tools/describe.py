"""All that `dist-ckpt inspect` shows, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec

from dist_ckpt.format.keys import is_chosen, owner_of
from dist_ckpt.format.tree import tag_of
from dist_ckpt.sources import contents, subclasses
from dist_ckpt.sources.checkpoint import Checkpoint


def describe(checkpoint: Checkpoint, only: Collection[str] = ()) -> dict[str, Any]:
    """Reads the manifest and the receipts, and no shard file."""
    contents.require_names([checkpoint], only)
    stored, ranks = checkpoint.contents, range(checkpoint.summary.world_size)
    checkpoint.fetch_receipts(ranks)
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.all_tensors():
        sizes[owner_of(tensor.key, checkpoint.contents.objects)] += tensor.size
    files = [checkpoint.receipt(rank).files for rank in ranks]
    return {
        "objects": [
            {"name": key, "kind": one.kind, "type": one.type or None, "per_rank": one.private, "bytes": sizes[key]}
            for key, one in stored.objects.items()
        ],
        "tensors": [_tensor(checkpoint, key) for key in checkpoint.tensor_keys() if is_chosen(key, only or None)],
        "tied": {
            key: tree["key"]
            for key, tree in stored.values.items()
            if tag_of(tree) == "tensor" and tree["key"] != key and is_chosen(key, only or None)
        },
        "ranks": [
            {"rank": rank, "files": len(files[rank]), "bytes": sum(file.size for file in files[rank])} for rank in ranks
        ],
        "data": {key: checkpoint.value(key) for key, one in stored.objects.items() if one.kind == "data"},
        "config": checkpoint.manifest.config,
        "provenance": msgspec.to_builtins(checkpoint.manifest.provenance),
    }


def _tensor(checkpoint: Checkpoint, key: str) -> dict[str, Any]:
    tensor, sources = checkpoint.tensor(key), checkpoint.tensor_sources(key)
    record = subclasses.record_of(checkpoint, key)
    return {
        "name": key,
        **({"subclass": record.type} if record else {}),
        "dtype": tensor.dtype,
        "shape": list(record.shape if record else tensor.shape),
        "bytes": tensor.size,
        "chunks": [len(edges) - 1 for edges in tensor.grid.edges],
        "ranks": _spans(set(sources or tensor.owners) - {-1}),
        "per_rank": sources is not None,
    }


def _spans(ranks: set[int]) -> list[tuple[int, int]]:
    """Runs of ranks as (first, last), so that the list stays short in a large world."""
    firsts = sorted(rank for rank in ranks if rank - 1 not in ranks)
    return list(zip(firsts, sorted(rank for rank in ranks if rank + 1 not in ranks), strict=True))
