"""One odd answer from a store, or a race with another party, costs no checkpoint."""

import contextlib
import errno
import os
import stat
from pathlib import Path

import pytest

from dist_ckpt import Best, Checkpointer, FencedError, StorageError
from dist_ckpt.storage.local import LocalStore
from tests.frozen.listing import marks, sound_steps
from tests.support.commands import dist_ckpt
from tests.support.disks import after, cut_short, deny_existence, refuse
from tests.support.histories import NamedJob, train
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, flip_byte, folder_of
from tests.support.training import Trainer

RULE = {"keep_last": 1, "best": Best("loss")}
ODD_ANSWERS = pytest.mark.parametrize("odd", [cut_short, deny_existence])


@ODD_ANSWERS
@pytest.mark.parametrize("who", ["job", "prune"])
def test_one_odd_read_deletes_neither_the_best_nor_a_kept_multiple(run, disks, who, odd):
    train(run, {900: 0.1, 1000: 0.7, 1100: 0.5}, best=Best("loss"))
    rules = [disks.add(f"read .*{step:08d}.*manifest", odd) for step in (900, 1000)]
    if who == "job":
        train(run, {1200: 0.6}, keep_every=1000, **RULE)
    else:
        assert dist_ckpt("prune", run, "--keep-last", 1, "--keep-every", 1000).code == 0
    assert [rule.hits for rule in rules] == [1, 1]
    assert sound_steps(run) == [900, 1000, 1200 if who == "job" else 1100]


@ODD_ANSWERS
@pytest.mark.parametrize("file", ["manifest.json", "rank-00000.json"])
@pytest.mark.parametrize("steps", [[9000], [2000, 9000]], ids=["the only one", "the newest"])
def test_one_odd_read_gives_neither_an_older_step_nor_a_fresh_start(run, disks, steps, file, odd):
    train(run, steps)
    rule = disks.add(f"read .*00009000.*{file}", odd)
    assert (train(run)[0], rule.hits) == (9000, 1)


@pytest.mark.parametrize("odd", [deny_existence, lambda call: call() - 1], ids=["absent", "short"])
def test_one_odd_read_of_a_shard_is_no_damage(run, disks, odd):
    train(run, [2000, 9000])
    rule = disks.add("fetch .*00009000.*safetensors", odd)
    assert (train(run)[0], rule.hits) == (9000, 1)


def test_a_manifest_that_is_listed_but_cannot_be_found_is_an_error(run, disks):
    train(run, [2000, 9000])
    rule = disks.add("read .*00009000.*manifest", deny_existence, 1000)
    with pytest.raises(StorageError, match="lists it"):
        train(run, [2100], keep_last=1)
    rule.times = 0
    assert sound_steps(run) == [2000, 9000]


def test_a_flipped_version_digit_is_damage_and_falls_back(run):
    train(run, [1, 2])
    manifest = Path(folder_of(run, 2).url, "manifest.json")
    manifest.write_bytes(manifest.read_bytes().replace(b'"version":1', b'"version":3', 1))
    assert "damaged" in marks(run)[1][1]
    with NamedJob(run) as job:
        assert job.resume()[0] == 1
    assert ["Upgrade" in event.detail for event in job.reported("skipped")] == [False]


def test_a_failed_flush_of_the_manifest_fails_the_save_and_deletes_nothing(run, monkeypatch):
    fsync, failed = os.fsync, []

    def fail_once(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode) and "manifest.json" in os.listdir(fd) and not failed:
            failed.append(fd)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(fd)

    with NamedJob(run, keep_last=1) as job:
        job.train([1])
        monkeypatch.setattr(os, "fsync", fail_once)
        with pytest.raises(StorageError, match="Input/output"):
            job.train([2])
        assert 1 in committed_steps(run)
        job.train([3])
    assert sound_steps(run) == [3]


def test_a_manifest_that_lands_after_its_files_were_swept_displaces_nothing(run, disks):
    late = []
    with NamedJob(run, **RULE) as job:
        job.train({1: 0.5})
        disks.add("create .*00000002.*manifest", lambda call: refuse(late.append(call)))
        with pytest.raises(StorageError):
            job.train({2: 0.4})
        job.train({3: 0.9})
        late[0]()
        job.train({4: 0.9})
        assert job.resume("best")[0] == 1
    train(run, {5: 0.9}, **RULE)
    assert sound_steps(run) == [1, 5]


@pytest.mark.parametrize("file", ["rank-00001.json", "rank-00002-000.safetensors"])
def test_a_copy_is_published_only_when_the_files_of_every_rank_are_sound(run, backup, disks, file):
    def damage(call):
        call()
        (folder,) = Path(backup).glob("step-00000002-*")
        flip_byte(LocalStore(str(folder), 60), file, -5)

    def job(rank):
        rule = disks.add(f"write {backup}/step-00000002.*{file}", damage, 1 if rank else 0)
        with Checkpointer(run, Trainer("fsdp").state, backup_to=backup, backup_keep_last=1) as ckpt:
            ckpt.save(1)
            ckpt.save(2)
        return rule.hits

    assert sum(run_ranks(3, job)) == 1
    assert sound_steps(backup) == [2]


def test_a_sweep_of_a_killed_copy_that_is_finished_meanwhile_does_not_empty_the_backup(run, backup, disks):
    train(run, [1], backup_to=backup)
    train(run, [2])
    train(run, [3])
    with disks.failing(f"create {backup}/step-"):
        for step in (3, 2):
            assert dist_ckpt("backup", run, backup, "--step", step).code == 5
    copy = after(lambda: dist_ckpt("backup", run, backup, "--step", 2, "--keep-last", 1))
    rule = disks.add(f"delete {backup}/step-00000002.*safetensors", copy)
    assert (dist_ckpt("prune", backup).code, rule.hits) == (0, 1)
    assert sound_steps(backup) in ([1], [2], [1, 2])


@pytest.mark.parametrize("last_loss, best", [(0.2, 210), (0.4, 100)])
def test_a_takeover_keeps_the_best_though_the_old_job_saves_once_more(run, last_loss, best):
    with NamedJob(run, "old", **RULE) as old:
        old.train({100: 0.3, 200: 0.5})
        with NamedJob(run, "new", **RULE) as new:
            new.resume()
            old.train({210: last_loss})
            new.train({300: 0.6, 400: 0.7})
        with pytest.raises(FencedError):
            old.train({220: 0.1})
    train(run, {500: 0.8}, **RULE)
    assert (train(run, which="best"), sound_steps(run)) == ((best, "old"), [best, 500])


def test_a_takeover_keeps_the_best_of_a_job_that_resumed_from_an_earlier_step(run, disks):
    jobs = {}

    def start(name):
        jobs[name] = stack.enter_context(NamedJob(run, name, **RULE))
        jobs[name].resume()

    with contextlib.ExitStack() as stack:
        start("old")
        jobs["old"].train({100: 0.3})
        start("early")
        jobs["old"].train({200: 0.5})
        disks.add("write .*00000110.*rank-00000.json", after(lambda: start("new")))
        jobs["early"].train({110: 0.1})
        jobs["new"].train({300: 0.6, 400: 0.7})
    assert train(run, which="best") == (110, "early")


@pytest.mark.parametrize("moment", ["read .*00000020.*manifest", "(read|write) .*00000020.*(rank|pins)|write .*pins"])
@pytest.mark.parametrize("command", ["pin", "export", "backup"])
def test_a_command_on_the_latest_follows_a_job_that_overtakes_it(run, backup, tmp_path, disks, command, moment):
    words = {"pin": [], "export": [tmp_path / "state.pt", "--format", "torch"], "backup": [backup]}[command]
    with NamedJob(run, keep_last=1, keep_every=7) as job:
        job.train([7, 20])
        rule = disks.add(moment, after(lambda: job.train([30])))
        ran = dist_ckpt(command, run, *words, "--step", "latest", "--json")
    assert (ran.code, rule.hits) == (0, 1), ran
    assert "step-00000030" in ran.out


@pytest.mark.parametrize("moment", ["fetch .*00000003", "write .*deleting", "delete .*manifest", "delete .*rank"])
def test_prune_beside_a_job_that_deletes_the_same_checkpoints(run, disks, moment):
    train(run, [1, 2, 3])
    with NamedJob(run, keep_last=1) as job:
        job.resume()
        rule = disks.add(moment, after(lambda: job.train([4])))
        ran = dist_ckpt("prune", run, "--keep-last", 1)
    assert (ran.code, rule.hits, sound_steps(run)) == (0, 1, [4]), ran
