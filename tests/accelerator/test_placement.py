"""After a restore each tensor and each generator is on the device where it belongs."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dist_ckpt import Checkpointer, ElasticDataLoader
from tests.gpu.resume import assert_equal, sharded

from .jobs import on_device, simulated
from .machine import machine


class Wrapper:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


class Table:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


HOLDERS = {
    "module": lambda model: model,
    "wrapper": Wrapper,
    "optimizer": lambda model: torch.optim.SGD(model.parameters()),
    "dict": lambda model: {"weight": model.weight.detach()},
    "object": lambda model: Table(model.weight.detach()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_tensors_tell_the_device_when_the_current_one_is_another(run, holder):
    """The script says model.to("cuda:1"), and never calls set_device."""

    def job(device):
        machine.first_device = 1

        def build(seed, **extras):
            torch.manual_seed(seed)
            return {"held": HOLDERS[holder](nn.Linear(4, 3).to(device)), "extras": extras}

        def draws():
            return torch.rand(3, device=device), torch.sim.get_rng_state(1)

        state = build(0, loss=torch.ones(2, device=device), device=device) if holder != "object" else build(0)
        with Checkpointer(run, state) as ckpt:
            draws()
            ckpt.save_async(1)
            ckpt.save(2)
            ckpt.milestone("evaluation", 2, [0], lambda items: [draws()[0].sum().item()])
        expected, fresh = draws(), build(1)
        with Checkpointer(run, fresh) as ckpt:
            ckpt.restore(read_back=True)
        assert_equal(draws(), expected)
        assert fresh["extras"].pop("device", None) == state["extras"].pop("device", None)
        assert_equal(fresh["extras"], state["extras"])
        assert torch.accelerator.current_device_index() == 1

    on_device(job)


def test_a_new_rank_seeds_the_generator_of_its_own_device(run):
    def job(is_resuming, device):
        machine.first_device = 1
        torch.manual_seed(0)
        with Checkpointer(run, {"model": nn.Linear(4, 3).to(device)}) as ckpt:
            torch.manual_seed(dist.get_rank())
            unseeded = torch.sim.get_rng_state(0)
            if not is_resuming:
                return ckpt.save(1)
            return "rng/sim" in ckpt.restore().reseeded, torch.equal(torch.sim.get_rng_state(0), unseeded)

    on_device(job, False, ranks=2)
    assert on_device(job, True, ranks=3) == [(False, True), (False, True), (True, False)]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_optimizer_state_that_was_kept_on_the_host_returns_there(run, is_sharded):
    def job(device):
        def build():
            model = nn.Linear(4, 3, bias=False).to(device)
            return {
                "model": sharded(device)(model) if is_sharded else model,
                "opt": torch.optim.SGD(model.parameters()),
            }

        saved, fresh = build(), build()
        weight = saved["model"].weight
        kept = {
            "offloaded": torch.ones_like(weight, device="cpu"),
            "rows": torch.ones(3),
            "moment": weight.detach() * 2,
        }
        saved["opt"].state[weight] = kept
        with Checkpointer(run, saved) as ckpt:
            ckpt.save(1)
        with Checkpointer(run, fresh) as ckpt:
            ckpt.restore(read_back=True)
        restored = fresh["opt"].state[fresh["model"].weight]
        assert {name: one.device for name, one in restored.items()} == {name: one.device for name, one in kept.items()}

    on_device(job)


@simulated
def test_a_default_device_changes_nothing(run, device):
    data = torch.arange(16.0).view(8, 2)
    torch.set_default_device(device)
    model, loader = nn.Linear(2, 3), ElasticDataLoader(data, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(next(iter(loader)).to(device)).sum().backward()
    optimizer.step()
    noise = SimpleNamespace(generator=torch.Generator(), blob=bytes(20_000))
    with Checkpointer(run, {"model": model, "optimizer": optimizer, "data": loader, "noise": noise}) as ckpt:
        ckpt.save_async(1)
        ckpt.save(2)
        expected = next(iter(loader))
        ckpt.restore(read_back=True)
    assert_equal(next(iter(loader)), expected)
