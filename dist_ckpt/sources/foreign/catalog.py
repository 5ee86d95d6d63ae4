"""What another tool's files hold, and where each tensor's bytes lie in them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dist_ckpt.errors import CheckpointError, CorruptCheckpointError
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box, Shape, shape_problem, tile
from dist_ckpt.format.tree import Tree


class Part(NamedTuple):
    """A box of a tensor, as it lies in a file."""

    box: Box
    file: str
    offset: int
    strides: Shape = ()  # in elements
    archive_bytes: int = 0  # if set, `offset` leads to a `torch.save` archive, which knows the real place


@dataclass(frozen=True)
class FileTensor:
    """Two that are equal are one tensor under two names."""

    dtype: str
    shape: Shape
    parts: tuple[Part, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that is an error only if the restore wants it."""

    reason: str


@dataclass(frozen=True)
class Encoded:
    """A value of one of torch's types, as our format stores it."""

    tree: Tree


class Size(tuple[int, ...]):
    """A `torch.Size`."""


class Catalog(NamedTuple):
    state: dict[Any, Any]  # as it was saved, with a `FileTensor` for each tensor
    sizes: dict[str, int]  # of the files
    step: int = 0
    world_size: int = 1
    is_flattened: bool = False  # as by DCP, which turns keys into text and drops empty dicts
    has_whole_shapes: bool = True  # False if a shape is only what the parts that were found add up to


def checked_shape(lengths: Sequence[Any]) -> Shape:
    if not isinstance(lengths, list | tuple) or not all(type(length) is int for length in lengths):
        raise ValueError("a shape is not a list of integers")
    if problem := shape_problem(tuple(lengths)):
        raise ValueError(f"a tensor has {problem}")
    return tuple(lengths)


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def span(sizes: Shape, strides: Shape) -> int:
    """How many elements lie from a box's first to its last."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def joined(name: str, dtype: str, shape: Shape, parts: Sequence[Part]) -> FileTensor:
    """`ValueError` unless the parts cover the tensor exactly once."""
    parts = [part for part in parts if part.box.elements]
    boxes = {part.box: [number] for number, part in enumerate(parts)}
    try:
        if len(boxes) < len(parts):
            raise ValueError("a part is stored twice")
        tile(shape, boxes)
    except ValueError as error:
        raise ValueError(f"the stored parts of {name!r} do not make up the tensor, as {error}") from None
    return FileTensor(dtype, shape, tuple(parts))


def path_inside(name: object, listed_in: str) -> str:
    """A file name from an index. Symbolic links are followed, since Hugging Face's cache is made of them."""
    steps = name.split("/") if isinstance(name, str) else [""]
    if any(step in ("", "..") or "\\" in step or "\0" in step or "::" in step for step in steps):
        raise CorruptCheckpointError(f"{listed_in} names the file {name!r}, which is outside its folder.")
    return "/".join(step for step in steps if step != ".")


@contextlib.contextmanager
def parsing(url: str, kind: str) -> Iterator[None]:
    """A file that is not what it should be can make a parser raise anything."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else repr(error)
        raise CorruptCheckpointError(
            f"{url} is cut short, damaged or not {kind}: {cause[:500].rstrip('.')}. Copy or download it again."
        ) from error
