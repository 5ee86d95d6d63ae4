"""Optimizers with a state dict of their own, dicts keyed by parameter, and groups that were added during the run."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

from dist_ckpt import PerRank, StateMismatchError
from tests.state.jobs import assert_refused, assert_resumes, learn, look, mlp, restore, save
from tests.state.test_optimizer import Wrapper, job, trained
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all


class Lookahead(optim.Optimizer):
    """Like most such wrappers, it never calls Optimizer.__init__."""

    def __init__(self, base, pack=dict):
        self.base, self.pack, self.count = base, pack, 0
        self.slow = [parameter.detach().clone() for parameter in base.param_groups[0]["params"]]

    param_groups = property(lambda self: self.base.param_groups)

    def zero_grad(self):
        self.base.zero_grad()

    def step(self, closure):
        loss, self.count = self.base.step(closure), self.count + 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.count % 2 == 0:
                fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss

    def state_dict(self):
        return self.pack({"slow": self.slow, "base": self.base.state_dict(), "count": self.count})

    def load_state_dict(self, state):
        state = dict(state)
        self.slow, self.count = state["slow"], state["count"]
        self.base.load_state_dict(state["base"])


class Forwarder(Lookahead):
    """Its state dict is the usual one, but it has no `state`."""

    def step(self, closure):
        return self.base.step(closure)

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)


def weights(state):
    return look(state["model"])


@pytest.mark.parametrize(
    "pack",
    [dict, lambda state: list(state.items()), lambda state: {**state, "state": {}, "param_groups": []}],
    ids=["other keys", "a list", "the usual keys"],
)
def test_a_state_dict_of_its_own_resumes(run, pack):
    assert_resumes(run, lambda: job(m := mlp(), Lookahead(optim.Adam(m.parameters(), 0.1), pack)), final=weights)


def test_an_optimizer_that_only_forwards_its_state_dict_resumes(run):
    assert_resumes(run, lambda: job(m := mlp(), Forwarder(optim.Adam(m.parameters(), 0.1))), [3], final=weights)


def test_a_state_dict_of_its_own_resumes_per_rank(run):
    def build():
        state, step = job(model := mlp(), Lookahead(optim.Adam(model.parameters(), 0.1)))
        return {**state, "optimizer": PerRank(state["optimizer"])}, step

    assert_resumes(run, build, final=weights)


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (optim.Adam, "Lookahead in the checkpoint and Adam here"),
        (lambda parameters: Lookahead(optim.RMSprop(parameters)), "Adam in the checkpoint and RMSprop here"),
    ],
)
def test_a_state_dict_of_its_own_fits_only_its_own_classes(run, make, match):
    save(run, job(model := mlp(), Lookahead(optim.Adam(model.parameters())))[0])
    state, _ = job(model := mlp(), make(model.parameters()))
    with pytest.raises(StateMismatchError, match=match):
        restore(run, state)
    assert restore(run, state, only="model").step == 1


def in_backward(place=lambda optimizers: optimizers, order=list):
    model = mlp()
    optimizers = {parameter: optim.Adam([parameter], 0.1) for parameter in order(list(model.parameters()))}
    schedulers = {parameter: optim.lr_scheduler.StepLR(one, 2) for parameter, one in optimizers.items()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()
        schedulers[parameter].step()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    state = {"model": model, "optimizers": place(optimizers), "schedulers": schedulers}
    return state, lambda _: model(torch.randn(4)).square().sum().backward()


@pytest.mark.parametrize(
    "place",
    [lambda one: one, PerRank, lambda one: {"epoch": 1, "all": one}, lambda one: {p: (o,) for p, o in one.items()}],
    ids=["top", "per rank", "beside a value", "in tuples"],
)
def test_a_dict_keyed_by_parameter_resumes(run, place):
    assert_resumes(run, lambda: in_backward(place), [3], final=weights)


def test_a_dict_keyed_by_parameter_matches_by_name(run):
    save(run, saved := trained(*in_backward()))
    restore(run, state := in_backward(order=reversed)[0])
    assert_same(*look([[one["optimizers"][p] for p in one["model"].parameters()] for one in (state, saved)]))


def test_a_dict_keyed_by_parameter_is_exported_by_name(run, tmp_path):
    save(run, trained(*in_backward(lambda one: {"epoch": 1, "all": one})))
    dist_ckpt("export", run, tmp_path / "state.pt", "--format", "torch")
    assert torch.load(tmp_path / "state.pt")["optimizers"]["all"]["model/1.bias"]["state"][0]["step"] == 1


def test_a_dict_keyed_by_layers_that_print_alike_resumes(run):
    def build():
        optimizers = {layer: optim.Adam(layer.parameters(), 0.1) for layer in (mlp())}
        model = nn.Sequential(*optimizers)
        return {"model": model, "optimizers": optimizers}, lambda _: learn(model, *optimizers.values())

    assert_resumes(run, build, [3], final=weights)


def unfreezing(make=optim.AdamW, listed=nn.Module.parameters, extend_schedule=False):
    """Steps 1 and 2 each unfreeze a layer, but for one bias."""
    model = mlp(3)
    model[1:].requires_grad_(False)
    optimizer = make(listed(model[0]))
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2)
    base_options = {k: v for k, v in optimizer.base.defaults.items() if k != "lr"} if make is Wrapper else {}

    def step(number):
        if number in (1, 2):
            model[number].weight.requires_grad_()
            model[number].bias.requires_grad_(number == 1)
            optimizer.add_param_group({"params": listed(model[number]), "lr": number / 10, **base_options})
            scheduler.base_lrs += [number / 10] * extend_schedule
        return learn(model, optimizer), scheduler.step()

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, step


@pytest.mark.parametrize(
    "options",
    [{}, {"make": optim.SGD}, {"make": Wrapper}, {"listed": nn.Module.named_parameters}, {"extend_schedule": True}],
    ids=["plain", "stateless", "inner optimizer", "named", "longer schedule"],
)
def test_groups_added_during_the_run_are_added_back(run, options):
    def final(state):
        return look([state["model"], [(len(one["params"]), one["lr"]) for one in state["optimizer"].param_groups]])

    assert_resumes(run, lambda: unfreezing(**options), [3], final=final)


def grown():
    state, step = unfreezing()
    for number in range(3):
        step(number)
    return state


def test_a_script_may_still_add_the_groups_itself(run):
    save(run, saved := grown())
    restore(run, state := grown())
    assert_same(look(state), look(saved))


def test_a_refused_restore_adds_no_group(run):
    save(run, grown())
    state, _ = unfreezing()
    assert_refused(run, {**state, "more": {}}, "lacks more")
    assert not state["model"][1].weight.requires_grad


def test_allow_extra_adds_no_group(run):
    save(run, grown())
    restore(run, state := unfreezing()[0], allow_extra=True)
    assert len(state["optimizer"].param_groups) == 1


def test_a_group_of_parameters_outside_the_state_is_asked_for(run):
    def build(is_grown):
        state, _ = job(model := mlp(), optim.AdamW(model.parameters()))
        if is_grown:
            state["optimizer"].add_param_group({"params": [nn.Parameter(torch.rand(2))], "lr": 0.3})
        return state

    save(run, saved := build(True))
    assert_refused(run, build(False), "Add groups that were added during training before restoring")
    restore(run, state := build(True))
    assert_same(look(state), look(saved))


def test_a_group_is_added_back_to_a_partitioned_optimizer(run):
    def work(rank):
        def train(seed, steps):
            seed_all(seed)
            state, step = unfreezing(lambda parameters: ZeroRedundancyOptimizer(parameters, optim.Adam, lr=0.1))
            if seed:
                restore(run, state)
            for number in steps:
                if number == 3 and not seed:
                    save(run, state)
                step(number)
            dist.barrier()
            return look(state["model"])

        expected = train(0, range(5))
        assert_same(train(1, range(3, 5)), expected)

    run_ranks(2, work)
