"""A backup clones within its own store, and reads back whatever it clones."""

import queue
from unittest import mock

import pytest
import torch

from dist_ckpt import Checkpointer
from dist_ckpt.storage.s3.store import S3Store
from tests.incremental.support import KIB, Job, disk_bytes, files_of, groups, rot
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.runs import flip_byte, folder_of


def save_and_await_copies(rank, run, backup, options):
    copied, state = queue.SimpleQueue(), {"base": torch.arange(256.0 * KIB), "other": torch.ones(250 * KIB)}

    def note(event):
        if event.kind == "backed_up":
            copied.put(event)

    with Checkpointer(run, state, incremental=True, backup_to=backup, on_event=note, **options) as ckpt:
        for step in range(1, 7):
            ckpt.save(step)
            if rank == 0:
                copied.get(timeout=60)


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        (3, {}, [[1, 3, 5], [2, 4, 6]]),
        (1, {"keep_last": 1, "backup_keep_last": 2}, [[5], [6]]),
        (1, {"backup_keep_last": 9, "backup_keep_every": 5}, [[1, 3], [2, 4, 6], [5]]),
    ],
)
def test_a_jobs_backup_alternates_by_its_own_rules(run, backup, size, options, expected):
    run_ranks(size, save_and_await_copies, run, backup, options)
    assert groups(backup) == expected
    assert disk_bytes(backup) < (len(expected) + 0.4) * 506 * 4 * KIB
    assert dist_ckpt("verify", backup, "--all").code == 0


def test_a_backup_that_gets_every_other_checkpoint_still_alternates(run, backup):
    with Job(run, keep_last=1) as job:
        for step in range(2, 10, 2):
            job.save(step - 1, step)
            assert dist_ckpt("backup", run, backup).code == 0
    assert groups(backup) == [[2, 6], [4, 8]]


def test_the_command_makes_two_copies_of_any_number_of_checkpoints(run, backup):
    with Job(run) as job:
        for steps in (range(1, 6), range(6, 10)):
            job.save(*steps)
            assert dist_ckpt("backup", run, backup).code == 0
            assert len(groups(backup)) == 2 and not any({steps[-1], steps[-2]} <= set(one) for one in groups(backup))
    assert [job.check(step, backup) for step in job.saved] == list(job.saved)


def test_the_command_uploads_what_changed_and_hands_no_damage_on(run, s3_location):
    with Job(run) as job:
        job.save(1)
        dist_ckpt("backup", run, s3_location)
        job.save(2, 3)
        with mock.patch.object(S3Store, "write", autospec=True, side_effect=S3Store.write) as write:
            dist_ckpt("backup", run, s3_location)
        assert sum(call.args[3] for call in write.call_args_list) < 2 * 60_000
        flip_byte(folder_of(s3_location, 3), files_of(run, 3)[0].name)
        job.save(4)
        assert dist_ckpt("backup", run, s3_location).code == 0
    assert job.check(4, s3_location) == 4


@pytest.mark.parametrize("victim", [5, 6])
@pytest.mark.parametrize("keep_last", [1, None])
def test_recheck_mends_every_link(run, backup, keep_last, victim):
    """With keep_last=1 the source no longer has most of the damaged checkpoints."""
    with Job(run, keep_last=keep_last) as job:
        for step in range(1, 7):
            job.save(step)
            dist_ckpt("backup", run, backup)
    rot(files_of(backup, victim)[0])
    assert dist_ckpt("verify", backup, "--all").code != 0
    mended = dist_ckpt("backup", run, backup, "--recheck", "--json")
    assert mended.code == 0 and sorted(one["step"] for one in mended.json["copied"]) == [victim - 4, victim - 2, victim]
    assert [job.check(step, backup) for step in job.saved] == list(job.saved)
    assert len(groups(backup)) <= 3 and not any({5, 6} <= set(group) for group in groups(backup))
