"""The manual's examples run, and its links and names exist. The README's loop runs in launch/test_install.py."""

import inspect
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import typer
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import dist_ckpt as package
from dist_ckpt import Best, Checkpointer
from dist_ckpt.cli import build_app
from tests.state.jobs import mlp, restore
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, entries
from tests.support.s3 import reserved_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def train(rank, script, port, run, killed_at=None):
    """Runs a script as torchrun would on a machine without a GPU. Returns its losses by step, and its weights."""
    dist.destroy_process_group()  # the script makes its own
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), DIST_CKPT_RUN=run, CUDA_VISIBLE_DEVICES="")
    sys.argv[1:], names, losses = ["--epochs=3"], {}, {}

    def observe(optimizer, *_):
        losses[names["step"] + 1] = names["loss"].item()
        if killed_at in losses:
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(observe)
    exec(script, names)
    return losses, [weight.to_local().tolist() for weight in names["model"].parameters()]


def launch(size, script, run, killed_at=None):
    with reserved_port() as port:
        return run_ranks(size, train, script, port, str(run), killed_at, may_die=killed_at is not None)


def test_the_first_page_s_script_trains_before_it_is_converted(run):
    losses, _ = launch(2, blocks("getting-started.md", "python")[0], run)[0]
    assert list(losses) == list(range(1, 121))


@pytest.mark.slow
def test_the_first_page_s_script_resumes_bit_for_bit_after_a_kill(run, tmp_path):
    _, script = blocks("getting-started.md", "python")
    uninterrupted = launch(3, script, tmp_path / "uninterrupted")
    launch(3, script, run, killed_at=101)  # the save of step 100 has waited for that of step 50
    saved = committed_steps(run)[-1]
    assert saved in (50, 100)
    for (losses, weights), (all_losses, final_weights) in zip(launch(3, script, run), uninterrupted, strict=True):
        assert losses == {step: loss for step, loss in all_losses.items() if step > saved}
        assert weights == final_weights


PREEMPTION = """
import os, signal
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM) if step == 60 else None)
"""


@pytest.mark.slow
def test_the_first_page_s_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    _, script = blocks("getting-started.md", "python")
    start, resize, *others = (
        shlex.split(line)[1:] for line in "".join(blocks("getting-started.md", "sh")).splitlines()
    )
    for words, prelude, code in ((start, PREEMPTION, 75), (resize, "", 0)):
        Path("train.py").write_text(prelude + script)
        assert subprocess.run([sys.executable, "-m", "dist_ckpt", *words, "--epochs=2"]).returncode == code
    saves = [(entry.summary.step, entry.summary.world_size) for entry in entries("runs/first")]
    assert saves in ([(50, 2), (preempted, 2), (80, 3)] for preempted in (61, 62))
    assert [dist_ckpt(*words).code for words in others] == [0, 0]
    weight = load_file("weights/model.safetensors")["0.weight"]
    assert (weight.shape, weight.dtype) == ((64, 16), torch.bfloat16)


def test_the_api_examples(run, tmp_path):
    model, writer = mlp(), mock.Mock()
    names = {"torch": torch, "np": np, "run": run, "new_run": tmp_path / "new", "dataset": torch.randn(24, 4)}
    names |= {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "writer": writer}
    for block in [*blocks("api.md", "python"), *blocks("milestones.md", "python"), *blocks("data.md", "python")]:
        exec(block, names)
    assert (committed_steps(run), committed_steps(names["new_run"])) == ([2, 3, 4], [0])
    assert float(Path(names["done"].files["mean.txt"]).read_text()) > 0
    writer.add_scalar.assert_called_once_with("checkpoint/restored_seconds", mock.ANY, 4)
    assert names["optimizer"].state[model[0].weight]["step"] == 2


def test_the_backup_example(run, tmp_path):
    names = {"Checkpointer": Checkpointer, "run": run, "backup": tmp_path / "backup", "state": {"model": mlp()}}
    for _ in range(3):
        exec(*blocks("backups.md", "python"), names)
    assert (committed_steps(run), committed_steps(names["backup"])) == ([2, 3], [1, 2, 3])


def test_the_example_with_nodes(run, local_dir):
    names = {"Checkpointer": Checkpointer, "run": run, "local_dir": local_dir, "state": {"model": mlp()}}
    for last_step in (3, 5):
        exec(*blocks("nodes.md", "python"), names | {"last_step": last_step, "train_one_step": (step := mock.Mock())})
    assert (step.call_count, committed_steps(run)) == (2, [3, 5])


def test_the_state_examples(tmp_path):
    for number, (block, name) in enumerate(zip(blocks("state.md", "python"), ["replay", "curriculum"], strict=True)):
        names = {"torch": torch, "run": tmp_path / str(number), "__name__": __name__}
        exec(block, names)
        restored = {}
        restore(names["run"], {name: restored})
        assert repr(restored) == repr(names[name])


def test_the_command_examples(tmp_path, monkeypatch, s3_location):
    monkeypatch.chdir(tmp_path)
    model = mlp()
    with Checkpointer("runs/gpt", {"model": model}, best=Best("loss")) as ckpt:
        for step in (100, 200):
            model[0].bias.data += 1
            ckpt.save(step, metrics={"loss": 1 / step})
    lines = "".join(blocks("commands.md", "sh") + blocks("export.md", "sh")).replace("s3://bucket/gpt", s3_location)
    for _, *words in map(shlex.split, lines.splitlines()):
        assert dist_ckpt(*words).code == (words[0] == "diff"), words
    assert committed_steps("runs/copy") == [200] and Path("stock/.metadata").exists()


def test_every_public_name_and_option_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    functions = [Checkpointer, Checkpointer.restore, Checkpointer.milestone, package.ElasticDataLoader]
    names = {*package.__all__, *(name for function in functions for name in inspect.signature(function).parameters)}
    for command in typer.main.get_command(build_app()).commands.values():
        names |= {flag for option in command.params for flag in option.opts if flag.startswith("--")}
    assert not {name for name in names - {"self", "__version__"} if name not in manual}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(path)
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            if anchor not in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]:
                broken.append(f"{path}#{anchor}")
    assert not broken
