"""Safetensors files. The `safetensors` package reads local paths only, and does not tell where a tensor lies."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dist_ckpt.errors import CorruptCheckpointError
from dist_ckpt.format.dtypes import ITEM_SIZES, SAFETENSORS_NAMES
from dist_ckpt.format.layout import Box
from dist_ckpt.sources.foreign.catalog import FileTensor, Part, Unreadable, checked_shape, joined, parsing, row_major
from dist_ckpt.sources.foreign.window import Window

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DCP_OFFSETS = "DCP_SHARDING_INFO"
_DTYPES = {theirs: ours for ours, theirs in SAFETENSORS_NAMES.items()} | {
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


class Header(NamedTuple):
    tensors: dict[str, Any]
    metadata: dict[str, Any]

    @property
    def has_parts(self) -> bool:
        """Whether DCP's `HuggingFaceStorageWriter` wrote it, so that it may hold one rank's shards only."""
        return _DCP_OFFSETS in self.metadata


def read_header(file: Window) -> Header:
    with parsing(file.url, "a safetensors file"):
        length = int.from_bytes(file.fetch(0, 8), "little")
        if length > min(_MAX_HEADER_BYTES, file.size - 8):
            raise ValueError(f"it has {file.size} bytes, and claims a header of {length}")
        table = json.loads(file.fetch(8, length), object_pairs_hook=without_repeats)
        metadata = dict(table.pop("__metadata__", None) or {})
        corners = json.loads(metadata[_DCP_OFFSETS]) if _DCP_OFFSETS in metadata else None
        tensors, end = {}, 0
        for name, entry in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
            (start, stop), shape = entry["data_offsets"], checked_shape(entry["shape"])
            if type(start) is not int or type(stop) is not int or start != end or stop < start:
                raise ValueError(f"the bytes of {name!r} overlap those of another tensor, or leave a gap")
            end, dtype = stop, _DTYPES.get(entry["dtype"])
            if dtype is None:
                tensors[name] = Unreadable(f"{name!r} in {file.url} has the unknown dtype {entry['dtype']!r}.")
                continue
            if math.prod(shape) * ITEM_SIZES[dtype] != stop - start:
                raise ValueError(f"{name!r} has {stop - start} bytes for the shape {shape}")
            box = Box(checked_shape(corners[name]["saved_offsets"]), shape) if corners else Box.whole(shape)
            reach = checked_shape([offset + size for offset, size in zip(*box, strict=True)])
            parts = (Part(box, file.name, 8 + length + start, row_major(shape)),) if stop > start else ()
            tensors[name] = FileTensor(dtype, reach, parts)  # type: ignore[assignment]
        if 8 + length + end != file.size:
            raise ValueError(f"it has {file.size} bytes instead of {8 + length + end}")
        return Header({name: tensors[name] for name in table}, metadata)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError("it lists a name twice")
    return table


def join_parts(headers: Mapping[str, Header], url: str) -> dict[str, Any]:
    """The tensors of files that each hold one rank's shards."""
    found: dict[str, list[Any]] = {}
    for header in headers.values():
        for name, tensor in header.tensors.items():
            found.setdefault(name, []).append(tensor)
    try:
        return {name: _joined(name, shards) for name, shards in found.items()}
    except ValueError as error:
        raise CorruptCheckpointError(
            f"{url} holds shards from DCP's HuggingFaceStorageWriter, and {error}. Give a folder with the files of "
            "all ranks of one save."
        ) from None


def _joined(name: str, shards: list[Any]) -> Any:
    if unreadable := [shard for shard in shards if isinstance(shard, Unreadable)]:
        return unreadable[0]
    if len({(shard.dtype, len(shard.shape)) for shard in shards}) > 1:
        raise ValueError(f"those of {name!r} differ in dtype or in their number of dimensions")
    filled = [shard for shard in shards if shard.parts] or shards
    shape = checked_shape([max(lengths) for lengths in zip(*(shard.shape for shard in filled), strict=True)])
    return joined(name, shards[0].dtype, shape, [part for shard in shards for part in shard.parts])


def dropped_names(header: Header, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Tied weights that `save_model` or our export left out. Both note each with the name that they kept."""
    notes = {name: kept for name, kept in header.metadata.items() if "." in name}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        notes |= json.loads(header.metadata["tied"])
    kept_names = {name: kept for name, kept in notes.items() if isinstance(kept, str) and kept in tensors}
    return {name: tensors[kept] for name, kept in kept_names.items() if name not in tensors}
