"""Stored tensor subclasses: their records, and their inner tensors joined across the ranks that saved them."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import msgspec

from dist_ckpt.errors import CorruptCheckpointError
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.keys import subclass_key
from dist_ckpt.format.layout import Box, Grid, Shape, shape_problem
from dist_ckpt.format.subclass import Subclass, resized
from dist_ckpt.sources.readable import Readable, StoredTensor


class SavedShard(NamedTuple):
    rank: int | None
    record: Subclass

    def parts(self, checkpoint: Readable) -> dict[str, StoredTensor]:
        return {name: checkpoint.tensor(node["key"], self.rank) for name, node in self.record.parts.items()}


class NotJoinableError(Exception):
    """Says why the shards do not make up one tensor that can be cut anew."""


def record_of(checkpoint: Readable, key: str, rank: int | None = None) -> Subclass | None:
    """None for an ordinary tensor. A sharded one has a record if any rank's shard was of a subclass."""
    name = subclass_key(key)
    sources = checkpoint.value_sources(name)
    if sources is None and name not in checkpoint.contents.values:
        return None
    try:
        record = msgspec.convert(checkpoint.value(name, rank), Subclass)
        if record.dtype not in ITEM_SIZES or shape_problem(record.shape):
            raise ValueError("its dtype or shape is impossible")
        if not all(isinstance(node.get("key"), str) for node in record.parts.values()):
            raise ValueError("an inner tensor has no key")
    except (msgspec.ValidationError, ValueError) as error:
        raise CorruptCheckpointError(f"The stored value {name!r} is malformed: {error}.") from None
    if record.boxes is None and sources and rank is not None and rank < len(sources) and sources[rank] < 0:
        own = checkpoint.tensor_sources(key)
        return None if own and own[rank] >= 0 else record
    return record


def packed_record(checkpoint: Readable, key: str, rank: int | None = None) -> Subclass | None:
    """The record, if what is stored under the tensor's own key is only a stand-in."""
    record = record_of(checkpoint, key, rank)
    return record if record is not None and record.is_packed else None


def saved_shards(checkpoint: Readable, key: str, rank: int | None) -> list[SavedShard]:
    """One of each set of replicas, in the order of their boxes."""
    record, sources = record_of(checkpoint, key, rank), checkpoint.value_sources(subclass_key(key))
    assert record is not None
    if record.boxes is None or sources is None:
        return [SavedShard(rank, record)]
    found: dict[tuple[Box, ...], SavedShard] = {}
    for holder in sorted(set(sources) - {-1}):
        if (one := record_of(checkpoint, key, holder)) and one.held:
            found.setdefault(one.held, SavedShard(holder, one))
    return [found[boxes] for boxes in sorted(found)]


def joined_parts(checkpoint: Readable, shards: list[SavedShard]) -> dict[str, StoredTensor]:
    """The inner tensors that the subclass would have if it were not sharded."""
    if not shards or sum(box.elements for one in shards for box in one.record.held) != _elements(shards[0].record):
        raise NotJoinableError("only some ranks' shards were of that class")
    first, parts = shards[0].record, [one.parts(checkpoint) for one in shards]
    if len(shards) == 1:
        return parts[0]
    if not all(is_rows(one.record.held, first.shape) for one in shards):
        raise NotJoinableError("it was not sharded by rows alone")
    if first.rows is None or any(one.record.rows != first.rows for one in shards):
        raise NotJoinableError("its class does not show how its inner tensors are cut")
    forms = [resized(one.record.form, first.shape) for one in shards]
    if any(form != forms[0] for form in forms) or any(one.keys() != parts[0].keys() for one in parts):
        raise NotJoinableError("its shards have settings of their own")
    joined = {}
    for name, part in parts[0].items():
        copies = [one[name] for one in parts]
        if name in first.rows:
            joined[name] = _stacked(name, copies, [one.record.held[0].sizes[0] for one in shards])
        elif any((one.key, one.owners) != (part.key, part.owners) for one in copies):  # equal ones are stored once
            raise NotJoinableError(f"each shard has its own {name}")
        else:
            joined[name] = part
    return joined


def data_of(checkpoint: Readable, key: str, rank: int | None = None) -> dict[str, StoredTensor] | None:
    """A packed subclass's inner tensors, by name, for a reader without its class. None for any other tensor.

    Shards that cannot be joined are given apart, under their ranks' numbers.
    """
    if packed_record(checkpoint, key, rank) is None:
        return None
    shards = saved_shards(checkpoint, key, rank)
    try:
        return joined_parts(checkpoint, shards)
    except NotJoinableError:
        apart = {f"rank{one.rank}.{name}": part for one in shards for name, part in one.parts(checkpoint).items()}
        rest = checkpoint.tensor(key, rank)
        return {**apart, "plain": rest} if rest.size else apart


def is_rows(boxes: tuple[Box, ...], shape: Shape) -> bool:
    return len(boxes) == 1 and bool(shape) and boxes[0].sizes[1:] == shape[1:]


def _elements(record: Subclass) -> int:
    return Box.whole(record.shape).elements


def _stacked(name: str, parts: list[StoredTensor], rows: list[int]) -> StoredTensor:
    first = parts[0]
    for part, count in zip(parts, rows, strict=True):
        is_alike = (part.key, part.dtype, part.shape[1:]) == (first.key, first.dtype, first.shape[1:])
        if not (is_alike and part.shape and part.grid.count == 1 and part.shape[0] * rows[0] == first.shape[0] * count):
            raise NotJoinableError(f"its shards' {name} have blocks of different sizes")
    *starts, end = itertools.accumulate((part.shape[0] for part in parts), initial=0)
    shape = (end, *first.shape[1:])
    boxes = [Box((start, *(0,) * (len(shape) - 1)), part.shape) for start, part in zip(starts, parts, strict=True)]
    owners = [part.owners[0] for part in parts]
    return StoredTensor(first.key, first.dtype, shape, Grid.covering(shape, boxes), owners, is_stacked=True)
