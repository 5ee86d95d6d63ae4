"""The device's operators. Each runs the CPU's kernel on the data behind its tensors, by CUDA's rules."""

import contextlib

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from . import memory
from .machine import DEVICES, lock, machine
from .memory import allocations_of, behind, is_on_device
from .streams import current_stream

aten = torch.ops.aten
generators = [torch.Generator().manual_seed(0) for _ in range(DEVICES)]


def copy(source, target, non_blocking=False):
    """A copy between host and device runs on without the host only if it is non-blocking and the memory is pinned."""
    with lock:
        stream, uses = current_stream(), (allocations_of([source]), allocations_of([target]))
        if is_on_device(source) and is_on_device(target):
            stream.launch("a copy on the device", *uses)
            behind(target).copy_(behind(source))
            return target
        host, device, way = (source, target, "to device") if is_on_device(target) else (target, source, "to host")
        if not device.is_contiguous() and device.stride() != host.stride():
            memory.Allocation(device.nbytes).resize(0)  # CUDA makes a contiguous copy first
        is_pinned = memory.is_pinned(host)
        machine.counts[f"{'pinned' if is_pinned else 'pageable'} {way}"] += host.nbytes
        data = behind(source).detach().clone()

        def end():
            if host is target:
                target.detach().copy_(data)
            elif not torch.equal(*(one.contiguous().view(-1).view(torch.uint8) for one in (source.clone(), data))):
                machine.faults.append("host memory changed while it was being copied to the device")

        if host is source:
            behind(target).copy_(data)
        stream.launch(f"a copy {way}", *uses, on_end=end)
        if not (non_blocking and is_pinned):
            stream.synchronize()
    return target


def to_copy(tensor, dtype=None, device=None, non_blocking=False, memory_format=None, **ignored):
    made = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format)
    if made.is_meta:
        return made
    return copy(tensor, memory.pin(made) if non_blocking and made.is_cpu else made, non_blocking)


def resize(tensor, shape, memory_format=None):
    is_growing = torch.Size(shape).numel() > tensor.numel()
    room = memory.empty(shape, dtype=tensor.dtype, device=tensor.device) if is_growing else tensor
    strides = torch.empty(shape, device="meta").stride()
    memory.point_at(tensor, room.untyped_storage(), room.storage_offset(), shape, strides)
    return tensor


class _Arguments:
    """An operator's arguments with the host's tensors in place of the device's, and the way back."""

    def __init__(self, arguments, options):
        self.pairs = {}
        self.arguments, self.options = tree_map(self._lower, (arguments, options))

    def _lower(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        lowered = behind(value)
        self.pairs[id(lowered)] = value, lowered
        return lowered

    def lift(self, result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) in self.pairs:
            return self.pairs[id(result)][0]
        made = memory.empty_strided(result.shape, result.stride(), result.dtype, torch.device("sim", 0))
        behind(made).copy_(result)
        current_stream().launch("a kernel", writes=allocations_of([made]))
        return made


def run(operator, *arguments, **options):
    schema = operator._schema.arguments
    named = {**dict(zip((one.name for one in schema), arguments, strict=False)), **options}
    written = [named.get(one.name) for one in schema if one.alias_info and one.alias_info.is_write]
    tensors = [one for one in tree_leaves(named) if isinstance(one, torch.Tensor)]
    if any(one.is_cpu and one.dim() for one in tensors) and "index" not in operator.name():
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got sim:0 and cpu.")
    with lock:
        current_stream().launch(operator.name(), allocations_of(tensors), allocations_of(tree_leaves(written)))
        lowered = _Arguments(arguments, options)
        with _device_generator() if torch.Tag.nondeterministic_seeded in operator.tags else contextlib.nullcontext():
            results = operator(*lowered.arguments, **lowered.options)
        for tensor, data in lowered.pairs.values():
            if is_on_device(tensor) and tensor.shape != data.shape:  # an out= argument
                behind(resize(tensor, data.shape)).copy_(data)
        if operator in (aten._local_scalar_dense.default, aten.equal.default):
            current_stream().synchronize()
        return tree_map(lowered.lift, results)


def run_collective(operator, *arguments, **options):
    """Gloo does the work, and the stream is held until that is over."""
    current_stream().launch(operator.name(), allocations_of(tree_leaves(arguments)))
    lowered = _Arguments(arguments, options)
    results = operator(*lowered.arguments, **lowered.options)
    dist.Work.unbox(results[-1] if isinstance(results, tuple) else results).wait()
    return tree_map(lowered.lift, results)


@contextlib.contextmanager
def _device_generator():
    host_state = torch.get_rng_state()
    torch.set_rng_state(generators[0].get_state())
    try:
        yield
    finally:
        generators[0].set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
