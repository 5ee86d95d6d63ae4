"""Config, provenance and secrets."""

import argparse
import dataclasses
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from dist_ckpt import UsageError, __version__
from dist_ckpt.run.provenance import current_provenance, flatten_config
from dist_ckpt.run.secrets import REDACTED, redact_arguments
from tests.state.jobs import assert_refused, restore, save
from tests.support.runs import entries, tiny_state


@dataclasses.dataclass
class Settings:
    lr: float
    model: dict
    out: Path = Path("runs")


@pytest.mark.parametrize("kind", [dict, Settings, argparse.Namespace])
def test_a_changed_config_names_each_key_with_both_values(run, kind, recwarn):
    save(run, tiny_state(1), config=kind(lr=0.1, model={"sizes": [1, 2], "eps": float("nan")}))
    same = kind(lr=0.1, model={"sizes": (1, 2), "eps": float("nan")})
    assert restore(run, tiny_state(), config=same, strict_config=True).config_changes == {}
    assert not recwarn
    changed = kind(lr=0.2, model={"sizes": [1], "eps": float("nan")})
    message = r"lr was 0\.1 and is 0\.2; model\.sizes\[1\] was 2 and is '<absent>'"
    with pytest.warns(UserWarning, match=message):
        assert restore(run, tiny_state(), config=changed).config_changes["lr"] == (0.1, 0.2)
    assert_refused(run, tiny_state(), message, config=changed, strict_config=True)


def test_a_config_that_contains_itself_is_refused():
    config = {}
    config["inner"] = config
    with pytest.raises(UsageError, match="contains itself"):
        flatten_config(config)


def test_the_commit_and_the_versions_are_those_of_the_script(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.run(["git", *identity, *words], cwd=tmp_path, check=True, capture_output=True, text=True)

    script = tmp_path / "train.py"
    script.write_text("")
    git("init")
    git("add", ".")
    git("commit", "-m", "Begin")
    script.write_text("# changed")
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=str(script)))
    found = current_provenance()
    assert (found.git_commit, found.git_dirty) == (git("rev-parse", "HEAD").stdout.strip(), True)
    assert (found.versions["torch"], found.versions["dist_ckpt"]) == (torch.__version__, __version__)


def test_no_secret_is_stored(run, monkeypatch):
    secret = "dummy-s3cr3t-value"
    monkeypatch.setenv("TRACKER_API_KEY", secret)
    monkeypatch.setattr(sys, "argv", ["train.py", "--hf-token", secret, f"--url=https://me:{secret}@example.invalid"])
    save(run, tiny_state(), config={"wandb": {"api_key": secret}, "note": f"see {secret}", "max_tokens": 5})
    assert not [path for path in Path(run).rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    manifest = entries(run)[0].open().manifest
    assert manifest.config == {"wandb.api_key": REDACTED, "note": REDACTED, "max_tokens": 5}
    assert manifest.provenance.command.redacted


def test_ordinary_arguments_are_no_secrets():
    ordinary = ["--eos-token", "</s>", "--text-key=body", "--max-tokens", "9", "s3://bucket/run", "--key-dim", "64"]
    assert redact_arguments(ordinary) == ordinary
    assert redact_arguments(["db.password=x", "--apiKey", "y"]) == [f"db.password={REDACTED}", "--apiKey", REDACTED]
