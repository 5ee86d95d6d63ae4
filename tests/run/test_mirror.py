"""`backup_to=`."""

import shutil
import threading

import pytest

from dist_ckpt import Checkpointer, StorageError, UsageError
from dist_ckpt.storage.s3.store import S3Store
from tests.support.commands import dist_ckpt
from tests.support.proxy import ALWAYS, Proxy
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, flip_byte, folder_of, restore_tiny, save_steps, tiny_state
from tests.support.training import Trainer, assert_same


def test_a_job_loses_its_disk_and_resumes_from_the_bucket_at_another_size(run, s3_location):
    def first(rank):
        written, write = [], S3Store.write
        S3Store.write = lambda store, path, *args: (written.append(path), write(store, path, *args))
        trainer = Trainer("fsdp")
        with Checkpointer(run, trainer.state, every_steps=2, backup_to=s3_location) as ckpt:
            for step in trainer.steps(4):
                ckpt.maybe_save(step)
        return trainer.snapshot(), {path[:10] for path in written if path.startswith("rank-")}

    def second(rank):
        trainer = Trainer("fsdp", seed=7)
        with Checkpointer(run, trainer.state, backup_to=s3_location) as ckpt:
            restored, at_restore = trainer.resume(ckpt), trainer.snapshot()
            ckpt.save(trainer.train(5).step)
        return restored, at_restore

    results = run_ranks(3, first)
    assert [files for _, files in results] == [{f"rank-0000{rank}"} for rank in range(3)]
    shutil.rmtree(run)
    for restored, at_restore in run_ranks(2, second):
        assert (restored.step, restored.location.startswith(s3_location)) == (4, True)
        assert_same(at_restore, results[0][0])
    assert (committed_steps(run), committed_steps(s3_location)) == ([5], [2, 4, 5])
    assert dist_ckpt("verify", s3_location, "--all").code == 0


def test_the_newest_sound_checkpoint_of_either_place_is_restored(run, tmp_path):
    backup = str(tmp_path / "backup")
    save_steps(run, [1, 2], backup_to=backup)
    assert restore_tiny(run, backup_to=backup).location.startswith(run)
    flip_byte(folder_of(run, 2), "rank-00000-000.safetensors")
    assert restore_tiny(run, backup_to=backup).location == folder_of(backup, 2).url
    flip_byte(folder_of(backup, 2), "rank-00000.json")
    restored = restore_tiny(run, backup_to=backup)
    assert (restored.step, len(restored.skipped)) == (1, 2)


def test_each_place_has_its_own_retention(run, tmp_path):
    backup, state, arrived = str(tmp_path / "backup"), tiny_state(), threading.Semaphore(0)
    options = {"keep_last": 1, "backup_keep_last": 2, "backup_keep_every": 2}

    def on_event(event):
        if event.kind == "backed_up":
            arrived.release()

    with Checkpointer(run, state, backup_to=backup, on_event=on_event, **options) as ckpt:
        for step in range(1, 6):
            ckpt.save(step)
            assert arrived.acquire(timeout=60)
    assert (committed_steps(run), committed_steps(backup)) == ([5], [2, 4, 5])


def test_an_outage_is_reported_and_caught_up(run, s3_location, s3_endpoint):
    failed, state = threading.Event(), tiny_state()
    with Proxy(s3_endpoint) as proxy:
        proxy.add(403, "", ALWAYS)
        options = {"backup_to": s3_location, "backup_storage_options": proxy.options}
        with Checkpointer(run, state, on_event=lambda e: e.kind == "backup_failed" and failed.set(), **options) as ckpt:
            for step in (1, 2):
                ckpt.save(step)
            assert failed.wait(60) and committed_steps(s3_location) == []
            proxy.heal()
    assert committed_steps(s3_location) == [1, 2]


def test_a_silent_backup_holds_up_neither_saves_nor_the_end(run, s3_location, s3_endpoint, caplog):
    with Proxy(s3_endpoint) as proxy:
        proxy.add("silence", "PUT.*safetensors", ALWAYS)
        options = {"backup_to": s3_location, "backup_storage_options": proxy.options}
        save_steps(run, [1, 2, 3], backup_timeout=0.5, **options)
        assert (committed_steps(run), committed_steps(s3_location)) == ([1, 2, 3], [])
    assert "Step 3 is committed" in caplog.text and "not in the backup" in caplog.text


def test_an_unreachable_backup_beside_an_empty_run_is_no_fresh_start(run, s3_location):
    options = {"backup_to": s3_location.replace("bucket", "no-such-bucket")}
    with pytest.raises(StorageError, match="may not be a fresh run"):
        restore_tiny(run, **options)
    assert restore_tiny(run, backup_to=s3_location) is None
    save_steps(run, [1])
    assert restore_tiny(run, **options).step == 1


def test_a_job_that_forgot_to_restore_from_the_backup_is_refused(run, tmp_path):
    save_steps(tmp_path / "backup", [1])
    with pytest.raises(UsageError, match=r"Call restore\(\)"):
        save_steps(run, [2], resume=None, backup_to=tmp_path / "backup")


def test_two_runs_are_not_mixed(run, tmp_path):
    save_steps(run, [1])
    save_steps(tmp_path / "other", [2])
    with pytest.raises(UsageError, match="two different runs"):
        restore_tiny(run, backup_to=tmp_path / "other")
    with pytest.raises(UsageError, match="another location"):
        restore_tiny(run, backup_to=run + "/")
