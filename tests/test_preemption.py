"""Real signals."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from dist_ckpt import Checkpointer, Preempted
from dist_ckpt.storage.local import LocalStore
from tests.support.ranks import Died, run_ranks
from tests.support.runs import committed_steps, restore_tiny, tiny_state
from tests.support.training import Samples, Trainer, assert_same


def until_preempted(ckpt, steps, at_step=lambda step: None):
    """The step that `Preempted` names, or None."""
    try:
        for step in steps:
            at_step(step)
            ckpt.maybe_save(step)
    except Preempted as stop:
        assert stop.code == 75
        return stop.step
    return None


@pytest.mark.parametrize(
    ("number", "signalled"), [(signal.SIGTERM, {0: 6, 1: 3, 2: 4}), (signal.SIGUSR1, {2: 3})], ids=["all", "one"]
)
def test_ranks_agree_on_one_step_and_the_job_resumes_exactly(run, number, signalled):
    def job(rank):
        expected = Trainer("fsdp").train(9).snapshot()
        trainer = Trainer("fsdp")
        with Checkpointer(run, trainer.state, every_steps=100) as ckpt:
            stopped = until_preempted(
                ckpt, trainer.steps(9), lambda step: signalled.get(rank) == step and os.kill(os.getpid(), number)
            )
        trainer = Trainer("fsdp", seed=5)
        with Checkpointer(run, trainer.state) as ckpt:
            trainer.resume(ckpt)
        assert_same(trainer.train(9).snapshot(), expected)
        return stopped

    (step,) = set(run_ranks(3, job))
    assert step in (3, 4)
    assert committed_steps(run) == [step]


def test_a_signal_while_a_save_is_in_flight(run):
    def job(rank):
        release, create = threading.Event(), LocalStore.create
        LocalStore.create = lambda *args: (args[1] != "manifest.json" or release.wait()) and create(*args)
        state = tiny_state()
        with Checkpointer(run, state, every_steps=2) as ckpt:
            for step in range(1, 9):
                state["weights"].fill_(step)
                if step == 3:
                    threading.Timer(0.2, release.set).start()
                    if rank == 1:
                        os.kill(os.getpid(), signal.SIGTERM)
                ckpt.maybe_save(step)

    assert run_ranks(3, job, may_die=True) == [Died(75)] * 3
    assert committed_steps(run) == [2, 3]
    assert restore_tiny(run).step == 3


def test_the_last_step_is_in_the_backup_before_the_job_stops(run, tmp_path):
    def job(rank):
        trainer = Trainer("fsdp")
        with Checkpointer(run, trainer.state, every_steps=100, backup_to=tmp_path / "backup") as ckpt:
            stopped = until_preempted(ckpt, trainer.steps(5), lambda step: os.kill(os.getpid(), signal.SIGTERM))
            return committed_steps(tmp_path / "backup") == [stopped]

    assert run_ranks(3, job) == [True] * 3


@pytest.mark.parametrize("loader", ["elastic", "stock"])
@pytest.mark.parametrize("sent_to", ["the group", "every process"])
def test_workers_survive_the_signal_and_end_with_their_trainer(run, loader, sent_to):
    def job(rank):
        trainer = Trainer(num_workers=2)
        stock = torch.utils.data.DataLoader(Samples(), num_workers=2)
        workers, inherited = [], set(multiprocessing.active_children())

        def send(step):
            if step == 1:
                workers.extend(set(multiprocessing.active_children()) - inherited)
                ids = [-os.getpid()] if sent_to == "the group" else [os.getpid(), *(one.pid for one in workers)]
                if (sender := os.fork()) == 0:  # as from a scheduler: the sender is not the trainer
                    os.setpgid(0, 0)
                    for target in ids:
                        os.kill(target, signal.SIGTERM)
                    os._exit(0)
                os.waitpid(sender, 0)
                time.sleep(0.2)
                assert [one.is_alive() for one in workers] == [True, True]

        with Checkpointer(run, trainer.state, every_steps=100) as ckpt:
            steps = trainer.steps(4) if loader == "elastic" else (n for n, _ in enumerate(stock, 1))
            stopped = until_preempted(ckpt, steps, send)
        for worker in workers:  # what multiprocessing does at exit
            worker.terminate()
            worker.join(30)
        return stopped, [worker.exitcode for worker in workers]

    assert run_ranks(1, job) == [(1, [0, 0])]
    assert committed_steps(run) == [1]


def test_workers_survive_a_group_signal_from_the_trainer_s_multiprocessing_parent(run):
    def train(pipe):
        os.setpgid(0, 0)
        with Checkpointer(run, tiny_state(), every_steps=100) as ckpt:
            batches = iter(torch.utils.data.DataLoader(Samples(), num_workers=1, prefetch_factor=1))
            next(batches)
            pipe.send("ready")
            pipe.recv()
            time.sleep(0.2)
            for _ in range(3):
                next(batches)
            ckpt.maybe_save(1)

    def job(rank):
        ours, theirs = multiprocessing.Pipe()
        trainer = multiprocessing.get_context("fork").Process(target=train, args=(theirs,))
        trainer.start()
        ours.recv()
        os.killpg(trainer.pid, signal.SIGTERM)
        ours.send("sent")
        trainer.join()
        return trainer.exitcode

    assert run_ranks(1, job) == [75]


def test_a_signal_is_answered_once_by_the_next_checkpointer_and_not_by_a_child(tmp_path):
    def phase(name):
        with Checkpointer(tmp_path / name, tiny_state(), every_steps=100) as ckpt:
            return until_preempted(ckpt, [1, 2, 3]), until_preempted(ckpt, [4, 5, 6])

    def job(rank):
        with Checkpointer(tmp_path / "first", tiny_state(), every_steps=100) as ckpt:
            ckpt.maybe_save(1)
            if rank == 0:
                os.kill(os.getpid(), signal.SIGTERM)
        if dist.get_world_size() == 1:
            if (child := os.fork()) == 0:
                os._exit(phase("child") != (None, None))
            assert os.waitpid(child, 0)[1] == 0
        return phase("second"), phase("third")

    assert run_ranks(1, job) == [((1, None), (None, None))]
    tmp_path /= "three"
    assert set(run_ranks(3, job)) in [{((step, None), (None, None))} for step in (1, 2)]


def test_the_users_handlers_are_chained_and_put_back(run):
    def job(rank):
        calls = []

        def handler(number, frame):
            calls.append(number)
            raise SystemExit(1)

        signal.signal(signal.SIGTERM, handler)
        with Checkpointer(run, tiny_state(), every_steps=100) as ckpt:
            stopped = until_preempted(ckpt, [1, 2], lambda step: os.kill(os.getpid(), signal.SIGTERM))
        assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)) == (handler, signal.SIG_DFL)
        return stopped, calls

    assert run_ranks(1, job) == [(1, [signal.SIGTERM])]


def test_a_job_that_never_calls_maybe_save_dies_of_the_signal_as_usual(run):
    def job(rank):
        with Checkpointer(run, tiny_state()) as ckpt:
            ckpt.save(1)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)

    assert run_ranks(1, job, may_die=True) == [Died(-signal.SIGTERM)]
