"""`rename`, `skip` and `allow_grow`, on our checkpoints and on others'."""

import ast
import re
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard

from dist_ckpt import Checkpointer, StateMismatchError, UsageError
from tests.sources.formats import write
from tests.state.jobs import assert_refused, learn, look, mlp, restore, save
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps
from tests.support.training import assert_same, snapshot
from tests.test_docs import blocks


def build(seed, names=("body", "head"), hidden=5, kind=torch.optim.AdamW, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(OrderedDict(zip(names, (nn.Linear(4, hidden), nn.Linear(hidden, 4)), strict=True))))
    return {"model": model, "optimizer": kind([{"params": part.parameters()} for part in model.children()])}


def seen(state):
    return snapshot(*state.values())


def cornered(small, large):
    large = large.clone()
    large[tuple(map(slice, small.shape))] = small
    return large


@pytest.fixture(params=["ours", "theirs"])
def trained(request, tmp_path):
    """A source, and what is in it."""
    state = build(0)
    learn(*state.values())
    if request.param == "ours":
        return save(tmp_path / "source", state), seen(state)
    weights, moments = get_state_dict(*state.values())
    return write("torch", {"model": weights, "optimizer": moments}, tmp_path / "source"), seen(state)


@pytest.mark.parametrize("rename", [{"b": "x", "body.": "trunk."}, lambda name: name.replace("body", "trunk")])
def test_the_optimizer_follows_renamed_parameters(run, trained, rename):
    (source, saved), state = trained, build(1, ("trunk", "head"))
    restore(run, state, source=source, rename=rename, read_back=True)
    for part in ("weights", "moments"):
        assert_same(seen(state)[part], {name.replace("body", "trunk"): one for name, one in saved[part].items()})


def test_names_can_trade_places(run, trained):
    (source, saved), state = trained, build(1, ("head", "body"))
    restore(run, state, source=source, rename={"body.": "head.", "head.": "body."})
    assert_same(seen(state)["moments"]["head.weight"], saved["moments"]["body.weight"])


def test_numbered_state_is_refused_if_renaming_reorders_it(run, tmp_path):
    model, state = mlp(), {"model": mlp()}
    learn(model, optimizer := torch.optim.AdamW(model.parameters()))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "old.pt")
    state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
    assert_refused(run, state, "changes their order", source=tmp_path / "old.pt", rename={"0": "1", "1": "0"})


@pytest.mark.parametrize("names", [("body", "head"), ("body", "new")])
def test_what_is_skipped_stays_as_built(run, trained, caplog, names):
    (source, saved), state = trained, build(1, names)
    built = seen(state)
    restored = restore(run, state, source=source, skip=["head.*", "new.*"], read_back=True)
    assert restored.missing == restored.extra == []
    for part in ("weights", "moments"):
        assert_same(seen(state)[part], built[part] | {name: saved[part][name] for name in ("body.weight", "body.bias")})
    assert "Loaded 2 of the 4 tensors of model (51% of its values)" in caplog.text
    learn(*state.values())


def test_a_tied_weight_outlives_the_skipping_of_its_first_name(run):
    saved, model = mlp(bias=False), mlp(bias=False)
    saved[1].weight, built = saved[0].weight, look(model)
    save(run, {"model": saved})
    restore(run, {"model": model}, skip="0.*")
    assert_same(look(model), built | {"1.weight": look(saved)["1.weight"]})


def assert_grown(saved, built, now):
    assert_same(now["weights"], {name: cornered(saved["weights"][name], one) for name, one in built["weights"].items()})
    for name, weight in built["weights"].items():
        old = saved["moments"][name]
        padded = {key: cornered(old[key], torch.zeros_like(weight)) for key in ("exp_avg", "exp_avg_sq")}
        assert_same(now["moments"][name], old | padded)


def test_growing(run, trained):
    source, saved = trained
    assert_refused(run, build(1, hidden=9), "allow_grow=True", source=source)
    assert_refused(run, build(1, hidden=3), "has (state of )?shape", source=source, allow_grow=True)

    def grow(rank):
        mesh = init_device_mesh("cpu", (3,))
        for wrap in (
            lambda model: model,
            lambda model: fully_shard(model, mesh=mesh),
            lambda model: fully_shard(
                model, mesh=mesh, shard_placement_fn=lambda one: Shard((one.shape[-1:] == (9,) and one.dim() - 1) or 0)
            ),
        ):
            for low_memory in (True, False):
                state = build(1, hidden=9, wrap=wrap)
                built = seen(state)
                restore(run, state, source=source, allow_grow=True, low_memory=low_memory, read_back=True)
                assert_grown(saved, built, seen(state))
                learn(*state.values())

    run_ranks(3, grow)


def test_ranks_share_the_fetch_of_a_changed_model(run, s3_location):
    old = build(0)
    learn(*old.values())
    save(s3_location, old)

    def grow(rank):
        state = build(1, ("body", "top"), hidden=9)
        built = seen(state)
        restore(run, state, source=s3_location, rename={"head.": "top."}, allow_grow=True)
        saved = {
            part: {k.replace("head", "top"): v for k, v in seen(old)[part].items()} for part in ("weights", "moments")
        }
        assert_grown(saved, built, seen(state))

    run_ranks(3, grow)


def test_a_new_layer_does_not_get_the_numbered_state_of_the_one_in_its_place(run, tmp_path):
    old, state = build(0), build(1, ("body", "new"))
    learn(*old.values())
    torch.save({name: one.state_dict() for name, one in old.items()}, tmp_path / "old.pt")
    restore(run, state, source=tmp_path / "old.pt", allow_missing=True, allow_extra=True)
    assert [bool(one) for one in seen(state)["moments"].values()] == [True, True, False, False]


def test_quantized_weights_can_be_renamed(run):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    old, new = build(0)["model"], build(1, ("trunk", "head"))["model"]
    for model in (old, new):
        quantize_(model, Int8WeightOnlyConfig())
    save(run, {"model": old})
    restore(run, {"model": new}, rename={"body.": "trunk."}, read_back=True)
    assert torch.equal(new(torch.ones(4)), old(torch.ones(4)))


def test_growing_into_fsdp1(run, tmp_path):
    def plain(seed, hidden, wrap=lambda model: model):
        model = wrap(build(seed, hidden=hidden)["model"])
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    old, new = plain(0, 5), plain(1, 9)
    learn(*old.values())
    source, built = save(tmp_path / "source", old), seen(new)

    def grow(rank):
        state = plain(1, 9, lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")))
        restore(run, state, source=source, allow_grow=True)
        save(run, state)

    run_ranks(3, grow)
    restore(run, new)
    assert_grown(seen(old), built, seen(new))


def test_factored_state_of_a_grown_parameter_starts_afresh(run):
    old, state = (build(0, hidden=hidden, kind=torch.optim.Adafactor) for hidden in (5, 9))
    learn(*old.values())
    save(run, old)
    restore(run, state, allow_grow=True)
    moments = seen(state)["moments"]
    assert not moments["body.weight"] and moments["head.bias"]["step"] == 1
    learn(*state.values())


def test_the_suggested_rename_fits(run, trained):
    source, _ = trained
    for state in (build(1, ("trunk", "head")), build(1, wrap=lambda model: nn.ModuleDict({"net": model}))):
        with pytest.raises(StateMismatchError) as refusal:
            restore(run, state, source=source, only="model")
        rename = ast.literal_eval(re.search(r"rename=(\{.*?\})", str(refusal.value))[1])
        assert rename in ({"body.": "trunk."}, {"": "net."})
        restore(run, state, source=source, only="model", rename=rename)


def test_nothing_matching_is_refused_whatever_is_allowed(run, trained):
    options = {"source": trained[0], "allow_missing": True, "allow_extra": True, "allow_grow": True}
    assert_refused(run, build(1, ("a", "b")), "None of the checkpoint's tensors for model matches", **options)
    assert_refused(run, build(1), "every tensor of model", skip="*", **options)


def test_bad_options(run, trained):
    for options, cause in (
        ({"rename": {"body": "head"}}, "Both .* would be loaded as"),
        ({"rename": lambda name: None}, "no name"),
        ({"rename": lambda name: {}[name]}, "KeyError"),
        ({"rename": "body"}, "rename must be"),
        ({"skip": 3}, "skip must be"),
    ):
        assert_refused(run, build(1), cause, UsageError, source=trained[0], **options)


def test_ranks_must_agree(run, trained):
    def disagree(rank):
        swap = {"body.bias": "head.bias", "head.bias": "body.bias"} if rank == 2 else {}
        for options in ({"rename": swap}, {"rename": lambda name: swap.get(name, name)}, {"skip": list(swap)}):
            assert_refused(run, build(1), "All ranks must", UsageError, source=trained[0], only="model", **options)

    run_ranks(3, disagree)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"names": ("a", "head")}, {"rename": {"body": "a"}}),
        ({}, {"skip": "head.*"}),
        ({"hidden": 9}, {"allow_grow": True}),
    ],
)
def test_a_changed_model_has_not_resumed_its_run(run, changes, options):
    save(run, build(0))
    with Checkpointer(run, build(1, **changes)) as ckpt:
        ckpt.restore(**options)
        with pytest.raises(UsageError, match="start_over=True"):
            ckpt.save(2)


def test_options_that_change_nothing_leave_a_resume_a_resume(run):
    save(run, build(0))
    with Checkpointer(run, build(1)) as ckpt:
        ckpt.restore(rename={"older.": "body."}, skip="gone.*", allow_grow=True)
        ckpt.save(2)
    assert committed_steps(run) == [1, 2]


def test_the_manual_s_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = build(0)["model"]
    write("indexed", old.state_dict(), "pretrained")
    state = build(1, ("encoder", "head"), hidden=9)
    names = {"model": old, "optimizer": torch.optim.AdamW(old.parameters()), "new_model": state["model"]}
    for block in blocks("warm-start.md", "python"):
        exec(block, names)
    assert names["step"] == 0
    assert_same(state["model"].encoder.weight.data[:5], old.body.weight.data)
