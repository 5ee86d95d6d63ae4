"""Milestones, the best value and a rollback count only on the history that made them, and readers disturb nobody."""

import shutil

import pytest

from dist_ckpt import Best
from tests.frozen.listing import sound_steps
from tests.support.histories import NamedJob, plan, train
from tests.support.ranks import run_ranks


def evaluate(job, step):
    """The name of the job that did the work."""
    return job.milestone("eval", step, [0], lambda items: [job.name] * len(items)).results[0]


def reach_milestone(run, name, which="latest", **options):
    with NamedJob(run, name, **options) as job:
        if which is not None:
            job.resume(which)
        return evaluate(job, 200)


@pytest.mark.parametrize("only", [None, "weights"])
@pytest.mark.parametrize("with_backup", [False, True], ids=["alone", "with a backup"])
def test_an_evaluator_does_not_disturb_the_trainer(run, backup, with_backup, only):
    options = {"keep_last": 2} | ({"backup_to": backup} if with_backup else {})
    with NamedJob(run, "trainer", **options) as trainer:
        trainer.train([50, 100])
        for name in ("evaluator", "second evaluator"):
            with NamedJob(run, name, **{**options, "keep_last": 1}) as evaluator:
                assert evaluate(evaluator, evaluator.restore(only=only).step) == "evaluator"
        assert sound_steps(run) == [50, 100]
        trainer.train([200])
    assert trainer.reported("backup_failed") == []
    assert train(backup if with_backup else run) == (200, "trainer")


def test_an_evaluator_of_three_ranks_does_not_disturb_the_trainer(run):
    def evaluator(rank):
        with NamedJob(run) as job:
            return job.milestone("eval", job.resume(100)[0], range(5), list).results

    with NamedJob(run) as trainer:
        trainer.train([100, 200])
        assert run_ranks(3, evaluator) == [[0, 1, 2, 3, 4]] * 3
        trainer.train([300])
    assert train(run)[0] == 300


def test_a_milestone_is_reused_by_a_restart_but_not_after_a_rollback(run):
    train(run, [100])
    assert [reach_milestone(run, name) for name in ("first", "restart")] == ["first", "first"]
    train(run, [200])
    with NamedJob(run, "rollback") as job:
        job.resume(100)
        job.train([150])
        assert evaluate(job, 200) == "rollback"
    assert reach_milestone(run, "restart") == "rollback"
    assert reach_milestone(run, "second rollback", 100) == "second rollback"


def test_a_milestone_from_before_a_rollback_point_is_still_reused(run):
    with NamedJob(run, "first") as job:
        job.train([100])
        evaluate(job, 200)
        job.train([200, 300])
    assert reach_milestone(run, "rollback", 200) == "first"


def test_a_milestone_is_not_reused_after_starting_over(run):
    assert reach_milestone(run, "first") == "first"
    train(run, [200])
    assert reach_milestone(run, "anew", None, start_over=True) == "anew"


def test_a_milestone_of_another_disk_with_the_same_folder_names_is_not_reused(run, other_disk):
    train(run, [100])
    shutil.copytree(run, other_disk)
    for disk in (run, other_disk):
        train(disk, [150])
    reach_milestone(other_disk, "theirs")
    shutil.copytree(f"{other_disk}/milestones", f"{run}/milestones")
    assert reach_milestone(run, "ours") == "ours"


def test_after_a_rollback_a_deleted_best_does_not_hold_back_better_saves(run):
    train(run, {1: 0.3, 2: 0.5, 3: 0.2}, best=Best("loss"), keep_last=2)
    with NamedJob(run, keep_last=2, best=Best("loss", only_on_improvement=True)) as job:
        job.resume(2)
        losses = {3: 0.45, 4: 0.48, 5: 0.35}
        assert [job.maybe_save(job.reach(step), metrics={"loss": losses[step]}) for step in losses] == [1, 0, 1]
        job.train([6, 7])
        assert job.resume("best")[0] == 5


@pytest.mark.parametrize("then", ["nothing", "the script goes back itself", "the disk is lost"])
def test_resume_obeys_a_step_once(run, backup, hand_over, then):
    train(run, [100, 200, 300], backup_to=backup)
    hand_over(run, 200, backup)
    assert train(run, backup_to=backup)[0] == 200  # it saved nothing, so the rollback is still to be done
    with NamedJob(run, backup_to=backup) as job:
        assert job.resume()[0] == 200
        job.train([300])
        if then == "the script goes back itself":
            job.resume(100)
        job.train([9000])
    if then == "the disk is lost":
        shutil.rmtree(run)
    assert train(run, [9100], backup_to=backup)[0] == 9000
    assert plan(run, "--backup", backup, "--step", 200).json["step"] == 9100
    assert plan(run, "--backup", backup, "--step", 200, "--again").json["step"] == 200
