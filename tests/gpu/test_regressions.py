"""Faults that show on a GPU, reduced to what the CPU can show of them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dist_ckpt import Checkpointer
from tests.gpu.resume import assert_equal
from tests.support.ranks import run_ranks


def step(model, optimizer):
    model(torch.randn(2, 4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.ASGD, torch.optim.Adafactor])
def test_a_rollback_moves_no_optimizer_state(run, kind, low_memory):
    """A captured CUDA graph goes on using the old addresses."""
    model = nn.Linear(4, 3)
    optimizer = kind(model.parameters())

    def tensors():
        return [tensor for one in model.parameters() for _, tensor in sorted(optimizer.state[one].items())]

    step(model, optimizer)
    before, expected = tensors(), [tensor.clone() for tensor in tensors()]
    with Checkpointer(run, {"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.save(1)
        step(model, optimizer)
        ckpt.restore(low_memory=low_memory)
    assert [tensor.data_ptr() for tensor in tensors()] == [tensor.data_ptr() for tensor in before]
    assert_equal(tensors(), expected)


def test_state_that_has_become_the_rate_tensor_is_not_restored_into_it(run):
    model, rate = nn.Linear(4, 3), torch.tensor(0.5)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    optimizer.state[model.weight]["step_size"] = torch.tensor(2.0)
    with Checkpointer(run, {"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.save(1)
        optimizer.state[model.weight]["step_size"] = rate  # as LBFGS may do
        ckpt.restore()
    assert (rate, optimizer.state[model.weight]["step_size"]) == (0.5, 2.0)


def _resume_offloaded(rank, run):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def offloaded(columns, value):
        """As FSDP2 with CPUOffloadPolicy makes them: the mesh is of GPUs, and the shard is on the host."""
        local = torch.empty(3 - rank, columns, device="meta")
        shell = DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size([5, columns]), stride=(columns, 1))
        return DTensor(torch.full(local.shape, value), shell._spec, requires_grad=False)

    def build():
        model = nn.ParameterDict({"weight": nn.Parameter(offloaded(4, 1.0))})
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    state, saved = build(), {"moment": offloaded(4, 2.0 + rank), "row_variance": offloaded(1, 4.0 + rank)}
    state["optimizer"].state[state["model"]["weight"]] = saved
    with Checkpointer(run, state) as ckpt:
        ckpt.save(1)
    state = build()
    with Checkpointer(run, state) as ckpt:
        ckpt.restore(read_back=True)
    for name, tensor in state["optimizer"].state[state["model"]["weight"]].items():
        assert (tensor.device_mesh, tensor.placements, tensor.shape) == (mesh, (Shard(0),), saved[name].shape)
        assert_equal(tensor.to_local(), saved.pop(name).to_local())
    assert not saved


def test_the_state_of_offloaded_parameters_stays_on_the_host(run):
    run_ranks(2, _resume_offloaded, run)
