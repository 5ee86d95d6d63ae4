"""Checkpoints that reach a place after a later job has taken it over."""

import shutil
from pathlib import Path

from tests.support.commands import dist_ckpt
from tests.support.disks import after
from tests.support.histories import NamedJob, train
from tests.support.runs import committed_steps, folder_of

SIZE = 100_000  # floats, beside which the small files do not count


def copy_by_hand(source, step, target):
    folder = folder_of(source, step)
    shutil.copytree(folder.url, Path(target, folder.name))


def test_a_job_does_not_supersede_further_work_that_is_copied_in_late(run, other_disk, backup, disks):
    train(run, [100, 9000])
    dist_ckpt("backup", run, backup, "--step", 100)
    disks.add("write .*/backup/step-00000200", after(lambda: copy_by_hand(run, 9000, backup)))
    with NamedJob(other_disk, backup_to=backup, backup_timeout=1) as job:
        job.resume()
        job.train([200])
    assert committed_steps(backup) == [100, 9000]
    assert "have parted" in job.reported("backup_failed")[0].detail


def test_a_late_copy_that_was_left_behind_does_not_keep_a_backup_full(run, other_disk, backup, disks):
    options = {"backup_to": backup, "backup_keep_last": 1, "size": SIZE, "backup_timeout": 2}
    train(run, [100, 150], size=SIZE)
    dist_ckpt("backup", run, backup, "--step", 100)
    train(other_disk, [200], **options)
    copy_by_hand(run, 150, backup)
    disks.room[backup] = 2.5 * 4 * SIZE
    assert train(run, [300], **options)[0] == 200
    assert committed_steps(backup) == [300]


def test_a_checkpoint_of_another_run_is_not_backed_up(run, other_disk, backup):
    train(other_disk, [1])
    train(run, [5])
    train(run, [6])
    copy_by_hand(other_disk, 1, run)
    train(run, [7], backup_to=backup)
    assert committed_steps(backup) == [5, 6, 7]


def test_two_first_jobs_that_overlap_make_one_run(run, other_disk, disks):
    train(other_disk, [5])
    Path(run, "fence").mkdir(parents=True)
    Path(run, "fence", "000001").touch()  # the first job's claim is still on its way
    disks.add("write .*/run/fence/000002", after(lambda: shutil.copytree(other_disk, run, dirs_exist_ok=True)))
    train(run, [1, 2], keep_last=1)
    assert committed_steps(run) == [2]
