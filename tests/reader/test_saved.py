"""One checkpoint, read by key and by object."""

import argparse
import collections
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from dist_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    PerRank,
    SavedCheckpoint,
    StorageError,
    StorageWriter,
    UsageError,
    open_run,
)
from dist_ckpt.reader.config import nested_config
from dist_ckpt.run.provenance import flatten_config
from dist_ckpt.state import registry
from dist_ckpt.storage.local import LocalStore
from tests.frozen import dcp_job, job, lightning_job
from tests.state import layouts, test_fsdp1, test_ownership
from tests.state.jobs import learn, look, mlp, save
from tests.state.subclasses import Scaled, Scaling, bits
from tests.support.ranks import run_ranks
from tests.support.runs import flip_byte, folder_of, save_steps
from tests.support.training import Trainer, assert_same, seed_all, whole

FROZEN = Path(__file__).parents[1] / "frozen"


def latest(location):
    """After checking that every key works, and that none is the library's own."""
    saved = open_run(location)["latest"]
    keys = saved.keys()
    assert len(dict(saved)) == len(keys) == len(saved) and list(saved) == keys and all(key in saved for key in keys)
    assert not [key for key in keys if any(name.startswith("%") for name in key.split("/"))]
    return saved


@pytest.fixture
def fetched(monkeypatch):
    sizes, read_into = [], LocalStore.read_into

    def counted(store, path, offset, buffers):
        sizes.append(sum(map(len, buffers)))
        return read_into(store, path, offset, buffers)

    monkeypatch.setattr(LocalStore, "read_into", counted)
    return sizes


@pytest.mark.parametrize("layout", ["fsdp", "tp", "fsdp+tp", "3 stages", "zero"])
def test_every_layout_gives_whole_tensors_for_their_own_bytes(run, layout, fetched, caplog):
    def train(rank):
        trainer = layouts.Job(layout)
        trainer.train(2)
        save(run, trainer.state, 2)
        return trainer.snapshot()[0]

    size = layouts.LAYOUTS[layout][0]
    expected, saved = run_ranks(size, train)[0], latest(run)
    assert (saved.step, saved.world_size) == (2, size)
    net = layouts.Net()
    optimizer = torch.optim.AdamW([{"params": [p for p in net.parameters() if p.dim() == dim]} for dim in (2, 1)])
    net.load_state_dict(saved.state_dict("model"))
    optimizer.load_state_dict(saved.state_dict("optimizer"))
    for name, parameter in net.named_parameters():
        weight, moments = expected[f"weight {name}"], expected[f"moments {name}"]
        assert_same((parameter.detach(), optimizer.state[parameter]), (weight, moments))
        for key, tensor in ((f"model/{name}", weight), (f"optimizer/state/model/{name}/exp_avg", moments["exp_avg"])):
            fetched.clear()
            assert_same(saved[key], tensor)
            assert sum(fetched) == tensor.nbytes
    assert saved["optimizer/param_groups/1/weight_decay"] == 0.0
    assert saved["optimizer/param_groups/0/params"][-1] == "model/blocks.2.down.weight"
    assert "another order" not in caplog.text


def test_a_large_tensor_is_fetched_once_and_listing_fetches_nothing(run, fetched):
    large = torch.randn(4700, 1001)
    save(run, {"weights": {"large": large, "other": torch.ones(10**5)}})
    saved = open_run(run)["latest"]
    assert (saved.keys(), "weights/large" in saved, fetched) == (["weights/large", "weights/other"], True, [])
    assert torch.equal(saved["weights/large"], large) and sum(fetched) == large.nbytes


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_flat_parameters_of_fsdp1(run):
    def train(rank):
        seed_all(0)
        model = test_fsdp1.fsdp1(test_fsdp1.Net(), use_orig_params=True)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        model(torch.randn(6, 7)).sum().backward()
        optimizer.step()
        save(run, {"model": model, "optimizer": optimizer})
        return whole(dict(model.state_dict())), type(model).optim_state_dict(model, optimizer)["state"]

    (weights, moments), saved, net = run_ranks(3, train)[0], latest(run), test_fsdp1.Net()
    optimizer = torch.optim.SGD(net.parameters())
    net.load_state_dict(saved.state_dict("model"))
    optimizer.load_state_dict(saved.state_dict("optimizer"))
    assert_same(dict(net.state_dict()), weights)
    found = {name: optimizer.state[one] for name, one in net.named_parameters() if one.requires_grad}
    assert_same(found, {name: moments[name] for name in found})


@pytest.mark.parametrize("is_reversed", [False, True])
def test_an_optimizer_in_another_order_than_its_module_is_warned_of(run, caplog, is_reversed):
    model = mlp()
    save(run, {"model": model, "optimizer": torch.optim.SGD(list(model.parameters())[:: -1 if is_reversed else 1])})
    open_run(run)["latest"].state_dict("optimizer")
    assert ("in the order of saved['optimizer/param_groups/0/params']" in caplog.text) == is_reversed


def test_fresh_objects_load_the_state_dicts_and_train_on_alike(location):
    def build(seed):
        trainer = Trainer(seed=seed)
        trainer.state |= {"scaler": torch.amp.GradScaler("cpu", init_scale=2.0 + seed), "progress": {"seen": [seed]}}
        return trainer

    trainer, fresh = build(0).train(4), build(9)
    save(location, trainer.state, 4)
    saved = latest(location)
    for name in ("model", "optimizer", "scheduler", "data", "scaler"):
        assert_same(saved.state_dict(name), dict(trainer.state[name].state_dict()), name)
        fresh.state[name].load_state_dict(saved.state_dict(name))
    assert saved.state_dict("progress") == saved["progress"] == {"seen": [0]}
    fresh.step = 4
    for one in (trainer, fresh):
        seed_all(5)
        one.train(8)
    assert_same(fresh.snapshot(), trainer.snapshot())


def test_generators_and_other_libraries_loaders(run):
    def loaders():
        return {name: StatefulDataLoader(range(9), batch_size=2) for name in ("begun", "waiting")}

    state = {"torch": torch.Generator().manual_seed(3), "python": random.Random(3), **loaders()}
    next(iter(state["begun"]))
    save(run, state)
    saved, fresh = latest(run), loaders()
    assert torch.equal(saved["torch"], state["torch"].get_state()) and saved["python"] == state["python"].getstate()
    for name, first in (("begun", [2, 3]), ("waiting", [0, 1])):
        fresh[name].load_state_dict(saved.state_dict(name))
        assert next(iter(fresh[name])).tolist() == first


def test_keys_are_spelled_as_the_user_wrote_the_names(run):
    values = {"val/loss": 1, "50%": 2, 7: 3, "a/b": 4, "a": {"b": 5}, "none": None, "empty": {}, "betas": (0.9, 1e999)}
    values |= {"list": [torch.ones(0), {"deep": np.arange(3)}], "args": argparse.Namespace(lr=0.1), "$": 6}
    model, stray = mlp(), nn.Parameter(torch.ones(2))
    model[1].weight = model[0].weight
    state = {"my/values": values, "nets": {"tied": model, "bare": nn.ReLU()}, "mixed": {"net": mlp(1), "count": 2}}
    save(run, state | {"optimizer": torch.optim.SGD([stray])})
    saved = latest(run)
    names = ["val/loss", "50%", "7", "a/b", "none", "empty", "betas", "list/0", "list/1/deep", "args/lr", "$"]
    assert {key for key in saved if key.startswith("my")} == {
        f"my/values/{name}" for name in names if name != "a/b"
    } | {
        "my%2Fvalues/a%2Fb",
        "my%2Fvalues/a/b",
    }
    assert [saved[f"my/values/{name}"] for name in names[:3]] == [1, 2, 3]
    assert [saved[f"my%2Fvalues/{name}"] for name in ("val%2Floss", "a%2Fb", "a/b", "a")] == [1, 4, 5, {"b": 5}]
    assert_same(look(saved.state_dict("my/values")), look(values))
    assert_same(saved["nets"], {"tied": dict(model.state_dict()), "bare": {}})
    assert_same(saved["mixed"], look(state["mixed"]))
    tied = saved.state_dict("nets/tied")
    assert tied["1.weight"] is tied["0.weight"] and torch.equal(saved["nets/tied/1.weight"], model[0].weight)
    assert torch.equal(saved["optimizer/params/0"], stray)
    assert saved.state_dict("optimizer").keys() == {"state", "param_groups"}


def test_a_wrong_key_names_the_nearest(run):
    save(run, {"model": mlp()})
    saved = open_run(run)["latest"]
    for key in ("model/0.wieght", "0.weight", "model.0.weight"):
        with pytest.raises(KeyError, match=r"^/.* nearest keys are: model/0.weight") as caught:
            saved[key]
        assert isinstance(caught.value, UsageError)
    for key in (0, None, ["model"], "", "model/", "%rng/torch", "model/0.weight/x", "x" * 10**6):
        assert key not in saved
        with pytest.raises(KeyError, match=r"keys\(\)"):
            saved[key]
    for name in ("modle", "model/0.weight", None):
        with pytest.raises(KeyError, match="It has: model"):
            saved.state_dict(name)
    with pytest.raises(UsageError, match="open_run"):
        SavedCheckpoint(run)


def test_a_subclass_is_rebuilt_or_given_as_its_inner_tensors(run, monkeypatch, caplog):
    model = nn.Module()
    model.register_buffer("table", Scaled(torch.arange(6, dtype=torch.int8).view(3, 2), Scaling(0.5)))
    save(run, {"model": model})
    saved = latest(run)
    assert saved.keys() == ["model/table"] and saved["model/table"].scaling == Scaling(0.5)
    assert bits(saved.state_dict("model")) == bits(dict(model.state_dict()))
    monkeypatch.setattr(registry, "imported_class", lambda *_: None)
    assert_same(saved["model/table"], {"codes": model.table.codes})
    assert "Import tests.state.subclasses" in caplog.text


class Stage:
    """A wrapper of one pipeline stage's layers."""

    def state_dict(self):
        return {f"layer{dist.get_rank()}": torch.full([2], dist.get_rank())}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("style", ["lazy", "zeros"])
def test_state_that_differs_between_ranks(run, style, caplog):
    def train(rank):
        state = test_ownership.build(style)
        test_ownership.learn(state, 0)
        own = nn.ParameterDict({f"of{rank}": torch.ones(1), "all": torch.full([1], rank + 1.0)})
        save(run, state | {"mine": PerRank({"rank": rank}), "own": PerRank(own), "stages": Stage()})
        return state["optimizer"].state_dict()["state"]

    states, saved = run_ranks(3, train), latest(run)
    assert_same(saved.state_dict("optimizer")["state"], {number: states[number % 3][number] for number in range(6)})
    assert_same(saved["optimizer/state/model/0.bias/momentum"], states[1][1]["momentum"])
    assert_same(saved["own"], {"of0": torch.ones(1), "all": torch.ones(1)})
    assert_same(saved["stages"], {f"layer{rank}": torch.full([2], rank) for rank in range(3)})
    assert saved["mine/rank"] == 0 and caplog.text.count("rank's: mine.") == 1


def test_the_released_format(caplog):
    run = open_run(FROZEN / "format-1")
    saved = latest(FROZEN / "format-1")
    assert (run.steps, run["best"].step, saved.config, saved.metrics) == ([1, 3], 1, {"lr": 0.5}, {"loss": 0.3})
    assert_same(saved["values"], job.values(3))
    assert_same(saved["model/2.weight"], torch.arange(25.0).view(5, 5) + 3)
    assert 2 not in run and run[2].step == 2 and "not of the current history" in caplog.text
    assert_same(latest(FROZEN / "format-1-dcp").state_dict("model"), dcp_job.whole_tensors(6))
    weight, _ = lightning_job.by_hand(lightning_job.PREEMPTED)
    assert_same(latest(FROZEN / "format-1-lightning")["model/weight"], weight)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("steps", [0, 1])
def test_an_optimizer_that_dcp_saved_by_number(run, steps):
    model, fresh = mlp(), mlp()
    optimizer, other = torch.optim.Adam(model.parameters()), torch.optim.Adam(fresh.parameters())
    learn(model, *[optimizer] * steps)
    dcp.save({"model": model, "optimizer": optimizer}, storage_writer=StorageWriter(run, step=1))
    saved = latest(run)
    fresh.load_state_dict(saved.state_dict("model"))
    other.load_state_dict(saved.state_dict("optimizer"))
    assert_same(look(other), look(optimizer))


def test_the_config_is_nested_as_it_was_given(run):
    config = {"optim": {"betas": (0.9, 0.99)}, "layers": [{"width": 4}, [], {}], "api_key": "abc", "a": 1, "a.b": 2}
    save(run, {"model": mlp()}, config=config)
    found = open_run(run)["latest"].config
    assert "abc" not in found.pop("api_key")
    assert found == {"optim": {"betas": [0.9, 0.99]}, "layers": [{"width": 4}, [], {}], "a": 1, "a.b": 2}
    save(run, {"model": mlp()}, 2)
    assert open_run(run)["latest"].config is None


def configs(letters):
    names = st.text(letters, min_size=1, max_size=4)
    values = st.recursive(st.integers(0, 9), lambda one: st.lists(one) | st.dictionaries(names, one), max_leaves=8)
    return st.dictionaries(names, values, max_size=4)


@given(configs("ab/"), configs("a.[]0"))
def test_nesting_a_config_loses_no_setting(plain, odd):
    assert nested_config(flatten_config(plain)) == plain
    settings = (flatten_config(one).values() for one in (odd, nested_config(flatten_config(odd))))
    before, after = (collections.Counter(map(repr, one)) for one in settings)
    assert before == after


def test_damage_spoils_only_the_key_that_it_is_in(location):
    save(location, {"first": torch.ones(9), "second": torch.ones(9)})
    flip_byte(folder_of(location, 1), "rank-00000-000.safetensors")
    saved = open_run(location)[1]
    assert torch.equal(saved["first"], torch.ones(9))
    with pytest.raises(CorruptCheckpointError, match="checksums in second"):
        saved["second"]
    folder_of(location, 1).delete("rank-00000-000.safetensors")
    with pytest.raises(CorruptCheckpointError, match="is missing"):
        saved["first"]


def test_a_checkpoint_that_retention_has_deleted_is_not_called_damaged(location):
    save_steps(location, [1])
    unread, read = open_run(location)[1], open_run(location)[1]
    read["weights"]
    save_steps(location, [2], keep_last=1)
    for call in (lambda: unread["weights"], lambda: read["weights"], lambda: read.state_dict("weights")):
        with pytest.raises(CheckpointNotFoundError, match=r"Step 1 .* was deleted after it was opened"):
            call()


def test_a_store_that_is_down_is_not_taken_for_a_deletion(run, disks):
    save_steps(run, [1])
    saved = open_run(run)[1]
    with disks.down(run), pytest.raises(StorageError):
        saved["weights"]
    assert saved["weights"].eq(1).all()


def test_a_checkpoint_s_folder_opens_alone_and_restores(run, tmp_path):
    save_steps(run, [1, 2])
    copy = shutil.copytree(open_run(run)[1].location, tmp_path / "é [copy]")
    for place in (f"file://{copy}/", open_run(run)[1].location):
        alone = open_run(place)
        assert alone.steps == [1] == [one.step for one in alone.follow()] and "steps 1>" in repr(alone)
        assert alone[1] == alone["latest"] == alone["best"] and alone[1]["weights"].eq(1).all()
        with pytest.raises(KeyError, match="Its steps are: 1"):
            alone[2]
    with Checkpointer(tmp_path / "new", {"weights": torch.zeros(5, 3)}) as ckpt:
        assert ckpt.restore(source=alone[1].location).step == 1
