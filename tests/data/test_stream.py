"""`ElasticStream` over functions."""

import functools
import itertools
import multiprocessing
import random
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_ckpt import ElasticStream, StateMismatchError, UsageError
from tests.data.streams import Seekable, by_lane, job, noisy_tokens, numbers, restarted, take
from tests.state.jobs import global_rng
from tests.support.training import assert_same

MIXTURE = [numbers(31), functools.partial(Seekable, count=50, first=1000)]
EVERYTHING = {"lanes": 6, "seed": 3, "weights": [2, 1], "shuffle_buffer": 36, "transform": noisy_tokens, "pack_to": 5}


@settings(max_examples=40)
@given(
    legs=st.lists(st.tuples(st.integers(0, 6), st.sampled_from([1, 2, 3, 6]), st.just(0)), min_size=2, max_size=4),
    shuffle_buffer=st.sampled_from([0, 1, 36, 60, 500]),
    pack_to=st.sampled_from([None, 1, 5]),
    micro_batch_size=st.sampled_from([None, 1]),
)
def test_the_global_batches_are_the_same_across_any_restarts(legs, shuffle_buffer, pack_to, micro_batch_size):
    options = {**EVERYTHING, "shuffle_buffer": shuffle_buffer, "pack_to": pack_to}
    expected, _ = job(MIXTURE, 12, sum(leg[0] for leg in legs), **options)
    assert restarted(MIXTURE, 12, legs, micro_batch_size=micro_batch_size, **options) == expected


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_change_nothing_and_their_prefetching_is_not_consumed():
    expected, _ = job(MIXTURE, 12, 14, **EVERYTHING)
    assert restarted(MIXTURE, 12, [(3, 1, 4), (4, 2, 1), (3, 3, 5), (4, 1, 0)], **EVERYTHING) == expected


@pytest.mark.parametrize("shuffle_buffer", [0, 24, 36, 1000])
def test_each_pass_of_a_lane_has_each_of_its_items_once(shuffle_buffer):
    options = {"lanes": 6, "weights": [2, 1], "shuffle_buffer": shuffle_buffer}
    batches = restarted(MIXTURE, 12, [(7, 2, 0), (20, 3, 0), (23, 6, 0)], **options)
    for lane, items in enumerate(by_lane(batches, 6)):
        for own in (range(lane, 31, 6), range(1000 + lane, 1050, 6)):
            drawn = [item for item in items if (item < 1000) == (own[0] < 1000)]
            passes = [drawn[start : start + len(own)] for start in range(0, len(drawn) - len(own) + 1, len(own))]
            assert len(passes) > 1 and all(sorted(one) == list(own) for one in passes)
            assert all(one == list(own) for one in passes) == (not shuffle_buffer)


def test_packing_loses_no_token():
    options = {**EVERYTHING, "pack_to": None}
    documents = by_lane(job(MIXTURE, 12, 40, **options)[0], 6)
    rows = by_lane(restarted(MIXTURE, 12, [(3, 2, 0), (5, 3, 0), (4, 1, 0)], **EVERYTHING), 6)
    for packed, whole in zip(rows, documents, strict=True):
        assert list(itertools.chain(*packed)) == list(itertools.chain(*whole))[: 24 * 5]


def test_batches_are_collated_as_by_a_data_loader():
    rows = next(iter(ElasticStream(MIXTURE, 12, **EVERYTHING)))
    assert (rows.shape, rows.dtype) == ((12, 5), torch.int64)
    batch = next(iter(ElasticStream(numbers(9), 3, transform=lambda number: {"id": number, "text": str(number)})))
    assert (batch["id"].tolist(), batch["text"]) == ([0, 1, 2], ["0", "1", "2"])


def test_weights_are_the_sources_shares():
    sources = [numbers(40), numbers(40, 100), numbers(0)]
    items = list(itertools.chain(*job(sources, 100, 20, lanes=4, weights=[3, 1, 0])[0]))
    assert sum(item < 100 for item in items) / len(items) == pytest.approx(0.75, abs=0.03)


def test_the_seed_decides_the_shuffle_the_mixture_and_the_transform():
    for source, options in [(Seekable, {"shuffle_buffer": 96}), (MIXTURE, {}), (Seekable, {"transform": noisy_tokens})]:
        assert job(source, 12, 2, seed=1, **options)[0] != job(source, 12, 2, seed=2, **options)[0]
    draws = list(itertools.chain(*job(numbers(4), 4, 5, transform=lambda _: random.random())[0]))
    assert len(set(draws)) == 20


def test_a_source_may_draw_from_the_global_generators_and_the_loop_s_are_untouched():
    def source(lane, lanes):
        while True:
            yield random.random()

    before = global_rng()
    expected, _ = job(source, 4, 6)
    assert restarted(source, 4, [(2, 2, 0), (4, 4, 0)]) == expected
    assert len(set(itertools.chain(*expected))) == 24
    assert_same(global_rng(), before)


def test_a_transform_may_change_its_item_in_place():
    rows = [{"id": number} for number in range(4)]

    def double(row):
        row["id"] *= 2
        return row["id"]

    assert job(lambda lane, lanes: rows[lane::lanes], 4, 2, transform=double)[0] == [[0, 2, 4, 6]] * 2


def test_a_resume_reads_as_much_at_step_100_000_as_at_step_100():
    options, reads = {"lanes": 2, "shuffle_buffer": 20}, []
    _, state = job(Seekable, 2, 100, **options)
    for step in (100, 100_000):
        for lane in state["positions"].values():  # what taking the steps would leave
            lane["items"] = step
            lane["sources"][0].update(start=step - 10, state={"at": step - 10})
        Seekable.reads = 0
        (batch,), _ = job(Seekable, 2, 1, state=state, **options)
        assert all(step <= item // 2 < step + 10 for item in batch)
        reads.append(Seekable.reads)
    assert reads[0] == reads[1] < 50


def test_the_items_held_are_the_shuffle_buffer_over_all_lanes():
    class Item:
        pass

    alive = weakref.WeakSet()

    def source(lane, lanes):
        while True:
            alive.add(item := Item())
            yield item

    stream = ElasticStream([source, source], 8, shuffle_buffer=160, collate_fn=len)
    held = [len(alive) for _ in itertools.islice(stream, 200)]
    assert 160 <= min(held) <= max(held) <= 160 + 8


def test_a_new_iteration_goes_on_from_the_last_whole_global_batch():
    stream = ElasticStream(numbers(99), 4, micro_batch_size=2)
    assert take(stream, 1) == [[0, 1, 2, 3]]
    old = iter(stream)
    next(old)
    with pytest.raises(UsageError, match="middle of a global batch"):
        stream.state_dict()
    assert take(stream, 2) == [[4, 5, 6, 7], [8, 9, 10, 11]]
    with pytest.raises(UsageError, match="Start a new one"):
        next(old)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_the_transform_is_raised_and_skips_nothing(workers, tmp_path):
    def flaky(number):
        if number == 6 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError("once")
        return number

    stream = ElasticStream(numbers(99), 4, transform=flaky, num_workers=workers)
    others = set(multiprocessing.active_children())
    with pytest.raises(OSError, match="once"):
        take(stream, 2)
    assert set(multiprocessing.active_children()) <= others
    assert take(stream, 1) == [[4, 5, 6, 7]]


def test_lanes_that_part_are_warned_of_once(caplog):
    job(numbers(21), 2, 64)
    assert not caplog.records
    job(lambda lane, lanes: range(1 + 9 * lane), 2, 64)
    assert ["oversampled" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(("batch", "lanes"), [(1, 1), (96, 96), (256, 128), (300, 100), (131, 1)])
def test_the_default_lanes(batch, lanes):
    stream = ElasticStream(Seekable, batch)
    assert (stream.global_batch_size, stream.lanes) == (batch, lanes)


@pytest.mark.parametrize(
    ("source", "options", "match"),
    [
        (Seekable, {"lanes": 5}, "Counts that would do: 1, 2, 3, 4, 6"),
        (Seekable, {"lanes": 6, "dp_rank": 0, "dp_size": 4}, "Sizes that would do: 1, 2, 3"),
        (Seekable, {"weights": [1, 2]}, "one number for each"),
        (MIXTURE, {"weights": [1, float("nan")]}, "one number for each"),
        (Seekable, {"shuffle": True}, "shuffle_buffer="),
        (Seekable, {"batch_size": 2}, "leave out batch_size"),
        (Seekable, {"workers": 2}, "the option workers="),
        (Seekable, {"pack_to": 4}, "flat sequence of token ids"),
        (numbers(24), {"pack_to": 4, "transform": lambda _: []}, "has no tokens"),
        (numbers(11), {}, "Lane 11 of 12 has no items.*smaller lanes="),
        (numbers(11), {"num_workers": 1}, "Lane 11 of 12 has no items"),
        ([Seekable, numbers(11)], {}, "no items in source 1"),
        (lambda lane, lanes, once=iter("abc"): once, {"lanes": 1}, "a new iterable at every call"),  # noqa: B008
        (lambda lane, lanes: None, {}, "must return an iterable"),
        (list, {}, r"a function of \(lane, lanes\)"),
        (range(9), {}, "use ElasticDataLoader"),
        ([], {}, "empty"),
    ],
)
def test_bad_input_is_refused_with_the_way_out(source, options, match):
    with pytest.raises(UsageError, match=match):
        take(ElasticStream(source, 12, **options), 1)


def test_a_change_in_any_lane_of_a_function_is_refused():
    _, state = job(numbers(40), 4, 2)
    with pytest.raises(StateMismatchError, match="lane 3 of source 0"):
        job(lambda lane, lanes: range(lane + (lane == 3), 40, lanes), 4, 1, state=state)


def test_a_source_that_has_shrunk_is_refused():
    _, state = job(numbers(40), 4, 8)
    with pytest.raises(StateMismatchError, match="ends before its saved position"):
        job(numbers(8), 4, 1, state=state)


def test_with_another_batch_size_every_lane_goes_on_where_it_was(caplog):
    first, state = job(numbers(99), 4, 2, lanes=2)
    second, _ = job(numbers(99), 6, 2, state=state, lanes=2)
    assert sorted(itertools.chain(*first, *second)) == list(range(20))
    assert "global_batch_size changed from 4" in caplog.text
