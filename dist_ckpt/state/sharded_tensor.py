"""`ShardedTensor`, which FSDP1's sharded state dicts are made of. It answers too few questions to be used as it is."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.layout import Box
from dist_ckpt.state.sharding import ShardBox
from dist_ckpt.state.stand_in import StandIn


def to_stand_in(value: Any, key: str) -> Any:
    """A `StandIn` over the memory of a `ShardedTensor`. Anything else is returned as it is."""
    if not isinstance(value, ShardedTensor):
        return value
    whole, held = value.metadata(), [shard for shard in value.local_shards() if shard.tensor.numel()]
    if len(held) > 1:
        raise UnsupportedStateError(
            f"{key} is a ShardedTensor with {len(held)} shards on one rank. Give each rank at most one, or put "
            "its local shards in the state inside PerRank."
        )
    boxes = [Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes)) for shard in held]
    local = held[0].tensor.detach() if held else torch.empty(0, dtype=whole.tensor_properties.dtype)
    made = StandIn(local, whole.size, tuple(ShardBox(box, Box.whole(box.sizes)) for box in boxes), value)
    requires_grad = whole.tensor_properties.requires_grad
    return made.as_parameter(requires_grad) if isinstance(value, torch.nn.Parameter) else made


def from_stand_in(value: Any) -> Any:
    """The `ShardedTensor` that a `StandIn` stands for. Anything else is returned as it is."""
    if not isinstance(value, StandIn) or value.origin is None:
        return value
    origin = value.origin
    whole, shards = origin.metadata(), origin.local_shards()
    is_in_place = all(shard.tensor.is_set_to(value.local) for shard in shards if shard.tensor.numel())
    if is_in_place and whole.tensor_properties.dtype == value.dtype:
        return origin
    whole = copy.copy(whole)
    whole.tensor_properties = properties = copy.copy(whole.tensor_properties)
    properties.dtype, properties.requires_grad, properties.pin_memory = value.dtype, False, False
    own = [
        Shard(value.local if one.tensor.numel() else one.tensor.detach().to(value.dtype), one.metadata)
        for one in shards
    ]
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        own, whole, origin._process_group, sharding_spec=origin.sharding_spec()
    )
