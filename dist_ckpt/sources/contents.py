"""What a checkpoint holds, by the names its owner would use."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec

from dist_ckpt.errors import CorruptCheckpointError, UsageError, some
from dist_ckpt.format.keys import is_note_key, is_under, path_of, split_key
from dist_ckpt.format.stream import POSITIONS, STREAM_TYPE, is_stream_state, lane_key
from dist_ckpt.format.tree import TAG, Tree, decode_float, tag_of, tensor_nodes
from dist_ckpt.sources.readable import Readable

Path = tuple[str, ...]

_SEQUENCES = ("tuple", "size", "set", "frozenset", "deque")
MAPPING_TAGS = ("dict", "ordered_dict", "counter", "defaultdict")


def require_names(checkpoints: Sequence[Readable], only: Collection[str]) -> None:
    keys = [key for one in checkpoints for key in (*one.contents.objects, *one.tensor_keys(), *one.value_keys())]
    for name in only:
        if not any(is_under(key, name) for key in keys):
            present = some(dict.fromkeys(path_of(key)[0] for key in keys if not is_note_key(key)), 20)
            raise UsageError(f"There is nothing named {name!r} in {checkpoints[0].url}. It has: {present}.")


def module_entries(checkpoint: Readable, module: str) -> dict[str, str]:
    """The names in a module's state dict, with their keys. A tied weight is a value that names another's key."""
    keys = (*checkpoint.tensor_keys(), *checkpoint.value_keys())
    return {split_key(key)[1]: key for key in keys if split_key(key)[0] == module and not is_note_key(key)}


def object_tree(checkpoint: Readable, key: str, rank: int | None = None) -> Tree:
    """The value of an object that is neither a module nor an optimizer. A stream's has the lanes of all ranks."""
    tree, entry = checkpoint.value(key, rank), checkpoint.contents.objects[key]
    if (entry.kind, entry.type) != ("data", STREAM_TYPE) or not is_stream_state(tree):
        return tree
    keys = {str(lane): lane_key(key, lane) for lane in range(tree["lanes"])}
    return {**tree, POSITIONS: {lane: checkpoint.value(one) for lane, one in keys.items() if is_value(checkpoint, one)}}


def is_tensor(checkpoint: Readable, key: str) -> bool:
    return key in checkpoint.contents.tensors or key in checkpoint.contents.per_rank_tensors


def is_value(checkpoint: Readable, key: str) -> bool:
    return key in checkpoint.contents.values or key in checkpoint.contents.per_rank_values


def leaves(tree: Tree) -> list[tuple[Path, Tree]]:
    """The tensor nodes and plain values in a tree. A sequence of numbers is one value."""
    with well_formed():
        return list(_leaves(tree, ()))


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, struct.error) as error:
        raise CorruptCheckpointError(f"A stored value is malformed: {error!r}.") from error


def _leaves(tree: Tree, path: Path) -> Iterator[tuple[Path, Tree]]:
    tag = tag_of(tree)
    children: list[tuple[Any, Tree]] = []
    if isinstance(tree, list) or tag in _SEQUENCES:
        items = tree if tag is None else tree["items"]
        children = list(enumerate(items)) if any(isinstance(item, dict | list) for item in items) else []
    elif tag in MAPPING_TAGS:
        children = [(name if isinstance(name, str) else value_text(name), child) for name, child in tree["items"]]
    elif tag in ("user", "namespace", "simple_namespace"):
        yield from _leaves(tree["value"], path)
        return
    elif isinstance(tree, dict) and tag != "tensor" and (tag is None or any(tensor_nodes(tree))):
        children = [(name, child) for name, child in tree.items() if name != TAG]
    if len({str(name) for name, _ in children}) < len(children):  # such as the keys 1 and "1"
        children = [(f"{name}#{index}", child) for index, (name, child) in enumerate(children)]
    for name, child in children:
        yield from _leaves(child, (*path, str(name)))
    if not children:
        yield path, tree


@well_formed()
def value_text(tree: Tree) -> str:
    tag = tag_of(tree)
    if tag == "float":
        return str(decode_float(tree))
    if tag == "tuple":
        return f"({', '.join(map(value_text, tree['items']))})"
    return msgspec.json.encode(tree).decode()
