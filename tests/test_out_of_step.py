"""Ranks that make different calls get one clear error, long before any timeout."""

import atexit
import contextlib
import time

import pytest
import torch
import torch.distributed as dist

from dist_ckpt import Checkpointer, CheckpointError, RankLostError, StepMismatchError, StorageError, UsageError, threads
from dist_ckpt.storage import file_io
from dist_ckpt.transfer import gloo
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, tiny_state
from tests.test_failures import caught, no_space

SOON = 50  # seconds; less than the timeouts of the Checkpointer and of the training group
CALLS = {
    "save": lambda ckpt: ckpt.save(1),
    "maybe_save": lambda ckpt: ckpt.maybe_save(1),
    "restore": lambda ckpt: ckpt.restore(),
    "milestone": lambda ckpt: ckpt.milestone("eval", 1, range(3), list),
    "close": lambda ckpt: ckpt.close(),
}


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(gloo, "_GRACE_SECONDS", 0.1)


@pytest.mark.parametrize("has_backup", [False, True])
def test_any_call_on_rank_zero_alone(tmp_path, monkeypatch, has_backup):
    monkeypatch.setattr(gloo, "_GRACE_SECONDS", SOON)
    pairs = [(alone, others) for alone in CALLS for others in CALLS if alone != others]

    def attempt(call):
        with Checkpointer(tmp_path / "run", tiny_state(), backup_to=tmp_path / "copy" if has_backup else None) as ckpt:
            CALLS[call](ckpt)

    for errors in run_ranks(3, lambda rank: [caught(attempt, pair[rank > 0]) for pair in pairs], timeout=SOON):
        message = "All ranks must make the same call: {}() on rank 0; {}() on ranks 1, 2."
        assert errors == [(UsageError, message.format(*pair)) for pair in pairs]


def test_a_save_that_comes_after_the_others_have_closed(run, short_grace):
    def job(rank):
        with Checkpointer(run, tiny_state()) as ckpt:
            if rank != 0:
                ckpt.close()
            dist.barrier()
            return caught(ckpt.save, 1)

    kind, message = run_ranks(3, job, timeout=SOON)[0]
    assert kind is RankLostError and "called close() while this rank went on to another call" in message


@pytest.mark.parametrize("has_backup", [False, True])
def test_ranks_may_close_at_different_times(run, tmp_path, short_grace, has_backup):
    def job(rank):
        with Checkpointer(run, tiny_state(), backup_to=tmp_path / "copy" if has_backup else None) as ckpt:
            ckpt.save_async(1)
            time.sleep(0.5 * (rank == 1))

    run_ranks(3, job, timeout=SOON)
    assert committed_steps(tmp_path / "copy" if has_backup else run) == [1]


def test_closing_after_the_process_group_is_destroyed(run):
    def job(rank):
        with Checkpointer(run, tiny_state()) as ckpt:
            ckpt.save(1)
            dist.barrier()
            dist.destroy_process_group()

    run_ranks(3, job, timeout=SOON)


@pytest.mark.parametrize("block", [contextlib.closing, lambda ckpt: ckpt], ids=["finally", "with"])
def test_a_rank_that_leaves_by_an_exception_waits_for_nobody_and_is_named(run, monkeypatch, block):
    monkeypatch.setattr(gloo, "_GRACE_SECONDS", 2 * SOON)

    def job(rank):
        with contextlib.suppress(KeyError), block(Checkpointer(run, tiny_state())) as ckpt:
            ckpt.maybe_save(1)
            if rank == 1:
                ckpt.maybe_save(2)  # a vote that the others have not joined
                raise KeyError("batch")
            dist.barrier()
            return caught(ckpt.save, 2)
        return dist.barrier()

    for kind, message in run_ranks(3, job, timeout=SOON)[::2]:
        assert kind is RankLostError and message.startswith("Rank 1 left the job with KeyError('batch').")


@pytest.mark.parametrize("call", ["save", "maybe_save"])
@pytest.mark.parametrize("waiting", [[0], [0, 1, 2]], ids=["one", "all"])
def test_wait_on_some_ranks(run, call, waiting):
    def job(rank):
        with Checkpointer(run, tiny_state(), every_steps=3) as ckpt:
            for step in range(1, 8):
                ckpt.maybe_save(step)
                if rank in waiting:
                    ckpt.wait()
                    assert committed_steps(run) == [3, 6][: step // 3]
                dist.barrier()
            write_all, file_io.write_all = file_io.write_all, no_space
            ckpt.save_async(7).exception()
            file_io.write_all = write_all
            if rank in waiting:
                assert caught(ckpt.wait)[0] is StorageError and caught(ckpt.wait) is None
            error = caught(getattr(ckpt, call), 8)
            ckpt.save(9)
        return error and error[0]

    assert run_ranks(3, job, timeout=SOON) == [StorageError if waiting == [0] else None] * 3


def test_a_step_that_does_not_advance_on_one_rank(run):
    def job(rank):
        with (
            pytest.raises(StepMismatchError, match=r"1 \(no advance\) on rank 1"),
            Checkpointer(run, tiny_state()) as ckpt,
        ):
            for step in [1, 1, 2, 3, 4]:
                ckpt.maybe_save(1 if rank == 1 else step)
                dist.barrier()

    run_ranks(3, job, timeout=SOON)


def test_a_bad_argument_to_restore_on_one_rank(run):
    def job(rank):
        with Checkpointer(run, tiny_state()) as ckpt:
            if rank == 1:
                assert caught(ckpt.restore, "newest")[0] is UsageError
            ckpt.restore()

    run_ranks(3, job, timeout=SOON)


def test_a_milestone_may_make_calls_of_its_own(run):
    def job(rank):
        with Checkpointer(run, tiny_state()) as ckpt:
            ckpt.save(1)
            return ckpt.milestone("eval", 1, range(3), lambda items: [ckpt.restore(only="weights").step]).results

    assert run_ranks(3, job, timeout=SOON) == [[1, 1, 1]] * 3


class Collective:
    """Its methods need all ranks, and one of them fails first on one rank."""

    def __init__(self, meet):
        self.meet, self.fails_in = meet, None

    def step(self, name):
        if self.fails_in == name:
            raise OSError("the real cause")
        self.meet()

    def state_dict(self):
        self.step("save")
        return {"value": 1}

    def load_state_dict(self, state):
        self.step("restore")

    def call(self, ckpt, name):
        if name == "milestone":
            return ckpt.milestone("eval", 1, range(3), lambda items: self.step(name) or items)
        return CALLS[name](ckpt)


@pytest.mark.parametrize(("call", "failing"), [("save", 1), ("save", 0), ("restore", 2), ("milestone", 1)])
def test_an_error_before_the_users_collective_is_raised_with_its_cause(run, short_grace, call, failing):
    def job(rank):
        user = Collective(lambda: dist.all_reduce(torch.ones(1)))
        with pytest.raises(CheckpointError) as error, Checkpointer(run, {"user": user}) as ckpt:
            ckpt.save(0)
            user.fails_in = call if rank == failing else None
            user.call(ckpt, call)
        return str(error.value)

    for message in run_ranks(3, job, timeout=SOON):
        assert f"rank {failing}" in message.lower() and "the real cause" in message and "died" not in message


@pytest.mark.parametrize("call", ["save", "restore", "milestone"])
def test_the_job_goes_on_after_an_error_if_the_others_were_only_slow(run, short_grace, call):
    def job(rank):
        user = Collective(lambda: None)
        with Checkpointer(run, {"user": user}) as ckpt:
            ckpt.save(0)
            user.meet, user.fails_in = lambda: time.sleep(0.4 * (rank != 1)), call if rank == 1 else None
            error = caught(user.call, ckpt, call)
            user.meet, user.fails_in = lambda: None, None
            ckpt.restore()
            ckpt.save(2)
            dist.barrier()
            if rank == 2:
                ckpt.__exit__(SystemExit, SystemExit())
                return error
            assert caught(ckpt.save, 3)[1].startswith("Rank 2 died")  # the old failure is not blamed
        return error

    ((_, message),) = set(run_ranks(3, job, timeout=SOON))
    assert "On rank 1" in message and "the real cause" in message
    assert committed_steps(run) == [0, 2]


def test_no_thread_is_left_in_gloo_when_the_failing_rank_exits_without_closing(run, short_grace):
    def job(rank):
        atexit._clear()
        user = Collective(dist.barrier)
        user.fails_in = "save" if rank == 1 else None
        started = time.monotonic()
        message = caught(Checkpointer(run, {"user": user}).save, 1)[1]
        atexit._run_exitfuncs()
        threads.join(started, 2 * SOON)
        return message

    assert all("the real cause" in message for message in run_ranks(3, job, timeout=SOON))
