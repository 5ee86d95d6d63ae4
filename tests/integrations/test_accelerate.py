"""`state_of`, with a real Accelerator. The oracle is the run that was never interrupted."""

import gc
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    DistributedType,
    FullyShardedDataParallelPlugin,
)
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.utils.data import DataLoader, TensorDataset

from dist_ckpt import ElasticDataLoader, StateMismatchError, UnsupportedStateError, UsageError
from dist_ckpt.integrations.accelerate import state_of
from tests.state.jobs import mlp, restore, save
from tests.support.accelerate import forget_accelerate
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all, whole

DATA = TensorDataset(*torch.randn(2, 48, 4, generator=torch.Generator().manual_seed(0)))


@pytest.fixture(autouse=True)
def own_accelerate(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Accelerate keeps settings there
    os.environ.update(ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1")
    Job()  # Accelerate imports much on first use; here that is paid once, before the forks
    forget_accelerate()
    yield
    forget_accelerate()


def new_accelerator(split_batches=False, **options):
    forget_accelerate()
    loaders = DataLoaderConfiguration(split_batches, use_stateful_dataloader=True, use_seedable_sampler=True)
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(cpu=True, dataloader_config=loaders, kwargs_handlers=[ddp], **options)
    assert accelerator.num_processes == (dist.get_world_size() if dist.is_initialized() else 1)
    return accelerator


class Count:
    steps = epoch = 0

    def state_dict(self):
        return {"steps": self.steps, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.steps, self.epoch = state["steps"], state["epoch"]


class Job:
    """A global batch has 12 samples, so an epoch has 4 steps."""

    def __init__(self, layout="ddp", seed=0, elastic=False, dropout=0.2):
        seed_all(seed)
        compiling = {"dynamo_backend": "eager"} if layout == "compiled" else {}
        self.accelerator = accelerator = new_accelerator(gradient_accumulation_steps=2, **compiling)
        size = accelerator.num_processes
        if layout.startswith("fsdp"):  # Accelerate chooses FSDP and a scaler only on GPUs
            accelerator.state.distributed_type = DistributedType.FSDP
            accelerator.state.device = torch.device("cpu")  # FSDP1 refuses "cpu:0"
            accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=int(layout[-1]), sync_module_states=False, use_orig_params=layout == "fsdp1" or None
            )
        if layout == "scaled":
            accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        model = nn.Sequential(nn.Linear(4, 7), nn.Dropout(dropout), nn.Linear(7, 4))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        scheduler = lr.LambdaLR(optimizer, warm_then_decay(2 * size, 12 * size))
        self.count = Count()
        accelerator.register_for_checkpointing(self.count, scheduler)
        self.model, self.optimizer, self.scheduler = accelerator.prepare(model, optimizer, scheduler)
        if elastic:
            self.loader = ElasticDataLoader(DATA, 12, micro_batch_size=2)
            accelerator.gradient_accumulation_steps = self.loader.accumulation_steps
            accelerator.register_for_checkpointing(self.loader)
        else:
            self.loader = accelerator.prepare(DataLoader(DATA, 6 // size, shuffle=True))
        self.validation = accelerator.prepare(DataLoader(DATA, 4))
        self.state = state_of(accelerator)

    def train(self, until, run=None):
        while True:
            if not isinstance(self.loader, ElasticDataLoader):
                self.loader.set_epoch(self.count.epoch)  # or a resume at an epoch's end would skip the validation
            for inputs, targets in self.loader:
                with self.accelerator.accumulate(self.model):
                    self.accelerator.backward((self.model(inputs) - targets).square().mean())
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
                self.count.steps += self.accelerator.sync_gradients
                if self.count.steps == until:
                    if run:
                        save(run, self.state, until)
                    return self.look()
            assert sum(len(inputs) for inputs, _ in self.validation) == 48 // self.accelerator.num_processes
            self.count.epoch += 1

    def resumed(self, run):
        restore(run, self.state)
        return self

    def look(self):
        weights = whole(list(self.model.state_dict().values()))
        return weights, self.scheduler.get_last_lr(), self.accelerator.scaler and self.accelerator.scaler.state_dict()


def warm_then_decay(warmup, total):
    return lambda tick: tick / warmup if tick < warmup else max(0.0, (total - tick) / (total - warmup))


@pytest.mark.parametrize(
    "options",
    [{}, {"elastic": True}, {"layout": "fsdp2"}, {"layout": "fsdp1"}, {"layout": "scaled"}],
    ids=lambda options: str(*options.values() or ["ddp"]),
)
def test_three_ranks_resume_bit_for_bit(run, options):
    def job(rank):
        expected = Job(**options).train(10)
        Job(**options).train(3, run)
        Job(seed=1, **options).resumed(run).train(8, run)  # the last step of an epoch
        assert_same(Job(seed=2, **options).resumed(run).train(10), expected)

    run_ranks(3, job)


@pytest.mark.slow
def test_a_compiled_model_resumes_without_compiling(run):
    def job(rank):
        expected = Job("compiled").train(4)
        Job("compiled").train(2, run)
        assert_same(Job(seed=1).resumed(run).train(4), expected)

    run_ranks(2, job)


@pytest.mark.parametrize("elastic", [False, True])
def test_training_goes_on_through_two_resizes(run, elastic):
    """With the elastic loader, the accumulation changes too. The validation loader's global batch always does."""
    options = {"elastic": elastic, "dropout": 0}

    def first(rank):
        Job(**options).train(3, run)
        return Job(**options).train(10)

    weights, rates, _ = run_ranks(2, first)[0]
    run_ranks(3, lambda rank: Job("fsdp2", 1, **options).resumed(run).train(6, run))
    found = Job(seed=2, **options).resumed(run).train(10)
    torch.testing.assert_close(found[0], weights)
    assert found[1] == rates


SCHEDULES = {
    "lambda": lambda one, n: lr.LambdaLR(one, warm_then_decay(4 * n, 40 * n)),
    "plateau then a drop": lambda one, n: lr.LambdaLR(one, lambda tick: 1.0 if tick < 10 * n else 0.1),
    "table": lambda one, n: lr.LambdaLR(one, lambda tick: (1 - torch.arange(50 * n).double() / (50 * n))[tick].item()),
    "multiplicative": lambda one, n: lr.MultiplicativeLR(one, lambda tick: 0.99 if tick <= 8 * n else 0.9),
    "cosine": lambda one, n: lr.CosineAnnealingLR(one, 40 * n),
    "step": lambda one, n: lr.StepLR(one, 3 * n, 0.5),
    "one cycle": lambda one, n: lr.OneCycleLR(one, 1.0, total_steps=12 * n),
    "sequential": lambda one, n: lr.SequentialLR(
        one, [lr.LinearLR(one, total_iters=5 * n), lr.LambdaLR(one, warm_then_decay(n, 40 * n))], [5 * n]
    ),
    "chained": lambda one, n: lr.ChainedScheduler([lr.ExponentialLR(one, 0.9 ** (1 / n)), lr.StepLR(one, 5 * n)]),
}


def rates_of(schedules, steps, run=None, **options):
    """Each schedule's rates, with lengths that are multiplied by the number of processes and with fixed ones."""
    accelerator = new_accelerator(**options)
    pairs = {}
    for name, build in schedules.items():
        for kind, factor in (("multiplied", accelerator.num_processes), ("fixed", 2)):
            optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0, momentum=0.9)
            pairs[name, kind] = accelerator.prepare(optimizer, build(optimizer, factor))
    restored = restore(run, state_of(accelerator)) if run else None
    rates = {key: [] for key in pairs}
    for _ in range(steps):
        for key, (optimizer, scheduler) in pairs.items():
            rates[key].append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
    if run:
        save(run, state_of(accelerator), steps + (restored.step if restored else 0))
    return rates


@pytest.mark.slow
def test_every_step_has_the_first_job_s_rate_after_resizes(tmp_path, caplog):
    setups = [{}, {"split_batches": True}, {"step_scheduler_with_optimizer": False}]

    def job(rank, steps, saves=True):
        runs = [tmp_path / str(number) if saves else None for number in range(3)]
        rates = [rates_of(SCHEDULES, steps, run, **options) for run, options in zip(runs, setups, strict=True)]
        assert "neither the saved one" not in caplog.text
        return rates

    expected, first = run_ranks(2, lambda rank: (job(rank, 14, saves=False), job(rank, 2)))[0]
    legs = [first, run_ranks(4, job, 4)[0], run_ranks(2, job, 2)[0]]
    for number, rates in enumerate(expected):
        legs_here = [leg[number] for leg in legs]
        if number == 0:  # with one tick in a step, half as long a schedule cannot have the same points
            legs_here += [rates_of(SCHEDULES, 3, tmp_path / "0") for _ in range(2)]
        for key, wanted in rates.items():
            found = [rate for leg in legs_here for rate in leg[key]]
            if key == ("multiplicative", "multiplied"):  # one tick may be rounded to 0.99 where it was 0.9
                assert found == pytest.approx(wanted[: len(found)], rel=0.11)
            else:
                assert found == pytest.approx(wanted[: len(found)], rel=1e-12), (key, setups[number])


@pytest.mark.parametrize("steps", [5, 14])
def test_the_rate_does_not_jump_if_only_the_total_is_multiplied(run, steps, caplog):
    mixed = {"mixed": lambda one, n: lr.LambdaLR(one, warm_then_decay(20, 60 * n))}
    expected = run_ranks(2, lambda rank: (rates_of(mixed, steps + 2), rates_of(mixed, steps, run)))[0][0]
    key = "mixed", "multiplied"
    wanted, found = expected[key][-1], rates_of(mixed, 3, run)[key]
    assert found[1] == pytest.approx(wanted, abs=0.05)
    assert (found[2] > found[1]) == (steps == 5)
    assert "scheduler is neither the saved one" in caplog.text


def test_the_manual_s_script(run, tmp_path):
    page = (Path(__file__).parents[2] / "docs/accelerate.md").read_text()
    script, elastic = re.findall(r"```python\n(.*?)```", page, re.S)

    def job(seed, source):
        forget_accelerate()
        seed_all(seed)
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters())
        names = {"model": model, "optimizer": optimizer, "scheduler": lr.StepLR(optimizer, 3), "dataset": DATA}
        exec(source, names := {**names, "run": run})
        return names

    run = tmp_path / "uninterrupted"
    expected = job(0, script)["model"].state_dict()
    run = tmp_path / "interrupted"
    job(0, script.replace("step < 20", "step < 12"))
    names = job(1, script + elastic)
    assert names["restored"].step == 10
    assert_same(names["model"].state_dict(), expected)
    assert state_of(names["accelerator"])["registered"] is names["loader"]


@pytest.mark.slow
def test_the_export_finds_the_model(run, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    accelerator = new_accelerator(dynamo_backend="eager")
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=4, n_embd=4, n_layer=1, n_head=1))
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()), mlp())
    save(run, state_of(accelerator))
    assert dist_ckpt("export", str(run), str(tmp_path / "out"), "--format", "hf").code == 0
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


def test_each_object_is_named_once():
    job = Job("scaled")
    job.accelerator.register_for_checkpointing(torch.compile(job.model), job.optimizer, job.scheduler)
    names = "model optimizer scheduler dataloader dataloader_1 registered scheduler_pace scaler accumulation"
    assert list(state_of(job.accelerator)) == names.split()


def test_what_cannot_work_is_refused():
    with pytest.raises(UsageError, match=r"takes an accelerate\.Accelerator"):
        state_of(mlp())
    accelerator = new_accelerator()
    with pytest.raises(UsageError, match=r"after accelerator\.prepare"):
        state_of(accelerator)
    accelerator.prepare(mlp(), DataLoader(ElasticDataLoader(DATA, 4)))
    with pytest.raises(UnsupportedStateError, match="split among the ranks twice"):
        state_of(accelerator)
    for kind, name in ((DistributedType.DEEPSPEED, "DeepSpeed"), (DistributedType.MEGATRON_LM, "Megatron")):
        accelerator.state.distributed_type = kind
        with pytest.raises(UnsupportedStateError, match=name):
            state_of(accelerator)


def test_a_save_within_an_accumulation_is_refused_and_a_restore_ends_it(run):
    job = Job()
    job.train(1, run)
    with job.accelerator.accumulate(job.model), pytest.raises(UsageError, match="sync_gradients"):
        save(run, job.state, 2)
    assert (job.resumed(run).accelerator.step, job.accelerator.sync_gradients) == (2, True)


def test_another_scheduler_is_refused(run):
    rates_of({"one": SCHEDULES["cosine"]}, 1, run)
    with pytest.raises(StateMismatchError, match="CosineAnnealingLR"):
        rates_of({"one": SCHEDULES["lambda"]}, 1, run)


def test_what_the_state_lacks_is_warned_of(run):
    def job(rank):
        accelerator = new_accelerator()
        model, loader = accelerator.prepare(mlp(), ElasticDataLoader(DATA, 4))
        state = state_of(accelerator)
        with pytest.warns(UserWarning, match="ElasticDataLoader that is not in the state"):
            save(run, state)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            save(run, {**state_of(accelerator), "data": loader})
        assert not caught
        accelerator.prepare(torch.optim.SGD(model.parameters()))
        with pytest.warns(UserWarning, match="another optimizer after state_of"):
            save(run, state)

    gc.collect()
    job(0)


@pytest.mark.slow
def test_the_import_loads_no_framework():
    script = "import sys, dist_ckpt.integrations.accelerate, dist_ckpt.checkpointer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"accelerate", "transformers", "torchtitan", "torchdata"} & set(loaded)
