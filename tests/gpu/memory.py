"""What a restore takes of the device's memory."""

import os
from pathlib import Path

import torch
from torch import nn

from dist_ckpt import Checkpointer

from .resume import assert_equal


def _build(device):
    width = 2048 if device.type == "cuda" else 16
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(8))).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def _trained(device):
    state = _build(device)
    for parameter in state["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def _assert_restores(location, saved, device, *, peak):
    """`peak` is the most that the restore may allocate, in models. The optimizer's moments are two."""
    fresh, api = _build(device), torch.accelerator
    size = sum(one.nbytes for one in fresh["model"].parameters())
    if device.type != "cpu":
        api.reset_peak_memory_stats(device)
        before = api.memory_allocated(device)
    with Checkpointer(location, fresh) as ckpt:
        assert ckpt.restore().step == 1
    if device.type != "cpu":
        assert api.max_memory_allocated(device) - before <= (peak + 0.1) * size
        assert api.memory_allocated(device) - before <= 2.1 * size
    assert_equal(fresh["model"].state_dict(), saved["model"].state_dict())
    assert_equal(fresh["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])


def fallback(run, device):
    """Damaged checkpoints leave nothing on the device, and a local disk needs no second copy of the model."""
    with Checkpointer(run, saved := _trained(device)) as ckpt:
        ckpt.save(1)
        for step in (2, 3):
            with open(min(Path(ckpt.save(step)).glob("*.safetensors")), "r+b") as file:
                file.seek(-9, os.SEEK_END)
                file.write(b"damaged!")
    _assert_restores(run, saved, device, peak=2)


def other_store(run, device):
    """From a store that is not a local disk, the model's data waits in spare device memory."""
    with Checkpointer(f"memory://{run}", saved := _trained(device)) as ckpt:
        ckpt.save(1)
    _assert_restores(f"memory://{run}", saved, device, peak=3)
