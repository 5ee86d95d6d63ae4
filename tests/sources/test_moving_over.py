"""A run that another tool saved goes on as if it had never stopped."""

import argparse

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, MultiStepLR, SequentialLR

from dist_ckpt import ElasticDataLoader
from tests.state.jobs import assert_refused, learn, look, mlp, restore, save
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import Trainer, assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Job:
    """It draws no random numbers, which other tools do not save."""

    def __init__(self, seed, layout="plain", kind=torch.optim.AdamW, named=False):
        torch.manual_seed(seed)
        self.model = model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 2))
        model[2].bias.requires_grad_(layout == "fsdp1")
        if layout == "fsdp":
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        parameters = list(model.named_parameters() if named else model.parameters())
        self.optimizer = kind([{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.02}], lr=0.01)
        stages = [LambdaLR(self.optimizer, lambda step: 0.5 + step / 4), MultiStepLR(self.optimizer, [2, 3])]
        self.scheduler = SequentialLR(self.optimizer, stages, [2])
        self.state = {"model": model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, first, until):
        for step in range(first, until):
            self.model(torch.arange(8.0).view(2, 4).add(step).cos()).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def plain(self):
        return {name: one.state_dict() for name, one in self.state.items()} | {"step": 3}

    def by_name(self, **options):
        weights, moments = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return self.plain() | {"model": weights, "optimizer": moments}

    def look(self):
        found = snapshot(self.model, self.optimizer)
        found["groups"] = [{k: v for k, v in group.items() if k != "param_names"} for group in found["groups"]]
        return found


def lightning(job):
    state = job.plain()
    lists = {"optimizer_states": [state["optimizer"]], "lr_schedulers": [state["scheduler"]]}
    return {"epoch": 0, "global_step": 3, "state_dict": state["model"], "callbacks": {}, **lists}


def tutorial(job):
    state = job.plain()
    return {f"{name}_state_dict": state[name] for name in job.state} | {"step": np.int64(3), "loss": torch.ones(())}


def torchtitan(job):
    state = job.by_name(flatten_optimizer_state_dict=True)
    rest = {"optimizer": state["optimizer"], "lr_scheduler": state["scheduler"]}
    return state["model"] | rest | {"train_state": {"step": torch.tensor(3, dtype=torch.int32)}}


LAYOUTS = {
    "numbered": Job.plain,
    "named": Job.by_name,
    "app": lambda job: {"app": job.by_name()},
    "lightning": lightning,
    "tutorial": tutorial,
    "torchtitan": torchtitan,
}


@pytest.mark.parametrize("writer", ["torch", "dcp"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_goes_on_bit_for_bit(run, tmp_path, layout, writer):
    job, source = Job(0).train(0, 3), tmp_path / "source"
    state = LAYOUTS[layout](job)
    torch.save(state, source) if writer == "torch" else dcp.save(state, checkpoint_id=source, no_dist=True)
    moved = Job(1)
    assert restore(run, moved.state, source=source, read_back=True).step == 3
    assert_same(moved.train(3, 7).look(), job.train(3, 7).look())


def test_sharded_runs_move_over_at_any_size(run, tmp_path):
    sources = [tmp_path / name for name in ("stock", "export.pt", "export")]

    def old_job(rank):
        job = Job(0, "fsdp").train(0, 3)
        dcp.save(job.by_name(), checkpoint_id=sources[0])
        save(tmp_path / "ours", job.state, 3)
        return job.look(), job.train(3, 6).look()

    def new_job(rank):
        results = []
        for source in sources:
            job = Job(1, "fsdp")
            restored = restore(run, job.state, source=source)
            assert (restored.step, restored.saved_world_size) == (3, 3 if source == sources[0] else 1)
            results.append((job.look(), job.train(3, 6).look()))
        return results

    expected = run_ranks(3, old_job)[0]
    for kind, source in zip(("torch", "dcp"), sources[1:], strict=True):
        assert dist_ckpt("export", tmp_path / "ours", source, "--format", kind).code == 0
    assert_same(run_ranks(3, new_job)[0], [expected] * 3)
    assert_same([at_save for at_save, _ in run_ranks(2, new_job)[0]], [expected[0]] * 3)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_into_fsdp1(run, tmp_path, use_orig_params):
    trainer = Trainer().train(2)
    weights, moments = get_state_dict(trainer.model, trainer.optimizer)
    torch.save({"model": weights, "optimizer": moments}, tmp_path / "named.pt")
    torch.save({"model": weights, "optimizer": trainer.optimizer.state_dict()}, tmp_path / "numbered.pt")

    def load(rank, name):
        model = FullyShardedDataParallel(
            Trainer(seed=1).model, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        if name == "numbered" and not use_orig_params:
            return assert_refused(
                run, {"optimizer": state["optimizer"]} | state, "use_orig_params", source=tmp_path / f"{name}.pt"
            )
        restore(run, state, source=tmp_path / f"{name}.pt")
        return save(tmp_path / name, state)

    for name in ("named", "numbered"):
        if run_ranks(3, load, name)[0]:
            plain = Trainer(seed=2)
            restore(tmp_path / name, {"model": plain.model, "optimizer": plain.optimizer})
            assert_same(snapshot(plain.model, plain.optimizer), snapshot(trainer.model, trainer.optimizer))


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_all_objects_of_an_export_come_back(run, tmp_path, kind):
    def build(seed):
        torch.manual_seed(seed)
        return {
            "nets": {"a": mlp(), "b": [mlp(1)]},
            "data": ElasticDataLoader(torch.arange(12), 4),
            "noise": torch.Generator().manual_seed(seed),
            "progress": {
                "seen": seed,
                "by_epoch": {1: torch.randn(2)},
                "inner": mlp(1),
                "form": (torch.Size([seed]), torch.int8),
            },
            "scale": torch.randn(3),
        }

    saved, state = build(0), build(1)
    next(iter(saved["data"]))
    save(tmp_path / "ours", saved, 5)
    assert dist_ckpt("export", tmp_path / "ours", tmp_path / "out", "--format", kind).code == 0
    assert restore(run, state, source=tmp_path / "out").step == 5
    assert_same(look(state), look(saved))


@pytest.mark.parametrize("is_flat", [False, True])
def test_pipeline_stages_each_take_their_layers(run, tmp_path, is_flat):
    model = mlp(3)
    learn(model, optimizer := torch.optim.AdamW(model.parameters()))
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=is_flat))
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "old", no_dist=True)

    def load(rank):
        stage = nn.ModuleDict({str(rank): nn.Linear(4, 4)})
        state = {"model": stage, "optimizer": torch.optim.AdamW(stage.parameters())}
        restore(run, state, source=tmp_path / "old")
        return snapshot(*state.values())

    stages, expected = run_ranks(3, load), snapshot(model, optimizer)
    for part in ("weights", "moments"):
        assert_same({name: one for stage in stages for name, one in stage[part].items()}, dict(expected[part]))


def test_a_checkpoint_of_lightning_itself(run, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        max_steps=2, accelerator="cpu", logger=False, enable_progress_bar=False, default_root_dir=tmp_path
    )
    trainer.fit(old := Module(), torch.utils.data.DataLoader(torch.randn(8, 4), 2))
    state = {"model": (model := mlp()), "optimizer": torch.optim.AdamW(model.parameters())}
    assert restore(run, state, source=tmp_path / "checkpoints", rename={"net.": ""}, only=state).step == 2
    assert_same(snapshot(*state.values()), snapshot(old.net, trainer.optimizers[0]))


def test_what_does_not_fit_is_refused(run, tmp_path):
    source, job = tmp_path / "old.pt", Job(1)
    torch.save(Job(0).train(0, 3).plain() | {"args": argparse.Namespace(lr=1), "loops": {"done": 3}}, source)
    assert_refused(run, job.state, "also has loops", source=source)
    options = {"source": source, "allow_extra": True}
    assert_refused(run, Job(1, kind=torch.optim.SGD).state, "not of a SGD", **options)
    assert_refused(run, job.state | {"scheduler": CosineAnnealingLR(job.optimizer, 5)}, "lacks T_max", **options)
    parameters = list(job.model.parameters())
    for groups, cause in (([parameters], "only numbers"), ([parameters[3:], parameters[:3]], "has state of shape")):
        optimizer = torch.optim.AdamW([{"params": group} for group in groups])
        assert_refused(run, {"model": job.model, "optimizer": optimizer}, cause, **options)
    assert_refused(run, {"counts": {}}, "has nothing for counts", allow_missing=True, **options)


def test_an_optimizer_of_an_older_torch(run, tmp_path):
    job, moved = Job(0).train(0, 3), Job(1)
    state = look(job.plain()["optimizer"])
    for group in state["param_groups"]:
        del group["maximize"], group["fused"]
    for one in state["state"].values():
        one["step"] = 3
    torch.save(job.plain() | {"optimizer": state}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    restore(run, moved.state, source=tmp_path / "old.pt")
    assert_same(moved.train(3, 5).look()["weights"], job.train(3, 5).look()["weights"])


def test_names_in_the_groups_decide_over_places(run, tmp_path):
    job, moved = Job(0, named=True).train(0, 3), Job(1)
    torch.save(job.plain(), tmp_path / "old.pt")
    moved.optimizer.param_groups[0]["params"].reverse()
    restore(run, moved.state, source=tmp_path / "old.pt")
    assert_same(moved.train(3, 5).look(), job.train(3, 5).look())
