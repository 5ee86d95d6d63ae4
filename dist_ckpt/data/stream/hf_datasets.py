"""The streams of `datasets` as sources. The package is never imported, and its own state dict is not used.

Such a stream is a chain of steps, such as `map`, around a leaf that reads files. A lane runs the chain over one small
piece of its data at a time, so a position is a piece and a count of the items that came out of it.
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from dist_ckpt.data.stream.chance import draw, key_of
from dist_ckpt.data.stream.files import Piece, files_of
from dist_ckpt.data.stream.readers import END, IterableReader, LaneSource, Reader, has_shrunk
from dist_ckpt.data.workers import seed_globally
from dist_ckpt.errors import UsageError
from dist_ckpt.state.loaders.kinds import is_datasets_stream

_LEAVES = ("ExamplesIterable", "ArrowExamplesIterable")
_ROW_BY_ROW = (
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
)
_ROWS_DECODED_AT_ONCE = 16
_REPLAY = (
    "To keep it, pass `lambda lane, lanes: itertools.islice(dataset, lane, None, lanes)` as the source. "
    "Every lane then reads the whole stream, and a resume replays it."
)


def _chain(dataset: Any) -> list[Any]:
    steps = [dataset._ex_iterable]
    while hasattr(steps[-1], "ex_iterable"):
        steps.append(steps[-1].ex_iterable)
    return steps


def _obstacle(dataset: Any) -> str | None:
    """Why running the stream piece by piece would not give its items."""
    if dataset._distributed:
        return "has been split with split_dataset_by_node. Pass the whole stream: the lanes divide it among the ranks."
    for step in _chain(dataset):
        name = type(step).__name__
        if name == "BufferShuffledExamplesIterable":
            return (
                "has been shuffled with .shuffle(), whose buffer `datasets` cannot save. "
                "Remove that call, and pass shuffle_buffer= to ElasticStream."
            )
        if hasattr(step, "ex_iterables"):
            return f"joins several streams. Pass them as a list, with weights=, or load their files as one. {_REPLAY}"
        if name not in (*_LEAVES, *_ROW_BY_ROW):
            call = name.removesuffix("Iterable").removesuffix("Examples").lower()
            return f"uses {call}, which cannot be divided into lanes. Remove it, or choose with .filter(). {_REPLAY}"
        if getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False):
            return f"uses add_column, with_indices or drop_last_batch, which need the whole stream. {_REPLAY}"
        if getattr(step, "is_batch_accumulate_arrow_table_function", False):
            return f"is batched by a column, which needs the whole stream. {_REPLAY}"
    return None


def source_within_lane(iterable: Any) -> LaneSource | None:
    """For a stream that a function has returned as one lane."""
    if not is_datasets_stream(iterable):
        return None
    return _Replayed(iterable) if _obstacle(iterable) else DatasetsSource(iterable, 1)


class _Replayed(LaneSource):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def open(self, lane: int, key: int, count: int = 0, bookmark: Any = None) -> Reader:
        return IterableReader(_own_copy(self._dataset, self._dataset.epoch), key, count, None, may_seek=False)


class DatasetsSource(LaneSource):
    def __init__(self, dataset: Any, lanes: int) -> None:
        if obstacle := _obstacle(dataset):
            raise UsageError(f"This `datasets` stream {obstacle}")
        self._lanes, self._dataset = lanes, _own_copy(dataset, 0)
        steps = _chain(dataset)
        self._leaf = steps[-1]
        self._files = files_of(self._leaf, lanes)
        if self._files is None and self._leaf.num_shards < lanes and hasattr(self._leaf, "reshard_data_sources"):
            self._leaf = self._leaf.reshard_data_sources()
        reads_tables = type(self._leaf).__name__ == "ArrowExamplesIterable"
        self._may_draw = not reads_tables or any(hasattr(step, "function") for step in steps)
        self._is_bare = not self._may_draw and not dataset._formatting

    def describe(self) -> str:
        if self._files:
            outline: list[Any] = self._files.outline()
            what = f"{len({name for name, _ in outline})} local files"
        else:
            files = self._leaf.kwargs.get("base_files") or self._leaf.kwargs.get("files") or []
            outline = [os.path.basename(name) for name in files if isinstance(name, str)]
            what = f"{self._leaf.num_shards} shards"
        return f"{what} ({key_of(ascii(outline)):016x})"

    def open(self, lane: int, key: int, count: int = 0, bookmark: Any = None) -> Reader:
        span, offset, done = bookmark or (0, 0, 0)
        return _PieceReader(self._items(lane, key, (span, offset), done))

    def _items(self, lane: int, key: int, first: Piece, done: int) -> Iterator[tuple[Any, tuple[int, int, int]]]:
        """Each item, with the bookmark that follows it."""
        # Lanes that share a shard each take every nth item of it.
        shards = self._lanes if self._files else min(self._leaf.num_shards, self._lanes)
        turn, sharers = lane // shards, len(range(lane % shards, self._lanes, shards))
        dataset = _own_copy(self._dataset, 0)
        for piece, leaf in self._leaves(lane % shards, shards, first):
            dataset._ex_iterable = _around(leaf, self._dataset._ex_iterable)
            rows = _rows(dataset) if self._is_bare else iter(dataset)
            if self._may_draw:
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

    def _leaves(self, part: int, parts: int, first: Piece) -> Iterator[tuple[Piece, Any]]:
        if self._files:
            for piece, tables in self._files.pieces(part, first):
                yield piece, type(self._leaf)(functools.partial(_keyed, tables), {})
            return
        own = self._leaf.shard_data_sources(parts, part, contiguous=False)
        for number in range(first[0], own.num_shards):
            yield (number, 0), own.shard_data_sources(own.num_shards, number)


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


def _rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Several times faster than iterating, which converts one row at a time."""
    for batch in dataset.iter(_ROWS_DECODED_AT_ONCE):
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
