"""Tensors that span several files and many checksum blocks."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dist_ckpt import Checkpointer
from dist_ckpt.format import shards
from dist_ckpt.sources.checkpoint import Checkpoint
from tests.state.jobs import restore, save
from tests.support.ranks import run_ranks
from tests.support.runs import folder_of


def numbers(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)


@pytest.mark.parametrize("background", [False, True])
def test_a_tensor_larger_than_a_file_with_any_strides(location, monkeypatch, background):
    monkeypatch.setattr(shards, "FILE_BYTES", 2 * 2**20)
    state = {"flat": numbers(1201, 1009), "turned": numbers(1009, 601).T, "small": numbers(3)}
    expected = {name: tensor.clone() for name, tensor in state.items()}
    with Checkpointer(location, state) as ckpt:
        (ckpt.save_async if background else ckpt.save)(1)
        for low_memory in (False, True):
            for tensor in state.values():
                tensor.zero_()
            ckpt.restore(low_memory=low_memory)
            assert all(torch.equal(state[name], expected[name]) for name in state)
    assert max(folder_of(location, 1).sizes().values()) <= 2 * 2**20 + 4096


def test_a_resharded_restore_reads_little_more_than_it_needs(run):
    def sharded(tensor, size):
        return distribute_tensor(tensor, init_device_mesh("cpu", (size,)), [Shard(0)], src_data_rank=None)

    def read(rank):
        live, events = sharded(torch.zeros(1001, 512, dtype=torch.int32), 3), []
        with Checkpointer(run, {"w": live}, on_event=events.append) as ckpt:
            ckpt.restore()
        assert torch.equal(live.full_tensor(), numbers(1001, 512))
        return events[0].bytes / live.to_local().nbytes

    run_ranks(4, lambda rank: save(run, {"w": sharded(numbers(1001, 512), 4)}))
    assert all(1 <= ratio <= 1.25 for ratio in run_ranks(3, read))


def test_replicas_are_spread_over_the_ranks_and_stored_once(run):
    def build():
        torch.manual_seed(0)
        return {"model": torch.nn.Sequential(*(torch.nn.Linear(200, 200, bias=False) for _ in range(6)))}

    run_ranks(3, lambda rank: save(run, build()))
    checkpoint = Checkpoint(folder_of(run, 1))
    stored = [sum(piece.size for file in checkpoint.receipt(rank).files for piece in file.pieces) for rank in range(3)]
    assert stored == [2 * 200 * 200 * 4] * 3
    assert restore(run, build(), read_back=True).saved_world_size == 3
