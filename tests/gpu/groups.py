"""The library talks over gloo groups of its own, whatever the training group is."""

import torch
import torch.distributed as dist

from dist_ckpt import Checkpointer

from .resume import TIMEOUT, assert_equal


def nccl_unused(run, device):
    """NCCL refuses two ranks on one GPU at their first collective, so any use of the default group fails here."""
    values = torch.arange(12.0, device=device)
    expected = values.clone()
    with Checkpointer(run, {"values": values}, timeout=TIMEOUT) as ckpt:
        ckpt.save_async(1)
        ckpt.save(2)
        values.zero_()
        assert ckpt.restore().step == 2
    assert_equal(values, expected)


def gloo_beside_nccl(run, device):
    """A gloo group works beside an NCCL group that is bound to a device, and leaves that group usable.

    A Checkpointer of one rank needs no group, and one GPU admits no second NCCL rank, so this makes the group itself.
    """
    group = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(2), group=group)
    gathered = [None]
    dist.gather_object("report", gathered, group=group)
    dist.broadcast_object_list(gathered, group=group)
    assert gathered == ["report"]
    dist.destroy_process_group(group)
    total = torch.ones((), device=device)
    dist.all_reduce(total)
    assert total.item() == 1
