"""Casting weights on their way out. It uses numpy, as importing torch takes more memory than a whole export."""

from __future__ import annotations

import numpy as np

from dist_ckpt.errors import UsageError
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.sources.boxes import as_numbers
from dist_ckpt.sources.readable import StoredTensor

SLICE = 1 << 16  # numbers that are worked on at a time, so that temporary arrays stay in the CPU's cache
_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32", "float64")}
_LARGEST["bfloat16"] = (2 - 2**-7) * 2.0**127


def cast_bytes(data: np.ndarray, stored: StoredTensor, dtype: str) -> memoryview:
    """Rounds to the nearest, and from float64 by way of float32. A weight that would become infinite is refused."""
    before, after = ITEM_SIZES[stored.dtype], ITEM_SIZES[dtype]
    result = np.empty(len(data) // before * after, np.uint8)
    for start in range(0, len(data) // before, SLICE):
        numbers = numbers_of(data[start * before : (start + SLICE) * before], stored.dtype)
        result[start * after : (start + SLICE) * after] = rounded(numbers, stored, dtype)
    return result.data


def numbers_of(data: np.ndarray, dtype: str) -> np.ndarray:
    numbers = as_numbers(data, dtype)
    assert numbers is not None
    return numbers


def rounded(numbers: np.ndarray, stored: StoredTensor, dtype: str) -> np.ndarray:
    """The bytes in `dtype` of numbers that come from `stored`."""
    with np.errstate(all="ignore"):
        result = numbers.astype("float64" if dtype == "float64" else "float32", copy=False)
        data = (_bfloat16(result) if dtype == "bfloat16" else result.astype(dtype, copy=False)).view(np.uint8)
        if _LARGEST[dtype] < _LARGEST[stored.dtype] and not np.abs(numbers).max() <= _LARGEST[dtype]:
            lost = numbers[np.isinf(numbers_of(data, dtype)) & np.isfinite(numbers)]
            # A mask filled with its dtype's lowest or highest number means infinity already.
            if (np.abs(lost) != _LARGEST[stored.dtype]).any():
                raise UsageError(f"{stored.key} has values too large for {dtype}. Choose a dtype with a wider range.")
    return data


def _bfloat16(numbers: np.ndarray) -> np.ndarray:
    """The upper halves of float32 numbers, rounded to the nearest, and to the even one at a tie."""
    bits = numbers.view(np.uint32)
    halves: np.ndarray = ((bits + (((bits >> 16) & 1) + np.uint32(0x7FFF))) >> 16).astype(np.uint16)
    halves[np.isnan(numbers)] = 0x7FC0
    return halves
