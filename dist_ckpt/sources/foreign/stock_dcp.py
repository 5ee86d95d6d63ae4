"""Folders of DCP's `FileSystemWriter`: a pickled `.metadata`, and files made of `torch.save` archives."""

from __future__ import annotations

import io
import itertools
import re
from typing import Any

from dist_ckpt.errors import CorruptCheckpointError, UnsupportedStateError
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box
from dist_ckpt.format.tree import MAX_VALUE_DEPTH
from dist_ckpt.sources.foreign.catalog import (
    Catalog,
    FileTensor,
    Part,
    Unreadable,
    checked_shape,
    joined,
    parsing,
    path_inside,
)
from dist_ckpt.sources.foreign.pickles import Pickle
from dist_ckpt.sources.foreign.torch_save import read_torch_save
from dist_ckpt.sources.foreign.window import Window
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import KIB

METADATA = ".metadata"


def read_stock_dcp(folder: Store) -> Catalog:
    index = Window(folder, METADATA)
    with parsing(index.url, "DCP's metadata"):
        metadata = Pickle(io.BytesIO(index.read()), index.url, is_dcp_metadata=True).value().state
        items = {}
        for key, info in metadata["storage_data"].items():
            items[key.state["fqn"], key.state.get("offset") or ()] = _item(info.state, index.url)
        files = _open_files(folder, list(items.values()))
        values: dict[str, Any] = {}
        pickled = {}
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.name == "BytesStorageMetadata":
                values[name], pickled[name] = None, items[name, ()]
            else:
                values[name] = _tensor(name, entry.state, items)
        for name, item in sorted(pickled.items(), key=lambda pair: pair[1]):
            values[name] = _value(files[item.file], item)
        state = _nested(values, metadata.get("planner_data") or {})
    ranks = [int(found[1]) for name in files if (found := re.fullmatch(r"__(\d{1,6})_\d+\.distcp", name))]
    sizes = {name: file.size for name, file in files.items()}
    return Catalog(state, sizes, world_size=max(ranks, default=0) + 1, is_flattened=True)


def open_part(folder: Store, part: Part, dtype: str, file_size: int) -> Part:
    """Where a shard's bytes lie inside its archive. Each rank finds that out for the shards that it reads."""
    file = Window(folder, part.file, file_size)
    found = read_torch_save(file.part(part.offset, part.archive_bytes))
    if not isinstance(found, FileTensor) or (found.dtype, found.shape) != (dtype, part.box.sizes):
        raise CorruptCheckpointError(
            f"{file.url} does not have the tensor at byte {part.offset} that {METADATA} lists."
        )
    return found.parts[0]._replace(box=part.box)


def _item(info: dict[str, Any], url: str) -> Part:
    if info.get("transform_descriptors"):
        raise UnsupportedStateError(f"{url} lists compressed or encrypted data. Load it with dcp.load instead.")
    offset, length = info["offset"], info["length"]
    if type(offset) is not int or type(length) is not int or offset < 0 or length < 0:
        raise ValueError("it has a negative offset or length")
    return Part(Box((), ()), path_inside(info["relative_path"], url), offset, archive_bytes=length)


def _open_files(folder: Store, items: list[Part]) -> dict[str, Window]:
    names = sorted({item.file for item in items})
    files = dict(zip(names, folder.map(lambda name: Window(folder, name), names), strict=True))
    for item in items:
        file = files[item.file]
        with parsing(file.url, "a file of DCP"):
            file.part(item.offset, item.archive_bytes)
    for one, other in itertools.pairwise(sorted(items)):
        if one.file == other.file and one.offset + one.archive_bytes > other.offset:
            raise ValueError(f"it lists items that overlap in {one.file}")
    return files


def _tensor(name: str, entry: dict[str, Any], items: dict[Any, Part]) -> FileTensor:
    properties = entry["properties"].state
    dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).tree["name"]
    parts = []
    for chunk in entry["chunks"]:
        box = Box(checked_shape(chunk.state["offsets"]), checked_shape(chunk.state["sizes"]))
        if box.elements:
            parts.append(items[name, box.offsets]._replace(box=box))
            if parts[-1].archive_bytes < box.elements * ITEM_SIZES[dtype]:
                raise ValueError(f"a shard of {name!r} has too few bytes for the shape {box.sizes}")
    return joined(name, dtype, checked_shape(entry["size"]), parts)


def _value(file: Window, item: Part) -> Any:
    if item.archive_bytes <= 64 * KIB:  # small values lie side by side, and one request fetches many
        file.fetch(item.offset, item.archive_bytes, 64 * KIB)
    try:
        return read_torch_save(file.part(item.offset, item.archive_bytes))
    except UnsupportedStateError as error:
        return Unreadable(str(error))


def _nested(values: dict[str, Any], paths: dict[str, Any]) -> dict[Any, Any]:
    """Undoes DCP's flattening. In a path, a number is a place in a list."""

    class Folder(dict[Any, Any]):
        pass

    def finish(node: Any) -> Any:
        if not isinstance(node, Folder):
            return node
        if node and all(type(step) is int and 0 <= step < len(node) + 1000 for step in node):
            return [finish(node.get(index, Folder())) for index in range(max(node) + 1)]
        return {step: finish(child) for step, child in node.items()}

    root = Folder()
    for name, value in values.items():
        *steps, last = paths.get(name, (name,))
        if len(steps) > MAX_VALUE_DEPTH:
            raise ValueError(f"{name!r} is nested too deeply")
        node = root
        for step in steps:
            node = node.setdefault(step, Folder())
        node[last] = value
    return {step: finish(child) for step, child in root.items()}
