"""The other ways in which the device's tensors are stored: on the nodes, and in files that checkpoints share."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist

from dist_ckpt import Checkpointer

from .resume import TIMEOUT, Job, assert_equal, sharded


def nodes(run, device):
    """Each rank is a node. Steps follow each other at once, so local saves overlap with those to the run."""
    os.environ["GROUP_RANK"] = str(dist.get_rank())
    folder = f"{run}-node-{dist.get_rank()}"
    options = {"every_steps": 3, "local_dir": folder, "local_every_steps": 1, "timeout": TIMEOUT}
    job, events = Job(device, 0, sharded(device), fused=True), []
    with Checkpointer(run, job.state, on_event=events.append, **options) as ckpt:
        ckpt.restore()
        for step in range(1, 6):
            job.train(1)
            ckpt.maybe_save(step)
        expected = job.finish()
    assert not [event for event in events if event.kind == "local_failed"]
    for is_lost in (False, True):
        if is_lost and dist.get_rank() == 0:
            shutil.rmtree(folder)
        job = Job(device, 50, sharded(device), fused=True)
        with Checkpointer(run, job.state, **options) as ckpt:
            restored = ckpt.restore()
        assert (restored.step, restored.tier) == (5, "local")
        assert_equal(job.finish(), expected)
    job = Job(device, 50, sharded(device), fused=True)
    with Checkpointer(run, job.state, timeout=TIMEOUT) as ckpt:
        assert ckpt.restore(3).step == 3
    job.train(2)
    assert_equal(job.finish(), expected)


def incremental(run, device):
    """Unchanged files are linked, and one changed number in a frozen tensor is still saved."""
    size = 2**24 if device.type == "cuda" else 2**19
    state = {"frozen": [torch.randn(size, device=device) for _ in range(3)], "trained": torch.zeros(8, device=device)}
    expected = {}
    with Checkpointer(run, state, incremental=True) as ckpt:
        for step in range(1, 9):
            state["trained"] += 1
            if step == 7:
                state["frozen"][1][-5] += 1
            expected[step] = [tensor.clone() for tensor in (*state["frozen"], state["trained"])]
            (ckpt.save if step % 3 == 0 else ckpt.save_async)(step)
        ckpt.wait()
        assert any(path.stat().st_nlink > 1 for path in Path(run).rglob("*.safetensors"))
        for step, tensors in expected.items():
            ckpt.restore(step)
            assert_equal([*state["frozen"], state["trained"]], tensors)
