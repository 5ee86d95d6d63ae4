"""Repeated layers share a line, and nothing that matters is folded away."""

import itertools
import random
import re

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dist_ckpt.cli.folding import fold_equal
from tests.state.jobs import save
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks


def lines(*words):
    return [" ".join(line.split()) for line in dist_ckpt(*words).out.splitlines()]


def layers(count=8, value=0.0):
    return {f"layers.{index}.w": torch.full((4, 6), value) for index in range(count)}


def save_transformer(run, depth):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), depth, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in (1, 2):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        save(run, {"model": model, "optimizer": optimizer}, step)


def expand(name):
    def numbers(text):
        if "..." in text:
            first, second, _, last = text.split(",")
            return [str(n).zfill(len(first)) for n in range(int(first), int(last) + 1, int(second) - int(first))]
        spans = [part.split("-") for part in text.split(",")]
        return [str(n).zfill(len(span[0])) for span in spans for n in range(int(span[0]), int(span[-1]) + 1)]

    parts = [numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"\{(.*?)\}", name))]
    return ["".join(chosen) for chosen in itertools.product(*parts)]


def test_folded_names_stand_for_exactly_the_names_given():
    chance = random.Random(0)
    for _ in range(200):
        form = chance.choice(["l.{}.e.{}.w{}", "l{:02}_{}/{}", "a%2F{}.{}%25{}"])
        numbers = itertools.product(range(0, 14, chance.choice([1, 2])), range(8, 12), range(2))
        present, odd = chance.choice([1, 0.95, 0.5]), chance.choice([0, 0.05, 0.5])
        rows = [(form.format(*one), str(chance.random() < odd)) for one in numbers if chance.random() < present]
        chance.shuffle(rows)
        assert sorted((one, cell) for name, cell in fold_equal(rows) for one in expand(name)) == sorted(rows)


def test_nested_and_alternating_layers():
    names = [(f"layers.{layer}.experts.{expert}.w",) for layer in range(1, 80, 2) for expert in range(64)]
    assert fold_equal(names) == [("layers.{1,3,...,79}.experts.{0-63}.w",)]
    names.remove(("layers.79.experts.5.w",))
    assert fold_equal(names) == [("layers.{1,3,...,77}.experts.{0-63}.w",), ("layers.79.experts.{0-4,6-63}.w",)]


def test_depth_does_not_lengthen_the_output(tmp_path):
    lengths = []
    for depth in (8, 24):
        save_transformer(run := tmp_path / str(depth), depth)
        inspected, compared = lines("inspect", run), lines("diff", run, "--step-a", 1)
        assert f"(the same {12 * depth} names) float32 [] {12 * depth} x 4 bytes whole on rank 0" in inspected
        assert "optimizer/state/model/*/{exp_avg,exp_avg_sq}" in inspected and len(compared) < 50
        lengths.append(len(inspected))
    assert lengths[0] == lengths[1] < 50
    for words, field in ((["inspect", run], "tensors"), (["diff", run, "--step-a", 1], "changed")):
        names = {one["name"] for one in dist_ckpt(*words, "--json").json[field]}
        assert len(names) >= 4 * 12 * 24 and names <= {line.partition(" ")[0] for line in lines(*words, "--all")}


def test_a_parameter_without_optimizer_state_leaves_a_gap(run):
    model = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(4))
    optimizer = torch.optim.AdamW(model.parameters())
    for name, parameter in model.named_parameters():
        parameter.grad = None if name == "2.linear1.bias" else torch.ones_like(parameter)
    optimizer.step()
    del optimizer.state[model[0].linear2.bias]["step"]
    save(run, {"model": model, "optimizer": optimizer})
    text = dist_ckpt("inspect", run).out
    assert "  {0-1,3}.linear1.bias" in text and "the same" not in text


def test_inspect_sets_the_odd_layer_apart(run):
    def job(rank):
        mesh, state = init_device_mesh("cpu", (3,)), layers(12)
        state["layers.2.w"], state["layers.4.w"] = torch.zeros(4, 9), torch.zeros(4, 6, dtype=torch.int32)
        del state["layers.6.w"]
        state = {name: distribute_tensor(one, mesh, [Shard(name != "layers.8.w")]) for name, one in state.items()}
        save(run, {**state, **{f"norms.{index}": torch.ones(4096) for index in range(9)}})

    run_ranks(3, job)
    assert {line for line in lines("inspect", run) if "whole" in line or "chunks" in line} == {
        "layers.{0-1,3,5,7,9-11}.w float32 [4, 6] 8 x 96 bytes 1x3 chunks on ranks 0-2",
        "layers.2.w float32 [4, 9] 144 bytes 1x3 chunks on ranks 0-2",
        "layers.4.w int32 [4, 6] 96 bytes 1x3 chunks on ranks 0-2",
        "layers.8.w float32 [4, 6] 96 bytes 2x1 chunks on ranks 0-1",
        "norms.{0-8} float32 [4096] 9 x 16.4 kB whole on varying ranks",
    }


def test_inspect_shows_pipeline_stages(run):
    def job(rank):
        save(run, {"model": nn.ModuleDict({str(index + 4 * rank): nn.Linear(2, 2, False) for index in range(4)})})

    run_ranks(2, job)
    shown = lines("inspect", run)
    assert "model/{0-3}.weight float32 [2, 2] 4 x 16 bytes whole on rank 0" in shown
    assert "model/{4-7}.weight float32 [2, 2] 4 x 16 bytes whole on rank 1" in shown


def test_ties_keep_their_partners(run):
    model = nn.ModuleDict({"a": nn.ModuleList(nn.Linear(2, 2, False) for _ in range(4))})
    model["b"] = nn.ModuleList(model["a"][index] for index in (0, 1, 3, 2))
    save(run, {"model": model})
    assert [line for line in lines("inspect", run) if " is model" in line] == [
        "model/b.{0-1}.weight is model/a.{0-1}.weight",
        "model/b.2.weight is model/a.3.weight",
        "model/b.3.weight is model/a.2.weight",
    ]


def test_diff_sets_the_odd_layer_apart(run):
    after = {name: tensor + 1 + index / 16 for index, (name, tensor) in enumerate(layers(17).items())}
    after["layers.1.w"].zero_()
    after["layers.3.w"][0, 0], after["layers.5.w"][0, 0], after["layers.7.w"][0, 0] = torch.nan, torch.inf, 500
    after["layers.9.w"].fill_(1e-6)
    after["layers.11.w"].view(-1)[1:] = 0
    after["layers.12.w"][0] = 0
    after["layers.13.w"] = torch.zeros(2)
    del after["layers.14.w"], after["layers.15.w"]
    save(run, layers(17), 1)
    save(run, after, 2)
    assert [line for line in lines("diff", run, "--step-a", 1) if line.startswith("layers")] == [
        "layers.{14-15}.w",
        "layers.{0,2,4,6,8,10,12,16}.w 18 to 24 of 24 elements, by up to 2",
        "layers.3.w 24 of 24 elements, with NaN in A or B",
        "layers.5.w 24 of 24 elements, with inf in A or B",
        "layers.7.w 24 of 24 elements, by up to 500",
        "layers.9.w 24 of 24 elements, by up to 1e-06",
        "layers.11.w 1 of 24 elements, by up to 1.69",
        "layers.13.w float32[4, 6] -> float32[2]",
    ]


def test_diff_folds_the_ranks_random_states(run):
    def job(rank):
        for step in (1, 2):
            torch.manual_seed(10 * step + rank)
            save(run, layers(1), step)

    run_ranks(3, job)
    assert lines("diff", run, "--step-a", 1)[-1] == "%rng/torch (rank {0-2}) another random state"


def test_verify_folds_equal_counts(run):
    state = layers(value=torch.nan)
    state["layers.3.w"][0] = 0
    save(run, state)
    assert lines("verify", run, "--finite")[1:] == ["layers.{0-2,4-7}.w: 24 NaN, 0 inf", "layers.3.w: 18 NaN, 0 inf"]


def test_diff_needs_the_run_once(run):
    for step in (1, 2, 3):
        save(run, layers(value=float(step)), step)
    for steps in (["--step-a", 1, "--step-b", 2], ["--step-a", 1], ["--step-b", 1]):
        once = dist_ckpt("diff", run, *steps, "--json")
        assert once.code == 1 and once == dist_ckpt("diff", run, run, *steps, "--json")
    assert "A and B are the same checkpoint." in lines("diff", run, "--step-a", 3)
    refused = dist_ckpt("diff", run)
    assert (refused.code, refused.out) == (2, "") and "--step-a" in refused.err
