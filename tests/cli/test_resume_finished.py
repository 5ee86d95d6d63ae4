"""When a node that cannot join takes the job for finished. tests/launch has it with the real torchrun."""

import sys
from pathlib import Path

import pytest

from dist_ckpt.launcher import torchrun as launch
from tests.support.commands import dist_ckpt
from tests.support.runs import save_steps

# Ends as torchrun does. When another node's workers fail, it gives up at its last barrier and still exits 0.
TORCHRUN = """
import os
from torch.distributed.elastic.utils import store
class ChildFailedError(Exception): pass
ending = os.environ["ENDING"]
if ending == "workers fail":
    raise ChildFailedError()
if ending == "cannot join":
    raise ConnectionError()
try:
    store.barrier(store=None, key_prefix="torchelastic/agent/terminal_state")
except TimeoutError:
    pass
"""
STORE = """
import os
def barrier(**options):
    if os.environ["ENDING"] == "others fail":
        raise TimeoutError()
"""


@pytest.fixture
def node(location, tmp_path, monkeypatch):
    """Runs one node of two to the given ending, and returns its exit code."""
    monkeypatch.chdir(tmp_path)
    Path("fake/torch/distributed/elastic/utils").mkdir(parents=True)
    Path("fake/torch/__init__.py").touch()
    Path("fake/torch/distributed/run.py").write_text(TORCHRUN)
    Path("fake/torch/distributed/elastic/utils/store.py").write_text(STORE)
    Path("train.py").write_text("steps = 2")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fake"))
    monkeypatch.setattr(launch, "_TORCHRUN", [sys.executable, "-S", *launch._TORCHRUN[1:]])
    monkeypatch.setattr(launch, "_MARK_SECONDS", 0)

    def start(ending, options=(), arguments=()):
        monkeypatch.setenv("ENDING", ending)
        nodes = ["--nnodes=1:2", "--nproc-per-node=1", "--rdzv-endpoint=127.0.0.1:9", "--allow-empty"]
        return dist_ckpt("resume", location, *nodes, *options, "--", "train.py", *arguments).code

    return start


def test_only_the_same_job_counts_as_finished(node, location):
    save_steps(location, [1, 2])
    assert [node("cannot join"), node("all succeed"), node("cannot join")] == [1, 0, 0]
    assert node("cannot join", arguments=["--steps=4"]) == 1
    assert node("cannot join", options=["--rdzv-id=another"]) == 1
    assert node("cannot join", options=["--step=1"]) == 1
    Path("train.py").write_text("steps = 4")
    assert node("cannot join") == 1


def test_a_job_that_has_begun_again_is_not_finished(node, location):
    save_steps(location, [1])
    assert [node("all succeed"), node("workers fail"), node("cannot join")] == [0, 1, 1]
    assert node("all succeed") == 0
    save_steps(location, [2])
    assert node("cannot join") == 1


def test_one_node_s_success_does_not_finish_the_job(node, location):
    save_steps(location, [1])
    assert [node("others fail"), node("cannot join")] == [0, 1]


def test_a_job_that_wrote_nothing_leaves_no_mark(node):
    assert [node("all succeed"), node("cannot join")] == [0, 1]


def test_a_node_waits_for_the_mark_of_a_job_that_is_just_ending(node, location, monkeypatch):
    save_steps(location, [1])
    assert node("all succeed") == 0
    is_there, looks = launch.FinishMark.is_there, iter([False])
    monkeypatch.setattr(launch.FinishMark, "is_there", lambda mark: next(looks, True) and is_there(mark))
    monkeypatch.setattr(launch, "_MARK_SECONDS", 600)
    assert node("cannot join") == 0
