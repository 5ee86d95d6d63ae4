"""Runs a function on forked ranks that have the simulated device."""

import torch

from tests.support.ranks import run_ranks

from . import backend


def on_device(function, *arguments, ranks=1):
    """Calls `function(*arguments, device)` on each rank. A fault that the device noticed fails the test."""

    def rank(_):
        backend.install()
        result = function(*arguments, torch.device("sim", 0))
        backend.check()
        return result

    return run_ranks(ranks, rank)


def simulated(test):
    """For a test of one rank, which takes `run` and `device`."""

    def forked(run):
        on_device(test, run)

    forked.__doc__ = test.__doc__
    return forked
