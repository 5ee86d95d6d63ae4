"""How the tensors inside values lie in memory: their strides, and which of them share a storage.

Every tensor is stored row-major and on its own. Its node says how it lay, and it is put back so after it is read.
"""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dist_ckpt.errors import CorruptCheckpointError
from dist_ckpt.format.tree import Tree
from dist_ckpt.state.tensors import copy_into, new_tensor

_ALIGNMENT = 16  # of the widest dtype


def is_ordinary(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (
        is_plain
        and tensor.numel() > 0
        and not (tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def reach(shape: Sequence[int], strides: Sequence[int], width: int) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return (sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1) * width


def _reach(tensor: torch.Tensor) -> int:
    return reach(tensor.shape, tensor.stride(), tensor.element_size())


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides[:-1]))


def _is_worth(span: int, data: int) -> bool:
    """A few rows of a huge tensor do not get all of its memory back."""
    return span <= 16 * data + 2**20


class Claims:
    """Ranges of live memory that are spoken for."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[torch.device, int], list[tuple[int, int]]] = {}

    def take(self, tensor: torch.Tensor) -> bool:
        """False if some of it was already."""
        start = tensor.data_ptr()
        stop = start + _reach(tensor)
        ranges = self._ranges.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), [])
        after = bisect.bisect_left(ranges, (stop,))  # they are sorted and apart, so only one can overlap
        if after and ranges[after - 1][1] > start:
            return False
        ranges.insert(after, (start, stop))
        return True


class Survey:
    """Writes into the nodes of one capture how their tensors lie."""

    def __init__(self) -> None:
        self._storages: dict[tuple[torch.device, int], list[tuple[str, torch.Tensor, Tree]]] = {}
        self._weights: dict[tuple[torch.Size, tuple[int, ...]], str] = {}

    def add(self, key: str, tensor: torch.Tensor, node: Tree = None) -> None:
        """A module's tensor has no node, and always keeps the memory that the module gave it."""
        if is_ordinary(tensor):
            storage = tensor.device, tensor.untyped_storage().data_ptr()
            self._storages.setdefault(storage, []).append((key, tensor, node))
            if node is None:
                self._weights.setdefault((tensor.shape, tensor.stride()), key)

    def finish(self) -> None:
        for members in self._storages.values():
            tensor = members[0][1]
            is_usual = len(members) == 1 and tensor.is_contiguous() and 1 not in tensor.shape
            if not is_usual and any(node is not None for _, _, node in members):
                self._describe(members)
        self._storages = {}

    def _describe(self, members: list[tuple[str, torch.Tensor, Tree]]) -> None:
        weights = sorted((one for one in members if one[2] is None), key=lambda one: one[1].data_ptr())
        starts, free = [tensor.data_ptr() for _, tensor, _ in weights], []
        for key, tensor, node in (one for one in members if one[2] is not None):
            before = bisect.bisect_left(starts, tensor.data_ptr() + _reach(tensor))
            name, weight, _ = weights[before - 1] if before else ("", tensor, None)
            at = tensor.data_ptr() - weight.data_ptr()
            if name and at < _reach(weight):
                node["strides"] = list(tensor.stride())
                node["memory"] = {"of": name, "at": at, "weight_strides": list(weight.stride())}
            else:
                free.append((key, tensor, node))
        if not free:
            return
        start = min(tensor.data_ptr() for _, tensor, _ in free)
        start -= (start - free[0][1].untyped_storage().data_ptr()) % max(one[1].element_size() for one in free)
        span = max(tensor.data_ptr() + _reach(tensor) for _, tensor, _ in free) - start
        is_shared = len(free) > 1 and _is_worth(span, sum(tensor.nbytes for _, tensor, _ in free))
        for _, tensor, node in free:
            if is_shared:
                node["memory"] = {"of": free[0][0], "at": tensor.data_ptr() - start}
            if tensor.stride() != _row_major(tensor.shape) and (is_shared or _is_worth(_reach(tensor), tensor.nbytes)):
                node["strides"] = list(tensor.stride())
                if like := self._weights.get((tensor.shape, tensor.stride())):
                    node["like"] = like


class _Member(NamedTuple):
    key: str
    tensor: torch.Tensor
    strides: tuple[int, ...]
    at: int
    is_live: bool

    @property
    def end(self) -> int:
        return self.at + reach(self.tensor.shape, self.strides, self.tensor.element_size())

    def origin(self, tensor: torch.Tensor | None = None) -> tuple[int, int] | None:
        """Where the group's memory starts, if the tensor lies in it as was saved."""
        tensor = self.tensor if tensor is None else tensor
        if any(size > 1 and a != b for size, a, b in zip(tensor.shape, tensor.stride(), self.strides, strict=True)):
            return None
        return tensor.untyped_storage().data_ptr(), tensor.data_ptr() - self.at


class Arrangement:
    """Gives the tensors of one restore the strides and the shared memory that their nodes describe."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, int | None], list[_Member]] = {}
        self._weights: dict[tuple[str, int | None], _Member] = {}
        self._own: dict[str, weakref.ref[torch.UntypedStorage]] = {}

    def note_own(self, key: str, tensor: torch.Tensor) -> None:
        """An object has this tensor before the restore, and may copy the saved one into it."""
        self._own[key] = weakref.ref(tensor.untyped_storage())

    def add(self, node: Tree, tensor: torch.Tensor, rank: int | None, placed: Mapping[Any, Any], *, live: bool) -> None:
        """`placed` has the tensors of this restore by key and rank, the modules' among them."""
        if not ("strides" in node or "memory" in node) or not is_ordinary(tensor):
            return
        member, memory = _member(node, tensor, live), node.get("memory", {})
        like = placed.get((node.get("like"), rank))
        if like is not None and like.stride() != member.strides:
            return  # the model has another memory format now, which its moments must follow
        group = memory.get("of", node["key"]), rank
        if "weight_strides" in memory:
            weight = placed.get(group)
            if weight is None or not is_ordinary(weight) or list(weight.stride()) != memory["weight_strides"]:
                return
            if (weight.device, weight.dtype) != (tensor.device, tensor.dtype):
                return
            if member.at < 0 or member.end > _reach(weight):
                return  # a flat buffer that holds the weight: only a live one can be kept
            self._weights[group] = _Member(group[0], weight, weight.stride(), 0, True)
        members = self._groups.setdefault(group, [])
        if not members or members[0].tensor.device == tensor.device:
            members.append(member)

    def lies_as_saved(self, node: Tree, live: torch.Tensor, rank: int | None, placed: Mapping[Any, Any]) -> bool:
        """Whether a live tensor shares memory with those restored before it just as the saved one did."""
        if "memory" not in node or not is_ordinary(live):
            return False
        origin, group = _member(node, live, True).origin(), (node["memory"]["of"], rank)
        if "weight_strides" not in node["memory"]:
            return origin is not None and any(one.origin() == origin for one in self._groups.get(group, [])[:1])
        weight = placed.get(group)
        if weight is None or not is_ordinary(weight) or list(weight.stride()) != node["memory"]["weight_strides"]:
            return False
        return origin == (weight.untyped_storage().data_ptr(), weight.data_ptr())

    def apply(self, *, live: bool) -> None:
        """Arrange the groups that have a live tensor in them, or those that have none."""
        for group, members in self._groups.items():
            weight = self._weights.get(group)
            if live == (weight is not None or any(one.is_live for one in members)):
                _arrange(members, weight)

    def broken(self, now: Mapping[str, torch.Tensor]) -> Iterator[str]:
        """The keys whose tensors have lost what they were given."""
        for group, members in self._groups.items():
            held = [one for one in members if one.key in now and now[one.key].shape == one.tensor.shape]
            if all(one.key in self._own and self._own[one.key]() is now[one.key].untyped_storage() for one in held):
                continue  # the object copied the values into tensors that it had laid out itself
            origins = [one.origin(now[one.key]) for one in held]
            origins += [self._weights[group].origin()] if group in self._weights else []
            if None in origins or (len(set(origins)) > 1 and (group in self._weights or _overlap(held))):
                yield from (one.key for one in held)


def _member(node: Tree, tensor: torch.Tensor, is_live: bool) -> _Member:
    strides, memory = node.get("strides", list(_row_major(tensor.shape))), node.get("memory", {"of": "", "at": 0})
    is_sound = isinstance(strides, list) and len(strides) == tensor.dim() and isinstance(memory, dict)
    if not (
        is_sound
        and all(isinstance(name, str) for name in (memory.get("of"), node.get("like", "")))
        and all(type(number) is int and number >= 0 for number in strides)
        and type(memory.get("at")) is int
        and (memory["at"] >= 0 or "weight_strides" in memory)
        and memory["at"] % tensor.element_size() == 0
    ):
        raise CorruptCheckpointError(f"The stored value {node['key']!r} is malformed.")
    return _Member(node["key"], tensor, tuple(strides), memory["at"], is_live)


def _overlap(members: list[_Member]) -> bool:
    ordered = sorted(members, key=lambda one: one.at)
    return any(first.end > second.at for first, second in itertools.pairwise(ordered))


def _arrange(members: list[_Member], weight: _Member | None) -> None:
    origins = {one.origin() for one in (*members, *([weight] if weight else []))}
    if len(origins) == 1 and None not in origins and all(one.tensor.stride() == one.strides for one in members):
        return
    if not (weight or _overlap(members)):  # a live view of some other tensor has more to lose than to gain
        members = [one for one in members if not (one.is_live and one.tensor._is_view())]
    span = max((one.end for one in members), default=0)
    if not members or not (weight or _is_worth(span, sum(one.tensor.nbytes for one in members))):
        return
    covers = (one for one in members if one.at == 0 and one.end == span == one.tensor.nbytes and one.origin())
    base = weight or next(covers, None)
    memory = (
        base.tensor
        if base
        else new_tensor((-(-span // _ALIGNMENT) * _ALIGNMENT,), torch.uint8, members[0].tensor.device)
    )
    storage, start = memory.untyped_storage(), memory.data_ptr() - memory.untyped_storage().data_ptr()
    for one in members:
        tensor = one.tensor
        offset = (start + one.at) // tensor.element_size()
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, offset, tensor.shape, one.strides)
        if base is None:  # otherwise the values are there already
            once = tuple(slice(None if stride else 1) for stride in one.strides)
            copy_into(view[once], tensor.detach()[once])
        tensor.data = view  # whoever holds the tensor keeps it
