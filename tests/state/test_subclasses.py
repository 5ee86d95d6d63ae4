"""Tensor subclasses: torchao's and users' own, on one process and sharded."""

import contextlib
import copy
import json
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchao.optim
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torchao import float8
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

from dist_ckpt import Checkpointer, CheckpointError, PerRank, StateMismatchError, UnsupportedStateError, register_type
from dist_ckpt.integrations.dcp import StorageReader, StorageWriter
from tests.state.jobs import restore, save
from tests.state.subclasses import Dealt, Scaled, Scaling, Totalled, bits
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks

LOW_BIT = [torchao.optim.AdamW8bit, torchao.optim.AdamW4bit, torchao.optim.AdamWFp8]


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def low_bit_job(seed, rows=192, columns=64, wrap=lambda model: model, dtype=torch.float32):
    """One layer for each kind of optimizer."""
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(*(nn.Linear(columns, rows, bias=False, dtype=dtype) for _ in LOW_BIT)))
    layers = getattr(model, "module", model)
    return {"model": model, "opts": [kind(one.parameters(), 0.01) for kind, one in zip(LOW_BIT, layers, strict=True)]}


def train(state, steps):
    """The gradients are the same in every layout."""
    for step in steps:
        for parameter in state["model"].parameters():
            grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(step)).to(parameter.dtype)
            if isinstance(parameter, DTensor):
                mesh, shape = parameter.device_mesh, {"shape": grad.shape, "stride": grad.stride()}
                own = grad.chunk(mesh.size(-1))[mesh.get_coordinate()[-1]]
                grad = DTensor.from_local(own, mesh, parameter.placements, **shape)
            parameter.grad = grad
        for optimizer in state["opts"]:
            optimizer.step()
    return bits([list(state["model"].parameters()), [list(one.state.values()) for one in state["opts"]]])


def stop_at_two(rank, run, options):
    train(state := low_bit_job(0, **options), range(2))
    save(run, state, 2)


def resume_at_two(rank, run, options):
    expected = train(low_bit_job(0, **options), range(4))
    with Checkpointer(run, state := low_bit_job(1, **options)) as ckpt:
        for low_memory in (False, True):  # the second is a rollback
            assert not ckpt.restore(read_back=True, low_memory=low_memory).borrowed
            assert train(state, range(2, 4)) == expected
    return expected[1][0][0]["exp_avg"]["class"] if isinstance(expected[1][0][0]["exp_avg"], dict) else "Tensor"


def refused(rank, run, options, match):
    before = train(state := low_bit_job(1, **options), [])
    with pytest.raises(StateMismatchError, match=match):
        restore(run, state)
    assert train(state, []) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_low_bit_moments_resume(tmp_path, dtype):
    stop_at_two(0, tmp_path, {"dtype": dtype})
    assert resume_at_two(0, tmp_path, {"dtype": dtype}) == "OptimState8bit"


def test_low_bit_moments_reshard_and_compare_equal(tmp_path):
    sharded, ddp = {"wrap": shard}, {"wrap": nn.parallel.DistributedDataParallel}
    run_ranks(3, stop_at_two, tmp_path / "three", sharded)
    run_ranks(2, stop_at_two, tmp_path / "ddp", ddp)
    assert run_ranks(2, resume_at_two, tmp_path / "three", sharded) == ["OptimState8bit"] * 2
    resume_at_two(0, tmp_path / "three", {})
    run_ranks(3, resume_at_two, tmp_path / "ddp", sharded)
    assert dist_ckpt("diff", tmp_path / "three", tmp_path / "ddp", "--only", "opts").code == 0
    assert dist_ckpt("verify", tmp_path / "three").code == 0
    train(later := low_bit_job(0), range(3))
    save(tmp_path / "later", later)
    assert "exp_avg/scale" in dist_ckpt("diff", tmp_path / "three", tmp_path / "later", "--json").out
    assert dist_ckpt("export", tmp_path / "three", tmp_path / "all.pt", "--format", "torch").code == 0
    train(whole := low_bit_job(0), range(2))
    exported = torch.load(tmp_path / "all.pt", weights_only=True)["opts"]["1"]["state"][0]["exp_avg"]
    moment = next(iter(whole["opts"][1].state.values()))["exp_avg"]
    assert bits(exported) == bits({name: getattr(moment, name) for name in ("codes", "scale", "qmap")})


def test_replicated_shards_resume_in_another_layout(tmp_path):
    def hybrid(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))

    run_ranks(4, stop_at_two, tmp_path, {"wrap": hybrid})
    resume_at_two(0, tmp_path, {})


def test_a_resize_that_would_cut_a_block_is_refused(tmp_path):
    stop_at_two(0, tmp_path, {"rows": 196})
    run_ranks(2, refused, tmp_path, {"rows": 196, "wrap": shard}, "inside one of its blocks. Resume with the 1 ranks")
    resume_at_two(0, tmp_path, {"rows": 196})


def test_only_some_ranks_quantize_their_shard(tmp_path):
    options = {"rows": 208, "wrap": shard}  # 70, 70 and 68 rows
    run_ranks(3, stop_at_two, tmp_path, options)
    assert run_ranks(3, resume_at_two, tmp_path, options) == ["Tensor", "Tensor", "OptimState8bit"]
    refused(0, tmp_path, {"rows": 208}, "only some ranks' shards")


def test_low_bit_moments_behind_a_wrapper(tmp_path):
    class App(dict):
        def state_dict(self):
            return dict(zip("mo", get_state_dict(self["model"], self["opts"]), strict=True))

        def load_state_dict(self, state):
            set_state_dict(self["model"], self["opts"], model_state_dict=state["m"], optim_state_dict=state["o"])

    def job(rank):
        train(app := App(low_bit_job(0, wrap=shard)), range(2))
        save(tmp_path, {"app": app})
        restore(tmp_path, {"app": (resumed := App(low_bit_job(1, wrap=shard)))}, read_back=True)
        assert train(resumed, range(2, 4)) == train(app, range(2, 4))

    run_ranks(2, job)


def frozen(kind, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 96, bias=False)).requires_grad_(False)
    if kind == "int8":
        quantize_(model, Int8WeightOnlyConfig())
    elif kind == "int8_training":
        quantize_(model, int8_weight_only_quantized_training())
    elif kind == "nf4":
        model[0].weight = nn.Parameter(to_nf4(model[0].weight, 16, 4), requires_grad=False)
    elif kind == "float8":
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        float8.convert_to_float8_training(model.requires_grad_(), config=config)
    return model


@pytest.mark.parametrize("kind", ["int8", "nf4", "float8"])
def test_quantized_weights_are_restored_in_place(tmp_path, kind):
    save(tmp_path, {"model": (saved := frozen(kind, 0))})
    weight = (model := frozen(kind, 1))[0].weight
    restore(tmp_path, {"model": model}, read_back=True)
    assert model[0].weight is weight
    assert bits(weight) == bits(saved[0].weight)
    assert torch.equal(model(batch := torch.randn(16, 64)), saved(batch))


@pytest.mark.parametrize("kind", ["int8_training", "nf4", "float8"])
def test_quantized_weights_reshard(tmp_path, kind):
    def load(rank, wrap):
        restore(tmp_path, {"model": (model := wrap(frozen(kind, 1)))}, read_back=True)
        assert bits(model[0].weight) == bits(wrap(frozen(kind, 0))[0].weight)
        if kind != "float8":  # which gloo cannot gather
            assert torch.equal(model(batch := torch.ones(2, 64)), frozen(kind, 0)(batch))

    run_ranks(2, lambda rank: save(tmp_path, {"model": shard(frozen(kind, 0))}) and None)
    run_ranks(3, load, shard)
    load(0, lambda model: model)


def test_float8_weights_are_plain_weights_to_others(tmp_path):
    save(tmp_path / "float8", {"model": frozen("float8", 0)})
    restore(tmp_path / "float8", {"model": (plain := frozen("plain", 1))}, read_back=True)
    assert torch.equal(plain[0].weight, frozen("plain", 0)[0].weight)
    save(tmp_path / "plain", {"model": plain})
    dcp.save({"model": frozen("float8", 0).state_dict()}, storage_writer=StorageWriter(tmp_path / "dcp"))
    for run in ("plain", "dcp"):
        restore(tmp_path / run, {"model": (model := frozen("float8", 1))}, read_back=True)
        assert torch.equal(model[0].weight._tensor, plain[0].weight)
    dcp.load({"model": (model := frozen("float8", 1)).state_dict()}, storage_reader=StorageReader(tmp_path / "float8"))
    assert torch.equal(model[0].weight._tensor, plain[0].weight)


def test_a_precomputed_float8_scale_follows_its_weight(tmp_path):
    model = frozen("float8", 0)
    with Checkpointer(tmp_path, {"model": model}) as ckpt:
        ckpt.save(1)
        model[0].weight._precomputed_scale = torch.tensor(3.0)
        ckpt.restore(read_back=True)
        assert model[0].weight._precomputed_scale is None
        model[0].weight._precomputed_scale = torch.tensor(4.0)
        ckpt.save(2)
    restore(tmp_path, {"model": (model := frozen("float8", 1))}, read_back=True)
    assert model[0].weight._precomputed_scale == 4


@pytest.mark.parametrize(("saved", "live"), [("int8", "plain"), ("plain", "int8"), ("nf4", "int8")])
def test_another_class_is_refused(tmp_path, saved, live):
    save(tmp_path, {"model": frozen(saved, 0)})
    with pytest.raises(StateMismatchError, match="Build it as it was saved"):
        restore(tmp_path, {"model": (model := frozen(live, 1))})
    assert bits(model[0].weight) == bits(frozen(live, 1)[0].weight)


def test_commands_and_dcp_on_quantized_weights(tmp_path):
    save(run := tmp_path / "run", {"model": (model := frozen("int8", 0))})
    shown = json.loads(dist_ckpt("inspect", run, "--json").out)["tensors"]
    assert [one["shape"] for one in shown if one.get("subclass") == "Int8Tensor"] == [[96, 64]]
    assert dist_ckpt("inspect", run).code == 0
    assert dist_ckpt("export", run, tmp_path / "out", "--dtype", "bfloat16").code == 0
    exported = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert bits(exported["0.weight.scale"]) == bits(model[0].weight.scale)
    assert bits(exported["0.weight.qdata"]) == bits(model[0].weight.qdata)
    assert dist_ckpt("export", run, tmp_path / "dcp", "--format", "dcp").code == 0
    with pytest.raises(dcp.CheckpointException, match="Restore it with a Checkpointer"):
        dcp.load({"model": frozen("plain", 0).state_dict()}, storage_reader=StorageReader(run))


def scaled(number, cls=Scaled, **options):
    return cls(torch.arange(6.0).view(3, 2) + number, Scaling(number, **options))


def test_own_subclasses_keep_their_context(tmp_path):
    def build(number):
        model = nn.Module()
        model.first = model.tied = nn.Parameter(scaled(number), requires_grad=False)
        return {"model": model, "lone": scaled(number), "box": {"held": scaled(number)}}

    saved = build(1.0)
    saved["box"].update(new=scaled(1.0, Totalled), nested=Scaled(scaled(1.0), Scaling(2.0)))
    save(tmp_path, saved)
    held = (state := build(5.0))["box"]["held"]
    restore(tmp_path, state, read_back=True)
    for one in (state["model"].tied, state["lone"], held, state["box"]["new"]):
        assert one.scaling == Scaling(1.0)
        assert torch.equal(one + 0, scaled(1.0) + 0)
    assert state["box"]["new"].total == 21
    assert bits(state["box"]) == bits(saved["box"])


def test_inner_tensors_keep_their_strides(tmp_path):
    save(tmp_path, {"box": [(saved := Scaled(torch.randn(2, 3).t(), Scaling(2.0)))]})
    restore(tmp_path, {"box": (box := [])}, read_back=True)
    assert box[0].codes.stride() == (1, 3)
    assert torch.equal(box[0].codes, saved.codes)


@pytest.mark.parametrize("counts_rows", [False, True])
def test_a_class_that_cannot_cut_itself_is_joined_if_that_is_evident(tmp_path, counts_rows):
    def job(rank):
        shard = Scaled(torch.full((3, 2), float(rank)), Scaling(0.5, 3 if counts_rows else None))
        save(tmp_path, {"box": [DTensor.from_local(shard, init_device_mesh("cpu", (2,)), [Shard(0)])]})

    run_ranks(2, job)
    with pytest.raises(StateMismatchError, match="does not show") if counts_rows else contextlib.nullcontext():
        restore(tmp_path, {"box": (box := [])})
    assert [(one + 0)[:, 0].tolist() for one in box] == ([] if counts_rows else [[0, 0, 0, 0.5, 0.5, 0.5]])


def test_read_back_sees_inner_tensors(tmp_path):
    class Forgetful(dict):
        state_dict, load_state_dict = dict.copy, lambda self, state: None

    save(tmp_path, {"it": Forgetful(value=scaled(1.0))})
    with pytest.raises(CheckpointError, match="stored bits"):
        restore(tmp_path, {"it": Forgetful(value=scaled(2.0))}, read_back=True)


def test_a_class_must_have_been_imported(tmp_path, monkeypatch):
    (tmp_path / "their_tensors.py").write_text(f"from {Scaled.__module__} import Scaled\nclass Theirs(Scaled): pass")
    monkeypatch.syspath_prepend(tmp_path)
    run_ranks(1, lambda _: save(tmp_path / "run", {"box": [scaled(1.0, __import__("their_tensors").Theirs)]}) and None)
    with pytest.raises(StateMismatchError, match="Import their_tensors before restoring"):
        restore(tmp_path / "run", {"box": []})
    assert "their_tensors" not in sys.modules
    theirs = __import__("their_tensors").Theirs
    restore(tmp_path / "run", {"box": (box := [])})
    assert type(box[0]) is theirs


def test_a_context_that_needs_pickle_can_be_registered(tmp_path):
    class Dither:
        pass

    state = {"box": [scaled(1.0, rounding=Dither())]}
    with pytest.raises(UnsupportedStateError, match="register_type"):
        save(tmp_path, state)
    register_type(Dither, encode=lambda _: None, decode=lambda _: Dither())
    save(tmp_path, state)
    restore(tmp_path, {"box": (box := [])})
    assert isinstance(box[0].scaling.rounding, Dither)


def test_shards_with_contexts_of_their_own_keep_their_layout(tmp_path):
    def build(rank, offset):
        mesh = init_device_mesh("cpu", (2,))
        shard = DTensor.from_local(scaled(rank + offset), mesh, [Shard(0)])
        return {"box": {"shard": shard}, "own": PerRank([scaled(rank + offset)], "reset")}

    def job(rank):
        save(tmp_path, build(rank, 1.0))
        restore(tmp_path, state := build(rank, 7.0), read_back=True)
        for one in (state["box"]["shard"]._local_tensor, state["own"].obj[0]):
            assert torch.equal(one + 0, scaled(rank + 1.0) + 0)

    run_ranks(2, job)
    with pytest.raises(StateMismatchError, match="settings of their own"):
        restore(tmp_path, {"box": {}}, only="box")


def test_a_dtensor_over_several_local_shards_reshards(tmp_path):
    def build(rank, table):
        size = dist.get_world_size()
        starts = range(rank * 6 // size, (rank + 1) * 6 // size)
        shards = LocalShardsWrapper([table[:, n : n + 1].clone() for n in starts], [(0, n) for n in starts])
        mesh = init_device_mesh("cpu", (size,))
        return DTensor.from_local(shards, mesh, [Shard(1)], shape=table.shape, stride=table.stride())

    def load(rank):
        restore(tmp_path, {"table": (live := build(rank, torch.zeros(4, 6)))}, read_back=True)
        assert bits(live._local_tensor.local_shards()) == bits(build(rank, table)._local_tensor.local_shards())

    table = torch.randn(4, 6)
    run_ranks(2, lambda rank: save(tmp_path, {"table": build(rank, table)}) and None)
    run_ranks(3, load)


def test_a_subclass_that_lists_its_chunks_reshards(tmp_path):
    class Holder:
        def __init__(self, table):
            self.state = {"table": Dealt(table)}

        def state_dict(self):
            return copy.copy(self.state)

        def load_state_dict(self, state):
            self.state = state

    def build(table):
        return {"lone": Dealt(table), "box": {"table": Dealt(table)}, "holder": Holder(table)}

    def load(rank):
        restore(tmp_path, state := build(torch.zeros(5, 2)), read_back=True)
        for one in (state["lone"], state["box"]["table"], state["holder"].state["table"]):
            assert bits(one.rows) == bits(Dealt(table).rows)

    table = torch.randn(5, 2)
    run_ranks(2, lambda rank: save(tmp_path, build(table)) and None)
    run_ranks(3, load)
    with pytest.raises(StateMismatchError, match="Create it before restoring"):
        restore(tmp_path, {"box": {}}, only="box")
    restore(tmp_path, {"lone": (plain := torch.zeros(5, 2))}, only="lone")
    assert torch.equal(plain, table)
