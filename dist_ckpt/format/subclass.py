"""The record that says how a tensor subclass is put together from ordinary tensors."""

from __future__ import annotations

from typing import Any

import msgspec

from dist_ckpt.format.layout import Box, Shape
from dist_ckpt.format.tree import Tree


class Form(msgspec.Struct, frozen=True):
    """What `__tensor_unflatten__` needs besides the data."""

    module: str
    type: str
    shape: Shape
    strides: Shape
    context: Tree
    inner: dict[str, Form | None]  # None for an ordinary tensor


class Subclass(msgspec.Struct, frozen=True, omit_defaults=True):
    """One rank's record. It stands beside the tensor's own key."""

    type: str
    shape: Shape  # of the global tensor
    dtype: str
    form: Form | None = None  # None for a class that lists its chunks as DCP asks
    parts: dict[str, dict[str, Any]] = {}  # the inner tensors' nodes, by their dotted names
    body: str | None = None  # the inner tensor that has the very values, and is stored under the tensor's own key
    boxes: tuple[tuple[Shape, Shape], ...] | None = None  # of this rank's shard, if it is a DTensor's
    rows: tuple[str, ...] | None = None  # the parts that are cut along with the rows; None if that is unknown

    @property
    def is_packed(self) -> bool:
        return self.form is not None and self.body is None

    @property
    def held(self) -> tuple[Box, ...]:
        return (Box.whole(self.shape),) if self.boxes is None else tuple(Box(*box) for box in self.boxes)


def resized(form: Form | None, shape: Shape) -> Form | None:
    """The form of a shard with other rows. A context that repeats the shape gets the new one."""
    if form is None or form.shape == shape:
        return form
    old = list(form.shape)

    def follow(tree: Tree) -> Tree:
        if isinstance(tree, list):
            return list(shape) if tree == old else [follow(child) for child in tree]
        return {name: follow(child) for name, child in tree.items()} if isinstance(tree, dict) else tree

    inner = {name: resized(one, shape) if one and one.shape == form.shape else one for name, one in form.inner.items()}
    return msgspec.structs.replace(form, shape=shape, context=follow(form.context), inner=inner)
