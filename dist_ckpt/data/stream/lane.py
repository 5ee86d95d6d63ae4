"""One lane: its sources are shuffled, mixed, transformed and packed.

A position holds no data. It says where each source's shuffle window began and how much of it has been used, and a
resume reads that window again. So a position is small whatever the buffer's size and whatever the items are.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from dist_ckpt.data.stream.chance import draw, key_of, permutation
from dist_ckpt.data.stream.readers import END, LaneSource, Reader, fingerprint, has_shrunk
from dist_ckpt.data.workers import seed_globally
from dist_ckpt.errors import UsageError


class SourcePosition(NamedTuple):
    passes: int = 0  # that have been completed
    start: int = 0  # how many items of this pass lie before the window
    used: int = 0  # of the window's items
    bookmark: Any = None  # of the window's start
    first: str | None = None  # the fingerprint of the lane's very first item


class LanePosition(NamedTuple):
    items: int  # that have been used up
    tokens: int  # that have been packed of the next item
    packing: int  # the source of that item, which other weights would not draw again
    sources: tuple[SourcePosition, ...]


@dataclass(frozen=True)
class Recipe:
    """What all lanes have in common."""

    sources: list[LaneSource]
    weights: list[float]
    lanes: int
    seed: int
    window: int
    transform: Callable[[Any], Any] | None
    pack_to: int | None

    def open(self, source: int, lane: int, at: SourcePosition) -> Reader:
        return self.sources[source].open(lane, key_of("read", self.seed, source, at.passes), at.start, at.bookmark)


class _Shuffler:
    """Gives out one window in a random order, while it reads the next into the room that this frees."""

    def __init__(self, recipe: Recipe, source: int, lane: int, at: SourcePosition) -> None:
        self._recipe, self._source, self._lane = recipe, source, lane
        self.passes, self._start, self._used, self._bookmark, self._first = at
        self._open()
        self._fill()
        if self._used > len(self._window):
            raise has_shrunk()
        for index in range(self._used):
            self._release(index)

    def position(self) -> SourcePosition:
        return SourcePosition(self.passes, self._start, self._used, self._bookmark, self._first)

    def peek(self) -> Any:
        while self._used == len(self._window):
            self._start, self._used = self._start + len(self._window), 0
            self._bookmark = self._next_bookmark
            self._fill()
            if not self._window:
                self.passes, self._start, self._bookmark = self.passes + 1, 0, None
                self._open()
                self._fill()
        return self._window[self._used]

    def advance(self) -> None:
        self._release(self._used)
        self._used += 1

    def _release(self, index: int) -> None:
        self._window[index] = None
        if self._recipe.window > 1:
            self._read_ahead()

    def _open(self) -> None:
        self._reader: Reader | None = self._recipe.open(self._source, self._lane, self.position())
        self._ahead: list[Any] = []

    def _read_ahead(self) -> None:
        if self._reader is not None:
            if (item := self._reader.read()) is END:
                self._reader = None
            else:
                self._ahead.append(item)

    def _fill(self) -> None:
        while self._reader is not None and len(self._ahead) < self._recipe.window:
            self._read_ahead()
        items, self._ahead = self._ahead, []
        self._next_bookmark = self._reader.bookmark() if self._reader else None
        if not (items or self._start):
            raise self._empty()
        if self._first is None:
            self._first = fingerprint(items[0])
        if len(items) > 1:
            key = key_of("shuffle", self._recipe.seed, self._source, self._lane, self.passes, self._start)
            items = [items[index] for index in permutation(key, len(items))]
        self._window: list[Any] = items

    def _empty(self) -> UsageError:
        which = f"Lane {self._lane} of {self._recipe.lanes} has no items"
        which += f" in source {self._source}" if len(self._recipe.sources) > 1 else ""
        if self.passes:
            return UsageError(f"{which} in its next pass. The function must return a new iterable at every call.")
        return UsageError(f"{which}. Every lane needs at least one: pass a smaller lanes=, or give it more data.")


class Lane:
    def __init__(self, recipe: Recipe, lane: int, at: LanePosition) -> None:
        self._recipe, self._lane, self._saved = recipe, lane, at.sources
        self._items, self._tokens, self._chosen = at.items, at.tokens, at.packing
        self._shufflers = {
            source: _Shuffler(recipe, source, lane, at.sources[source])
            for source, weight in enumerate(recipe.weights)
            if weight or (at.tokens and source == at.packing)
        }
        self._choices = [source for source, weight in enumerate(recipe.weights) if weight]
        sums = list(itertools.accumulate(filter(None, recipe.weights)))
        self._bounds = [int(part / sums[-1] * 2**63) for part in sums[:-1]]
        self._mix_key, self._transform_key = (key_of(use, recipe.seed, lane) for use in ("mix", "transform"))
        self._current: np.ndarray | None = None  # the tokens of the item that is being packed

    def position(self) -> LanePosition:
        sources = list(self._saved)
        for source, shuffler in self._shufflers.items():
            sources[source] = shuffler.position()
        return LanePosition(self._items, self._tokens, self._chosen if self._tokens else 0, tuple(sources))

    def take(self) -> Any:
        if self._recipe.pack_to:
            return self._row(self._recipe.pack_to)
        item = self._peek()
        self._advance()
        return item

    def _peek(self) -> Any:
        if not self._tokens:
            choice = bisect.bisect(self._bounds, draw(self._mix_key, self._items)) if self._bounds else 0
            self._chosen = self._choices[choice]
        item = self._shufflers[self._chosen].peek()
        if self._recipe.transform is None:
            return item
        if type(item) in (dict, list):  # a transform that changes it in place must not change the next pass
            item = item.copy()
        seed_globally(draw(self._transform_key, self._items))
        try:
            return self._recipe.transform(item)
        except StopIteration as error:  # it would pass for the end of the stream
            raise RuntimeError("The stream's transform raised StopIteration.") from error

    def _advance(self) -> None:
        self._shufflers[self._chosen].advance()
        self._items += 1

    def _row(self, length: int) -> torch.Tensor:
        row, filled = np.empty(length, np.int64), 0
        barren_since: list[int] | None = None
        while filled < length:
            if self._current is None:
                self._current = _tokens_of(self._peek())
            part = self._current[self._tokens : self._tokens + length - filled]
            count = len(part)
            row[filled : filled + count] = part
            filled += count
            self._tokens += count
            if self._tokens >= len(self._current):
                self._current, self._tokens = None, 0
                self._advance()
            barren_since = None if count else self._require_tokens(barren_since)
        return torch.from_numpy(row)

    def _require_tokens(self, since: list[int] | None) -> list[int]:
        """`since` are the sources' passes when the run of empty items began."""
        passes = [self._shufflers[source].passes for source in self._choices]
        if since and all(now > then + 1 for now, then in zip(passes, since, strict=True)):
            raise UsageError(f"Lane {self._lane} has no tokens, since all its items are empty. Check the transform.")
        return since or passes


def _tokens_of(item: Any) -> np.ndarray:
    try:
        tokens = np.frombuffer(item, np.uint8) if isinstance(item, bytes) else np.asarray(item)
    except (ValueError, TypeError, RuntimeError):
        tokens = np.asarray(None)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise UsageError(
            f"With pack_to, each item must be a flat sequence of token ids, but one is {item!r:.100}. "
            'Pass a transform that returns the ids, such as lambda row: row["input_ids"].'
        )
    return tokens
