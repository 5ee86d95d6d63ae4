"""What differs between two checkpoints. How they are sharded is no difference."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from dist_ckpt.events import Meter
from dist_ckpt.format.document import checksum
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.keys import (
    GLOBAL_RNG,
    is_chosen,
    is_inner_key,
    is_note_key,
    is_subclass_key,
    is_under,
    join_key,
    owner_of,
    split_key,
    state_key,
)
from dist_ckpt.format.subclass import resized
from dist_ckpt.format.tree import Tree, tag_of, tensor_nodes
from dist_ckpt.run.provenance import config_changes
from dist_ckpt.sources import contents, subclasses
from dist_ckpt.sources.boxes import as_numbers, read_boxes
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.readable import StoredTensor

_LONGEST_TEXT = 60


@dataclass
class Change:
    name: str
    rank: int | None  # set for what differs between the ranks of either checkpoint
    kind: str  # "value", "shape", "dtype" or "elements"
    a: str
    b: str
    differing: int | None = None  # elements whose bits differ
    elements: int | None = None
    max_abs_difference: float | None = None


@dataclass
class Comparison:
    config: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    changed: list[Change] = field(default_factory=list)

    @property
    def identical(self) -> bool:
        return not (self.config or self.only_in_a or self.only_in_b or self.changed)


def compare(a: Checkpoint, b: Checkpoint, only: Collection[str], meter: Meter) -> Comparison:
    """Per-rank state is compared on the ranks that both have."""
    contents.require_names([a, b], only)
    found = Comparison({} if only else config_changes(a.manifest.config or {}, b.manifest.config or {}))
    per_rank = _per_rank_keys(a) | _per_rank_keys(b)
    common_ranks = range(min(a.summary.world_size, b.summary.world_size))
    keys = [_outer_keys(one, only) for one in (a, b)]
    shared_keys = [[key for key in side if key not in per_rank] for side in keys]
    own_keys = [[key for key in side if key in per_rank] for side in keys]
    if any(own_keys):
        a.fetch_receipts(common_ranks)
        b.fetch_receipts(common_ranks)
    pairs: list[tuple[Change, StoredTensor, StoredTensor]] = []
    for rank in (None, *common_ranks):
        chosen = shared_keys if rank is None else own_keys
        first, second = _named(a, chosen[0], rank, only), _named(b, chosen[1], rank, only)
        found.only_in_a += first.keys() - second.keys()
        found.only_in_b += second.keys() - first.keys()
        for name in first.keys() & second.keys():
            one, other = first[name], second[name]
            if isinstance(one, StoredTensor) and isinstance(other, StoredTensor):
                kind = "shape" if one.shape != other.shape else "dtype" if one.dtype != other.dtype else "elements"
                if kind == "elements":
                    pairs.append((Change(name, rank, kind, _text(one), _text(other)), one, other))
                    continue
            elif not isinstance(one, StoredTensor) and not isinstance(other, StoredTensor) and _same(one, other):
                continue
            else:
                kind = "value"
            found.changed.append(Change(name, rank, kind, _text(one), _text(other)))
    found.changed += _compare_elements(a, b, sorted(pairs, key=lambda pair: pair[0].name), meter)
    found.changed.sort(key=lambda change: (change.name, change.rank or 0))
    found.only_in_a, found.only_in_b = sorted(set(found.only_in_a)), sorted(set(found.only_in_b))
    return found


def _per_rank_keys(checkpoint: Checkpoint) -> set[str]:
    stored = checkpoint.contents
    tensors = set(stored.per_rank_tensors)
    for name in filter(is_subclass_key, checkpoint.value_keys()):
        record = subclasses.packed_record(checkpoint, key := split_key(name)[0])
        if record is not None and record.boxes is None:  # shards differ between ranks, but make up one tensor
            parts = (node["key"] in stored.per_rank_tensors for node in record.parts.values())
            tensors.update([key] if name in stored.per_rank_values or any(parts) else [])
    referring = (key for key, tree in stored.values.items() if any(n["key"] in tensors for n in tensor_nodes(tree)))
    return {*tensors, *stored.per_rank_values, *referring}


def _outer_keys(checkpoint: Checkpoint, only: Collection[str]) -> list[str]:
    """Values, and the tensors that are not inside a value."""
    values = [key for key in checkpoint.value_keys() if not (is_note_key(key) or is_inner_key(key))]
    inner = {
        node["key"]
        for key in values
        for rank in set(checkpoint.value_sources(key) or [0]) - {-1}
        for node in tensor_nodes(checkpoint.value(key, rank))
        if is_under(node["key"], key)
    }
    keys = [*values, *(key for key in checkpoint.tensor_keys() if not (key in inner or is_inner_key(key)))]
    return [key for key in keys if is_chosen(key, only or None) or any(is_under(name, key) for name in only)]


def _named(
    checkpoint: Checkpoint, keys: Iterable[str], rank: int | None, only: Collection[str]
) -> dict[str, StoredTensor | Tree]:
    named: dict[str, StoredTensor | Tree] = {}
    for key in keys:
        if not contents.is_value(checkpoint, key):
            named.update(_tensor(checkpoint, key, key, rank))
            continue
        for path, leaf in contents.leaves(_what_counts(checkpoint, key, checkpoint.value(key, rank))):
            name = functools.reduce(join_key, path, key)
            named.update(_tensor(checkpoint, name, leaf["key"], rank) if tag_of(leaf) == "tensor" else {name: leaf})
    return {name: leaf for name, leaf in named.items() if is_chosen(name, only or None)}


def _tensor(checkpoint: Checkpoint, name: str, key: str, rank: int | None) -> dict[str, StoredTensor | Tree]:
    """A packed subclass counts as its class, its context and its inner tensors."""
    record, parts = subclasses.packed_record(checkpoint, key, rank), subclasses.data_of(checkpoint, key, rank)
    if record is None or parts is None:
        return {name: checkpoint.tensor(key, rank)}
    shards = subclasses.saved_shards(checkpoint, key, rank)
    forms = [form for one in shards if (form := resized(one.record.form, record.shape))]
    contexts = [[leaf for _, leaf in contents.leaves(form.context)] for form in forms]
    distinct = dict.fromkeys(", ".join(map(contents.value_text, context)) for context in contexts)
    described = f"{record.type} {record.dtype}{list(record.shape)} {' | '.join(distinct)}"
    return {name: described, **{join_key(name, part): one for part, one in parts.items()}}


def _what_counts(checkpoint: Checkpoint, key: str, tree: Tree) -> Tree:
    owner = owner_of(key, checkpoint.contents.objects)
    kind = checkpoint.contents.objects[owner].kind if owner in checkpoint.contents.objects else None
    if kind == "optimizer" and key.startswith(state_key(owner, "")) and isinstance(tree, dict):
        return tree.get("state")
    if kind == "optimizer" and isinstance(tree, dict):  # earlier versions did not record it
        return {name: child for name, child in tree.items() if name != "frozen"}
    if kind == "generator" or is_under(key, GLOBAL_RNG):  # its parts mean nothing alone
        return tree if any(tensor_nodes(tree)) else f"random state {checksum(msgspec.json.encode(tree))[:12]}"
    if kind == "data" and isinstance(tree, dict):
        return {name: child for name, child in tree.items() if name != "dp_size"}
    return tree


def _same(one: Tree, other: Tree) -> bool:
    return msgspec.json.encode(one) == msgspec.json.encode(other)  # tells 1 from 1.0 and from True


def _text(leaf: StoredTensor | Tree) -> str:
    text = f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, StoredTensor) else contents.value_text(leaf)
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."


def _compare_elements(
    a: Checkpoint, b: Checkpoint, pairs: list[tuple[Change, StoredTensor, StoredTensor]], meter: Meter
) -> list[Change]:
    boxes = zip(read_boxes(a, (pair[1] for pair in pairs)), read_boxes(b, (pair[2] for pair in pairs)), strict=True)
    with meter("Comparing", sum(pair[1].size for pair in pairs)) as progress:
        for (index, tensor, first), (_, _, second) in boxes:
            progress(len(first))
            if np.array_equal(first, second):
                continue
            change, width = pairs[index][0], ITEM_SIZES[tensor.dtype]
            words = [data.view(f"u{min(width, 8)}").reshape(len(data) // width, -1) for data in (first, second)]
            unequal = (words[0] != words[1]).any(axis=1)
            change.differing = (change.differing or 0) + int(np.count_nonzero(unequal))
            change.elements = math.prod(tensor.shape)
            one, other = as_numbers(first, tensor.dtype), as_numbers(second, tensor.dtype)
            if one is not None and other is not None:
                wide = np.result_type(one.dtype, np.float64)
                with np.errstate(all="ignore"):
                    gaps = np.abs(one[unequal].astype(wide) - other[unequal].astype(wide))
                    change.max_abs_difference = float(np.maximum(gaps.max(), change.max_abs_difference or 0.0))
    return [change for change, _, _ in pairs if change.differing]
