"""Digests by which rank zero tells whether ranks hold the same thing."""

from __future__ import annotations

from collections.abc import Container, Iterator

import msgspec
import torch
import xxhash

from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.pinned import ByteRange, PinnedBuffers
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.transfer.plan import PROBABLE, Assignment

_SAMPLE_ELEMENTS = 1024
_BATCH_BYTES = 16 * MIB
_PADDING = 16  # the most that aligning a range in a buffer can take

_Work = list[tuple[xxhash.xxh3_64, ByteRange]]


def digests_of(
    capture: Capture, assignment: Assignment, buffers: PinnedBuffers, *, thorough: bool, differed: Container[str] = ()
) -> bytes:
    """Replicas are hashed whole when `thorough`; otherwise a sample of each catches ones that have drifted apart.

    `differed` are the tensors that the last save stored per rank. One probable replica among them puts all in doubt.
    """
    sampled = {Role.SHARED} if any(key in differed for key in assignment.probable) else {Role.SHARED, *PROBABLE}
    tensors = [tensor for key, tensor in capture.tensors.items() if key in assignment.compared_tensors]
    hashes, work = [], []
    for role, dtype, (local, shape, boxes) in tensors:
        if role not in sampled or (thorough and (boxes or role != Role.SHARED)):
            state, start, stop = _whole(local, f"{dtype}{shape}")
        else:
            state, start, stop = _sample(local, _SAMPLE_ELEMENTS if boxes else 0)
        hashes.append(state)
        for at in range(start, stop, _BATCH_BYTES):
            work.append((state, ByteRange(local, at, min(_BATCH_BYTES, stop - at))))
    room = min(_BATCH_BYTES, sum(one.size + _PADDING for _, one in work if not one.tensor.is_cpu))
    for batch in _batches(work):
        with buffers.fetched([one for _, one in batch], room) as views:
            for (state, _), view in zip(batch, views, strict=True):
                state.update(view)
    trees = (value.tree for key, value in capture.values.items() if key in assignment.compared_values)
    digests = [state.digest() for state in hashes]
    return b"".join([*digests, *(xxhash.xxh3_64_digest(msgspec.json.encode(tree)) for tree in trees)])


def _whole(local: torch.Tensor, label: str) -> tuple[xxhash.xxh3_64, int, int]:
    """A hash that has been begun, and the range of bytes that it is still to get."""
    return xxhash.xxh3_64(label.encode()), 0, local.nbytes


def _sample(local: torch.Tensor, elements: int) -> tuple[xxhash.xxh3_64, int, int]:
    count, width = min(local.numel(), elements), local.element_size()
    start = (local.numel() - count) // 2 * width
    return xxhash.xxh3_64(), start, start + count * width


def _batches(work: _Work) -> Iterator[_Work]:
    """A device is waited for once for each batch, however many tensors that has."""
    batch: _Work = []
    size = 0
    for item in work:
        if batch and size + item[1].size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item[1].size + _PADDING
    yield batch
