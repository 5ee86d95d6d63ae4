"""Which accelerators a rank uses. Its tensors tell, since a script need not have set the current device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def accelerator_type() -> str | None:
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found.type if found else None


def is_started(kind: str) -> bool:
    return bool(getattr(torch.get_device_module(kind), "is_initialized", lambda: True)())


def using(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """Makes a device the current one. Some calls would otherwise start the GPU that is current, which may be idle."""
    return contextlib.nullcontext() if device is None else torch.accelerator.device_index(device.index)


def devices_in_use(objects: Iterable[Any], *, wake: bool = False) -> list[torch.device]:
    """The devices of these modules, optimizers and tensors, and the current one. The rank's main device comes first.

    An accelerator that the job has not started is left alone, unless `wake` is set.
    """
    kind = accelerator_type()
    if kind is None or not (wake or is_started(kind)):
        return []
    current = torch.device(kind, torch.accelerator.current_device_index())
    tensors = (tensor for obj in objects for tensor in _tensors_of(obj))
    found = [device for device in dict.fromkeys(tensor.device for tensor in tensors) if device.type == kind]
    return list(dict.fromkeys([current, *found] if current in found else [*found, current]))


def spare_device_bytes(device: torch.device) -> int:
    """What is free on the device, and in torch's cache of it. Nothing, if the accelerator does not say."""
    spare = 0
    with contextlib.suppress(RuntimeError, AttributeError), using(device):
        spare = torch.accelerator.get_memory_info(device)[0]
        spare += torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return spare


def empty_cache(devices: Iterable[torch.device]) -> None:
    for device in devices:
        with contextlib.suppress(RuntimeError, AttributeError), using(device):
            torch.accelerator.empty_cache()


def _tensors_of(obj: Any) -> Iterator[torch.Tensor]:
    if isinstance(obj, torch.nn.Module):
        yield from obj.parameters()
        yield from obj.buffers()
    elif isinstance(obj, torch.optim.Optimizer):
        yield from (one for group in getattr(obj, "param_groups", ()) for one in group.get("params", ()))
    elif isinstance(obj, torch.Tensor):
        yield obj
