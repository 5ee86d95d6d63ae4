"""Casting weights on their way out."""

from __future__ import annotations

import numpy as np
import torch

from dist_ckpt.errors import UsageError
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.tensors import memory_of, tensor_over, torch_dtype


def cast_bytes(data: np.ndarray, stored: StoredTensor, dtype: str) -> memoryview:
    """Rounds as `Tensor.to` does. A weight that would become infinite is refused."""
    before = tensor_over(data.data, torch_dtype(stored.dtype), (-1,))
    after = before.to(torch_dtype(dtype))
    if after.isinf().any():
        lost = before[after.isinf() & before.isfinite()]
        # A mask filled with its dtype's lowest or highest number means infinity already.
        if (lost.abs() != torch.finfo(before.dtype).max).any():
            raise UsageError(f"{stored.key} has values too large for {dtype}. Choose a dtype with a wider range.")
    return memory_of(after)
