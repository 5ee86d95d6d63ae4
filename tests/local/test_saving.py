"""When local saves are made, what they leave on each node, and what happens when they cannot be made."""

import contextlib
import os
import re
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from dist_ckpt import Checkpointer, Preempted, StorageError, UsageError
from dist_ckpt.protocol import job as job_module
from dist_ckpt.protocol.local import tier
from dist_ckpt.transfer import host
from tests.local.support import NodeJob, Warnings, flip, weights_at
from tests.support.disks import ALWAYS
from tests.support.ranks import Died
from tests.support.runs import committed_steps


def hold_uploads(disks, run):
    """Returns the event that lets them go on."""
    released = threading.Event()
    disks.add(f"write {run}/step-.*safetensors", lambda call: released.wait(60) and call(), ALWAYS)
    return released


def test_the_two_schedules(run, local_dir):
    with NodeJob(run, local_dir, every_steps=5, local_every_steps=3) as job:
        started = [step for step in range(1, 11) if job.take_step() or job.maybe_save(step)]
        job.wait()
        assert started == job.steps_of("committed") == [5, 10]
        assert job.steps_of("committed_locally") == [3, 5, 6, 9, 10]
        job.save(11)
        assert job.steps_of("committed_locally")[-1] == 11
    assert committed_steps(run) == [5, 10, 11]


def test_each_node_holds_two_checkpoints_of_its_own_ranks_and_of_its_peer_s(cluster):
    cluster.train("aabc", 7)
    ranks = {node: [int(path.stem[5:]) for path in cluster.files(node, "rank-*.json", 7)] for node in "abc"}
    assert ranks == {"a": [0, 1, 3], "b": [0, 1, 2], "c": [2, 3]}
    assert [cluster.steps(node) for node in "abc"] == [[6, 7]] * 3


def test_two_nodes_may_name_one_folder(cluster):
    def work(_):
        with Warnings() as warnings, NodeJob(cluster.location, cluster.folder / "a", local_every_steps=1) as job:
            job.resume()
            return job.train(job.step + 3).step, warnings.text

    assert [cluster.run("abc", work) for _ in range(2)] == [[(3, "")] * 3, [(6, "")] * 3]


def test_an_upload_in_flight_holds_up_no_local_save(cluster, disks):
    released = hold_uploads(disks, cluster.location)

    def work(local_dir):
        with NodeJob(cluster.location, local_dir, every_steps=10, local_every_steps=1, incremental=True) as job:
            job.train(15)
            during = job.steps_of("committed"), job.steps_of("committed_locally")[:14]
            released.set()
            job.train(21)
        return during

    assert cluster.run("abc", work) == [([], list(range(1, 15)))] * 3
    assert cluster.restore("xy", which=10)[0] == (10, "location")  # which also checks its weights
    assert cluster.restore("xy")[0] == (20, "location")
    assert cluster.restore("bc")[0] == (21, "local")


def test_without_room_for_a_second_snapshot_local_saves_wait_for_the_upload_to_end(cluster, disks):
    released, size = hold_uploads(disks, cluster.location), 2**19

    def work(local_dir):
        options = {"size": size, "every_steps": 5, "local_every_steps": 1}
        with Warnings() as warnings, NodeJob(cluster.location, local_dir, **options) as job:
            job.train(5)
            if dist.get_rank() == 1:
                host.spare_host_bytes = lambda: 2**20  # with the 4 MiB that it holds, too little for two copies
            job.train(7)
            released.set()
            job.wait()
            job.train(9)
        return job.steps_of("local_failed"), job.steps_of("committed_locally"), warnings.text

    (failed, committed, text), other = cluster.run("ab", work)
    assert (failed, committed) == other[:2] == ([6, 7], [1, 2, 3, 4, 5, 8, 9])
    assert text.count("too little free host memory for a second copy") == 1


def test_without_room_for_any_snapshot_training_waits(run, local_dir, monkeypatch):
    monkeypatch.setattr(host, "spare_host_bytes", lambda: 0)
    with NodeJob(run, local_dir, every_steps=2, local_every_steps=1) as job:
        for step in range(1, 4):
            assert job.train(step).steps_of("committed_locally")[-1] == step
    with NodeJob(run, local_dir) as job:
        assert job.resume().step == 3 and torch.equal(job.state["weights"], weights_at(3))


@pytest.mark.parametrize("trouble", ["full", "in the way", "the copy fails", "the manifest fails"])
def test_a_bad_local_folder_is_one_warning_and_the_location_goes_on(cluster, disks, trouble):
    if trouble == "full":
        disks.room[str(cluster.folder / "b")] = 100
    elif trouble == "in the way":
        cluster.folder.mkdir()
        (cluster.folder / "b").write_text("a file")
    name = {"the copy fails": "rank-00000-000", "the manifest fails": "manifest"}.get(trouble, "nothing")
    with disks.failing(f"write .*/nodes/b/.*{name}"):
        _, warnings = cluster.train("abc", 9)
    assert warnings.count("was not saved on the nodes") == 1 and "On rank 1" in warnings
    assert committed_steps(cluster.location) == [4, 8]
    assert cluster.files("a") == cluster.files("c") == []
    assert cluster.restore("abc")[0] == (8, "location")


def test_a_failure_keeps_the_last_local_commit_and_saves_go_on_after_it(cluster, disks):
    with disks.failing("write .*/nodes/b/.*step-0000000[236]"):
        _, warnings = cluster.train("ab", 6, every_steps=100)
    assert warnings.count("was not saved on the nodes") == 2
    assert cluster.restore("b")[0] == (5, "local")


def test_a_folder_that_is_deleted_during_the_job_is_made_again(cluster):
    def work(local_dir):
        with NodeJob(cluster.location, local_dir, local_every_steps=1) as job:
            job.train(2).wait()
            cluster.lose(local_dir.name)
            return job.train(3)

    cluster.run("ab", lambda local_dir: work(local_dir).step)
    assert cluster.restore("a")[0] == (3, "local")


def test_a_file_that_its_disk_has_damaged_is_not_committed(cluster, disks):
    def write_badly(call):
        call()
        flip(cluster.files("a", "rank-00000-000.safetensors", 2)[0])

    disks.add("write .*/nodes/a/.*step-00000002.*rank-00000-000", write_badly)
    _, warnings = cluster.train("ab", 2)
    assert "came from rank 0 and does not match its checksums" in warnings
    assert cluster.restore("b") == ((1, "local"), "")


def test_a_disk_that_fails_slowly_is_left_alone_for_a_while(run, local_dir, disks, monkeypatch):
    monkeypatch.setattr(tier, "_SLOW_FAILURE_SECONDS", 0)
    monkeypatch.setattr(tier, "_REST_PER_SECOND_LOST", 1e9)
    with disks.down(local_dir), NodeJob(run, local_dir, every_steps=4, local_every_steps=1) as job:
        job.train(8)
    assert (job.steps_of("local_failed"), job.steps_of("committed")) == ([1], [4, 8])


def test_preemption_reaches_the_nodes_while_an_upload_is_stuck(cluster, disks):
    hold_uploads(disks, cluster.location)

    def work(local_dir):
        with NodeJob(cluster.location, local_dir, every_steps=2, local_every_steps=100) as job:
            job.train(2)
            os.kill(os.getpid(), signal.SIGTERM)

            def lose_the_node():
                while 3 not in job.steps_of("committed_locally"):
                    threading.Event().wait(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

            threading.Thread(target=lose_the_node, daemon=True).start()
            job.train(3)

    assert Died(-signal.SIGKILL) in cluster.run("ab", work, may_die=True)
    assert committed_steps(cluster.location) == []
    assert cluster.restore("b")[0] == (3, "local")


@pytest.mark.parametrize("stuck_step", [1, 2, 3], ids=["alone", "beside an upload", "from the second snapshot"])
def test_a_disk_that_hangs_does_not_hold_up_a_preemption(cluster, disks, monkeypatch, stuck_step):
    monkeypatch.setattr(job_module, "_STUCK_SECONDS", 0.5)
    released = threading.Event()
    disks.add(f"write .*/nodes/b/.*step-0000000{stuck_step}", lambda call: released.wait(50) and call(), ALWAYS)

    def work(local_dir):
        with NodeJob(cluster.location, local_dir, every_steps=2, local_every_steps=1) as job:
            job.train(stuck_step)
            os.kill(os.getpid(), signal.SIGTERM)
            with pytest.raises(Preempted):
                job.train(stuck_step + 1)
            assert stuck_step not in job.steps_of("committed_locally") + job.steps_of("local_failed")
            released.set()

    cluster.run("ab", work)
    assert cluster.restore("ab")[0] == (stuck_step + 1, "location")
    assert cluster.restore("ab", which=stuck_step)[0][0] == stuck_step  # and it has that step's weights


def test_a_preemption_that_the_location_refuses_still_reaches_the_nodes(run, local_dir, disks):
    disks.add(f"write {re.escape(str(local_dir))}", lambda call: threading.Event().wait(0.3) or call())
    with disks.failing(f"write {run}/step"), pytest.raises(StorageError), NodeJob(run, local_dir, every_steps=9) as job:
        os.kill(os.getpid(), signal.SIGTERM)
        job.train(1)
    assert job.steps_of("committed_locally") == [1]


def test_a_blocking_save_that_fails_is_not_on_the_nodes_either(run, local_dir, disks):
    with NodeJob(run, local_dir, local_every_steps=1) as job:
        job.train(1).take_step()
        with disks.failing(f"write {run}/step"), pytest.raises(StorageError):
            job.save(2)
    assert job.steps_of("committed_locally") == [1]


@pytest.mark.parametrize("schedule", [{"every_steps": 4}, {"every_seconds": 1e6}], ids=str)
def test_an_upload_that_was_cut_off_is_made_up_for(run, local_dir, disks, schedule, caplog):
    first = NodeJob(run, local_dir, local_every_steps=1, **schedule)
    with disks.failing(f"write {run}/step"), contextlib.suppress(StorageError), first:
        first.train(4)
    with NodeJob(run, local_dir, **schedule) as job:
        assert job.resume().step == 4
    assert "Step 4 came from the nodes, and nothing has been saved" in caplog.text
    for last in (6, 7):
        with NodeJob(run, local_dir, local_every_steps=1, **schedule) as job:
            job.resume()
            job.train(last)
    assert committed_steps(run) == [5]


def test_preemption_means_the_location_even_with_only_a_local_schedule(run, local_dir):
    with pytest.raises(Preempted), NodeJob(run, local_dir, local_every_steps=5) as job:
        os.kill(os.getpid(), signal.SIGTERM)
        job.train(1)
    assert job.steps_of("committed") == job.steps_of("committed_locally") == committed_steps(run) == [1]


def test_local_dir_as_people_type_it(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for number, typed in enumerate(["~/é [1]/", f"file://{tmp_path}/é%20[1]", "é [1]", tmp_path / "é [1]"]):
        with NodeJob(run, typed, local_every_steps=1) as job:
            job.resume()
            assert job.step == number
            job.train(number + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_every_steps": 1}, "needs local_dir"),
        ({"local_dir": "s3://bucket/x"}, "folder on each node"),
        ({"local_dir": ""}, "folder on each node"),
        ({"local_dir": 3}, "folder on each node"),
        ({"local_dir": "x", "local_every_steps": 0}, "local_every_steps"),
        ({"local_dir": "x", "local_every_steps": 1.5}, "local_every_steps"),
    ],
)
def test_bad_options(run, options, message):
    with pytest.raises(UsageError, match=message):
        Checkpointer(run, {"weights": torch.zeros(1)}, **options)


def test_all_ranks_must_have_a_local_dir_or_none(cluster):
    def work(local_dir):
        with pytest.raises(UsageError, match="a local_dir"):
            NodeJob(cluster.location, local_dir if dist.get_rank() else None)

    cluster.run("ab", work)


def test_old_files_are_written_over_unless_someone_else_has_them(run, local_dir, tmp_path):
    def shard(step):
        return next(local_dir.glob(f"*/step-{step:08d}-*/*.safetensors"))

    with NodeJob(run, local_dir, size=300_000, local_every_steps=1) as job:
        job.train(2).wait()
        shard(1).chmod(0o640)  # a mark that only the very same file has
        shard(1).with_name("rank-00007-000.safetensors").write_text("of a larger job")
        with shard(2).open("rb") as held:
            before = shard(2).read_bytes()
            job.train(4).wait()
            assert held.read() == before
        assert shard(3).stat().st_mode & 0o777 == 0o640 and len(list(shard(3).parent.iterdir())) == 3
        (tmp_path / "link").hardlink_to(shard(3))
        before = shard(3).read_bytes()
        job.train(5).wait()
        assert (tmp_path / "link").read_bytes() == before
        shard(4).write_bytes(bytes(10**7))
        job.train(6)
    with NodeJob(run, local_dir, size=300_000) as job:
        assert job.resume().step == 6 and torch.equal(job.state["weights"], weights_at(6, 300_000))
