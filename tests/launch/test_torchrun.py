"""Preemption, rollback and elasticity under the real torchrun."""

import random
import shutil
import signal
import time

import pytest

from dist_ckpt.storage import open_store
from tests.launch.job import SAVE_EVERY
from tests.launch.watching import PATIENCE, ROOT, Jobs, send
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps
from tests.support.s3 import reserved_port
from tests.support.training import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PAST_A_COMMIT = 2 * SAVE_EVERY + 2  # a save begins only when the one before it is committed


def uninterrupted(rank, steps):
    trainer = Trainer("ddp").train(steps)
    return trainer.batches, trainer.losses


def test_signals_commit_and_exit_75_and_a_rollback_happens_once(tmp_path, run, capfd):
    resume = ["dist-ckpt", "resume", run, "--world-size=2"]
    rollback = [*resume, f"--step={SAVE_EVERY}", "--max-restarts=1", "--"]

    def preempted_at(process):
        assert process.wait(PATIENCE) == 75
        step = committed_steps(run)[-1]
        assert [jobs.last("step", rank)["step"] for rank in range(2)] == [step, step]
        output = capfd.readouterr().err
        print(output)
        assert "Traceback" not in output
        return step

    with Jobs(tmp_path) as jobs:
        process = jobs.start([*resume, "--allow-empty", "--"], workers=2)
        jobs.wait_for_training(process, 2, PAST_A_COMMIT)
        send(signal.SIGTERM, jobs.last("start", 1)["pid"])  # torchrun sees only workers that exit with 75
        preempted_at(process)

        process = jobs.start(rollback, workers=2)
        jobs.wait_for_training(process, 2, PAST_A_COMMIT)
        send(signal.SIGKILL, jobs.last("start", 1)["pid"], *jobs.last("step", 1)["workers"])
        jobs.wait_for_training(process, 2, 2)
        print(capfd.readouterr().err)  # the crash has its tracebacks
        process.send_signal(signal.SIGTERM)
        second = preempted_at(process)

        # The same command again, as after a requeue. This scheduler signals every process.
        process = jobs.start(rollback, workers=2)
        jobs.wait_for_training(process, 2, 2)
        workers = [pid for rank in range(2) for pid in jobs.last("step", rank)["workers"]]
        assert len(workers) == 4
        ranks = [jobs.last("start", rank)["pid"] for rank in range(2)]
        send(signal.SIGUSR1, process.pid, jobs.last("start", 0)["agent"], *ranks, *workers)
        last = preempted_at(process)

    fresh, rolled_back, restarted, requeued = (step for step, _ in jobs.starts())
    assert (fresh, rolled_back, requeued) == (0, SAVE_EVERY, second)
    assert restarted >= 2 * SAVE_EVERY
    history = jobs.history()
    for rank, (batches, losses) in enumerate(run_ranks(2, uninterrupted, last)):
        assert {step: entries[rank]["batch"] for step, entries in history.items()} == batches
        assert {step: entries[rank]["loss"] for step, entries in history.items()} == losses


def test_two_agents_lose_a_node_and_take_one_back(tmp_path, s3_location):
    def node(index):
        settings = {"RDZV_ENDPOINT": f"127.0.0.1:{port}", "LOCAL_ADDR": "127.0.0.1", "NNODES": "1:2"}
        return jobs.start([ROOT / "launch/elastic.sh", s3_location], workers=0, NODE_INDEX=str(index), **settings)

    with reserved_port() as port, Jobs(tmp_path) as jobs:
        first, second = node(0), node(1)
        jobs.wait_for_training(first, 2, PAST_A_COMMIT)
        lost = next(entry for entry in reversed(jobs.log()) if entry.get("node") == "1")
        send(signal.SIGKILL, lost["agent"], lost["pid"], second.pid)
        jobs.wait_for_training(first, 1, PAST_A_COMMIT)
        replacement = node(1)
        jobs.wait_for_training(first, 2, PAST_A_COMMIT)
        jobs.finish()
        assert [first.wait(PATIENCE), replacement.wait(PATIENCE)] == [0, 0]

    assert len(open_store(s3_location).names("finished")) == 1
    starts = jobs.starts()[-3:]  # on a slow machine the first node may have begun alone
    assert [size for _, size in starts] == [2, 1, 2]
    assert starts[0][0] < starts[1][0] < starts[2][0]
    batches = {step: [i for entry in entries for i in entry["batch"]] for step, entries in jobs.history().items()}
    assert batches == Trainer().train(committed_steps(s3_location)[-1]).batches


def test_nodes_that_are_killed_at_random_instants_cost_two_steps_at_most(tmp_path, s3_location):
    def node(index):
        settings = {"RDZV_ENDPOINT": f"127.0.0.1:{port}", "LOCAL_ADDR": "127.0.0.1", "NNODES": "2:3"}
        settings |= {"NODE_INDEX": str(index), "LOCAL_DIR": str(tmp_path / f"node-{index}")}
        return jobs.start([ROOT / "launch/elastic.sh", s3_location], workers=0, **settings)

    def at_a_random_instant(index):
        """The last start on that node."""
        time.sleep(rng.uniform(0, 0.5))
        return next(entry for entry in reversed(jobs.log()) if entry.get("node") == str(index))

    rng = random.Random(0)
    with reserved_port() as port, Jobs(tmp_path) as jobs:
        first, second, third = map(node, range(3))
        jobs.wait_for_training(first, 3, PAST_A_COMMIT)
        send(signal.SIGKILL, at_a_random_instant(2)["pid"])
        jobs.wait_for_training(first, 3, 3)
        lost = at_a_random_instant(1)
        send(signal.SIGKILL, lost["agent"], lost["pid"], second.pid)
        shutil.rmtree(tmp_path / "node-1", ignore_errors=True)
        jobs.wait_for_training(first, 2, 3)
        empty = node(3)
        jobs.wait_for_training(first, 3, 3)
        jobs.finish()
        assert [agent.wait(PATIENCE) for agent in (first, third, empty)] == [0, 0, 0]

    trained, resumes = {}, 0
    for entry in (entry for entry in jobs.log() if entry["rank"] == 0):
        if "step" in entry:
            trained = {step: weights for step, weights in trained.items() if step < entry["step"]}
            trained[entry["step"]] = entry["weights"]
        elif entry["start"]:
            assert (entry["tier"], entry["weights"]) == ("local", trained[entry["start"]])
            assert max(trained) - entry["start"] <= 2
            resumes += 1
        else:
            assert len(trained) <= 2
    assert resumes >= 3
    batches = {step: [i for entry in entries for i in entry["batch"]] for step, entries in jobs.history().items()}
    assert batches == Trainer().train(committed_steps(s3_location)[-1]).batches


def test_a_node_that_starts_after_the_job_has_finished_exits_0(tmp_path, run, capfd):
    def node(index, **variables):
        settings = {"RDZV_ENDPOINT": f"127.0.0.1:{port}", "LOCAL_ADDR": "127.0.0.1", "NODE_INDEX": str(index)}
        settings["RDZV_CONF"] = "last_call_timeout=1" if index == 0 else "read_timeout=1"
        return jobs.start([ROOT / "launch/elastic.sh", run], workers=0, **settings, **variables)

    with reserved_port() as port, Jobs(tmp_path) as jobs:
        jobs.finish()
        assert node(0).wait(PATIENCE) == 0
        late, of_the_next_job = node(1), node(1, RDZV_ID="next")
        assert [late.wait(PATIENCE), of_the_next_job.wait(PATIENCE)] == [0, 1]
    assert jobs.starts() == [(0, 1)]
    assert capfd.readouterr().err.count("the job has finished") == 1
