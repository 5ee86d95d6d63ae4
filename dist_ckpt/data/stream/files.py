"""Cutting local parquet and JSON Lines files into equal lanes, and lanes into small pieces that can be sought.

A checkpoint names a piece, so the cuts and the sizes below are part of the format.
"""

from __future__ import annotations

import array
import contextlib
import functools
import io
import itertools
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import fsspec

_PIECE_BYTES = 128 * 1024
_PIECE_ROWS = 256
_COUNTED_BYTES = 64 * 1024 * 1024  # up to this size, JSON Lines are cut by their count and not by their bytes

Piece = tuple[int, int]  # the number of a span in its lane, and the piece's first row or byte


class Span(NamedTuple):
    """A range of one row group's rows, or of one file's bytes."""

    path: str
    start: int
    stop: int
    group: int = 0
    rows_at_once: int = 0


def _between(wholes: list[Span], first: int, last: int) -> list[Span]:
    """The parts of `wholes` that lie in a range, if they are laid end to end."""
    spans, offset = [], 0
    for whole in wholes:
        start, stop = max(first - offset, 0), min(last - offset, whole.stop)
        if start < stop:
            spans.append(whole._replace(start=start, stop=stop))
        offset += whole.stop
    return spans


class Files:
    """`builder` is the object of `datasets` that would have read the files. It still decides the columns' types."""

    def __init__(self, builder: Any, wholes: list[Span], cuts: list[int]) -> None:
        self._builder, self._wholes, self._cuts = builder, wholes, cuts

    def outline(self) -> list[tuple[str, int]]:
        return [(os.path.basename(whole.path), whole.stop) for whole in self._wholes]

    def gives_rows_of(self, features: Any) -> bool:
        """Whether the tables have these features, and none needs decoding."""
        return features == self._builder.info.features and not any(features._column_requires_decoding.values())

    def has_empty_lane(self) -> bool:
        return any(first == last for first, last in itertools.pairwise(self._cuts))

    def pieces(self, lane: int, first: Piece) -> Iterator[tuple[Piece, list[Any]]]:
        """The lane's pieces from `first` on, each with its Arrow tables."""
        spans = _between(self._wholes, self._cuts[lane], self._cuts[lane + 1])
        for number, span in itertools.islice(enumerate(spans), first[0], None):
            start = max(span.start, first[1]) if number == first[0] else span.start
            for offset, tables in self._read(span, start):
                yield (number, offset), tables

    def _read(self, span: Span, start: int) -> Iterator[tuple[int, list[Any]]]:
        raise NotImplementedError


class ParquetFiles(Files):
    def __init__(self, builder: Any, paths: list[str], groups: list[Any], lanes: int) -> None:
        wholes = []
        for path, entries in itertools.groupby(zip(paths, groups, strict=True), key=lambda entry: entry[0]):
            footer = _footer(path)
            for _, chosen in entries:
                for number in range(footer.num_row_groups) if chosen is None else chosen:
                    group = footer.row_group(number)
                    fitting = _PIECE_BYTES * group.num_rows // max(1, group.total_byte_size)
                    wholes.append(Span(path, 0, group.num_rows, number, min(max(1, fitting), _PIECE_ROWS)))
        total = sum(whole.stop for whole in wholes)
        super().__init__(builder, wholes, [total * lane // lanes for lane in range(lanes + 1)])

    def _read(self, span: Span, start: int) -> Iterator[tuple[int, list[Any]]]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        columns, filters = self._builder.config.columns, self._builder.config.filters
        filters = pq.filters_to_expression(filters) if isinstance(filters, list) else filters
        row = 0
        # With a buffer, the reader holds a page of each column and not the whole row group.
        handle, footer = _UnheldFile(span.path), _footer(span.path)
        with pq.ParquetFile(handle, metadata=footer, buffer_size=64 * 1024, pre_buffer=False) as file:
            needed = columns if filters is None else None
            for batch in file.iter_batches(span.rows_at_once, [span.group], needed, use_threads=False):
                first, last = max(start, row), min(span.stop, row + batch.num_rows)
                if first < last:
                    table = pa.Table.from_batches([batch.slice(first - row, last - first)])
                    table = table if filters is None else table.filter(filters)
                    yield first, [self._builder._cast_table(table.select(columns) if columns else table)]
                row += batch.num_rows
                if row >= span.stop:
                    return


def _footer(path: str) -> Any:
    """Lanes share it, since it grows with the file."""
    status = os.stat(path)
    return _parsed_footer(path, status.st_size, status.st_mtime_ns)


@functools.lru_cache(128)
def _parsed_footer(path: str, size: int, modified: int) -> Any:
    import pyarrow.parquet as pq

    return pq.read_metadata(path)


class _UnheldFile(io.RawIOBase):
    """It is open only during a read. Many lanes of many sources would use up the process's file descriptors."""

    def __init__(self, path: str) -> None:
        self._path, self._offset = path, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (os.path.getsize(self._path) if whence == os.SEEK_END else self._offset * whence)
        return self._offset

    def read(self, size: int = -1) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            data = file.read(size)
        self._offset += len(data)
        return data


class JsonLinesFiles(Files):
    """A line belongs to the span in which it begins."""

    def __init__(self, builder: Any, paths: list[str], lanes: int) -> None:
        wholes = [Span(path, 0, os.path.getsize(path)) for path in paths]
        total = sum(whole.stop for whole in wholes)
        starts = _line_starts(paths) if total <= _COUNTED_BYTES and lanes > 1 else range(total)
        cuts = [starts[len(starts) * lane // lanes] if starts else 0 for lane in range(lanes)]
        super().__init__(builder, wholes, [*cuts, total])

    def _read(self, span: Span, start: int) -> Iterator[tuple[int, list[Any]]]:
        while start < span.stop:
            with open(span.path, "rb") as file:
                if start:
                    file.seek(start - 1)
                    file.readline()
                start = file.tell()
                lines = file.read(max(0, min(_PIECE_BYTES, span.stop - start)))
                if not lines:
                    return
                lines += b"" if lines.endswith(b"\n") else file.readline()
            offset, start = start, start + len(lines)
            tables = self._parse(lines, span.path, offset) if lines.strip() else []
            del lines
            yield offset, tables

    def _parse(self, lines: bytes, path: str, offset: int) -> list[Any]:
        """Types are not guessed from one piece, where text that happens to look like dates would be rewritten."""
        import pyarrow as pa
        import pyarrow.json as arrow_json

        schema = self._builder.info.features.arrow_schema
        with contextlib.suppress(pa.ArrowException):  # some types need the builder's conversions
            reading = arrow_json.ReadOptions(use_threads=False, block_size=len(lines))
            parsing = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
            table = arrow_json.read_json(pa.BufferReader(lines), reading, parsing)
            table.validate(full=True)
            return [table.replace_schema_metadata(schema.metadata)]
        return self._parse_with_builder(lines, path, offset)

    def _parse_with_builder(self, lines: bytes, path: str, offset: int) -> list[Any]:
        """It reads only whole files, so it is shown the piece as a file in memory."""
        memory, url = fsspec.filesystem("memory"), f"memory://dist-ckpt-{uuid.uuid4().hex}.jsonl"
        memory.pipe_file(url, lines)
        try:
            tables = self._builder._generate_tables(base_files=[path], files_iterables=[[url]], original_files=[path])
            return [table for _, table in tables]
        except Exception as error:
            raise ValueError(f"The lines of {path} after byte {offset} could not be read: {error}") from error
        finally:
            memory.rm_file(url)


def _line_starts(paths: list[str]) -> Sequence[int]:
    starts, offset = array.array("i"), 0
    for path in paths:
        with open(path, "rb") as file:
            for line in file:
                if not line.isspace():
                    starts.append(offset)
                offset += len(line)
    return starts


def _has_one_object_per_line(path: str) -> bool:
    with open(path, "rb") as file:
        line = file.readline(_COUNTED_BYTES)
    try:
        return not line or isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _local(paths: list[Any]) -> list[str] | None:
    names = [str(path).removeprefix("file://") for path in paths]
    return names if all(map(os.path.isfile, names)) else None


def files_of(leaf: Any, lanes: int) -> Files | None:
    """None unless the innermost step of a `datasets` stream reads local files that can be cut."""
    builder, arguments = getattr(getattr(leaf, "generate_tables_fn", None), "__self__", None), leaf.kwargs
    if builder is None or builder.info.features is None:
        return None
    reads_with, config = type(builder)._generate_tables.__qualname__, builder.config
    if reads_with == "Parquet._generate_tables" and "files" in arguments:
        is_usual = config.fragment_scan_options is None and getattr(config, "on_bad_files", "error") == "error"
        if is_usual and (paths := _local(arguments["files"])):
            return ParquetFiles(builder, paths, arguments.get("row_groups_list") or [None] * len(paths), lanes)
    if reads_with == "Json._generate_tables" and set(arguments) == {"base_files", "files_iterables", "original_files"}:
        is_usual = config.field is None and config.encoding == "utf-8" and "trace" not in builder.info.features
        if is_usual and (paths := _local(arguments["base_files"])) and all(map(_has_one_object_per_line, paths)):
            return JsonLinesFiles(builder, paths, lanes)
    return None
