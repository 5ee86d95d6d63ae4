"""What a tensor subclass's inner tensors mean. No protocol tells, so the class is tried on stand-ins."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch

from dist_ckpt.errors import CheckpointError, UnsupportedStateError
from dist_ckpt.format.layout import Shape
from dist_ckpt.format.subclass import Form, resized
from dist_ckpt.format.tree import Tree
from dist_ckpt.state.flattening import Flat, can_flatten, flatten, local_of, unflatten

_Parts = tuple[tuple[str, Shape, torch.dtype], ...]


def body_of(local: torch.Tensor, flat: Flat) -> str | None:
    """The inner tensor that has the very values of the outer one, as a float8 training weight has."""
    alike = [name for name, part in flat.parts.items() if (part.shape, part.dtype) == (local.shape, local.dtype)]
    # A number in the context may be a scale that is 1 for now, and a second large tensor may be state.
    if len(alike) != 1 or any(True for _ in _numbers(flat.form.context)):
        return None
    others_are_single = all(name in alike or not part.dim() for name, part in flat.parts.items())
    return alike[0] if others_are_single and _shows_body(*_described(flat), alike[0]) else None


def is_optional(flat: Flat, name: str) -> bool:
    """Whether the class does without this inner tensor, as it does without a cache."""
    inner = {other: form for other, form in flat.form.inner.items() if other != name}
    with contextlib.suppress(CheckpointError):
        return name not in flatten(unflatten(msgspec.structs.replace(flat.form, inner=inner), flat.parts, ""), "").parts
    return False


def plain_values(tensor: torch.Tensor, key: str) -> torch.Tensor:
    """The ordinary tensor that holds a tensor's values, for those who can keep nothing else of it."""
    if not can_flatten(tensor):
        return tensor
    flat = flatten(local_of(tensor), key)
    if body := body_of(local_of(tensor), flat):
        return flat.parts[body]
    raise UnsupportedStateError(
        f"{key} is a {flat.form.type}, which only a Checkpointer can save and restore. Use one."
    )


def row_parts(flat: Flat) -> tuple[str, ...] | None:
    """The inner tensors that are cut along with the rows, if all the others are the same for any rows."""
    return _row_parts(*_described(flat))


def _described(flat: Flat) -> tuple[bytes, _Parts]:
    parts = tuple((name, tuple(part.shape), part.dtype) for name, part in flat.parts.items())
    return msgspec.json.encode(flat.form), parts


@functools.lru_cache(maxsize=1024)
def _shows_body(encoded: bytes, parts: _Parts, body: str) -> bool:
    form = msgspec.json.decode(encoded, type=Form)
    small = (2,) * len(form.shape)
    with contextlib.suppress(Exception), torch.no_grad():
        tensors = {name: torch.full((2,) * len(shape), 3, device="cpu").to(dtype) for name, shape, dtype in parts}
        values = torch.arange(5, 5 + math.prod(small), device="cpu").view(small).to(tensors[body].dtype)
        sample = resized(form, small)
        assert sample is not None
        seen = unflatten(msgspec.structs.replace(sample, strides=values.stride()), {**tensors, body: values}, "") + 0
        return type(seen) is torch.Tensor and torch.equal(seen, values)
    return False


@functools.lru_cache(maxsize=1024)
def _row_parts(encoded: bytes, parts: _Parts) -> tuple[str, ...] | None:
    form = msgspec.json.decode(encoded, type=Form)
    if not form.shape or not form.shape[0]:
        return None
    whole = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape, dtype in parts}
    for cut in _cuts(form.shape[0]):
        with contextlib.suppress(Exception), torch.no_grad():
            return _compare(Flat(form, whole), flatten(cut(unflatten(form, whole, "")), ""))
    return _evident_rows(form, parts)


def _evident_rows(form: Form, parts: _Parts) -> tuple[str, ...] | None:
    """For a class that cannot cut itself, what is plain to see: a row for each row, and single numbers."""
    count, *others = form.shape
    rest = resized(form, (0, *others))
    if rest is None or ({count, math.prod(form.shape)} - set(others)).intersection(_numbers(rest.context)):
        return None  # the context may count the rows
    rows = [
        n for n, shape, _ in parts if shape[:1] == (count,) and (len(shape) == len(form.shape) or count not in others)
    ]
    return tuple(rows) if rows and all(name in rows or not shape for name, shape, _ in parts) else None


def _cuts(rows: int) -> Iterator[Callable[[Any], Any]]:
    """Ways to take the second of several equal runs of rows. A class may offer only one, and only between blocks."""
    for count in (*(count for count in range(2, min(rows, 64)) if rows % count == 0), *([rows] if rows > 1 else [])):
        yield functools.partial(lambda size, tensor: tensor[size : 2 * size], rows // count)
        yield functools.partial(lambda size, tensor: torch.split(tensor, size)[1], rows // count)


def _compare(whole: Flat, second: Flat) -> tuple[str, ...] | None:
    expected = resized(whole.form, second.form.shape)
    if expected is None or list(_numbers(expected.context)) != list(_numbers(second.form.context)):
        return None
    count, rows = whole.form.shape[0] // second.form.shape[0], []
    for name, part in whole.parts.items():
        piece = second.parts[name]
        if piece.shape == part.shape:
            continue
        is_cut = (piece.shape[0] * count, *piece.shape[1:]) == part.shape
        # A flat part could be packed in any order, unless the piece is a view of its second run.
        if not (is_cut and (part.shape[0] == whole.form.shape[0] or piece.storage_offset() == piece.numel())):
            return None
        rows.append(name)
    return tuple(rows) or None


def _numbers(tree: Tree) -> Iterator[float]:
    if type(tree) in (int, float):
        yield tree
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _numbers(child)
