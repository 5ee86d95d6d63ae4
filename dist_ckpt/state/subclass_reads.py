"""Restoring a tensor subclass: into a live one where it lies, or as a new one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.errors import CorruptCheckpointError
from dist_ckpt.format.layout import Box
from dist_ckpt.format.subclass import Form, Subclass, resized
from dist_ckpt.sources import subclasses
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.sources.subclasses import NotJoinableError, SavedShard
from dist_ckpt.state import chunked, probing, sharding
from dist_ckpt.state.flattening import can_flatten, flatten, local_of, set_part, take_attributes, unflatten
from dist_ckpt.state.reads import ShardRead
from dist_ckpt.state.sharding import LocalShard, ShardBox
from dist_ckpt.state.tensors import new_tensor, torch_dtype

if TYPE_CHECKING:
    from dist_ckpt.state.source import Source


class Part(NamedTuple):
    """Where this rank's inner tensor comes from."""

    stored: StoredTensor
    boxes: tuple[ShardBox, ...] | None = None  # None for all of it
    shape: tuple[int, ...] | None = None

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.stored.shape if self.shape is None else self.shape

    def read_into(self, tensor: torch.Tensor) -> ShardRead:
        shard = sharding.local_shard(tensor, self.stored.key)
        return ShardRead(
            self.stored, shard if self.boxes is None else LocalShard(shard.local, self.stored.shape, self.boxes)
        )


class _Plan(NamedTuple):
    form: Form
    parts: dict[str, Part]


class SubclassReads:
    """Each method takes the source, since a view of one rank shares this object."""

    def __init__(self) -> None:
        self.asked: dict[str, dict[str, Part]] = {}  # for reading back
        self.after_reading: list[Callable[[], None]] = []
        self.after_overwriting: list[Callable[[], None]] = []

    def fits(self, source: Source, stored: StoredTensor, live: torch.Tensor) -> bool:
        """Whether `overwrite` would make the live tensor just what was saved."""
        record = _record(source, stored, live)
        if record is None or record.type != type(local_of(live)).__qualname__ or live.is_meta:
            return False
        if record.form is None or not can_flatten(live):
            return record.form is None and chunked.global_shape(live, stored.key) == stored.shape
        try:
            plan = _plan(source, stored, record, live) if tuple(live.shape) == stored.shape else None
        except NotJoinableError:
            return False
        return plan is not None and _forms(plan) == _live_forms(flatten(local_of(live), stored.key).parts)

    def overwrite(self, source: Source, name: str, stored: StoredTensor, live: torch.Tensor) -> bool:
        """False if both tensors can be treated as ordinary ones."""
        record = _record(source, stored, live)
        is_packed = record is not None and record.is_packed
        if not (is_packed or can_flatten(live) or chunked.is_chunked(live)):
            return False
        local = local_of(live)
        if record is None and not can_flatten(live) and chunked.global_shape(live, name) != stored.shape == live.shape:
            return False  # an earlier release stored this rank's memory as a tensor of its own
        flat = flatten(local, name) if can_flatten(live) else None
        body = probing.body_of(local, flat) if flat else None
        shape = chunked.global_shape(live, name) if chunked.is_chunked(live) else tuple(live.shape)
        is_alike = flat is not None and record is not None and record.type == flat.form.type
        if shape != stored.shape:
            source.report.refuse(f"{name} has shape {stored.shape} in the checkpoint and {shape} here.")
        elif not is_alike and (is_packed or (flat and not body)):
            source.report.refuse(
                f"{name} is a {record.type if record else 'plain tensor'} in the checkpoint and a "
                f"{type(local).__name__} here. Build it as it was saved, and convert it after the restore."
            )
        elif not source.is_first_name(name, stored, live) or not source.may_cast(
            name, torch_dtype(stored.dtype), live.dtype
        ):
            pass
        elif flat is None:
            source.live_reads += [ShardRead(stored, chunk) for chunk in chunked.chunks_of(live, name)]
        elif record is not None and is_alike:
            if plan := _plan_or_refuse(source, stored, record, live):
                self._overwrite_parts(source, name, stored.key, plan, local, is_packed or not body)
        elif body:
            self.asked[stored.key] = {body: (part := _body_part(stored, live))}
            source.live_reads.append(part.read_into(flat.parts[body]))
            for cache in flat.parts.keys() - {body}:
                if probing.is_optional(flat, cache):  # it was computed from the values that are being replaced
                    self.after_overwriting.append(functools.partial(set_part, local, cache, None))
        return True

    def _overwrite_parts(self, source: Source, name: str, key: str, plan: _Plan, local: Any, is_packed: bool) -> None:
        form, tensors = flatten(local, name)
        saved, live = _forms(plan), _live_forms(tensors)
        # Beside a body, other inner tensors are caches that come and go.
        for part in sorted(saved.keys() | live.keys() if is_packed else saved.keys() & live.keys()):
            if saved.get(part) != live.get(part) and (is_packed or saved[part][0] != live[part][0]):
                source.report.refuse(
                    f"The {part} of {name} is {saved.get(part, 'absent')} in the checkpoint and "
                    f"{live.get(part, 'absent')} here. Build it as it was saved."
                )
                return
        self.asked[key] = plan.parts
        for part, origin in plan.parts.items():
            if part in tensors:
                source.live_reads.append(origin.read_into(tensors[part]))
            else:
                made = _new_part(source, origin, local.device)
                self.after_overwriting.append(functools.partial(set_part, local, part, made))
        for part in tensors.keys() - plan.parts.keys():
            self.after_overwriting.append(functools.partial(set_part, local, part, None))
        if is_packed and plan.form != form:  # the context may hold state, such as a scale
            unflatten(plan.form, tensors, name, local)  # so that a failure comes before anything has changed
            self.after_overwriting.append(functools.partial(_refresh, local, plan.form, name))

    def fill(self, source: Source, stored: StoredTensor, template: torch.Tensor) -> torch.Tensor | None:
        """A new subclass, placed like the new `template`. None if the stored tensor is an ordinary one."""
        if chunked.is_chunked(template):
            source.new_reads += [ShardRead(stored, chunk) for chunk in chunked.chunks_of(template, stored.key)]
            return template
        record = _record(source, stored, template)
        if record is None:
            return None
        if record.form is None:
            source.report.refuse(
                f"{stored.key} is a {record.type}, which can only be restored in place. Create it before restoring."
            )
            return template
        plan = _plan_or_refuse(source, stored, record, template)
        if plan is None:
            return template
        nodes = {name: node for name, node in record.parts.items() if "sharded" in node}
        tensors = {
            name: source.new(nodes[name], part.stored) if name in nodes else _new_part(source, part, template.device)
            for name, part in plan.parts.items()
        }
        if _held(template, stored.key) == record.held:
            for name, node in record.parts.items():
                source.arrangement.add(node, tensors[name], source.saved_rank, {}, live=False)
        local: torch.Tensor = unflatten(plan.form, tensors, stored.key)
        self.asked[stored.key] = plan.parts
        self.after_reading.append(functools.partial(_refresh, local, plan.form, stored.key, tensors))
        if not isinstance(template, DTensor):
            return local
        template._local_tensor = local  # from_local takes a view, which some classes lack and others get wrong
        return template


def _refresh(local: Any, form: Form, key: str, tensors: dict[str, torch.Tensor] | None = None) -> None:
    """Build it again now that the data is there, since a constructor may look at it or copy it."""
    rebuilt = unflatten(form, tensors or flatten(local, key).parts, key, local)
    take_attributes(local, rebuilt, form)
    if tensors:
        for name, part in {**tensors, **flatten(rebuilt, key).parts}.items():
            set_part(local, name, part)


def _new_part(source: Source, part: Part, device: torch.device) -> torch.Tensor:
    if part.stored.size > source.checkpoint.summary.bytes * len(part.stored.owners):
        raise CorruptCheckpointError(f"The stored tensor {part.stored.key!r} has an absurd size.")
    tensor = new_tensor(part.local_shape, torch_dtype(part.stored.dtype), device)
    source.new_reads.append(part.read_into(tensor))
    return tensor


def _forms(plan: _Plan) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (part.local_shape, torch_dtype(part.stored.dtype)) for name, part in plan.parts.items()}


def _live_forms(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def _held(tensor: torch.Tensor, key: str) -> tuple[Box, ...]:
    if not isinstance(tensor, DTensor):
        return (Box.whole(tuple(tensor.shape)),)
    return tuple(one.box for one in sharding.boxes_of(tensor, key))


def _record(source: Source, stored: StoredTensor, tensor: torch.Tensor) -> Subclass | None:
    """An optimizer may have quantized only some ranks' shards. The others' are stored as an ordinary tensor."""
    record = subclasses.record_of(source.checkpoint, stored.key, source.saved_rank)
    if record is None or record.boxes is None or tuple(tensor.shape) != record.shape:
        return record
    held = _held(tensor, stored.key)
    if held == record.held:
        return record
    shards = subclasses.saved_shards(source.checkpoint, stored.key, source.saved_rank)
    is_packed = any(box.overlap(other) for one in shards for other in one.record.held for box in held)
    return record if is_packed or (not held and can_flatten(tensor)) else None


def _body_part(stored: StoredTensor, tensor: torch.Tensor) -> Part:
    if not isinstance(tensor, DTensor):
        return Part(stored)
    return Part(stored, sharding.boxes_of(tensor, stored.key), tuple(local_of(tensor).shape))


def _plan_or_refuse(source: Source, stored: StoredTensor, record: Subclass, tensor: torch.Tensor) -> _Plan | None:
    try:
        return _plan(source, stored, record, tensor)
    except NotJoinableError as error:
        source.report.refuse(
            f"{stored.key} is a {record.type} that cannot be sharded in this way: {error}. Resume with the "
            f"{source.checkpoint.summary.world_size} ranks and the layout that saved it, or leave it out with only=."
        )
        return None


def _plan(source: Source, stored: StoredTensor, record: Subclass, tensor: torch.Tensor) -> _Plan:
    checkpoint, held, shape = source.checkpoint, _held(tensor, stored.key), tuple(local_of(tensor).shape)
    own = SavedShard(source.saved_rank, record)
    shards = [own] if record.body or held == record.held else subclasses.saved_shards(checkpoint, stored.key, own.rank)
    same = own if record.body else next((one for one in shards if one.record.held == held), None)
    form = resized((same or own).record.form, shape)
    assert form is not None
    if same is not None:
        parts = {name: Part(one) for name, one in same.parts(checkpoint).items()}
        return _Plan(form, {**parts, record.body: _body_part(stored, tensor)} if record.body else parts)
    joined = subclasses.joined_parts(checkpoint, shards)
    if shape == record.shape:
        return _Plan(form, {name: Part(one) for name, one in joined.items()})
    if record.rows is None:
        raise NotJoinableError("its class does not show how its inner tensors are cut")
    if held and not subclasses.is_rows(held, record.shape):
        raise NotJoinableError("it can be cut only by rows")
    if not held and not can_flatten(tensor):
        raise NotJoinableError("a rank would get none of it")
    start, count = (held[0].offsets[0], shape[0]) if held else (0, 0)
    parts = {
        name: _cut(one, start, count, record.shape[0]) if name in record.rows else Part(one)
        for name, one in joined.items()
    }
    return _Plan(form, parts)


def _cut(whole: StoredTensor, start: int, count: int, rows: int) -> Part:
    (first, rest), (length, over) = (divmod(number * whole.shape[0], rows) for number in (start, count))
    if rest or over:
        raise NotJoinableError("a shard would end inside one of its blocks")
    box = Box((first, *(0,) * (len(whole.shape) - 1)), (length, *whole.shape[1:]))
    return Part(whole, (ShardBox(box, Box.whole(box.sizes)),) if length else (), box.sizes)
