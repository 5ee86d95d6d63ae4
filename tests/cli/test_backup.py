"""`dist-ckpt backup`."""

import os
import signal
import time

import pytest

from dist_ckpt import Checkpointer, CorruptCheckpointError
from dist_ckpt.cli import main
from dist_ckpt.storage import open_store
from dist_ckpt.storage.local import LocalStore
from tests.state.jobs import save
from tests.support.commands import dist_ckpt
from tests.support.ranks import Died, RankGroup, run_ranks
from tests.support.runs import committed_steps, flip_byte, folder_of, read_file, restore_tiny, save_steps, tiny_state
from tests.support.training import Trainer

SHARD = "rank-00000-000.safetensors"


def copied(*words):
    ran = dist_ckpt("backup", *words, "--json")
    assert ran.code == 0, ran.err
    return [one["step"] for one in ran.json["copied"]]


def files(folder):
    return {name: read_file(folder, name) for name in folder.names()}


def test_there_and_back_newest_first_skipping_what_is_there(run, s3_location, tmp_path):
    save_steps(run, [1, 2])
    dist_ckpt("pin", run, "--step", "1")
    assert copied(run, s3_location) == [2, 1]
    save_steps(run, [3])
    assert (copied(run, s3_location), copied(run, s3_location)) == ([3], [])
    back = tmp_path / "back"
    assert copied(s3_location, back) == [3, 2, 1]
    assert files(folder_of(back, 2)) == files(folder_of(run, 2))
    save_steps(back, [4], keep_last=1)
    assert committed_steps(back) == [1, 4]


def test_a_backup_killed_halfway_leaves_nothing_visible_and_then_completes(tmp_path, location):
    source = tmp_path / "source"
    run_ranks(3, lambda rank: save(source, Trainer("fsdp").train(1).state))

    def killed(rank):
        kind = type(open_store(location))
        write = kind.write
        kind.write = lambda *a: (
            os.kill(os.getpid(), signal.SIGKILL) if a[1] == "rank-00002-000.safetensors" else write(*a)
        )
        main(["backup", str(source), location, "--workers", "1"])

    assert run_ranks(1, killed, may_die=True) == [Died(-signal.SIGKILL)]
    assert committed_steps(location) == []
    with pytest.raises(CorruptCheckpointError, match="start_over"):
        restore_tiny(location)
    arrived = folder_of(location, 1).sizes()
    assert len(arrived) == 2
    (done,) = dist_ckpt("backup", source, location, "--json").json["copied"]
    assert done["bytes"] == folder_of(source, 1).sizes().get("rank-00002-000.safetensors") + sum(
        size
        for name, size in folder_of(source, 1).sizes().items()
        if name.startswith("rank-") and name.endswith("json")
    )
    assert files(folder_of(location, 1)) == files(folder_of(source, 1))


def test_damage_is_not_copied_and_the_rest_is(run, tmp_path):
    save_steps(run, [1, 2])
    flip_byte(folder_of(run, 2), SHARD)
    ran = dist_ckpt("backup", run, tmp_path / "copy", "--keep-last", "1")
    assert ran.code == 4 and "Step 2 was not copied" in ran.err
    assert committed_steps(tmp_path / "copy") == [1]


def test_a_file_that_changes_on_its_way_is_not_committed(run, tmp_path, monkeypatch):
    save_steps(run, [1])
    write = LocalStore.write
    monkeypatch.setattr(LocalStore, "write", lambda s, p, parts, n: write(s, p, [bytes(n)] if p == SHARD else parts, n))
    ran = dist_ckpt("backup", run, tmp_path / "copy")
    assert ran.code == 5 and "did not arrive whole" in ran.err
    assert committed_steps(tmp_path / "copy") == []


def test_a_recheck_mends_the_copy(run, tmp_path):
    copy = tmp_path / "copy"
    save_steps(run, [1, 2])
    assert copied(folder_of(run, 1).url, copy) + copied(run, copy, "--step", "latest") == [1, 2]
    flip_byte(folder_of(copy, 1), SHARD)
    assert (copied(run, copy), copied(run, copy, "--recheck")) == ([], [1])
    assert restore_tiny(copy, 1).step == 1


@pytest.mark.parametrize("options", [[], ["--step", "latest"]])
def test_other_runs_and_parted_histories_are_refused(run, tmp_path, options):
    other, copy = tmp_path / "other", tmp_path / "copy"
    save_steps(run, [1])
    save_steps(other, [7])
    copied(run, copy)
    save_steps(run, [2])
    save_steps(copy, [3])
    for target, message in ((other, "two different runs"), (copy, "have parted"), (run + "/", "already are")):
        before = committed_steps(target)
        ran = dist_ckpt("backup", run, target, *options)
        assert (ran.code, committed_steps(target)) == (2, before) and message in ran.err


def test_follow_mirrors_a_live_run_until_it_is_stopped(run, tmp_path):
    copy, state = tmp_path / "copy", tiny_state()
    words = ["backup", run, str(copy), "--follow", "--interval", "0.02", "--keep-last", "2"]
    with RankGroup(1, lambda rank: main(words)) as group, Checkpointer(run, state, keep_last=1) as ckpt:
        for step in (1, 2, 3):
            state["weights"].fill_(step)
            ckpt.save(step)
            deadline = time.monotonic() + 60
            while committed_steps(copy) != [1, 2, 3][max(0, step - 2) : step]:
                assert group.running() and time.monotonic() < deadline
                time.sleep(0.02)
        os.kill(group.pids[0], signal.SIGTERM)
        assert group.results() == [Died(128 + signal.SIGTERM)]
    assert restore_tiny(copy).step == 3
