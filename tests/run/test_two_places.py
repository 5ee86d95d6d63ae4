"""A run and its backup stay on one history, whichever disk a job is given."""

import re
import shutil
import threading
from pathlib import Path

import pytest

from dist_ckpt import (
    Best,
    CheckpointError,
    CorruptCheckpointError,
    DivergedError,
    FencedError,
    StorageError,
    UsageError,
)
from dist_ckpt.run.line import Line
from tests.frozen.listing import marks, sound_steps
from tests.support.commands import dist_ckpt
from tests.support.histories import NamedJob, assert_refused, checkpoint_files, plan, train
from tests.support.proxy import Proxy
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, folder_of

KEEP = {"keep_last": 2, "backup_keep_last": 2}


@pytest.fixture
def train_uncopied(disks, backup):
    """A job that reaches its backup, but ends before any checkpoint has been copied."""

    def job(*args, **options):
        with disks.failing(f"write {backup}/step-"):
            train(*args, backup_to=backup, backup_timeout=0.01, **options)
            disks.settle()

    return job


@pytest.fixture
def train_cut_off(disks, backup):
    """A job whose backup is down from start to end."""

    def job(*args, **options):
        with disks.down(backup):
            train(*args, backup_to=backup, backup_timeout=0.01, **options)
            disks.settle()

    return job


def test_a_disk_that_returns_behind_resumes_the_newer_work(run, other_disk, location, tmp_path):
    disk = tmp_path / "disk"
    train(disk, [100], "first", backup_to=location, **KEEP)
    train(other_disk, [5000, 9000], "second", backup_to=location, **KEEP)
    assert plan(disk, "--backup", location).json["step"] == 9000
    assert train(disk, [9100], "third", backup_to=location, **KEEP) == (9000, "second")
    assert sound_steps(location) == [9000, 9100]
    assert train(other_disk, backup_to=location) == (9100, "third")


def test_a_disk_with_more_generations_but_less_work_is_left_behind(run, other_disk, backup, train_uncopied, caplog):
    train(run, [100], "first", backup_to=backup, **KEEP)
    with NamedJob(run, every_steps=100, backup_to=backup, **KEEP) as idle:
        idle.resume()
        assert not idle.maybe_save(101)
    train_uncopied(run, [110], "lost", **KEEP)
    assert train(other_disk, [200, 5000, 9000], "second", backup_to=backup, **KEEP) == (100, "first")
    assert train(run, [9100], "third", backup_to=backup, **KEEP) == (9000, "second")
    assert re.search(r"step-00000110\S* is left behind", caplog.text)
    assert sound_steps(backup) == [9000, 9100]


@pytest.mark.parametrize("lost_step", [157, 200])
def test_work_that_was_left_behind_is_never_the_best(run, other_disk, backup, train_uncopied, lost_step):
    rule = {"best": Best("loss"), "keep_last": 2}
    train(run, {100: 0.9}, "first", backup_to=backup, **rule)
    train_uncopied(run, {lost_step: 0.1}, "lost", **rule)
    train(other_disk, {200: 0.5, 300: 0.4}, "second", backup_to=backup, **rule)
    assert train(run, which="best", backup_to=backup) == (300, "second")
    assert train(run, [400, 500, 600], "third", backup_to=backup, **rule) == (300, "second")
    assert train(run, which="best", backup_to=backup) == (300, "second")
    assert train(backup) == (600, "third")


def test_a_disk_that_returns_ahead_is_resumed_and_copied(run, other_disk, backup, train_uncopied):
    train(run, [100], "first", backup_to=backup)
    train_uncopied(run, [9000], "second")
    with NamedJob(other_disk, every_steps=100, backup_to=backup) as idle:  # it claims a generation, and saves nothing
        assert idle.resume() == (100, "first") and not idle.maybe_save(101)
    assert train(run, [9100], "third", backup_to=backup) == (9000, "second")
    assert sound_steps(backup) == [100, 9000, 9100]


@pytest.mark.parametrize("how", ["was down", "was left out"])
def test_work_done_without_the_backup_is_resumed_and_copied(run, backup, train_cut_off, how):
    train(run, [100], "first", backup_to=backup)
    for step in (200, 300):
        (train_cut_off if how == "was down" else train)(run, [step], "alone")
    assert committed_steps(backup) == [100]
    assert train(run, [400], "third", backup_to=backup) == (300, "alone")
    assert sound_steps(backup) == [100, 200, 300, 400]


def test_training_in_the_copy_alone_goes_on_in_the_run(run, backup):
    train(run, [100], "first", backup_to=backup)
    train(backup, [200], "in the copy")
    assert dist_ckpt("backup", run, backup, "--keep-last", 1).code == 0 and 200 in committed_steps(backup)
    assert train(run, [300], "third", backup_to=backup) == (200, "in the copy")
    assert train(backup) == (300, "third")


def test_a_backup_that_is_ahead_and_fails_during_the_restore_is_not_passed_over(run, other_disk, backup, disks):
    train(run, [100], backup_to=backup, **KEEP)
    train(other_disk, [5000, 9000], "second", backup_to=backup, **KEEP)
    with NamedJob(run, backup_to=backup, **KEEP) as job:
        with disks.down(backup), pytest.raises(StorageError, match="try again"):
            job.restore()
        assert job.resume() == (9000, "second")


def test_a_job_that_reached_its_backup_only_to_restore_is_not_undone(run, other_disk, backup, disks):
    for step in (100, 200, 300):
        train(other_disk, [step], backup_to=backup)
    with disks.down(backup):
        job = NamedJob(run, "late", backup_to=backup, backup_timeout=0.01)
    job.resume()
    with disks.down(backup):
        with job:
            job.train([400, 9000])
        disks.settle()
    assert train(run, backup_to=backup) == (9000, "late")


def test_a_job_whose_source_is_its_own_run_still_finds_the_backup_s_newer_work(run, other_disk, backup):
    train(run, [100], "first", backup_to=backup)
    train(other_disk, [9000], "second", backup_to=backup)
    assert train(run, source=run, backup_to=backup) == (9000, "second")


def test_a_checkpoint_copied_by_hand_starts_a_run_with_a_new_backup(run, other_disk, backup):
    train(other_disk, [100])
    shutil.copytree(folder_of(other_disk, 100).url, Path(run, folder_of(other_disk, 100).name))
    copied = threading.Event()
    with NamedJob(run, backup_to=backup, on_event=lambda event: event.kind == "backed_up" and copied.set()) as job:
        job.resume()
        assert copied.wait(60)
        job.train([200])
    assert sound_steps(backup) == [100, 200]


def test_the_chosen_history_s_best_reaches_a_backup_that_used_its_folder_name(run, other_disk, backup, tmp_path):
    options = {"keep_last": 1, "best": Best("loss"), "backup_keep_last": 1}
    train(run, {100: 5}, backup_to=backup, **options)
    train(other_disk, {110: 2, 120: 3}, "lost", backup_to=backup, **options)
    train(run, {110: 1, 120: 3}, "chosen", keep_last=1)
    train(run, {130: 3}, source=run, backup_to=backup, **options)
    train(run, {140: 3}, backup_to=backup, **options)
    assert train(tmp_path / "new", which="best", backup_to=backup) == (110, "chosen")


def test_a_rollback_that_the_first_release_did_not_record_is_still_copied(run, backup, monkeypatch):
    record = Line.record
    monkeypatch.setattr(Line, "record", lambda *arguments: (record(*arguments)[0], None))
    train(run, [100, 200, 300])
    assert dist_ckpt("backup", run, backup).code == 0
    train(run, [250, 350], which=200, keep_last=1)
    monkeypatch.undo()
    train(run, [450], keep_last=1)
    assert (dist_ckpt("backup", run, backup).code, train(backup)) == (0, (450, ""))


@pytest.fixture(params=["the disk is further", "the backup was down", "a job ran without it", "the copy was trained"])
def parted(request, run, other_disk, backup, train_uncopied, train_cut_off):
    """Both histories go on from step 100: "ours" to step 300 in the run, and "theirs" to step 200 in the backup."""
    train(run, [100], "first", backup_to=backup)
    if request.param == "the disk is further":
        train_uncopied(run, [300], "ours")
    if request.param == "the copy was trained":
        train(backup, [200], "theirs")
    else:
        train(other_disk, [200], "theirs", backup_to=backup)
    if request.param != "the disk is further":
        (train_cut_off if request.param == "the backup was down" else train)(run, [300], "ours")
    assert (committed_steps(run), committed_steps(backup)) == ([100, 300], [100, 200])


def test_parted_histories_are_refused_everywhere_and_nothing_is_deleted(parted, run, backup):
    before, heads = checkpoint_files(run, backup), [folder_of(run, 300).url, folder_of(backup, 200).url]
    for which in ("latest", "best"):
        with pytest.raises(DivergedError) as refusal:
            train(run, [400], which=which, backup_to=backup, keep_last=1, backup_keep_last=1)
        assert all(head in str(refusal.value) for head in heads)
    for ran in (
        plan(run, "--backup", backup),
        plan(run, "--backup", backup, "--allow-empty"),
        dist_ckpt("backup", run, backup, "--keep-last", 1),
        dist_ckpt("backup", backup, run, "--keep-last", 1),
        dist_ckpt("backup", run, backup, "--keep-last", 1, "--step", "latest"),
        dist_ckpt("backup", run, backup, "--keep-last", 1, "--follow"),
        dist_ckpt("backup", heads[0], backup, "--keep-last", 1),
    ):
        assert_refused(ran, 2, "have parted")
        assert all(head in ran.err for head in heads)
    assert checkpoint_files(run, backup) == before


@pytest.mark.parametrize("way", ["source", "resume --step"])
@pytest.mark.parametrize("chosen", [(300, "ours"), (200, "theirs")], ids=["the run", "the backup"])
def test_the_advice_for_parted_histories_works(parted, run, other_disk, backup, hand_over, chosen, way):
    step, source = chosen[0], None
    if way == "source":
        source = folder_of(run if step == 300 else backup, step).url
    else:
        assert plan(run, "--backup", backup, "--step", step).json["step"] == step
        hand_over(run, step, backup)
    assert train(run, [step + 10], "chooser", source=source, backup_to=backup) == chosen
    assert train(run, [step + 20], "next", backup_to=backup) == (step + 10, "chooser")
    hand_over(None)
    assert train(backup) == train(other_disk, backup_to=backup) == (step + 20, "next")


def test_the_backup_command_succeeds_once_parted_histories_are_settled(run, backup):
    train(run, [100], backup_to=backup)
    train(backup, [200], "theirs")
    train(run, [300], "ours")
    train(run, [210], source=folder_of(backup, 200).url, backup_to=backup)
    ran = dist_ckpt("backup", run, backup)
    assert ran.code == 0, ran.err


def test_parted_histories_can_both_be_kept_with_another_backup(parted, run, backup, tmp_path):
    assert train(run, [400], "next", backup_to=tmp_path / "second") == (300, "ours")
    assert (train(tmp_path / "second"), train(backup)) == ((400, "next"), (200, "theirs"))


def test_every_rank_is_told_of_parted_histories_and_can_then_choose(run, backup):
    train(run, [100], backup_to=backup)
    train(backup, [200], "theirs")
    train(run, [200], "ours")
    assert_refused(plan(run, "--backup", backup, "--step", 200), 2, "have parted")

    def choose(rank):
        with NamedJob(run, "chooser", backup_to=backup) as job:
            with pytest.raises(DivergedError, match="have parted"):
                job.restore()
            resumed = job.resume(source=folder_of(backup, 200).url)
            job.train([300])
        return resumed

    assert run_ranks(3, choose) == [(200, "theirs")] * 3
    assert train(run, backup_to=backup) == train(backup) == (300, "chooser")


def test_a_backup_that_comes_back_with_unseen_work_is_left_as_it_is(run, other_disk, backup, disks):
    train(run, [100], backup_to=backup)
    train(other_disk, [5000, 9000], backup_to=backup)
    before = checkpoint_files(backup)
    with disks.down(backup):
        job = NamedJob(run, backup_to=backup, backup_keep_last=1, backup_timeout=0.3)
        assert job.resume()[0] == 100
        job.train([200])
    with job:
        job.train([300, 400])
    disks.settle()
    assert any("has not seen" in event.detail for event in job.reported("backup_failed"))
    assert (committed_steps(run), checkpoint_files(backup)) == ([100, 200, 300, 400], before)
    with pytest.raises(DivergedError):
        train(run, backup_to=backup)


def test_a_rollback_by_a_job_that_missed_the_backup_at_its_start_holds(run, other_disk, backup, disks):
    train(other_disk, [1], backup_to=backup)
    train(other_disk, [900], "bad", backup_to=backup)
    with disks.down(backup):
        job = NamedJob(run, "good", backup_to=backup)
    with job:
        job.resume(1)
        job.train([50])
    assert train(run, backup_to=backup) == train(other_disk, backup_to=backup) == (50, "good")


def test_a_successor_on_another_disk_fences_the_old_job(run, other_disk, backup):
    copied = threading.Event()
    with NamedJob(run, "old", backup_to=backup, on_event=lambda e: e.kind == "backed_up" and copied.set()) as old:
        old.train([1])
        assert copied.wait(60)
        train(other_disk, [2], "new", backup_to=backup)
        with pytest.raises(FencedError):
            old.train([3])
    assert train(run, backup_to=backup) == (2, "new")


def test_a_fork_is_not_copied_over_a_live_run(run, backup):
    with NamedJob(run) as live:
        live.train([100])
        dist_ckpt("backup", run, backup)
        live.train([5000, 9000])
        for step in (110, 120):
            train(backup, [step], keep_last=1)
            assert_refused(dist_ckpt("backup", backup, run, "--keep-last", 1), 2, "have parted")
        live.train([9100])
    assert sound_steps(run) == [100, 5000, 9000, 9100]


@pytest.mark.parametrize("steps", [[], [1, 2]], ids=["a new run", "an old run"])
def test_a_link_to_the_run_is_no_backup(run, backup, steps):
    train(run, steps)
    Path(backup).symlink_to(run)
    with pytest.raises(UsageError, match="another location"):
        train(run, [3], backup_to=backup, backup_keep_last=1)
    assert_refused(dist_ckpt("backup", run, backup, "--keep-last", 1), 2, "another location")
    assert_refused(plan(run, "--backup", backup), 2, "another location")
    assert committed_steps(run) == steps


@pytest.mark.parametrize("steps", [[], [1, 2]], ids=["a new run", "an old run"])
def test_the_same_bucket_by_another_address_is_no_backup(s3_location, s3_endpoint, steps):
    train(s3_location, steps)
    spelled = s3_location.replace("s3://bucket/", "s3a://bucket//") + "/"
    with Proxy(s3_endpoint) as proxy:
        for options in (None, proxy.options):
            with pytest.raises(UsageError, match="another location"):
                train(s3_location, [3, 4], backup_to=spelled, backup_storage_options=options, backup_keep_last=1)
        if steps:
            address = f"endpoint_url={proxy.options['endpoint_url']}"
            ran = dist_ckpt("backup", s3_location, spelled, "--dst-option", address, "--keep-last", 1)
            assert_refused(ran, 2, "another location")
    assert committed_steps(s3_location) == steps


@pytest.mark.parametrize("emptied", ["a killed copy", "removed by hand", "only the backup shows it"])
def test_a_run_that_has_had_checkpoints_does_not_start_fresh(run, other_disk, backup, disks, emptied):
    train(run, [100], backup_to=backup)
    place, options = other_disk, {}
    if emptied == "a killed copy":
        with disks.failing(f"write {other_disk}/step-"):
            assert dist_ckpt("backup", backup, other_disk).code == 5
    elif emptied == "removed by hand":
        shutil.rmtree(folder_of(place := run, 100).url)
    else:
        shutil.rmtree(folder_of(backup, 100).url)
        options = {"backup_to": backup}
    for which in ("latest", None):
        with pytest.raises(CorruptCheckpointError, match="start_over"):
            train(place, [1], which=which, **options)
    ran = plan(place, "--allow-empty", *(["--backup", backup] if options else []))
    assert_refused(ran, 4, "start_over")
    assert "with torchrun" in ran.err
    assert train(place, [1], "anew", start_over=True, **options) is None
    assert train(place, **options) == (1, "anew")


def test_starting_over_in_a_killed_copy_does_not_replace_the_real_backup(run, other_disk, backup, disks):
    train(run, [100, 9000], backup_to=backup)
    with disks.failing(f"write {other_disk}/step-"):
        dist_ckpt("backup", backup, other_disk)
    train(other_disk, [1], start_over=True)
    assert dist_ckpt("backup", other_disk, backup, "--keep-last", 1).code == 2
    with pytest.raises(UsageError):
        train(other_disk, [2], backup_to=backup, backup_keep_last=1)
    assert sound_steps(backup) == [100, 9000]


def test_a_job_that_died_in_its_first_save_is_followed_by_a_fresh_start(run, backup, disks):
    with disks.failing("create .*manifest"), pytest.raises(CheckpointError):
        train(run, [1], backup_to=backup)
    assert train(run, [1], "second", backup_to=backup) is None
    assert train(backup) == (1, "second")


def test_after_a_resume_from_the_backup_no_worse_checkpoint_is_called_the_best(run, backup, tmp_path):
    options = {"backup_to": backup, "best": Best("loss"), **KEEP}
    train(run, {100: 0.1, 200: 0.5}, "first", **options)
    shutil.rmtree(run)
    train(run, {300: 0.4, 400: 0.6}, "second", **options)
    assert marks(run) == [(300, []), (400, ["latest"])]
    assert marks(backup) == [(100, ["best"]), (300, []), (400, ["latest"])]
    assert_refused(dist_ckpt("export", run, tmp_path / "best.pt", "--format", "torch", "--step", "best"), 3, "step 100")
    assert train(run, which="best", **options) == (100, "first")
    train(run, {500: 0.05}, **options)
    assert marks(run)[-1] == (500, ["latest", "best"])
