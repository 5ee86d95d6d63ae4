"""Ranks that need the same tensors from an object store fetch them once between them."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dist_ckpt import Checkpointer, CheckpointError, PartialRestoreError, PerRank
from dist_ckpt.storage import mounts
from dist_ckpt.storage.s3.store import S3Store
from dist_ckpt.transfer import ring
from dist_ckpt.transfer.gloo import GlooGroup
from tests.support.ranks import run_ranks
from tests.support.runs import flip_byte, folder_of
from tests.support.training import assert_same


def trained(seed, steps=1):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), *(torch.nn.Linear(190, 190) for _ in range(5)))
    model.to(memory_format=torch.channels_last).register_buffer("flags", torch.rand(1001) > 0.5)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(1, 3, 3, 192)).square().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def contents(state):
    return {name: one.state_dict() for name, one in state.items()}


@pytest.fixture(autouse=True)
def small_parcels(monkeypatch):
    monkeypatch.setattr(ring, "_PARCEL_BYTES", 2**16)


@pytest.fixture
def mount(run, monkeypatch):
    """A run that seems to be on a network mount."""
    monkeypatch.setattr(mounts, "_OWN_DISKS", set())
    return run


def test_four_replicas_fetch_one_checkpoint_between_them(s3_location):
    def job(rank):
        saved, fetched, read_into = trained(0), [], S3Store.read_into
        S3Store.read_into = lambda *args: fetched.append(sum(map(len, args[-1]))) or read_into(*args)
        with Checkpointer(s3_location, saved) as ckpt:
            ckpt.save(1)
        for steps, low_memory in ((0, None), (1, None), (1, True)):
            state = trained(1 + rank, steps)
            with Checkpointer(s3_location, state) as ckpt:
                fetched.clear()
                ckpt.restore(low_memory=low_memory)
            assert_same(contents(state), contents(saved))
            yield sum(fetched)

    fetched = torch.tensor(run_ranks(4, lambda rank: list(job(rank)))) / sum(folder_of(s3_location, 1).sizes().values())
    assert (fetched.sum(0) < torch.tensor([1.05, 1.05, 2.1])).all()
    assert (fetched[:, :2] < 0.5).all()


def test_only_ranks_that_hold_the_same_shard_share_it(mount):
    def job(rank):
        mesh, events = init_device_mesh("cpu", (2, 2)), []

        def state_of(offset):
            whole = torch.arange(40_000.0).view(200, 200) + offset
            layouts = {"rows": [Replicate(), Shard(0)], "columns": [Shard(1), Replicate()], "own": [Shard(0), Shard(1)]}
            state = {name: distribute_tensor(whole + len(name), mesh, layout) for name, layout in layouts.items()}
            return {**state, "mine": PerRank({"noise": torch.full((10_000,), offset + rank)})}

        with Checkpointer(mount, saved := state_of(0)) as ckpt:
            ckpt.save(1)
        with Checkpointer(mount, state := state_of(7), on_event=events.append) as ckpt:
            ckpt.restore(read_back=True)
        assert all(torch.equal(state[name].to_local(), saved[name].to_local()) for name in ("rows", "columns", "own"))
        return events[-1].bytes

    assert sum(run_ranks(4, job)) < 1.1 * sum(folder_of(mount, 1).sizes().values())


def test_damage_that_one_rank_finds_makes_all_fall_back(mount):
    def job(rank):
        with Checkpointer(mount, trained(1)) as ckpt:
            ckpt.save(1)
        state = trained(3)
        with Checkpointer(mount, state) as ckpt:
            ckpt.restore()
            state["model"][1].bias.data += 1
            ckpt.save(2)
            if rank == 0:
                flip_byte(folder_of(mount, 2), "rank-00002-000.safetensors", 20_000)
            dist.barrier()
            assert ckpt.restore().step == 1
        assert_same(contents(state), contents(trained(1)))

    run_ranks(3, job)


@pytest.mark.parametrize(("steps", "error"), [(0, CheckpointError), (1, PartialRestoreError)])
def test_bytes_that_are_damaged_between_ranks_reach_no_tensor(mount, steps, error):
    def job(rank):
        with Checkpointer(mount, saved := trained(0)) as ckpt:
            ckpt.save(1)
        relay, state = GlooGroup.relay, trained(1, steps)

        def spoil(group, outgoing, to, incoming, source):
            relay(group, outgoing, to, incoming, source)
            if rank == 1 and len(incoming) > 1000:
                incoming[:1000] = b"\x7f" * 1000

        GlooGroup.relay = spoil
        with Checkpointer(mount, state) as ckpt:
            with pytest.raises(error, match="damaged on the network") as raised:
                ckpt.restore()
            assert raised.type is error
            assert all(parameter.abs().max() < 1 for parameter in state["model"].parameters())
            GlooGroup.relay = relay
            ckpt.restore()
        assert_same(contents(state), contents(saved))

    run_ranks(3, job)
