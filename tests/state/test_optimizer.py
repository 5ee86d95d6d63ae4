import inspect

import pytest
import torch
from torch import nn, optim

from dist_ckpt import Checkpointer
from tests.state.jobs import assert_refused, assert_resumes, learn, look, mlp, restore, save
from tests.support.training import assert_same

OPTIMIZERS = [
    cls
    for _, cls in inspect.getmembers(optim, inspect.isclass)
    if issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
]
VARIANTS = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "fused": True}),
    (optim.AdamW, {"amsgrad": True, "foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.Adagrad, {"initial_accumulator_value": 0.3, "lr_decay": 0.1}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (optim.LBFGS, {"line_search_fn": "strong_wolfe", "history_size": 2}),
]


class Lookup(nn.Embedding):
    """Its gradients are sparse."""

    def __init__(self):
        super().__init__(9, 4, sparse=True)

    def forward(self, batch):
        return super().forward(batch.argmax(1))


def job(model, optimizer, **more):
    return {"model": model, "optimizer": optimizer, **more}, lambda _: learn(model, optimizer)


def adam_job(model, **options):
    return job(model, optim.AdamW(model.parameters(), **options))


def trained(state, step):
    step(0)
    return state


@pytest.mark.parametrize(("cls", "options"), [*((cls, {}) for cls in OPTIMIZERS), *VARIANTS])
def test_every_optimizer_resumes(run, cls, options):
    def build():
        model = Lookup() if cls is optim.SparseAdam else mlp(bias=cls.__name__ != "Muon")
        few_iterations = {"max_iter": 3} if cls is optim.LBFGS else {}
        return job(model, cls(model.parameters(), lr=0.02, **options, **few_iterations))

    assert_resumes(run, build)


def test_sparse_momentum_resumes(run):
    assert_resumes(run, lambda: job(model := Lookup(), optim.SGD(model.parameters(), 0.1, momentum=0.9)), [2])


def test_no_step_is_ever_taken(run):
    state, _ = adam_job(mlp())
    calls = []
    state["optimizer"].register_step_pre_hook(lambda *_: calls.append(1))
    save(run, state, 0)
    restore(run, state)
    assert (calls, dict(state["optimizer"].state)) == ([], {})


def test_a_backward_pass_before_the_restore_leaves_no_trace(run):
    save(run, saved := trained(*adam_job(mlp())))
    state, _ = adam_job(model := mlp())
    model(torch.ones(4)).sum().backward()
    restore(run, state)
    assert_same(look(state), look(saved))
    assert [parameter.grad for parameter in model.parameters()] == [None] * 4


def test_pending_gradients_are_neither_saved_nor_disturbed(run):
    state, _ = adam_job(model := mlp())
    model(torch.ones(4)).sum().backward()
    pending = look([parameter.grad for parameter in model.parameters()])
    save(run, state)
    assert_same(look([parameter.grad for parameter in model.parameters()]), pending)
    restore(run, state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_state_stays_absent_until_a_parameter_gets_a_gradient(run):
    def build():
        model = mlp(3)
        optimizer = optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer}, lambda n: learn(model[: 1 if n < 4 else 2], optimizer)

    assert_resumes(run, build)


def test_a_parameter_that_is_frozen_at_the_restore_keeps_its_moments(run):
    def build():
        state, step = adam_job(model := mlp())
        model[0].requires_grad_(False)
        return state, lambda number: (model[0].requires_grad_(number not in (2, 3)), step(number))[1]

    assert_resumes(run, build, [3])


def test_an_optimizer_that_leaves_out_a_saved_parameter_is_refused(run):
    save(run, trained(*adam_job(mlp())))
    assert_refused(run, job(model := mlp(), optim.AdamW(model[1].parameters()))[0], "also has.*model/0.weight")


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("groups", [[[1], [0]], [[0, 1]]], ids=["swapped", "merged"])
def test_groups_built_another_way_are_refused(run, groups, rate):
    def build(groups):
        model = mlp()
        listed = [{"params": [p for n in group for p in model[n].parameters()]} for group in groups]
        return job(model, optim.AdamW([{**one, "lr": rate(0.1 + n)} for n, one in enumerate(listed)]))[0]

    save(run, build([[0], [1]]))
    assert_refused(run, build(groups), "does not match one group")


def test_parameters_match_by_name_and_not_by_position(run):
    save(run, saved := trained(*adam_job(mlp())))
    state, _ = job(model := mlp(), optim.AdamW(list(model.named_parameters())[::-1]))
    restore(run, state)
    moments = [[one["optimizer"].state[p] for p in one["model"].parameters()] for one in (state, saved)]
    assert_same(*look(moments))


def test_lbfgs_with_its_parameters_in_another_order_is_refused(run):
    save(run, trained(*job(model := mlp(), optim.LBFGS(model.parameters(), max_iter=2))))
    first, second, third, fourth = model.parameters()
    assert_refused(run, job(model, optim.LBFGS([first, fourth, third, second]))[0], "in the same order")


def test_another_class_of_optimizer_is_refused(run):
    save(run, trained(*adam_job(mlp())))
    assert_refused(run, job(model := mlp(), optim.Adam(model.parameters()))[0], "AdamW in the checkpoint and Adam here")


def test_two_optimizers_over_the_same_parameters(run):
    def build():
        model = mlp()
        both = [optim.Adam(model.parameters(), lr=torch.rand(()).item() / 9) for _ in range(2)]
        return {"model": model, "optimizers": both}, lambda _: learn(model, *both)

    assert_resumes(run, build)


@pytest.mark.parametrize("place", ["nowhere", "top", "dict", "no model"])
def test_a_parameter_outside_any_module(run, place):
    def build():
        model, temperature = mlp(), nn.Parameter(torch.rand(()))
        optimizer = optim.NAdam([*model.parameters(), temperature])
        state = {"optimizer": optimizer} | ({} if place == "no model" else {"model": model})
        state |= {"top": {"temperature": temperature}, "dict": {"extras": {"t": temperature}}}.get(place, {})
        return state, lambda _: learn(lambda batch: model(batch) * temperature, optimizer)

    assert_resumes(run, build)


class MasterWeights(optim.Optimizer):
    """Keeps fp32, integer and text state for bf16 parameters, and a counter of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        loss = closure()
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("master", parameter.detach().float()).sub_(parameter.grad.float() / self.state["count"])
            state.update(signs=parameter.grad.sign().char(), note="text", norms=[parameter.grad.float().norm()])
            parameter.data.copy_(state["master"])
        return loss


def test_state_keeps_its_own_dtypes(run):
    def build():
        optimizer = MasterWeights((model := mlp().bfloat16()).parameters())
        return {"model": model, "optimizer": optimizer}, lambda _: learn(model, optimizer, dtype=torch.bfloat16)

    assert_resumes(run, build)


class Wrapper(optim.Optimizer):
    """Built as SAM usually is: the inner optimizer has the moments, and state_dict() does not show them."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base = optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self, closure):
        self.param_groups[0]["lr"] *= 0.5
        return self.base.step(closure)


def test_an_optimizer_inside_another_is_saved_too(run):
    assert_resumes(run, lambda: job(model := mlp(), Wrapper(model.parameters())))


def test_the_script_may_hold_on_to_a_group_and_a_rate_tensor(run):
    def build():
        rate = torch.tensor(0.1)
        state, step = adam_job(mlp(), lr=rate)
        (group,) = state["optimizer"].param_groups

        def decay_and_step(number):
            rate.mul_(0.5)
            group["weight_decay"] += 0.1
            return step(number)

        return state, decay_and_step

    assert_resumes(run, build)


def test_groups_that_share_a_rate_tensor_only_at_first(run):
    def build():
        model = mlp()
        optimizer = optim.Adam([{"params": layer.parameters()} for layer in model], lr=torch.tensor(0.1))
        state, step = job(model, optimizer)
        return state, lambda n: (optimizer.param_groups[1].update(lr=torch.tensor(0.5)) if n == 1 else None, step(n))

    assert_resumes(run, build)


def test_moments_follow_a_cast_parameter(run):
    save(run, saved := trained(*adam_job(mlp())))
    state, _ = adam_job(model := mlp().double())
    with Checkpointer(run, state) as ckpt:
        assert "optimizer/state/model/0.bias/exp_avg" in ckpt.restore(allow_cast=True, read_back=True).cast
    moments, expected = state["optimizer"].state[model[0].bias], saved["optimizer"].state[saved["model"][0].bias]
    assert_same(moments, {name: value if name == "step" else value.double() for name, value in expected.items()})
