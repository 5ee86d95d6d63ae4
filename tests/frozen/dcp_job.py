"""The job that wrote `format-1-dcp` with `dcp.save` and a `StorageWriter`. Its state at a step is a formula.

`freeze.py` runs `write_run` against the release that defines the format.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from dist_ckpt import StorageWriter
from tests.frozen.job import FrozenPhase, counting
from tests.support.ranks import run_ranks

# The last layer has 2 rows, so one of the 3 ranks that saved it had an empty shard.
SHAPES = {"0.weight": (5, 4), "0.bias": (5,), "1.weight": (2, 5), "1.bias": (2,)}


def whole_tensors(start):
    """A whole tensor for each parameter, which counts up from `start` plus the parameter's number."""
    return {
        name: torch.arange(float(torch.Size(shape).numel())).view(shape) + start + number
        for number, (name, shape) in enumerate(SHAPES.items())
    }


def awkward_tensors(step):
    return {
        # Negative zero, a NaN with a payload, infinity and a subnormal number.
        "odd floats": torch.tensor([-(2**31), 0x7FC00123, 0x7F800000, step], dtype=torch.int32).view(torch.float32),
        "transposed": (torch.arange(6).view(2, 3) + step).to(torch.bfloat16).T,
        "a/b%c.d": torch.tensor([True, False, True]),
        "complex": torch.tensor([step + 2j]),
        "scalar": torch.tensor(2**40 + step),
        "empty": torch.zeros(0, 3),
    }


def awkward_values(step):
    return {
        "step": step,
        "huge": 2**70,
        "text": "é\0",
        "nothing": None,
        "mixed": (-float("inf"), b"\0\xff", 1j, {1, 2}, torch.bfloat16),
        "phase": FrozenPhase(step),
        "long bytes": bytes([step]) * 17_000,  # too long for the manifest, so it goes into a shard file
    }


def build(step=None):
    """The dict for `dcp.save`. With no step, one for `dcp.load`, in which every value is wrong."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 ** (step or 0))
    columns = torch.arange(14.0).view(2, 7) * (step or 0)
    if step is None:
        tensors = {name: torch.full_like(tensor, 7) for name, tensor in awkward_tensors(0).items()}
        values = dict.fromkeys(awkward_values(0), "not loaded")
    else:
        tensors, values = awkward_tensors(step), awkward_values(step)
        for number, parameter in enumerate(model.parameters()):
            with torch.no_grad():
                parameter.copy_(counting(parameter, step + number))
            optimizer.state[parameter] = {
                "step": torch.tensor(float(step)),
                "exp_avg": counting(parameter, number - step),
                "exp_avg_sq": counting(parameter, number + 100 * step),
            }
    weights, moments = get_state_dict(model, optimizer)
    # Options that only some versions of torch have are not the format's business.
    groups = [{name: group[name] for name in ("lr", "betas", "params")} for group in moments["param_groups"]]
    return {
        "model": weights,
        "optimizer": {"state": moments["state"], "param_groups": groups},
        "extra": {"columns": distribute_tensor(columns, mesh, [Shard(1)]), "tensors": tensors, "values": values},
    }


def write_run(run):
    """Two jobs of 3 ranks. The first labels its step, and the second takes the next one."""
    run_ranks(3, lambda rank: bool(dcp.save(build(5), storage_writer=StorageWriter(run, step=5))))
    run_ranks(3, lambda rank: bool(dcp.save(build(6), storage_writer=StorageWriter(run))))
