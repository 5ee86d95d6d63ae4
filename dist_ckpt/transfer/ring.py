"""Passing tensors around a ring of ranks, in small parcels that are checked before they are unpacked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from xxhash import xxh3_64_digest

from dist_ckpt.errors import CheckpointError
from dist_ckpt.protocol.group import Group
from dist_ckpt.state.copying import boxes_in, synchronize
from dist_ckpt.state.pinned import ByteRange, PinnedBuffers
from dist_ckpt.state.tensors import is_flat, memory_of, part_of
from dist_ckpt.state.uploads import Uploads
from dist_ckpt.storage.buffers import MIB, allocate, copy_bytes, round_up

_PARCEL_BYTES = 4 * MIB
_DIGEST_BYTES = 8
_ALIGNMENT = 16  # the widest element


class _Segment(NamedTuple):
    tensor: torch.Tensor
    start: int  # in its row-major bytes
    place: slice  # in the parcel


class _Parcel(NamedTuple):
    origin: int
    segments: list[_Segment]
    size: int


def pass_around(
    group: Group, ring: Sequence[int], tensors: Sequence[torch.Tensor], origins: Sequence[int], pool: PinnedBuffers
) -> None:
    """Give every rank of the ring each tensor as its origin has it.

    All ranks handle the parcels in one order, so none waits for a rank that waits for it. Each sends one parcel
    on while it receives the next.
    """
    position = ring.index(group.rank)
    before, after = ring[position - 1], ring[(position + 1) % len(ring)]
    buffers, nothing = [allocate(_PARCEL_BYTES + _DIGEST_BYTES) for _ in range(2)], memoryview(bytearray())
    outgoing, uploads = nothing, Uploads(pool, (tensor.nbytes for tensor in tensors if not tensor.is_cpu))
    synchronize(tensors)
    # A relay connects before it sends, so a connection that was made midway would hold up the parcel that it awaits.
    group.relay(buffers[0][:1], after, buffers[1][:1], before)
    with uploads.finishing():
        for number, parcel in enumerate(_parcels(tensors, origins)):
            data, is_own = buffers[number % 2][: parcel.size + _DIGEST_BYTES], parcel.origin == group.rank
            group.relay(outgoing, after, nothing if is_own else data, before)
            if is_own:
                _pack(parcel, data, pool)
            else:
                _unpack(parcel, data, uploads)
            outgoing = nothing if parcel.origin == after else data
    group.relay(outgoing, after, nothing, before)
    torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])
    synchronize(tensors)


def _parcels(tensors: Sequence[torch.Tensor], origins: Sequence[int]) -> Iterator[_Parcel]:
    segments: list[_Segment] = []
    used, last = 0, -1
    for tensor, origin in zip(tensors, origins, strict=True):
        start = 0
        while start < tensor.nbytes:
            if segments and (origin != last or used == _PARCEL_BYTES):
                yield _Parcel(last, segments, used)
                segments, used = [], 0
            size = min(tensor.nbytes - start, _PARCEL_BYTES - used)
            segments.append(_Segment(tensor, start, slice(used, used + size)))
            start, used, last = start + size, round_up(used + size, _ALIGNMENT), origin
    if segments:
        yield _Parcel(last, segments, used)


def _pack(parcel: _Parcel, data: memoryview, pool: PinnedBuffers) -> None:
    ranges = [ByteRange(tensor, start, len(data[place])) for tensor, start, place in parcel.segments]
    with pool.fetched(ranges, _PARCEL_BYTES) as views:
        for segment, view in zip(parcel.segments, views, strict=True):
            copy_bytes(data[segment.place], view)
    data[parcel.size :] = xxh3_64_digest(data[: parcel.size])


def _unpack(parcel: _Parcel, data: memoryview, uploads: Uploads) -> None:
    if data[parcel.size :] != xxh3_64_digest(data[: parcel.size]):
        raise CheckpointError(f"Tensors that rank {parcel.origin} had read were damaged on the network. Restore again.")
    for tensor, start, place in parcel.segments:
        if is_flat(tensor):
            copy_bytes(memory_of(tensor)[start : start + len(data[place])], data[place])
        else:
            for box, values in boxes_in(data[place], tensor.dtype, tensor.shape, start):
                uploads.send(part_of(tensor, box), values)
