"""Short stories on a real disk, each of which goes wrong without the guard that it is named after."""

import contextlib
import errno
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest

from dist_ckpt import Checkpointer, CheckpointError, DivergedError, FencedError, StorageError
from dist_ckpt.dcp import writer
from dist_ckpt.run import commit
from dist_ckpt.run.deletion import delete_entry
from dist_ckpt.run.ledger import Ledger
from dist_ckpt.run.retention import Keep
from dist_ckpt.run.run import Run
from dist_ckpt.run.upkeep import apply_retention
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.storage import open_store
from dist_ckpt.storage.local import LocalStore
from dist_ckpt.tiers.copying import publish_copy, unvouched_ranks
from tests.support.commands import dist_ckpt
from tests.support.histories import NamedJob, train
from tests.support.runs import committed_steps, flip_byte, folder_of, read_file, restore_tiny, save_steps, tiny_state


def unsettled_manifest(run):
    late = []

    def delay(store, path, data):
        late.append((store, path, data))
        raise StorageError("No answer.")

    with Checkpointer(run, tiny_state(2)) as ckpt:
        ckpt.save(1)
        with mock.patch.object(LocalStore, "create", delay), pytest.raises(StorageError):
            ckpt.save(2)
    LocalStore.create(*late[0])
    assert restore_tiny(run).step == 2


def manifest_over_swept_files(run):
    create = LocalStore.create

    def after_a_successor(store, path, data):
        patch.stop()
        save_steps(run, [3])
        return create(store, path, data)

    with Checkpointer(run, tiny_state(1)) as ckpt, pytest.raises(FencedError):
        ckpt.save(1)
        (patch := mock.patch.object(LocalStore, "create", after_a_successor)).start()
        ckpt.save(2)
    assert committed_steps(run) == [1, 3]


@contextlib.contextmanager
def out_of_reach(folder):
    """A file in its place cannot be listed."""
    shutil.move(folder, f"{folder}-away")
    Path(folder).touch()
    yield
    Path(folder).unlink()
    shutil.move(f"{folder}-away", folder)


def missed_backup(run):
    backup, settled = f"{run}-backup", threading.Event()

    def on_event(event):
        if (event.kind, event.step) in (("backup_failed", 200), ("deleted", 9000)):
            settled.set()

    train(run, [100], backup_to=backup)
    train(f"{run}-other", [9000], backup_to=backup)
    with out_of_reach(backup):
        job = NamedJob(run, backup_to=backup, backup_keep_last=1, backup_timeout=0.1, on_event=on_event)
        job.resume()
    with job:
        job.train([200])
        assert settled.wait(30)
    assert 9000 in committed_steps(backup)


def renewal_after_late_registration(run):
    backup, copied = f"{run}-backup", threading.Event()
    train(run, [100], backup_to=backup)
    with NamedJob(f"{run}-other", every_steps=1000, backup_to=backup) as idle:
        idle.maybe_save(idle.resume()[0] + 1)
    with out_of_reach(backup):
        job = NamedJob(run, backup_to=backup, backup_timeout=1)
        job.resume()
        job.train([200])
    with job:
        for _ in range(100):
            if job._job.coordinator.lease.needs_renewal or copied.wait(0.01):
                break
        job.train([300])
    assert committed_steps(backup)[-1] == 300


def parted(run, *, steps, is_registered):
    """The run has step 200 of generation 2, and the backup has `steps` of a later job that never saw it."""
    backup = f"{run}-backup"
    train(run, [100], backup_to=backup)
    with NamedJob(run, every_steps=1000, backup_to=backup if is_registered else None) as job:
        job.maybe_save(job.resume()[0] + 1)
        if job._job._backup:
            job._job._backup.stop()
            job._job._backup = None
        job.train([200])
    for step in steps:
        train(f"{run}-other", [step], backup_to=backup)
    with pytest.raises(DivergedError):
        train(run, backup_to=backup)


def step_of_the_later_job(run):
    parted(run, steps=[150], is_registered=True)


def claims_of_the_later_job(run):
    parted(run, steps=[300, 400], is_registered=False)


def unseen_work_is_kept(run):
    train(run, [100])
    shutil.copytree(run, f"{run}-fork")
    train(f"{run}-fork", [110, 120])
    train(run, [200])
    train(run, [300])
    stray = folder_of(f"{run}-fork", 120)
    shutil.copytree(stray.url, Path(run, stray.name))
    dist_ckpt("prune", run, "--keep-last", 1)
    assert committed_steps(run) == [120, 300]


def whole_before_older_ones_go(run):
    train(run, [1, 2])
    folder_of(run, 2).delete("rank-00000-000.safetensors")
    ledger = Ledger(Run(open_store(run)))
    ledger.refresh()
    apply_retention(ledger, Keep(1), print, 1)
    assert committed_steps(run) == [1, 2]


def fence_before_retention(run):
    with NamedJob(run, keep_last=1) as old:
        old.train([1])
        train(run, [2, 3])
        full = OSError(errno.ENOSPC, "No space left")
        with mock.patch.object(LocalStore, "_temporary", side_effect=full), pytest.raises(CheckpointError):
            old.train([4])
    assert committed_steps(run) == [1, 2, 3]


def own_commit_before_retention(run):
    train(run, [1, 2, 3])
    with mock.patch.object(commit, "publish", side_effect=StorageError("No answer.")), pytest.raises(StorageError):
        train(run, [2], which=1, keep_last=1)
    assert committed_steps(run) == [1, 2, 3]


def unpublished_copy(run):
    train(run, [1])
    original = folder_of(run, 1)
    shutil.copytree(original.url, f"{run}-copy/{original.name}", ignore=shutil.ignore_patterns("manifest.json"))
    return Checkpoint(original), open_store(f"{run}-copy").child(original.name)


def copy_durable_before_its_manifest(run):
    checkpoint, copy = unpublished_copy(run)
    flushed = []
    with mock.patch.object(LocalStore, "sync", lambda store, path="": flushed.append(sorted(store.names(path)))):
        publish_copy(checkpoint, copy)
    assert ["rank-00000-000.safetensors", "rank-00000.json"] in flushed


def files_checked_after_the_copy(run):
    (checkpoint, copy), publish = unpublished_copy(run), commit.publish

    def after_a_sweep(folder, manifest):
        folder.delete("rank-00000.json")
        publish(folder, manifest)

    with mock.patch.object(commit, "publish", after_a_sweep), pytest.raises(StorageError):
        publish_copy(checkpoint, copy)
    assert "manifest.json" not in copy.names()


def checkpoint_that_has_just_arrived(run):
    train(f"{run}-old", [9000])

    def after_a_copy(store):
        dist_ckpt("backup", f"{run}-old", run)
        return True

    with mock.patch("dist_ckpt.run.places.shows_commits", after_a_copy):
        assert train(run) == (9000, "")


def receipts_of_other_ranks(run):
    train(run, [1])
    shutil.copytree(folder_of(run, 1).url, f"{run}-copy")
    flip_byte(copy := open_store(f"{run}-copy"), "rank-00000.json")
    assert unvouched_ranks(Checkpoint(folder_of(run, 1)), copy, [0]) == [0]


def owner_of_the_claim(run):
    save_steps(f"{run}-rival", [1])
    with mock.patch.object(LocalStore, "honours_create", return_value=False), Checkpointer(run, tiny_state()) as ckpt:
        ckpt.save(1)
        shutil.copy(f"{run}-rival/generations/000001", f"{run}/generations")
        with contextlib.suppress(FencedError):
            ckpt.save(2)
    assert committed_steps(run) == [1]


def committed_since_the_listing(run):
    save_steps(run, [1])
    folder = folder_of(run, 1)
    manifest = read_file(folder, "manifest.json")
    folder.delete("manifest.json")
    ledger = Ledger(Run(open_store(run)))
    (unfinished,) = ledger.refresh().entries
    folder.put("manifest.json", manifest)
    delete_entry(ledger, unfinished)
    assert committed_steps(run) == [1]


def byte_coverage(run):
    plan_files = writer.plan_files
    with (
        mock.patch.object(writer, "plan_files", lambda rank, chunks: plan_files(rank, chunks[:-1])),
        contextlib.suppress(CheckpointError),
    ):
        save_steps(run, [1])
    assert committed_steps(run) == []


SCENARIOS = {
    scenario.__name__.replace("_", " "): scenario
    for scenario in (
        unsettled_manifest,
        manifest_over_swept_files,
        renewal_after_late_registration,
        step_of_the_later_job,
        claims_of_the_later_job,
        unseen_work_is_kept,
        whole_before_older_ones_go,
        receipts_of_other_ranks,
        checkpoint_that_has_just_arrived,
        fence_before_retention,
        own_commit_before_retention,
        copy_durable_before_its_manifest,
        files_checked_after_the_copy,
        missed_backup,
        owner_of_the_claim,
        committed_since_the_listing,
        byte_coverage,
    )
}
