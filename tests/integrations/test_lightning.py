import itertools
import os
import random
import shutil
import signal
from dataclasses import dataclass, field

import lightning.pytorch as pl
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from dist_ckpt import Best, Checkpointer, ElasticDataLoader, Preempted, StateMismatchError, UsageError
from dist_ckpt.integrations.lightning import ElasticCheckpoint
from tests.integrations.commands import run_commands
from tests.integrations.examples import run_example
from tests.support.ranks import Died, run_ranks
from tests.support.runs import committed_steps, entries
from tests.support.training import Samples, assert_same, seed_all, snapshot, whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

STEPS_PER_EPOCH = 4
_seeds = itertools.count(100, 10)


class Model(pl.LightningModule):
    """Draws random numbers in many hooks, and has a scheduler of each kind that Lightning steps at another time."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 12), nn.Dropout(0.2), nn.Tanh(), nn.Linear(12, 2))
        self.epoch_starts = []

    def configure_model(self):
        if mesh := self.device_mesh:
            if mesh["tensor_parallel"].size() > 1:
                parallelize_module(self.net, mesh["tensor_parallel"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
            fully_shard(self.net, mesh=mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedulers = torch.optim.lr_scheduler

        def plateau():
            return schedulers.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.99)

        return [optimizer], [
            {"scheduler": schedulers.StepLR(optimizer, 3, 0.7), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau(), "interval": "step", "monitor": "val_loss", "strict": False},
            {"scheduler": plateau(), "interval": "epoch", "monitor": "val_loss", "strict": False},
        ]

    def loss(self, features):
        return (self.net(features) - features[:, :2]).square().mean()

    def training_step(self, batch):
        return self.loss(batch[1]) * (1 + random.random() * np.random.rand())

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_train_start(self):
        torch.rand(1)

    def on_train_epoch_start(self):
        self.epoch_starts.append((self.current_epoch, random.random()))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0], batch[1] + 0.01 * torch.randn(7)) if self.training else batch

    def on_save_checkpoint(self, checkpoint):
        assert "net.0.weight" in checkpoint["state_dict"]
        checkpoint["epoch_starts"] = self.epoch_starts

    def on_load_checkpoint(self, checkpoint):
        self.epoch_starts = checkpoint["epoch_starts"]


class Manual(Model):
    """Two optimizers, and gradients accumulated by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[layer].parameters()) for layer in (0, 3)]

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers() if batch_idx % 2 else ():
            optimizer.step()
            optimizer.zero_grad()


class Data(pl.LightningDataModule):
    def __init__(self, **options):
        super().__init__()
        self.options, self.transfers = {"global_batch_size": 12, **options}, 0

    def train_dataloader(self):
        place = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        options = {"dp_rank": place["rank"], "dp_size": place["num_replicas"], **self.options}
        return ElasticDataLoader(Samples(50), **options)

    def val_dataloader(self):
        return DataLoader(Samples(12).features, batch_size=6)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        return batch

    def state_dict(self):
        return {"transfers": self.transfers}

    def load_state_dict(self, state):
        self.transfers = state["transfers"]


class Recorder(pl.Callback):
    """Notes what each step starts from. Sends SIGTERM to one rank during the batch numbered `signal_at`."""

    def __init__(self, signal_at):
        self.starts, self.batches, self.validations, self.signal_at = {}, {}, [], signal_at

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step not in self.starts:
            self.starts[trainer.global_step] = self.look(trainer)
        self.batches.setdefault(trainer.global_step, []).extend(batch[0].tolist())
        if trainer.fit_loop.total_batch_idx == self.signal_at and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_validation_end(self, trainer, module):
        self.validations.append(trainer.global_step)

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]

    def look(self, trainer):
        module, loops = trainer.lightning_module, trainer.fit_loop.epoch_loop
        averages = [one._average_model.state_dict() for one in trainer.callbacks if hasattr(one, "_average_model")]
        return {
            "tensors": [snapshot(module, optimizer) for optimizer in trainer.optimizers],
            "schedulers": whole([config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]),
            "epoch": trainer.current_epoch,
            "validations": list(self.validations),
            "batches": (loops.batch_progress.state_dict(), loops._batches_that_stepped),
            "hooks": (list(module.epoch_starts), trainer.datamodule.transfers, trainer.precision_plugin.state_dict()),
            "callbacks": whole([*averages, *(one.state_dict() for one in trainer.early_stopping_callbacks)]),
        }


@dataclass
class Outcome:
    starts: dict
    batches: dict
    end: dict | None  # None if preempted


@dataclass
class Job:
    strategy: str = "auto"
    tensor_parallel: int = 1
    model: type = Model
    data: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    extras: object = dict  # makes the options that one Trainer cannot share with another

    def trainer(self, own, **options):
        options = {"max_epochs": 3, "val_check_interval": 0.5, **self.options, **self.extras(), **options}
        options["callbacks"] = [*options.get("callbacks", ()), *own]
        if self.strategy != "auto":
            size = dist.get_world_size()
            options.update(devices=size, plugins=[TorchElasticEnvironment()])
            options["strategy"] = (
                DDPStrategy(find_unused_parameters=True)
                if self.strategy == "ddp"
                else ModelParallelStrategy(size // self.tensor_parallel, self.tensor_parallel)
            )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return pl.Trainer(accelerator="cpu", **(quiet | options))

    def fit(self, run, *, signal_at=None, saving=None, ckpt_path=None, catch=True, **options):
        """With no `run`, plain Lightning but for the turning of the loader's epochs."""
        seed = next(_seeds) if run and committed_steps(run) else 0  # so that nothing matches by luck
        seed_all(seed)
        model, recorder = self.model(), Recorder(signal_at)
        seed_all(seed + 1 + int(os.environ.get("RANK", 0)) // self.tensor_parallel)
        if run:
            trainer = self.trainer([ElasticCheckpoint(run, **(saving or {"every_steps": 5})), recorder], **options)
        else:
            trainer = self.trainer([recorder], enable_checkpointing=bool(options), **options)
        try:
            trainer.fit(model, datamodule=(Data if run else PlainData)(**self.data), ckpt_path=ckpt_path)
        except Preempted:
            if not catch:
                raise
            return Outcome(recorder.starts, recorder.batches, None)
        return Outcome(recorder.starts, recorder.batches, recorder.look(trainer))


class PlainData(Data):
    def train_dataloader(self):
        loader, trainer = super().train_dataloader(), self.trainer
        settings = loader.state_dict()

        class Epochs:
            def __len__(self):
                return len(loader)

            def __iter__(self):
                loader.load_state_dict(settings | {"epoch": trainer.current_epoch})
                return iter(loader)

        return Epochs()


def assert_one_run(outcomes, reference):
    """Together the jobs took each step once, from the very state that the uninterrupted run had."""
    assert [step for outcome in outcomes for step in outcome.starts] == list(reference.starts)
    for outcome in outcomes:
        for step in outcome.starts:
            assert outcome.batches[step] == reference.batches[step]
            assert_same(outcome.starts[step], reference.starts[step], f"step {step}")
    assert_same(outcomes[-1].end, reference.end)


def stateful_extras():
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    averaging = getattr(pl.callbacks, "WeightAveraging", None)  # new in Lightning 2.6
    callbacks = [averaging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))] if averaging else []
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "callbacks": callbacks}


JOBS = {
    "plain": Job(),
    "accumulating": Job(data={"micro_batch_size": 6}, options={"accumulate_grad_batches": 2, "max_steps": 11}),
    "uneven": Job(data={"micro_batch_size": 4}, options={"accumulate_grad_batches": 3, "limit_train_batches": 8}),
    "reloading": Job(
        data={"drop_last": False},
        options={"reload_dataloaders_every_n_epochs": 1, "check_val_every_n_epoch": 2, "val_check_interval": 1.0},
    ),
    "scaler and averages": Job(extras=stateful_extras, options={"max_epochs": 2}),
    "manual": Job(model=Manual, data={"micro_batch_size": 6}, options={"max_epochs": 2}),
    "growing steps": Job(extras=lambda: {"callbacks": [GradientAccumulationScheduler({1: 2})]}),
    "early stop held back": Job(
        extras=lambda: {"callbacks": [EarlyStopping("val_loss", min_delta=9, patience=1)]}, options={"min_epochs": 2}
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_preempted_at_every_step_equals_plain_lightning(run, name):
    job, outcomes, batches = JOBS[name], [], 0
    reference = job.fit(None)
    while not outcomes or outcomes[-1].end is None:
        outcomes.append(job.fit(run, signal_at=batches))
        (samples,) = outcomes[-1].batches.values()
        batches += -(-len(samples) // job.data.get("micro_batch_size", 12))
    assert len(outcomes) > 7
    assert_one_run(outcomes, reference)
    assert job.fit(run).starts == {} or "early" in name  # a finished run has nothing left to do
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_limit_that_is_raised_goes_on_in_mid_epoch(run):
    job = Job(data={"num_workers": 1})
    outcomes = [job.fit(run, max_steps=steps) for steps in (3, 4, 7)] + [job.fit(run, enable_progress_bar=True)]
    assert_one_run(outcomes, Job().fit(None))
    assert committed_steps(run) == [3, 4, 5, 7, 10, 12]


def test_a_stop_during_accumulation_finishes_the_step(run):
    class Stop(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.should_stop |= batch_idx == 2

    job = Job(data={"micro_batch_size": 6}, options={"accumulate_grad_batches": 2, "limit_val_batches": 0})
    first = job.fit(run, callbacks=[Stop()])
    assert committed_steps(run) == [2]
    assert_one_run([first, job.fit(run)], job.fit(None))


def test_metrics_belong_to_the_step_that_logged_them(run):
    reference = Job().fit(run, saving={"every_steps": 1, "best": Best("val_loss")})
    losses = {entry.id.step: entry.summary.metrics.get("val_loss") for entry in entries(run)}
    assert [step for step, loss in losses.items() if loss is not None] == [2, 4, 6, 8, 10, 12]
    model = Model()
    with Checkpointer(run, {"model": model}) as ckpt:
        step = ckpt.restore("best", only="model").step
    assert losses[step] == min(filter(None, losses.values()))
    assert_same(whole(model.state_dict()), reference.starts.get(step, reference.end)["tensors"][0]["weights"])


def test_saving_only_on_improvement(run):
    Job().fit(run, saving={"best": Best("val_loss", only_on_improvement=True)}, max_steps=11)
    *improved, last = [entry.summary for entry in entries(run)]
    losses = [summary.metrics["val_loss"] for summary in improved]
    assert losses == sorted(losses, reverse=True)
    assert (improved[0].step, last.step) == (2, 11)


def test_the_commands_read_the_run(run, tmp_path):
    weights = Job().fit(run, max_steps=3).end["tensors"][0]["weights"]
    run_commands(run, tmp_path)
    assert_same(safetensors.torch.load_file(tmp_path / "safetensors/model.safetensors"), weights)


def test_a_lightning_checkpoint_starts_the_run_and_then_gives_way(run, tmp_path):
    job = Job(options={"limit_val_batches": 0})
    old = job.fit(None, max_epochs=1, callbacks=[ModelCheckpoint(tmp_path, "old")])
    first = job.fit(run, ckpt_path=tmp_path / "old.ckpt", signal_at=5)
    second = job.fit(run, ckpt_path=tmp_path / "old.ckpt")
    assert_same(first.starts[4]["tensors"], old.end["tensors"])
    assert (first.end, min(second.starts)) == (None, 6)
    assert old.batches | first.batches | second.batches == job.fit(None).batches


def test_refusals(run):
    def fit(*loaders, **options):
        Job().trainer([ElasticCheckpoint(run)], **options).fit(Model(), *loaders)

    def elastic(**options):
        return ElasticDataLoader(Samples(50), 12, **options)

    with pytest.raises(UsageError, match="every_n_train_steps"):
        ElasticCheckpoint(run, every_n_train_steps=3)
    with pytest.raises(UsageError, match="one ElasticDataLoader"):
        fit(DataLoader(Samples(), 12))
    with pytest.raises(UsageError, match="rank 0 of 2"):
        fit(elastic(dp_rank=0, dp_size=2))
    with pytest.raises(UsageError, match="accumulate_grad_batches is 1"):
        fit(elastic(micro_batch_size=4))
    with pytest.raises(UsageError, match="plain DataLoader"):
        fit(elastic(), elastic())
    with pytest.raises(UsageError, match="StochasticWeightAveraging"):
        fit(elastic(), callbacks=[pl.callbacks.StochasticWeightAveraging(0.1)])
    fit(elastic(), fast_dev_run=True)
    assert committed_steps(run) == []
    Job().fit(run, max_steps=3)
    for data, cause in (({"seed": 1}, "seed"), ({"global_batch_size": 8}, "no multiple")):
        with pytest.raises(StateMismatchError, match=cause):
            Job(data=data).fit(run)
    with pytest.raises(StateMismatchError, match="limit_train_batches"):
        Job().fit(run, limit_train_batches=2)
    assert committed_steps(run) == [3]


def test_the_manual_example(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = Model(), Model()
    for model in models:
        run_example("ElasticCheckpoint(run", {"run": run, "dataset": Samples(), "model": model})
    assert committed_steps(run) == [10]
    assert_same(models[1].state_dict(), models[0].state_dict())


def global_batches(outcomes, tensor_parallel):
    """From the outcome of each rank."""
    peers = outcomes[::tensor_parallel]
    return {step: sorted(index for one in peers for index in one.batches[step]) for step in outcomes[0].batches}


@pytest.mark.parametrize(
    ("strategy", "before", "after"),
    [("ddp", (3, 1), (2, 1)), ("model parallel", (4, 2), (3, 1))],
    ids=["ddp", "fsdp with tensor parallel"],
)
@pytest.mark.slow
def test_ranks_exit_75_and_resume_at_the_same_and_another_size(run, strategy, before, after):
    def job(size, tensor_parallel):
        steps = 12 // (size // tensor_parallel) // 2
        options = {"accumulate_grad_batches": steps, "max_epochs": 2}
        return Job(strategy, tensor_parallel, data={"micro_batch_size": 2}, options=options)

    def preempted(rank):
        job(*before).fit(run, signal_at=0, catch=False, saving={"every_steps": 1})

    def same_size(rank):
        reference = job(*before).fit(None)
        resumed = job(*before).fit(f"{run}-copy")
        for step in range(saved):
            del reference.starts[step]
        assert_one_run([resumed], reference)
        return reference

    assert run_ranks(before[0], preempted, may_die=True) == [Died(75)] * before[0]
    saved = committed_steps(run)[-1]
    assert 0 < saved < STEPS_PER_EPOCH
    shutil.copytree(run, f"{run}-copy")
    reference = run_ranks(before[0], same_size)
    resized = run_ranks(after[0], lambda rank: job(*after).fit(run))
    for rank in resized:
        for name in ("tensors", "schedulers", "epoch", "validations"):
            assert_same(rank.starts[saved][name], reference[0].starts[saved][name])
        assert rank.end["validations"] == reference[0].end["validations"]
        assert rank.end["schedulers"][:2] != rank.starts[saved]["schedulers"][:2]
    expected = {step: batch for step, batch in global_batches(reference, before[1]).items() if step >= saved}
    assert global_batches(resized, after[1]) == expected
