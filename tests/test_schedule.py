"""When `maybe_save` saves."""

import threading
import types

import pytest

from dist_ckpt import Best, Checkpointer, StepMismatchError, UsageError
from dist_ckpt.runtime import Runtime
from dist_ckpt.storage.local import LocalStore
from tests.support.ranks import run_ranks
from tests.support.runs import committed_steps, restore_tiny, tiny_state


def saved_among(location, steps, metrics=None, **options):
    state, saved = tiny_state(), []
    with Checkpointer(location, state, **options) as ckpt:
        ckpt.restore()
        for step in steps:
            state["weights"].fill_(step)
            saved += [step] * ckpt.maybe_save(step, metrics=(metrics or {}).get(step))
    return saved


def test_by_steps(run):
    assert saved_among(run, [0, 1, 2, 3, 3, 4, 7, 8, 9], every_steps=3) == [3, 7, 9]
    assert saved_among(run, [9, 10, 11, 12], every_steps=3) == [12]
    assert committed_steps(run) == [3, 7, 9, 12]
    assert restore_tiny(run, 7).step == 7


def test_nothing_is_saved_without_a_schedule_or_on_leaving_the_block(run):
    assert saved_among(run, range(5)) == []
    assert restore_tiny(run) is None


def test_one_rank_s_clock_is_enough_and_all_decide_alike(run):
    def job(rank):
        clock = types.SimpleNamespace(now=0.0)
        Runtime.monotonic = lambda self: clock.now

        def steps():
            for step in range(1, 31):
                clock.now += 0.5 if rank == 1 else 0.001
                yield step

        return saved_among(run, steps(), every_seconds=5)

    first, *others = run_ranks(3, job)
    assert others == [first, first]
    assert first[0] == 11 and len(first) == 2 and first[1] in (21, 22)
    assert committed_steps(run) == first


def test_a_save_that_falls_due_waits_for_the_one_in_flight(run, monkeypatch):
    release, create = threading.Event(), LocalStore.create
    monkeypatch.setattr(LocalStore, "create", lambda *a: (a[1] != "manifest.json" or release.wait()) and create(*a))
    with Checkpointer(run, tiny_state(), every_steps=2) as ckpt:
        assert (ckpt.maybe_save(2), ckpt.maybe_save(3), committed_steps(run)) == (True, False, [])
        threading.Timer(0.1, release.set).start()
        assert ckpt.maybe_save(4)
        assert 2 in committed_steps(run)
    assert committed_steps(run) == [2, 4]


def test_ranks_at_different_steps_or_in_different_calls_find_out(run):
    def job(rank):
        with Checkpointer(run, tiny_state(), every_steps=100) as ckpt:
            ckpt.maybe_save(1)
            with pytest.raises(StepMismatchError, match="step 2 on ranks 0, 1; step 3 on rank 2"):
                ckpt.maybe_save(3 if rank == 2 else 2)
                ckpt.maybe_save(4)
            with pytest.raises(UsageError, match=r"save\(\) on rank 0; restore\(\) on ranks 1, 2"):
                ckpt.restore() if rank else ckpt.save(0)
        with pytest.raises(UsageError, match="same location and schedule"):
            Checkpointer(run, {}, every_steps=1 + rank)

    run_ranks(3, job)
    assert committed_steps(run) == []


@pytest.mark.parametrize(("every_steps", "expected"), [(None, [1, 3, 6]), (2, [2, 4, 6])])
def test_saving_only_on_improvement(run, every_steps, expected):
    losses = {1: 5.0, 2: 6.0, 3: 4.0, 4: float("nan"), 6: 3.0, 8: 3.5}
    options = {"best": Best("loss", only_on_improvement=True), "every_steps": every_steps}
    metrics = {step: {"loss": loss} for step, loss in losses.items()}

    def job(rank):
        mine = metrics if rank == 0 else {step: {"loss": -step} for step in losses}  # rank zero's count
        return saved_among(run, range(1, 7), mine, **options) + saved_among(run, [7, 8], mine, **options)

    assert run_ranks(3, job) == [expected] * 3
    assert restore_tiny(run, "best").step == 6


@pytest.mark.parametrize(
    "option",
    [
        {"every_steps": 0},
        {"every_steps": 2.5},
        {"every_seconds": -1},
        {"every_seconds": float("nan")},
        {"keep_last": 0},
        {"keep_last": True},
        {"timeout": "60"},
        {"best": "loss"},
        {"config": 3},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(run, option):
    with pytest.raises(UsageError, match=next(iter(option))):
        Checkpointer(run, {}, **option)
