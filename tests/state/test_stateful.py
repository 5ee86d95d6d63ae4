import functools
import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR, AveragedModel, get_ema_multi_avg_fn
from torchdata.stateful_dataloader import StatefulDataLoader

from dist_ckpt import Checkpointer, CheckpointError, PartialRestoreError, UnsupportedStateError
from tests.state.jobs import assert_refused, assert_resumes, learn, look, mlp, restore, save
from tests.support.runs import committed_steps

# A scheduler that torch adds is built with no arguments, and fails here if it needs some.
SCHEDULERS = [
    cls
    for name, cls in inspect.getmembers(lrs, inspect.isclass)
    if issubclass(cls, lrs.LRScheduler) and name.lstrip("_") != "LRScheduler"
]


class Decay:
    def __init__(self):
        self.rate = random.random()

    def __call__(self, epoch):
        return self.rate**epoch


ARGUMENTS = {
    "ChainedScheduler": lambda one: {"schedulers": [lrs.ConstantLR(one, 0.5, 4), lrs.ExponentialLR(one, 0.9)]},
    "CosineAnnealingLR": lambda _: {"T_max": 4},
    "CosineAnnealingWarmRestarts": lambda _: {"T_0": 2, "T_mult": 2},
    "CyclicLR": lambda _: {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2, "mode": "triangular2"},
    "ExponentialLR": lambda _: {"gamma": 0.8},
    "LambdaLR": lambda _: {"lr_lambda": [Decay(), functools.partial(pow, 0.9)]},
    "MultiStepLR": lambda _: {"milestones": [2, 4, 4]},
    "MultiplicativeLR": lambda _: {"lr_lambda": lambda epoch: 0.9},
    "OneCycleLR": lambda _: {"max_lr": 0.1, "total_steps": 9},
    "ReduceLROnPlateau": lambda _: {"patience": 1},
    "SequentialLR": lambda one: {"schedulers": [lrs.LinearLR(one), lrs.CosineAnnealingLR(one, 5)], "milestones": [4]},
    "StepLR": lambda _: {"step_size": 2},
    "SWALR": lambda _: {"swa_lr": 0.01, "anneal_epochs": 5},
}


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("cls", [*SCHEDULERS, SWALR])
def test_every_scheduler_resumes(run, cls, rate):
    def build():
        model = mlp()
        optimizer = optim.SGD([{"params": layer.parameters(), "lr": rate(0.05)} for layer in model], momentum=0.9)
        scheduler = cls(optimizer=optimizer, **ARGUMENTS.get(cls.__name__, lambda _: {})(optimizer))

        def step(number):
            learn(model, optimizer)
            scheduler.step(*[float(number)] * (cls is lrs.ReduceLROnPlateau))
            return look(scheduler.get_last_lr())

        return {"scheduler": scheduler, "optimizer": optimizer, "model": model}, step

    assert_resumes(run, build, (0, 3) if rate is float else [3])


def sequence(optimizer, second):
    return lrs.SequentialLR(optimizer, [lrs.LinearLR(optimizer), second(optimizer)], [3])


@pytest.mark.parametrize(
    ("saved", "live", "groups", "match"),
    [
        (lrs.LinearLR, lrs.ConstantLR, 1, "LinearLR in the checkpoint and ConstantLR here"),
        (lambda one: sequence(one, lrs.PolynomialLR), lambda one: sequence(one, lrs.ConstantLR), 1, "PolynomialLR"),
        (lrs.LinearLR, lrs.LinearLR, 2, "saved for 1 parameter groups"),
        (lrs.ReduceLROnPlateau, lrs.ReduceLROnPlateau, 2, "saved for 1 parameter groups"),
    ],
)
def test_another_schedule_is_refused(run, saved, live, groups, match):
    save(run, {"scheduler": saved(optim.SGD(mlp().parameters()))})
    optimizer = optim.SGD([{"params": layer.parameters()} for layer in mlp(groups)])
    assert_refused(run, {"scheduler": live(optimizer)}, match)


def test_a_gradient_scaler_resumes(run):
    def build():
        model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = optim.Adam(model.parameters())

        def step(number):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(4)).sum() * (float("inf") if number == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            return scaler.get_scale()

        return {"model": model, "optimizer": optimizer, "scaler": scaler}, step

    assert_resumes(run, build)
    save(run, {"scaler": torch.amp.GradScaler("cpu")})
    assert_refused(run, {"scaler": torch.amp.GradScaler("cpu", enabled=False)}, "was enabled when saved")


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.5), "use_buffers": True}])
def test_an_averaged_model_resumes(run, options):
    def build():
        model = nn.Sequential(mlp(), nn.BatchNorm1d(4))
        average, optimizer = AveragedModel(model, **options), optim.SGD(model.parameters(), 0.1)
        state = {"model": model, "average": average, "optimizer": optimizer}
        return state, lambda _: (learn(model, optimizer), average.update_parameters(model))

    assert_resumes(run, build)


class Shards(torch.utils.data.IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        while self.position < 4:
            self.position += 1
            yield 100 * (worker.id if worker else 0) + self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_iterable", [False, True])
def test_a_torchdata_loader_repeats_and_skips_nothing(run, is_iterable, workers):
    loaders, iterators = [], []

    def build():
        dataset = Shards() if is_iterable else range(8)
        loader = StatefulDataLoader(dataset, 2, shuffle=not is_iterable, num_workers=workers)
        running = {"after": None}
        loaders.append(loader)

        def step(number):
            """None marks the end of an epoch."""
            if running["after"] != number:
                running["batches"] = iter(loader)
                iterators.append(running["batches"])
            batch = next(running["batches"], None)
            running["after"] = None if batch is None else number + 1
            return batch, torch.rand(())

        return {"data": loader}, step

    # Before the first batch, within an epoch, after its last batch, and after its end.
    assert_resumes(run, build, (1, 5) if workers else (0, 1, 2, 4, 5), 8, final=lambda _: None)
    for iterator in [*iterators, *(one._iterator for one in loaders if one._iterator is not None)] if workers else ():
        iterator._shutdown_workers()  # left to the garbage collector, each worker costs 5 s


def test_a_plain_data_loader_is_refused(run):
    with pytest.raises(UnsupportedStateError, match=r"data is a DataLoader.*ElasticDataLoader"):
        save(run, {"data": torch.utils.data.DataLoader(range(4))})


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        np.random.rand()  # must not shift the run's stream
        return {"value": self.value}

    def load_state_dict(self, state):
        torch.rand(1)
        self.value = state["value"]


def test_the_checkpoint_decides_the_structure_of_an_object(run):
    def build():
        holder = Holder({})
        return {"holder": holder}, lambda n: holder.value.update({n: torch.randn(n), (n, "x"): [np.random.rand()] * n})

    assert_resumes(run, build, final=lambda state: look(state["holder"].value))


def test_an_object_that_wraps_a_model_and_its_optimizer(run):
    class Both:
        def __init__(self):
            self.model = mlp()
            self.optimizer = optim.Adam(self.model.parameters())

        def state_dict(self):
            return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])

    assert_resumes(run, lambda: ({"both": (both := Both())}, lambda _: learn(both.model, both.optimizer)))
    save(run, {"both": Both()})
    (halved := Both()).model.half()
    with pytest.raises(PartialRestoreError, match=r"cast .*both/model/0\.weight"):
        restore(run, {"both": halved})


def test_a_failing_load_stops_saves_until_a_restore_succeeds(run):
    holder = Holder(1)
    with Checkpointer(run, {"model": mlp(), "holder": holder}) as ckpt:
        ckpt.save(1)
        holder.load_state_dict = lambda state: 1 / 0
        with pytest.raises(PartialRestoreError, match=r"holder raised ZeroDivisionError.*partly restored"):
            ckpt.restore()
        ckpt.restore(only="model")
        for call in (ckpt.save, ckpt.save_async, ckpt.maybe_save):
            with pytest.raises(PartialRestoreError):
                call(2)
        del holder.load_state_dict
        ckpt.restore()
        ckpt.save(3)
    assert committed_steps(run) == [1, 3]


def test_a_failing_state_dict_is_named(run):
    (holder := Holder()).state_dict = lambda: {}["lost"]
    with pytest.raises(CheckpointError, match="state of holder raised KeyError"):
        save(run, {"holder": holder})
    assert committed_steps(run) == []
