"""`dist-ckpt export`, read back by the tools that it is for."""

import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from dist_ckpt.sources import boxes
from tests.state.jobs import mlp, save
from tests.state.layouts import Job, Net
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.runs import flip_byte, folder_of
from tests.support.training import Trainer, assert_same, whole


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that 3 ranks saved, and its state."""
    run = tmp_path_factory.mktemp("trained")

    def train(rank):
        trainer = Trainer("fsdp").train(4)
        save(run, trainer.state, 4, config={"width": 13})
        return trainer.snapshot()

    return run, run_ranks(3, train)[0]


def export(*words):
    ran = dist_ckpt("export", *words)
    assert ran.code == 0, ran.err
    return ran


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_safetensors(trained, tmp_path, dtype):
    export(trained[0], tmp_path, "--dtype", dtype)
    expected = {name: weight.to(getattr(torch, dtype)) for name, weight in trained[1]["weights"].items()}
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(load_file(tmp_path / "model.safetensors"), expected)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert (json.loads(file.metadata()["config"]), file.metadata()["step"]) == ({"width": 13}, "4")


def test_shards_and_an_index_from_tensors_cut_both_ways(run, tmp_path, monkeypatch):
    def write(rank):
        job = Job("fsdp+tp")
        save(run, job.state)
        return whole(job.net.state_dict())

    expected, out = run_ranks(4, write)[0], tmp_path / "out"
    monkeypatch.setattr(boxes, "MAX_BOX_BYTES", 48)
    export(run, out, "--max-shard-size", "1kB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3
    assert_same({name: load_file(out / file)[name] for name, file in index["weight_map"].items()}, expected)
    assert expected.keys() == Net().state_dict().keys()
    assert dist_ckpt("export", run, out).code == 2
    (out / "config.json").write_text("{}")
    export(run, out, "--overwrite")
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]


def test_a_torch_file_loads_into_stock_objects(trained, tmp_path):
    export(trained[0], tmp_path / "state.pt", "--format", "torch")
    state, trainer = torch.load(tmp_path / "state.pt", weights_only=True), Trainer(seed=8)
    for name, live in trainer.state.items():
        live.load_state_dict(state[name])
    assert_same((trainer.snapshot(), state["step"]), (trained[1], 4))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_dcp_folder_loads_with_stock_dcp(trained, tmp_path):
    export(trained[0], tmp_path, "--format", "dcp")
    trainer = Trainer(seed=8)
    weights, moments = get_state_dict(trainer.model, trainer.optimizer)
    state = {"model": weights, "optimizer": moments, "scheduler": trainer.scheduler}
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(trainer.model, trainer.optimizer, model_state_dict=weights, optim_state_dict=state["optimizer"])
    assert_same(trainer.snapshot(), trained[1])


def test_tied_weights_and_the_choice_of_a_model(run, tmp_path):
    student = mlp(bias=False)
    student[1].weight = student[0].weight
    save(run, {"student": student, "teacher": mlp()})
    assert "Name the model with --only" in dist_ckpt("export", run, tmp_path / "a").err
    assert export(run, tmp_path / "a", "--only", "student", "--json").json["tied"] == {"1.weight": "0.weight"}
    export(run, tmp_path / "b", "--only", "student", "--copy-tied")
    assert [sorted(load_file(tmp_path / name / "model.safetensors")) for name in "ab"] == [
        ["0.weight"],
        ["0.weight", "1.weight"],
    ]


@pytest.mark.parametrize("kind", ["safetensors", "torch", "dcp"])
def test_an_overflow_or_damage_leaves_no_export(run, tmp_path, kind):
    model = nn.Linear(2, 2)
    model.bias.data[0] = 1e5
    save(run, {"model": model})
    ran = dist_ckpt("export", run, tmp_path / "out", "--format", kind, "--dtype", "float16")
    assert ran.code == 2 and "model/bias has values too large for float16" in ran.err
    flip_byte(folder_of(run, 1), "rank-00000-000.safetensors")
    assert dist_ckpt("export", run, tmp_path / "out", "--format", kind).code == 4
    assert os.listdir(tmp_path) == ["run"]
