"""The short version of the campaign. docs/campaign.md has the long one."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.campaign.faults import KINDS

pytestmark = pytest.mark.slow


def campaign(tmp_path, monkeypatch, *options):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.campaign", "--chains", "2", "--max-ranks", "2", *options]
    return subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


def test_every_kind_of_fault(tmp_path, monkeypatch):
    count = len(KINDS)
    ran = campaign(tmp_path, monkeypatch, "--faults", str(count))
    assert ran.returncode == 0 and f"{count} faults fired" in ran.stdout, ran.stdout
    assert all(kind.name in ran.stdout for kind in KINDS)


def test_a_broken_commit_order_is_caught(tmp_path, monkeypatch):
    options = "--faults", "2", "--store", "disk", "--only", "after the manifest", "--break-commit-order"
    ran = campaign(tmp_path, monkeypatch, *options)
    assert ran.returncode == 1 and "torn: " in ran.stdout, ran.stdout
