"""Optimizer state that only one rank keeps for each parameter."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.nn.parallel import DistributedDataParallel

from dist_ckpt import Checkpointer
from tests.state.jobs import look, mlp
from tests.state.test_wrappers import Forwarding
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all


class Owning(optim.Optimizer):
    """As in distributed Muon, the ranks take the parameters in turn. Its writes leave no trace in a tensor's version."""

    def __init__(self, parameters, counts):
        super().__init__(parameters, {"lr": 0.1})
        self.counts = counts

    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            owner = number % dist.get_world_size()
            if owner == dist.get_rank():
                state = self.state[parameter]
                momentum = state.setdefault("momentum", torch.zeros_like(parameter))
                if self.counts:
                    state["step"] = state.get("step", 0) + 1
                parameter.data -= momentum.data.lerp_(parameter.grad, 0.3) / state.get("step", 9)
            dist.broadcast(parameter.data, owner)


def train(rank, run, is_wrapped, stops):
    """Saves at each stop. Returns the weights, and how many parameters this rank had state for after the restore."""
    seed_all(0)
    model = mlp(3)
    optimizer = Owning(model.parameters(), counts=not is_wrapped)
    state = {"model": DistributedDataParallel(model), "optimizer": optimizer}
    with Checkpointer(run, {k: Forwarding(v) if is_wrapped else v for k, v in state.items()}) as ckpt:
        warnings.simplefilter("ignore" if is_wrapped else "error", UserWarning)
        restored = ckpt.restore(read_back=True)
        step, held = restored.step if restored else 0, len(optimizer.state)
        for stop in stops:
            for number in range(step, stop):
                model.zero_grad()
                model(torch.full([4], number + 1.0)).square().mean().backward()  # the same at any world size
                optimizer.step()
            ckpt.save(step := stop)
    return look(model), held


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_owned_state_survives_any_series_of_resizes(run, is_wrapped):
    ((expected, _),) = run_ranks(1, train, f"{run}-whole", is_wrapped, [8])
    jobs = [(1, [1]), (2, [2, 3]), (2, [4]), (3, [4]), (3, [5]), (2, [6]), (1, [8])]
    results = [run_ranks(size, train, run, is_wrapped, stops) for size, stops in jobs]
    assert_same(results[-1][0][0], expected)
    if not is_wrapped:  # a restart at the same size drops the spare copies
        assert [held for _, held in results[2]] == [3, 3]


def test_state_that_no_other_rank_ever_had_survives_a_resize(run):
    ((expected, _),) = run_ranks(1, train, f"{run}-whole", False, [4])
    for size, stops in ((3, [2]), (3, [2]), (2, [4])):
        (weights, _), *_ = run_ranks(size, train, run, False, stops)
    assert_same(weights, expected)
