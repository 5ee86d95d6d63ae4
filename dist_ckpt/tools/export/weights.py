"""A model's weights as Hugging Face safetensors, streamed a box at a time. Nothing here needs torch."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from dist_ckpt.errors import UsageError, some
from dist_ckpt.events import Meter, Progress, log
from dist_ckpt.format.dtypes import ITEM_SIZES, SAFETENSORS_NAMES
from dist_ckpt.format.shards import safetensors_header
from dist_ckpt.sources.boxes import read_boxes
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.tools.export.average import averaged
from dist_ckpt.tools.export.casting import cast_bytes
from dist_ckpt.tools.export.destination import Destination
from dist_ckpt.tools.export.options import Exported, ExportOptions
from dist_ckpt.tools.export.selection import entries_of, model_name, modules_of
from dist_ckpt.tools.export.staging import Stage

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
ENTRY_POINTS = (_SINGLE, _INDEX)
FILES = r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors|model\.safetensors\.index\.json"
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


class Weight(NamedTuple):
    name: str
    stored: StoredTensor
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape
        return (*shape[:-1], 2 * shape[-1]) if self.dtype == _PAIRS else shape

    @property
    def elements(self) -> int:
        return math.prod(self.stored.shape)

    @property
    def size(self) -> int:
        return self.elements * ITEM_SIZES[self.dtype]


def export_weights(
    checkpoint: Checkpoint, options: ExportOptions, meter: Meter, *, max_shard_bytes: int, copy_tied: bool = False
) -> Exported:
    destination = Destination(options.out, FILES, ENTRY_POINTS, overwrite=options.overwrite)
    model = model_name(checkpoint, options.only)
    keys, others = entries_of(checkpoint, model, options.rank)
    if not keys:
        modules = modules_of(checkpoint)
        choices = f"Give --only one of: {some(modules, 20)}" if modules else "Use --format torch"
        raise UsageError(f"{model!r} is neither a module nor a dict of tensors. {choices}.")
    warn_of_others(others)
    first_names = {key: name for name, key in reversed(keys.items())}
    tied = {name: first_names[key] for name, key in keys.items() if first_names[key] != name and not copy_tied}
    checkpoint = averaged(checkpoint, lambda one: entries_of(one, model, options.rank).keys, options)
    weights = list_weights(checkpoint, {name: key for name, key in keys.items() if name not in tied}, options)
    with destination.staging() as stage, meter("Exporting", sum(one.stored.size for one in weights)) as progress:
        metadata = metadata_of(checkpoint, options, tied, with_config=True)
        write_shards(stage, checkpoint, weights, max_shard_bytes, metadata, progress)
    return Exported(destination.files, len(weights), tied)


def warn_of_others(names: list[str]) -> None:
    if names:
        log.warning("safetensors holds only dense tensors, so these are left out: %s.", some(names))


def list_weights(checkpoint: Checkpoint, keys: dict[str, str], options: ExportOptions) -> list[Weight]:
    options.check_rank(checkpoint, keys.values())
    packed = options.inner_tensors(checkpoint, keys.values())
    weights: list[Weight] = []
    for name, key in keys.items():
        if key in packed:
            weights += [Weight(f"{name}.{part}", stored, stored.dtype) for part, stored in packed[key].items()]
        else:
            stored = checkpoint.tensor(key, options.rank)
            weights.append(Weight(name, stored, options.dtype_for(stored.dtype)))
    for name, stored, dtype in weights:
        if dtype not in _HEADER_NAMES or name == "__metadata__" or (dtype == _PAIRS and not stored.shape):
            raise UsageError(f"safetensors cannot hold {name} ({dtype}). Export with --format torch.")
    return weights


def metadata_of(
    checkpoint: Checkpoint, options: ExportOptions, tied: dict[str, str], *, with_config: bool
) -> dict[str, str]:
    summary, config = checkpoint.summary, checkpoint.manifest.config
    metadata = {"format": "pt", "step": str(summary.step), "run_id": summary.run_id}
    if config is not None and with_config:
        metadata["config"] = json.dumps(config)
    if tied:
        metadata["tied"] = json.dumps(tied)
    if options.earlier:
        metadata["averaged_steps"] = json.dumps(sorted(one.summary.step for one in (checkpoint, *options.earlier)))
    return metadata


def write_shards(
    stage: Stage,
    checkpoint: Checkpoint,
    weights: list[Weight],
    limit: int,
    metadata: dict[str, str],
    progress: Progress,
) -> None:
    shards = _shards(weights, limit)
    for file_name, shard in shards.items():
        write_file(stage, file_name, checkpoint, shard, metadata, progress)
    if len(shards) > 1:
        weight_map = {weight.name: file_name for file_name, shard in shards.items() for weight in shard}
        index = {"metadata": {"total_size": sum(weight.size for weight in weights)}, "weight_map": weight_map}
        stage.put(_INDEX, (json.dumps(index, indent=2) + "\n").encode())


def write_file(
    stage: Stage, name: str, checkpoint: Checkpoint, weights: list[Weight], metadata: dict[str, str], progress: Progress
) -> None:
    # Wide elements first, so that every tensor is aligned.
    weights = sorted(weights, key=lambda weight: -ITEM_SIZES[weight.dtype])
    header = safetensors_header(
        ((one.name, _HEADER_NAMES[one.dtype], one.shape, one.size) for one in weights), metadata
    )

    def parts() -> Iterator[memoryview]:
        yield memoryview(header)
        for index, stored, data in read_boxes(checkpoint, (weight.stored for weight in weights)):
            dtype = weights[index].dtype
            for start in range(0, len(data), MIB):  # a cast may make a whole box four times as large
                part = data[start : start + MIB]
                yield part.data if stored.dtype == dtype else cast_bytes(part, stored, dtype)
            progress(len(data))

    stage.write(name, parts(), len(header) + sum(weight.size for weight in weights))


def _shards(weights: list[Weight], limit: int) -> dict[str, list[Weight]]:
    groups: list[list[Weight]] = []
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
