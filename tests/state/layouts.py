"""One model under every parallel layout. Its widths split unevenly."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dist_ckpt import ElasticDataLoader
from tests.support.training import Samples, seed_all, whole

# The ranks of each layout, and how many of them are data-parallel.
LAYOUTS = {
    "single": (1, 1),
    "ddp": (3, 3),
    "fsdp": (3, 3),
    "hsdp": (4, 4),
    "tp": (3, 1),
    "fsdp+tp": (4, 2),
    "zero": (3, 3),
    "3 stages": (3, 1),
    "2 stages": (2, 1),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 18), nn.Linear(18, 7)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({str(number): Block() for number in range(3)})

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x


class Job:
    def __init__(self, layout, seed=0):
        rank, (size, dp_size) = dist.get_rank(), LAYOUTS[layout]
        dp_rank = rank // (size // dp_size)
        seed_all(seed)
        self.net = model = Net()
        self.pipeline = None
        if layout in ("ddp", "zero"):
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        elif layout in ("fsdp", "hsdp"):
            names = ("replicate", "shard") if layout == "hsdp" else ("shard",)
            _shard(model, init_device_mesh("cpu", (2, 2) if layout == "hsdp" else (3,), mesh_dim_names=names))
        elif layout in ("tp", "fsdp+tp"):
            mesh = init_device_mesh("cpu", (dp_size, size // dp_size), mesh_dim_names=("dp", "tp"))
            for block in model.blocks.values():
                parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            if dp_size > 1:
                _shard(model, mesh["dp"])
        elif "stages" in layout:
            for name in [name for name in model.blocks if min(int(name), size - 1) != rank]:
                del model.blocks[name]
            # With example shapes the stage needs no trial forward pass, which would draw from the RNG.
            given, made = torch.empty(6, 7, requires_grad=rank > 0), torch.empty(6, 7, requires_grad=True)
            stage = PipelineStage(model, rank, size, torch.device("cpu"), input_args=given, output_args=made)
            self.pipeline = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        seed_all(seed + 1 + (rank if self.pipeline else dp_rank))
        groups = [
            {"params": [p for p in model.parameters() if p.dim() == 2]},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        self.model = model
        if layout == "zero":
            self.optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)
        else:
            self.optimizer = torch.optim.AdamW(groups, lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)
        self.loader = ElasticDataLoader(Samples(120), 12, dp_rank=dp_rank, dp_size=dp_size)
        self.state = {"model": model, "optimizer": self.optimizer, "scheduler": self.scheduler, "data": self.loader}

    def train(self, steps):
        """Returns this rank's losses."""
        losses = []
        for _, (_, features) in zip(range(steps), self.loader, strict=False):
            if self.pipeline is None:
                losses.append((self.model(features) - features.flip(1)).square().mean())
                losses[-1].backward()
            elif dist.get_rank() == dist.get_world_size() - 1:
                self.pipeline.step(target=features.flip(1), losses=(mine := []))
                losses += mine
            else:
                self.pipeline.step(*[features][dist.get_rank() :])
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return [loss.item() for loss in losses]

    def snapshot(self):
        """The whole job's state, the same in every layout."""
        moments = getattr(self.optimizer, "optim", self.optimizer).state
        mine = {f"weight {name}": whole(value) for name, value in self.net.state_dict().items()}
        mine |= {f"moments {name}": whole(moments[p]) for name, p in self.net.named_parameters() if moments.get(p)}
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, mine)
        rates = [(group["lr"], group["weight_decay"]) for group in self.optimizer.param_groups]
        merged = {name: value for part in parts for name, value in part.items()}
        return merged, rates, self.scheduler.state_dict(), self.loader.state_dict()["consumed"]


def _shard(model, mesh):
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
