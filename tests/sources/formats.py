"""Writes weights in each of the ways that other tools do."""

import json
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file


def _shards(weights, folder, write, pattern, index):
    names = list(weights)
    files = {pattern.format(number + 1): names[number::2] for number in range(2)}
    for file, own in files.items():
        write({name: weights[name] for name in own}, folder / file)
    if index:
        weight_map = {name: file for file, own in files.items() for name in own}
        (folder / index).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def _indexed(weights, folder):
    return _shards(weights, folder, save_file, "model-{:05d}-of-00002.safetensors", "model.safetensors.index.json")


def _cache(weights, folder):
    blobs, snapshot = folder / "blobs", folder / "snapshots" / "abc"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(_indexed(weights, blobs).iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    return snapshot


def _both(weights, folder):
    torch.save({name: torch.zeros_like(one) for name, one in weights.items()}, folder / "pytorch_model.bin")
    torch.save([1], folder / "training_args.bin")
    return _indexed(weights, folder)


def _file(name, write, **options):
    def written(weights, folder):
        write(weights, folder / name, **options)
        return folder / name

    return written


def _dcp(weights, folder):
    dcp.save(weights, checkpoint_id=folder, no_dist=True)
    return folder


def _hf_writer(weights, folder):
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(folder)), no_dist=True)
    return folder


FORMATS = {
    "safetensors": _file("wéights [1].safetensors", save_file),
    "indexed": _indexed,
    "no index": lambda weights, folder: _shards(weights, folder, save_file, "w-{:05d}-of-00002.safetensors", None),
    "cache": _cache,
    "both": _both,
    "torch": _file("weights.pt", torch.save),
    "legacy": _file("weights.pt", torch.save, _use_new_zipfile_serialization=False),
    "bin": lambda weights, folder: _file("pytorch_model.bin", torch.save)(weights, folder).parent,
    "bin index": lambda weights, folder: _shards(
        weights, folder, torch.save, "pytorch_model-{:05d}-of-00002.bin", "pytorch_model.bin.index.json"
    ),
    "dcp": _dcp,
    "hf writer": _hf_writer,
}


def write(kind, weights, folder):
    """Returns what to give as `source`."""
    Path(folder).mkdir(parents=True)
    return FORMATS[kind](dict(weights), Path(folder))


def largest_file(source):
    return (
        source
        if source.is_file()
        else max(
            source.iterdir(), key=lambda file: (file.suffix == ".distcp", file.suffix != ".json", file.stat().st_size)
        )
    )
