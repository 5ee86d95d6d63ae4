"""State that a module visibly has and its state dict lacks: one warning by name, and advice that works."""

import contextlib
import dataclasses
import warnings

import pytest
import torch
import torchmetrics
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd

from dist_ckpt import Checkpointer, PerRank
from tests.state.jobs import assert_resumes, learn, look, mlp, restore, save
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps
from tests.support.training import assert_same, seed_all


@contextlib.contextmanager
def listening():
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(one.message) for one in caught if "dist_ckpt" in one.filename]


def said_by_two_saves(run, state):
    with listening() as said, Checkpointer(run, state, start_over=True) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
    return said


def test_metrics_that_hold_something_are_named_once(run):
    model, bare = mlp(), torchmetrics.MeanMetric()
    model.scores = torchmetrics.MetricCollection({"sum": torchmetrics.SumMetric(), "max": torchmetrics.MaxMetric()})
    state = {"model": torch.compile(model, backend="eager"), "loss": bare}
    assert said_by_two_saves(run, state) == []
    bare.update(1.0)
    model.scores["sum"].update(1.0)
    first, second = said_by_two_saves(run, state)
    assert "The metrics loss are not persistent" in first
    assert "The metrics model/scores.sum are not persistent" in second


def test_a_warning_that_is_made_an_error_costs_no_checkpoint(run, caplog):
    (metric := torchmetrics.MeanMetric()).update(1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        save(run, {"loss": metric})
    assert committed_steps(run) == [1]
    assert "not persistent" in caplog.text


@pytest.mark.parametrize("kind", [torchmetrics.MeanMetric, torchmetrics.CatMetric])
def test_a_persistent_metric_resumes(run, kind):
    def build():
        metric = kind()
        metric.persistent(True)
        return {"metric": metric}, lambda _: (metric.update(torch.rand(3)), metric.compute().clone())

    with listening() as said:
        assert_resumes(run, build)
    assert said == []


class SavedPowerSGD(power_sgd.PowerSGDState):
    def state_dict(self):
        names = ("iter", "error_dict", "p_memory_dict", "q_memory_dict")
        return {name: getattr(self, name) for name in names} | {"rng": self.rng.get_state()}

    def load_state_dict(self, state):
        self.rng.set_state(state.pop("rng"))
        for name, value in state.items():
            setattr(self, name, value)


@dataclasses.dataclass
class Settings:
    group: object = None
    bits: int = 8
    start_iter: int = 10


def with_hook(hook_state, hook):
    model = nn.parallel.DistributedDataParallel(mlp(), find_unused_parameters=True)
    model.register_comm_hook(hook_state, hook)
    return {"model": model, "optimizer": optim.SGD(model.parameters(), 0.1)}


def test_a_stateful_ddp_hook_is_named_and_can_be_saved(run):
    def work(rank):
        group = torch.distributed.new_group()  # on gloo, the hook's collectives would race with DDP's own
        options = {"process_group": group, "start_powerSGD_iter": 2, "min_compression_rate": 1}
        hooks = [
            (power_sgd.PowerSGDState(**options), power_sgd.powerSGD_hook),
            (local_sgd.PostLocalSGDState(None, None, 5), local_sgd.post_localSGD_hook),
            (torch.distributed.group.WORLD, default_hooks.fp16_compress_hook),
            (Settings(), lambda _, bucket: default_hooks.allreduce_hook(None, bucket)),
        ]
        said = [said_by_two_saves(run, with_hook(*pair)) for pair in hooks]
        ends = []
        for is_restored in (False, True):
            state = with_hook(kept := SavedPowerSGD(**options), power_sgd.powerSGD_hook)
            seed_all(rank)
            with listening() as quiet, Checkpointer(f"{run}-kept", state | {"hook": PerRank(kept)}) as ckpt:
                if ckpt.restore() is None:
                    [learn(*state.values()) for _ in range(4)]
                    ckpt.save(4)
            assert (quiet, kept.iter) == ([], 4), is_restored
            ends.append(look([[learn(*state.values()) for _ in range(3)], state]))
        assert_same(*ends)
        return said

    (power, local, *stateless), *others = run_ranks(3, work)
    assert ["hook powerSGD_hook of model" in text for text in power] == [True]
    assert ["hook post_localSGD_hook of model" in text for text in local] == [True]
    assert stateless == [[], []]
    assert others == [[[]] * 4] * 2


class Rotary(nn.Linear):
    def __init__(self, length=8):
        super().__init__(4, 4)
        self.register_buffer("table", torch.empty(length), persistent=False)
        self.register_buffer("mask", torch.full((5, 5), -torch.inf).triu(1), persistent=False)
        self.register_buffer("scratch", torch.rand(4), persistent=False)
        self.fill_table()

    def fill_table(self):
        self.table = 1e4 ** -torch.linspace(0, 1, len(self.table), device=self.weight.device)


def test_buffers_that_to_empty_left_uninitialised_are_named(run):
    with Checkpointer(run, {"model": (saved := Rotary())}) as ckpt:
        saved.scratch.add_(1)
        ckpt.save(1)

    def said_by_restores(model, **options):
        with listening() as said:
            restore(run, {"model": model}, **options)
            restore(run, {"model": model}, **options)
        return said

    def emptied():
        with torch.device("meta"):
            model = Rotary()
        for buffer in model.to_empty(device="cpu").buffers():
            buffer.zero_()  # stands for whatever the memory held
        return model

    (text,) = said_by_restores(emptied())
    assert "The buffers model/mask, model/table are not persistent" in text
    (mended := emptied()).fill_table()
    mended.mask.copy_(saved.mask)
    for model in (mended, Rotary(), Rotary(length=16), saved):
        assert said_by_restores(model) == []
    assert said_by_restores(Rotary().bfloat16(), allow_cast=True) == []
