"""Loops that stop at an epoch's last batch, and `set_epoch`. The oracle is a plain `for` loop."""

import itertools

import pytest

from dist_ckpt import ElasticDataLoader, UsageError
from tests.state.jobs import restore, save


def build(**options):
    return ElasticDataLoader(range(41), 12, **options)


def listed(batches):
    return [batch.tolist() for batch in batches]


def epochs(count, **options):
    loader = build(**options)
    return [listed(loader) for _ in range(count)]


def pull(loader):
    return listed(itertools.islice(loader, len(loader)))


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": False, "micro_batch_size": 2, "dp_rank": 1, "dp_size": 2},
        {"num_workers": 1, "persistent_workers": True},
    ],
    ids=["plain", "short last batch", "persistent"],
)
def test_a_loop_that_pulls_len_batches_gets_every_epoch(options, sets_epoch):
    loader, seen = build(**options), []
    for epoch in range(3):
        if sets_epoch:
            loader.set_epoch(epoch)
        batches = iter(loader)
        seen.append(listed([next(batches) for _ in range(len(loader))]))
        assert loader.epoch == epoch
    assert seen == epochs(3, **options)


def test_reading_the_epoch_changes_nothing():
    """Often only rank 0 logs it."""
    logging, silent = build(), build()
    for epoch, expected in enumerate(epochs(3)):
        assert logging.epoch == epoch
        assert pull(logging) == pull(silent) == expected


@pytest.mark.parametrize("at_once", [1, 2, 3])
def test_a_while_loop_that_breaks_ends_with_its_last_epoch(at_once):
    loader, seen = build(), []
    while loader.epoch < 2:
        seen += listed(itertools.islice(loader, at_once))
    assert seen == [batch for epoch in epochs(2) for batch in epoch]


@pytest.mark.parametrize("stop", range(1, 7))
@pytest.mark.parametrize("counts", ["by the loader", "by the loader, with set_epoch", "by the step"])
def test_such_a_loop_resumes_at_every_step(stop, counts, caplog):
    first, second, seen, states = build(), build(), [], []
    for _ in range(2):
        states += [first.state_dict() for _ in itertools.islice(first, len(first))]
    second.load_state_dict(states[stop - 1])
    for epoch in range(stop // len(second) if counts == "by the step" else second.epoch, 3):
        if counts != "by the loader":
            second.set_epoch(epoch)
        seen += pull(second)
    assert seen == [batch for epoch in epochs(3) for batch in epoch][stop:]
    assert not caplog.records


def test_set_epoch_goes_to_any_epoch_and_is_saved(run):
    loader, restored, expected = build(), build(), epochs(3)
    for epoch in (2, 0, 0, 1):
        loader.set_epoch(epoch)
        assert listed(loader) == expected[epoch]
    loader.set_epoch(1)
    save(run, {"data": loader})
    restore(run, {"data": restored})
    assert listed(restored) == expected[1]


def test_an_epoch_that_was_pulled_to_its_end_has_no_rest():
    loader = build()
    pull(loader)
    loader.set_epoch(0)
    assert [pull(loader), pull(loader)] == [[], epochs(2)[1]]


def test_discarding_a_restored_position_gives_a_warning(caplog):
    loader = build()
    loader.load_state_dict({**loader.state_dict(), "epoch": 2, "consumed": 12})
    loader.set_epoch(0)
    assert "discards the restored position, 12 samples into epoch 2" in caplog.text


def test_an_iteration_cannot_go_on_in_another_epoch():
    loader = build()
    batches = iter(loader)
    next(batches)
    loader.set_epoch(1)
    with pytest.raises(UsageError, match="Start a new one"):
        next(batches)


@pytest.mark.parametrize("epoch", [-1, 1.0, "1", None, True])
def test_a_bad_epoch_is_refused(epoch):
    with pytest.raises(UsageError, match="epoch must be an integer"):
        build().set_epoch(epoch)


def test_a_replaced_iterator_does_not_disturb_persistent_workers():
    loader = build(micro_batch_size=6, num_workers=1, persistent_workers=True)
    replaced, batches = iter(loader), iter(loader)
    first = next(batches)
    with pytest.raises(UsageError, match="Start a new one"):
        next(replaced)
    assert [listed([first, *batches])] == epochs(1, micro_batch_size=6)


def test_a_loop_that_takes_its_epochs_in_stretches_ends_in_time():
    loader, seen = ElasticDataLoader(range(24), 4, shuffle=False), []
    while loader.epoch < 2:
        batches = iter(loader)
        seen += listed(itertools.islice(batches, 3))
    assert list(itertools.chain(*seen)) == [*range(24)] * 2
