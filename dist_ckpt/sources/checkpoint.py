"""One stored checkpoint, opened for reading. Receipts are fetched only when something needs them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError, StepMismatchError
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, checksum, read_twice
from dist_ckpt.format.layout import Box, Grid
from dist_ckpt.format.manifest import Manifest, parse_manifest
from dist_ckpt.format.names import MANIFEST, receipt_name
from dist_ckpt.format.receipt import Receipt, parse_receipt
from dist_ckpt.format.tree import Tree
from dist_ckpt.sources.ranges import PlacedPiece, RangeReads
from dist_ckpt.sources.readable import ChunkRead, Readable, StoredTensor, Verified
from dist_ckpt.storage import Store


class Checkpoint(Readable):
    def __init__(self, folder: Store, manifest_bytes: bytes | None = None) -> None:
        self.folder, self.url = folder, folder.url
        self.manifest_bytes, self.manifest = read_twice(_open_manifest, folder, manifest_bytes)
        self.summary, self.contents, self.config = self.manifest.summary, self.manifest.contents, self.manifest.config
        self._grids: dict[int, tuple[Grid, list[int]]] = {}
        self._receipts: dict[int, Receipt] = {}
        self._pieces: dict[int, dict[tuple[str, int], list[PlacedPiece]]] = {}

    def value(self, key: str, rank: int | None = None) -> Tree:
        sources = self.value_sources(key)
        if sources is None:
            if key not in self.contents.values:
                raise self.damaged(MANIFEST, f"lacks the value {key!r}")
            return self.contents.values[key]
        source = _source(sources, rank)
        values = self.receipt(source).values
        if key not in values:
            raise self.damaged(receipt_name(source), f"lacks the value {key!r}")
        return values[key]

    def tensor(self, key: str, rank: int | None = None) -> StoredTensor:
        entry = self.contents.tensors.get(key)
        if entry is not None:
            if entry.layout not in self._grids:
                layout = self.contents.layouts[entry.layout]
                self._grids[entry.layout] = layout.grid(), layout.owner_list()
            grid, owners = self._grids[entry.layout]
            return StoredTensor(key, entry.dtype, grid.shape, grid, owners)
        sources = self.tensor_sources(key)
        if sources is None:
            raise self.damaged(MANIFEST, f"lacks the tensor {key!r}")
        source = _source(sources, rank)
        if key not in self.receipt(source).tensors:
            raise self.damaged(receipt_name(source), f"lacks the tensor {key!r}")
        dtype, shape = self.receipt(source).tensors[key]
        grid = Grid.covering(shape, [Box.whole(shape)])
        return StoredTensor(key, dtype, shape, grid, [source] * grid.count)

    def read(self, reads: Sequence[ChunkRead], audited: Sequence[int] = (), *, once: bool = False) -> int:
        ranges = self._plan(reads, audited, checks_first=False)
        ranges.run(self.folder.without_caching() if once else self.folder)
        return ranges.size

    @contextlib.contextmanager
    def verify(self, reads: Sequence[ChunkRead], audited: Sequence[int] = ()) -> Iterator[Verified]:
        ranges = self._plan(reads, audited, checks_first=True)
        with self.folder.holding(ranges.file_names) as folder:
            ranges.run(folder, delivers=False)
            yield Verified(ranges.size, functools.partial(ranges.run, folder))

    def is_local(self) -> bool:
        return self.folder.is_local()

    def _plan(self, reads: Sequence[ChunkRead], audited: Sequence[int], *, checks_first: bool) -> RangeReads:
        self.fetch_receipts([*(read.tensor.owners[read.chunk] for read in reads), *audited])
        located = ((read, self.pieces(read.tensor, read.chunk, read.chunk_bytes)) for read in reads)
        headers = (file for rank in audited for file in self.receipt(rank).files)
        return RangeReads(self.folder, located, headers, checks_first=checks_first)

    def pieces(self, tensor: StoredTensor, chunk: int, size: int) -> list[PlacedPiece]:
        """Where the `size` bytes of a chunk lie, in order."""
        rank = tensor.owners[chunk]
        if rank not in self._pieces:
            self._pieces[rank] = _index(self.receipt(rank))
        placed = self._pieces[rank].get((tensor.key, 0 if tensor.is_stacked else chunk), [])
        end = 0
        for _, _, piece in placed:
            if piece.start != end:
                break
            end += piece.size
        else:
            if end == size:
                return placed
        raise self.damaged(receipt_name(rank), f"has missing or overlapping pieces for chunk {chunk} of {tensor.key!r}")

    def fetch_receipts(self, ranks: Iterable[int]) -> None:
        self.folder.runtime.map(self.receipt, sorted(set(ranks) - self._receipts.keys()), self.folder.readers)

    def receipt(self, rank: int) -> Receipt:
        if rank not in self._receipts:
            name, summary = receipt_name(rank), self.summary
            receipt = parse_receipt(self.receipt_bytes(rank), self.folder.url_of(name))
            if receipt.step != summary.step:
                raise StepMismatchError(
                    f"{self.folder.url_of(name)} is of step {receipt.step}, but its manifest is of step {summary.step}."
                )
            found = (receipt.rank, receipt.generation, receipt.attempt, receipt.job_id)
            if found != (rank, summary.generation, summary.attempt, summary.job_id):
                raise self.damaged(name, "was written by another rank or for another checkpoint")
            self._receipts[rank] = receipt
        return self._receipts[rank]

    def receipt_bytes(self, rank: int) -> bytes:
        return read_twice(self._read_receipt, rank)

    def _read_receipt(self, rank: int) -> bytes:
        name = receipt_name(rank)
        try:
            data = self.folder.read(name, MAX_DOCUMENT_BYTES)
        except MissingFileError:
            raise self.damaged(name, "is missing") from None
        if checksum(data) != self.manifest.receipts[rank]:
            other = parse_receipt(data, self.folder.url_of(name))
            raise self.damaged(name, f"is not this checkpoint's: rank {other.rank} wrote it for step {other.step}")
        return data

    def damaged(self, name: str, problem: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.folder.url_of(name)} {problem}.")


def _open_manifest(folder: Store, data: bytes | None) -> tuple[bytes, Manifest]:
    data = folder.read(MANIFEST, MAX_DOCUMENT_BYTES) if data is None else data
    return data, parse_manifest(data, folder.url_of(MANIFEST))


def _source(sources: list[int], rank: int | None) -> int:
    if rank is not None and rank < len(sources) and sources[rank] >= 0:
        return sources[rank]
    return next(source for source in sources if source >= 0)


def _index(receipt: Receipt) -> dict[tuple[str, int], list[PlacedPiece]]:
    index: dict[tuple[str, int], list[PlacedPiece]] = {}
    for file in receipt.files:
        offset = file.header_size
        for piece in file.pieces:
            index.setdefault((piece.key, piece.chunk), []).append(PlacedPiece(file, offset, piece))
            offset += piece.size
    return index
