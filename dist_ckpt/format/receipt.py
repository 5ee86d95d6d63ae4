"""A rank's receipt: its files, their block checksums, and the values that are its alone."""

from __future__ import annotations

from typing import Annotated

import msgspec

from dist_ckpt.errors import CorruptCheckpointError
from dist_ckpt.format import tree
from dist_ckpt.format.document import unseal
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Shape, shape_problem
from dist_ckpt.format.manifest import Count
from dist_ckpt.format.names import shard_name
from dist_ckpt.format.tree import Tree
from dist_ckpt.storage.buffers import MIB

DIGEST_BYTES = 8
MAX_BLOCK_BYTES = 4 * MIB
MAX_FILE_BYTES = 1024 * MIB
MAX_HEADER_BYTES = 100 * MIB


class Piece(msgspec.Struct, array_like=True, gc=False):
    """Bytes `start` to `start + size` of one chunk. The pieces of a file follow its header with no gaps."""

    key: str
    chunk: Count
    start: Count
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_FILE_BYTES)]
    block: Annotated[int, msgspec.Meta(ge=16, le=MAX_BLOCK_BYTES, multiple_of=16)]
    digests: bytes  # xxh3-64 of each block, the last of which may be short


class ShardFile(msgspec.Struct, omit_defaults=True):
    name: str
    size: Annotated[int, msgspec.Meta(ge=8, le=MAX_FILE_BYTES)]
    header_size: Annotated[int, msgspec.Meta(ge=8, le=MAX_HEADER_BYTES)]
    header_checksum: str
    pieces: list[Piece]
    digest: str = ""  # 128 bits that stand for all its bytes, if the save was incremental


class Receipt(msgspec.Struct):
    rank: Count
    step: Count
    generation: Count
    attempt: Count
    job_id: str
    files: list[ShardFile]
    tensors: dict[str, tuple[str, Shape]] = {}  # dtype and shape of per-rank tensors; each is chunk 0
    values: dict[str, Tree] = {}


def parse_receipt(data: bytes, where: str) -> Receipt:
    receipt = unseal(data, Receipt, where)
    try:
        _check(receipt)
    except ValueError as error:
        raise CorruptCheckpointError(f"{where} is malformed: {error}.") from None
    return receipt


def _check(receipt: Receipt) -> None:
    for number, file in enumerate(receipt.files):
        if file.name != shard_name(receipt.rank, number):
            raise ValueError(f"it names the path {file.name!r}, which is not one of its own files in its folder")
        if file.header_size + sum(piece.size for piece in file.pieces) != file.size:
            raise ValueError(f"the pieces of {file.name} do not add up to its size")
        for piece in file.pieces:
            if len(piece.digests) != -(-piece.size // piece.block) * DIGEST_BYTES:
                raise ValueError(f"the checksums of {piece.key!r} do not cover it")
            if piece.start % 16:
                raise ValueError(f"a piece of {piece.key!r} starts inside an element")
    for key, (dtype, shape) in receipt.tensors.items():
        if problem := "an unknown dtype" if dtype not in ITEM_SIZES else shape_problem(shape):
            raise ValueError(f"tensor {key!r} has {problem}")
    for _ in tree.tensor_nodes(list(receipt.values.values())):
        pass
