"""Ctrl-C at any instant commits nothing wrong. One process goes on, and several ranks stop with a clear error."""

import concurrent.futures
import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dist_ckpt
from dist_ckpt import Checkpointer, PartialRestoreError, RankLostError, threads
from dist_ckpt.sources import ranges
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.transfer import host, interrupts
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, restore_tiny, save_steps, tiny_state

LIBRARY = os.path.dirname(dist_ckpt.__file__)
LOCKING = (threading.__file__, os.path.dirname(concurrent.futures.__file__), logging.__file__, contextlib.__file__)
DENSITY = int(os.environ.get("INTERRUPT_DENSITY", "1"))  # 10000 tries every line
CALLS = {
    "save": lambda ckpt, step: ckpt.save(step),
    "save_async": lambda ckpt, step: (ckpt.save_async(step), ckpt.wait()),
    "result": lambda ckpt, step: ckpt.save_async(step).result(),
    "maybe_save": lambda ckpt, step: ckpt.maybe_save(step),
    "restore": lambda ckpt, step: ckpt.restore(1),
    "restore in place": lambda ckpt, step: ckpt.restore(1, low_memory=True),
    "close": lambda ckpt, step: (ckpt.save_async(step), ckpt.close()),
}


def interrupt_at(line, call, *args, within=None):
    """Sends SIGINT at this thread's Nth line in the library or in Python's locks. Returns how many lines ran.

    `within` names one module instead, where the interrupt is raised outright, as another signal's handler might.
    """
    count, files = 0, os.path.join(LIBRARY, within) if within else (LIBRARY, *LOCKING)

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_code.co_filename.startswith(files):
            return None
        count += event == "line"
        if event == "line" and count == line:
            if within:
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)
        return trace

    before, was_raised = sys.gettrace(), False
    gc.disable()  # Python drops an exception that is raised in a finalizer
    sys.settrace(trace)
    try:
        call(*args)
    except KeyboardInterrupt:
        was_raised = True
    finally:
        sys.settrace(before)
        gc.enable()
    assert was_raised == (0 < line <= count), line
    return count


@contextlib.contextmanager
def watchdog():
    """Ends a process that hangs, and shows where."""
    faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def ctrl_c(monkeypatch):
    """It ends the first wait, however short. A test runner in the background starts with it ignored."""
    monkeypatch.setattr(threads, "_HOLD_SECONDS", 0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def in_a_process(job):
    run_ranks(1, lambda rank: job(), timeout=100 + 10 * DENSITY)


def assert_each_holds_its_step(run):
    for step in committed_steps(run):
        restore_tiny(run, step)


@pytest.mark.parametrize(
    ("call", "within", "tries"),
    [*((call, None, 3) for call in CALLS), ("save_async", "protocol/background.py", 10), ("save", "protocol/", 4)],
)
def test_one_process_goes_on_after_an_interrupt_at_any_line(tmp_path, call, within, tries):
    def attempt(line):
        run, state = tmp_path / str(line), tiny_state(1)
        copy = tmp_path / f"copy{line}" if DENSITY > 1 or call == "close" else None
        options = {"every_steps": 1, "keep_last": 9, "backup_to": copy, "backup_keep_last": 1 if copy else None}
        with watchdog(), contextlib.ExitStack() as stack:
            ckpt = stack.enter_context(Checkpointer(run, state, **options))
            if call != "maybe_save":  # which then has to claim the run and make the plan
                ckpt.save_async(1).result()
            state["weights"].fill_(2)
            lines = interrupt_at(line, CALLS[call], ckpt, 2, within=within)
            if call == "close":
                ckpt.close()
                ckpt = stack.enter_context(Checkpointer(run, state, **options))
                ckpt.restore()
            state["weights"].fill_(3)
            try:
                ckpt.save_async(3)
            except PartialRestoreError:
                assert "restore" in call
            ckpt.wait()
            ckpt.restore()
            state["weights"].fill_(4)
            assert ckpt.maybe_save(4)
            state["weights"].fill_(5)
            ckpt.save(5)
            for step in committed_steps(run):
                assert ckpt.restore(step).step == step and state["weights"].unique().tolist() == [step], line
        assert committed_steps(run)[-2:] == [4, 5] and committed_steps(copy or run)[-1] == 5, line
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, line
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, line
        return lines

    def job():
        lines = attempt(0)
        stride = max(1, lines // (tries * DENSITY))
        for line in range((stride + 1) // 2, lines + 1, stride):
            attempt(line)

    in_a_process(job)


@pytest.mark.parametrize("thread", ["has started", "starts late", "never starts"])
def test_an_exception_while_the_background_thread_starts(run, thread):
    start, write, late = threading.Thread.start, LocalStore.write, []

    def interrupted(self):
        if self.name != "dist_ckpt-save":
            start(self)
            return
        threading.Thread.start = start
        start(self) if thread == "has started" else late.append(self)
        raise KeyboardInterrupt

    def job():
        threading.Thread.start = interrupted
        LocalStore.write = lambda *args: time.sleep(0.1) or write(*args)
        with Checkpointer(run, state := tiny_state(1)) as ckpt:
            with pytest.raises(KeyboardInterrupt):
                ckpt.save_async(1)
            state["weights"].fill_(2)
            ckpt.save_async(2)
            if thread == "starts late":
                late[0].start()
                late[0].join()
                assert not logged.called

    with mock.patch("dist_ckpt.protocol.background.log.error") as logged:
        in_a_process(job)
    assert committed_steps(run) == ([1, 2] if thread == "has started" else [2])
    assert_each_holds_its_step(run)


def interrupt_next_copy(resume):
    """The next copy between host tensors is interrupted. Its threads write when `resume` returns, and then say so."""
    copy_bytes, written = ranges.copy_bytes, threading.Event()

    def stalled(target, source):
        host.memmove, ranges.copy_bytes = ctypes.memmove, copy_bytes
        data = bytes(source)
        press_ctrl_c()
        resume()
        target[:] = data
        written.set()

    def stalled_at(target, source, size):
        stalled(*(memoryview((ctypes.c_ubyte * size).from_address(at)).cast("B") for at in (target, source)))

    host.memmove, ranges.copy_bytes = stalled_at, stalled
    host.map_parallel = lambda run, jobs, workers: threads.map_parallel(run, [*jobs, []], 2)
    return written


def test_a_copy_that_outlasts_the_interrupt_does_not_reach_the_next_save(run):
    def job():
        interrupts._BRIEF_SECONDS, resume, write = 0, threading.Event(), LocalStore.write
        with Checkpointer(run, state := tiny_state(1)) as ckpt:
            written = interrupt_next_copy(resume.wait)
            with pytest.raises(KeyboardInterrupt):
                ckpt.save_async(1)
            state["weights"].fill_(2)
            LocalStore.write = lambda *args: resume.set() or (written.wait() and write(*args))
            ckpt.save_async(2)

    in_a_process(job)
    assert restore_tiny(run).step == 2


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("is_stuck", [False, True])
def test_an_interrupted_restore_does_not_go_on_writing_to_live_tensors(run, is_stuck, low_memory):
    save_steps(run, [1, 2])

    def job():
        interrupts._BRIEF_SECONDS, state = 0 if is_stuck else 60, tiny_state()
        with Checkpointer(run, state) as ckpt:
            written = interrupt_next_copy(lambda: time.sleep(0.5))
            with pytest.raises(KeyboardInterrupt):
                ckpt.restore(1, low_memory=low_memory)
            assert is_stuck or written.is_set()
            with pytest.raises(PartialRestoreError):
                ckpt.save(3)
        with Checkpointer(run, state) as ckpt:
            ckpt.restore(2)
        written.wait()
        assert state["weights"].unique().tolist() == [2]

    in_a_process(job)


def test_ctrl_c_lets_a_short_call_end_so_that_all_ranks_can_save(run, monkeypatch):
    monkeypatch.setattr(threads, "_HOLD_SECONDS", 60)

    def job(rank):
        with Checkpointer(run, state := tiny_state(1), every_steps=1) as ckpt:
            interrupt_at(200 * (rank + 1), ckpt.maybe_save, 1)
            state["weights"].fill_(2)
            ckpt.save(2)

    run_ranks(3, job)
    assert committed_steps(run) == [1, 2]
    assert_each_holds_its_step(run)


def test_ctrl_c_ends_a_milestones_work_and_a_second_one_ends_a_stuck_hook(run):
    def stuck(*arguments, presses=1):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        os._exit(1)

    def job():
        with Checkpointer(run, tiny_state(1), on_event=lambda event: stuck(presses=2)) as ckpt:
            with pytest.raises(KeyboardInterrupt):
                ckpt.milestone("eval", 1, [1], stuck)
            with pytest.raises(KeyboardInterrupt):
                ckpt.save(1)

    in_a_process(job)


def test_the_users_handler_is_called_once_and_put_back(run):
    def job():
        signal.signal(signal.SIGINT, handler := mock.Mock())
        with Checkpointer(run, tiny_state(1), on_event=lambda event: signal.raise_signal(signal.SIGINT)) as ckpt:
            ckpt.save(1)
            assert handler.call_count == 1 and signal.getsignal(signal.SIGINT) is handler

    in_a_process(job)


@pytest.mark.parametrize(("call", "victim"), [("save", 0), ("save_async", 1), ("maybe_save", 2), ("restore", 1)])
def test_an_interrupt_on_one_rank_is_harmless_or_a_clear_error_on_all(tmp_path, call, victim):
    def attempt(rank, line):
        state, lines, problem = tiny_state(1), 0, None
        with watchdog(), Checkpointer(tmp_path / str(line), state, every_steps=1) as ckpt:
            ckpt.save(1)
            dist.barrier()
            state["weights"].fill_(2)
            with contextlib.suppress(RankLostError, PartialRestoreError):
                lines = interrupt_at(line if rank == victim else 0, CALLS[call], ckpt, 2)
            try:
                state["weights"].fill_(3)
                ckpt.save(3)
            except RankLostError as error:
                problem = str(error)
            with contextlib.suppress(RankLostError):
                ckpt.wait()
        return lines, problem

    def job(rank):
        lines = torch.tensor(attempt(rank, 0)[0])
        dist.broadcast(lines, victim)
        stride = max(1, int(lines) // (3 * DENSITY))
        return {line: attempt(rank, line)[1] for line in [*range(40, int(lines), stride), int(lines) - 12]}

    results = run_ranks(3, job, timeout=100 + 10 * DENSITY)
    assert call != "save" or any(results[0].values())
    for line in results[0]:
        problems = [result[line] for result in results]
        assert not any(problems) or all(f"Rank {victim} was interrupted in" in one for one in problems), problems
        assert_each_holds_its_step(tmp_path / str(line))
