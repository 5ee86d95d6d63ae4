"""Another tool's values, as our format would have stored them."""

from __future__ import annotations

import base64
import copy
from collections.abc import Container, Iterator, Mapping
from typing import Any

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.tree import TAG, Tree
from dist_ckpt.sources.foreign.catalog import Encoded, FileTensor, Size, Unreadable
from dist_ckpt.sources.foreign.checkpoint import ForeignCheckpoint
from dist_ckpt.state.encode import Encoder


class ForeignEncoder(Encoder):
    """Adds each tensor that it meets to the checkpoint. One with several names is added under the first."""

    def __init__(self, checkpoint: ForeignCheckpoint, objects: Mapping[int, str] | None = None) -> None:
        super().__init__(self._refuse, objects)
        self._checkpoint = checkpoint
        self._keys: dict[FileTensor, str] = {}

    def encode(self, value: Any, key: str) -> Tree:
        if isinstance(value, FileTensor):
            first = self._keys.setdefault(value, key) if value.parts else key
            self._checkpoint.add_tensor(first, value)
            return {TAG: "tensor", "key": first}
        if isinstance(value, Unreadable):
            raise UnsupportedStateError(f"{key} cannot be loaded. {value.reason}")
        if isinstance(value, Size):
            return {TAG: "size", "items": list(value)}
        return value.tree if isinstance(value, Encoded) else super().encode(value, key)

    def _blob(self, data: bytes | bytearray, key: str) -> Tree:
        return base64.b64encode(data).decode()

    @staticmethod
    def _refuse(tensor: object, key: str) -> Tree:
        raise AssertionError("another tool's values hold no live tensors")


def unflattened_like(saved: Any, live: Any, kept: Container[int]) -> Any:
    """DCP stores every key as text, forgets a dict's class and drops empty dicts. The live value shows them.

    The values whose ids are `kept` belong to other objects, and stay as they are.
    """
    if id(saved) in kept:
        return saved
    if isinstance(saved, list) and isinstance(live, list):
        dropped = live[len(saved) :] if all(map(is_hollow, live[len(saved) :])) else []
        return [
            *(unflattened_like(*pair, kept) for pair in zip(saved, live, strict=False)),
            *saved[len(live) :],
            *copy.deepcopy(dropped),
        ]
    if not (isinstance(saved, dict) and isinstance(live, dict)):
        return saved
    keys, is_numbered = {str(key): key for key in live}, bool(live) and all(type(key) is int for key in live)
    made = type(live)() if type(live).__module__ == "collections" else {}
    if hasattr(live, "default_factory"):
        made.default_factory = live.default_factory  # type: ignore[attr-defined]
    for text, value in saved.items():
        key = keys.get(text, int(text) if is_numbered and str(text).removeprefix("-").isdecimal() else text)
        made[key] = unflattened_like(value, live.get(key), kept)
    for key, value in live.items():
        if key not in made and is_hollow(value):
            made[key] = copy.deepcopy(value)
    return made


def is_hollow(value: Any) -> bool:
    """Whether it is made of empty dicts only."""
    if isinstance(value, list):
        return bool(value) and all(map(is_hollow, value))
    return isinstance(value, dict) and all(map(is_hollow, value.values()))


def tensors_in(value: Any) -> Iterator[FileTensor]:
    if isinstance(value, FileTensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(child)
