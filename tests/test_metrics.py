"""Metrics that cannot be used are left out, with one warning."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dist_ckpt import Best, Checkpointer
from tests.support.ranks import run_ranks


def test_a_partial_dtensor_is_not_stored_as_the_whole(run, caplog):
    def job(rank):
        norm = distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (3,)), [Shard(0)]).norm()
        with Checkpointer(run, {"weights": torch.zeros(1)}) as ckpt:
            for step in (1, 2):
                ckpt.save(step, metrics={"partial": norm, "whole": norm.full_tensor()})
            return ckpt.restore().metrics, caplog.text.count("'partial' is not stored"), caplog.text

    metrics, warnings, text = run_ranks(3, job)[0]
    assert metrics == {"whole": pytest.approx(55**0.5)} and warnings == 1 and "full_tensor()" in text


@pytest.mark.parametrize("saves", [1, 5])
def test_a_best_metric_that_never_arrives_is_warned_of_once(run, caplog, saves):
    with Checkpointer(run, {"weights": torch.zeros(1)}, best=Best("val_loss")) as ckpt:
        for step in range(saves):
            ckpt.save(step, metrics={"val/loss": 1.0})
        assert ("'val_loss'" in caplog.text) == (saves == 5)
    assert caplog.text.count("'val_loss'") == 1 and "val/loss" in caplog.text


def test_a_best_metric_that_comes_now_and_then_is_not_warned_of(run, caplog):
    for steps in (range(5), range(5, 10)):
        with Checkpointer(run, {"weights": torch.zeros(1)}, best=Best("val_loss")) as ckpt:
            ckpt.restore()
            for step in steps:
                ckpt.save(step, metrics={"val_loss": 1.0} if step == 1 else None)
    assert "val_loss" not in caplog.text
