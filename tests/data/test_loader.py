import gc
import itertools
import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_ckpt import ElasticDataLoader, StateMismatchError, UsageError
from dist_ckpt.data.order import shuffled
from tests.state.jobs import assert_refused, global_rng, restore, save
from tests.support.training import Samples, assert_same


def forever(loader):
    while True:
        yield from loader


def global_batches(loaders, count):
    """Each is the ranks' micro-batches of one optimizer step, joined in order."""
    streams, batches = [forever(loader) for loader in loaders], []
    for _ in range(count):
        batches.append([])
        for loader, stream in zip(loaders, streams, strict=True):
            batches[-1] += next(stream).tolist()
            while not loader.at_step_boundary:
                batches[-1] += next(stream).tolist()
    return batches


@given(
    length=st.integers(12, 70),
    sizes=st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=2, max_size=4),
    steps=st.integers(1, 7),
    micro_batch_size=st.sampled_from([None, 1]),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
)
def test_batches_depend_on_neither_size_nor_stops(length, sizes, steps, micro_batch_size, shuffle, drop_last):
    options = {"shuffle": shuffle, "drop_last": drop_last or 0 < length % 12 < 6, "seed": 3}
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


@given(length=st.integers(1, 3000), seed=st.integers(0, 2**61), epoch=st.integers(0, 99))
def test_an_epoch_has_every_sample_once(length, seed, epoch):
    assert sorted(shuffled(np.arange(length), length, seed, epoch).tolist()) == list(range(length))


def test_epochs_and_seeds_shuffle_differently():
    loaders = [ElasticDataLoader(range(50), 50, seed=seed) for seed in (0, 1)]
    orders = {tuple(batch.tolist()) for loader in loaders for _ in range(3) for batch in loader}
    assert len(orders) == 6 and tuple(range(50)) not in orders


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 0}, {"num_workers": 2, "prefetch_factor": 4}, {"num_workers": 1, "persistent_workers": True}],
    ids=["no workers", "prefetch", "persistent"],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_prefetch_and_workers_change_neither_samples_nor_augmentation_nor_the_rng(run, options):
    expected = list(itertools.islice(forever(ElasticDataLoader(Samples(), 12)), 12))
    before, first = global_rng(), ElasticDataLoader(Samples(), 12, **options)
    batches = forever(first)
    seen = [next(batches) for _ in range(2)]
    save(run, {"data": first})
    second = ElasticDataLoader(Samples(), 12, **options)
    restore(run, {"data": second}, rng=False)
    assert_same(seen + list(itertools.islice(forever(second), 10)), expected)
    assert_same(global_rng(), before)


def test_a_dropped_loader_ends_its_workers_without_the_garbage_collector():
    others = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = ElasticDataLoader(range(24), 12, num_workers=1, persistent_workers=True)
        next(iter(loader))
        (worker,) = set(multiprocessing.active_children()) - others
        del loader
        assert not worker.is_alive()
    finally:
        gc.enable()


def test_a_restore_after_an_epoch_s_last_batch_yields_an_empty_remainder(run):
    first, second = ElasticDataLoader(range(25), 12), ElasticDataLoader(range(25), 12)
    for _ in first:
        save(run, {"data": first})
    restore(run, {"data": second})
    assert (second.epoch, list(second), second.epoch, len(second)) == (0, [], 1, 2)
    assert_same(list(second), list(first))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": range(61)}, "length was 60 and is 61"),
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"shuffle": False}, "shuffle"),
    ],
)
def test_another_order_is_refused(run, change, message):
    save(run, {"data": ElasticDataLoader(range(60), 12)})
    loader = ElasticDataLoader(**{"dataset": range(60), "global_batch_size": 12, **change})
    assert_refused(run, {"data": loader}, message, StateMismatchError)


def test_a_save_in_the_middle_of_accumulation_is_refused(run):
    loader = ElasticDataLoader(range(60), 12, micro_batch_size=4)
    next(iter(loader))
    with pytest.raises(UsageError, match="middle of a global batch"):
        save(run, {"data": loader})


def test_an_iteration_that_began_before_a_restore_cannot_go_on():
    loader = ElasticDataLoader(range(60), 12)
    start, batches = loader.state_dict(), iter(loader)
    next(batches)
    loader.load_state_dict(start)
    with pytest.raises(UsageError, match="Start a new one"):
        next(batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp_rank": 0, "dp_size": 5}, r"12 cannot be divided among 5 .* would do: 1, 2, 3, 4, 6, 12\."),
        ({"dp_rank": 0, "dp_size": 3, "drop_last": False}, r"last batch has 2 samples.* would do: 1, 2\."),
        ({"micro_batch_size": 5}, "would do: 4, 3, 2, 1"),
        ({"dp_rank": 1}, "both dp_rank and dp_size"),
        ({"batch_size": 4}, "leave out batch_size="),
        ({"in_order": False}, "leave out in_order="),
        ({"dataset": range(5)}, "less than a batch"),
        ({"dataset": torch.utils.data.ChainDataset([])}, "ElasticStream"),
    ],
)
def test_refusals_name_the_way_out(options, message):
    with pytest.raises(UsageError, match=message):
        ElasticDataLoader(**{"dataset": range(62), "global_batch_size": 12, **options})
