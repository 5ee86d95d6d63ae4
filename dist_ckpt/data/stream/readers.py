"""Reading one pass over one lane of a source, from its start or from a bookmark."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from dist_ckpt.data.stream.chance import draw, key_of
from dist_ckpt.data.workers import seed_globally
from dist_ckpt.errors import StateMismatchError, UnsupportedStateError, UsageError
from dist_ckpt.state.adapter import is_stateful

END: Any = object()


class Reader(ABC):
    @abstractmethod
    def read(self) -> Any:
        """The next item, or `END`."""

    def bookmark(self) -> Any:
        """What lets a new reader go on from here. None if it must replay the pass."""
        return None


class LaneSource(ABC):
    may_draw = True  # from the global random generators

    @abstractmethod
    def open(self, lane: int, key: int, count: int = 0, bookmark: Any = None) -> Reader:
        """Go on after `count` items. `key` seeds whatever the source draws from the global generators."""

    def describe(self) -> str:
        """What must be the same at a resume, as far as that can be told without reading."""
        return "a function"


class Frozen(bytes):
    """A source's state dict, pickled so that the source cannot change it. Checkpoints hold the dict itself."""

    @staticmethod
    def of(state: Any) -> Frozen:
        try:
            return Frozen(pickle.dumps(state, pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            raise UnsupportedStateError(
                f"The state_dict() of a stream's source cannot be copied: {error!r}. Return plain values from it."
            ) from error

    def thawed(self) -> Any:
        return pickle.loads(self)


class IterableReader(Reader):
    """Seeks if the iterable or its iterator has a state dict, and replays if not."""

    def __init__(self, iterable: Any, key: int, count: int, bookmark: Any) -> None:
        self._key, self._count = key, count if bookmark is not None else 0
        self._stateful: Any = iterable if is_stateful(iterable) else None
        if self._stateful is not None and bookmark is not None:
            self._stateful.load_state_dict(_state_in(bookmark))
        self._items: Iterator[Any] = iter(iterable)
        if self._stateful is None and is_stateful(self._items):
            self._stateful = self._items
            if bookmark is not None:
                self._stateful.load_state_dict(_state_in(bookmark))
        if self._stateful is None:
            self._count = 0
        while self._count < count:
            if self.read() is END:
                raise has_shrunk()

    def read(self) -> Any:
        seed_globally(draw(self._key, self._count))
        self._count += 1
        return next(self._items, END)

    def bookmark(self) -> Any:
        return None if self._stateful is None else Frozen.of(self._stateful.state_dict())


def _state_in(bookmark: Any) -> Any:
    if not isinstance(bookmark, Frozen):
        raise StateMismatchError("A source of the stream is of another kind than the one whose position was saved.")
    return bookmark.thawed()


class FunctionSource(LaneSource):
    """`special(iterable)` may give a source that knows better how to read what the function returned."""

    def __init__(self, function: Callable[[int, int], Any], lanes: int, special: Callable[[Any], Any]) -> None:
        self._function, self._lanes, self._special = function, lanes, special

    def open(self, lane: int, key: int, count: int = 0, bookmark: Any = None) -> Reader:
        key = key_of(key, lane)
        seed_globally(key >> 1)
        iterable = self._function(lane, self._lanes)
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise UsageError(f"A stream's source must return an iterable, but returned {iterable!r:.100}.")
        source: LaneSource | None = self._special(iterable)
        if source is not None:
            return source.open(0, key, count, bookmark)
        return IterableReader(iterable, key, count, bookmark)


def has_shrunk() -> StateMismatchError:
    return StateMismatchError(
        "A source of the stream ends before its saved position. It must give the same items in every job."
    )


def fingerprint(item: Any) -> str:
    """Tells one source's item from another's, in any process. Objects of other types count only as present."""
    digest = xxh3_64()

    def add(value: Any, depth: int) -> None:
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            is_dense = not isinstance(value, torch.Tensor) or value.layout == torch.strided
            add(value.reshape(-1)[:1024].tolist() if is_dense else None, depth)
        elif isinstance(value, Mapping | list | tuple) and depth < 8:
            for part in sorted(value.items(), key=_name) if isinstance(value, Mapping) else value:
                add(part, depth + 1)
        else:
            digest.update(ascii(value).encode() + b"," if type(value) in (str, bytes, int, float, bool) else b"?")

    add(item, 0)
    return digest.hexdigest()


def _name(entry: tuple[Any, Any]) -> str:
    return str(entry[0]) if isinstance(entry[0], str | int) else ""
