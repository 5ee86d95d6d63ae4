"""What one rank has to save: references to its tensors, and its values already encoded."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import TAG, Tree
from dist_ckpt.state import sharding
from dist_ckpt.state.encode import Encoder
from dist_ckpt.state.sharded_tensor import to_stand_in
from dist_ckpt.state.sharding import LocalShard
from dist_ckpt.state.tensors import DTYPE_NAMES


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


def identity(tensor: torch.Tensor, shard: LocalShard) -> Hashable:
    """Equal for two names of the same tensor, and alike on ranks whose shard is empty."""
    local = shard.local
    if sharding.is_sharded(tensor) or not local.numel():
        return id(tensor)
    return local.data_ptr(), local.device, local.dtype, shard.shape, local.stride(), local.is_conj(), local.is_neg()


class Capture:
    def __init__(self) -> None:
        self.objects: dict[str, ObjectEntry] = {}
        self.tensors: dict[str, LiveTensor] = {}
        self.values: dict[str, LiveValue] = {}
        self.private = False  # while a PerRank object is being captured
        self._first_key: dict[Hashable, tuple[str, torch.Tensor]] = {}

    def add_tensor(self, key: str, tensor: torch.Tensor, role: Role, *, may_alias: bool = True) -> str:
        """Returns the key it is stored under, which is an earlier one if the tensor has several names."""
        shard = sharding.local_shard(tensor, key)
        first, _ = self._first_key.setdefault((identity(tensor, shard), self.private), (key, tensor))
        if first != key and may_alias:
            return first
        if key in self.tensors:
            raise UnsupportedStateError(f"Two tensors of the state are both named {key}. Rename one.")
        if shard.local.is_conj() or shard.local.is_neg():
            shard = shard._replace(local=shard.local.resolve_conj().resolve_neg())
        role = Role.SHARED if sharding.is_sharded(tensor) else Role.PRIVATE if self.private else role
        self.tensors[key] = LiveTensor(role, DTYPE_NAMES[shard.local.dtype], shard)
        return key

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
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and not sharding.is_sharded(tensor):
                sharding.local_shard(tensor, tensor_key)  # may know a better reason
                raise UnsupportedStateError(
                    f"{tensor_key} is a {type(tensor).__name__}, which would come back as a plain tensor. "
                    "Convert it, or declare it with dist_ckpt.register_type."
                )
            return tensor_node(self.add_tensor(tensor_key, tensor, tensor_role), tensor)

        if key in self.values:
            raise UnsupportedStateError(f"Two values of the state are both named {key}. Rename one.")
        self.add_tree(key, Encoder(on_tensor, objects).encode(value, key), role)

    def add_tree(self, key: str, tree: Tree, role: Role = Role.LOOSE) -> None:
        self.values[key] = LiveValue(Role.PRIVATE if self.private else role, tree)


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
