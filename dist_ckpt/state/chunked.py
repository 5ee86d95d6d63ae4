"""Tensor subclasses that list their own chunks through DCP's protocol."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.layout import Box, Shape
from dist_ckpt.state.flattening import local_of
from dist_ckpt.state.sharding import LocalShard, ShardBox, local_shard
from dist_ckpt.state.tensors import copy_into, part_of


def is_chunked(tensor: torch.Tensor) -> bool:
    return hasattr(type(local_of(tensor)), "__create_chunk_list__")


def chunks_of(tensor: Any, key: str) -> list[LocalShard]:
    """Each chunk that this rank holds, in the tensor's own memory."""
    shape, shards = global_shape(tensor, key), []
    for number, chunk in enumerate(tensor.__create_chunk_list__()):
        box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
        if not box.elements:
            continue
        data = tensor.__get_tensor_shard__(MetadataIndex(key, chunk.offsets, number))
        local = local_shard(data, key).local
        if tuple(local.shape) != box.sizes or len(box.sizes) != len(shape):
            raise UnsupportedStateError(
                f"{key} lists a chunk of shape {box.sizes} in a tensor of shape {shape}, and __get_tensor_shard__ "
                f"gives {tuple(local.shape)}. Make them agree."
            )
        shards.append(LocalShard(local, shape, (ShardBox(box, Box.whole(box.sizes)),)))
    return shards


def global_shape(tensor: Any, key: str) -> Shape:
    items = tensor.__create_write_items__(key, tensor)
    return tuple(items[0].tensor_data.size if items else tensor.shape)


def gathered(tensor: torch.Tensor, key: str) -> LocalShard:
    """This rank's chunks as one shard. Several are copied, one below the other."""
    chunks = chunks_of(tensor, key)
    if len(chunks) == 1:
        return chunks[0]
    if not chunks:
        return LocalShard(torch.empty(0, dtype=tensor.dtype), global_shape(tensor, key), ())
    heights, *others = zip(*(chunk.local.shape for chunk in chunks), strict=True)
    local, boxes, top = chunks[0].local.new_empty((sum(heights), *map(max, others))), [], 0
    for chunk in chunks:
        box = chunk.boxes[0].box
        boxes.append(ShardBox(box, Box((top, *(0,) * len(others)), box.sizes)))
        copy_into(part_of(local, boxes[-1].local), chunk.local)
        top += box.sizes[0]
    return LocalShard(local, chunks[0].shape, tuple(boxes))
