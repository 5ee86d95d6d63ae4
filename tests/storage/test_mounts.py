"""The errors of network mounts, injected into the system calls."""

import errno
import itertools
import logging
import os
import random
import shutil
from pathlib import Path

import pytest
import torch

from dist_ckpt import Checkpointer, StorageError
from dist_ckpt.errors import MissingFileError
from dist_ckpt.sources.verify import verify
from dist_ckpt.storage import file_io, local, mounts, open_store, retries
from tests.support.commands import dist_ckpt
from tests.support.runs import committed_steps, entries, folder_of, restore_tiny, save_steps, tiny_state
from tests.support.system_calls import CALLS, SystemCalls

DATA = random.Random(0).randbytes(9 * 2**20 + 123)
GHOST = ".nfs000000000123abcd00000007"


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_PAUSE", 0.001)
    return SystemCalls(monkeypatch)


@pytest.fixture
def on_a_mount(monkeypatch):
    monkeypatch.setattr(mounts, "_OWN_DISKS", set())


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def in_parts(data):
    return (memoryview(data)[start : start + 2**20] for start in range(0, len(data), 2**20))


def resume_and_save(run):
    """A restore, a claim, a save and a deletion."""
    state = tiny_state()
    with Checkpointer(run, state, keep_last=1) as ckpt:
        assert ckpt.restore().step == 1 and torch.equal(state["weights"], tiny_state(1)["weights"])
        state["weights"].fill_(2)
        ckpt.save(2)


@pytest.mark.parametrize("after", [False, True], ids=["before its effect", "after its effect"])
@pytest.mark.slow
def test_any_one_call_of_a_job_may_find_a_stale_handle(run, tmp_path, calls, monkeypatch, caplog, after):
    monkeypatch.setattr(local, "_DIRECT_FROM", 4096)  # the shard takes the path of a large file
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # for speed
    monkeypatch.setattr("dist_ckpt.storage.retries._QUIET_SECONDS", 600)  # a busy machine is no outage
    save_steps(start := tmp_path / "start", [1])
    resume_and_save(shutil.copytree(start, run))
    expected, failed = tree(run), set()
    for number in itertools.count(1):
        shutil.rmtree(run)
        shutil.copytree(start, run)
        calls.fail(lambda name, args: len(calls.made) == number and errno.ESTALE, after=after)  # noqa: B023
        resume_and_save(run)
        if not calls.failed:
            break
        failed.update(where := calls.failed)
        calls.fail(lambda name, args: None)
        assert tree(run) == expected and not verify(entries(run)[0].open(), read_data=True), (number, where)
    assert failed >= set(CALLS) - {"ftruncate"}
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("replace", errno.ENOENT),
        ("link", errno.EEXIST),
        ("open", errno.EEXIST),
        ("mkdir", errno.EEXIST),
        ("unlink", errno.ENOENT),
        ("rmdir", errno.ENOENT),
    ],
)
def test_every_call_of_a_kind_may_be_sent_twice(run, tmp_path, calls, caplog, call, code):
    save_steps(plain := tmp_path / "plain", [1, 2], keep_last=1)
    calls.fail(lambda name, args: name == call and (name != "open" or args[1] & os.O_EXCL) and code, after=True)
    save_steps(run, [1, 2], keep_last=1)
    assert calls.failed and tree(run) == tree(plain) and restore_tiny(run).step == 2
    assert "create-if-absent" not in caplog.text


@pytest.mark.parametrize("old", [None, b"old"])
def test_a_rename_that_did_not_happen_is_not_taken_for_one_sent_twice(run, calls, old):
    store = open_store(run)
    store.put("file" if old else "other", b"old")
    calls.fail_once("replace", errno.ENOENT)
    with pytest.raises(StorageError, match="does not exist"):
        store.put("file", b"new")


@pytest.mark.parametrize("call", ["write", "fsync", "close", "replace"])
@pytest.mark.parametrize("name", ["EAGAIN", "ETIMEDOUT", "EINTR", "EBUSY", "ENOTCONN", "ESHUTDOWN", "EIO"])
def test_a_file_is_written_again_from_its_start(run, calls, on_a_mount, call, name):
    store = open_store(run)
    store.put("other", b"")
    calls.fail_once(call, getattr(errno, name))
    store.write("file", in_parts(DATA), len(DATA))
    assert calls.failed and calls.made.count("open") == 2
    assert tree(run) == ["file", "other"] and Path(run, "file").read_bytes() == DATA


def test_a_failing_disk_of_the_host_is_not_tried_again(run, calls):
    if not mounts.is_own_disk(run):
        pytest.skip("the temporary folder is on a network mount")
    calls.fail_once("write", errno.EIO)
    with pytest.raises(StorageError, match="Input/output"):
        open_store(run).put("file", b"data")
    assert tree(run) == []


def test_an_error_that_lasts_ends_at_the_deadline(run, calls):
    calls.fail(lambda name, args: errno.ESTALE)
    with pytest.raises(StorageError, match=r"Stale.*mounted again|no answer"):
        open_store(run, deadline=0.3).names()


@pytest.mark.parametrize("size", [10, 2**20])
def test_data_that_cannot_be_had_again_is_not_written(run, calls, size):
    def reusing():
        buffer = bytearray(size)
        for number in range(3):
            buffer[:] = bytes([number]) * size
            yield memoryview(buffer)

    def breaking():
        yield memoryview(bytes(size))
        raise OSError(errno.EAGAIN, "from the maker of the parts")

    store = open_store(run)
    store.write("sound", reusing(), 3 * size)
    assert store.read("sound", 3 * size) == b"".join(bytes([number]) * size for number in range(3))
    calls.fail_once("fsync", errno.ESTALE)
    for parts, message in ((reusing(), "has changed"), (breaking(), f"has {size} bytes")):
        with pytest.raises(StorageError, match=message):
            store.write("file", parts, 3 * size)
    assert tree(run) == ["sound"]


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.ENOTCONN])
def test_a_folder_flush_that_may_have_lost_names_is_final(run, calls, on_a_mount, code):
    store = open_store(run)
    store.put("file", b"")
    for flush in (store.sync, lambda: store.write("new/file", [], 0)):
        calls.fail_once("fsync", code)
        with pytest.raises(StorageError, match=os.strerror(code)):
            flush()


@pytest.mark.parametrize("call", ["mkdir", "fsync"])
def test_a_new_folder_is_flushed_even_if_a_try_failed(run, calls, monkeypatch, call):
    store, flushed = open_store(run), []
    store.put("file", b"")
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append(os.readlink(f"/proc/self/fd/{fd}")))
    calls.fail_once(call, errno.ESTALE, after=call == "mkdir")
    store.put("new/file", b"")
    assert calls.failed and os.path.realpath(run) in flushed


def test_a_busy_mount_does_not_cut_a_read_short(run, calls):
    store = open_store(run)
    store.put("file", b"data")
    calls.fail_once("read", errno.EAGAIN)
    assert store.read("file", 4) == b"data" and calls.failed


def test_a_file_that_another_client_deleted_is_missing(run, calls):
    store = open_store(run)
    store.put("file", b"data")
    with store.holding(["file"]) as view:
        os.unlink(f"{run}/file")
        calls.fail(lambda name, args: name == "preadv" and errno.ESTALE)
        with pytest.raises(MissingFileError):
            view.with_deadline(5).read_into("file", 0, [memoryview(bytearray(4))])


def test_a_stale_handle_does_not_pass_for_absence(run, calls, tmp_path):
    store = open_store(run)
    assert store.create("file", b"first")
    os.symlink(tmp_path, f"{run}/link")
    calls.fail_once("stat", errno.ESTALE)
    assert store.remove_link("link")

    def no_links_and_one_stale_look(name, args):
        is_first_look = name == "stat" and args[0].endswith("/file") and "stat" not in calls.failed
        return errno.EPERM if name == "link" else is_first_look and errno.ESTALE

    calls.fail(no_links_and_one_stale_look)
    assert not store.create("file", b"other") and store.read("file", 5) == b"first" and "stat" in calls.failed


def test_a_deleted_file_that_is_still_open_holds_up_only_its_folder(run):
    with Checkpointer(run, tiny_state(), keep_last=1) as ckpt:
        ckpt.save(1)
        ghost = Path(folder_of(run, 1).root, GHOST)
        ghost.write_bytes(b"data")
        ckpt.save(2)
        assert os.listdir(ghost.parent) == [GHOST] and committed_steps(run) == [2]
        assert not any(entry.is_stray for entry in entries(run))
        ghost.unlink()
        ckpt.save(3)
    assert not ghost.parent.exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_no_room_to_preallocate_means_full(run, monkeypatch, code):
    monkeypatch.setattr(file_io, "_set_direct", lambda fd, on: True)
    monkeypatch.setattr(file_io._libc, "fallocate", lambda *args: file_io.ctypes.set_errno(code) * 0 - 1)
    with pytest.raises(StorageError) as failure:
        open_store(run).put("file", DATA)
    assert failure.value.is_full and tree(run) == []


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP])
def test_a_mount_without_rename_is_refused_at_the_first_step(run, tmp_path, calls, code):
    calls.fail(lambda name, args: name in ("replace", "link") and code)
    with Checkpointer(run, tiny_state(), every_steps=1000) as ckpt:
        assert ckpt.restore() is None
        with pytest.raises(StorageError, match=r"refuses to rename a file.*s3://BUCKET/"):
            ckpt.maybe_save(1)
    assert tree(tmp_path) == []


def test_a_refusal_neither_piles_up_files_nor_outlasts_its_cause(run, calls):
    store = open_store(run)
    calls.fail(lambda name, args: name == "unlink" and errno.EPERM)
    for _ in range(3):
        with pytest.raises(StorageError, match=r"refuses to delete a file.*\.tmp is left"):
            store.put("file", b"")
    assert len(tree(run)) == 1
    calls.fail(lambda name, args: None)
    store.put("file", b"")
    assert tree(run) == ["file"]


@pytest.mark.parametrize(("code", "after"), [(errno.ESTALE, False), (errno.ESTALE, True), (errno.ENOENT, True)])
def test_an_export_is_put_in_place_though_a_rename_fails(run, tmp_path, calls, code, after):
    save_steps(run, [1])
    calls.fail_once("replace", code, "state.pt", after=after)
    assert dist_ckpt("export", run, tmp_path / "out/state.pt", "--format", "torch").code == 0
    assert calls.failed and tree(tmp_path / "out") == ["state.pt"]


@pytest.mark.parametrize(
    ("shown", "kind", "source", "url"),
    [
        ("/", "fuse", "mountpoint-s3", "Use s3://BUCKET/a/run "),
        ("/", "fuse.s3fs", "s3fs", "Use s3://BUCKET/a/run "),
        ("/", "fuse.goofys", "models:team", "Use s3://models/team/a/run "),
        ("/sub\\040path", "fuse.gcsfuse", "models", "Use gs://models/sub path/a/run "),
        ("/", "fuse", "blobfuse2", "Use az://CONTAINER/a/run "),
        ("/", "fuse.rclone", "remote:models/team", "such as s3://models/team/a/run "),
        ("/", "cifs", "//server/share", "such as s3://BUCKET/a/run "),
    ],
)
def test_the_url_behind_a_mount(tmp_path, monkeypatch, shown, kind, source, url):
    (table := tmp_path / "table").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "2 1 0:2 / /my\\040mnt rw - autofs systemd-1 rw\n"
        f"3 2 0:3 {shown} /my\\040mnt rw shared:1 - {kind} {source} rw\n"
        "4 3 0:4 / /my\\040mnt/a/r rw - tmpfs tmpfs rw\n"
    )
    monkeypatch.setattr(mounts, "_TABLE", table)
    assert url in mounts.Mount.of("/my mnt/a/run").advice("/my mnt/a/run")
