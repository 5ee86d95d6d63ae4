"""The mean of several checkpoints' weights, which an export reads as it would one checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, MissingFileError, UsageError, some
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box, Grid, boxes_of_range
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.line import Line
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import ALL
from dist_ckpt.sources.boxes import BoxBytes, fill_boxes
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.readable import ChunkRead, StoredTensor
from dist_ckpt.sources.subclasses import data_of
from dist_ckpt.storage import Store
from dist_ckpt.tools.export.casting import SLICE, cast_bytes, numbers_of, rounded
from dist_ckpt.tools.export.options import CASTABLE, ExportOptions

Selector = Callable[[Checkpoint], Mapping[str, str]]  # the exported names, and the key that each stands for

_BATCH = 1 << 21  # numbers whose sums are held at a time
_COMPLEX = {"complex64": "float32", "complex128": "float64"}


def earlier_checkpoints(run: Run, newest: Checkpoint, count: int) -> list[Checkpoint]:
    """The `count` - 1 that `newest` descends from most directly, newest first. A step counts once."""
    if count == 1:
        return []
    if run.is_one_checkpoint() and (around := run.around()):
        run = around[0]
    line, found = Line.of(newest.summary), [Entry.of(newest)]
    for entry in run.view(ALL).commits:
        if line.includes(entry.id, entry.job) and entry.id.step < found[-1].id.step:
            found.append(entry)
    if len(found) < count:
        steps = some([entry.id.step for entry in reversed(found)], 20)
        raise UsageError(
            f"--average-last {count} needs {count} checkpoints, but the history up to step {newest.summary.step} has "
            f"{len(found)} in {run.url}: {steps}. Average fewer, or have the job keep more with keep_last."
        )
    opened = []
    for entry in found[1:count]:
        with _telling_deletion(entry.folder):
            opened.append(entry.open())
    return opened


def averaged(newest: Checkpoint, select: Selector, options: ExportOptions) -> Checkpoint:
    return _Mean(newest, select, options) if options.earlier else newest


class _Span(NamedTuple):
    """Some consecutive numbers of a tensor."""

    copies: list[StoredTensor]  # the tensor in each checkpoint, newest first
    start: int
    stop: int


class _Mean(Checkpoint):
    """The newest checkpoint, in which each chosen float tensor is the mean, already in the export's dtype."""

    def __init__(self, newest: Checkpoint, select: Selector, options: ExportOptions) -> None:
        super().__init__(newest.folder, newest.manifest_bytes)
        self._checkpoints, self._options = [newest, *options.earlier], options
        self._means: dict[str, list[StoredTensor]] = {}
        tables = [self._tensors_of(checkpoint, select) for checkpoint in self._checkpoints]
        for checkpoint, table in zip(options.earlier, tables[1:], strict=True):
            _require_alike(newest, tables[0], checkpoint, table)
        quantized = {}
        for (name, part), tensor in tables[0].items():
            copies = [table[name, part] for table in tables]
            if part or _is_quantized(name, tensor):
                quantized[tensor.key, part] = copies
            elif (tensor.dtype in CASTABLE or tensor.dtype in _COMPLEX) and not name.endswith("_extra_state"):
                self._means[tensor.key] = copies
        self._require_frozen(quantized.values())

    def tensor(self, key: str, rank: int | None = None) -> StoredTensor:
        stored = super().tensor(key, rank)
        if key not in self._means:
            return stored
        grid = Grid.covering(stored.shape, [Box.whole(stored.shape)])
        return StoredTensor(key, self._options.dtype_for(stored.dtype), stored.shape, grid, [0] * grid.count)

    def read(self, reads: Sequence[ChunkRead], audited: Sequence[int] = (), *, once: bool = False) -> int:
        fetched = super().read([read for read in reads if read.tensor.key not in self._means], audited, once=once)
        wanted = [read for read in reads if read.tensor.key in self._means]
        spans = []
        for read in wanted:
            width = ITEM_SIZES[read.tensor.dtype]
            spans.append(_Span(self._means[read.tensor.key], read.start // width, read.stop // width))
        for batch in _batches(spans):
            for (index, span), data in zip(batch, self._mean_of([span for _, span in batch]), strict=True):
                read = wanted[index]
                position = span.start * ITEM_SIZES[read.tensor.dtype]
                if isinstance(read.sink, memoryview):
                    read.sink[position - read.start : position - read.start + len(data)] = data
                elif read.sink is not None:
                    read.sink(position, data)
                fetched += len(data) * len(self._checkpoints)
        return fetched

    def _tensors_of(self, checkpoint: Checkpoint, select: Selector) -> dict[tuple[str, str], StoredTensor]:
        """By exported name and, for a packed subclass, the name of the inner tensor."""
        rank, table = self._options.rank, {}
        with _telling_deletion(checkpoint.folder):
            self._options.check_rank(checkpoint, ())
            for name, key in select(checkpoint).items():
                parts = data_of(checkpoint, key, rank) or {"": checkpoint.tensor(key, rank)}
                table.update({(name, part): tensor for part, tensor in parts.items()})
        return table

    def _mean_of(self, spans: list[_Span]) -> Iterator[memoryview]:
        sums = [_Sum(data, span.copies[0]) for span, data in zip(spans, self._fetch(0, spans), strict=True)]
        for number in range(1, len(self._checkpoints)):
            for total, data in zip(sums, self._fetch(number, spans), strict=True):
                total.add(data)
        return (total.mean(self._options) for total in sums)

    def _require_frozen(self, tensors: Iterable[list[StoredTensor]]) -> None:
        whole = (_Span(copies, 0, Box.whole(copies[0].shape).elements) for copies in tensors)
        for batch in _batches(whole):
            spans = [span for _, span in batch]
            newest = self._fetch(0, spans)
            for number in range(1, len(self._checkpoints)):
                for span, first, other in zip(spans, newest, self._fetch(number, spans), strict=True):
                    if not np.array_equal(first, other):
                        raise UsageError(
                            f"{span.copies[0].key} is quantized and changes between the checkpoints, and the mean of "
                            "its codes is not the mean of its values. Export one checkpoint, without --average-last."
                        )

    def _fetch(self, number: int, spans: list[_Span]) -> list[np.ndarray]:
        """The spans' bytes in one of the checkpoints."""
        checkpoint, arrays, boxes = self._checkpoints[number], [], []
        for span in spans:
            tensor = span.copies[number]
            width = ITEM_SIZES[tensor.dtype]
            arrays.append(rest := np.empty((span.stop - span.start) * width, np.uint8))
            for box in boxes_of_range(tensor.shape, span.start, span.stop):
                boxes.append((BoxBytes(0, tensor, rest[: box.elements * width]), box))
                rest = rest[box.elements * width :]
        with _telling_deletion(checkpoint.folder):
            fill_boxes(checkpoint, boxes)
        return arrays


class _Sum:
    """In float64. A number that is the same in every checkpoint keeps its bits."""

    def __init__(self, newest: np.ndarray, stored: StoredTensor) -> None:
        self._is_complex = stored.dtype in _COMPLEX
        self._stored = stored._replace(dtype=_COMPLEX.get(stored.dtype, stored.dtype))
        self._bits = newest.view(f"u{ITEM_SIZES[self._stored.dtype]}")
        self._total = np.full(len(self._bits), -0.0)
        self._is_same = np.ones(len(self._bits), bool)
        self._count = 0
        self.add(newest)

    def add(self, data: np.ndarray) -> None:
        bits = data.view(self._bits.dtype)
        self._count += 1
        for part in self._slices():
            self._is_same[part] &= bits[part] == self._bits[part]
            with np.errstate(all="ignore"):
                self._total[part] += numbers_of(bits[part].view(np.uint8), self._stored.dtype)

    def mean(self, options: ExportOptions) -> memoryview:
        stored = self._stored
        dtype = stored.dtype if self._is_complex else options.dtype_for(stored.dtype)
        result = np.empty(len(self._bits), f"u{ITEM_SIZES[dtype]}")
        for part in self._slices():
            is_same, kept = self._is_same[part], self._bits[part]
            if dtype != stored.dtype:
                kept = np.frombuffer(cast_bytes((kept * is_same).view(np.uint8), stored, dtype), result.dtype)
            mean = rounded(np.where(is_same, 0, self._total[part] / self._count), stored, dtype)
            result[part] = np.where(is_same, kept, mean.view(result.dtype))
        return result.view(np.uint8).data

    def _slices(self) -> Iterator[slice]:
        return (slice(start, start + SLICE) for start in range(0, len(self._bits), SLICE))


def _batches(spans: Iterable[_Span]) -> Iterator[list[tuple[int, _Span]]]:
    """Long spans are cut, and short ones share their requests. Each part comes with the index of its span."""
    batch: list[tuple[int, _Span]] = []
    room = _BATCH
    for index, span in enumerate(spans):
        start = span.start
        while start < span.stop:
            stop = min(span.stop, start + room)
            batch.append((index, span._replace(start=start, stop=stop)))
            start, room = stop, room - (stop - start)
            if not room:
                yield batch
                batch, room = [], _BATCH
    if batch:
        yield batch


def _is_quantized(name: str, tensor: StoredTensor) -> bool:
    """A checkpoint does not tell parameters from buffers, so a matrix of integers is judged by its name."""
    if tensor.dtype.startswith(("int", "uint")):
        return len(tensor.shape) > 1 and "weight" in name.rpartition(".")[2]
    return tensor.dtype not in (*CASTABLE, *_COMPLEX, "bool")


def _require_alike(
    newest: Checkpoint,
    ours: dict[tuple[str, str], StoredTensor],
    other: Checkpoint,
    theirs: dict[tuple[str, str], StoredTensor],
) -> None:
    def form(tensor: StoredTensor | None) -> str:
        return "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"

    for name in ours | theirs:
        new, old = ours.get(name), theirs.get(name)
        is_retied = new and old and not name[1] and new.key != old.key
        if form(new) != form(old) or is_retied:
            here, there = (f"stored as {new.key}", old.key) if new and old and is_retied else (form(new), form(old))
            raise UsageError(
                f"These checkpoints cannot be averaged: {'.'.join(filter(None, name))} is {here} at step "
                f"{newest.summary.step} and {there} at step {other.summary.step}. Average fewer."
            )


@contextlib.contextmanager
def _telling_deletion(folder: Store) -> Iterator[None]:
    try:
        yield
    except (CorruptCheckpointError, MissingFileError):
        if not is_deleted(folder):
            raise
        raise CheckpointNotFoundError(
            f"{folder.url} was deleted while it was being averaged, most likely by a running job. "
            "Keep the checkpoints with `dist-ckpt pin`, and give the last one's --step."
        ) from None
