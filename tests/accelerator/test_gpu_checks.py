"""The checks of `make test-gpu`, on the simulated device."""

import pytest

from tests.gpu.checks import CHECKS

from .jobs import on_device

NOT_SIMULATED = {"cuda-graph", "rnn-dropout", "rnn-dropout-resume", "nccl-unused", "gloo-beside-nccl", "figures"}
NOT_SIMULATED |= {"fsdp1", "fsdp1-offload", "optimizers", "trainer", "accelerate", "lightning"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKS if name not in NOT_SIMULATED])
def test_a_check_passes(name, run):
    on_device(CHECKS[name].function, run, ranks=CHECKS[name].ranks)
