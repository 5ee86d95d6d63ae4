"""A run that the release's `StorageWriter` wrote."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from dist_ckpt import StorageReader, StorageWriter
from tests.frozen.dcp_job import SHAPES, awkward_tensors, awkward_values, build, whole_tensors
from tests.frozen.listing import sound_steps
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, whole


def expected(step):
    first, second = whole_tensors(-step), whole_tensors(100 * step)
    moments = {
        name: {"step": torch.tensor(float(step)), "exp_avg": first[name], "exp_avg_sq": second[name]} for name in SHAPES
    }
    group = {"lr": 0.5**step, "betas": (0.9, 0.999), "params": list(SHAPES)}
    return {
        "model": whole_tensors(step),
        "optimizer": {"state": moments, "param_groups": [group]},
        "extra": {
            "columns": torch.arange(14.0).view(2, 7) * step,
            "tensors": awkward_tensors(step),
            "values": awkward_values(step),
        },
    }


def assert_loads(reader, step):
    state = build()
    dcp.load(state, storage_reader=reader)
    assert_same(whole(state), whole(expected(step)))
    assert_same(state["extra"]["values"], awkward_values(step))  # `whole` turns tuples into lists


@pytest.mark.parametrize("size", [3, 2])
def test_every_checkpoint_loads(thaw, size):
    run = thaw("format-1-dcp")

    def load(rank):
        assert_loads(StorageReader(run), 6)
        assert_loads(StorageReader(run, step=5), 5)

    run_ranks(size, load)


def test_the_run_goes_on(thaw):
    run = thaw("format-1-dcp")

    def go_on(rank):
        dcp.save(build(7), storage_writer=StorageWriter(run, keep_last=2))
        assert_loads(StorageReader(run), 7)

    run_ranks(2, go_on)
    assert sound_steps(run) == [6, 7]
