"""`weights` and `lengths`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_ckpt import Checkpointer, ElasticDataLoader, StateMismatchError, UsageError
from dist_ckpt.data import sampling
from tests.data.test_loader import forever, global_batches
from tests.state.jobs import assert_refused, restore, save
from tests.support.commands import dist_ckpt
from tests.support.ranks import run_ranks


def tables(length, names=("weights", "lengths")):
    every = {
        "weights": [index % 5 for index in range(length)],
        "lengths": [index * 37 % 301 for index in range(length)],
    }
    return {name: every[name] for name in names}


def epoch_of(loader):
    return torch.cat(list(loader)).tolist()


@pytest.mark.slow
@given(
    length=st.integers(12, 150),
    names=st.sampled_from([["weights"], ["lengths"], ["weights", "lengths"]]),
    sizes=st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=2, max_size=3),
    steps=st.integers(1, 7),
    micro_batch_size=st.sampled_from([None, 1]),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
)
def test_batches_depend_on_neither_size_nor_stops(length, names, sizes, steps, micro_batch_size, shuffle, drop_last):
    options = {"shuffle": shuffle or "weights" in names, "drop_last": drop_last or 0 < length % 12 < 6}
    options |= tables(length, names)
    expected = global_batches([ElasticDataLoader(range(length), 12, **options)], steps * len(sizes))
    seen, position = [], None
    for size in sizes:
        loaders = [
            ElasticDataLoader(range(length), 12, dp_rank=n, dp_size=size, micro_batch_size=micro_batch_size, **options)
            for n in range(size)
        ]
        for loader in loaders if position else ():
            loader.load_state_dict(position)
        seen += global_batches(loaders, steps)
        position = loaders[-1].state_dict()
    assert seen == expected


def take_steps(rank, run, until):
    loader = ElasticDataLoader(range(100), 12, **tables(100))
    with Checkpointer(run, {"data": loader}) as ckpt:
        restored, batches = ckpt.restore(), forever(loader)
        seen = [next(batches).tolist() for _ in range(restored.step if restored else 0, until)]
        ckpt.save(until)
    return seen


def test_a_job_resumes_at_another_size_as_the_plan_says(run, tmp_path):
    first = run_ranks(3, take_steps, run, 11)
    script = tmp_path / "train.py"
    script.touch()
    plan = dist_ckpt("resume", run, "--nproc-per-node", "2", "--dry-run", "--json", script)
    assert plan.json["data"] == [{"name": "data", "epoch": 1, "consumed": 36, "length": 100, "global_batch_size": 12}]
    refusal = dist_ckpt("resume", run, "--nproc-per-node", "5", "--dry-run", script)
    assert refusal.code and "would do: 1, 2, 3, 4, 6, 12" in " ".join(refusal.err.split())
    second = run_ranks(2, take_steps, run, 18)
    seen = [[index for part in step for index in part] for job in (first, second) for step in zip(*job, strict=True)]
    assert seen == global_batches([ElasticDataLoader(range(100), 12, **tables(100))], 18)


def test_samples_are_drawn_in_proportion_to_their_weights():
    weights = np.zeros(10_000)
    chosen = [0, 63, 64, 9_999]  # at the edges of blocks
    weights[chosen] = [1, 2, 3, 4]
    counts = np.bincount(epoch_of(ElasticDataLoader(range(10_000), 5_000, weights=weights)))
    assert counts.nonzero()[0].tolist() == chosen
    assert counts[chosen] == pytest.approx([1_000, 2_000, 3_000, 4_000], abs=150)


@pytest.mark.parametrize("name", ["weights", "lengths"])
def test_epochs_and_seeds_make_other_batches(name):
    loaders = [ElasticDataLoader(range(96), 12, seed=seed, **tables(96, [name])) for seed in (0, 1)]
    epochs = {frozenset(frozenset(batch.tolist()) for batch in loader) for loader in loaders for _ in range(2)}
    assert len(epochs) == 4


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("length", [12, 29, 101, 1_601])
def test_lengths_keep_an_epoch_s_samples(length, drop_last):
    plain, grouped = (
        ElasticDataLoader(range(length), 12, drop_last=drop_last, **tables(length, names))
        for names in ([], ["lengths"])
    )
    assert sorted(epoch_of(grouped)) == sorted(epoch_of(plain))


def test_lengths_leave_little_padding_and_do_not_sort_the_epoch():
    lengths = np.array(tables(1_536)["lengths"])
    batches = lengths[epoch_of(ElasticDataLoader(range(1_536), 12, lengths=lengths))].reshape(-1, 12)
    longest = batches.max(axis=1)
    assert 12 * longest.sum() < 1.03 * batches.sum()
    assert 0.3 < (np.diff(longest) > 0).mean() < 0.7


@pytest.mark.parametrize("name", ["weights", "lengths"])
def test_the_container_does_not_matter(name, monkeypatch):
    values = [0, 3, 200, 1, 256, 7, 2**17, 2, 1, 1, 5, 8]
    expected = ElasticDataLoader(range(12), 4, **{name: values})
    state, order = expected.state_dict(), epoch_of(expected)
    monkeypatch.setattr(sampling, "_READ_AT_ONCE", 4)
    for same in (tuple(values), np.array(values, ">f4"), torch.tensor(values), torch.tensor(values).bfloat16()):
        loader = ElasticDataLoader(range(12), 4, **{name: same})
        assert (loader.state_dict(), epoch_of(loader)) == (state, order)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (tables(60), {**tables(60), "weights": [1] * 60}, "weights have changed"),
        (tables(60), {**tables(60), "lengths": range(60)}, "lengths have changed"),
        (tables(60), tables(60, ["lengths"]), "saved with weights"),
        (tables(60, ["lengths"]), {}, "saved with lengths"),
        ({}, tables(60, ["weights"]), "saved without weights"),
        (tables(60, ["lengths"]), {**tables(60, ["lengths"]), "shuffle": False}, "shuffle was True and is False"),
    ],
)
def test_a_change_is_refused_and_the_way_out_works(run, before, after, message):
    save(run, {"data": ElasticDataLoader(range(60), 12, **before)})
    loader = ElasticDataLoader(range(60), 12, **after)
    assert_refused(run, {"data": loader}, f"{message}.* new name .* allow_missing=True and allow_extra=True")
    assert restore(run, {"new data": loader}, allow_missing=True, allow_extra=True).step == 1


def test_with_lengths_the_batch_size_changes_only_between_epochs():
    old, new, fresh = (ElasticDataLoader(range(68), batch, **tables(68)) for batch in (12, 4, 4))
    states = [old.state_dict() for _ in old]
    with pytest.raises(StateMismatchError, match="Finish the epoch with 12"):
        new.load_state_dict(states[-2])
    fresh.set_epoch(1)
    expected = epoch_of(fresh)
    new.load_state_dict(states[-1])
    assert (list(new), epoch_of(new)) == ([], expected)
    new.load_state_dict(old.state_dict())
    assert epoch_of(new) == expected


@pytest.mark.parametrize("name", ["weights", "lengths"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2, 3], "has 3 entries, and the dataset has 4"),
        ([1, -2, 3, 4], r"\[1\] is -2"),
        ([1, 2, float("nan"), 4], r"\[2\] is nan"),
        ([1, 2, 3, float("inf")], r"\[3\] is inf"),
        ([1, None, 3, 4], "not single numbers"),
        (torch.ones(4, 1), "not single numbers"),
        ([[1], [1, 2], [1], [1]], "one number for each sample"),
        ("text", "not this str"),
        (dict.fromkeys(range(4), 1), "not this dict"),
        (len, "one number for each sample"),
    ],
)
def test_bad_numbers_are_refused(name, values, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        ElasticDataLoader(range(4), 2, **{name: values})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [0] * 4}, "All weights are 0"),
        ({"weights": [1] * 4, "shuffle": False}, "Leave out one of the two"),
        ({"lengths": [1, 2.5, 3, 4]}, "whole numbers"),
        ({"lengths": [1, 1e30, 3, 4]}, "larger unit"),
    ],
)
def test_senseless_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        ElasticDataLoader(range(4), 2, **options)
