"""A restore puts no second copy of a wrapper's model or optimizer on the device."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from dist_ckpt import Checkpointer
from tests.gpu.resume import assert_equal, sharded
from tests.support.training import whole

from .jobs import on_device, simulated
from .machine import machine


class Plain:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def step(self):
        self.model(torch.randn(2, 64, device="sim:0")).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def addresses(self):
        tensors = [*self.model.parameters(), *(t for state in self.optimizer.state.values() for t in state.values())]
        return [getattr(one, "_local_tensor", one).data_ptr() for one in tensors]


class AppState(Plain):
    """As in DCP's tutorial."""

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class Resetting(Plain):
    def load_state_dict(self, state):
        for parameter in self.model.parameters():
            parameter.data.zero_()
        super().load_state_dict(state)


class Average:
    """An EMA that keeps bare tensors, and takes over the ones that it is given."""

    def __init__(self, model):
        self.shadow = {name: one.detach().clone() for name, one in model.named_parameters()}

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, state):
        self.shadow = state


@simulated
def test_the_bare_tensors_of_a_wrapper_are_restored_in_place(run, device):
    saved, fresh = (Average(nn.Linear(64, 64).to(device)) for _ in range(2))
    with Checkpointer(run, {"average": saved}) as ckpt:
        ckpt.save(1)
    addresses = [one.data_ptr() for one in fresh.shadow.values()]
    machine.start_counting()
    with Checkpointer(run, {"average": fresh}) as ckpt:
        ckpt.restore()
    assert machine.device_peak == machine.device_bytes
    assert [one.data_ptr() for one in fresh.shadow.values()] == addresses
    assert_equal(fresh.shadow, saved.shadow)


@simulated
def test_the_copies_that_a_wrapper_was_given_are_freed_at_once(run, device):
    model = nn.Linear(64, 64).to(device)
    cloning = SimpleNamespace(
        state_dict=lambda: copy.deepcopy(model.state_dict()), load_state_dict=model.load_state_dict
    )
    with Checkpointer(run, {"cloning": cloning}) as ckpt:
        gc.disable()
        before = machine.device_bytes
        ckpt.save(1)
        assert machine.device_bytes == before
        ckpt.restore()
        assert machine.device_bytes == before


def build(kind, is_sharded, device):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6))).to(device)
    model = sharded(device)(model) if is_sharded else model
    return kind(model, torch.optim.AdamW(model.parameters(), fused=True))


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("kind", [Plain, AppState, Resetting])
def test_a_wrapper_is_restored_in_place(run, kind, is_sharded):
    def job(device):
        app = build(kind, is_sharded, device)
        app.step()
        with Checkpointer(run, {"app": app}) as ckpt:
            ckpt.save(1)
            expected = whole(app.state_dict()["model"]), whole(app.state_dict()["optimizer"]["state"])
            app.step()
            addresses = app.addresses()
            machine.start_counting()
            before = machine.device_bytes
            ckpt.restore(low_memory=True, read_back=True)
        assert machine.device_peak <= before + (0 if kind is not Resetting else 6 * 64 * 64 * 4)
        assert machine.device_bytes == before
        assert app.addresses() == addresses
        fresh = build(kind, is_sharded, device)
        machine.start_counting()
        before = machine.device_bytes
        with Checkpointer(run, {"app": fresh}) as ckpt:
            ckpt.restore(low_memory=True)
        # Two moments, and the gradients of the step that get_state_dict takes.
        assert machine.device_peak <= before + (2.1 if kind is Plain else 3.1) * 6 * 64 * 64 * 4
        for one in (app, fresh):
            assert_equal((whole(one.state_dict()["model"]), whole(one.state_dict()["optimizer"]["state"])), expected)

    on_device(job)
