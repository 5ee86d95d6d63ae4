"""Runs on a real FUSE mount."""

import contextlib
import errno
import os
import random
import threading

import pytest
import torch

from dist_ckpt import Checkpointer, StorageError
from dist_ckpt.errors import MissingFileError
from dist_ckpt.storage import file_io, open_store, retries
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.threads import start
from tests.support.commands import dist_ckpt
from tests.support.fuse import FuseMount
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, folder_of, restore_tiny, save_steps, tiny_state

DATA = random.Random(0).randbytes(9 * 2**20 + 123)


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_PAUSE", 0.01)
    with contextlib.ExitStack() as stack:
        yield lambda **names: stack.enter_context(FuseMount(tmp_path, **names))


@pytest.fixture
def fuse(mounted):
    return mounted()


def test_a_mount_without_fallocate_gets_large_writes_in_order(fuse):
    fuse.fail("truncate", errno.EPERM)
    open_store(fuse.point).put("file", DATA)
    assert (fuse.backing / "file").read_bytes() == DATA
    assert fuse.count("write") <= len(DATA) // 2**16


def test_a_full_mount_is_full(fuse):
    fuse.fail("write", errno.ENOSPC)
    with pytest.raises(StorageError) as failure:
        open_store(fuse.point).put("file", DATA)
    assert failure.value.is_full and fuse.contents() == []


@pytest.mark.parametrize(("code", "after"), [(errno.ESTALE, False), (errno.ETIMEDOUT, True), (errno.EAGAIN, False)])
def test_a_job_goes_on_when_each_kind_of_call_fails_once(fuse, caplog, code, after):
    run, kinds = fuse.point / "run", ["getattr", "readdir", "mkdir", "rmdir", "unlink", "rename", "link", "create"]
    kinds += ["open", "read", "write", "flush", "fsync", "fsyncdir"]
    save_steps(run, [0])
    for step, kind in enumerate(kinds, 1):
        fuse.fail(kind, code, "step-", once=True, after=after)
        save_steps(run, [step], keep_last=1)
        assert not fuse.is_armed(kind) and committed_steps(fuse.backing / "run") == [step], kind
    assert restore_tiny(run).step == len(kinds)
    assert [line for line in caplog.text.splitlines() if line.startswith("WARNING")] == []
    assert not [name for name in fuse.contents() if name.endswith(".tmp")]


def test_calls_that_are_sent_twice(fuse, caplog):
    for call in ("rename", "unlink", "rmdir"):
        fuse.fail(call, errno.ENOENT, after=True)
    for call in ("link", "create", "mkdir"):
        fuse.fail(call, errno.EEXIST, after=True)
    save_steps(fuse.point / "run", [1, 2], keep_last=1)
    assert committed_steps(fuse.point / "run") == [2] and restore_tiny(fuse.point / "run").step == 2
    assert "WARNING" not in caplog.text and not [name for name in fuse.contents() if name.endswith(".tmp")]


def test_a_file_that_another_client_deletes_during_a_read_is_missing(fuse, monkeypatch):
    (fuse.backing / "file").write_bytes(DATA)
    read = file_io.read_vector
    monkeypatch.setattr(file_io, "read_vector", lambda *args: (fuse.backing / "file").unlink() or read(*args))
    with pytest.raises(MissingFileError):
        open_store(fuse.point).read_into("file", 0, [memoryview(bytearray(10))])


def test_retention_beside_a_reader_that_keeps_a_file_open(fuse):
    run = fuse.point / "run"
    with Checkpointer(run, tiny_state(), keep_last=1) as ckpt:
        ckpt.save(1)
        folder = folder_of(run, 1)
        with open(folder.url_of("rank-00000-000.safetensors"), "rb"):
            ckpt.save(2)
            assert os.listdir(folder.root) and folder.names() == [] and committed_steps(run) == [2]
        ckpt.save(3)
    assert not os.path.exists(folder.root)


def test_a_restart_of_the_mount_is_waited_for_and_nothing_is_written_beneath_it(fuse, monkeypatch):
    store, failures, outlook = open_store(fuse.point / "run"), threading.Semaphore(0), LocalStore._outlook
    monkeypatch.setattr(LocalStore, "_outlook", lambda *args: failures.release() or outlook(*args))
    store.put("old", b"")
    fuse.crash()
    writing = start(lambda: store.put("new", DATA))
    assert failures.acquire(timeout=60)
    fuse.unmount()
    listing = start(store.names)
    for _ in range(10):
        assert failures.acquire(timeout=60)
    assert os.listdir(fuse.point) == []
    fuse.mount()
    writing.result()
    assert "old" in listing.result() and (fuse.backing / "run/new").read_bytes() == DATA


def test_a_flush_that_the_end_of_the_mount_cut_off_is_not_repeated(fuse, monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: fuse.crash() or fsync(fd))
    with pytest.raises(StorageError, match=r"not connected\. If this lasts, the filesystem must be mounted again\.$"):
        open_store(fuse.point, deadline=30).sync()


def test_mountpoint_is_refused_with_the_url_and_can_still_be_read(mounted, tmp_path):
    fuse = mounted(fsname="mountpoint-s3")
    for call, code in (("rename", errno.ENOSYS), ("link", errno.ENOSYS), ("unlink", errno.EPERM)):
        fuse.fail(call, code)
    save_steps(fuse.backing / "old", [1])
    before = fuse.contents()
    for name in ("old", "new"):
        with pytest.raises(StorageError, match=f"Mountpoint for Amazon S3.*Use s3://BUCKET/{name} instead"):
            save_steps(fuse.point / name, [2])
    assert restore_tiny(fuse.point / "old").step == 1 and dist_ckpt("list", fuse.point / "old").code == 0
    assert dist_ckpt("backup", fuse.point / "old", tmp_path / "copy").code == 0
    assert "Use s3://BUCKET/copy" in " ".join(dist_ckpt("backup", tmp_path / "copy", fuse.point / "copy").err.split())
    ran = dist_ckpt("export", fuse.point / "old", fuse.point / "out/state.pt", "--format", "torch")
    assert "Export to a local disk" in " ".join(ran.err.split())
    assert fuse.contents() == before


@pytest.mark.parametrize("action", ["rename", "replace", "delete"])
def test_a_mount_that_cannot_commit_is_refused(mounted, action):
    fuse = mounted(fsname="models", subtype="goofys")
    if action == "replace":
        fuse.refuse_overwrites()
    else:
        fuse.fail(*(("rename", errno.ENOSYS) if action == "rename" else ("unlink", errno.EPERM)))
    with pytest.raises(StorageError, match=f"refuses to {action} a file.*Use s3://models/a/run instead"):
        save_steps(fuse.point / "a/run", [1])
    assert fuse.contents()[:3] == (["a", "a/run", "a/run/fence"] if action == "delete" else [])
    assert len(fuse.contents()) <= 4


def test_a_read_only_mount_can_be_restored_from(mounted):
    fuse = mounted(ro="")
    save_steps(fuse.backing / "run", [1])
    assert restore_tiny(fuse.point / "run").step == 1 and dist_ckpt("verify", fuse.point / "run").code == 0
    with pytest.raises(StorageError, match="Read-only"):
        save_steps(fuse.point / "run", [2])


def test_a_mount_without_hard_links_works_and_names_its_bucket(mounted, caplog):
    fuse = mounted(fsname="models", subtype="gcsfuse")
    fuse.fail("link", errno.ENOSYS)
    save_steps(fuse.point / "run", [1, 2], keep_last=1)
    assert restore_tiny(fuse.point / "run").step == 2
    assert "ignores create-if-absent" in caplog.text and "Use gs://models/run instead" in caplog.text


def test_three_ranks_save_through_stale_handles(fuse):
    def job(rank, is_saving):
        weights = torch.arange(2**21, dtype=torch.float32)
        state = {"weights": weights.clone() if is_saving else torch.zeros(2**21)}
        with Checkpointer(fuse.point / "run", state) as ckpt:
            ckpt.save_async(1) if is_saving else ckpt.restore()
        return torch.equal(state["weights"], weights)

    for call in ("write", "fsync", "rename", "read"):
        fuse.fail(call, errno.ESTALE, "safetensors", once=True)
    assert run_ranks(3, job, True) + run_ranks(2, job, False) == [True] * 5
    assert not any(map(fuse.is_armed, ("write", "fsync", "rename", "read")))
