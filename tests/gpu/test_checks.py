"""Keeps the GPU checks in working order where there is no GPU."""

import os
import sys
import time

import pytest

from tests.gpu.checks import CHECKS
from tests.gpu.runner import Check, CheckFailed, find_gpus, run_check

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the checks are written for Linux")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, check in CHECKS.items() if check.on_cpu])
def test_a_check_passes_on_the_cpu(name):
    if missing := CHECKS[name].missing():
        pytest.skip(f"needs {missing}")
    run_check(CHECKS[name], gpus=0)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (Check(lambda run, device: 1 / 0), "ZeroDivisionError"),
        (Check(lambda run, device: os._exit(3)), "exited with 3"),
        (Check(lambda run, device: time.sleep(60), seconds=0.1), "did not finish"),
    ],
)
def test_a_failure_is_reported(check, message):
    with pytest.raises(CheckFailed, match=message):
        run_check(check, gpus=0)


def test_a_missing_or_old_package_is_named():
    assert Check(print, needs=("torch", "torch<1", "no-such-package")).missing() == ["torch<1", "no-such-package"]


def test_hidden_gpus_are_not_found():
    assert find_gpus() == []
