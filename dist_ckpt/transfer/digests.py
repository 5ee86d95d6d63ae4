"""Digests by which rank zero tells whether ranks hold the same thing."""

from __future__ import annotations

from collections.abc import Container

import msgspec
import torch
import xxhash

from dist_ckpt.format.layout import boxes_of_range
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.copying import bytes_of
from dist_ckpt.state.tensors import as_bits, memory_of, part_of
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.transfer.plan import PROBABLE, Assignment

_SAMPLE_ELEMENTS = 1024
_STRIDE_BYTES = 16 * MIB


def digests_of(capture: Capture, assignment: Assignment, *, thorough: bool, differed: Container[str] = ()) -> bytes:
    """Replicas are hashed whole when `thorough`; otherwise a sample of each catches ones that have drifted apart.

    `differed` are the tensors that the last save stored per rank. One probable replica among them puts all in doubt.
    """
    sampled = {Role.SHARED} if any(key in differed for key in assignment.probable) else {Role.SHARED, *PROBABLE}
    tensors = [tensor for key, tensor in capture.tensors.items() if key in assignment.compared_tensors]
    digests = [b"\0" * 8] * len(tensors)
    on_devices: dict[torch.device, dict[int, torch.Tensor]] = {}
    for index, (role, dtype, (local, shape, boxes)) in enumerate(tensors):
        if role not in sampled or (thorough and (boxes or role != Role.SHARED)):
            digests[index] = _whole(local, f"{dtype}{shape}")
        elif boxes:
            count = min(local.numel(), _SAMPLE_ELEMENTS)
            first, width = (local.numel() - count) // 2, local.element_size()
            if local.is_cpu:
                digests[index] = xxhash.xxh3_64_digest(bytes_of(local, first * width, count * width))
            else:
                on_devices.setdefault(local.device, {})[index] = _sample(local, first, count)
    for samples in on_devices.values():
        memory = memory_of(torch.cat(list(samples.values())).cpu())  # one transfer for all
        for index, sample in samples.items():
            digests[index], memory = xxhash.xxh3_64_digest(memory[: len(sample)]), memory[len(sample) :]
    trees = (value.tree for key, value in capture.values.items() if key in assignment.compared_values)
    return b"".join([*digests, *(xxhash.xxh3_64_digest(msgspec.json.encode(tree)) for tree in trees)])


def _whole(local: torch.Tensor, label: str) -> bytes:
    state = xxhash.xxh3_64(label.encode())
    for start in range(0, local.nbytes, _STRIDE_BYTES):
        state.update(bytes_of(local, start, min(_STRIDE_BYTES, local.nbytes - start)))
    return state.digest()


def _sample(local: torch.Tensor, first: int, count: int) -> torch.Tensor:
    bits = as_bits(local)
    if bits.is_contiguous():
        return bits.view(-1)[first : first + count].view(torch.uint8)
    boxes = boxes_of_range(tuple(bits.shape), first, first + count)
    return torch.cat([part_of(bits, box).reshape(-1) for box in boxes]).view(torch.uint8)
