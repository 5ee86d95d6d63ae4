"""A run and its backup that two jobs of the release wrote. The run has steps 2 to 4, and the backup 1 to 4."""

import shutil
from pathlib import Path

import pytest

from dist_ckpt import Checkpointer, DivergedError
from tests.frozen.listing import sound_steps
from tests.frozen.small_job import advance, assert_at, build
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks

SECOND_JOB = ["generations/000002", "step-*-g2-*"]


@pytest.fixture
def places(thaw):
    folder = thaw("format-1-backed-up")
    return folder / "run", folder / "backup"


def go_on(rank, run, backup, which, step):
    """Restore `which`, which must be `step`, and save the next step. A second job must then resume from that."""
    for asked, expected in ((which, step), ("latest", step + 1)):
        state, events = build(), []
        with Checkpointer(run, state, backup_to=backup, backup_timeout=30, on_event=events.append) as ckpt:
            restored = ckpt.restore(asked)
            assert (restored.step, restored.metrics) == (expected, {"loss": 1 / expected})
            assert_at(state, expected)
            if expected == step:
                ckpt.save(advance(state), metrics={"loss": 1 / (step + 1)})
        assert [event for event in events if event.kind in ("skipped", "backup_failed")] == []


def assert_milestone_is_reused(ckpt):
    done = ckpt.milestone("eval", 2, range(5), lambda items: 1 / 0)
    assert (done.reused, done.results, Path(done.files["sum.txt"]).read_text()) == (True, [0, 1, 4, 9, 16], "30")


def test_each_place_restores_by_itself(places):
    def restore(rank):
        for place, steps in zip(places, ([2, 3, 4], [1, 2, 3, 4]), strict=True):
            state = build()
            with Checkpointer(place, state) as ckpt:
                for step in steps:
                    assert ckpt.restore(step).saved_world_size == 2
                    assert_at(state, step)
                assert_milestone_is_reused(ckpt)

    run_ranks(2, restore)


@pytest.mark.parametrize(
    ("lost", "size", "in_run", "in_backup"),
    [
        pytest.param([], 2, [2, 3, 4, 5], [1, 2, 3, 4, 5], id="nothing is lost"),
        pytest.param(["run"], 3, [5], [1, 2, 3, 4, 5], id="the run is lost"),
        pytest.param([f"run/{one}" for one in SECOND_JOB], 1, [2, 5], [1, 2, 3, 4, 5], id="the run is an old disk"),
        pytest.param(["backup"], 1, [2, 3, 4, 5], [5], id="the backup is lost"),
        pytest.param([f"backup/{one}" for one in SECOND_JOB], 1, [2, 3, 4, 5], [1, 2, 5], id="the backup is behind"),
    ],
)
def test_the_run_goes_on_with_its_backup(places, lost, size, in_run, in_backup):
    run, backup = places
    lose(run.parent, lost)

    def train(rank):
        go_on(rank, run, backup, "latest", 4)
        with Checkpointer(run, build(), backup_to=backup) as ckpt:
            ckpt.restore()
            assert_milestone_is_reused(ckpt)

    run_ranks(size, train)
    assert sound_steps(run) == in_run
    assert set(sound_steps(backup)) >= set(in_backup)  # a job need not wait until older steps are caught up
    assert dist_ckpt("diff", run, backup).code == 0


def lose(place, patterns):
    for path in [path for pattern in patterns for path in place.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def one_more_step(place, which="latest", **options):
    state = build()
    with Checkpointer(place, state, **options) as ckpt:
        ckpt.restore(which)
        ckpt.save(advance(state))


def test_a_job_without_the_backup_and_then_retention_in_both_places(places):
    run, backup = places

    def train(rank):
        one_more_step(run, keep_last=1)
        one_more_step(run, keep_last=1, backup_to=backup, backup_keep_last=2)

    run_ranks(1, train)
    assert sound_steps(run) in ([6], [5, 6])  # retention spares a checkpoint that is being copied
    assert (sound_steps(backup)[-1], len(sound_steps(backup))) == (6, 2)


@pytest.mark.parametrize("old", ["run", "backup"])
def test_training_on_an_old_copy_does_not_pass_for_the_generation_of_the_release(places, old):
    run, backup = places
    lose(run.parent / old, SECOND_JOB)

    def train(rank):
        one_more_step(run.parent / old)  # this is generation 2 as well
        with pytest.raises(DivergedError):
            one_more_step(run, backup_to=backup)
        before = sound_steps(run), sound_steps(backup)
        assert [dist_ckpt("backup", *pair, "--keep-last", 1).code for pair in (places, places[::-1])] == [2, 2]
        assert (sound_steps(run), sound_steps(backup)) == before
        one_more_step(run, 4, backup_to=backup)

    run_ranks(1, train)
    assert sound_steps(run)[-1] == sound_steps(backup)[-1] == 5


def test_a_rollback_to_the_step_that_only_the_backup_has(places):
    run_ranks(2, go_on, *places, 1, 1)
    for place in places:
        assert dist_ckpt("verify", place, "--json").json["checkpoints"][0]["step"] == 2
    assert sound_steps(places[1]) == [1, 2, 2, 3, 4]


def test_the_commands_know_the_two_places_as_one_run(places):
    run, backup = places
    assert dist_ckpt("backup", run, backup, "--json").json["copied"] == []
    shutil.rmtree(run)
    plan = dist_ckpt("resume", run, "--backup", backup, "--dry-run", "--json", "--", __file__).json
    assert (plan["step"], plan["data"][0]["consumed"]) == (4, 24)
    assert dist_ckpt("backup", backup, run).code == 0
    assert sound_steps(run) == [1, 2, 3, 4]
    assert [path.read_text() for path in run.glob("milestones/*/sum.txt")] == ["30"]
