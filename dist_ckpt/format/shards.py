"""Shard files: valid safetensors of bounded size, hashed as they are written."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec
from xxhash import xxh3_64_digest

from dist_ckpt.format.document import checksum
from dist_ckpt.format.dtypes import ITEM_SIZES, SAFETENSORS_NAMES
from dist_ckpt.format.layout import Box, Shape
from dist_ckpt.format.names import shard_name
from dist_ckpt.format.receipt import Piece, ShardFile
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import KIB, MIB, round_up

FILE_BYTES = 64 * MIB  # one PUT, so an interrupted upload leaves nothing behind
MAX_PIECES_PER_FILE = 20_000  # keeps the header within what safetensors reads
_HEADER_ALIGNMENT = 4 * KIB


class Chunk(NamedTuple):
    """A cell of a tensor's stored grid, which this rank writes."""

    key: str
    number: int
    dtype: str
    shape: Shape  # of the whole tensor
    box: Box

    @property
    def size(self) -> int:
        return self.box.elements * ITEM_SIZES[self.dtype]


class PlannedPiece(NamedTuple):
    """The bytes of the `index`-th chunk that go into one file."""

    index: int  # type: ignore[assignment]
    start: int
    size: int


class PieceBytes(Protocol):
    """A piece's bytes. They are asked for one MiB at a time, and so need not lie together in memory."""

    def __getitem__(self, where: slice, /) -> memoryview: ...


@dataclass(frozen=True)
class FilePlan:
    name: str
    header: bytes
    pieces: list[PlannedPiece]
    size: int


def safetensors_header(entries: Iterable[tuple[str, str, Shape, int]], metadata: dict[str, str] | None = None) -> bytes:
    """The header for (name, safetensors dtype, shape, bytes) entries whose data follows in that order."""
    table: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, dtype, shape, size in entries:
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size)}
        end += size
    text = msgspec.json.encode(table)
    text = text.ljust(round_up(len(text) + 8, _HEADER_ALIGNMENT) - 8)
    return struct.pack("<Q", len(text)) + text


def plan_files(rank: int, chunks: Sequence[Chunk]) -> list[FilePlan]:
    files: list[list[PlannedPiece]] = []
    room = 0
    # Wide elements first: every piece then starts on a multiple of its element size, with no padding.
    for index in sorted(range(len(chunks)), key=lambda index: -ITEM_SIZES[chunks[index].dtype]):
        start, size = 0, chunks[index].size
        while start < size:
            if (room < size - start and size <= FILE_BYTES // 16) or room < min(size - start, MIB):
                files.append([])
                room = FILE_BYTES
            count = size - start if size - start <= room else room // MIB * MIB
            files[-1].append(PlannedPiece(index, start, count))
            start += count
            room = room - count if len(files[-1]) < MAX_PIECES_PER_FILE else 0
    return [plan_file(rank, number, chunks, pieces) for number, pieces in enumerate(files)]


def plan_file(rank: int, number: int, chunks: Sequence[Chunk], pieces: list[PlannedPiece]) -> FilePlan:
    header = safetensors_header(_entry(chunks[piece.index], piece) for piece in pieces)
    return FilePlan(shard_name(rank, number), header, pieces, len(header) + sum(piece.size for piece in pieces))


def _entry(chunk: Chunk, piece: PlannedPiece) -> tuple[str, str, Shape, int]:
    name = f"{chunk.key}@{','.join(map(str, chunk.box.offsets))}"
    dtype = SAFETENSORS_NAMES.get(chunk.dtype)
    if piece.size != chunk.size:
        name, dtype = f"{name}+{piece.start}", None
    return name, dtype or "U8", chunk.box.sizes if dtype else (piece.size,), piece.size


def _block_size(size: int) -> int:
    """8 to 16 blocks for most pieces, so that reading part of one fetches little extra."""
    return min(MIB, max(16 * KIB, 1 << max(0, size.bit_length() - 4)))


def write_shard(folder: Store, plan: FilePlan, chunks: Sequence[Chunk], views: Sequence[PieceBytes]) -> ShardFile:
    """Write one file from `views`, which hold the bytes of its pieces."""
    written = []

    def parts() -> Iterator[memoryview]:
        yield memoryview(plan.header)
        for piece, view in zip(plan.pieces, views, strict=True):
            block, digests = _block_size(piece.size), []
            for start in range(0, piece.size, MIB):
                part = view[start : start + MIB]  # hashed and then copied while it is still in the cache
                digests += [xxh3_64_digest(part[at : at + block]) for at in range(0, len(part), block)]
                yield part
            chunk = chunks[piece.index]
            written.append(Piece(chunk.key, chunk.number, piece.start, piece.size, block, b"".join(digests)))

    folder.write(plan.name, parts(), plan.size)
    return ShardFile(plan.name, plan.size, len(plan.header), checksum(plan.header), written)


def is_sound(data: memoryview, piece: Piece, start: int = 0) -> bool:
    """Whether `data`, whole blocks from byte `start` of the piece, matches its checksums."""
    block = piece.block
    digests = b"".join([xxh3_64_digest(data[at : at + block]) for at in range(0, len(data), block)])
    return piece.digests.startswith(digests, start // block * 8)


def find_damage(data: memoryview, file: ShardFile) -> list[str]:
    """The tensors, or "the header", whose bytes in a whole file are wrong or cut off."""
    damaged = [] if checksum(data[: file.header_size]) == file.header_checksum else ["the header"]
    offset = file.header_size
    for piece in file.pieces:
        part = data[offset : offset + piece.size]
        if len(part) < piece.size or not is_sound(part, piece):
            damaged.append(piece.key)
        offset += piece.size
    return list(dict.fromkeys(damaged))
