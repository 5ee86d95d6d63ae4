"""A failure on one rank is the same error on all, loses nothing, and leaves the next save working."""

import errno
import os
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist

from dist_ckpt import (
    Checkpointer,
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    RankLostError,
    StorageError,
    UsageError,
)
from dist_ckpt.storage import file_io
from dist_ckpt.storage.local import LocalStore
from tests.support.proxy import ALWAYS, Proxy
from tests.support.ranks import Died, RankGroup, run_ranks
from tests.support.runs import committed_steps, entries, flip_byte, folder_of, restore_tiny, save_steps, tiny_state
from tests.support.training import Trainer, assert_same


def no_space(*args):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def caught(call, *args):
    try:
        call(*args)
    except Exception as error:
        return type(error), str(error)
    return None


def test_one_rank_s_state_dict_raises(run):
    class Fragile:
        is_broken = False

        def state_dict(self):
            return {"value": 1 / (not self.is_broken)}

        def load_state_dict(self, state):
            pass

    def job(rank):
        fragile = Fragile()
        with Checkpointer(run, {"fragile": fragile}) as ckpt:
            fragile.is_broken = rank == 2
            error = caught(ckpt.save_async, 1)
            fragile.is_broken = False
            ckpt.save(2)
        return error

    ((kind, message),) = set(run_ranks(3, job))
    assert kind is CheckpointError and "rank 2" in message and "fragile raised ZeroDivisionError" in message
    assert committed_steps(run) == [2]


def test_a_full_disk_on_one_rank_while_saving_a_step_again(run):
    def job(rank):
        trainer, write_all = Trainer("fsdp"), file_io.write_all
        with Checkpointer(run, trainer.state, keep_last=1) as ckpt:
            ckpt.save(trainer.train(2).step)
            saved = trainer.snapshot()
            trainer.train(3)
            file_io.write_all = no_space if rank == 1 else write_all
            error = caught(ckpt.save, 2)
            file_io.write_all = write_all
            assert [entry.committed for entry in entries(run)] == [True]  # the attempt's space is given back
            trainer.resume(ckpt)
            assert_same(trainer.snapshot(), saved)
            ckpt.save(trainer.train(4).step)
        return error

    ((kind, message),) = set(run_ranks(3, job))
    assert kind is StorageError and "rank 1" in message and "No space left" in message
    assert committed_steps(run) == [4]


@pytest.mark.parametrize("call", ["wait", "save", "save_async", "maybe_save", "restore", "close"])
def test_a_failed_background_save_is_raised_by_the_next_call(run, monkeypatch, caplog, call):
    with Checkpointer(run, tiny_state(5)) as ckpt:
        ckpt.save(1)
        with monkeypatch.context() as patch:
            patch.setattr(file_io, "write_all", no_space)
            assert isinstance(ckpt.save_async(2).exception(), StorageError)
        with pytest.raises(StorageError, match="No space left"):
            getattr(ckpt, call)(*[3] * ("save" in call))
        if call != "close":
            ckpt.save(5)
    assert "background save of step 2 failed" in caplog.text
    assert committed_steps(run) == [1, 5][: 1 + (call != "close")]


def test_the_users_exception_is_not_hidden_and_the_save_in_flight_commits(run):
    with pytest.raises(KeyError), Checkpointer(run, tiny_state(1)) as ckpt:
        ckpt.save_async(1)
        raise KeyError
    assert restore_tiny(run).step == 1
    with pytest.raises(UsageError, match="closed"):
        ckpt.save(2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_lost_rank_is_named_and_the_earlier_checkpoint_stands(run, number):
    save_steps(run, [1])

    def job(rank):
        ckpt = Checkpointer(run, tiny_state(), timeout=6)
        ckpt.restore()
        if rank == 1:
            LocalStore.write = lambda *args: os.kill(os.getpid(), number)
        return caught(ckpt.save, 1)

    with RankGroup(3, job) as group:
        results = group.results(ignore=[1])
    assert results[1] == Died(-signal.SIGKILL)
    for kind, message in results[::2]:
        assert kind is RankLostError and message.startswith("Rank 1 died, or did not answer")
    assert restore_tiny(run).saved_world_size == 1


def test_a_rank_that_is_slow_but_at_work_does_not_time_out(run):
    def job(rank):
        write = LocalStore.write
        with Checkpointer(run, {f"mine{rank}": torch.ones(3)}, timeout=3) as ckpt:
            if rank == 1:
                LocalStore.write = lambda *args: time.sleep(2) or write(*args)
            ckpt.save(1)

    run_ranks(3, job)
    assert committed_steps(run) == [1]


def test_a_location_that_is_not_shared_commits_nothing(run, tmp_path):
    def job(rank):
        with Checkpointer(run, tiny_state()) as ckpt:
            if rank == 2:  # the same path leads to another disk
                LocalStore._full = lambda store, path: f"{tmp_path}/other{store.root}/{path}"
            return caught(ckpt.save, 1)

    ((kind, message),) = set(run_ranks(3, job))
    assert kind is StorageError and "cannot see the files of rank 2" in message and "must be shared" in message
    assert committed_steps(run) == []


def test_background_saves_beside_the_training_collectives(run):
    def job(rank):
        trainer, snapshots = Trainer("fsdp"), {}
        with Checkpointer(run, trainer.state) as ckpt:
            for step in trainer.steps(6):
                ckpt.save_async(step)
                snapshots[step] = trainer.snapshot()
                dist.barrier()
            for step, snapshot in snapshots.items():
                ckpt.restore(step)
                assert_same(trainer.snapshot(), snapshot)

    run_ranks(3, job)


def test_neither_damage_nor_a_wrong_step_becomes_a_fresh_start(run):
    save_steps(run, [1, 2])
    with pytest.raises(CheckpointNotFoundError, match=r"no checkpoint of step 3\. It has: 2, 1"):
        restore_tiny(run, 3)
    for step in (1, 2):
        flip_byte(folder_of(run, step), "rank-00000-000.safetensors")
    with pytest.raises(CorruptCheckpointError, match=r"Every checkpoint .* is damaged"):
        restore_tiny(run)


def test_an_unreachable_store_is_neither_a_fallback_nor_a_fresh_start(s3_location, s3_endpoint):
    save_steps(s3_location, [1, 2])
    with Proxy(s3_endpoint) as proxy:
        for pattern in ("list-type", "step-00000002.*manifest", "step-00000002.*json", "step-00000002.*safetensors"):
            proxy.heal()
            proxy.add(403, pattern, ALWAYS)
            with pytest.raises(StorageError, match="access refused"):
                restore_tiny(s3_location, storage_options=proxy.options)


def test_a_save_outlasts_a_burst_of_errors_and_the_next_one_an_outage(s3_location, s3_endpoint):
    with Proxy(s3_endpoint) as proxy:
        with Checkpointer(s3_location, tiny_state(3), storage_options=proxy.options, timeout=5) as ckpt:
            rules = [proxy.add(503, "PUT.*safetensors", 2), proxy.add("lost reply", "PUT.*manifest")]
            ckpt.save(1)
            assert [rule.hits for rule in rules] == [2, 1]
            proxy.add(503, "PUT", ALWAYS)
            with pytest.raises(StorageError, match="503"):
                ckpt.save(2)
            proxy.heal()
            ckpt.save(3)
        assert [(entry.id.step, entry.committed) for entry in entries(s3_location)] == [(1, True), (3, True)]


def test_a_copied_checkpoint_loads_by_its_path_and_a_renamed_one_is_refused_in_its_run(run, tmp_path):
    save_steps(run, [1, 2])
    folder = folder_of(run, 2).url
    assert restore_tiny(shutil.copytree(folder, tmp_path / "kept [é] copy")).step == 2
    os.rename(folder, folder.replace("00000002", "00000009"))
    with pytest.raises(CheckpointError, match="holds step 2 and should be named"):
        restore_tiny(run)


def test_a_checkpointer_from_before_the_process_group_is_refused(run):
    early = Checkpointer(run, tiny_state())
    for kind, message in run_ranks(2, lambda rank: caught(early.save, 1)):
        assert kind is UsageError and "after init_process_group" in message
    assert entries(run) == []


def test_a_process_group_that_is_destroyed_too_early_is_named(run):
    def job(rank):
        ckpt = Checkpointer(run, tiny_state())
        dist.barrier()
        dist.destroy_process_group()
        return caught(ckpt.save, 1)

    for kind, message in run_ranks(2, job):
        assert kind is UsageError and "before destroy_process_group()" in message
