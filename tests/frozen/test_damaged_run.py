"""A run that the release wrote, whose step 3 has a bad manifest, 4 a bad shard, and 5 was never committed."""

import logging.handlers
from pathlib import Path

import pytest

from dist_ckpt import Checkpointer, CheckpointNotFoundError, CorruptCheckpointError
from tests.frozen.listing import marks, sound_steps
from tests.frozen.small_job import BAD_MANIFEST, BAD_SHARD, advance, assert_at, build
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, whole


@pytest.fixture
def damaged(thaw):
    return thaw("format-1-damaged")


@pytest.mark.parametrize("size", [2, 3])
def test_a_restore_falls_back_loudly_and_the_run_goes_on(damaged, size):
    def go_on(rank):
        state, events, log = build(), [], logging.handlers.BufferingHandler(100)
        logging.getLogger("dist_ckpt").addHandler(log)
        with Checkpointer(damaged, state, on_event=events.append) as ckpt:
            restored = ckpt.restore()
            assert_at(state, 2)
            assert (restored.step, [event.step for event in restored.skipped]) == (2, [4, 3])
            assert [event for event in events if event.kind == "skipped"] == restored.skipped
            warnings = "".join(record.getMessage() for record in log.buffer if record.levelno == logging.WARNING)
            for event, file in zip(restored.skipped, (BAD_SHARD, BAD_MANIFEST), strict=True):
                assert file in event.detail
                assert file in warnings or rank > 0
            ckpt.save(advance(state))
        state = build()
        with Checkpointer(damaged, state) as ckpt:
            assert ckpt.restore().skipped == []
        assert_at(state, 3)

    run_ranks(size, go_on)


def test_a_step_that_is_asked_for_never_falls_back(damaged):
    def restore(rank):
        state = build()
        before = whole(state["model"].state_dict())
        with Checkpointer(damaged, state) as ckpt:
            for step, error in ((3, CorruptCheckpointError), (4, CorruptCheckpointError), (5, CheckpointNotFoundError)):
                try:
                    ckpt.restore(step)
                except error:
                    assert_same((whole(state["model"].state_dict()), state["progress"]), (before, {"step": 0}))
                else:
                    raise AssertionError(f"Step {step} was restored.")
            ckpt.restore(1)
        assert_at(state, 1)

    run_ranks(2, restore)


def test_verify_and_list_name_the_damage(damaged):
    assert marks(damaged) == [(1, []), (2, []), (3, ["damaged"]), (4, ["latest"]), (5, ["incomplete"])]
    verified = dist_ckpt("verify", damaged, "--all", "--json")
    statuses = {Path(row["location"]).name[:13]: row["status"] for row in verified.json["checkpoints"]}
    assert verified.code == 4
    assert statuses == {f"step-{step:08d}": "sound" if step < 3 else "damaged" for step in (1, 2, 3, 4)}
    text = dist_ckpt("verify", damaged, "--all").out
    assert BAD_MANIFEST in text
    (line,) = [line for line in text.splitlines() if BAD_SHARD in line]
    assert "rank 1" in line and "model/weight" in line


def test_commands_neither_spread_the_damage_nor_delete_what_is_sound(damaged, tmp_path):
    before = marks(damaged)
    assert dist_ckpt("export", damaged, tmp_path / "weights").code == 4
    assert not (tmp_path / "weights/model.safetensors").exists()
    assert dist_ckpt("prune", damaged, "--keep-last", 1).code == 4
    assert dist_ckpt("backup", damaged, tmp_path / "copy").code == 4
    assert (marks(damaged), sound_steps(tmp_path / "copy")) == (before, [1, 2])
