"""list, inspect, verify, diff, prune and pin."""

import io
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dist_ckpt import Best, Checkpointer
from dist_ckpt.cli import main
from tests.state.jobs import save
from tests.support import s3
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, entries, flip_byte, folder_of, save_steps, tiny_state
from tests.support.training import Trainer


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Step 2 of one job, saved by 3 ranks and again by 2."""
    three, two = (tmp_path_factory.mktemp(name) for name in ("three", "two"))

    def train(rank):
        save(three, Trainer("fsdp").train(2).state, 2, config={"lr": 0.01})

    def resave(rank):
        with Checkpointer(two, Trainer("fsdp", seed=4).state, config={"lr": 0.01}) as ckpt:
            ckpt.save(ckpt.restore(source=three).step)

    run_ranks(3, train)
    run_ranks(2, resave)
    return three, two


def test_list_marks_each_folder(location):
    metrics = {step: {"loss": loss} for step, loss in {1: 0.5, 2: 0.2, 3: 0.1, 4: float("nan")}.items()}
    save_steps(location, [1, 2, 3], metrics=metrics, best=Best("loss"))
    save_steps(location, [4, 5], resume=2, metrics=metrics)
    folder_of(location, 5).delete("manifest.json")
    assert dist_ckpt("pin", location, "--step", "1").code == 0
    rows = dist_ckpt("list", location, "--json").json["checkpoints"]
    assert [row["marks"] for row in rows] == [["pinned"], ["best"], ["abandoned"], ["latest"], ["incomplete"]]
    assert (rows[3]["step"], rows[3]["world_size"], rows[3]["metrics"]) == (4, 1, {"loss": "nan"})
    heading, *lines = dist_ckpt("list", location + "/").out.splitlines()
    assert heading.split() == ["STEP", "AGE", "WORLD", "SIZE", "FOLDER", "MARKS", "METRICS"]
    assert lines[1].split()[-3:] == ["step-00000002-g1-2", "best", "loss=0.2"]
    assert dist_ckpt("list", rows[1]["location"], "--json").json["checkpoints"] == [rows[1]]


def test_inspect(trained):
    found = dist_ckpt("inspect", trained[0], "--json").json
    weight = next(one for one in found["tensors"] if one["name"] == "model/3.weight")
    assert (weight["shape"], weight["chunks"], weight["ranks"], weight["bytes"]) == ([2, 13], [2, 1], [[0, 1]], 104)
    assert [one["rank"] for one in found["ranks"] if one["bytes"]] == [0, 1, 2]
    assert (found["data"]["data"]["consumed"], found["config"]) == (24, {"lr": 0.01})
    assert found["provenance"]["versions"]["torch"] == torch.__version__
    text = dist_ckpt("inspect", found["location"], "--only", "model").out
    assert "2x1 chunks on ranks 0-1" in text and "optimizer (AdamW)" in text and "exp_avg" not in text


def test_verify_names_the_file_the_rank_and_the_tensors(trained, run):
    shutil.copytree(trained[0], run)
    assert dist_ckpt("verify", run).out.startswith("step 2: sound")
    flip_byte(folder_of(run, 2), "rank-00001-000.safetensors", 4096)
    folder_of(run, 2).delete("rank-00002.json")
    ran = dist_ckpt("verify", run, "--json")
    damage = [(one["file"], one["rank"], one["tensors"]) for one in ran.json["checkpoints"][0]["damage"]]
    assert (ran.code, damage) == (
        4,
        [("rank-00002.json", 2, []), ("rank-00001-000.safetensors", 1, ["model/0.weight"])],
    )


def test_verify_all(location):
    save_steps(location, [1, 2, 3])
    flip_byte(folder_of(location, 1), "manifest.json")
    assert dist_ckpt("verify", location).code == 0
    ran = dist_ckpt("verify", location, "--all", "--json")
    assert (ran.code, [one["status"] for one in ran.json["checkpoints"]]) == (4, ["damaged", "sound", "sound"])


def test_verify_finds_nan_and_inf_on_request(run):
    values = torch.tensor([1.0, float("nan"), float("nan"), float("inf")])
    dtypes = (torch.bfloat16, torch.float16, torch.float8_e5m2, torch.complex64)
    save(run, {"fine": torch.ones(2), **{f"t{number}": values.to(dtype) for number, dtype in enumerate(dtypes)}})
    assert dist_ckpt("verify", run).code == 0
    ran = dist_ckpt("verify", run, "--finite", "--json")
    found = [(one["tensor"], one["nan"], one["inf"]) for one in ran.json["checkpoints"][0]["non_finite"]]
    assert (ran.code, found) == (1, [(f"t{number}", 2, 1) for number in range(4)])


def test_diff_sees_no_difference_in_sharding(trained):
    ran = dist_ckpt("diff", *trained)
    assert (ran.code, ran.out.splitlines()[-1]) == (0, "No differences.")


def test_diff_names_config_names_and_values(run):
    save(run, {"w": torch.zeros(4), "s": torch.ones(2), "v": {"n": 1, "old": 1}}, 1, config={"lr": 1})
    save(run, {"w": torch.tensor([0, 0, 0.5, -2]), "s": torch.ones(3), "v": {"n": 1.0, "new": 1}}, 2, config={"lr": 2})
    ran = dist_ckpt("diff", run, run, "--step-a", "1", "--json")
    found = ran.json
    assert (ran.code, found["config"]) == (1, {"lr": {"a": 1, "b": 2}})
    assert (found["only_in_a"], found["only_in_b"]) == (["v/old"], ["v/new"])
    assert [(one["name"], one["kind"]) for one in found["changed"]] == [
        ("s", "shape"),
        ("v/n", "value"),
        ("w", "elements"),
    ]
    assert "2 of 4 elements, by up to 2" in dist_ckpt("diff", run, run, "--step-a", "1", "--only", "w").out


def test_prune_and_pin_beside_a_live_job(location):
    with Checkpointer(location, tiny_state()) as ckpt:
        for step in range(1, 7):
            ckpt.save(step)
        folder_of(location, 6).delete("manifest.json")  # as if it were still being written
        dist_ckpt("pin", folder_of(location, 1).url)
        options = "--keep-last", "1", "--keep-every", "3", "--json"
        planned = dist_ckpt("prune", location, *options, "--dry-run").json["deleted"]
        assert ([one["step"] for one in planned], len(entries(location))) == ([2, 4], 6)
        assert [one["step"] for one in dist_ckpt("prune", location, *options).json["deleted"]] == [2, 4]
        assert [entry.id.step for entry in entries(location)] == [1, 3, 5, 6]
        ckpt.save(7)
    assert "unpinned step 1" in dist_ckpt("pin", location, "--step", "1", "--remove").out
    assert "Nothing to delete" in dist_ckpt("prune", location).out
    dist_ckpt("prune", location, "--keep-last", "1")
    assert committed_steps(location) == [7]


def test_prune_deletes_nothing_while_the_latest_is_damaged(run):
    save_steps(run, [1, 2])
    flip_byte(folder_of(run, 2), "rank-00000-000.safetensors")
    assert dist_ckpt("prune", run, "--keep-last", "1").code == 4
    assert committed_steps(run) == [1, 2]


@pytest.mark.parametrize("command", ["list", "inspect", "verify", "diff", "backup", "prune", "pin", "export"])
def test_a_wrong_place_is_one_line_and_a_code(command, tmp_path, s3_location):
    (tmp_path / "file").write_text("")
    cases = [
        ([tmp_path / "typo"], 3, "no checkpoint in"),
        ([tmp_path / "file"], 5, "Not a directory"),
        (["s3://typo/run"], 5, "bucket does not exist"),
    ]
    if command == "list":
        cases.append(([s3_location, "--storage-option", "endpoint_url=http://127.0.0.1:9"], 5, "Check the endpoint"))
    if command == "list" and s3.SERVER == "MinIO":
        cases.append(([s3_location, "--storage-option=key=a", "--storage-option=secret=b"], 5, "the credentials"))
    for words, code, message in cases:
        ran = dist_ckpt(command, *words, *[tmp_path / "out"] * (command in ("diff", "backup", "export")))
        assert (ran.code, ran.out, ran.err.count("\n")) == (code, "", 1) and message in ran.err
    assert os.listdir(tmp_path) == ["file"]


def test_stored_text_stays_text(run):
    hostile = "[bold]\x1b[2J\nred"
    with Checkpointer(run, {hostile: torch.ones(1)}, config={hostile: hostile}) as ckpt:
        ckpt.save(1, metrics={hostile: hostile})
    for words in (["list"], ["inspect"], ["inspect", "--json"]):
        text = dist_ckpt(*words, run).out
        assert "\x1b" not in text and "[bold]\\" in text


def test_commands_start_without_torch_and_show_progress_on_a_terminal(run, tmp_path):
    save(run, {"model": torch.nn.Linear(2, 2)})
    commands = [[name, run] for name in ("list", "inspect", "verify", "prune", "pin")]
    commands += [["diff", run, run], ["backup", run, f"{tmp_path}/copy"], ["export", run, f"{tmp_path}/out"]]
    commands += [["resume", run, "--dry-run", "--", __file__]]
    script = (
        "import sys; from dist_ckpt.cli import main\n"
        f"for words in {commands!r}:\n"
        "    try: main(words)\n"
        "    except SystemExit as exit: assert exit.code == 0, words\n"
        "assert 'torch' not in sys.modules"
    )
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", script], stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        while True:
            try:
                shown += (data := os.read(ours, 4096))
            except OSError:
                break
            if not data:
                break
    os.close(ours)
    assert process.returncode == 0, shown
    assert b"Verifying step 1" in shown and b"Copying step 1" in shown
    assert Path(tmp_path, "out", "model.safetensors").exists()


def test_a_name_that_the_terminal_cannot_encode_is_escaped(tmp_path, monkeypatch):
    save_steps(tmp_path / "café", [1])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit) as ended:
        main(["inspect", str(tmp_path / "café")])
    assert ended.value.code == 0
    assert rb"caf\xe9" in sys.stdout.buffer.getvalue()
