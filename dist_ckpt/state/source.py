"""What one rank needs from a checkpoint. Collecting it changes no live object."""

from __future__ import annotations

import contextlib
import copy
import enum
from collections.abc import Callable, Collection, Container, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.errors import CorruptCheckpointError, StateMismatchError, UnsupportedStateError
from dist_ckpt.format.keys import is_chosen, is_ranks_key, owner_of, split_key
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import Tree, tensor_nodes
from dist_ckpt.sources.readable import Readable, StoredTensor
from dist_ckpt.state import sharding
from dist_ckpt.state.capture import identity
from dist_ckpt.state.decode import decode
from dist_ckpt.state.report import RestoreReport
from dist_ckpt.state.sharded_tensor import from_stand_in
from dist_ckpt.state.sharding import LocalShard
from dist_ckpt.state.tensors import CPU, accelerator, copy_into, new_tensor, same_bits, torch_dtype

# Chooses the tensor that a node of a value becomes, and asks the source to fill it.
Placer = Callable[[Tree, StoredTensor], torch.Tensor]


class Action(enum.Enum):
    LOAD = enum.auto()
    VERIFY = enum.auto()  # check the stored bytes, and leave the tensor alone
    COMPARE = enum.auto()  # check that the tensor holds them


class ShardRead(NamedTuple):
    stored: StoredTensor
    shard: LocalShard
    action: Action = Action.LOAD


class PlannedValue(NamedTuple):
    """A stored value, and the tensors that will hold its data."""

    key: str
    tree: Tree
    tensors: dict[int, torch.Tensor]  # by the id of their node
    objects: Mapping[str, object] | None


Planned = PlannedValue | torch.Tensor | Mapping[str, "Planned"]


def built(planned: Planned) -> Any:
    """The Python value, once the tensors have been read."""
    if isinstance(planned, PlannedValue):
        return decode(planned.tree, planned.key, lambda node: from_stand_in(planned.tensors[id(node)]), planned.objects)
    return planned if isinstance(planned, torch.Tensor) else {name: built(one) for name, one in planned.items()}


class Source:
    def __init__(self, checkpoint: Readable, rank: int, world_size: int, allow_cast: bool) -> None:
        self.checkpoint, self.rank, self.world_size, self.allow_cast = checkpoint, rank, world_size, allow_cast
        self.resized = world_size != checkpoint.summary.world_size
        self.report = RestoreReport()
        self.new_reads: list[ShardRead] = []
        self.live_reads: list[ShardRead] = []  # may not be written to until every rank has verified its data
        self.expanded: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # arguments of `write_expanded`, by name
        self._used: set[str] = set()
        self._settled: set[str] = set()
        self._ties: list[tuple[str, str, list[torch.Tensor]]] = []
        self.templates = sharding.Templates()
        self.stream_peers: Mapping[str, list[Any]] = {}  # see `rng.origin_of_stream`
        self.saved_rank: int | None = None if self.resized else rank
        self._is_chosen = False
        self._placed: dict[tuple[str, int | None], torch.Tensor] = {}
        self._filled: dict[Hashable, tuple[StoredTensor, torch.Tensor]] = {}
        self._shards: dict[int, tuple[LocalShard, torch.Tensor]] = {}
        self._spoken_for: set[int] = set()
        self._taken: dict[int, list[tuple[int, int]]] = {}

    def as_rank(self, rank: int) -> Source:
        """A view that reads what `rank` saved, on purpose."""
        view = copy.copy(self)
        view.saved_rank, view._is_chosen = rank, True
        return view

    def entry(self, key: str) -> ObjectEntry | None:
        if found := self.checkpoint.contents.objects.get(key):
            self._used.add(key)
        return found

    def settle(self, owner: str) -> None:
        """The object is not restored from its stored keys, and they need no further account."""
        self._settled.add(owner)

    def is_settled(self, key: str) -> bool:
        return is_chosen(key, self._settled)

    def unused(self, only: Collection[str] | None) -> set[str]:
        """What the checkpoint has and nothing has asked for."""
        objects = self.checkpoint.contents.objects
        unused = {key for key in objects if is_chosen(key, only) and key not in self._used}
        for key in (*self.checkpoint.value_keys(), *self.checkpoint.tensor_keys()):
            if key in self._used or is_ranks_key(key):
                continue
            owner = owner_of(parent := split_key(key)[0], objects)
            kind = objects[owner].kind if owner in objects and owner not in self._settled else None
            is_entry = (kind == "module" and parent == owner) or (kind == "optimizer" and self.has_value(key))
            if is_entry and is_chosen(owner, only):
                unused.add(key)
        return unused

    def unused_own(self, module: str) -> list[str]:
        """A module's per-rank tensors that this rank saved and has not asked for."""
        keys = (key for key in self.checkpoint.contents.per_rank_tensors if key not in self._used)
        return [key for key in keys if split_key(key)[0] == module and self.has_tensor(key)]

    def has_value(self, key: str) -> bool:
        return key in self.checkpoint.contents.values or self._is_among(self.checkpoint.value_sources(key))

    def has_tensor(self, key: str) -> bool:
        return key in self.checkpoint.contents.tensors or self._is_among(self.checkpoint.tensor_sources(key))

    def tree(self, key: str) -> Tree:
        self._note(key, self.checkpoint.value_sources(key))
        return self.checkpoint.value(key, self.saved_rank)

    def stored(self, key: str) -> StoredTensor:
        self._note(key, self.checkpoint.tensor_sources(key))
        stored = self.checkpoint.tensor(key, self.saved_rank)
        if stored.size > self.checkpoint.summary.bytes:  # before memory is allocated for it
            raise CorruptCheckpointError(f"The stored tensor {key!r} has an absurd size: {stored.size} bytes.")
        return stored

    def value(self, key: str, place: Placer | None = None, objects: Mapping[str, object] | None = None) -> PlannedValue:
        return self.subtree(key, self.tree(key), place, objects)

    def subtree(
        self, key: str, tree: Tree, place: Placer | None = None, objects: Mapping[str, object] | None = None
    ) -> PlannedValue:
        tensors: dict[int, torch.Tensor] = {}
        for node in tensor_nodes(tree):
            if "sharded" in node and not sharding.is_description(node["sharded"], self.stored(node["key"]).shape):
                raise malformed(key)
            slot = (node["key"], self.saved_rank)
            tensor = self._placed.get(slot)  # a tensor with several names stays one tensor
            if tensor is None:
                tensor = self._placed[slot] = (place or self.new)(node, self.stored(node["key"]))
            elif _is_learned(tensor) and not (node.get("parameter") or node.get("requires_grad")):
                tensor = tensor.detach()
            tensors[id(node)] = tensor
        return PlannedValue(key, tree, tensors, objects)

    def overwrite(self, name: str, stored: StoredTensor, tensor: torch.Tensor) -> torch.Tensor:
        """Ask for a live tensor to be restored in place. The adapter's `build` must call `check_ties`."""
        shard = self._shard_of(tensor, name)
        self._placed.setdefault((stored.key, self.saved_rank), tensor)
        if shard.shape != stored.shape:
            self.report.refuse(f"{name} has shape {stored.shape} in the checkpoint and {shard.shape} here.")
        elif shard.local.is_conj() or shard.local.is_neg():
            self.report.refuse(f"{name} is a lazily conjugated view here. Call resolve_conj() on it.")
        elif self.may_cast(name, torch_dtype(stored.dtype), tensor.dtype):
            earlier, _ = self._filled.setdefault(identity(tensor, shard), (stored, tensor))
            if earlier is stored:
                self._take(tensor)
                if _is_expanded(tensor):
                    whole = self.fill(stored, new_tensor(stored.shape, tensor.dtype, tensor.device))
                    self.expanded.append((name, tensor, whole))
                else:
                    self.live_reads.append(ShardRead(stored, shard))
            elif earlier.key != stored.key:
                copies = [self.fill(s, sharding.new_like(tensor, torch_dtype(s.dtype))) for s in (earlier, stored)]
                self._ties.append((name, earlier.key, copies))
        return tensor

    def check_ties(self, names: Container[str]) -> None:
        """Two stored tensors that go into one live tensor must have turned out to be equal."""
        for name, first, copies in self._ties:
            if name in names and not same_bits(*(sharding.local_shard(one, name).local for one in copies)):
                raise StateMismatchError(
                    f"{name} and {first} are one tied tensor here, but differ in the checkpoint. Untie them."
                )

    def may_cast(self, name: str, saved: torch.dtype, live: torch.dtype) -> bool:
        if saved != live and self.allow_cast:
            self.report.note_cast(name)
        elif saved != live:
            self.report.refuse(f"{name} is {saved} in the checkpoint and {live} here; see allow_cast=True.")
        return saved == live or self.allow_cast

    def reuse(self, node: Tree, stored: StoredTensor, live: torch.Tensor | None) -> torch.Tensor | None:
        """`live`, to be restored in place, if it is just like the stored tensor and nothing else uses its memory."""
        if (
            live is not None
            and (tuple(live.shape), live.dtype) == (stored.shape, torch_dtype(stored.dtype))
            and live.requires_grad == bool(node.get("requires_grad"))
            and live.grad_fn is None
            and not (live.is_meta or live.is_conj() or live.is_neg() or live.is_inference() or _is_expanded(live))
            and self._take(live)
        ):
            return self.overwrite(stored.key, stored, live)
        return None

    def new(
        self, node: Tree, stored: StoredTensor, like: torch.Tensor | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Ask for a new tensor. `like` decides its sharding if the shapes match, and an accelerator either way."""
        dtype = dtype or torch_dtype(stored.dtype)
        if like is not None and like.is_meta:
            like = None
        tensor = None
        if like is not None and tuple(like.shape) == stored.shape and (sharding.is_sharded(like) or not like.is_cpu):
            tensor = sharding.new_like(like, dtype)
        elif "sharded" in node:
            if isinstance(like, DTensor):
                beside = None if node.get("accelerator") else like.device  # which may be offloaded to the host
                tensor = sharding.new_sharded(stored.shape, dtype, node["sharded"], [like.device_mesh], beside)
            elif like is None or tuple(like.shape) != stored.shape:
                tensor = self.templates.new(stored.shape, dtype, node["sharded"])
        if tensor is None:
            device = accelerator() if node.get("accelerator") else CPU
            tensor = new_tensor(stored.shape, dtype, device if like is None or like.is_cpu else like.device)
        self.fill(stored, tensor)
        if node.get("requires_grad") and not (dtype.is_floating_point or dtype.is_complex):
            raise malformed(stored.key)
        if node.get("parameter"):
            return torch.nn.Parameter(tensor, bool(node.get("requires_grad")))
        return tensor.requires_grad_() if node.get("requires_grad") else tensor

    def fill(self, stored: StoredTensor, tensor: torch.Tensor) -> torch.Tensor:
        """Ask for a tensor that nothing else can see yet to be filled."""
        self.new_reads.append(ShardRead(stored, sharding.local_shard(tensor, stored.key)))
        return tensor

    def reserve(self, tensor: torch.Tensor) -> None:
        """Keep other state from being restored into a module's tensor, or an optimizer's option."""
        with contextlib.suppress(UnsupportedStateError):  # reported if that module is restored
            self._take(tensor)

    def _shard_of(self, live: torch.Tensor, name: str) -> LocalShard:
        if id(live) not in self._shards:
            self._shards[id(live)] = sharding.local_shard(live, name), live  # the reference keeps the id its own
        return self._shards[id(live)][0]

    def _take(self, tensor: torch.Tensor) -> bool:
        """Note that a live tensor's memory is spoken for. False if some of it already was."""
        local = self._shard_of(tensor, "A live tensor").local
        if id(tensor) in self._spoken_for:
            return not local.numel()
        self._spoken_for.add(id(tensor))
        self.templates.add(tensor)
        if not local.numel():
            return True
        start = local.data_ptr()
        reach = sum((size - 1) * stride for size, stride in zip(local.shape, local.stride(), strict=True))
        stop = start + (reach + 1) * local.element_size()
        ranges = self._taken.setdefault(local.untyped_storage().data_ptr(), [])
        if any(start < other_stop and other_start < stop for other_start, other_stop in ranges):
            return False
        ranges.append((start, stop))
        return True

    def _is_among(self, sources: list[int] | None) -> bool:
        """A view of one rank does not see what only other ranks saved."""
        return sources is not None and not (self._is_chosen and sources[self.saved_rank or 0] < 0)

    def _note(self, key: str, sources: list[int] | None) -> None:
        self._used.add(key)
        if sources is not None and not self._is_chosen and (self.resized or sources[self.rank] < 0):
            self.report.note_borrowed(key, next(source for source in sources if source >= 0))


def malformed(key: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"The stored value {key!r} is malformed.")


def _is_learned(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Position ids often are."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return not isinstance(tensor, DTensor) and tensor.numel() > 0 and any(n > 1 and not step for n, step in steps)


def write_expanded(live: torch.Tensor, whole: torch.Tensor) -> None:
    """An expanded tensor is written through its first row. If the saved rows differ, it needs memory of its own."""
    first = tuple(slice(None if step else 1) for step in live.stride())
    if same_bits(whole[first].expand(whole.shape), whole):
        copy_into(live.detach()[first], whole[first])
    else:
        live.data = whole
