import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from dist_ckpt import Checkpointer, CheckpointError, UsageError
from dist_ckpt.storage.local import LocalStore
from tests.state.jobs import global_rng
from tests.support.ranks import run_ranks
from tests.support.runs import save_steps, tiny_state
from tests.support.training import assert_same


def evaluate(location, step=10, resume="latest", **options):
    """A job that reaches the milestone. Returns it, and the items that this rank worked on."""
    worked = []

    def work(items):
        worked.extend(items)
        return [{"square": torch.tensor(item**2), "noise": torch.rand(()).item()} for item in items]

    with Checkpointer(location, tiny_state(), **options) as ckpt:
        ckpt.restore(resume)
        before = global_rng()
        files = lambda results: {"plot (1).txt": f"{len(results)} {torch.rand(())}".encode()}  # noqa: E731
        done = ckpt.milestone("eval", step, range(7), work, files=files, provenance={"split": "test"})
        assert_same(global_rng(), before)
        ckpt.save(step)
    return done, worked


def test_ranks_share_the_work_and_it_is_done_once(location):
    first = run_ranks(3, lambda rank: evaluate(location))
    assert [worked for _, worked in first] == [[0, 3, 6], [1, 4], [2, 5]]
    done = first[2][0]
    assert [result["square"].item() for result in done.results] == [n**2 for n in range(7)] and not done.reused
    again, worked = evaluate(location)
    assert (again.reused, worked, again.files) == (True, [], done.files)
    assert_same(again.results, done.results)


def test_an_interrupted_or_damaged_milestone_is_done_again(run):
    def killed(rank):
        create = LocalStore.create
        LocalStore.create = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if "milestone" in a[1] else create(*a)
        evaluate(run)

    run_ranks(1, killed, may_die=True)
    assert list(Path(run).glob("milestones/*/plot*"))
    done, _ = evaluate(run)
    assert not done.reused and Path(done.files["plot (1).txt"]).read_text().startswith("7 ")
    Path(done.files["plot (1).txt"]).write_text("8")
    assert not evaluate(run)[0].reused


def test_a_milestone_of_an_abandoned_branch_is_done_again(run):
    save_steps(run, [3, 6])
    evaluate(run)
    assert not evaluate(run, resume=3)[0].reused


def test_a_milestone_is_backed_up(run, tmp_path):
    evaluate(run, backup_to=tmp_path / "backup")
    shutil.rmtree(run)
    assert evaluate(run, backup_to=tmp_path / "backup")[0].reused


def test_a_missing_result_or_a_failure_on_one_rank_commits_nothing(run):
    def job(rank):
        with Checkpointer(run, {}) as ckpt:
            with pytest.raises(UsageError, match=r"rank 1: .* returned 1 results for 2 items"):
                ckpt.milestone("eval", 1, range(6), lambda items: items[rank == 1 :])
            with pytest.raises(CheckpointError, match="rank 2: ZeroDivisionError"):
                ckpt.milestone("eval", 1, range(6), lambda items: [1 / (item - 2) for item in items])
            for name, files in (("../eval", None), ("eval", lambda results: {"../plot": b""})):
                with pytest.raises(UsageError, match="plain file name"):
                    ckpt.milestone(name, 1, range(6), list, files=files)

    run_ranks(3, job)
    assert not Path(run, "milestones").exists()
