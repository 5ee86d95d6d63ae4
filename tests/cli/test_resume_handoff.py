"""The job's side of `dist-ckpt resume`: it must restore what the plan showed."""

import shutil

import pytest

from dist_ckpt.errors import UsageError
from tests.support.runs import flip_byte, folder_of, restore_tiny, save_steps


def test_a_rollback_is_remembered_across_a_fallback(run, hand_over):
    save_steps(run, [1, 2])
    hand_over(run, step=1)
    save_steps(run, [3])
    flip_byte(folder_of(run, 3), "rank-00000-000.safetensors")
    save_steps(run, [4])  # falls back to step 1, which knows of no rollback
    assert restore_tiny(run).step == 4


def test_a_script_that_opens_another_run(run, tmp_path, hand_over, caplog):
    save_steps(run, [1, 2])
    save_steps(tmp_path / "second", [7])
    shutil.copytree(run, tmp_path / "copy")
    (tmp_path / "link").symlink_to(run)
    hand_over(run)
    for wrong in ("empty", "copy"):
        with pytest.raises(UsageError, match="Give both the same location"):
            restore_tiny(tmp_path / wrong)
    assert restore_tiny(tmp_path / "second").step == 7
    assert "but the script uses" in caplog.text
    hand_over(run, step=1)
    with pytest.raises(UsageError, match="Give both the same location"):
        restore_tiny(tmp_path / "second")
    assert restore_tiny(tmp_path / "link").step == 1


def test_a_job_that_would_miss_the_planned_checkpoint_does_not_start_fresh(run, tmp_path, hand_over):
    backup = tmp_path / "backup"
    save_steps(run, [1], backup_to=backup)
    shutil.rmtree(run)
    hand_over(run, backup=backup)
    with pytest.raises(UsageError, match="backup_to="):
        restore_tiny(run)
    assert restore_tiny(run, backup_to=backup).step == 1
    shutil.rmtree(backup)
    with pytest.raises(UsageError, match="the job sees none"):
        restore_tiny(run, backup_to=backup)


def test_a_garbled_handoff_is_a_clear_error(run, monkeypatch):
    for text in ("{", "[]"):
        monkeypatch.setenv("DIST_CKPT_RESUME", text)
        with pytest.raises(UsageError, match="unset it"):
            restore_tiny(run)
