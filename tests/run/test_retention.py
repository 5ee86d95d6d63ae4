"""What is kept, and that deleting can do no harm."""

import os
from pathlib import Path

import pytest
import torch

from dist_ckpt import Best, Checkpointer, CheckpointNotFoundError, CorruptCheckpointError, StorageError, UsageError
from dist_ckpt.run import pins
from dist_ckpt.storage import open_store
from dist_ckpt.storage.local import LocalStore
from tests.support.runs import committed_steps, entries, flip_byte, folder_of, restore_tiny, save_steps, tiny_state


def losses(**by_step):
    return {int(name[1:]): {"loss": value} for name, value in by_step.items()}


def test_last_every_pinned_and_best_combine(location):
    options = {"keep_last": 2, "keep_every": 5, "best": Best("loss", keep=2)}
    metrics = losses(s1=0.9, s2=0.1, s3=0.8, s4=0.5, s6=0.3, s7=0.7)
    save_steps(location, [1], metrics=metrics, **options)
    pins.pin(open_store(location), entries(location)[0].id)
    save_steps(location, range(2, 10), metrics=metrics, **options)
    assert [entry.id.step for entry in entries(location)] == [1, 2, 5, 6, 8, 9]
    assert restore_tiny(location, "best").metrics == {"loss": 0.1}


def test_everything_is_kept_by_default_and_the_later_save_of_a_step_wins(run):
    save_steps(run, [1, 2, 2, 3])
    assert committed_steps(run) == [1, 2, 2, 3]
    assert restore_tiny(run, 2).location.endswith("g1-3")
    save_steps(run, [3], keep_last=2)
    assert committed_steps(run) == [2, 3]


@pytest.mark.parametrize(("mode", "winner"), [("min", 2), ("max", 5)])
def test_a_nan_or_missing_metric_never_wins_and_never_costs_the_checkpoint(run, mode, winner):
    metrics = losses(s1=float("nan"), s2=torch.tensor(1.0), s3=-float("inf"), s5=2, s6=float("inf"), s7="n/a", s8=[1])
    save_steps(run, range(1, 9), metrics=metrics, best=Best("loss", mode))
    assert committed_steps(run) == list(range(1, 9))
    assert restore_tiny(run, "best").step == winner


def test_the_best_survives_a_restart_that_leaves_the_rule_out(run):
    save_steps(run, [1, 2], metrics=losses(s1=0.1, s2=0.5), best=Best("loss"), keep_last=1)
    save_steps(run, [3, 4], metrics=losses(s3=0.2), keep_last=1)
    assert committed_steps(run) == [1, 4]


@pytest.mark.parametrize("rule", [Best("accuracy"), Best("loss", "max")])
def test_a_changed_rule_is_refused(run, rule):
    save_steps(run, [1, 2], metrics=losses(s1=0.1, s2=0.5), best=Best("loss"))
    with pytest.raises(UsageError, match=r"ranks its checkpoints by 'loss' \(min\)"):
        save_steps(run, [3], best=rule, keep_last=1)
    assert committed_steps(run) == [1, 2]


def test_best_never_falls_back(run):
    save_steps(run, [1])
    with pytest.raises(CheckpointNotFoundError, match="saved without best="):
        restore_tiny(run, "best")
    save_steps(run, [2, 3], metrics=losses(s2=0.1, s3=0.5), best=Best("loss"))
    for name in ("rank-00000-000.safetensors", "manifest.json"):
        flip_byte(folder_of(run, 2), name)
        with pytest.raises(CorruptCheckpointError):
            restore_tiny(run, "best")


def test_abandoned_attempts_are_swept(location):
    save_steps(location, [1, 2])
    folder_of(location, 2).delete("manifest.json")
    events = []
    save_steps(location, [3], on_event=events.append)
    assert [entry.id.step for entry in entries(location)] == [1, 3]
    assert [(event.step, event.bytes > 0) for event in events if event.kind == "deleted"] == [(2, True)]


def test_only_the_library_s_own_files_are_deleted(run, tmp_path):
    save_steps(run, [1, 2])
    first, second = (Path(folder_of(run, step).url) for step in (1, 2))
    theirs = [first / "notes.txt", Path(run, "step-1"), Path(run, "train.log")]
    for path in theirs:
        path.write_text("mine")
    second.symlink_to(second.rename(tmp_path / "archived"))
    save_steps(run, [3], keep_last=1)
    assert committed_steps(run) == [3]
    assert [path.read_text() for path in theirs] == ["mine"] * 3 and os.listdir(first) == ["notes.txt"]
    assert restore_tiny(tmp_path / "archived").step == 2


def test_the_manifest_goes_first_and_a_failed_deletion_is_tried_again(run, monkeypatch, caplog):
    delete = LocalStore.delete

    def refuse_shards(store, path):
        if path.endswith(".safetensors"):
            raise StorageError("The disk is busy.")
        delete(store, path)

    with Checkpointer(run, tiny_state(), keep_last=1) as ckpt:
        ckpt.save(1)
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "delete", refuse_shards)
            ckpt.save(2)
        assert "could not be deleted" in caplog.text
        assert [(entry.id.step, entry.committed) for entry in entries(run)] == [(1, False), (2, True)]
        ckpt.save(3)
    assert [entry.id.step for entry in entries(run)] == [3]


@pytest.mark.parametrize(
    ("method", "is_local", "step"), [("read", True, 2), ("read_into", False, 2), ("read_into", True, 1)]
)
def test_a_reader_that_retention_overtakes_lists_again_unless_it_holds_the_files(
    run, monkeypatch, method, is_local, step
):
    monkeypatch.setattr(LocalStore, "is_local", lambda store: is_local)
    read, state = getattr(LocalStore, method), tiny_state(1)
    with Checkpointer(run, state, keep_last=1) as writer:
        writer.save(1)

        def late(store, path, *args):
            if path.startswith("rank-"):
                monkeypatch.setattr(LocalStore, method, read)
                state["weights"].fill_(2)
                writer.save(2)
            return read(store, path, *args)

        monkeypatch.setattr(LocalStore, method, late)
        restored = restore_tiny(run)
    assert (restored.step, restored.skipped) == (step, [])


def test_a_checkpoint_that_is_being_copied_stays(run):
    save_steps(run, [1])
    with pins.marking(open_store(run), entries(run)[0].id, "hold"):
        save_steps(run, [2, 3], keep_last=1)
        assert committed_steps(run) == [1, 3]
    save_steps(run, [4], keep_last=1)
    assert committed_steps(run) == [4]


def test_the_order_of_a_commit_on_disk(run, monkeypatch):
    save_steps(run, [1])
    calls, fsync = [], os.fsync

    def note_flush(fd):
        calls.append("flush folder" if os.path.isdir(f"/dev/fd/{fd}") else "flush file")
        fsync(fd)

    with Checkpointer(run, tiny_state(), keep_last=1) as ckpt:
        ckpt.save(ckpt.restore().step)
        monkeypatch.setattr(os, "fsync", note_flush)
        for name in ("replace", "link"):
            move = getattr(os, name)
            monkeypatch.setattr(os, name, lambda a, b, move=move: (calls.append(Path(b).name), move(a, b)))
        ckpt.save(2)
    names = ("rank-00000-000.safetensors", "rank-00000.json", "manifest.json")
    assert calls[:10] == ["flush folder", *(call for name in names for call in ("flush file", name, "flush folder"))]
