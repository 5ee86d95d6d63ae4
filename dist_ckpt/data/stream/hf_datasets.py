"""The streams of `datasets` as sources. The package is never imported, and its own state dict is not used.

Such a stream is a chain of steps, such as `map`, around a leaf that reads files. A lane runs the chain over one small
piece of its data at a time, so a position is a piece and a count of the items that came out of it.
"""

from __future__ import annotations

import copy
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from dist_ckpt.data.stream.chance import draw, key_of
from dist_ckpt.data.stream.files import Piece, files_of
from dist_ckpt.data.stream.readers import END, IterableReader, LaneSource, Reader, has_shrunk
from dist_ckpt.data.workers import seed_globally
from dist_ckpt.errors import UsageError
from dist_ckpt.events import log
from dist_ckpt.state.loaders.kinds import is_datasets_stream

_LEAVES = ("ExamplesIterable", "ArrowExamplesIterable")
_ROW_BY_ROW = (
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
)
_ROWS_DECODED_AT_ONCE = 64
_REFUSED = {
    "BufferShuffledExamplesIterable": "has been shuffled with .shuffle(), whose buffer `datasets` cannot save. "
    "Remove that call, and pass shuffle_buffer= to ElasticStream.",
    "RandomlyCyclingMultiSourcesExamplesIterable": "mixes several streams at random. "
    "Pass them to ElasticStream as a list, with weights=.",
}


def _steps(step: Any) -> list[Any]:
    """From the outermost to the leaves."""
    inner = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return [step, *(one for child in inner for one in _steps(child))]


def _refusal(dataset: Any) -> str | None:
    """Why the ranks might not see one and the same stream."""
    if dataset._distributed:
        return "has been split with split_dataset_by_node. Pass the whole stream: the lanes divide it among the ranks."
    names = (type(step).__name__ for step in _steps(dataset._ex_iterable))
    return next((_REFUSED[name] for name in names if name in _REFUSED), None)


def _obstacle(dataset: Any) -> str | None:
    """What would give other items if the stream were run piece by piece."""
    for step in _steps(dataset._ex_iterable):
        name = type(step).__name__
        if hasattr(step, "ex_iterables"):
            return "a join of several streams"
        if name not in (*_LEAVES, *_ROW_BY_ROW):
            return name.removesuffix("Iterable").removesuffix("Examples").lower()
        if getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False):
            return "add_column, with_indices or drop_last_batch"
        if getattr(step, "is_batch_accumulate_arrow_table_function", False):
            return "batching by a column"
    return None


def _file_names(leaf: Any) -> list[str]:
    arguments = getattr(leaf, "kwargs", {})
    files = arguments.get("base_files") or arguments.get("files") or []
    return [os.path.basename(name) for name in files if isinstance(name, str)]


def source_of(dataset: Any, lanes: int) -> LaneSource:
    if refusal := _refusal(dataset):
        raise UsageError(f"This `datasets` stream {refusal}")
    if obstacle := _obstacle(dataset):
        log.warning(
            "This `datasets` stream uses %s, so it cannot be cut into lanes. Every lane reads all of it, and a resume "
            "replays it. That is slow for a large stream: choose rows with data_files= or .filter(), and pass several "
            "streams as a list.",
            obstacle,
        )
        return _Replayed(dataset, lanes)
    source = _Pieces(dataset, lanes)
    if source.has_empty_lane():
        raise UsageError(
            f"The files of this `datasets` stream have fewer rows than the stream's {lanes} lanes, so some lanes have "
            "no items. Every lane needs at least one: pass a smaller lanes=, or give it more data."
        )
    return source


def source_within_lane(iterable: Any) -> LaneSource | None:
    """For a stream that a function has returned as one lane."""
    if not is_datasets_stream(iterable):
        return None
    return _Replayed(iterable, 1) if _refusal(iterable) or _obstacle(iterable) else _Pieces(iterable, 1)


class _Replayed(LaneSource):
    """Each lane reads the whole stream, and keeps every nth item."""

    def __init__(self, dataset: Any, lanes: int) -> None:
        self._dataset, self._lanes = _own_copy(dataset, dataset.epoch), lanes

    def describe(self) -> str:
        outline = [(getattr(step, "n", None), _file_names(step)) for step in _steps(self._dataset._ex_iterable)]
        return f"a replayed stream ({key_of(ascii([one for one in outline if any(one)])):016x})"

    def open(self, lane: int, key: int, count: int = 0, bookmark: Any = None) -> Reader:
        rows = _seeded(iter(_own_copy(self._dataset, self._dataset.epoch)), key)
        return IterableReader(itertools.islice(rows, lane, None, self._lanes), key, count, None)


class _Pieces(LaneSource):
    def __init__(self, dataset: Any, lanes: int) -> None:
        self._lanes, self._dataset = lanes, _own_copy(dataset, 0)
        steps = _steps(dataset._ex_iterable)
        self._leaf = steps[-1]
        self._files = files_of(self._leaf, lanes)
        if self._files is None and self._leaf.num_shards < lanes and hasattr(self._leaf, "reshard_data_sources"):
            self._leaf = self._leaf.reshard_data_sources()
        reads_tables = type(self._leaf).__name__ == "ArrowExamplesIterable"
        self.may_draw = not reads_tables or any(hasattr(step, "function") for step in steps)
        self._is_bare = not self.may_draw and not dataset._formatting
        is_unchanged = self._is_bare and len(steps) == 1
        self._is_direct = is_unchanged and self._files is not None and self._files.gives_rows_of(dataset.features)

    def has_empty_lane(self) -> bool:
        return self._files.has_empty_lane() if self._files else False

    def describe(self) -> str:
        if self._files:
            outline: list[Any] = self._files.outline()
            what = f"{len({name for name, _ in outline})} local file(s)"
        else:
            outline = _file_names(self._leaf)
            what = f"{self._leaf.num_shards} shard(s)"
        return f"{what} ({key_of(ascii(outline)):016x})"

    def open(self, lane: int, key: int, count: int = 0, bookmark: Any = None) -> Reader:
        span, offset, done = bookmark or (0, 0, 0)
        return _PieceReader(self._items(lane, key, (span, offset), done))

    def _items(self, lane: int, key: int, first: Piece, done: int) -> Iterator[tuple[Any, tuple[int, int, int]]]:
        """Each item, with the bookmark that follows it."""
        # Lanes that share a shard each take every nth item of it.
        shards = self._lanes if self._files else min(self._leaf.num_shards, self._lanes)
        turn, sharers = lane // shards, len(range(lane % shards, self._lanes, shards))
        for piece, rows in self._pieces(lane % shards, shards, first):
            if self.may_draw:
                rows = _seeded(rows, key_of(key, lane % shards, *piece))
            number = 0
            for number, row in enumerate(rows, 1):
                if number > done and (number - 1) % sharers == turn:
                    yield row, (*piece, number)
            if number < done:
                break
            done = 0
        if done:
            raise has_shrunk()

    def _pieces(self, part: int, parts: int, first: Piece) -> Iterator[tuple[Piece, Any]]:
        if self._files:
            for piece, tables in self._files.pieces(part, first):
                if self._is_direct:  # `datasets` would spend longer preparing a piece than reading it
                    yield (
                        piece,
                        _rows(few.to_pydict() for one in tables for few in one.to_batches(_ROWS_DECODED_AT_ONCE)),
                    )
                else:
                    yield piece, self._through_steps(type(self._leaf)(functools.partial(_keyed, tables), {}))
            return
        own = self._leaf.shard_data_sources(parts, part, contiguous=False)
        for number in range(first[0], own.num_shards):
            yield (number, 0), self._through_steps(own.shard_data_sources(own.num_shards, number))

    def _through_steps(self, leaf: Any) -> Iterator[Any]:
        dataset = _own_copy(self._dataset, 0)
        dataset._ex_iterable = _around(leaf, self._dataset._ex_iterable)
        return _rows(dataset.iter(_ROWS_DECODED_AT_ONCE)) if self._is_bare else iter(dataset)


class _PieceReader(Reader):
    def __init__(self, items: Iterator[tuple[Any, tuple[int, int, int]]]) -> None:
        self._items = items
        self._bookmark: tuple[int, int, int] | None = None

    def read(self) -> Any:
        item, self._bookmark = next(self._items, (END, None))
        return item

    def bookmark(self) -> Any:
        return self._bookmark


def _own_copy(dataset: Any, epoch: int) -> Any:
    """It is built by hand, because `copy.copy` would put the epoch in shared memory, which costs a descriptor."""
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset), _epoch=epoch, _starting_state_dict=None)
    twin._ex_iterable = _unshared(dataset._ex_iterable)
    return twin


def _unshared(step: Any) -> Any:
    """Steps keep their position in themselves, so lanes must not share them."""
    step = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _unshared(step.ex_iterable)
    if hasattr(step, "ex_iterables"):
        step.ex_iterables = list(map(_unshared, step.ex_iterables))
    return step


def _around(leaf: Any, step: Any) -> Any:
    if not hasattr(step, "ex_iterable"):
        return leaf
    step = copy.copy(step)
    step.ex_iterable = _around(leaf, step.ex_iterable)
    return step


def _keyed(tables: list[Any]) -> Iterable[tuple[int, Any]]:
    return enumerate(table for table in tables if len(table))


def _rows(batches: Iterable[dict[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    """Several times faster than iterating, which converts one row at a time."""
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _seeded(rows: Iterator[Any], key: int) -> Iterator[Any]:
    number = 0
    while True:
        seed_globally(draw(key, number))
        if (row := next(rows, END)) is END:
            return
        yield row
        number += 1
