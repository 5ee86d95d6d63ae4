"""Runs where a GPU exists. The checks are in a script, because this process and its forks hide the GPUs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.environment import GPUS


def visible_gpus(environment):
    if torch.version.cuda is None or not shutil.which("nvidia-smi"):
        return 0
    script = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), "cuda"])
def test_a_job_on_its_devices(run, device):
    """On the CPU this only keeps the script in working order."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {} if GPUS == "all" else {"CUDA_VISIBLE_DEVICES": GPUS}
    ranks = 1 if device == "cpu" else min(3, visible_gpus(environment))
    if not ranks:
        pytest.skip("there is no GPU")
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = Path(__file__).parent / "support" / "device_job.py"
    subprocess.run([*launcher, script, run, device], env=environment, check=True)
