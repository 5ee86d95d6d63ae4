"""Optimizer state that only one rank keeps for each parameter, as distributed Muon does.

Only a step shows which rank that is. So after a resize every rank gets a copy, and a later save prefers the copy that
has changed. Some optimizers make zeros on every rank, and those count as not changed.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from dist_ckpt.format.keys import ZEROS
from dist_ckpt.format.tree import Tree
from dist_ckpt.state.adapter import leaves
from dist_ckpt.state.sharding import is_sharded
from dist_ckpt.state.source import Source, malformed
from dist_ckpt.state.tensors import as_bits, memory_of

_SAMPLE_ELEMENTS = 256

_Place = tuple[int, int]  # a parameter's id, and the number of a tensor in its state


class _Fingerprint(NamedTuple):
    version: int
    bits: bytes  # all zero only if the tensor is


class _Baseline(NamedTuple):
    """An optimizer's state as it was restored."""

    tensors: dict[_Place, _Fingerprint | None]  # None once it has changed
    numbers: dict[int, list[float]]


class Untouched(NamedTuple):
    """The state that this rank has not worked on."""

    restored: set[Hashable]  # the addresses of tensors that are as they were restored
    zeros: set[Hashable]  # and of those that have never held anything else
    parameters: dict[int, str]  # by id, those whose whole state is "zeros" or as it was "restored"


_baselines = WeakIdKeyDictionary()  # by optimizer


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


def address_of(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.numel()


def is_one_of_many() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def note_restored(source: Source, objects: Iterable[Any]) -> None:
    """State that was stored per rank is this rank's own, and never a spare copy of another's."""
    optimizers = [one for one in objects if isinstance(one, torch.optim.Optimizer) and not is_stock(one)]
    if not (optimizers and is_one_of_many()):
        return
    reads = () if source.resized else (*source.new_reads, *source.live_reads)
    own = {address_of(read.shard.local) for read in reads if source.checkpoint.tensor_sources(read.stored.key)}
    for optimizer in optimizers:
        tensors = _tensors_of(optimizer)
        marks = {
            place: None if address_of(tensors[place]) in own else one for place, one in _fingerprints(tensors).items()
        }
        numbers = {id(parameter): _numbers_in(state) for parameter, state in states_of(optimizer)}
        _baselines[optimizer] = _Baseline(marks, numbers)


def untouched(optimizer: Any) -> Untouched:
    """A tensor that has once been seen to change is not looked at again."""
    found = Untouched(set(), set(), {})
    if is_stock(optimizer) or not is_one_of_many():
        return found
    baseline, tensors = _baselines.setdefault(optimizer, _Baseline({}, {})), _tensors_of(optimizer)
    watched = {place: one for place, one in tensors.items() if baseline.tensors.get(place, ()) is not None}
    for place, now in _fingerprints(watched).items():
        before = baseline.tensors.get(place)
        if not any(now.bits) and (before is None or not any(before.bits)):
            found.zeros.add(address_of(tensors[place]))
        elif now == before:
            found.restored.add(address_of(tensors[place]))
        else:
            baseline.tensors[place] = None
    for parameter, state in states_of(optimizer):
        addresses = set(map(address_of, plain_tensors(state)))
        is_same = addresses - found.restored <= found.zeros and baseline.numbers.get(id(parameter)) == _numbers_in(
            state
        )
        if addresses and addresses <= found.zeros:
            found.parameters[id(parameter)] = "zeros"
        elif addresses and is_same:
            found.parameters[id(parameter)] = "restored"
    return found


def keeper(source: Source, key: str) -> Source:
    """Where this rank gets a parameter's state from: after a resize, from the rank that worked on it."""
    claims = _claims(source, key) if source.saved_rank is None else {}
    if len(set(claims.values())) < 2:
        return source
    first, *others = [rank for rank, claim in claims.items() if claim == max(claims.values())]
    if others:
        source.report.note_borrowed(key, first)
    return source.as_rank(first)


def is_kept_elsewhere(source: Source, key: str, record: Tree) -> bool:
    """Whether this rank saved a spare copy, and another rank has since shown that it keeps the state."""
    if source.saved_rank is None or record.get("untouched") != "restored":
        return False
    return any(claim > claim_strength(record) for claim in _claims(source, key).values())


def own_zeros(source: Source) -> list[torch.Tensor]:
    """The planned tensors that this rank saved as zeros. They are stored as the rank that worked on them had them."""
    sources = source.checkpoint.value_sources(ZEROS)
    if source.resized or not sources or sources[source.rank] < 0:
        return []
    keys = source.checkpoint.value(ZEROS, source.rank)
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
        raise malformed(ZEROS)
    zeros = set(keys)
    reads = [read for read in (*source.new_reads, *source.live_reads) if read.stored.key in zeros]
    for read in reads:
        source.settle(read.stored.key)
    return [read.shard.local for read in reads]


def _claims(source: Source, key: str) -> dict[int, tuple[bool, bool, bool]]:
    ranks = sorted(set(source.checkpoint.value_sources(key) or ()) - {-1})
    return {rank: claim_strength(state_record(source.checkpoint.value(key, rank), key)) for rank in ranks}


def claim_strength(record: Tree) -> tuple[bool, bool, bool]:
    """Highest for the rank that worked on the state."""
    return bool(record["state"]), record.get("untouched") != "zeros", "untouched" not in record


def state_record(tree: Tree, key: str) -> Tree:
    if not (isinstance(tree, dict) and {"state", "dtype"} <= tree.keys() and isinstance(tree.get("derived", []), list)):
        raise malformed(key)
    return tree


def _tensors_of(optimizer: Any) -> dict[_Place, torch.Tensor]:
    states = ((parameter, state) for parameter, state in states_of(optimizer) if not _is_shard(parameter))
    return {(id(parameter), n): one for parameter, state in states for n, one in enumerate(plain_tensors(state))}


def _is_shard(parameter: torch.Tensor) -> bool:
    return is_sharded(parameter) or hasattr(parameter, "_fsdp_flattened")


def _numbers_in(state: Any) -> list[float]:
    return [one for one in state.values() if isinstance(one, int | float)] if isinstance(state, dict) else []


def _fingerprints(tensors: dict[_Place, torch.Tensor]) -> dict[_Place, _Fingerprint]:
    """Taken on each device, with one transfer. Versions alone would miss fused kernels, and writes through `.data`."""
    on_devices: dict[torch.device, dict[_Place, torch.Tensor]] = {}
    for place, tensor in tensors.items():
        bits = as_bits(tensor.detach().resolve_conj().resolve_neg()).reshape(-1)
        totals = torch.stack([bits.any().to(bits.dtype), bits.sum(dtype=bits.dtype)])
        mark = torch.cat([totals, bits[:: len(bits) // _SAMPLE_ELEMENTS + 1]])
        on_devices.setdefault(tensor.device, {})[place] = mark.view(torch.uint8)
    found = {}
    for marks in on_devices.values():
        memory = memory_of(torch.cat(list(marks.values())).cpu())
        for place, mark in marks.items():
            version = 0 if tensors[place].is_inference() else tensors[place]._version
            found[place], memory = _Fingerprint(version, bytes(memory[: len(mark)])), memory[len(mark) :]
    return found
