"""The checks of `make test-gpu`, on the simulated device."""

import pytest

from tests.gpu.checks import CHECKS

from .jobs import on_device


@pytest.mark.parametrize("name", [name for name, check in CHECKS.items() if check.on_cpu and "nccl" not in name and "rnn" not in name and name != "figures"])
def test_a_check_passes(name, run):
    on_device(CHECKS[name].function, run, ranks=CHECKS[name].ranks)
