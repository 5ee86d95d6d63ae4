"""Under torchrun: an FSDP2 job on the given kind of device resumes bit for bit, with its tensors where they were."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import Checkpointer


def build(device, seed):
    torch.manual_seed(seed + dist.get_rank())
    model = nn.Sequential(nn.Linear(64, 1031), nn.Dropout(0.2), nn.Linear(1031, 64)).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=device.type == "cuda")
    # Larger than a file, and not contiguous.
    extras = {"turned": torch.randn(4100, 4100, device=device).T, "host": torch.randn(3)}
    return {"model": model, "optimizer": optimizer, "extras": extras}


def train(state, device, steps):
    losses = []
    for _ in range(steps):
        losses.append(state["model"](torch.randn(8, 64, device=device)).square().mean())
        losses[-1].backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["extras"]["turned"] += 1
        state["extras"]["grown"] = losses[-1].detach()
    return torch.stack(losses).tolist(), state["extras"]["turned"].cpu(), state["extras"]["host"]


def main(run, kind):
    device = torch.device(kind, int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    for name, low_memory in (("save_async", False), ("save", True)):
        state = build(device, 0)
        with Checkpointer(f"{run}/{name}", state) as ckpt:
            for step in (1, 2):  # the second save reuses the staging buffers
                train(state, device, 1)
                getattr(ckpt, name)(step)
            expected = train(state, device, 3)
        state = build(device, 77)
        with Checkpointer(f"{run}/{name}", state) as ckpt:
            assert ckpt.restore(low_memory=low_memory, read_back=True).step == 2
        assert (state["extras"]["grown"].device, state["extras"]["host"].device.type) == (device, "cpu")
        torch.testing.assert_close(train(state, device, 3), expected, rtol=0, atol=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
