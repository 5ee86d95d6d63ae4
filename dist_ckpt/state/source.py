"""What one rank needs from a checkpoint. Collecting it changes no live object."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.errors import CorruptCheckpointError, StateMismatchError, UnsupportedStateError
from dist_ckpt.format.keys import is_chosen, is_ranks_key, is_subclass_key, owner_of, split_key
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.tree import Tree, tensor_nodes
from dist_ckpt.sources.readable import Readable, StoredTensor
from dist_ckpt.sources.renaming import Renaming
from dist_ckpt.sources.subclasses import packed_record, record_of
from dist_ckpt.state import sharding
from dist_ckpt.state.capture import identity, is_subclass
from dist_ckpt.state.chunked import is_chunked
from dist_ckpt.state.decode import decode
from dist_ckpt.state.flattening import can_flatten, flatten, local_of
from dist_ckpt.state.growing import corner_reads, has_grown
from dist_ckpt.state.loans import Loans
from dist_ckpt.state.memory import Arrangement, Claims, is_ordinary
from dist_ckpt.state.reads import ShardRead
from dist_ckpt.state.report import RestoreReport
from dist_ckpt.state.sharded_tensor import from_stand_in
from dist_ckpt.state.sharding import LocalShard
from dist_ckpt.state.subclass_reads import SubclassReads
from dist_ckpt.state.tensors import CPU, accelerator, copy_into, new_tensor, same_bits, torch_dtype

_MOST_COMPRESSION = 128  # a packed tensor looks larger than its stored bytes

# Chooses the tensor that a node of a value becomes, and asks the source to fill it.
Placer = Callable[[Tree, StoredTensor], torch.Tensor]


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
        self.renaming, self.allow_grow = Renaming(), False
        self.grown: set[str] = set()  # the stored keys that fill only the corner of a tensor
        self.new_reads: list[ShardRead] = []
        self.live_reads: list[ShardRead] = []  # may not be written to until every rank has verified its data
        self.expanded: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # arguments of `write_expanded`, by name
        self._used: set[str] = set()
        self._settled: set[str] = set()
        self._required: set[str] = set()
        self._ties: dict[str, list[tuple[str, list[torch.Tensor]]]] = {}
        self.templates = sharding.Templates()
        self.stream_peers: Mapping[str, list[Any]] = {}  # see `rng.origin_of_stream`
        self.saved_rank: int | None = None if self.resized else rank
        self._is_chosen = False
        self._placed: dict[tuple[str, int | None], torch.Tensor] = {}
        self._filled: dict[Hashable, tuple[StoredTensor, torch.Tensor]] = {}
        self._shards: dict[int, tuple[LocalShard, torch.Tensor]] = {}
        self._spoken_for: dict[int, torch.Tensor] = {}
        self._claims = Claims()
        self._overwritten: set[int] = set()
        self.subclasses, self.arrangement, self.loans = SubclassReads(), Arrangement(), Loans()

    def as_rank(self, rank: int) -> Source:
        """A view that reads what `rank` saved, on purpose."""
        view = copy.copy(self)
        view.saved_rank, view._is_chosen = rank, True
        return view

    def without_reads(self, reads: Iterable[ShardRead]) -> Source:
        """A view that leaves these reads to someone else."""
        view, left_out = copy.copy(self), set(map(id, reads))
        view.new_reads = [read for read in self.new_reads if id(read) not in left_out]
        view.live_reads = [read for read in self.live_reads if id(read) not in left_out]
        return view

    def entry(self, key: str) -> ObjectEntry | None:
        if found := self.checkpoint.contents.objects.get(key):
            self._used.add(key)
        return found

    def settle(self, owner: str) -> None:
        """The object is not restored from its stored keys, and they need no further account."""
        self._settled.add(owner)

    def require_all_tensors(self, owner: str) -> None:
        """As with a module, any of the object's stored tensors that no rank asks for is extra."""
        self._required.add(owner)

    def is_settled(self, key: str) -> bool:
        return is_chosen(key, self._settled)

    def unused(self, only: Collection[str] | None) -> set[str]:
        """What the checkpoint has and nothing has asked for."""
        objects = self.checkpoint.contents.objects
        unused = {key for key in objects if is_chosen(key, only) and key not in self._used}
        for key in (*self.checkpoint.value_keys(), *self.checkpoint.tensor_keys()):
            if key in self._used or is_ranks_key(key) or is_subclass_key(key):
                continue
            owner = owner_of(parent := split_key(key)[0], objects)
            kind = objects[owner].kind if owner in objects and owner not in self._settled else None
            is_entry = (kind == "module" and parent == owner) or (kind == "optimizer" and self.has_value(key))
            is_entry |= kind is not None and owner in self._required and not self.has_value(key)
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
        limit = self.checkpoint.summary.bytes
        if record := packed_record(self.checkpoint, key, self.saved_rank):
            stored = stored._replace(shape=record.shape, dtype=record.dtype)
            limit *= _MOST_COMPRESSION * self.checkpoint.summary.world_size
        if stored.size > limit:  # before memory is allocated for it
            raise CorruptCheckpointError(f"The stored tensor {key!r} has an absurd size: {stored.size} bytes.")
        return stored

    def value(self, key: str, place: Placer | None = None, objects: Mapping[str, object] | None = None) -> PlannedValue:
        return self.subtree(key, self.tree(key), place, objects)

    def subtree(
        self, key: str, tree: Tree, place: Placer | None = None, objects: Mapping[str, object] | None = None
    ) -> PlannedValue:
        tensors: dict[int, torch.Tensor] = {}
        nodes = list(tensor_nodes(tree))
        if any("memory" in node for node in nodes):  # a tensor before its views, so that it is the one kept in place
            nodes.sort(key=lambda node: -self.stored(node["key"]).size)
        for node in nodes:
            if "sharded" in node and not sharding.is_description(node["sharded"], self.stored(node["key"]).shape):
                raise malformed(key)
            slot = (node["key"], self.saved_rank)
            tensor = self._placed.get(slot)  # a tensor with several names stays one tensor
            if tensor is None:
                tensor = self._placed[slot] = (place or self.new)(node, self.stored(node["key"]))
            elif _is_learned(tensor) and not (node.get("parameter") or node.get("requires_grad")):
                tensor = tensor.detach()
            if ("strides" in node or "memory" in node) and tensor.dtype == torch_dtype(self.stored(node["key"]).dtype):
                is_live = id(self._placed[slot]) in self._overwritten
                self.arrangement.add(node, self._placed[slot], self.saved_rank, self._placed, live=is_live)
            tensors[id(node)] = tensor
        return PlannedValue(key, tree, tensors, objects)

    def overwrite(self, name: str, stored: StoredTensor, tensor: torch.Tensor) -> torch.Tensor:
        """Ask for a live tensor to be restored in place. The adapter's `build` must call `check_ties`."""
        self._placed.setdefault((stored.key, self.saved_rank), tensor)
        self._overwritten.add(id(tensor))
        if self.subclasses.overwrite(self, name, stored, tensor):
            self._take(tensor)
            return tensor
        shard = self._shard_of(tensor, name)
        if shard.shape != stored.shape:
            hint = " See allow_grow=True." if has_grown(stored.shape, shard.shape) and not self.allow_grow else ""
            self.report.refuse(f"{name} has shape {stored.shape} in the checkpoint and {shard.shape} here.{hint}")
        elif shard.local.is_conj() or shard.local.is_neg():
            self.report.refuse(f"{name} is a lazily conjugated view here. Call resolve_conj() on it.")
        elif self.may_cast(name, torch_dtype(stored.dtype), tensor.dtype):
            earlier, _ = self._filled.setdefault(identity(tensor, shard), (stored, tensor))
            if earlier is stored:
                self._take(tensor)
                if _is_expanded(tensor):
                    whole = self._fill(stored, new_tensor(stored.shape, tensor.dtype, tensor.device))
                    self.expanded.append((name, tensor, whole))
                else:
                    self.live_reads.append(ShardRead(stored, shard))
            elif earlier.key != stored.key:
                copies = [self._fill(s, sharding.new_like(tensor, torch_dtype(s.dtype))) for s in (earlier, stored)]
                self._ties.setdefault(name, []).append((earlier.key, copies))
        return tensor

    def may_grow(self, stored: StoredTensor, tensor: torch.Tensor) -> bool:
        if not (self.allow_grow and has_grown(stored.shape, tensor.shape)):
            return False
        return not (is_subclass(tensor) or _is_expanded(tensor) or record_of(self.checkpoint, stored.key))

    def overwrite_corner(self, name: str, stored: StoredTensor, tensor: torch.Tensor) -> None:
        """Like `overwrite`, for a live tensor that has grown."""
        shard = self._shard_of(tensor, name)
        if self.may_cast(name, torch_dtype(stored.dtype), tensor.dtype):
            earlier, _ = self._filled.setdefault(identity(tensor, shard), (stored, tensor))
            if earlier is stored:
                self._take(tensor)
                self.live_reads += self._corner_reads(stored, shard)
            elif earlier.key != stored.key:
                copies = [self.padded(s, sharding.new_like(tensor, torch_dtype(s.dtype))) for s in (earlier, stored)]
                self._ties.setdefault(name, []).append((earlier.key, copies))

    def padded(self, stored: StoredTensor, tensor: torch.Tensor) -> torch.Tensor:
        """Like `fill`, with zeros around the corner."""
        shard = sharding.local_shard(tensor, stored.key)
        shard.local.zero_()
        self.new_reads += self._corner_reads(stored, shard)
        return tensor

    def _corner_reads(self, stored: StoredTensor, shard: LocalShard) -> list[ShardRead]:
        self.grown.add(stored.key)
        self.report.is_altered = True
        return corner_reads(stored, shard)

    def is_first_name(self, name: str, stored: StoredTensor, subclass: torch.Tensor) -> bool:
        """False if the live tensor is being restored under another name already."""
        earlier, _ = self._filled.setdefault(identity(subclass, None), (stored, subclass))
        if earlier.key != stored.key:
            copies = [self.new({}, one) for one in (earlier, stored)]
            self._ties.setdefault(name, []).append((earlier.key, copies))
        return earlier is stored

    def check_ties(self, names: Iterable[str]) -> None:
        """Two stored tensors that go into one live tensor must have turned out to be equal."""
        for name in names:
            for first, copies in self._ties.get(name, ()):
                one, other = (_data_of(copy, name) for copy in copies)
                if len(one) != len(other) or not all(map(same_bits, one, other)):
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
        if live is not None and (is_subclass(live) or record_of(self.checkpoint, stored.key, self.saved_rank)):
            fits = live.dtype == torch_dtype(stored.dtype) and self.subclasses.fits(self, stored, live)
            return self.overwrite(stored.key, stored, live) if fits and self._take(live) else None
        if (
            live is not None
            and (tuple(live.shape), live.dtype) == (stored.shape, torch_dtype(stored.dtype))
            and live.requires_grad == bool(node.get("requires_grad"))
            and live.grad_fn is None
            and not (live.is_meta or live.is_conj() or live.is_neg() or live.is_inference() or _is_expanded(live))
            and (self._take(live) or self.arrangement.lies_as_saved(node, live, self.saved_rank, self._placed))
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
        if like is not None and is_chunked(like) and record_of(self.checkpoint, stored.key, self.saved_rank):
            return self.overwrite(stored.key, stored, like)  # only a live one knows its chunks
        if like is not None and is_ordinary(like):
            self.arrangement.note_own(stored.key, like)
        tensor = None
        if like is not None and tuple(like.shape) == stored.shape and _decides_layout(like, node):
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
        tensor = self.fill(stored, tensor)
        if node.get("requires_grad") and not (dtype.is_floating_point or dtype.is_complex):
            raise malformed(stored.key)
        if node.get("parameter"):
            return torch.nn.Parameter(tensor, bool(node.get("requires_grad")))
        return tensor.requires_grad_() if node.get("requires_grad") else tensor

    def fill(self, stored: StoredTensor, tensor: torch.Tensor) -> torch.Tensor:
        """Ask for a tensor that nothing else can see yet to be filled. A subclass is returned in its place."""
        subclass = self.subclasses.fill(self, stored, tensor)
        return self._fill(stored, tensor) if subclass is None else subclass

    def finish_reading(self) -> None:
        """Complete the new tensors, now that they have their data."""
        self.arrangement.apply(live=False)
        for action in self.subclasses.after_reading:
            action()

    def finish_overwriting(self) -> None:
        for action in self.subclasses.after_overwriting:
            action()
        self.arrangement.apply(live=True)

    def _fill(self, stored: StoredTensor, tensor: torch.Tensor) -> torch.Tensor:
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
        local = None if is_subclass(tensor) else self._shard_of(tensor, "A live tensor").local
        is_empty = local is not None and not local.numel()
        if id(tensor) in self._spoken_for:
            return is_empty
        self._spoken_for[id(tensor)] = tensor
        self.templates.add(tensor)
        return local is None or is_empty or self._claims.take(local)

    def _is_among(self, sources: list[int] | None) -> bool:
        """A view of one rank does not see what only other ranks saved."""
        return sources is not None and not (self._is_chosen and sources[self.saved_rank or 0] < 0)

    def _note(self, key: str, sources: list[int] | None) -> None:
        self._used.add(key)
        if sources is not None and not self._is_chosen and (self.resized or sources[self.rank] < 0):
            self.report.note_borrowed(key, next(source for source in sources if source >= 0))


def malformed(key: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"The stored value {key!r} is malformed.")


def _decides_layout(like: torch.Tensor, node: Tree) -> bool:
    """Moments must have their weight's memory format, even if the checkpoint does not say what that was."""
    has_format = is_ordinary(like) and like.dim() > 3 and not like.is_contiguous() and "sharded" not in node
    return sharding.is_sharded(like) or not like.is_cpu or has_format


def _data_of(tensor: torch.Tensor, name: str) -> list[torch.Tensor]:
    parts = flatten(local_of(tensor), name).parts.values() if can_flatten(tensor) else [tensor]
    return [sharding.local_shard(part, name).local for part in parts]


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
