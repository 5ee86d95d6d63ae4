"""A restore from a local disk verifies in one pass and copies in a second. Things can happen between the two."""

import os
import resource
import shutil
import threading
from pathlib import Path

import pytest
import torch

from dist_ckpt import Checkpointer, PartialRestoreError
from dist_ckpt.format import shards
from dist_ckpt.storage import file_io, mounts
from dist_ckpt.transfer.intake import Intake
from tests.support.ranks import run_ranks
from tests.support.runs import folder_of, restore_tiny, save_steps

ELEMENTS = 2**20


def state_of(value):
    return {"weights": torch.full((ELEMENTS,), float(value))}


def save(run):
    with Checkpointer(run, state_of(1)) as ckpt:
        return Path(ckpt.save(1))


def between_the_passes(monkeypatch, action):
    overwrite = Intake.overwrite_live
    monkeypatch.setattr(Intake, "overwrite_live", lambda self: (action(), overwrite(self)))


def open_files_in(folder):
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


def flip_a_bit(file):
    with open(file, "r+b") as stream:
        stream.seek(-5, os.SEEK_END)
        stream.write(b"\x55")


def test_a_checkpoint_that_is_deleted_between_the_passes_is_still_restored(run, monkeypatch):
    folder, state = save(run), state_of(-1)
    between_the_passes(monkeypatch, lambda: shutil.rmtree(folder))
    with Checkpointer(run, state) as ckpt:
        assert ckpt.restore().step == 1
        assert not open_files_in(run)
    assert state["weights"].unique().tolist() == [1]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda file: os.truncate(file, 2**21)], ids=["flipped", "truncated"])
def test_damage_between_the_passes_is_an_error_and_reaches_no_tensor(run, monkeypatch, damage):
    (file,), state = save(run).glob("*.safetensors"), state_of(-1)
    between_the_passes(monkeypatch, lambda: damage(file))
    with Checkpointer(run, state) as ckpt:
        with pytest.raises(PartialRestoreError, match=file.name):
            ckpt.restore()
        assert not open_files_in(run)
    assert set(state["weights"].unique().tolist()) <= {-1, 1}


def test_a_network_mount_is_read_once_so_that_files_may_vanish_afterwards(run, monkeypatch):
    folder, state = save(run), state_of(-1)
    monkeypatch.setattr(mounts, "_OWN_DISKS", set())
    between_the_passes(monkeypatch, lambda: [os.truncate(file, 0) for file in folder.iterdir()])
    with Checkpointer(run, state) as ckpt:
        ckpt.restore()
    assert state["weights"].unique().tolist() == [1]


def test_a_read_that_timed_out_does_not_write_to_a_tensor_later(run, monkeypatch):
    save(run)
    state, resume, read, stuck = state_of(-1), threading.Event(), file_io.read_vector, []

    def stall(*arguments):
        stuck.append(threading.current_thread())
        resume.wait()
        read(*arguments)

    between_the_passes(monkeypatch, lambda: monkeypatch.setattr(file_io, "read_vector", stall))
    monkeypatch.setattr("dist_ckpt.storage.open_files._SHARE_OF_LIMIT", 2**40)  # so that the late read succeeds
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 1024))
    with Checkpointer(run, state, timeout=1) as ckpt, pytest.raises(PartialRestoreError, match="no answer"):
        ckpt.restore()
    resume.set()
    stuck[0].join(0.3)  # the thread is kept for reuse, so this only gives it time
    assert state["weights"].unique().tolist() == [-1]


@pytest.mark.parametrize("hard_limit", [100, 1000])
def test_a_checkpoint_may_have_more_files_than_the_process_has_descriptors(run, monkeypatch, hard_limit):
    monkeypatch.setattr(shards, "MAX_PIECES_PER_FILE", 1)
    state = {"many": {str(number): torch.full((3,), number) for number in range(120)}}
    with Checkpointer(run, state) as ckpt:
        folder = ckpt.save(1)
    if hard_limit > 120:
        between_the_passes(monkeypatch, lambda: shutil.rmtree(folder))

    def restore(rank):
        inherited = len(os.listdir("/dev/fd"))  # from the tests before this one
        limits = inherited + 100, inherited + hard_limit
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for tensor in state["many"].values():
            tensor.zero_()
        with Checkpointer(run, state) as ckpt:
            ckpt.restore()
        assert [int(tensor[0]) for tensor in state["many"].values()] == list(range(120))
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits

    run_ranks(1, restore)


def test_the_files_of_a_skipped_checkpoint_are_closed(run):
    save_steps(run, [1, 2])
    flip_a_bit(next(Path(folder_of(run, 2).url).glob("*.safetensors")))
    assert restore_tiny(run).step == 1
    assert not open_files_in(run)
