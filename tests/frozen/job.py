"""The job that wrote `format-1`. Its state at a step is known without training.

`freeze.py` runs `write_run` against the release that defines the format.
"""

import collections
import dataclasses

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from dist_ckpt import Best, Checkpointer, ElasticDataLoader, PerRank, register_type
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import Samples, seed_all


@register_type
@dataclasses.dataclass
class FrozenPhase:
    until: int


def values(step):
    return {
        "containers": collections.OrderedDict(set={1, 2}, tuple=(step, None), counter=collections.Counter("aab")),
        7: [2**70, -float("inf"), b"\0\xff", 1j, "é", torch.bfloat16, FrozenPhase(step), np.float32(0.5)],
        "tensors": [torch.arange(6).view(2, 3).T.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.cfloat)],
    }


def build(step=None):
    """With no step, the state of a job that has just started."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 2))
    model[2].weight = model[0].weight
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = ElasticDataLoader(Samples(), 12, seed=3)
    mine = PerRank({}, on_resize=lambda states, rank, size: {"all": [state["rank"] for state in states]})
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader, "mine": mine, "values": {}}
    if step is not None:
        for number, parameter in enumerate(model.parameters()):
            with torch.no_grad():
                parameter.copy_(counting(parameter, step + number))
            moments = {"exp_avg": counting(parameter, -step), "exp_avg_sq": counting(parameter, 100 * step)}
            optimizer.state[parameter] = {"step": torch.tensor(float(step)), **moments}
        model[1].running_mean.fill_(rank + step)
        optimizer.param_groups[0]["lr"], scheduler.last_epoch = 0.5**step, step
        for _ in zip(range(step), loader, strict=False):
            pass
        mine.obj["rank"], state["values"] = rank, values(step)
        seed_all(10 * step + rank)
    return state


def counting(like: DTensor, start):
    whole = torch.arange(like.numel(), dtype=torch.float32).view(like.shape) + start
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def write(rank, run, resume, losses):
    state = build()
    with Checkpointer(run, state, best=Best("loss"), config={"lr": 0.5}) as ckpt:
        ckpt.restore(resume)
        for step, loss in losses.items():
            state.update(build(step))
            ckpt.save(step, metrics={"loss": loss})


def write_milestone(rank, run):
    with Checkpointer(run, build()) as ckpt:
        ckpt.restore()
        ckpt.milestone("eval", 4, range(3), list, files=lambda results: {"plot.txt": b"frozen"})


def write_run(run):
    run_ranks(3, write, run, "latest", {1: 0.2, 2: 0.1})
    assert dist_ckpt("pin", run, "--step", "2").code == 0
    run_ranks(3, write, run, 1, {3: 0.3})
    run_ranks(3, write_milestone, run)
