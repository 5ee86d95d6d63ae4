"""Buffers that a module's own load hook resizes or creates."""

import pytest
import torch
from torch import nn, optim
from torch.ao.quantization import get_default_qat_qconfig, prepare_qat
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from dist_ckpt import StateMismatchError
from tests.state.jobs import assert_refused, assert_resumes, learn, look, mlp, restore, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all


class Memory(nn.Linear):
    """Keeps a row of every batch. As built, its buffer is a placeholder, None, or not there at all."""

    def __init__(self, placeholder="absent"):
        super().__init__(4, 4)
        self.register_buffer("count", torch.tensor(0))
        if not isinstance(placeholder, str):
            self.register_buffer("rows", placeholder)

    def forward(self, batch):
        row = batch[:1].detach()
        self.register_buffer("rows", torch.cat([self.rows, row]) if self.count else row.clone())
        self.count += 1
        return super().forward(batch + self.rows.mean(0))


def replace(module, state, prefix, *_):
    if f"{prefix}rows" in state:
        module.register_buffer("rows", torch.empty_like(state[f"{prefix}rows"]))


def resize(module, state, prefix, *_):
    module.rows.resize_(state[f"{prefix}rows"].shape).zero_()


def by_count(module, state, prefix, *_):
    module.rows = torch.zeros(int(state[f"{prefix}count"]), 4)


def hooked(hook, *arguments):
    module = Memory(*arguments)
    module.register_load_state_dict_pre_hook(hook)
    return module


def with_closure():
    module = Memory(torch.zeros(1))
    module._register_load_state_dict_pre_hook(lambda *arguments: resize(module, *arguments))
    return module


class Overriding(Memory):
    def _load_from_state_dict(self, *arguments):
        replace(self, *arguments)
        super()._load_from_state_dict(*arguments)


class Parent(nn.Sequential):
    def load_state_dict(self, state):
        replace(self[0], state, "0.")
        super().load_state_dict(state)


def quantization_aware():
    model = mlp()
    model.qconfig = get_default_qat_qconfig("x86")
    return prepare_qat(model)


MODELS = {
    "replaced": lambda: Overriding(torch.zeros(2, 1)),
    "another dtype": lambda: Overriding(torch.zeros(3, 4, dtype=torch.int8)),
    "from None": lambda: nn.Sequential(mlp(), Overriding(None)),
    "from nothing": lambda: nn.Sequential(checkpoint_wrapper(hooked(replace), checkpoint_fn=lambda f, x: f(x))),
    "resized in place": lambda: hooked(resize, torch.zeros(1)),
    "cleared in place": lambda: hooked(resize, torch.zeros(3, 4)),
    "sized by another entry": lambda: hooked(by_count, torch.zeros(1)),
    "from None, by another entry": lambda: hooked(by_count, None),
    "by a closure": with_closure,
    "by its parent": lambda: Parent(Memory(None)),
    "observers": quantization_aware,
}


def training(model):
    optimizer = optim.Adam(model.parameters())
    return {"model": model, "optimizer": optimizer}, lambda _: learn(model, optimizer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_buffer_follows_its_load_hook(run, name):
    assert_resumes(run, lambda: training(MODELS[name]()), [3])


def trained(model):
    for _ in range(3):
        model(torch.randn(6, 4))
    return model


def failing(*_):
    raise KeyError("no such row")


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: Memory(torch.zeros(1)), r"rows has shape \(3, 4\) in the checkpoint and \(1,\) here"),
        (lambda: Memory(None), "also has model/rows"),
        (lambda: hooked(lambda *_: None, torch.zeros(1)), r"rows has shape \(3, 4\) in the checkpoint and \(1,\) here"),
        (lambda: hooked(lambda *_: None), "also has model/rows"),
        (lambda: hooked(resize, torch.zeros(1).double()), "float64 here; see allow_cast"),
        (lambda: hooked(failing, torch.zeros(1)), "no such row"),
    ],
)
def test_a_buffer_that_no_hook_makes_room_for_is_refused(run, build, match):
    save(run, {"model": trained(Memory())})
    assert_refused(run, {"model": build()}, match)


def test_trying_a_hook_changes_nothing(run):
    save(run, {"model": trained(Memory()), "other": [torch.ones(1)]})
    model = with_closure()
    model.loads = []
    model.register_load_state_dict_post_hook(lambda module, _: module.loads.append(module.weight.data.zero_()))
    assert_refused(run, {"model": model, "other": torch.ones(1)}, "cannot be restored in place")
    assert model.loads == []


def test_a_hook_that_casts_needs_allow_cast(run):
    save(run, {"model": (saved := trained(Memory()))})
    model = hooked(resize, torch.zeros(1).double())
    with pytest.raises(StateMismatchError, match="allow_cast"):
        restore(run, {"model": model})
    assert restore(run, {"model": model}, allow_cast=True).cast == ["model/rows"]
    assert_same(model.rows, saved.rows.double())


def test_each_rank_s_hook_gets_its_own_buffer_under_fsdp(run):
    def work(rank):
        mesh = init_device_mesh("cpu", (2,))
        wrappers = (
            lambda m: fully_shard(m, mesh=mesh),
            lambda m: FullyShardedDataParallel(m, device_id=torch.device("cpu")),
        )
        for number, wrap in enumerate(wrappers):
            ends = []
            for is_restored in (False, True):
                seed_all(int(is_restored))
                state, step = training(wrap(inner := Overriding(None)))
                seed_all(rank)
                if is_restored:
                    restore(f"{run}{number}", state, read_back=True)
                else:
                    step(0)
                    save(f"{run}{number}", state)
                ends.append(look([step(1), step(2), inner.rows]))
            assert_same(*ends)

    run_ranks(2, work)
