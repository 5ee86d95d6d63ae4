"""A model's weights as Hugging Face safetensors, streamed a box at a time. Only a cast needs torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from dist_ckpt.errors import UsageError, some
from dist_ckpt.events import Meter, Progress, log
from dist_ckpt.format.dtypes import ITEM_SIZES, SAFETENSORS_NAMES
from dist_ckpt.format.keys import owner_of, path_of
from dist_ckpt.format.shards import safetensors_header
from dist_ckpt.format.tree import tag_of
from dist_ckpt.sources import contents
from dist_ckpt.sources.boxes import read_boxes
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.tools.export.destination import Destination
from dist_ckpt.tools.export.options import Exported, ExportOptions

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FILES = r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors|model\.safetensors\.index\.json"
_PAIRS = "float4_e2m1fn_x2"  # torch counts pairs of numbers, and safetensors counts numbers
# Shard files do without these, which older releases of safetensors lack.
_HEADER_NAMES = {
    **SAFETENSORS_NAMES,
    "complex64": "C64",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    _PAIRS: "F4",
}


class _Weight(NamedTuple):
    name: str
    stored: StoredTensor
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape
        return (*shape[:-1], 2 * shape[-1]) if self.dtype == _PAIRS else shape

    @property
    def size(self) -> int:
        return self.stored.size // ITEM_SIZES[self.stored.dtype] * ITEM_SIZES[self.dtype]


def export_weights(
    checkpoint: Checkpoint, options: ExportOptions, meter: Meter, *, max_shard_bytes: int, copy_tied: bool = False
) -> Exported:
    destination = Destination(options.out, _FILES, (_SINGLE, _INDEX), overwrite=options.overwrite)
    keys = _tensor_keys(checkpoint, _model_name(checkpoint, options.only), options.rank)
    options.check_rank(checkpoint, keys.values())
    packed = options.inner_tensors(checkpoint, keys.values())
    weights: list[_Weight] = []
    tied = {}
    first_names: dict[str, str] = {}
    for name, key in keys.items():
        if first_names.setdefault(key, name) != name and not copy_tied:
            tied[name] = first_names[key]
            continue
        if key in packed:
            weights += [_Weight(f"{name}.{part}", stored, stored.dtype) for part, stored in packed[key].items()]
        else:
            stored = checkpoint.tensor(key, options.rank)
            weights.append(_Weight(name, stored, options.dtype_for(stored.dtype)))
    for name, stored, dtype in weights:
        if dtype not in _HEADER_NAMES or name == "__metadata__" or (dtype == _PAIRS and not stored.shape):
            raise UsageError(f"safetensors cannot hold {name} ({dtype}). Export with --format torch.")
    shards, metadata = _shards(weights, max_shard_bytes), _metadata(checkpoint, tied)
    with destination.staging() as stage, meter("Exporting", sum(one.stored.size for one in weights)) as progress:
        for file_name, shard in shards.items():
            _write(checkpoint, stage / file_name, shard, metadata, progress)
        if len(shards) > 1:
            weight_map = {weight.name: file_name for file_name, shard in shards.items() for weight in shard}
            index = {"metadata": {"total_size": sum(weight.size for weight in weights)}, "weight_map": weight_map}
            (stage / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return Exported(destination.files, len(weights), tied)


def _model_name(checkpoint: Checkpoint, only: tuple[str, ...]) -> str:
    contents.require_names([checkpoint], only)
    if len(only) > 1:
        raise UsageError("A safetensors export holds one model. Give --only once, or use --format torch.")
    objects = checkpoint.contents.objects
    modules = [key for key, entry in objects.items() if entry.kind == "module"]
    if only:
        return only[0]
    named = ["model"] if "model" in objects else [key for key in modules if path_of(key)[-1] == "model"]
    if len(named or modules) == 1:
        return (named or modules)[0]
    raise UsageError(f"Name the model with --only. {checkpoint.folder.url} has: {some(modules or objects, 20)}.")


def _tensor_keys(checkpoint: Checkpoint, model: str, rank: int | None) -> dict[str, str]:
    """The exported names, and the tensor that each stands for."""
    entry, owner = checkpoint.contents.objects.get(model), owner_of(model, checkpoint.contents.objects)
    keys, others = {}, []
    if entry is not None and entry.kind == "module":
        for name, key in contents.module_entries(checkpoint, model).items():
            tree = checkpoint.value(key, rank) if contents.is_value(checkpoint, key) else None
            if tag_of(tree) == "tensor" or contents.is_tensor(checkpoint, key):
                keys[name] = key if tree is None else tree["key"]
            else:
                others.append(name)
    elif contents.is_value(checkpoint, owner):
        # A state dict, or an object that has one. `model` may name a part of it.
        inner = tuple(path_of(model)[len(path_of(owner)) :])
        for path, leaf in contents.leaves(checkpoint.value(owner, rank)):
            if path[: len(inner)] == inner:
                name = ".".join(path[len(inner) :]) or model
                if tag_of(leaf) == "tensor" and name not in keys:
                    keys[name] = leaf["key"]
                else:
                    others.append(name)
    if not keys:
        modules = [key for key, one in checkpoint.contents.objects.items() if one.kind == "module"]
        choices = f"Give --only one of: {some(modules, 20)}" if modules else "Use --format torch"
        raise UsageError(f"{model!r} is neither a module nor a dict of tensors. {choices}.")
    if others:
        log.warning("safetensors holds only dense tensors, so these are left out: %s.", some(others))
    return keys


def _shards(weights: list[_Weight], limit: int) -> dict[str, list[_Weight]]:
    groups: list[list[_Weight]] = []
    room = -1
    for weight in weights:
        if weight.size > room:
            groups.append([])
            room = limit
        groups[-1].append(weight)
        room -= weight.size
    if len(groups) == 1:
        return {_SINGLE: groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": group for number, group in enumerate(groups, 1)}


def _metadata(checkpoint: Checkpoint, tied: dict[str, str]) -> dict[str, str]:
    summary, config = checkpoint.summary, checkpoint.manifest.config
    metadata = {"format": "pt", "step": str(summary.step), "run_id": summary.run_id}
    if config is not None:
        metadata["config"] = json.dumps(config)
    if tied:
        metadata["tied"] = json.dumps(tied)
    return metadata


def _write(
    checkpoint: Checkpoint, path: Path, weights: list[_Weight], metadata: dict[str, str], progress: Progress
) -> None:
    # Wide elements first, so that every tensor is aligned.
    weights = sorted(weights, key=lambda weight: -ITEM_SIZES[weight.dtype])
    entries = ((one.name, _HEADER_NAMES[one.dtype], one.shape, one.size) for one in weights)
    with open(path, "wb") as file:
        file.write(safetensors_header(entries, metadata))
        for index, stored, data in read_boxes(checkpoint, (weight.stored for weight in weights)):
            if stored.dtype == weights[index].dtype:
                file.write(data.data)
            else:
                from dist_ckpt.tools.export import casting  # imports torch

                file.write(casting.cast_bytes(data, stored, weights[index].dtype))
            progress(len(data))
