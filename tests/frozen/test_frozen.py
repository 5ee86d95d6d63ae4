"""Checkpoints that a release wrote open, whole, in every later one."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dist_ckpt import Checkpointer
from dist_ckpt.data.order import Order
from dist_ckpt.data.sampling import EpochOrder
from tests.frozen.job import build
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps
from tests.support.training import assert_same, snapshot


@pytest.fixture(params=["format-1"])
def frozen(request, run):
    return shutil.copytree(Path(__file__).parent / request.param, run)


def seen(state):
    weights = snapshot(state["model"], state["optimizer"])
    # Options that only some versions of torch have are not the format's business.
    weights["groups"] = [(group["lr"], group["betas"], group["weight_decay"]) for group in weights["groups"]]
    draws = random.random(), np.random.rand(), torch.rand(1)
    return weights, state["scheduler"].last_epoch, state["values"], next(iter(state["data"])), draws


def test_every_checkpoint_restores_at_its_own_size(frozen):
    def restore(rank):
        for which, step in (("latest", 3), ("best", 1), (2, 2)):
            expected, state = seen(build(step)), build()
            with Checkpointer(frozen, state, config={"lr": 0.5}) as ckpt:
                assert ckpt.restore(which, strict_config=True).step == step
            assert_same((seen(state), state["mine"].obj), (expected, {"rank": rank}))

    run_ranks(3, restore)


@pytest.mark.filterwarnings("ignore:.*differed between the saving ranks")
def test_the_run_goes_on_at_another_size(frozen):
    def go_on(rank):
        expected, state = seen(build(3)), build()
        expected[0]["weights"]["1.running_mean"].fill_(3)  # rank zero's
        with Checkpointer(frozen, state, keep_last=1) as ckpt:
            ckpt.restore()
            assert_same((seen(state), state["mine"].obj), (expected, {"all": [0, 1, 2]}))
            done = ckpt.milestone("eval", 4, range(3), lambda items: 1 / 0)
            assert (done.results, Path(done.files["plot.txt"]).read_text()) == ([0, 1, 2], "frozen")
            ckpt.save(4)

    marks = [row["marks"] for row in dist_ckpt("list", frozen, "--json").json["checkpoints"]]
    assert marks == [["best"], ["pinned", "abandoned"], ["latest"]]
    run_ranks(2, go_on)
    assert committed_steps(frozen) == [1, 2, 4]
    assert dist_ckpt("verify", frozen, "--all").code == 0


def test_a_stored_position_still_means_the_same_samples():
    found = []
    for length, epoch in ((10, 0), (10**12, 5)):
        order = Order(length, 3, seed=7, shuffle=True, drop_last=True)
        found += next(order.samples(epoch, order.slices(3, 0, 1, 1), EpochOrder(order, epoch, None, None).indices))
    assert found == [
        (0, 7602776808585780312),
        (3, 3375706563471587885),
        (8, 1133389731604915011),
        (806514582199, 5561337236237228702),
        (445880544916, 7045555466024195713),
        (328942408259, 1341076126917675060),
    ]
