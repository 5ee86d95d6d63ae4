"""Each mutant removes one precaution from the library, and a test on the simulated device must then fail."""

import contextlib

import pytest
import torch

from dist_ckpt.state import copying, live, loans, pinned, uploads
from dist_ckpt.transfer import intake, loading, saving, snapshot
from tests.gpu import undisturbed

from . import test_placement, test_restoring, test_wrappers
from .jobs import on_device


def nothing(*arguments, **options):
    return contextlib.nullcontext()


def current_device_only(objects, wake=False):
    return [torch.device("sim", torch.accelerator.current_device_index())]


def streams(run):
    on_device(undisturbed.streams, run)


def other_device(run):
    test_placement.test_the_tensors_tell_the_device_when_the_current_one_is_another(run, "object")


def resetting_wrapper(run):
    test_wrappers.test_a_wrapper_is_restored_in_place(run, test_wrappers.Resetting, is_sharded=False)


def reused_buffers(run):
    test_restoring.test_a_restore_reuses_a_few_pinned_buffers_and_seldom_waits(run, low_memory=False)


def fallback(run):
    test_restoring.test_a_failed_attempt_is_freed_before_the_next(run, is_local=True, is_by_hand=False)


MUTANTS = {
    "a restore ignores the script's streams": (intake, "synchronize", nothing, streams, "races with"),
    "a buffer is refilled too early": (uploads, "_await", nothing, reused_buffers, "host memory changed"),
    "a failed attempt stays on the device": (loading, "free_leftovers", nothing, fallback, "device_peak"),
    "a save ignores the script's streams": (saving, "synchronize", nothing, streams, "races with"),
    "a snapshot is written too early": (snapshot, "finishing_copies", nothing, streams, "holds"),
    "a blocking save writes too early": (pinned, "finishing_copies", nothing, streams, "holds"),
    "the current device's generator is saved": (live, "devices_in_use", current_device_only, other_device, "not equal"),
    "a wait starts the current device": (copying, "using", nothing, other_device, "started the device"),
    "pinning starts the current device": (pinned, "using", nothing, other_device, "started the device"),
    "a wrapper overwrites what it is given": (loans.Loans, "guarded", nothing, resetting_wrapper, "stored bits"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, run, monkeypatch):
    owner, attribute, replacement, test, symptom = MUTANTS[name]
    monkeypatch.setattr(owner, attribute, replacement)  # the forked ranks inherit it
    with pytest.raises(AssertionError, match=symptom):
        test(run)
