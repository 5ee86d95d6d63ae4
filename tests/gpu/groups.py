"""The library talks over gloo groups of its own, whatever the training group is."""

import torch
import torch.distributed as dist

from dist_ckpt import Checkpointer
from dist_ckpt.threads import map_parallel
from dist_ckpt.transfer.board import Board
from dist_ckpt.transfer.links import Links
from dist_ckpt.transfer.rank_tree import RankTree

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
    """The library's connections work beside an NCCL group that is bound to a device, and leave that group usable.

    A Checkpointer of one rank makes none, and one GPU admits no second NCCL rank, so two threads play the ranks.
    """
    store = dist.PrefixStore("check", dist.group.WORLD.get_group_store())

    def play(rank):
        links = Links(rank, Board(store, rank, 2, TIMEOUT), TIMEOUT)
        links.connect([1 - rank])
        return links, RankTree(links, rank, 2).combine(rank + 1, sum)

    for links, total in map_parallel(play, [0, 1], 2):
        links.close(TIMEOUT)
        assert total == 3
    total = torch.ones((), device=device)
    dist.all_reduce(total)
    assert total.item() == 1
