"""Buffers that are not persistent. They are not saved, so a restore can only tell that they were built otherwise.

A checkpoint has a few values of each, as they were when the job began. That shows a table that `to_empty` left
uninitialised. A buffer that changes while the job runs is a cache, and is left alone.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dist_ckpt.errors import some
from dist_ckpt.format.keys import unsaved_key
from dist_ckpt.format.tree import Tree
from dist_ckpt.state import left_out
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.copying import finishing_copies
from dist_ckpt.state.module_names import ModuleNames
from dist_ckpt.state.source import Source
from dist_ckpt.state.warn import not_yet_said

_SAMPLES = 16
_TOLERANCE = 0.02  # another device or dtype rounds the same table differently


class _AsBuilt(NamedTuple):
    buffer: weakref.ref[torch.Tensor]
    version: int
    sample: Tree


_first_seen: weakref.WeakKeyDictionary[nn.Module, dict[str, _AsBuilt]] = weakref.WeakKeyDictionary()


class UnsavedBuffers:
    def __init__(self, key: str, root: nn.Module) -> None:
        self._key, self._root = key, root
        self._buffers: dict[str, tuple[torch.Tensor, _AsBuilt]] = {}
        self._differing: list[str] = []
        places = ModuleNames(root).buffers_left_out()
        found: dict[str, Any] = {name: getattr(module, attribute, None) for name, module, attribute in places}
        if buffers := {name: buffer for name, buffer in found.items() if _has_values(buffer)}:
            seen = _first_seen.setdefault(root, {})
            new = {name: buffer for name, buffer in buffers.items() if name not in seen}
            for (name, buffer), sample in zip(new.items(), _samples(list(new.values())), strict=True):
                seen[name] = _AsBuilt(weakref.ref(buffer), buffer._version, sample)
            self._buffers = {name: (buffer, seen[name]) for name, buffer in buffers.items()}

    def capture(self, out: Capture) -> None:
        for name, (buffer, as_built) in self._buffers.items():
            if as_built.buffer() is buffer and as_built.version == buffer._version:
                out.add_tree(unsaved_key(self._key, name), as_built.sample)

    def compare(self, source: Source) -> None:
        for name, (buffer, as_built) in self._buffers.items():
            key = unsaved_key(self._key, name)
            if source.has_value(key) and not (source.resized and source.checkpoint.value_sources(key)):
                saved = source.checkpoint.value(key, source.saved_rank)
                if _differ(saved, as_built.sample) and _differ(saved, *_samples([buffer])):
                    self._differing.append(f"{self._key}/{name}")

    def warn(self) -> None:
        if fresh := not_yet_said(self._root, self._differing):
            left_out.warn(
                self._root,
                f"The buffers {some(fresh, 20)} are not persistent, so they were not restored, and they hold other "
                "values than in the job that saved. If the model was materialised with to_empty, they are "
                "uninitialised: compute them again before restoring.",
            )


def _has_values(buffer: Any) -> bool:
    if type(buffer) is not torch.Tensor or buffer.layout != torch.strided or buffer.is_nested or buffer.is_quantized:
        return False
    is_freed = not buffer.is_meta and not buffer.untyped_storage().nbytes()
    return buffer.numel() > 0 and not (buffer.is_meta or is_freed or buffer.is_inference())


def _samples(buffers: list[torch.Tensor]) -> list[Tree]:
    """With one wait for each device, as a model may have such a buffer in every layer."""
    with finishing_copies({buffer.device for buffer in buffers if not buffer.is_cpu}):
        picked = list(map(_pick, buffers))
    return [{"shape": list(one.shape), "values": _numbers(values)} for one, values in zip(buffers, picked, strict=True)]


def _pick(buffer: torch.Tensor) -> torch.Tensor | None:
    count = min(buffer.numel(), _SAMPLES)
    places = [index * (buffer.numel() - 1) // max(count - 1, 1) for index in range(count)]
    with contextlib.suppress(RuntimeError):  # a dtype that torch can store but not compute with
        values = torch.stack([buffer.detach()[np.unravel_index(place, buffer.shape)] for place in places])
        return values.to("cpu", non_blocking=True)
    return None


def _numbers(values: torch.Tensor | None) -> list[float]:
    with contextlib.suppress(RuntimeError):
        if values is not None:
            values = (values.real + values.imag if values.is_complex() else values).double()
            return values.nan_to_num(1e30).clamp(-1e30, 1e30).tolist()
    return []


def _differ(saved: Tree, live: Tree) -> bool:
    """Another shape is another setting, such as a longer context, and no sign of garbage."""
    if not (isinstance(saved, dict) and saved.get("shape") == live["shape"] and isinstance(saved.get("values"), list)):
        return False
    pairs = [(old, new) for old, new in zip(saved["values"], live["values"], strict=False) if isinstance(old, float)]
    noise = 1e-4 * min(1.0, max((abs(old) for old, _ in pairs), default=0.0))
    return not all(math.isclose(old, new, rel_tol=_TOLERANCE, abs_tol=noise) for old, new in pairs)
