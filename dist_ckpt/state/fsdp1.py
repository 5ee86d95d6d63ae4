"""`FullyShardedDataParallel` (FSDP1), shown as the plain model that it wraps.

FSDP1 joins each unit's parameters into one flat parameter, and gives each rank a run of that. Its own state dicts
gather the runs. Here each parameter is a `StandIn` over the rank's run, so nothing is sent or copied.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.state.hooks import without_hooks_of
from dist_ckpt.state.sharding import FlatBoxes
from dist_ckpt.state.stand_in import StandIn

_ABSENT: Any = object()


class Slice(NamedTuple):
    """One parameter of the plain model, within the tensor that an optimizer is given."""

    parameter: StandIn
    given: torch.Tensor
    offset: int

    @property
    def is_held(self) -> bool:
        """Whether this rank has a share in it."""
        return bool(self.parameter.local.numel() or not self.parameter.numel())

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.detach()[self.offset : self.offset + self.parameter.local.numel()]


def units_of(module: nn.Module) -> list[Any]:
    """The FSDP1 wrappers in a module."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [one for one in module.modules() if isinstance(one, fsdp.FullyShardedDataParallel)] if fsdp else []


class FlatModel:
    """For a module without FSDP1, every method does nothing."""

    def __init__(self, key: str, module: nn.Module) -> None:
        self._key, self._units = key, units_of(module)
        self.slices: dict[int, list[Slice]] = {}  # by the id of the tensor that an optimizer is given
        self._entries: list[tuple[dict[str, Any], str, Any]] = []  # what `unflattened` puts into the modules
        self._handles = [unit._handle for unit in self._units if unit._handle is not None]
        for unit in self._units:
            if unit.training_state.name == "SUMMON_FULL_PARAMS":
                raise UnsupportedStateError(f"{key} is inside summon_full_params. Save and restore outside of it.")
            if "_flat_param" in unit.module._parameters:
                self._entries.append((unit.module._parameters, "_flat_param", None))
        for handle in self._handles:
            if handle.uses_sharded_strategy or not handle._use_orig_params:  # otherwise its parameters are whole
                self._add(handle.flat_param)
        self._check_all_are_covered(module)

    @contextlib.contextmanager
    def unflattened(self) -> Iterator[None]:
        """Inside, `state_dict` and `load_state_dict` see the plain parameters, and use no collective."""
        before = [(table, name, table.get(name, _ABSENT)) for table, name, _ in self._entries]
        try:
            _put(self._entries)
            with without_hooks_of("torch.distributed.fsdp", self._units):
                yield
        finally:
            _put(before)

    def uncast_buffers(self, state: dict[str, Any]) -> None:
        """Mixed precision casts buffers in the first forward pass. They are stored in the dtype they were built in."""
        dtypes = {}
        for unit in self._units:
            for name, buffer in unit.named_buffers() if unit.mixed_precision.buffer_dtype else ():
                dtypes[id(buffer)] = unit._buffer_name_to_orig_dtype.get(_clean(name), buffer.dtype)
        state.update({name: value.to(dtypes[id(value)]) for name, value in state.items() if id(value) in dtypes})

    def drop_gathered(self) -> None:
        """After a forward pass with no backward, FSDP1 would use the parameters that it gathered then once more."""
        for handle in self._handles:
            if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
                handle.reshard(True)
                handle._prefetched = False

    def _add(self, flat: Any) -> None:
        if any(extension is not None for extension in flat._param_extensions):
            raise UnsupportedStateError(
                f"{self._key} has tensor parallelism inside FullyShardedDataParallel (FSDP1), which is not "
                "supported. Use torch.distributed.fsdp.fully_shard (FSDP2)."
            )
        shard = getattr(flat, "_local_shard", flat).detach()  # the attribute is there from the first forward pass on
        made: dict[tuple[int, str], StandIn] = {}
        for index, ((name, module, _), info) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            offset, length = info.offset_in_shard or 0, info.numel_in_shard or 0
            given = flat if flat._params is None else flat._params[index]
            local = shard[offset : offset + length]
            if given is not flat and given.shape == local.shape and given.is_contiguous():
                local = given.detach()  # if its data was replaced, FSDP1 copies this over the flat parameter
            shape = tuple(flat._shapes[index])
            strides = torch.empty(shape, device="meta").stride() if flat._contiguities[index] else flat._strides[index]
            boxes = FlatBoxes.of(shape, tuple(strides), info.intra_param_start_idx or 0, length)
            made[id(module), name] = parameter = StandIn(local, shape, boxes).as_parameter(given.requires_grad)
            self.slices.setdefault(id(given), []).append(Slice(parameter, given, offset if given is flat else 0))
            self._show(module, name, parameter)
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            self._show(module, name, made[id(first_module), first_name])

    def _show(self, module: nn.Module, name: str, parameter: StandIn) -> None:
        self._entries += [(module._parameters, name, parameter), (vars(module), name, _ABSENT)]

    def _check_all_are_covered(self, module: nn.Module) -> None:
        """A module from inside a wrapper has slices for parameters, and nothing that tells where they belong."""
        flats = [handle.flat_param for handle in self._handles]
        covered = {id(one) for flat in flats for one in (flat, *(flat._params or ()))}
        strays = [one for one in module.parameters() if vars(one).get("_fsdp_flattened") and id(one) not in covered]
        strays = [one for one in strays if one.shape != getattr(one, "_unpadded_unsharded_size", None)]
        if strays and all(one.dim() == 1 for one in strays):
            raise UnsupportedStateError(
                f"{self._key} lies inside a FullyShardedDataParallel, which has split its parameters. Put that "
                "wrapper in the state instead."
            )


def _put(entries: list[tuple[dict[str, Any], str, Any]]) -> None:
    for table, name, value in entries:
        if value is _ABSENT:
            table.pop(name, None)
        else:
            table[name] = value


def _clean(name: str) -> str:
    return name.replace("_fsdp_wrapped_module.", "").replace("_checkpoint_wrapped_module.", "")
