"""Makes the simulated device this process's accelerator. That cannot be undone, so only a forked rank does it.

It stands where a vendor's backend would. Nothing of the library is replaced.
"""

import contextlib
import functools
import types
import warnings

import torch
from torch.utils._device import _device_constructors
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import kernels, memory, streams
from .machine import DEVICES, current_device, machine, thread

aten = torch.ops.aten
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_SETTERS = ("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor")
# torch has generic versions of these, which do not suit a device that is written in Python.
_WHOLE = ("split_with_sizes_copy.out", "_chunk_cat.out", "native_layer_norm", "_fused_adamw_")
_COLLECTIVES = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_", "scatter_")
_libraries = []  # an operator stays registered for as long as its library lives


def install():
    _setup_privateuseone_for_python_backend("sim", _device_module())
    torch.get_device_module.cache_clear()
    torch.autograd.set_multithreading_enabled(False)  # the engine may have counted its devices before the fork
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a few of its own kernels are replaced
        _register_operators()
    _provide_runtime()
    _provide_memory()


def check():
    """Call it at the end of a job."""
    assert not machine.faults, f"The simulated device noticed: {sorted(set(machine.faults))}"
    assert machine.started <= {0}, "A call started the device that this rank does not use."


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def _set_device(device):
    thread.device = _index(device)
    machine.started.add(thread.device)


@contextlib.contextmanager
def _device_index(index):
    before, thread.device = current_device(), _index(index)
    try:
        yield
    finally:
        thread.device = before


def _synchronize(device=None):
    machine.started |= {_index(device), current_device()}  # CUDA's version sets the device, and then sets it back
    if _index(device) == 0:
        streams.wait_for_all()


def _set_rng_state(state, device=None):
    machine.counts["generator writes"] += 1
    kernels.generators[_index(device)].set_state(state)


def _device_module():
    module = types.ModuleType("torch.sim")
    vars(module).update(
        Stream=streams.Stream,
        Event=streams.Event,
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=streams.current_stream,
        synchronize=_synchronize,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: DEVICES,
        current_device=current_device,
        set_device=_set_device,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=lambda seed: kernels.generators[current_device()].manual_seed(seed),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in kernels.generators],
        get_rng_state=lambda device=None: kernels.generators[_index(device)].get_state(),
        set_rng_state=_set_rng_state,
    )
    return module


def _operator(namespace, name):
    name, _, overload = name.partition(".")
    return getattr(getattr(namespace, name), overload or "default")


def _register_operators():
    _libraries[:] = every, own, collectives = [torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")]
    every.fallback(kernels.run, "PrivateUse1")
    table = {
        "empty.memory_format": memory.empty,
        "empty_strided": memory.empty_strided,
        "resize_": kernels.resize,
        "_copy_from": kernels.copy,
        "_to_copy": kernels.to_copy,
        "record_stream": lambda tensor, stream: None,
        **{name: functools.partial(_operator(aten, name).redispatch, memory.ON_HOST) for name in _VIEWS + _SETTERS},
        **{name: functools.partial(kernels.run, _operator(aten, name)) for name in _WHOLE},
    }
    for name, kernel in table.items():
        own.impl(name, kernel, "PrivateUse1")
    for name in (*_COLLECTIVES, "barrier"):
        collectives.impl(
            name, functools.partial(kernels.run_collective, _operator(torch.ops.c10d, name)), "PrivateUse1"
        )


def _provide_runtime():
    """A backend in Python cannot supply streams or a current device to torch's C++, so it does in Python."""
    torch.Stream, torch.Event = streams.Stream, streams.Event
    vars(torch.accelerator).update(
        current_stream=streams.current_stream,
        synchronize=_synchronize,
        current_device_index=current_device,
        set_device_index=_set_device,
        device_index=_device_index,
        get_memory_info=lambda device=None: (machine.capacity - machine.device_bytes, machine.capacity),
        memory_reserved=lambda device=None: machine.device_bytes,
        memory_allocated=lambda device=None: machine.device_bytes,
        max_memory_allocated=lambda device=None: machine.device_peak,
        reset_peak_memory_stats=lambda device=None: machine.start_counting(),
        empty_cache=lambda: None,
        empty_host_cache=lambda: None,
    )


def _provide_memory():
    """Nor can it supply an allocator, which pinning, FSDP2's freeing of storages and deepcopy all need."""
    empty, deepcopy, storage_type = torch.empty, torch.Tensor.__deepcopy__, torch._C.StorageBase

    def empty_or_pinned(*shape, pin_memory=False, **options):
        if pin_memory:
            machine.started.add(current_device())
        return memory.pin(empty(*shape, **options)) if pin_memory else empty(*shape, **options)

    def size(storage):
        allocation = memory.allocation_of(storage) if storage.device.type == "sim" else None
        return allocation.size if allocation else storage_type.nbytes(storage)

    def resize(storage, size):
        allocation = memory.allocation_of(storage) if storage.device.type == "sim" else None
        return allocation.resize(size) if allocation else storage_type.resize_(storage, size)

    def copied(tensor, memo):
        if type(tensor) is torch.Tensor and memory.is_on_device(tensor):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return deepcopy(tensor, memo)

    _device_constructors()  # the list of functions that follow the default device must have torch's own empty
    torch.empty, torch.Tensor.__deepcopy__ = empty_or_pinned, copied
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = lambda tensor: memory.pin(tensor.clone()), memory.is_pinned
    torch.UntypedStorage.size, torch.UntypedStorage.nbytes, torch.UntypedStorage.resize_ = size, size, resize
