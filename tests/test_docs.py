"""The manual's examples run, and its links and names exist. The README's loop runs in launch/test_install.py."""

import inspect
import re
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import typer

import dist_ckpt as package
from dist_ckpt import Best, Checkpointer
from dist_ckpt.cli import build_app
from tests.state.jobs import mlp, restore
from tests.support.commands import dist_ckpt
from tests.support.runs import committed_steps

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_api_examples(run, tmp_path):
    model, writer = mlp(), mock.Mock()
    names = {"torch": torch, "np": np, "run": run, "new_run": tmp_path / "new", "dataset": torch.randn(24, 4)}
    names |= {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "writer": writer}
    for block in blocks("api.md", "python"):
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
    lines = "".join(blocks("commands.md", "sh")).replace("s3://bucket/gpt", s3_location).splitlines()
    for _, *words in map(shlex.split, lines):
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
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
