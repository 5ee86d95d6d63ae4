"""What a save, a copy and a deletion ask of the store. Calls are counted, and nothing is timed."""

import os
import queue
import re
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch.distributed as dist

from dist_ckpt import Best, Preempted
from tests.frozen.listing import marks, sound_steps
from tests.support.commands import dist_ckpt
from tests.support.disks import ALWAYS, after
from tests.support.histories import NamedJob, train
from tests.support.proxy import Proxy
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, entries


@pytest.mark.parametrize("strays", [False, True], ids=["tidy", "with stray files"])
@pytest.mark.parametrize(
    "keep",
    [{}, {"keep_last": 2}, {"keep_last": 2, "keep_every": 2, "best": Best("loss")}],
    ids=["all", "the last two", "multiples and the best"],
)
def test_a_save_costs_the_same_however_old_the_run_is(run, disks, keep, strays):
    costs = []
    with NamedJob(run, **keep) as job:
        for step in range(1, 21):
            costs.append(disks.cost(lambda: job.train({step: float(step)})))  # noqa: B023
            if strays:
                next(Path(run).glob(f"step-{step:08d}-*")).joinpath("notes.txt").touch()
    assert costs[-2:] == costs[6:8]


def test_a_save_costs_the_same_however_many_jobs_came_before(run, disks):
    costs = []
    for start in range(0, 30, 3):
        with NamedJob(run, keep_last=1) as job:
            job.resume()
            job.train([start + 1, start + 2])
            costs.append(disks.cost(lambda: job.train([start + 3])))  # noqa: B023
        next(Path(run).glob(f"step-{start + 3:08d}-*")).joinpath("notes.txt").touch()
    assert costs[-1] == costs[1]


@pytest.mark.parametrize("keep", [{}, {"keep_last": 2, "backup_keep_last": 2, "backup_keep_every": 2}], ids=str)
def test_a_backed_up_save_costs_the_same_however_old_the_run_is(run, backup, disks, keep):
    copied, totals = queue.Queue(), []
    with NamedJob(run, backup_to=backup, on_event=lambda e: e.kind == "backed_up" and copied.put(e), **keep) as job:
        for step in range(1, 31):
            job.train([step])
            copied.get(timeout=60)
            totals.append((len(disks.calls), len(disks.listed)))
    for count in zip(*totals, strict=True):  # the copy's thread may be a few calls further at one step than at another
        assert count[29] - count[19] <= 1.15 * (count[13] - count[3])


def test_the_backup_command_is_linear(tmp_path, disks):
    costs = []
    for count in (10, 30):
        run, copy = tmp_path / f"run-{count}", tmp_path / f"copy-{count}"
        train(run, range(count))
        costs.append([disks.cost(lambda: dist_ckpt("backup", run, copy)) for _ in range(2)])  # noqa: B023
        assert committed_steps(copy) == list(range(count))
    for short, long in zip(*costs, strict=True):
        assert long[0] <= 3.2 * short[0] and long[1] <= 3.2 * short[1]


@pytest.mark.parametrize("has_batches", [True, False], ids=["in one request", "one by one if the server must"])
def test_the_files_of_a_checkpoint_are_deleted_from_s3(s3_location, s3_endpoint, has_batches):
    train(s3_location, [1, 2])
    folder = entries(s3_location)[0].folder
    for rank in range(1, 6):
        folder.put(f"rank-{rank:05d}-000.safetensors", b"data")
    with Proxy(s3_endpoint) as proxy:
        proxy.add(501, r"POST .*\?delete", 0 if has_batches else ALWAYS)
        train(s3_location, [3], keep_last=2, storage_options=proxy.options)
    singly = [request for request in proxy.requests if re.match("DELETE .*/rank-", request)]
    assert (len(singly), folder.names(), sound_steps(s3_location)) == (0 if has_batches else 7, [], [2, 3])


def test_idle_ranks_leave_both_stores_alone(run, backup, disks):
    def idle(rank):
        with NamedJob(run, every_steps=1000, backup_to=backup) as job:
            job.train([1])
            while not committed_steps(backup):
                time.sleep(0.02)
            dist.barrier()
            # A polling thread would be in a timed wait, whatever its interval.
            deadline = time.monotonic() + 20
            while not _sleeps_until_woken() and time.monotonic() < deadline:
                time.sleep(0.02)
            return _sleeps_until_woken(), disks.cost(lambda: [job.maybe_save(step) for step in range(2, 50)])

    assert run_ranks(3, idle) == [(True, (0, 0))] * 3


def _sleeps_until_woken():
    (thread,) = [thread for thread in threading.enumerate() if thread.name == "dist_ckpt-backup"]
    frame = sys._current_frames()[thread.ident]
    callers = [summary.name for summary in traceback.extract_stack(frame)]
    return callers[-3:] == ["_work", "wait", "wait"] and frame.f_locals["timeout"] is None


@pytest.mark.parametrize("call", ["save", "wait", "close", "the next save"])
def test_a_call_returns_only_once_the_old_checkpoint_is_gone(run, disks, call):
    with NamedJob(run, keep_last=1) as job:
        job.train([1])
        disks.add("delete .*00000001.*rank", after(lambda: time.sleep(0.1)), ALWAYS)
        if call == "save":
            job.save(2)
        else:
            job.save_async(2)
            {"wait": job.wait, "close": job.close, "the next save": lambda: job.save_async(3)}[call]()
        assert list(Path(run).glob("step-00000001-*")) == []


@pytest.mark.parametrize("steps", [[2], [10, 11]], ids=["its own deletion", "that of the save before"])
def test_a_preempted_job_does_not_wait_for_deletion(run, disks, steps):
    def preempted(rank):
        began, never = threading.Event(), threading.Event()
        with pytest.raises(Preempted) as stop, NamedJob(run, every_steps=10, keep_last=1) as job:
            job.train([1])
            disks.add("delete .*00000001.*rank", after(lambda: (began.set(), never.wait())), ALWAYS)
            for step in steps[:-1]:
                assert job.maybe_save(job.reach(step)) and began.wait(60)
            os.kill(os.getpid(), signal.SIGTERM)
            job.maybe_save(job.reach(steps[-1]))
        return stop.value.step

    assert run_ranks(1, preempted, timeout=60) == steps[-1:]
    assert train(run, [20], keep_last=1)[0] == steps[-1]
    assert marks(run) == [(20, ["latest"])]
