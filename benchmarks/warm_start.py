"""Loading a folder of safetensors into FSDP2, beside DCP's `HuggingFaceStorageReader`."""

import json
import os
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks import states, timing
from dist_ckpt import Checkpointer

LAYERS = 36  # 1.2 GB of weights
FILES = 4


class Folder:
    def __init__(self, root):
        self.path = Path(root, "weights")

    def stored_paths(self):
        return [self.path]


def write(rank, root):
    folder, weights = Folder(root).path, states.gpt2_model(LAYERS, "replicated").state_dict()
    folder.mkdir()
    for number, tensor in enumerate(weights.values()):
        tensor.fill_(number)
    weight_map = {
        name: f"model-{n * FILES // len(weights) + 1:05d}-of-{FILES:05d}.safetensors" for n, name in enumerate(weights)
    }
    for file in set(weight_map.values()):
        save_file({name: one for name, one in weights.items() if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    os.sync()


def race(rank, root, repeats):
    """Each time includes reading the headers and calling `load_state_dict`."""
    folder, model, table = Folder(root), states.gpt2_model(LAYERS, "fsdp"), timing.new_table()
    shards = [states.local(one).detach().view(-1) for one in model.parameters()]

    def ours():
        with Checkpointer(f"{root}/run", {"model": model}) as ckpt:
            return timing.timed(lambda: ckpt.restore(source=folder.path))

    def stock(threads):
        weights = model.state_dict()
        dcp.load(weights, storage_reader=dcp.HuggingFaceStorageReader(str(folder.path), thread_count=threads))
        model.load_state_dict(weights)

    contenders = {
        "dist_ckpt": ours,
        "DCP": lambda: timing.timed(lambda: stock(1)),
        "DCP, tuned": lambda: timing.timed(lambda: stock(FILES)),
    }
    for _ in range(repeats + 1):
        for cache, prepare in (("cold", timing.drop_from_cache), ("warm", timing.read_into_cache)):
            for name, load in contenders.items():
                for shard in shards:
                    shard[0] = shard[-1] = -1
                torch.distributed.barrier()
                prepare(folder)
                table[f"Load safetensors into FSDP2, {cache} cache"][name].append(load()[0])
                assert all(shard[0] == shard[-1] == number for number, shard in enumerate(shards)), name
    return timing.plain(table)
