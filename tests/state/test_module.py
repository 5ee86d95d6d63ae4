import itertools
from collections import OrderedDict

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from dist_ckpt import StateMismatchError, UnsupportedStateError
from tests.state.jobs import assert_refused, assert_resumes, learn, look, mlp, restore, save
from tests.support.training import assert_same


def training(model):
    optimizer = optim.Adam(model.parameters())
    return {"model": model, "optimizer": optimizer}, lambda _: learn(model, optimizer)


def tied():
    model = mlp()
    model[1].weight = model[0].weight
    return model


class Odd(nn.Linear):
    """Buffers that are replaced, sized late, expanded or sparse, and extra state."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("sized_by_data", torch.empty(0))
        self.register_buffer("positions", torch.arange(4).expand(6, 4))
        self.register_buffer("drift", torch.zeros(4).expand(6, 4))
        self.register_buffer("mask", torch.eye(4).to_sparse())
        self.register_buffer("transposed", torch.rand(4, 6).T)
        self.calls = []

    def forward(self, batch):
        self.sized_by_data = batch[0].clone()
        self.drift = self.drift + batch
        self.mask = (batch[:4] > 0).float().to_sparse()
        self.calls.append(len(self.calls))
        return super().forward(batch + self.drift + self.positions + self.transposed)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Renamed(nn.Linear):
    """Its state dict is a transformed copy, and its methods take no options."""

    def __init__(self):
        super().__init__(4, 4, bias=False)

    def state_dict(self):
        return {"kernel": self.weight.detach().T.clone()}

    def load_state_dict(self, state):
        self.weight.data.copy_(state["kernel"].T)


class Recurrent(nn.LSTM):
    def forward(self, batch):
        return super().forward(batch)[0]


MODELS = {
    "tied": tied,
    "one layer twice": lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2),
    "batch norm and dropout": lambda: nn.Sequential(mlp(), nn.BatchNorm1d(4, momentum=None), nn.Dropout()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "recurrent": lambda: Recurrent(4, 4),
    "renamed": Renamed,
    "odd names": lambda: nn.Sequential(OrderedDict({"a/b": mlp(1), "a%2Fb": mlp(1), "é [1]": mlp(1)})),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_resume(run, name):
    assert_resumes(run, lambda: training(MODELS[name]()))


def test_odd_buffers_and_extra_state_resume(run):
    assert_resumes(run, lambda: training(Odd()), [0, 3])


def test_a_lazy_module_is_restored_before_its_first_forward_pass(run):
    with pytest.raises(UnsupportedStateError, match=r"model/weight.*lazy module"):
        save(run, {"model": nn.LazyLinear(4)})
    assert_resumes(run, lambda: training(nn.LazyLinear(4)), [3])
    save(run, {"model": nn.Linear(4, 4)})
    with pytest.raises(StateMismatchError, match="allow_cast"):
        restore(run, {"model": nn.LazyLinear(4, dtype=torch.half)})


def test_a_buffer_that_is_not_persistent_is_left_out(run):
    models = mlp(), mlp()
    for number, model in enumerate(models):
        model.register_buffer("cache", torch.full((number + 1,), number), persistent=False)
    save(run, {"model": models[0]})
    restore(run, {"model": models[1]})
    assert models[1].cache.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("saved", "live", "match"),
    [
        (lambda: mlp(3), mlp, "also has model/2.bias, model/2.weight"),
        (mlp, lambda: mlp(3), "lacks model/2.bias, model/2.weight"),
        (mlp, lambda: mlp(bias=False), "also has model/0.bias"),
        (mlp, lambda: mlp(width=5), r"model/0.weight has shape \(4, 4\) in the checkpoint and \(5, 5\) here"),
        (mlp, lambda: mlp().half(), "float32 in the checkpoint and torch.float16 here; see allow_cast"),
        (mlp, tied, "one tied tensor here, but differ in the checkpoint"),
        (lambda: {"0.weight": torch.ones(4, 4)}, mlp, "value in the checkpoint and module here"),
    ],
)
def test_another_model_is_refused(run, saved, live, match):
    save(run, {"model": saved()})
    assert_refused(run, {"model": live()}, match)


def test_tied_weights_load_into_an_untied_model(run):
    save(run, {"model": (saved := tied())})
    restore(run, {"model": (model := mlp())})
    assert_same(look(model), look(saved))
    assert model[0].weight.data_ptr() != model[1].weight.data_ptr()


def test_a_model_on_the_meta_device_is_refused(run):
    save(run, {"model": (saved := mlp())})
    model = mlp(device="meta")
    for call in (save, restore):
        with pytest.raises(UnsupportedStateError, match=r"meta device. Materialise"):
            call(run, {"model": model})
    restore(run, {"model": model.to_empty(device="cpu")})
    assert_same(look(model), look(saved))


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize("wrappers", list(itertools.permutations([compiled, checkpoint_wrapper, nn.DataParallel])))
def test_names_ignore_wrappers_in_any_order(run, wrappers):
    def wrap(module):
        for wrapper in wrappers:
            module = wrapper(module)
        return module

    def build(is_wrapped):
        state, step = training(model := nn.Sequential(mlp(), nn.Linear(4, 4)))
        step(0)
        return {**state, "model": wrap(nn.Sequential(wrap(model[0]), model[1]))} if is_wrapped else state, state

    for is_wrapped in (True, False):
        (saved, expected), (live, actual) = build(is_wrapped), build(not is_wrapped)
        save(run, saved)
        restore(run, live)
        assert_same(look(actual), look(expected))


def test_a_child_named_module_is_no_wrapper(run):
    save(run, {"model": nn.ModuleDict({"module": mlp()})})
    assert_refused(run, {"model": mlp()}, "also has model/module.0.bias")


def test_a_backward_pass_over_overwritten_weights_is_refused_by_autograd(run):
    save(run, {"model": (model := mlp())})
    loss = model(torch.ones(1, 4)).sum()
    restore(run, {"model": model})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
