"""Each guard has a check that passes with it, and fails once `mutants.py` has removed it."""

import inspect
import os

import pytest

from dist_ckpt import CheckpointError
from tests.incremental import test_backups as backups
from tests.incremental import test_saves as saves
from tests.local import test_histories as local_histories
from tests.local import test_saving as local_saving
from tests.run import test_doubt as doubt
from tests.run import test_late_arrivals as late
from tests.run import test_records as records
from tests.run import test_stuck as stuck
from tests.run import test_two_places as places
from tests.simulation import mutants, sweeps
from tests.simulation.scenarios import SCENARIOS
from tests.simulation.world import World
from tests.support.disks import cut_short

FAILURES = (AssertionError, CheckpointError, pytest.fail.Exception)


def race(name):
    return lambda: sweeps.race_violations(name, False)


def nth_call(name, posix, kind):
    return lambda: sweeps.nth_call_violations(name, posix, kind)


def schedules(count, *features):
    return lambda: (found for seed in range(count) for found in World(seed, features=features).run().model.violations)


def on_nodes(*seeds):
    return lambda: (found for seed in seeds for found in World(seed, features=["nodes"]).run().model.violations)


# test_simulation.py shows that these find nothing in the code as it is.
SEARCHES = {
    "latest is kept": schedules(100),
    "unconfirmed claim": schedules(100),
    "two copies": schedules(100, "incremental"),
    "own bytes for keep_every": schedules(100, "incremental"),
    "two copies in the backup": schedules(100, "incremental"),
    "links that two copiers made": lambda: World(7513, features=["incremental"]).run().model.violations,
    "local checkpoint of the newest claim": on_nodes(120),
    "new generation after any restore": on_nodes(274),
    "local checkpoint in the next claim": on_nodes(73),
    "newer checkpoint in the location": on_nodes(18),
    "copy on the peer": on_nodes(0),
    "failed copy": on_nodes(82),
    "newest local checkpoint is kept": on_nodes(2),
    "successor's local checkpoints are kept": on_nodes(281),
    "user's files on a node": on_nodes(1),
    "other copy of a damaged file": on_nodes(19),
    "receipt read back": nth_call("copies", False, "flipped copy"),
    "copy read back": nth_call("copies", False, "flipped copy"),
    "overtaken listing": race("a reader and a job"),
    "fence after the commit": race("two jobs"),
    "second look at pins": race("a job and a pin"),
    "deleting mark": race("a job and a pin"),
    "sync before deleting files": nth_call("commands", True, "power loss"),
}
# Tests that pass elsewhere in the suite, each with the arguments that are not fixtures.
TESTS = {
    "step saved twice": (saves.test_a_step_that_is_saved_twice_shares_nothing_with_the_step_before, {}),
    "clones of this generation": (saves.test_a_generation_begins_with_a_whole_save, {}),
    "header of a clone": (
        saves.test_an_origin_that_is_not_whole_does_not_fail_even_a_hurried_save,
        {"harm": lambda path: os.truncate(path, 5000)},
    ),
    "clones read in rotation": (saves.test_damage_is_found_in_rotation, {"victim": 2}),
    "job of a local checkpoint": (local_histories.test_a_generation_that_another_job_has_had_too, {}),
    "location of the claim": (local_histories.test_a_copy_of_a_run_does_not_take_the_original_s_later_steps, {}),
    "work that the nodes have not seen": (local_histories.test_work_that_arrives_in_the_location_later_wins, {}),
    "pending rollback": (local_histories.test_resume_step_is_obeyed_once_though_only_the_nodes_show_it, {}),
    "copy is verified": (local_saving.test_a_file_that_its_disk_has_damaged_is_not_committed, {}),
    "second snapshot": (local_saving.test_an_upload_in_flight_holds_up_no_local_save, {}),
    "clone read back": (backups.test_the_command_uploads_what_changed_and_hands_no_damage_on, {}),
    "new generation after an unknown outcome": (
        doubt.test_a_manifest_that_lands_after_its_files_were_swept_displaces_nothing,
        {},
    ),
    "second read": (
        doubt.test_one_odd_read_gives_neither_an_older_step_nor_a_fresh_start,
        {"steps": [1, 2], "file": "manifest", "odd": cut_short},
    ),
    "no false fresh start": (
        places.test_a_run_that_has_had_checkpoints_does_not_start_fresh,
        {"emptied": "removed by hand"},
    ),
    "milestone's fork": (records.test_a_milestone_is_reused_by_a_restart_but_not_after_a_rollback, {}),
    "job of a generation": (records.test_a_milestone_of_another_disk_with_the_same_folder_names_is_not_reused, {}),
    "parted histories": (places.test_every_rank_is_told_of_parted_histories_and_can_then_choose, {}),
    "backup seen a moment ago": (
        places.test_a_backup_that_is_ahead_and_fails_during_the_restore_is_not_passed_over,
        {},
    ),
    "generation above its line": (places.test_a_job_that_reached_its_backup_only_to_restore_is_not_undone, {}),
    "fence of the backup": (places.test_a_successor_on_another_disk_fences_the_old_job, {}),
    "unseen work in the backup": (places.test_a_backup_that_comes_back_with_unseen_work_is_left_as_it_is, {}),
    "parted copies": (places.test_a_fork_is_not_copied_over_a_live_run, {}),
    "best across a takeover": (
        doubt.test_a_takeover_keeps_the_best_though_the_old_job_saves_once_more,
        {"last_loss": 0.2, "best": 210},
    ),
    "best of a sibling": (doubt.test_a_takeover_keeps_the_best_of_a_job_that_resumed_from_an_earlier_step, {}),
    "one run for two first jobs": (late.test_two_first_jobs_that_overlap_make_one_run, {}),
    "copy that came after the takeover": (late.test_a_job_does_not_supersede_further_work_that_is_copied_in_late, {}),
    "room in a full backup": (late.test_a_late_copy_that_was_left_behind_does_not_keep_a_backup_full, {}),
    "room on a full store": (
        stuck.test_room_for_one_more_than_keep_last_is_enough,
        {"event": "a rollback", "keep_last": 2},
    ),
}


def test_every_mutant_has_a_check():
    assert sorted(mutants.MUTANTS) == sorted([*SEARCHES, *TESTS, *SCENARIOS])


@pytest.mark.parametrize("guard", SEARCHES)
def test_the_simulator_notices_a_missing_guard(guard):
    with mutants.applied(guard):
        assert any(SEARCHES[guard]())


@pytest.mark.parametrize("guard", SCENARIOS)
def test_a_scenario_notices_a_missing_guard(guard, tmp_path):
    SCENARIOS[guard](str(tmp_path / "with"))
    with mutants.applied(guard), pytest.raises(FAILURES):
        SCENARIOS[guard](str(tmp_path / "without"))


@pytest.mark.parametrize("guard", TESTS)
def test_another_test_notices_a_missing_guard(guard, request):
    test, given = TESTS[guard]
    fixtures = {name: request.getfixturevalue(name) for name in inspect.signature(test).parameters if name not in given}
    with mutants.applied(guard), pytest.raises(FAILURES):
        test(**fixtures, **given)
