"""The states that are measured."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH = 768


def _block():
    sizes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), *layers.values())


def gpt2(layers=12, layout="fsdp", vocabulary=50257):
    """GPT-2 small's shapes with AdamW's moments: 1.5 GB with 12 layers, 0.8 GB with 4."""
    return with_moments(gpt2_model(layers, layout, vocabulary), seed=dist.get_rank() if layout == "fsdp" else 0)


def gpt2_model(layers, layout, vocabulary=50257):
    """Its weights are not initialised."""
    with torch.device("meta"):
        blocks = [_block() for _ in range(layers)]
        model = nn.Sequential(nn.Embedding(vocabulary, WIDTH), nn.Embedding(1024, WIDTH), *blocks, nn.LayerNorm(WIDTH))
    if layout == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    return model.to_empty(device="cpu")


def small_tensors():
    """2,500 replicated parameters of 16 KiB, each with two moments and a step: 10,000 tensors."""
    groups = (nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(50)) for _ in range(50))
    return with_moments(nn.ModuleList(groups), seed=0)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@torch.no_grad()
def with_moments(model, seed):
    noise = torch.rand(1 << 22, generator=torch.Generator().manual_seed(seed))

    def fill(tensor):
        for part in local(tensor).view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
        return tensor

    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in map(fill, model.parameters()):
        if parameter.requires_grad:
            moments = {name: fill(torch.empty_like(parameter)) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return model, optimizer


@torch.no_grad()
def local_tensors(model, optimizer):
    moments = (value for state in optimizer.state.values() for value in state.values())
    return [local(tensor).detach() for tensor in (*model.parameters(), *moments)]
