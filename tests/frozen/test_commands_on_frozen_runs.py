"""Every command works on every frozen run."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from tests.frozen import dcp_job, lightning_job, small_job
from tests.frozen.listing import marks, sound_steps
from tests.support.commands import dist_ckpt
from tests.support.training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# For each run: its world size, two sound steps, and the weights of the later one.
RUNS = {
    "format-1-dcp": (3, 5, 6, dcp_job.whole_tensors(6)),
    "format-1-lightning": (2, 4, 6, {"weight": lightning_job.by_hand(6)[0]}),
    "format-1-backed-up/run": (2, 2, 4, small_job.weights_at(4)),
    "format-1-backed-up/backup": (2, 1, 4, small_job.weights_at(4)),
    "format-1-damaged": (2, 1, 2, small_job.weights_at(2)),
}


def succeed(*words):
    ran = dist_ckpt(*words)
    assert ran.code == 0, ran
    return ran


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", RUNS)
def test_the_commands_that_read(thaw, tmp_path, name):
    run, (size, earlier, step, weights) = thaw(name), RUNS[name]
    before = contents(run)
    rows = succeed("list", run, "--json").json["checkpoints"]
    assert [row["world_size"] for row in rows if row["step"] in (earlier, step)] == [size, size]
    assert all(key in succeed("inspect", run, "--step", step).out for key in weights)
    succeed("verify", run, "--step", step)
    changed = dist_ckpt("diff", run, run, "--step-a", earlier, "--step-b", step, "--only", "model", "--json")
    assert (changed.code, {one["name"] for one in changed.json["changed"]}) == (1, {f"model/{key}" for key in weights})
    plan = succeed("resume", run, "--step", step, "--world-size", 1, "--dry-run", "--json", "--", __file__).json
    assert (plan["step"], plan["saved_world_size"]) == (step, size)

    for kind in ("safetensors", "torch", "dcp"):
        succeed("export", run, tmp_path / kind, "--step", step, "--format", kind)
    stock = {"model": {key: torch.zeros_like(tensor) for key, tensor in weights.items()}}
    dcp.load(stock, checkpoint_id=tmp_path / "dcp")
    assert_same(stock["model"], weights)
    assert_same(safetensors.torch.load_file(tmp_path / "safetensors/model.safetensors"), weights)
    assert_same(dict(torch.load(tmp_path / "torch", weights_only=False)["model"]), weights)
    assert contents(run) == before


@pytest.mark.parametrize("name", RUNS)
def test_the_commands_that_write(thaw, tmp_path, name):
    run, copy, (_, earlier, step, _) = thaw(name), tmp_path / "copy", RUNS[name]
    succeed("backup", run, copy, "--step", step)
    succeed("diff", run, copy, "--step-a", step)
    assert sound_steps(copy) == [step]
    succeed("pin", run, "--step", earlier)
    assert (earlier, ["pinned"]) in marks(run)
    if name != "format-1-damaged":  # which `prune` refuses
        succeed("prune", run, "--keep-last", 1)
        assert sound_steps(run) == [earlier, step]
        succeed("pin", run, "--step", earlier, "--remove")
        succeed("prune", run, "--keep-last", 1)
        assert sound_steps(run) == [step]
