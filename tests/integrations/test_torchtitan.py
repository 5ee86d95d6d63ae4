"""The recipe in docs/torchtitan.md, with torchtitan's own containers."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dist_ckpt import StateMismatchError
from tests.state.jobs import restore, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all, whole

titan = pytest.importorskip("torchtitan.components.optim")
ModelWrapper = pytest.importorskip("torchtitan.components.checkpointer").ModelWrapper
(RECIPE,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/torchtitan.md").read_text(), re.S)


class Part(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.layers = nn.ModuleDict({str(number): nn.Linear(width, width) for number in layers})

    def forward(self, batch):
        for layer in self.layers.values():
            batch = layer(batch).tanh()
        return batch


class Job:
    """It is also the train state, which holds the model and the optimizers as torchtitan's engine does."""

    def __init__(self, parts, seed=0, sharded=False, width=4, dtype=torch.float32):
        seed_all(seed)
        self.parts = [Part(layers, width).to(dtype) for layers in parts]
        for part in self.parts if sharded else ():
            fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        configs = [
            titan.AdamW.Config(pattern="bias", lr=0.1, weight_decay=0),
            titan.AdamW.Config(pattern=".*", lr=0.02),
        ]
        self.optimizers = titan.OptimizersContainer.Config(optimizers=configs).build(model_parts=self.parts)
        schedule = titan.LRSchedulersContainer.Config(warmup_steps=2)
        self.schedulers = schedule.build(optimizers=self.optimizers, training_steps=8)
        self.step = 0
        self.state = {"model": ModelWrapper(self.parts), "optimizer": self.optimizers}

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": 6 * self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def train_step(self):
        self.optimizers.zero_grad()
        sum(part(torch.randn(6, 4)).square().mean() for part in self.parts).backward()
        self.optimizers.step()
        self.schedulers.step()
        self.step += 1

    def follow_recipe(self, run, steps):
        names = {"model_parts": self.parts, "optimizers": self.optimizers, "lr_schedulers": self.schedulers}
        exec(RECIPE, {**names, "train_state": self, "train_step": self.train_step, "run": run, "steps": steps})
        return self.look()

    def look(self):
        found = {name: one for part in self.parts for name, one in part.state_dict().items()}
        return whole({**found, **self.optimizers.state_dict(), "step": self.step, **self.schedulers.state_dict()})


def sharded(rank, seed):
    return Job([[0, 1], [2, 3]], seed, sharded=True)


def stages(rank, seed):
    """Interleaved, so that with two ranks each has two parts."""
    return Job([[layer] for layer in range(rank, 4, dist.get_world_size())], seed)


@pytest.mark.parametrize("build", [sharded, stages])
def test_the_recipe_resumes_bit_for_bit(run, build):
    def job(rank):
        uninterrupted = build(rank, 0)
        for _ in range(6):
            uninterrupted.train_step()
        build(rank, 0).follow_recipe(run, 3)
        assert_same(build(rank, 1).follow_recipe(run, 6), uninterrupted.look())

    run_ranks(3, job)


@pytest.mark.parametrize(
    ("first", "second", "size"),
    [(sharded, sharded, 3), (stages, sharded, 3), (stages, sharded, 2), (sharded, stages, 3)],
)
def test_the_recipe_resumes_in_another_layout(run, first, second, size):
    def resumed(rank):
        job = second(rank, 1)
        found = job.follow_recipe(run, 4)
        job.train_step()
        return found

    def merged(looks):
        return {name: one for look in looks for name, one in look.items()}

    saved = merged(run_ranks(2, lambda rank: first(rank, 0).follow_recipe(run, 4)))
    assert_same(merged(run_ranks(size, resumed)), saved)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"parts": [[0, 1, 2]]}, "layers.2.*allow_missing"),
        ({"parts": [[0]]}, "layers.1.*allow_extra"),
        ({"parts": [[0, 1]], "width": 5}, "has shape"),
        ({"parts": [[0, 1]], "dtype": torch.float64}, "allow_cast"),
    ],
)
def test_another_model_is_refused_before_anything_changes(run, options, problem):
    save(run, Job([[0], [1]]).state)
    job = Job(seed=1, **options)
    before = job.look()
    with pytest.raises(StateMismatchError, match=re.compile(problem, re.S)):
        restore(run, job.state)
    assert_same(job.look(), before)


def test_a_new_part_stays_as_built_if_that_is_allowed(run):
    old = Job([[0], [1]])
    old.train_step()
    save(run, old.state)
    new = Job([[0], [2]], seed=1)
    expected = {name: old.look().get(name, one) for name, one in new.look().items()} | {"step": 0, "last_epoch": 0}
    restore(run, new.state, allow_missing=True, allow_extra=True)
    assert_same(new.look(), expected)
