"""The jobs that wrote `format-1-backed-up` and `format-1-damaged`, on 2 ranks. Their state at a step is a formula.

`freeze.py` runs the two `write_` functions against the release that defines the format.
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import Checkpointer, ElasticDataLoader
from tests.frozen.job import counting
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all, whole

BAD_MANIFEST = "step-00000003-g1-3/manifest.json"
BAD_SHARD = "step-00000004-g1-4/rank-00001-000.safetensors"
UNCOMMITTED = "step-00000005-g1-5"


def build():
    model = fully_shard(nn.Linear(3, 5, bias=False), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "data": ElasticDataLoader(range(60), 6, shuffle=False), "progress": {"step": 0}}


def advance(state):
    """Take one step, and return its number."""
    step = state["progress"]["step"] = state["progress"]["step"] + 1
    with torch.no_grad():
        state["model"].weight.copy_(counting(state["model"].weight, 100 * step))
    next(iter(state["data"]))
    seed_all(0)  # the same on all ranks, so that the generators are stored once
    return step


def weights_at(step):
    return {"weight": torch.arange(15.0).view(5, 3) + 100 * step}


def assert_at(state, step):
    assert_same(whole(state["model"].state_dict()), weights_at(step))
    assert (state["progress"], state["data"].state_dict()["consumed"]) == ({"step": step}, 6 * step)


def squares(numbers):
    return [number**2 for number in numbers]


def write_backed_up_run(folder):
    """Two jobs save steps 1 and 2, then 3 and 4. The run keeps three steps, so only the backup still has step 1."""

    def train(rank):
        state = build()
        with Checkpointer(folder / "run", state, keep_last=3, backup_to=folder / "backup") as ckpt:
            ckpt.restore()
            for _ in range(2):
                step = advance(state)
                if step == 2:
                    ckpt.milestone("eval", 2, range(5), squares, files=lambda found: {"sum.txt": b"%d" % sum(found)})
                ckpt.save(step, metrics={"loss": 1 / step})
                while not list(folder.glob(f"backup/step-{step:08d}-*/manifest.json")):
                    time.sleep(0.01)

    run_ranks(2, train)
    run_ranks(2, train)


def write_damaged_run(run):
    """Steps 1 and 2 are sound, 3 has a bad manifest, 4 a bad shard, and 5 is as a kill during its save leaves it."""

    def train(rank):
        state = build()
        with Checkpointer(run, state) as ckpt:
            for _ in range(5):
                ckpt.save(advance(state))

    run_ranks(2, train)
    for name, position in ((BAD_MANIFEST, 1000), (BAD_SHARD, -1)):
        data = bytearray((run / name).read_bytes())
        data[position] ^= 1
        (run / name).write_bytes(data)
    for name in ("manifest.json", "rank-00001.json"):
        (run / UNCOMMITTED / name).unlink()
