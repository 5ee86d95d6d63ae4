"""`--average-last` and `--dtype`, against torch's own arithmetic."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from dist_ckpt import Checkpointer, UsageError
from dist_ckpt.sources import boxes
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.tools.export import average, casting
from dist_ckpt.tools.export.options import CASTABLE
from tests.state.jobs import mlp, save
from tests.state.layouts import Job
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.runs import flip_byte, folder_of
from tests.support.training import assert_same, whole


def bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def mean(states, dtype=None):
    total = {name: sum(state[name].double() for state in states) / len(states) for name in states[0]}
    return {name: one.to(dtype or states[0][name].dtype) for name, one in total.items()}


def history(run, model, steps, start=None, **others):
    """Saves other weights at each step, and returns them."""
    states = {}
    with Checkpointer(run, {"model": model, **others}, keep_last=None) as ckpt:
        ckpt.restore(*([start] if start else []))
        for step in steps:
            for parameter in model.parameters():
                parameter.data.normal_()
            ckpt.save(step)
            states[step] = whole(model.state_dict())
    return states


def refusal(*words, code=2):
    ran = dist_ckpt("export", *words)
    assert ran.code == code and not os.path.exists(words[1]), ran.err
    return " ".join(ran.err.split())


@pytest.mark.parametrize("after", CASTABLE)
@pytest.mark.parametrize("before", CASTABLE)
def test_casts_have_the_bits_of_torch(before, after):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    grid = torch.cat([halves.view(dtype).double().sort().values for dtype in (torch.float16, torch.bfloat16)])
    ties = (grid[1:] + grid[:-1]) / 2
    near = [ties * (1 + sign * 2.0**-power) for sign in (1, -1) for power in (23, 40)]
    numbers = torch.cat([grid, ties, *near]).to(getattr(torch, before))
    # Newer versions of torch round float64 to 16 bits in one step, and older ones by way of float32.
    expected = numbers.to(torch.float64 if after == "float64" else torch.float32).to(getattr(torch, after))
    overflows = expected.isinf() & numbers.isfinite()

    def cast(tensor):
        data = casting.cast_bytes(bits(tensor).numpy(), StoredTensor("w", before, (), None, []), after)
        return torch.from_numpy(np.array(data)).view(getattr(torch, after))

    ours, theirs = cast(numbers[~overflows]), expected[~overflows]
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert torch.equal(bits(ours[~ours.isnan()]), bits(theirs[~ours.isnan()]))
    if overflows.any():
        with pytest.raises(UsageError, match="too large"):
            cast(numbers)
        assert cast(torch.tensor([torch.finfo(numbers.dtype).min], dtype=numbers.dtype)).item() == -torch.inf


@pytest.mark.parametrize(
    ("word", "dtype"), [("bf16", "bfloat16"), ("FP16", "half"), ("half", "half"), ("fp32", "float")]
)
def test_short_names_of_dtypes(run, tmp_path, word, dtype):
    save(run, {"model": mlp().double()})
    assert dist_ckpt("export", run, tmp_path / "out", "--dtype", word).code == 0
    assert load_file(tmp_path / "out/model.safetensors")["0.bias"].dtype == getattr(torch, dtype)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["safetensors", "torch", "dcp"])
def test_the_mean_follows_the_history_and_is_rounded_once(run, tmp_path, kind):
    model, out = mlp().bfloat16(), tmp_path / "out"
    states = history(run, model, [1, 2, 3, 4], extra={"n": 1})
    states |= history(run, model, [5, 6], start=2, extra={"n": 1})  # steps 3 and 4 are rolled back
    ran = dist_ckpt("export", run, out, "--format", kind, "--average-last", 3, "--step", 5, "--dtype", "fp32", "--json")
    assert ran.json["averaged_steps"] == [1, 2, 5]
    if kind == "dcp":
        dcp_to_torch_save(out, out := tmp_path / "converted")
    got = load_file(out / "model.safetensors") if kind == "safetensors" else torch.load(out)["model"]
    assert_same(got, mean([states[step] for step in (1, 2, 5)], torch.float32))
    assert kind == "safetensors" or "left out: extra" in ran.err


def test_checkpoints_of_different_layouts(run, tmp_path, monkeypatch):
    def job(rank, layout, step):
        net = Job(layout).net
        with Checkpointer(run, {"model": net}) as ckpt:
            ckpt.restore()
            with torch.no_grad():
                for parameter in net.parameters():
                    parameter.mul_(1.3)
            ckpt.save(step)
        return whole(net.state_dict())

    states = [run_ranks(4, job, "fsdp+tp", 1)[0], run_ranks(3, job, "fsdp", 2)[0]]
    for module, name, size in ((average, "_BATCH", 37), (average, "SLICE", 8), (boxes, "MAX_BOX_BYTES", 200)):
        monkeypatch.setattr(module, name, size)
    assert dist_ckpt("export", folder_of(run, 2).url, tmp_path / "out", "--average-last", 2, "--copy-tied").code == 0
    assert_same(load_file(tmp_path / "out/model.safetensors"), mean(states))


def test_frozen_numbers_keep_their_bits_and_integers_are_the_newest(run, tmp_path):
    model = nn.Module()
    odd = torch.tensor([0.1, -0.0, torch.nan, torch.inf, 1e308, 5e-324], dtype=torch.float64)
    kept = {"double": odd, "half": odd.half(), "codes": odd.float().to(torch.float8_e5m2), "empty": torch.zeros(0, 2)}
    changing = {"count": torch.tensor(0), "flag": torch.tensor([False]), "phase": torch.tensor([0j])}
    for name, tensor in (kept | changing).items():
        model.register_buffer(f"_{name}", tensor)
    with Checkpointer(run, {"model": model}) as ckpt:
        for step in (1, 2, 3):
            model._count.fill_(step), model._flag.fill_(step == 3), model._phase.fill_(step * (1 + 2j))
            ckpt.save(step)
    assert dist_ckpt("export", run, tmp_path / "out", "--average-last", 3).code == 0
    got = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(bits(got[f"_{name}"]), bits(tensor)) for name, tensor in kept.items())
    assert [got[f"_{name}"].item() for name in changing] == [3, True, 2 + 4j]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_that_change_are_refused(run, tmp_path, dtype):
    model = nn.Module()
    with Checkpointer(run, {"model": model}) as ckpt:
        for step in (1, 2):
            model.register_buffer("qweight", torch.full((2, 2), step).to(dtype))
            ckpt.save(step)
    assert "model/qweight is quantized" in refusal(run, tmp_path / "out", "--average-last", 2)


def test_too_few_mismatched_and_not_modules(run, tmp_path):
    model, out = mlp(), tmp_path / "out"
    with Checkpointer(run, {"model": model, "extra": {"n": 1}}) as ckpt:
        ckpt.save(1)
        model[1] = nn.Linear(4, 5)
        ckpt.save(2)
    assert "has 2 in" in refusal(run, out, "--average-last", 3)
    assert "1.weight is float32 [5, 4] at step 2 and float32 [4, 4] at step 1" in refusal(run, out, "--average-last", 2)
    assert "only modules" in refusal(run, out, "--average-last", 2, "--format", "torch", "--only", "extra")
    refusal(run, out, "--average-last", 0)


def test_damage_and_a_deletion_midway(run, tmp_path, monkeypatch):
    history(run, mlp(), [1, 2, 3])
    flip_byte(folder_of(run, 1), "rank-00000-000.safetensors")
    refusal(run, tmp_path / "out", "--average-last", 3, code=4)
    second, fill = folder_of(run, 2).url, average.fill_boxes
    monkeypatch.setattr(average, "fill_boxes", lambda *given: (fill(*given), shutil.rmtree(second, ignore_errors=True)))
    assert "dist-ckpt pin" in refusal(run, tmp_path / "out", "--average-last", 2, code=3)
