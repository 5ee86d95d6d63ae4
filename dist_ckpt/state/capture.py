"""What one rank has to save: references to its tensors, and its values already encoded."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import msgspec
import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.keys import part_key, subclass_key
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.subclass import Subclass
from dist_ckpt.format.tree import TAG, Tree
from dist_ckpt.state import chunked, probing, sharding
from dist_ckpt.state.encode import Encoder
from dist_ckpt.state.flattening import can_flatten, flatten, local_of
from dist_ckpt.state.memory import Survey, is_ordinary
from dist_ckpt.state.sharded_tensor import to_stand_in
from dist_ckpt.state.sharding import LocalShard
from dist_ckpt.state.tensors import DTYPE_NAMES

_USUAL_TYPES = (torch.Tensor, torch.nn.Parameter, DTensor)


class Role(enum.IntEnum):
    """What it means when several ranks have something under one key."""

    SHARED = 0  # shards or replicas of one thing; replicas must be equal
    LOOSE = 1  # stored once if equal, and per rank if not
    PRIVATE = 2  # always per rank
    ALIKE = 3  # probably replicas: compared like SHARED ones, but stored per rank if they differ
    SPARE = 4  # a restored copy that this rank has not changed; left out if another rank has changed its own
    BLANK = 5  # zeros that this rank has never changed; left out if another rank has anything else


class LiveTensor(NamedTuple):
    role: Role
    dtype: str
    shard: LocalShard


class LiveValue(NamedTuple):
    role: Role
    tree: Tree


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether its data is reached through one of the protocols for tensor subclasses."""
    return type(local_of(tensor)) is not torch.Tensor and (can_flatten(tensor) or chunked.is_chunked(tensor))


def identity(tensor: torch.Tensor, shard: LocalShard | None) -> Hashable:
    """Equal for two names of the same tensor, and alike on ranks whose shard is empty."""
    if shard is None or sharding.is_sharded(tensor) or not shard.local.numel():
        return id(tensor)
    local = shard.local
    return local.data_ptr(), local.device, local.dtype, shard.shape, local.stride(), local.is_conj(), local.is_neg()


class Capture:
    def __init__(self) -> None:
        self.objects: dict[str, ObjectEntry] = {}
        self.tensors: dict[str, LiveTensor] = {}
        self.values: dict[str, LiveValue] = {}
        self.frozen: set[str] = set()  # the keys of parameters that take no gradient
        self.private = False  # while a PerRank object is being captured
        self.inner_tensors: dict[str, dict[str, torch.Tensor]] = {}  # of each subclass
        self.survey = Survey()
        self._first_key: dict[Hashable, tuple[str, torch.Tensor]] = {}

    def add_tensor(self, key: str, tensor: torch.Tensor, role: Role, *, may_alias: bool = True) -> str:
        """Returns the key it is stored under, which is an earlier one if the tensor has several names."""
        first = self._add(key, tensor, role, may_alias)
        if first == key:
            self.survey.add(key, tensor)
            if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad:
                self.frozen.add(key)
        return first

    def _add(self, key: str, tensor: torch.Tensor, role: Role, may_alias: bool) -> str:
        shard = None if is_subclass(tensor) else sharding.local_shard(tensor, key)
        first, _ = self._first_key.setdefault((identity(tensor, shard), self.private), (key, tensor))
        if first != key and may_alias:
            return first
        role = Role.SHARED if sharding.is_sharded(tensor) else Role.PRIVATE if self.private else role
        if shard is not None:
            self._store(key, role, shard)
        elif can_flatten(tensor):
            self._add_flattened(key, tensor, role)
        else:
            self._store(key, Role.PRIVATE if self.private else Role.SHARED, shard := chunked.gathered(tensor, key))
            self._add_record(key, Subclass(type(local_of(tensor)).__qualname__, shard.shape, DTYPE_NAMES[tensor.dtype]))
        return key

    def _store(self, key: str, role: Role, shard: LocalShard) -> None:
        if key in self.tensors:
            raise UnsupportedStateError(f"Two tensors of the state are both named {key}. Rename one.")
        local = shard.local
        if local.is_conj() or local.is_neg():
            shard = shard._replace(local=local.resolve_conj().resolve_neg())
        self.tensors[key] = LiveTensor(role, DTYPE_NAMES[local.dtype], shard)

    def _add_flattened(self, key: str, tensor: torch.Tensor, role: Role) -> None:
        local, shape = local_of(tensor), tuple(tensor.shape)
        flat = flatten(local, key)
        self.inner_tensors[key] = flat.parts
        boxes = sharding.boxes_of(tensor, key) if isinstance(tensor, DTensor) else None
        body = probing.body_of(local, flat)
        rows = None if body else probing.row_parts(flat)
        if body is None:
            self._store(key, role, _stand_in(tensor, key))
        elif isinstance(tensor, DTensor):
            self._store(key, role, LocalShard(sharding.local_shard(flat.parts[body], key).local, shape, boxes or ()))
        else:
            self._add(key, flat.parts[body], role, False)
        nodes = {}
        for name, part in flat.parts.items():
            if name == body:
                continue
            # A shard's inner tensors are its rank's own. Finding equal ones takes a hash, which long ones are spared.
            is_own = isinstance(tensor, DTensor) and name in (rows or ()) and not _has_replicas(tensor)
            part_role = Role.PRIVATE if is_own else Role.LOOSE if body or boxes is not None else role
            nodes[name] = tensor_node(self._add(part_key(key, name, is_own=is_own), part, part_role, False), part)
            if is_ordinary(part) and not part.is_contiguous():
                nodes[name]["strides"] = list(part.stride())
        held = None if body or boxes is None else tuple((one.box.offsets, one.box.sizes) for one in boxes)
        dtype = DTYPE_NAMES[tensor.dtype]
        self._add_record(key, Subclass(flat.form.type, shape, dtype, flat.form, nodes, body, held, rows))

    def _add_record(self, key: str, record: Subclass) -> None:
        self.add_tree(subclass_key(key), msgspec.json.decode(msgspec.json.encode(record)))

    def add_value(
        self,
        key: str,
        value: Any,
        role: Role = Role.LOOSE,
        tensor_role: Role = Role.LOOSE,
        objects: Mapping[int, str] | None = None,
    ) -> None:
        def on_tensor(tensor: torch.Tensor, tensor_key: str) -> Tree:
            tensor = to_stand_in(tensor, tensor_key)
            if type(tensor) not in _USUAL_TYPES and not (sharding.is_sharded(tensor) or is_subclass(tensor)):
                sharding.local_shard(tensor, tensor_key)  # may know a better reason
                raise UnsupportedStateError(
                    f"{tensor_key} is a {type(tensor).__name__}, which would come back as a plain tensor. "
                    "Convert it, or declare it with dist_ckpt.register_type."
                )
            node = tensor_node(self._add(tensor_key, tensor, tensor_role, True), tensor)
            if node["key"] == tensor_key:
                self.survey.add(tensor_key, tensor, node)
            return node

        if key in self.values:
            raise UnsupportedStateError(f"Two values of the state are both named {key}. Rename one.")
        self.add_tree(key, Encoder(on_tensor, objects).encode(value, key), role)

    def add_tree(self, key: str, tree: Tree, role: Role = Role.LOOSE) -> None:
        self.values[key] = LiveValue(Role.PRIVATE if self.private else role, tree)


def _has_replicas(tensor: DTensor) -> bool:
    return any(one.is_replicate() and tensor.device_mesh.size(axis) > 1 for axis, one in enumerate(tensor.placements))


def _stand_in(tensor: torch.Tensor, key: str) -> LocalShard:
    """What is stored under the key of a subclass whose data is all in its inner tensors: as a rule, nothing.

    An optimizer quantizes each rank's shard or not by its size. So where shards are uneven, other ranks may be storing
    theirs under this key as ordinary tensors, and zeros must fill the gaps.
    """
    zero = torch.zeros((), dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, DTensor) and not isinstance(tensor, torch.nn.Parameter):
        counts = [1] * tensor.dim()
        for axis, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                counts[placement.dim] *= tensor.device_mesh.size(axis)  # type: ignore[attr-defined]
        if any(size % count for size, count in zip(tensor.shape, counts, strict=True)):
            return LocalShard(zero.expand(local_of(tensor).shape), tuple(tensor.shape), sharding.boxes_of(tensor, key))
    return sharding.local_shard(zero.new_empty(0), key)


def tensor_node(key: str, tensor: torch.Tensor) -> Tree:
    node: dict[str, Any] = {TAG: "tensor", "key": key}
    if isinstance(tensor, DTensor):
        node["sharded"] = sharding.describe(tensor)
    if not tensor.is_cpu:
        node["accelerator"] = True
    if tensor.requires_grad:
        node["requires_grad"] = True
    if isinstance(tensor, torch.nn.Parameter):
        node["parameter"] = True
    return node
