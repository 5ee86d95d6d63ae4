"""Stored tensors that are smaller than the live ones, and fill their leading corner."""

from __future__ import annotations

from collections.abc import Sequence

from dist_ckpt.format.layout import Box
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.reads import ShardRead
from dist_ckpt.state.sharding import LocalShard, ShardBox


def has_grown(saved: Sequence[int], live: Sequence[int]) -> bool:
    is_comparable = len(saved) == len(live) and tuple(saved) != tuple(live)
    return is_comparable and all(old <= new for old, new in zip(saved, live, strict=True))


def corner_reads(stored: StoredTensor, shard: LocalShard) -> list[ShardRead]:
    """Each is of a view that lies wholly in the corner, so that no copy on the way can touch the rest."""
    overlaps = ((one, one.box.overlap(Box.whole(stored.shape))) for one in shard.boxes)
    return [
        ShardRead(stored, LocalShard(shard.part(one.locate(box)), stored.shape, (ShardBox(box, Box.whole(box.sizes)),)))
        for one, box in overlaps
        if box is not None
    ]
