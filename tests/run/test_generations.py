"""Fencing, rollback and the guard against a forgotten restore."""

import pytest

from dist_ckpt import Best, Checkpointer, FencedError, UsageError
from dist_ckpt.storage import open_store
from dist_ckpt.storage.local import LocalStore
from tests.support.proxy import ALWAYS, Proxy
from tests.support.runs import committed_steps, entries, flip_byte, folder_of, restore_tiny, save_steps, tiny_state

SHARD = "rank-00000-000.safetensors"


def test_a_successor_fences_its_predecessor_even_with_no_save_due(location):
    with Checkpointer(location, tiny_state(1), keep_last=1) as old:
        old.save(1)
        assert restore_tiny(location).step == 1  # a job that only restores fences nobody
        old.save(1)
        with Checkpointer(location, tiny_state(), every_steps=100) as new:
            new.restore()
            assert not new.maybe_save(2)
            for step in (2, 3):
                with pytest.raises(FencedError, match="Another job has taken over"):
                    old.save(step)
    assert committed_steps(location) == [1]


def test_of_two_jobs_that_opened_together_the_first_to_save_wins(location):
    with Checkpointer(location, tiny_state(1)) as first, Checkpointer(location, tiny_state(2)) as second:
        second.save(2)
        with pytest.raises(FencedError):
            first.save(1)
        second.save(2)
    assert restore_tiny(location).step == 2


def test_a_commit_that_is_overtaken_is_not_acknowledged_and_never_becomes_the_latest(run, monkeypatch):
    create = LocalStore.create

    def overtaken(store, path, data):
        if path == "manifest.json":
            monkeypatch.undo()
            save_steps(run, [2], keep_last=5)
        return create(store, path, data)

    with Checkpointer(run, tiny_state(1), keep_last=1) as old:
        old.save(1)
        monkeypatch.setattr(LocalStore, "create", overtaken)
        with pytest.raises(FencedError):
            old.save(9)
    assert committed_steps(run) == [1, 2]
    assert restore_tiny(run).step == 2


def test_a_script_that_forgot_to_restore_rotates_nothing_away_and_fences_nobody(run):
    with Checkpointer(run, tiny_state(5)) as live:
        live.save(5)
        for restore in (lambda ckpt: None, lambda ckpt: ckpt.restore(only="other", allow_missing=True)):
            with Checkpointer(run, {**tiny_state(), "other": {}}, keep_last=1, every_steps=9) as forgetful:
                restore(forgetful)
                for call in (forgetful.save, forgetful.save_async, forgetful.maybe_save):
                    with pytest.raises(UsageError, match=r"Call restore\(\) before saving.*start_over=True"):
                        call(1)
        live.save(5)
    save_steps(run, [1], resume=None, start_over=True)
    assert restore_tiny(run).step == 1


def test_after_a_rollback_the_abandoned_branch_is_never_chosen(location):
    metrics = {step: {"loss": loss} for step, loss in {1: 0.5, 2: 0.4, 3: 0.1, 4: 0.9}.items()}
    save_steps(location, [1, 2, 3], metrics=metrics, best=Best("loss"))
    save_steps(location, [4], resume=1, metrics=metrics, best=Best("loss"))
    assert restore_tiny(location, "best").step == 1
    flip_byte(folder_of(location, 4), SHARD)
    restored = restore_tiny(location)
    assert (restored.step, [event.step for event in restored.skipped]) == (1, [4])
    assert restore_tiny(location, 3).step == 3


def test_a_rollback_within_one_job_branches_too(run):
    state = tiny_state()
    with Checkpointer(run, state) as ckpt:
        for step in (1, 2, 3, 1, 5):
            state["weights"].fill_(step)
            ckpt.restore(1) if step == 1 and committed_steps(run) else ckpt.save(step)
    flip_byte(folder_of(run, 5), "manifest.json")
    assert restore_tiny(run).step == 1


@pytest.mark.parametrize("damaged", [SHARD, "manifest.json"])
def test_a_damaged_step_is_saved_again_and_crowds_nothing_out(run, damaged):
    save_steps(run, [1, 2, 3])
    flip_byte(folder_of(run, 3), damaged)
    save_steps(run, [3], keep_last=2)
    assert [(entry.id.step, entry.id.generation) for entry in entries(run)] == [(2, 1), (3, 1), (3, 2)]
    assert restore_tiny(run).skipped == []
    assert restore_tiny(run, 3).location.endswith("g2-1")
    save_steps(run, [4], keep_last=2)
    assert [(entry.id.step, entry.id.generation) for entry in entries(run)] == [(3, 2), (4, 3)]


def test_a_run_copied_without_its_generation_files_goes_on(run):
    save_steps(run, [1])
    save_steps(run, [2])
    store = open_store(run)
    for name in store.names("generations"):
        store.delete(f"generations/{name}")
    save_steps(run, [3])
    assert restore_tiny(run).location.endswith("g3-1")


def test_a_store_without_create_if_absent_is_reported(s3_location, s3_endpoint, caplog):
    save_steps(s3_location, [1])
    assert "create-if-absent" not in caplog.text
    with Proxy(s3_endpoint) as proxy:
        for step, action in ((2, "ignore the condition"), (3, 501)):
            caplog.clear()
            proxy.heal()
            proxy.add(action, "PUT", ALWAYS, header="If-None-Match")
            save_steps(s3_location, [step], storage_options=proxy.options)
            assert "ignores create-if-absent" in caplog.text
    assert restore_tiny(s3_location).step == 3
