"""What differs between ranks returns to its rank, and follows a rule on a resize."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from dist_ckpt import ElasticDataLoader, PerRank, StateMismatchError, StepMismatchError, UsageError
from tests.state.jobs import assert_refused, learn, look, mlp, restore, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_all


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_old_ranks_keep_their_streams_and_new_ranks_get_distinct_ones(run):
    def write(rank):
        seed_all(rank)
        generator = torch.Generator().manual_seed(10 + rank)
        save(run, {"noise": generator})
        return *draws(), torch.rand(1, generator=generator).item()

    def read(rank):
        seed_all(7)
        generator = torch.Generator()
        reseeded = restore(run, {"noise": generator}).reseeded
        return (*draws(), torch.rand(1, generator=generator).item()), sorted(reseeded)

    before = run_ranks(2, write)
    assert run_ranks(1, read) == [(before[0], [])]
    grown = run_ranks(4, read)
    assert grown[:2] == [(one, []) for one in before]
    assert [reseeded for _, reseeded in grown[2:]] == [["noise", "rng/numpy", "rng/python", "rng/torch"]] * 2
    assert len({number for numbers, _ in grown for number in numbers}) == 16
    assert run_ranks(4, read) == grown


@pytest.mark.parametrize("says_so", [False, True])
def test_ranks_that_shared_a_stream_still_share_one(run, says_so):
    def state(rank, size):
        return {"data": ElasticDataLoader(range(24), 12, dp_rank=rank // 2, dp_size=size // 2)} if says_so else {}

    def write(rank):
        seed_all(rank // 2)
        save(run, state(rank, 4))
        return draws()

    def read(rank):
        seed_all(9)
        restore(run, state(rank, 6))
        return draws()

    before, after = run_ranks(4, write), run_ranks(6, read)
    assert after[:4] == before
    assert after[4] == after[5] and after[4] not in before


def test_buffers_and_values_that_differ_return_to_their_ranks(run):
    def build(rank, seed):
        seed_all(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        wrapper = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        seed_all(seed + rank)
        return {"model": wrapper, "seen": {"rank": rank + seed, "losses": torch.rand(rank + 1), "same": 1}}

    def write(rank):
        state = build(rank, 0)
        learn(state["model"], torch.optim.SGD(state["model"].parameters(), lr=0.1))
        save(run, state)
        fresh = build(rank, 5)
        assert restore(run, fresh).borrowed == {}
        assert_same(look(fresh), look(state))
        return look(state)

    def read(rank):
        state = build(rank, 5)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            restored = restore(run, state)
        return look(state), restored.borrowed, [str(one.message) for one in caught if "lowest" in str(one.message)]

    before = run_ranks(3, write)
    assert not torch.equal(*(one["model"]["module.1.running_mean"] for one in before[:2]))
    after = run_ranks(2, read)
    for state, borrowed, _ in after:
        assert_same(state, before[0])
        assert {"model/1.running_mean": 0, "model/1.running_var": 0, "seen": 0}.items() <= borrowed.items()
    assert "model/1.running_mean" in after[0][2][0]


def test_rules_for_a_resize(run):
    def write(rank):
        save(run, {"buffer": PerRank({"items": [rank, rank + 10]})})
        mine = {}
        restore(run, {"buffer": PerRank(mine)})
        assert mine == {"items": [rank, rank + 10]}

    def deal(states, rank, size):
        return {"items": [item for state in states for item in state["items"]][rank::size]}

    def read(rank):
        assert_refused(run, {"buffer": {}}, "per-rank state of 3 ranks.*on_resize")
        with pytest.raises(StateMismatchError, match="no rule for a job of 2"):
            restore(run, {"buffer": PerRank({})})
        outcomes = []
        for rule in ("reset", "rank0", deal):
            mine = {"items": "as built"}
            restored = restore(run, {"buffer": PerRank(mine, rule)})
            outcomes.append((mine["items"], restored.reset, restored.borrowed))
        return outcomes

    run_ranks(3, write)
    for outcomes, dealt in zip(run_ranks(2, read), ([0, 1, 2], [10, 11, 12]), strict=True):
        assert outcomes == [("as built", ["buffer"], {}), ([0, 10], [], {"buffer": 0}), (dealt, [], {})]


def test_an_unknown_rule_is_refused():
    with pytest.raises(UsageError, match='"reset", "rank0" or a function'):
        PerRank({}, "average")


class Stream(IterableDataset):
    def __init__(self, rank):
        self.rank, self.position = rank, 0

    def __iter__(self):
        while True:
            self.position += 1
            yield 100 * self.rank + self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_each_rank_s_model_optimizer_and_iterable_loader(run):
    def build(rank, seed):
        seed_all(seed + rank)
        model = mlp(width=4, layers=1 + rank)
        return model, torch.optim.Adam(model.parameters()), StatefulDataLoader(Stream(rank), batch_size=2 + rank)

    def go_on(model, optimizer, batches):
        return [(next(batches).tolist(), learn(model, optimizer)) for _ in range(3)]

    def resume(rank):
        names = ("model", "optimizer", "data")
        first = build(rank, 0)
        batches = iter(first[2])
        go_on(*first[:2], batches)
        save(run, dict(zip(names, map(PerRank, first), strict=True)))
        expected = go_on(*first[:2], batches)
        second = build(rank, 9)
        restore(run, dict(zip(names, map(PerRank, second), strict=True)))
        assert go_on(*second[:2], iter(second[2])) == expected

    run_ranks(3, resume)


def test_step_counters_and_data_positions_must_agree(run):
    def attempt(rank):
        seed_all(0)
        model, loader = mlp(), ElasticDataLoader(range(24), 12)
        optimizer = torch.optim.Adam(model.parameters())
        learn(model, optimizer)
        if rank == 1:
            optimizer.state[model[0].weight]["step"] += 1
            next(iter(loader))
        for state in ({"model": model, "optimizer": optimizer}, {"data": loader}):
            with pytest.raises(StepMismatchError, match="ranks 0 and 1"):
                save(run, state)

    run_ranks(3, attempt)
