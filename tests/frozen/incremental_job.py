"""Writes `format-1-incremental`: three saves from 2 ranks, of which the last cloned the files of the first.

    python -m tests.frozen.incremental_job

Git stores each link as a file of its own, as a copy of the run would. An existing folder is never rewritten.
"""

import tests.support.environment  # noqa: F401  # isort: skip

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import Checkpointer
from tests.frozen import provenance
from tests.frozen.job import counting
from tests.support.ranks import run_ranks

NAME = "format-1-incremental"


def build():
    model = nn.Linear(64, 12)
    model.weight.requires_grad_(False)
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def weights_at(step):
    return {"weight": torch.arange(768.0).view(12, 64), "bias": torch.arange(12.0) + 100 * step}


def _write(rank, run):
    model = build()
    with Checkpointer(run, {"model": model}, incremental=True) as ckpt, torch.no_grad():
        for step in (1, 2, 3):
            model.weight.copy_(counting(model.weight, 0))
            model.bias.copy_(counting(model.bias, 100 * step))
            torch.manual_seed(0)  # the same on all ranks, so that the generators are stored once
            ckpt.save(step)


if __name__ == "__main__":
    folder = Path(__file__).parent / NAME
    folder.mkdir()
    provenance.store_none()
    run_ranks(2, _write, folder)
