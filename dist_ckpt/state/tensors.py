"""Tensors as bytes."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

from dist_ckpt.errors import StateMismatchError
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box
from dist_ckpt.storage.buffers import MIB, round_up

if sys.byteorder != "little":
    raise ImportError("dist_ckpt stores tensor memory as it is, and needs a little-endian machine.")

CPU = torch.device("cpu")
DTYPE_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in ITEM_SIZES if hasattr(torch, name)}
_BIT_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_HUGE_PAGE = 2 * MIB
_libc = ctypes.CDLL(None)


class _Memory(ctypes.c_ubyte * 2**46):  # type: ignore[misc]
    """One type for all sizes, as ctypes is slow to make array types."""

    owner: torch.Tensor


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise StateMismatchError(f"torch {torch.__version__} has no dtype {name!r}. Restore with a newer torch.")
    return dtype


def accelerator() -> torch.device:
    """This rank's accelerator, or the CPU if it has none."""
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return torch.device(found.type, torch.accelerator.current_device_index()) if found else CPU


def is_lazy(value: object) -> bool:
    """Whether it is a lazy module's tensor that has no shape yet."""
    return isinstance(value, torch.nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]


def is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (is_lazy(value) or value.layout == torch.strided)


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether `memory_of` can show the tensor's bytes."""
    return tensor.is_cpu and tensor.is_contiguous()


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a flat tensor. Not through NumPy, which would forbid resizing its storage from then on."""
    if not tensor.numel():
        return memoryview(bytearray())
    memory = _Memory.from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")[: tensor.nbytes]


def tensor_over(memory: memoryview, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(tuple(shape))


def new_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Faulting memory in by the huge page is several times faster.
        start = round_up(tensor.data_ptr(), _HUGE_PAGE)
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def part_of(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    if box.sizes == tensor.shape:
        return tensor
    return tensor[tuple(slice(offset, offset + size) for offset, size in zip(*box, strict=True))]


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view whose copies keep every bit, for dtypes that torch cannot compute with too."""
    return tensor.view(_BIT_TYPES[tensor.element_size()])


def copy_into(target: torch.Tensor, source: torch.Tensor, *, non_blocking: bool = False) -> None:
    """Bit for bit if the dtypes match, and a cast if not."""
    if target.dtype == source.dtype:
        target, source = as_bits(target), as_bits(source)
    target.copy_(source, non_blocking=non_blocking)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    dense = (as_bits(tensor).cpu().contiguous() for tensor in (first, second) if tensor.numel())
    flat = [one.as_strided((one.numel(),), (1,)).view(torch.uint8) for one in dense]  # one element has any stride
    return not flat or torch.equal(*flat)
