"""A full disk, a killed copy or an unreadable old manifest stops nothing for good, and backups catch up."""

import queue
import shutil
import threading
from pathlib import Path

import pytest

from dist_ckpt import Best, StorageError
from tests.frozen.listing import marks, sound_steps
from tests.support.commands import dist_ckpt
from tests.support.disks import ALWAYS, refuse, used
from tests.support.histories import NamedJob, train
from tests.support.proxy import Proxy
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, flip_byte, folder_of

SIZE = 100_000  # floats, beside which the small files do not count
CHECKPOINT = 4 * SIZE
SHARD = "rank-00000-000.safetensors"


@pytest.mark.parametrize("keep_last", [1, 2])
@pytest.mark.parametrize("event", ["a restart", "a fallback", "a rollback", "a killed save"])
def test_room_for_one_more_than_keep_last_is_enough(run, disks, event, keep_last):
    disks.room[run] = (keep_last + 1.5) * CHECKPOINT
    options, goes_back = {"keep_last": keep_last, "size": SIZE}, event in ("a fallback", "a rollback")
    train(run, [1, 2, 3, 4], **options)
    train(run, [5], size=SIZE, keep_last=2 if goes_back else keep_last)  # there must be a step to go back to
    if event == "a fallback":
        shard = Path(folder_of(run, 5).url, SHARD)
        shard.write_bytes(shard.read_bytes()[:-4] + b"lost")
    if event == "a killed save":
        with disks.failing("create .*manifest|delete .*step-"), pytest.raises(StorageError):
            train(run, [6], **options)
    assert train(run, [6], which=4 if event == "a rollback" else "latest", **options)[0] == (4 if goes_back else 5)
    train(run, [7, 8], **options)
    assert sound_steps(run) == [7, 8][-keep_last:]


def test_three_ranks_recover_from_a_full_disk_after_a_rollback(run, disks):
    disks.room[run] = 3.5 * CHECKPOINT
    train(run, [1, 2, 3], keep_last=2, size=SIZE)
    run_ranks(3, lambda rank: train(run, [3, 4, 5], which=2, keep_last=2, size=SIZE))
    assert sound_steps(run) == [4, 5]


def test_a_save_that_cannot_fit_deletes_nothing_that_is_kept(run, disks):
    disks.room[run] = 2.5 * CHECKPOINT
    with NamedJob(run, keep_last=2, size=SIZE) as job:
        job.train([1, 2])
        with pytest.raises(StorageError, match="No space"):
            job.train([3])
        assert sound_steps(run) == [1, 2]
        disks.room.clear()
        job.train([4])
    assert sound_steps(run) == [2, 4]


@pytest.mark.parametrize("who", ["job", "prune"])
def test_a_disk_without_one_free_byte_is_freed(run, disks, who):
    train(run, [1, 2, 3], size=SIZE)
    with disks.failing("create .*manifest|delete .*step-"), pytest.raises(StorageError):
        train(run, [4], size=SIZE)
    disks.room[run] = used(run) - (who == "prune")  # for prune, not even an empty file fits
    if who == "prune":
        assert dist_ckpt("prune", run, "--keep-last", 1).code == 0
        assert committed_steps(run) == [3]
    assert train(run, [4], keep_last=1, size=SIZE)[0] == 3
    assert marks(run) == [(4, ["latest"])]


@pytest.mark.parametrize("who", ["job", "command"])
def test_a_killed_copy_does_not_fill_the_backup_for_good(run, backup, disks, who):
    disks.room[backup] = 2.5 * CHECKPOINT
    options = {"size": SIZE, "keep_last": 1}
    backed_up = {"backup_to": backup, "backup_keep_last": 1, **options}
    train(run, [1], **backed_up)
    with disks.failing(f"(create|delete) {backup}/(step-|pins)"):  # its files and its hold stay, as after a kill
        train(run, [2], backup_timeout=0.2, **backed_up)
        disks.settle()
    assert marks(backup) == [(1, ["latest"]), (2, ["incomplete"])]
    train(run, [3], **options)
    if who == "job":
        train(run, [4], backup_timeout=5, **backed_up)
    else:
        assert dist_ckpt("backup", run, backup, "--keep-last", 1).code == 0
    assert marks(backup) == [(4 if who == "job" else 3, ["latest"])]


def test_an_archived_manifest_in_the_run_stops_neither_list_nor_retention(s3_location, s3_endpoint, backup):
    keep = {"keep_last": 1, "keep_every": 10}
    train(s3_location, [10, 11], **keep)
    with Proxy(s3_endpoint) as proxy:
        proxy.add(403, "GET [^?]*step-00000010[^?]*$", ALWAYS)
        address = ["--storage-option", f"endpoint_url={proxy.options['endpoint_url']}"]
        assert train(s3_location, [12, 13], storage_options=proxy.options, **keep)[0] == 11
        listed = dist_ckpt("list", s3_location, "--json", *address).json["checkpoints"]
        assert [(row["step"], row["marks"]) for row in listed] == [(10, ["unreadable"]), (13, ["latest"])]
        assert dist_ckpt("prune", s3_location, "--keep-last", 1, *address).code == 0
        assert dist_ckpt("backup", s3_location, backup, *address).code == 5
    assert (sound_steps(s3_location), sound_steps(backup)) == ([10, 13], [13])


@pytest.mark.parametrize("archived", ["00000001", "0000000[12]"], ids=["an old one", "all"])
def test_archived_manifests_in_the_backup_stop_no_copy_and_no_restore(run, backup, disks, archived):
    train(run, [1, 2], backup_to=backup)
    with disks.failing(f"(read|fetch) {backup}/step-{archived}"):
        assert train(run, [3], backup_to=backup, backup_timeout=5)[0] == 2
        train(run, [4])
        assert dist_ckpt("backup", run, backup).code == 0
    assert sound_steps(backup) == [1, 2, 3, 4]


def test_an_archived_manifest_in_the_run_does_not_hold_up_the_end_of_a_job(run, backup, disks):
    train(run, [1, 2])
    with disks.failing(f"read {run}/step-00000001") as rule:
        train(run, [3], backup_to=backup, backup_timeout=2)
    assert sound_steps(backup) == [2, 3]
    assert rule.hits <= 8  # trying until backup_timeout would read it again and again


@pytest.mark.parametrize("size", [1, 3])
def test_a_job_that_saves_nothing_catches_the_backup_up(run, backup, size):
    train(run, [100], backup_to=backup)
    train(run, [200, 300])

    def finished(rank):
        with NamedJob(run, backup_to=backup) as job:
            job.milestone("final", job.resume()[0], [0], list)

    run_ranks(size, finished)
    assert sound_steps(backup) == [100, 200, 300]
    assert len(list(Path(backup).glob("milestones/final-*/milestone.json"))) == 1


def test_a_lost_backup_is_filled_again(run, backup):
    train(run, [1, 2], backup_to=backup)
    shutil.rmtree(backup)
    train(run, backup_to=backup)
    assert sound_steps(backup) == [1, 2]


def test_with_the_newest_damaged_the_one_before_is_copied(run, backup):
    train(run, [1, 2, 3])
    flip_byte(folder_of(run, 3), SHARD)
    assert train(run, backup_to=backup, backup_keep_last=1)[0] == 2
    assert sound_steps(backup) == [2]


@pytest.mark.parametrize("call", ["write", "create", "fetch"])
def test_the_last_copy_is_tried_again(run, backup, disks, call):
    rule = disks.add(f"{call} {backup}/step-", refuse, 3)
    train(run, [1], backup_to=backup)
    assert (rule.hits, sound_steps(backup)) == (3, [1])


def test_the_last_copy_is_given_up_with_a_warning_after_backup_timeout(run, backup, disks, caplog):
    with disks.failing(f"write {backup}/step-"):
        train(run, [1], backup_to=backup, backup_timeout=0.2)
        disks.settle()
    assert "Step 1 is committed" in caplog.text and "not in the backup" in caplog.text


def test_a_backup_that_was_down_at_the_start_is_caught_up_and_pruned(run, backup, disks):
    train(run, [1], backup_to=backup)
    failed = threading.Event()
    with disks.down(backup):
        job = NamedJob(
            run, backup_to=backup, backup_keep_last=2, on_event=lambda e: e.kind == "backup_failed" and failed.set()
        )
        job.resume()
        job.train([2, 3])
        assert failed.wait(60)
    job.close()
    assert sound_steps(backup) == [2, 3]


class CopyingJob(NamedJob):
    """Each save waits for its copy."""

    def __init__(self, location, **options):
        self._copies = queue.SimpleQueue()
        super().__init__(location, on_event=lambda e: e.kind == "backed_up" and self._copies.put(e.step), **options)

    def train(self, steps):
        for step, loss in steps.items():
            super().train({step: loss})
            while self._copies.get(timeout=60) != step:
                pass


def test_a_backup_that_is_emptied_during_a_job_is_filled_again(run, backup):
    with CopyingJob(run, best=Best("loss"), keep_last=1, backup_to=backup, backup_keep_last=1) as job:
        job.train({1: 1, 2: 5})
        shutil.rmtree(backup, ignore_errors=True)
        job.train({3: 5})
    assert sound_steps(backup) == [1, 3]


def test_a_checkpoint_that_a_rollback_makes_the_best_again_is_copied_again(run, backup):
    with CopyingJob(run, best=Best("loss"), backup_to=backup, backup_keep_last=1) as job:
        job.train({1: 5, 2: 1, 3: 9})
        job.resume(1)
        job.train({2: 9})
    assert sound_steps(backup) == [1, 2]


def test_a_backup_that_cannot_keep_up_still_gets_the_best_and_the_milestones(run, backup, disks):
    copying, may_finish, seen = threading.Semaphore(0), threading.Semaphore(0), []

    def slowly(call):
        copying.release()
        may_finish.acquire(timeout=60)
        return call()

    rule = disks.add(f"create {backup}/step-", slowly, ALWAYS)
    with NamedJob(run, best=Best("loss"), backup_to=backup) as job:
        job.train({1: 5})
        job.milestone("eval", 1, [0], list)
        for step in (2, 4, 6, 8):
            assert copying.acquire(timeout=60)
            seen = committed_steps(backup), Path(backup, "milestones").exists()
            job.train({step: 1 if step == 2 else 5, step + 1: 5})
            may_finish.release()
        rule.times = 0
        may_finish.release()
    assert seen == ([1, 2, 3], True)


def test_archived_files_of_an_old_checkpoint_do_not_stop_the_other_copies(run, backup, disks):
    train(run, [1, 2, 3, 4])
    with disks.failing(f"fetch {run}/step-0000000[23]"):
        ran = dist_ckpt("backup", run, backup)
    assert (ran.code, sound_steps(backup)) == (5, [1, 4])
