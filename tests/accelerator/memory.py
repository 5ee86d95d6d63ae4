"""Device memory and pinned memory. A device's addresses are not mapped, so using one on the host is a crash."""

import itertools
import weakref

import torch

from .machine import current_device, machine

ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)  # for operators that touch only a tensor's metadata

_addresses = itertools.count(2**56, 2**36)
_allocations = {}
_pinned = {}  # the size at each address


class Allocation:
    def __init__(self, size):
        self.size, self.reads, self.writes = 0, {}, {}
        self.resize(size)
        self.data = torch.full((size,), 0xA5, dtype=torch.uint8, device="cpu").untyped_storage()

    def resize(self, size):
        if size > self.size and machine.device_bytes + size - self.size > machine.capacity:
            raise torch.OutOfMemoryError(f"The simulated device has no room for {size} bytes.")
        machine.device_bytes += size - self.size
        machine.device_peak, self.size = max(machine.device_peak, machine.device_bytes), size


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def allocation_of(storage):
    return _allocations.get(storage.data_ptr())


def allocations_of(values):
    return [allocation_of(one.untyped_storage()) for one in values if is_on_device(one) and one.numel()]


def empty_strided(shape, strides, dtype=None, device=None, **ignored):
    index = current_device() if device is None or device.index is None else device.index
    if index:
        raise RuntimeError(f"A tensor was put on sim:{index}, which this rank does not use.")
    dtype = dtype or torch.get_default_dtype()
    size = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().nbytes()
    address = next(_addresses)
    _allocations[address] = Allocation(size)
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("sim", 0), size)
    weakref.finalize(storage, lambda: _allocations.pop(address).resize(0))
    bare = torch._C._acc.create_empty_tensor((0,), dtype)
    point_at(bare, storage, 0, shape, strides)
    return torch.ops.aten.as_strided.default.redispatch(ON_HOST, bare, shape, strides, 0)  # a view has autograd's keys


def empty(shape, memory_format=None, **options):
    return empty_strided(shape, torch.empty(shape, device="meta", memory_format=memory_format).stride(), **options)


def point_at(tensor, *place):
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(ON_HOST, tensor, *place)


def behind(value):
    """The host tensor that holds a device tensor's data. Anything else is returned as it is."""
    if not is_on_device(value):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    data = allocation_of(value.untyped_storage()).data
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        data, value.storage_offset(), value.shape, value.stride()
    )


def pin(tensor):
    """Like torch's allocator, it takes the next power of two."""
    address, size = tensor.data_ptr(), 1 << max(tensor.nbytes - 1, 0).bit_length()
    if machine.pinned_bytes + size > machine.pinnable:
        raise RuntimeError("sim error: out of memory")
    _pinned[address] = tensor.nbytes
    machine.pinned_bytes += size
    machine.pinned_peak = max(machine.pinned_peak, machine.pinned_bytes)

    def unpin():
        _pinned.pop(address, None)
        machine.pinned_bytes -= size

    weakref.finalize(tensor.untyped_storage(), unpin)
    return tensor


def is_pinned(tensor):
    return tensor.is_cpu and any(0 <= tensor.data_ptr() - start < size for start, size in list(_pinned.items()))
