"""Making, reading and damaging runs in any store."""

import torch

from dist_ckpt import Checkpointer
from dist_ckpt.run.run import Run
from dist_ckpt.storage import open_store


def tiny_state(value=-1):
    return {"weights": torch.full((5, 3), float(value))}


def save_steps(location, steps, *, resume="latest", metrics=None, **options):
    """One job that restores, then saves each step with that number in its weights. `metrics` is by step."""
    state = tiny_state()
    with Checkpointer(location, state, **options) as ckpt:
        if resume is not None:
            ckpt.restore(resume)
        for step in steps:
            state["weights"].fill_(step)
            ckpt.save(step, metrics=(metrics or {}).get(step))


def restore_tiny(location, which="latest", **options):
    """The result of a restore, after checking that the weights are those of its step."""
    state = tiny_state()
    with Checkpointer(location, state, **options) as ckpt:
        restored = ckpt.restore(which)
    assert torch.equal(state["weights"], tiny_state(restored.step if restored else -1)["weights"])
    return restored


def entries(location):
    """Oldest first."""
    return Run(open_store(location)).entries()[::-1]


def committed_steps(location):
    return [entry.id.step for entry in entries(location) if entry.committed]


def folder_of(location, step):
    return [entry.folder for entry in entries(location) if entry.id.step == step][-1]


def read_file(folder, name):
    return folder.read(name, 2**30)


def flip_byte(folder, name, position=-1):
    data = bytearray(read_file(folder, name))
    data[position] ^= 0x10
    folder.put(name, bytes(data))
