"""One contract for every store, and what is special to each."""

import errno
import functools
import os
import random
import threading
import uuid
from pathlib import Path

import pytest

from dist_ckpt import CorruptCheckpointError, StorageError, UsageError
from dist_ckpt.errors import MissingFileError
from dist_ckpt.storage import file_io, open_store
from dist_ckpt.threads import map_parallel
from tests.simulation.store import Disk, MemoryStore
from tests.support import s3
from tests.support.runs import committed_steps, restore_tiny, save_steps

DATA = random.Random(0).randbytes(9 * 2**20 + 123)


# A worker starts an emulator once, so the tests that need one stay together.
CLOUDS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("gcs", "azure")]
SLOW_SFTP = pytest.param("sftp", marks=pytest.mark.slow)


def new_location(request):
    if request.param == "fsspec":
        return f"memory://{uuid.uuid4().hex}/run"
    return request.getfixturevalue("run" if request.param == "disk" else f"{request.param}_location")


@pytest.fixture(params=["disk", "s3", *CLOUDS, "sftp", "fsspec"])
def anywhere(request):
    return new_location(request)


@pytest.fixture(params=["disk", "s3", *CLOUDS, SLOW_SFTP, "fsspec", "simulated disk", "simulated bucket"])
def open_any(request):
    """Opens one empty store, as often as it is called."""
    if request.param.startswith("simulated"):
        return functools.partial(MemoryStore, Disk("disk", posix=request.param.endswith("disk")), "disk/run")
    return functools.partial(open_store, new_location(request))


def read_range(store, offset, *sizes):
    buffers = [memoryview(bytearray(size)) for size in sizes]
    return store.read_into("file", offset, buffers), b"".join(buffers)


def test_files_ranges_and_listings(open_any):
    store, other = open_any(), open_any()
    assert (other.names(), other.sizes("absent")) == ([], {})
    store.write("file", [memoryview(DATA[:5]), memoryview(DATA[5:])], len(DATA))
    store.put("folder/empty", b"")
    assert (sorted(other.names()), other.sizes()) == (["file", "folder"], {"file": len(DATA)})
    assert (other.read("file", len(DATA)), other.read("folder/empty", 0)) == (DATA, b"")
    for view in (other, other.without_caching()):
        assert read_range(view, 4097, 3, 2**23 + 70_000) == (len(DATA), DATA[4097 : 4100 + 2**23 + 70_000])
        assert read_range(view, len(DATA) - 2, 4) == (len(DATA), DATA[-2:] + b"\0\0")
        assert read_range(view, len(DATA) + 1, 1) == (len(DATA), b"\0")
    with pytest.raises(CorruptCheckpointError, match="past the limit"):
        other.read("file", 10)
    store.delete("file")
    store.delete("file")
    for read in (lambda: other.read("file", 10), lambda: read_range(other, 0, 1)):
        with pytest.raises(MissingFileError):
            read()


def test_a_clone_is_a_file_of_its_own(open_any):
    store = open_any()
    store.put("a [1]/é+ %41", b"first")
    store.put("b/taken", b"old")
    if not store.url.startswith(("/", "s3:", "sim:")):
        with pytest.raises(StorageError, match="no server-side copy"):
            store.clone("a [1]/é+ %41", "b/new")
        return
    for name in ("b/taken", "b/taken", "c/new"):
        store.clone("a [1]/é+ %41", name)
    assert store.names("b") == ["taken"] and [link.names for link in store.links("b").values()] in ([3], [])
    store.put("c/new", b"second")
    store.delete("a [1]/é+ %41")
    assert store.read("b/taken", 9) == b"first"
    with pytest.raises(MissingFileError):
        store.clone("a [1]/é+ %41", "c/new")


def test_create_never_overwrites(open_any):
    store = open_any()
    assert [store.create("a/file", data) for data in (b"first", b"other", b"a longer one", b"x")] == [True] + [
        False
    ] * 3
    assert store.read("a/file", 99) == b"first"
    assert store.honours_create("a/file", b"first") != store.url.startswith("sftp")
    assert store.names("a") == ["file"]


@pytest.mark.parametrize("anywhere", ["disk", "s3", *CLOUDS, "fsspec"], indirect=True)
def test_a_race_to_create_has_one_winner(anywhere):
    if anywhere.startswith("s3") and s3.SERVER == "moto":
        pytest.skip("moto's create is not atomic")
    store = open_store(anywhere)
    for name in map(str, range(10)):
        won = map_parallel(lambda number: store.create(name, b"%d" % number), range(6), 6)  # noqa: B023
        assert won.count(True) == 1 and store.read(name, 9) == b"%d" % won.index(True)


def test_a_name_is_never_a_pattern(anywhere):
    odd, plain = f"{anywhere}/my rün[1] *?#%41", f"{anywhere}/my rün1 x"
    save_steps(plain, [1, 2])
    save_steps(odd + "/", [3, 4], keep_last=1)
    assert (committed_steps(plain), committed_steps(odd), restore_tiny(odd).step) == ([1, 2], [4], 4)


def test_local_locations_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "é run"
    typed = [folder, "~/é run/", "é run", "./x/../é run//", folder.as_uri(), f"file://{folder}", "file://~/é run"]
    assert {open_store(location).url for location in typed} == {str(folder)}
    assert open_store("S3://bucket//run/").url == "s3://bucket/run"


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("", "must be a path or a URL"),
        (None, "must be a path or a URL"),
        (Path("s3://bucket/run"), "lost a slash"),
        ("s3://", "bucket's name"),
        ("s3://localhost:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3://key:secret@bucket/run", "credentials in the usual"),
        ("http://127.0.0.1:9/bucket", "AWS_ENDPOINT_URL"),
        ("s4://bucket/run", "Cannot open s4://"),
    ],
)
def test_a_bad_location_is_refused(location, message):
    with pytest.raises(UsageError, match=message):
        open_store(location)


def test_a_mount_without_hard_links_or_direct_io(run, monkeypatch, caplog):
    def refuse(*args):
        raise OSError(errno.EPERM, "not here")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(file_io, "_set_direct", lambda fd, on: False)
    save_steps(run, [1])
    assert restore_tiny(run).step == 1 and "ignores create-if-absent" in caplog.text
    store = open_store(run).without_caching()
    store.put("file", DATA)
    assert read_range(store, 0, len(DATA)) == (len(DATA), DATA)


def test_a_dead_mount_costs_one_deadline(run, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(os, "listdir", lambda path: release.wait())
    with pytest.raises(StorageError, match=r"no answer in 0\.1 s"):
        open_store(run, deadline=0.1).names()
    release.set()
