"""launch/slurm.sbatch on a real SLURM. `make test-slurm` runs this; its name keeps it out of the other suites."""

import re
import sys

import pytest

from tests.launch.job import SAVE_EVERY
from tests.launch.test_torchrun import uninterrupted
from tests.launch.watching import Jobs
from tests.slurm.cluster import slurm_cluster, wait_until
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as started:
        yield started


class Batch:
    """tests/launch/job.py, submitted with the file's own options but for one GPU a node."""

    def __init__(self, cluster, folder, run):
        self.cluster, self.run, self.jobs, self.output = cluster, run, Jobs(folder), folder / "output"
        options = ["--parsable", "--gpus-per-node=1", f"--output={self.output}"]
        self.number = cluster.run("sbatch", *options, "launch/slurm.sbatch", run, "-m", "tests.launch.job", folder, 1)

    @property
    def status(self):
        job = self.cluster.job(self.number)
        return job["JobState"], int(job["Restarts"])

    def update(self, *settings):
        self.cluster.run("scontrol", "update", f"JobId={self.number}", *settings)

    def wait_for_training(self, attempt):
        def has_trained():
            assert self.status[0] in ("PENDING", "RUNNING")
            starts = self.jobs.starts()
            return len(starts) == attempt and self.jobs.log()[-1].get("step", 0) > starts[-1][0] + SAVE_EVERY

        wait_until(has_trained, f"attempt {attempt} had trained")

    def wait_for_the_end(self):
        wait_until(lambda: self.status[0] not in ("RUNNING", "COMPLETING"), "the attempt had ended")
        return self.status

    def saved_step(self):
        """The step that both ranks stopped at, which must be committed."""
        step = committed_steps(self.run)[-1]
        assert [self.jobs.last("step", rank)["step"] for rank in range(2)] == [step, step]
        assert f"Preempted: step {step} is committed" in self.output.read_text()
        assert "Traceback" not in self.output.read_text()
        return step


@pytest.fixture
def batch(cluster, tmp_path, run):
    submitted = Batch(cluster, tmp_path, run)
    yield submitted
    cluster.end_jobs()
    print(submitted.output.read_text(), file=sys.stderr)


def test_the_time_limit_saves_requeues_and_resumes_bit_for_bit(batch, run):
    batch.wait_for_training(1)
    batch.update("TimeLimit=3")  # minutes, so that SLURM's signal is due
    assert batch.wait_for_the_end() == ("PENDING", 1)
    saved = batch.saved_step()
    assert set(re.findall(r"Exited with exit code (\d+)", batch.output.read_text())) == {"75"}

    batch.update("TimeLimit=60")
    batch.wait_for_training(2)
    batch.jobs.finish()
    assert batch.wait_for_the_end() == ("COMPLETED", 1)

    assert batch.jobs.starts() == [(0, 2), (saved, 2)]
    history = batch.jobs.history()
    for rank, (batches, losses) in enumerate(run_ranks(2, uninterrupted, committed_steps(run)[-1])):
        assert {step: entries[rank]["batch"] for step, entries in history.items()} == batches
        assert {step: entries[rank]["loss"] for step, entries in history.items()} == losses


def test_scancel_saves_and_does_not_requeue(batch, cluster):
    batch.wait_for_training(1)
    cluster.run("scancel", batch.number)
    assert batch.wait_for_the_end() == ("CANCELLED", 0)
    assert batch.saved_step() > SAVE_EVERY
