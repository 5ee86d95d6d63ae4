import copy
import os
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist

from dist_ckpt import RankLostError
from launch import demo, train
from tests.launch.watching import ROOT
from tests.support.ranks import RankGroup, run_ranks
from tests.support.s3 import reserved_port


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_demo_passes(tmp_path):
    command = [sys.executable, ROOT / "launch/demo.py"]
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rank 1 died while step-00000016" in done.stdout
    assert done.stdout.count("\nok ") == 5


def test_each_of_the_demo_s_checks_can_fail():
    whole = {step: {"loss": step, "weights": step, "batch": step} for step in range(demo.STEPS + 1)}
    resumed = {step: entry for step, entry in whole.items() if step >= demo.RESUMED_AT}

    from_peer = {step: entry for step, entry in whole.items() if step >= demo.KILL_AT - 1}

    def changed(step, field, records=resumed):
        records = copy.deepcopy(records)
        records[step][field] = -1
        return records

    def failures(same=resumed, smaller=from_peer):
        return [number for number, holds in enumerate(demo.checks(whole, same, smaller).values()) if not holds]

    assert failures() == []
    assert failures(same=whole) == [0]
    assert failures(same=changed(demo.STEPS, "loss")) == failures(same=changed(demo.STEPS, "weights")) == [1]
    assert failures(smaller=resumed) == [2]
    assert failures(smaller=changed(demo.KILL_AT - 1, "weights", from_peer)) == [3]
    assert failures(smaller=changed(demo.STEPS, "batch", from_peer)) == [4]


class Stop(Exception):
    pass


def train_whole_and_in_two_parts(rank, folder):
    dist.init_process_group = dist.destroy_process_group = lambda *args, **options: None  # the fork has its group

    def job(name, stop_at=None):
        def observe(step, model, batch, loss):
            if step == stop_at:
                raise Stop
            seen[step] = [weight.tolist() for weight in model.parameters()]

        seen = {}
        options = ["--parallel=ddp", "--steps=7", "--save-every=3", "--batch=6", "--width=8", "--layers=1"]
        try:
            train.train(train.parse_arguments([*options, f"--location={folder / name}"]), observe)
        except Stop:
            return None
        return seen

    whole, _, resumed = job("whole"), job("parts", stop_at=5), job("parts")
    assert resumed == {step: whole[step] for step in range(3, 8)}
    assert list(job("parts")) == [7]  # a finished run trains no further


def test_train_py_resumes_bit_for_bit_under_ddp(tmp_path):
    run_ranks(3, train_whole_and_in_two_parts, tmp_path)


def test_train_py_gives_up_on_a_silent_rank_after_its_timeout(tmp_path):
    def job(rank, port):
        def observe(step, model, batch, loss):
            if (rank, step) == (1, 2):
                os.kill(os.getpid(), signal.SIGSTOP)

        dist.barrier()
        dist.destroy_process_group()
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        options = ["--timeout=5", "--batch=2", "--width=8", "--layers=1", f"--location={tmp_path}"]
        # The silence is met in the next training step, or else in the vote of maybe_save.
        with pytest.raises((RuntimeError, RankLostError), match=r"Timed out waiting 5000ms|timeout of 5 s"):
            train.train(train.parse_arguments(options), observe)

    with reserved_port() as port, RankGroup(2, job, port) as ranks:
        assert ranks.results(100, ignore=[1])[0] is None
