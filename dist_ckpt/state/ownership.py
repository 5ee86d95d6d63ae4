"""Optimizer state that only one rank keeps for each parameter, as distributed Muon does.

Only a step shows which rank that is. So after a resize every rank gets a copy, and a later save prefers the copy that
has changed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from dist_ckpt.state.adapter import leaves
from dist_ckpt.state.source import Source
from dist_ckpt.state.tensors import as_bits

_SAMPLE_ELEMENTS = 256

# For each optimizer, the fingerprint of each parameter's state as it was restored, by the parameter's id.
_restored = WeakIdKeyDictionary()


def is_stock(optimizer: Any) -> bool:
    """torch's own optimizers keep the same state on every replica."""
    return type(optimizer).__module__.startswith("torch.optim")


def states_of(optimizer: Any) -> Iterator[tuple[torch.Tensor, Any]]:
    states = getattr(optimizer, "state", None)
    if isinstance(states, dict):
        yield from ((parameter, state) for parameter, state in states.items() if isinstance(parameter, torch.Tensor))


def plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """The tensors with memory of their own in a value, and inside its tensor subclasses. Shards are left out."""
    for _, leaf in leaves(value, ""):
        if type(leaf) in (torch.Tensor, torch.nn.Parameter):
            if leaf.layout == torch.strided and leaf.numel() and not (leaf.is_meta or leaf.is_nested):
                yield leaf
        elif isinstance(leaf, torch.Tensor) and hasattr(leaf, "__tensor_flatten__") and not isinstance(leaf, DTensor):
            yield from plain_tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])


def note_restored(optimizer: Any) -> None:
    if not is_stock(optimizer):
        states = ((parameter, state) for parameter, state in states_of(optimizer) if not isinstance(parameter, DTensor))
        _restored[optimizer] = {id(parameter): _fingerprint(state) for parameter, state in states}


def is_spare(optimizer: Any, parameter: torch.Tensor) -> bool:
    """Whether this rank has left the parameter's state as it was restored."""
    restored = _restored.get(optimizer, {})
    if restored.get(id(parameter)) and restored[id(parameter)] == _fingerprint(optimizer.state.get(parameter)):
        return True
    restored.pop(id(parameter), None)
    return False


def keeper(source: Source, key: str) -> Source | None:
    """Where this rank gets a parameter's state from. None if it had a spare copy, and another rank keeps the state."""
    ranks = sorted(set(source.checkpoint.value_sources(key) or ()) - {-1})
    if not ranks or not (source.saved_rank is None or _has(source.checkpoint.value(key, source.saved_rank), "spare")):
        return source
    records = {rank: source.checkpoint.value(key, rank) for rank in ranks}
    having = [rank for rank, record in records.items() if _has(record, "state")]
    keeping = [rank for rank in having if not _has(records[rank], "spare")]
    if source.saved_rank is not None:
        return None if keeping else source
    chosen = keeping or having
    if not chosen or len(chosen) == len(ranks):
        return source
    if len(chosen) > 1:
        source.report.note_borrowed(key, chosen[0])
    return source.as_rank(chosen[0])


def _has(record: Any, field: str) -> bool:
    return isinstance(record, dict) and bool(record.get(field))


def _fingerprint(state: Any) -> list[Any]:
    """Taken on the device. A tensor's version alone would miss fused kernels, and writes through `.data`."""
    marks: list[Any] = []
    for tensor in plain_tensors(state):
        bits = as_bits(tensor.detach().resolve_conj().resolve_neg()).reshape(-1)
        sample = torch.cat([bits.sum(0, keepdim=True, dtype=bits.dtype), bits[:: len(bits) // _SAMPLE_ELEMENTS + 1]])
        marks.append((0 if tensor.is_inference() else tensor._version, sample.tolist()))
    if marks and isinstance(state, dict):
        marks.append([one for one in state.values() if isinstance(one, int | float)])
    return marks
