"""Folders on the nodes that must not be resumed, and what is swept from there."""

import shutil
from pathlib import Path

import pytest
import torch

from dist_ckpt import Best, FencedError, FormatVersionError, UsageError
from tests.local.support import NodeJob, flip, weights_at
from tests.support.commands import dist_ckpt
from tests.support.runs import committed_steps

SCHEDULE = {"every_steps": 4, "local_every_steps": 1}


def train(run, local_dir, until, *, which="latest", salt=0, **options):
    """Returns the step and the tier that it resumed from, and its weights at the end."""
    with NodeJob(run, local_dir, **SCHEDULE | options) as job:
        restored = job.resume(which)
        job.train(until, salt)
    return restored and (restored.step, restored.tier), job.state["weights"]


def test_a_returning_node_does_not_undo_a_successor(tmp_path):
    run, old, new = (tmp_path / name for name in ("run", "old", "new"))
    train(run, old, 7)
    assert train(run, new, 5, salt=1)[0] == (4, "location")
    assert train(run, old, 0)[0] == (4, "location")
    assert train(run, new, 0)[0] == (5, "local")


def test_a_successor_without_a_local_dir_leaves_the_nodes_behind(run, local_dir):
    train(run, local_dir, 7)
    train(run, None, 5, local_every_steps=None)
    assert train(run, local_dir, 0)[0] == (4, "location")


def test_a_rollback_goes_on_from_its_own_local_checkpoints(run, local_dir, tmp_path):
    train(run, local_dir, 11, keep_last=3)
    shutil.copytree(local_dir, tmp_path / "returning")
    _, weights = train(run, local_dir, 6, which=4, salt=1)
    assert train(run, tmp_path / "returning", 0)[0] == (8, "location")  # the rollback has not reached the location
    start, resumed = train(run, local_dir, 0)
    assert start == (6, "local") and torch.equal(resumed, weights)
    _, weights = train(run, local_dir, 8, salt=1)
    start, resumed = train(run, tmp_path / "returning", 0)
    assert start == (8, "location") and torch.equal(resumed, weights)


def test_going_back_to_the_head_within_a_job_leaves_its_local_checkpoints_behind(run, local_dir):
    with NodeJob(run, local_dir, every_steps=4, local_every_steps=3) as job:
        job.train(9).resume(8)
        job.maybe_save(8)
    assert train(run, local_dir, 0)[0][0] == 8
    with NodeJob(run, local_dir, every_steps=4, local_every_steps=1) as job:
        job.resume()
        job.train(11).resume(8)
        job.maybe_save(8)
    assert train(run, local_dir, 0)[0] == (8, "location")


def test_restarts_that_save_nothing_lose_nothing(run, local_dir):
    train(run, local_dir, 6)
    for _ in range(3):
        with NodeJob(run, local_dir, **SCHEDULE) as job:
            assert job.resume().step == 6
            job.maybe_save(6)  # it takes the run over


@pytest.mark.parametrize("way", ["deleted", "started over"])
def test_a_new_run_at_the_same_path(run, local_dir, way):
    train(run, local_dir, 3)
    before = set(local_dir.rglob("*"))
    if way == "deleted":
        shutil.rmtree(run)
        assert train(run, local_dir, 1, salt=1)[0] is None
        assert before < set(local_dir.rglob("*"))
    else:
        with NodeJob(run, local_dir, start_over=True, **SCHEDULE) as job:
            job.train(1, salt=1)
    assert train(run, local_dir, 0)[0] == (1, "local")


def test_a_generation_that_another_job_has_had_too(run, local_dir, tmp_path):
    train(run, local_dir, 4)
    shutil.copytree(run, tmp_path / "earlier")
    train(run, local_dir, 7)
    shutil.rmtree(run)
    shutil.copytree(tmp_path / "earlier", run)
    train(run, tmp_path / "other", 5, salt=1)
    assert train(run, local_dir, 0)[0] == (4, "location")


def test_a_copy_of_a_run_does_not_take_the_original_s_later_steps(run, local_dir, tmp_path, caplog):
    with NodeJob(run, local_dir, **SCHEDULE) as job:
        job.train(4).wait()
        shutil.copytree(run, tmp_path / "copy")
        job.train(7)
    assert train(tmp_path / "copy", local_dir, 0)[0] == (4, "location")
    assert f"they were saved for {run}" in caplog.text
    (tmp_path / "link").symlink_to(run)
    assert train(tmp_path / "link", local_dir, 0)[0] == (7, "local")


def test_work_that_arrives_in_the_location_later_wins(run, local_dir, tmp_path):
    """It has a lower generation, and the job on the nodes never knew of it."""
    with NodeJob(run, None) as first:
        for step in (1, 9):
            first.state["steps"].fill_(step)
            folder = Path(first.save(step))
    hidden = shutil.move(folder, tmp_path)
    train(run, local_dir, 3)
    shutil.move(hidden, folder)
    assert train(run, local_dir, 0)[0] == (9, "location")


def test_a_job_that_forgets_to_restore_sweeps_nothing_away(run, local_dir):
    train(run, local_dir, 2)
    with NodeJob(run, local_dir, **SCHEDULE) as job, pytest.raises(UsageError, match="on its nodes"):
        job.train(1)
    assert train(run, local_dir, 0)[0] == (2, "local")


def test_a_damaged_claim_is_a_warning(run, local_dir, caplog):
    train(run, local_dir, 6)
    flip(Path(run, "generations/000001"))
    assert train(run, local_dir, 0)[0] == (4, "location") and "000001 is damaged" in caplog.text


def test_a_claim_that_was_never_finished_changes_nothing(run, local_dir):
    train(run, local_dir, 2)
    Path(run, "fence/000002").touch()
    with NodeJob(run, local_dir, **SCHEDULE) as job:
        job.maybe_save(job.resume().step)
    assert train(run, local_dir, 3)[0] == (2, "local") and len(list(local_dir.iterdir())) == 1


def test_a_fenced_job_spoils_nothing(run, local_dir):
    with NodeJob(run, local_dir, every_steps=20, local_every_steps=1) as old:
        old.train(2).wait()
        _, weights = train(run, local_dir, 3, salt=1)
        old.train(9).wait()
        start, resumed = train(run, local_dir, 0)
        assert start == (3, "local") and torch.equal(resumed, weights)
        with pytest.raises(FencedError):
            old.save(9)


def test_only_our_own_leftovers_are_swept(run, local_dir, tmp_path):
    train(run, local_dir, 2)
    (root,) = local_dir.iterdir()
    oldest = min(root.iterdir())
    outside = tmp_path / "outside" / "rank-00000.json"
    theirs = [local_dir / "notes", local_dir / "other-run" / oldest.name / "manifest.json", root / "notes", outside]
    theirs += [oldest / "notes", root / "step-1" / "manifest.json"]
    ours = [
        root / "step-00000009-g1-7" / ".rank-00000.json.0123456789ab.tmp",
        root / "step-00000050-g9-1/manifest.json",
    ]
    for path in theirs + ours:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    (root / "step-00000008-g1-6").symlink_to(outside.parent)
    train(run, local_dir, 7)
    assert all(path.read_text() == "text" for path in theirs)
    assert [path.name[5:13] for path in sorted(root.glob("step-0*"))] == ["00000001", "00000006", "00000007"]
    assert [path.name for path in oldest.iterdir()] == ["notes"]


def test_a_newer_format_on_the_nodes_is_an_error(run, local_dir):
    train(run, local_dir, 2)
    max(local_dir.glob("*/*/manifest.json")).write_text('{"version":2,"checksum":"0"}')
    with pytest.raises(FormatVersionError):
        train(run, local_dir, 0)


def test_retention_and_the_best_go_on_after_a_local_restore(run, local_dir):
    def job_until(last):
        with NodeJob(run, local_dir, keep_last=1, best=Best("loss"), **SCHEDULE) as job:
            job.resume()
            while job.step < last:
                job.take_step()
                job.maybe_save(job.step, metrics={"loss": {4: 1.0, 6: 0.0}.get(job.step, 2.0)})

    job_until(6)
    job_until(13)
    assert committed_steps(run) == [4, 12]
    start, weights = train(run, local_dir, 0, which="best")
    assert start == (4, "location") and torch.equal(weights, weights_at(4))


def test_resume_step_is_obeyed_once_though_only_the_nodes_show_it(run, local_dir, hand_over):
    train(run, local_dir, 11)
    hand_over(run, step=4)
    assert train(run, local_dir, 6, salt=1)[0] == (4, "location")
    assert train(run, local_dir, 9, salt=1)[0] == (6, "local")
    assert train(run, local_dir, 0)[0] == (9, "local")
    assert train(run, Path(f"{local_dir}2"), 0)[0] == (8, "location")


def test_the_plan_of_resume_says_that_the_nodes_may_hold_more(run, local_dir):
    def plan(*options):
        return dist_ckpt("resume", run, "--dry-run", "--world-size=1", *options, "--", __file__)

    train(run, local_dir, 2)
    assert "none in the run" in plan().out and "may hold a newer checkpoint" in plan().out
    train(run, local_dir, 6)
    assert (plan("--json").json["step"], plan("--json").json["nodes_may_be_newer"]) == (4, True)
    assert not plan("--json", "--step=4", "--again").json["nodes_may_be_newer"]
    train(run, None, 8, local_every_steps=None)
    assert "nodes" not in plan().out.split()
