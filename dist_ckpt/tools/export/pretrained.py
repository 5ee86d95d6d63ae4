"""A folder that transformers' or PEFT's `from_pretrained` opens as it is. Neither library is imported."""

from __future__ import annotations

import json
import posixpath
from collections import Counter
from typing import Any

from dist_ckpt.errors import UsageError, some
from dist_ckpt.events import Meter, log
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.subclasses import packed_record
from dist_ckpt.tools.export import weights
from dist_ckpt.tools.export.adapters import adapter_keys
from dist_ckpt.tools.export.average import averaged
from dist_ckpt.tools.export.destination import Destination
from dist_ckpt.tools.export.options import CASTABLE, Exported, ExportOptions
from dist_ckpt.tools.export.selection import NotedModel, choose_model, entries_of, noted_models

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MODEL_FILES = rf"{weights.FILES}|(generation_)?config\.json"
_ADAPTER_FILES = r"adapter_config\.json|adapter_model\.safetensors"


def export_pretrained(
    checkpoint: Checkpoint, options: ExportOptions, meter: Meter, *, max_shard_bytes: int, copy_tied: bool = False
) -> Exported:
    models = noted_models(checkpoint, options.rank)
    model = choose_model(checkpoint, models, options.only)
    note = model.note
    if not (note.config or note.adapters):
        raise UsageError(
            f"The config of {model.name} could not be stored ({note.problem}). Export it with --format safetensors, "
            "and add the config with model.config.save_pretrained(OUT)."
        )
    if inner := [other.name for other in models if other.name != model.name and other.lies_in(model.name)]:
        raise UsageError(
            f"{model.name} has a PEFT model inside, which from_pretrained would not build. "
            f"Export the adapter with --only {inner[0]}, or all the weights with --format safetensors."
        )
    if note.left_out:
        log.warning("These settings were not stored, as they look secret or are not JSON: %s.", some(note.left_out))
    if model.path and note.landmark is None and not any(map(NotedModel(note, "").lies_in, options.only)):
        _warn_of_the_rest(checkpoint, model, options)
    if note.adapters:
        return _export_adapters(checkpoint, model, options, meter)
    return _export_model(checkpoint, model, options, meter, max_shard_bytes, copy_tied)


def _export_model(
    checkpoint: Checkpoint, model: NotedModel, options: ExportOptions, meter: Meter, shard_bytes: int, copy_tied: bool
) -> Exported:
    note, config = model.note, model.note.config or {}
    destination = Destination(options.out, _MODEL_FILES, (*weights.ENTRY_POINTS, _CONFIG), overwrite=options.overwrite)
    if _ADAPTER_CONFIG in options.out.names():
        raise UsageError(f"{options.out.url} holds an adapter, which from_pretrained would load. Choose another path.")
    if options.dtype and config.get("quantization_config"):
        raise UsageError(f"{model.name} is quantized, and a cast would damage its scales. Leave out --dtype.")
    keys, others = model.entries(checkpoint, options.rank)
    weights.warn_of_others(others)
    _require_dense(checkpoint, model, keys, options)
    # Only what `from_pretrained` ties again may be left out.
    tied = {
        name: first
        for name, first in note.tied.items()
        if name in keys and keys[name] == keys.get(first) and first not in note.tied and not copy_tied
    }
    checkpoint = averaged(checkpoint, lambda one: model.entries(one, options.rank).keys, options)
    listed = weights.list_weights(checkpoint, {name: key for name, key in keys.items() if name not in tied}, options)
    if classes := config.get("auto_map"):
        log.warning("The config names custom code, whose files you must copy into the export: %s.", classes)
    with destination.staging() as stage, meter("Exporting", sum(one.stored.size for one in listed)) as progress:
        metadata = weights.metadata_of(checkpoint, options, tied, with_config=False)
        weights.write_shards(stage, checkpoint, listed, shard_bytes, metadata, progress)
        stage.put(_CONFIG, _json(_with_dtype(config, listed)))
        if note.generation_config is not None:
            stage.put(_GENERATION_CONFIG, _json(note.generation_config))
    return Exported(destination.files, len(listed), tied)


def _export_adapters(checkpoint: Checkpoint, model: NotedModel, options: ExportOptions, meter: Meter) -> Exported:
    adapters = model.note.adapters
    folders = {name: "" if name == "default" or len(adapters) == 1 else name for name in adapters}
    if odd := [name for name in folders.values() if name.startswith(".") or "/" in name or "\0" in name]:
        raise UsageError(f"A folder cannot be named after the adapter {odd[0]!r}. Restore it and save it with PEFT.")
    subfolders = list(filter(None, folders.values()))
    destination = Destination(
        options.out, _ADAPTER_FILES, [_ADAPTER_CONFIG], overwrite=options.overwrite, subfolders=subfolders
    )

    def by_adapter(one: Checkpoint) -> dict[str, dict[str, str]]:
        keys = model.entries(one, options.rank).keys
        return {name: adapter_keys(model.note, name, keys) for name in adapters}

    def all_keys(one: Checkpoint) -> dict[str, str]:
        return {f"{adapter}/{name}": key for adapter, keys in by_adapter(one).items() for name, key in keys.items()}

    chosen = by_adapter(checkpoint)
    for keys in chosen.values():
        _require_dense(checkpoint, model, keys, options)
    checkpoint = averaged(checkpoint, all_keys, options)
    listed = {name: weights.list_weights(checkpoint, keys, options) for name, keys in chosen.items()}
    every = [weight for group in listed.values() for weight in group]
    metadata = weights.metadata_of(checkpoint, options, {}, with_config=False)
    with destination.staging() as stage, meter("Exporting", sum(one.stored.size for one in every)) as progress:
        for name, folder in folders.items():
            path = posixpath.join(folder, _ADAPTER_WEIGHTS)
            weights.write_file(stage, path, checkpoint, listed[name], metadata, progress)
            stage.put(posixpath.join(folder, _ADAPTER_CONFIG), _json({**adapters[name], "inference_mode": True}))
    return Exported(destination.files, len(every))


def _require_dense(checkpoint: Checkpoint, model: NotedModel, keys: dict[str, str], options: ExportOptions) -> None:
    if not keys:
        raise UsageError(f"{checkpoint.url} has the config of {model.name}, but no weights for it.")
    if packed := [name for name, key in keys.items() if packed_record(checkpoint, key, options.rank)]:
        raise UsageError(
            f"from_pretrained cannot rebuild these tensor subclasses: {some(packed)}. Restore the checkpoint and call "
            "save_pretrained, or get their inner tensors with --format safetensors."
        )


def _warn_of_the_rest(checkpoint: Checkpoint, model: NotedModel, options: ExportOptions) -> None:
    names = entries_of(checkpoint, model.note.owner, options.rank).keys
    if rest := [name for name in names if not name.startswith(f"{model.path}.")]:
        log.warning("Only %s is exported, so these are left out: %s.", model.name, some(rest))


def _with_dtype(config: dict[str, Any], listed: list[weights.Weight]) -> dict[str, Any]:
    """`from_pretrained` gives all weights the config's dtype, so it is that of most of the exported numbers."""
    counts: Counter[str] = Counter()
    for weight in listed:
        if weight.dtype in CASTABLE:
            counts[weight.dtype] += weight.elements
    if not counts or config.get("quantization_config"):
        return config
    dtype = counts.most_common(1)[0][0]

    def retyped(settings: dict[str, Any]) -> dict[str, Any]:
        inner = {name: retyped(one) for name, one in settings.items() if isinstance(one, dict) and "model_type" in one}
        return {**settings, **inner, **{name: dtype for name in ("dtype", "torch_dtype") if name in settings}}

    is_old = str(config.get("transformers_version")).startswith("4.") and "dtype" not in config
    return {**retyped(config), "torch_dtype" if is_old else "dtype": dtype}


def _json(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()
