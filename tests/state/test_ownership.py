"""Optimizer state that only one rank keeps for each parameter."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.nn.parallel import DistributedDataParallel

from dist_ckpt import Checkpointer, StateMismatchError
from tests.state.jobs import look, mlp, restore, save
from tests.state.test_wrappers import Forwarding
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all


class Owning(optim.Optimizer):
    """As in distributed Muon, the ranks take the parameters in turn. Its writes leave a tensor's version as it is."""

    def __init__(self, parameters, style):
        super().__init__(parameters, {"lr": 0.1})
        self.style = style

    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            owner = number % dist.get_world_size()
            if owner == dist.get_rank() or "zeros" in self.style:
                state = self.state[parameter]
                momentum = state.setdefault("momentum", torch.zeros_like(parameter))
                if "wrapped" not in self.style:
                    state["step"] = state.get("step", 0) + 1
            if owner == dist.get_rank():
                parameter.data -= momentum.data.lerp_(parameter.grad, 0.3) / state.get("step", 9)
            dist.broadcast(parameter.data, owner)


def build(style):
    seed_all(0)
    model = mlp(3)
    return {"model": DistributedDataParallel(model), "optimizer": Owning(model.parameters(), style)}


def learn(state, number):
    model = state["model"].module
    model.zero_grad()
    model(torch.full([4], number + 1.0)).square().mean().backward()  # the same at any world size
    state["optimizer"].step()


def train(rank, run, style, stops):
    """Saves at each stop. Returns the weights, and how many parameters this rank had state for after the restore."""
    state = build(style)
    with Checkpointer(run, {k: Forwarding(v) if "wrapped" in style else v for k, v in state.items()}) as ckpt:
        warnings.simplefilter("ignore" if "wrapped" in style else "error", UserWarning)
        restored = ckpt.restore(read_back=True)
        step, held = restored.step if restored else 0, len(state["optimizer"].state)
        for stop in stops:
            for number in range(step, stop):
                learn(state, number)
            ckpt.save(step := stop)
    return look(state["model"]), held


@pytest.mark.parametrize("style", ["absent elsewhere", "zeros elsewhere", "wrapped", "wrapped, with zeros"])
@pytest.mark.slow
def test_owned_state_survives_any_series_of_resizes(run, style):
    ((expected, _),) = run_ranks(1, train, f"{run}-whole", style, [7])
    jobs = [(2, [1]), (2, [1]), (1, [2]), (2, [3, 4]), (2, [5]), (3, [5]), (3, [6]), (2, [7])]
    results = [run_ranks(size, train, run, style, stops) for size, stops in jobs]
    assert_same(results[-1][0][0], expected)
    if style == "absent elsewhere":  # a restart at the same size drops the spare copies
        assert [held for _, held in results[4]] == [3, 3]


def test_each_rank_gets_its_own_state_back_at_the_same_size(run, caplog):
    def work(rank):
        for style in ("absent elsewhere", "zeros elsewhere"):
            learn(state := build(style), 0)
            expected = look(state)
            for _ in range(2):
                save(run, state)
                restore(run, state := build(style), read_back=True)
                assert_same(look(state), expected)
        assert "differ" not in caplog.text

    run_ranks(2, work)


def test_copies_that_two_ranks_changed_must_be_equal(run):
    def work(rank):
        learn(state := build("zeros elsewhere"), 0)
        next(iter(state["optimizer"].state.values()))["momentum"] += rank
        with pytest.raises(StateMismatchError, match="momentum should be the same"):
            save(run, state)

    run_ranks(2, work)


def test_state_that_differs_by_rank_behind_a_wrapper_is_never_taken_for_a_spare_copy(run):
    def work(rank):
        def momentum(state):
            return next(iter(state["optimizer"].inner.state.values()))["momentum"]

        def wrapped():
            return {name: Forwarding(one) for name, one in build("wrapped, with zeros").items()}

        state = wrapped()
        learn({name: one.inner for name, one in state.items()}, 0)
        momentum(state).add_(rank + 1)
        save(run, state)
        restore(run, state := wrapped())
        if rank:
            momentum(state).add_(1)
        save(run, state)
        restore(run, again := wrapped())
        assert_same(momentum(again), momentum(state))

    run_ranks(2, work)
