"""URLs as they were typed, and the stores behind other fsspec drivers."""

import shutil
import sys

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dist_ckpt import StorageError, UsageError
from dist_ckpt.errors import MissingFileError
from dist_ckpt.launcher import torchrun
from dist_ckpt.storage import open_store
from tests.support.commands import dist_ckpt
from tests.support.environment import SECRET_KEY
from tests.support.runs import restore_tiny, save_steps


@pytest.mark.parametrize(
    ("typed", "shown", "file"),
    [
        ("memory://a/trial#2?x=%41/", "memory://a/trial#2?x=%41", "memory://a/trial#2?x=%41/f"),
        ("memory:///a", "memory:///a", "memory:///a/f"),
        ("memory://a", "memory://a", "memory://a/f"),
        ("ftp://me:p@ss@host:21/run", "ftp://me@host:21/run", "ftp://me@host:21/run/f"),
        ("ftp://host:21/run@2", "ftp://host:21/run@2", "ftp://host:21/run@2/f"),
        ("simplecache::s3://bucket/run", "simplecache::s3://bucket/run", "simplecache::s3://bucket/run/f"),
        ("zip://run::ftp://me:pw@host/a.zip", "zip://run::ftp://me@host/a.zip", "zip://run/f::ftp://me@host/a.zip"),
    ],
)
def test_a_url_is_kept_as_typed_without_its_password(typed, shown, file):
    store = open_store(typed)
    assert (store.url, store.url_of("f"), open_store(shown).url) == (shown, file, shown)


def test_a_password_with_a_slash_is_refused_and_not_shown():
    with pytest.raises(UsageError, match="cannot have a slash") as raised:
        open_store("ftp://me:top/secret@host/run")
    assert "secret" not in str(raised.value)


def test_a_run_in_an_archive(run, tmp_path):
    save_steps(run, [1])
    location = f"zip://run::file://{shutil.make_archive(str(tmp_path / 'runs'), 'zip', tmp_path, 'run')}"
    folder = next(name for name in open_store(location).names() if name.startswith("step-"))
    again = open_store(open_store(location).url_of(folder))
    assert again.sizes() == open_store(run).sizes(folder)


def test_a_missing_bucket_behind_any_driver(caplog):
    class Buckets(MemoryFileSystem):
        protocol = "buckets"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("buckets://"))

    fsspec.register_implementation("buckets", Buckets, clobber=True)
    for call in (lambda: open_store("buckets://typo/run").put("file", b""), open_store("buckets://typo/run").names):
        with pytest.raises(StorageError, match="typo does not exist"):
            call()
    Buckets().mkdir("/made")
    save_steps("buckets://made/run", [1])
    assert not Buckets().exists("/typo") and "buckets://made/run ignores create-if-absent" in caplog.text


def test_sftp_writes_beside_then_renames_and_warns_about_fencing(sftp_server, sftp_location, caplog):
    save_steps(sftp_location + "?1", [1, 2], keep_last=1)
    shown = sftp_location.replace(f":{SECRET_KEY}", "") + "?1"
    assert restore_tiny(shown, storage_options={"password": SECRET_KEY}).location.startswith(f"{shown}/step-00000002")
    assert f"{shown} ignores create-if-absent" in caplog.text and SECRET_KEY not in caplog.text
    assert sftp_server.written and all(name.endswith(".tmp") for name in sftp_server.written)
    assert [len(list(sftp_server.folder.glob(pattern))) for pattern in ("run[?]1/step-*", "**/*.tmp")] == [1, 0]


def test_sftp_connects_again(sftp_server, sftp_location):
    store = open_store(sftp_location)
    store.put("file", b"data")
    sftp_server.hang_up()
    assert store.read("file", 9) == b"data"


def test_a_failed_login_is_not_an_empty_run(sftp_location, tmp_path):
    alone = {"look_for_keys": False, "allow_agent": False}
    for location, options in [
        (sftp_location.replace(SECRET_KEY, "wrong-word"), alone),
        (sftp_location, alone | {"key_filename": str(tmp_path / "absent")}),
    ]:
        store = open_store(location, options)
        for call in (store.names, lambda store=store: store.read("file", 9)):
            with pytest.raises(StorageError, match=r"Authentication failed|absent") as raised:
                call()
            assert not isinstance(raised.value, MissingFileError) and "wrong-word" not in str(raised.value)


def test_resume_hands_a_urls_password_to_the_script_and_does_not_show_it(sftp_location, tmp_path, monkeypatch):
    save_steps(sftp_location, [1])
    seen, script = tmp_path / "seen", tmp_path / "train.py"
    script.touch()
    stand_in = f"import os; open({str(seen)!r}, 'w').write(os.environ['DIST_CKPT_RUN'])"
    monkeypatch.setattr(torchrun, "_TORCHRUN", (sys.executable, "-c", stand_in))
    result = dist_ckpt("resume", f"{sftp_location}/", "--", script)
    assert (result.code, seen.read_text()) == (0, f"{sftp_location}/") and SECRET_KEY not in str(result)
