"""Telling which tool wrote a file or folder, and reading its headers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dist_ckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError, UsageError, some
from dist_ckpt.format.names import GENERATIONS, CheckpointId, is_own_file
from dist_ckpt.sources.foreign.catalog import Catalog, FileTensor, parsing, path_inside
from dist_ckpt.sources.foreign.fetching import read_bytes
from dist_ckpt.sources.foreign.names import others_checkpoints
from dist_ckpt.sources.foreign.safetensors import Header, dropped_names, join_parts, read_header, without_repeats
from dist_ckpt.sources.foreign.stock_dcp import METADATA, read_stock_dcp
from dist_ckpt.sources.foreign.torch_save import is_torch_save, read_torch_save
from dist_ckpt.sources.foreign.window import Window
from dist_ckpt.storage import Store

_INDEX = ".index.json"
# In the order in which transformers looks for them.
_USUAL = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")
_ONE_OF_MANY = re.compile(r"(.*-)(\d{5})-of-(\d{5})(\.\w+)")


class Found(NamedTuple):
    is_file: bool
    catalog: Catalog


def find_foreign(source: Store) -> Found | None:
    """None if the location is one of ours, or holds nothing that is known."""
    names = _names(source)
    if names is not None and any(
        name == GENERATIONS or CheckpointId.parse(name) or is_own_file(name) for name in names
    ):
        return None
    if names is None:
        catalog = _read(source.parent(), [source.name])
    elif chosen := _choose(names, source.url):
        catalog = _read(source, chosen)
    elif inner := others_checkpoints(names) or [f"{name}/..." for name in ("snapshots", "sharded") if name in names]:
        raise CheckpointNotFoundError(
            f"{source.url} is no checkpoint itself. Give one in it, such as source={source.url_of(inner[-1])!r}."
        )
    else:
        return None
    folder = source if names is not None else source.parent()
    return Found(names is None, catalog._replace(step=_step(folder, catalog)))


def _names(source: Store) -> list[str] | None:
    """None for a file. Stores differ in what they answer when a file is listed."""
    started = source.runtime.monotonic()
    try:
        names = source.names()
    except StorageError:
        if source.runtime.monotonic() - started < source.deadline / 2 and _is_file(source):
            return None
        raise
    return None if names in ([], [source.name]) and _is_file(source) else names


def _is_file(source: Store) -> bool:
    try:
        source.parent().read_into(source.name, 0, [memoryview(bytearray(1))])
    except StorageError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        return False
    return True


def _choose(names: list[str], url: str) -> list[str]:
    """The files to begin with. Safetensors go before pickles of the same weights."""
    if usual := [name for name in (METADATA, *_USUAL) if name in names]:
        return usual[:1]
    names = [name for name in names if name != "training_args.bin"]  # transformers leaves it in every folder
    if any(name.endswith(".distcp") for name in names):
        raise CorruptCheckpointError(f"{url} has DCP's files but no {METADATA}: its save or its copy is incomplete.")
    for endings in (
        (f".safetensors{_INDEX}",),
        (".safetensors",),
        (f".bin{_INDEX}",),
        (".pt", ".pth", ".ckpt", ".bin"),
    ):
        found = sorted(name for name in names if name.endswith(endings) and not name.startswith("."))
        for match in filter(None, map(_ONE_OF_MANY.fullmatch, found)):
            count = int(match[3])
            first = 0 if f"{match[1]}00000-of-{match[3]}{match[4]}" in found else 1
            wanted = (f"{match[1]}{number:05d}-of-{match[3]}{match[4]}" for number in range(first, first + count))
            # A rank of DCP writes only those of the numbered files for which it has a shard.
            if not match[1].startswith("shard-") and (absent := [name for name in wanted if name not in found]):
                raise CorruptCheckpointError(f"{url} is missing {some(absent)}. Copy or download it again.")
        if len(found) > 1 and endings != (".safetensors",) and not all(map(_ONE_OF_MANY.fullmatch, found)):
            raise UsageError(f"{url} holds several checkpoints: {some(found)}. Give one of these files as source=.")
        if found:
            return found
    return []


def _read(folder: Store, names: list[str]) -> Catalog:
    if names == [METADATA]:
        return read_stock_dcp(folder)
    listed = _read_index(Window(folder, names[0])) if names[0].endswith(_INDEX) else {}
    names = sorted(set(listed.values())) or names
    files = folder.runtime.map(lambda name: Window(folder, name), names, folder.readers)
    headers = dict(zip(names, folder.runtime.map(_read_file, files, folder.readers), strict=True))
    if lacking := [name for name, file in listed.items() if name not in headers[file].tensors]:
        raise CorruptCheckpointError(
            f"{folder.url_of(listed[lacking[0]])} lacks {some(lacking)}, which its index lists."
        )
    has_parts = any(header.has_parts for header in headers.values())
    state = join_parts(headers, folder.url) if has_parts else _join_files(headers, listed, folder.url)
    for header in headers.values():
        state |= dropped_names(header, state)
    step = str(headers[names[0]].metadata.get("step"))
    return Catalog(
        state,
        {file.name: file.size for file in files},
        step=int(step) if re.fullmatch(r"[0-9]{1,18}", step) else 0,
        has_whole_shapes=not has_parts,
    )


def _read_index(file: Window) -> dict[str, str]:
    with parsing(file.url, "an index of weights"):
        listed = json.loads(file.read(), object_pairs_hook=without_repeats)["weight_map"]
        if not listed:
            raise ValueError("it lists no weights")
        return {name: path_inside(path, file.url) for name, path in listed.items()}


def _read_file(file: Window) -> Header:
    head = file.fetch(0, min(32, file.size))
    if head.startswith(b"version https://git-lfs"):
        raise CorruptCheckpointError(f"{file.url} is only a Git LFS pointer. Run `git lfs pull` to get the file.")
    if not is_torch_save(head) and (file.name.endswith(".safetensors") or head[8:9] == b"{"):
        return read_header(file)
    state = read_torch_save(file)
    if not isinstance(state, dict):
        raise UsageError(f"{file.url} does not hold a dict. Give a file with a state_dict, or a dict of them.")
    return Header(state, {})


def _join_files(headers: Mapping[str, Header], listed: Mapping[str, str], url: str) -> dict[Any, Any]:
    state: dict[Any, Any] = {}
    origins: dict[Any, str] = {}
    for file, header in headers.items():
        for name, value in header.tensors.items():
            if listed.get(name, file) != file:
                continue
            if name in origins:
                raise UsageError(
                    f"{origins[name]} and {file} in {url} both hold {name!r}. Give the file that you mean as source=."
                )
            state[name], origins[name] = value, file
    return state


def _step(folder: Store, catalog: Catalog) -> int:
    """Lightning calls it `global_step`, and torchtitan keeps it in `train_state`."""
    state = catalog.state
    inner = [state.get("train_state"), *(state.values() if len(state) == 1 else ())]
    for holder in (one for one in (state, *inner) if isinstance(one, dict)):
        for step in (holder.get("step"), holder.get("global_step")):
            if isinstance(step, FileTensor) and step.dtype in ("int32", "int64") and step.shape in ((), (1,)):
                step = int.from_bytes(read_bytes(folder, step, catalog.sizes), "little", signed=True)
            if hasattr(step, "__index__") and not isinstance(step, bool) and not getattr(step, "shape", ()):
                return int(step) if 0 <= int(step) < 2**62 else 0  # type: ignore[arg-type]
    return catalog.step
