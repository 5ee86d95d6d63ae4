"""The loaders of torchdata and Accelerate, and the streams of `datasets`, in the loops that people write."""

import copy
import functools
import os
import pickle

import datasets
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from dist_ckpt import Checkpointer, PerRank, StateMismatchError, UnsupportedStateError
from tests.state.jobs import assert_resumes, restore, save
from tests.support.ranks import run_ranks
from tests.support.training import seed_all

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = 3  # in an epoch


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def prepared(loader, **options):
    if dist.is_initialized():
        rank, size = map(str, place())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    AcceleratorState._reset_state(reset_partial_state=True)  # a forked rank inherits it
    options = DataLoaderConfiguration(**{"use_stateful_dataloader": True, "use_seedable_sampler": True, **options})
    accelerator = Accelerator(cpu=True, dataloader_config=options)
    assert accelerator.num_processes == place()[1]
    return accelerator.prepare(loader)


def stream(rows=6):
    return datasets.Dataset.from_dict({"x": list(range(rows))}).to_iterable_dataset(num_shards=6)


def torchdata_loader(kind=DistributedSampler, **options):
    sampler = kind(range(6), 1, 0)
    return StatefulDataLoader(range(6), 2, sampler=sampler, **options), sampler.set_epoch


def accelerate_loader(dataset=None, **options):
    shuffled = DataLoader(range(6 * place()[1]), 2, shuffle=True)
    loader = prepared(shuffled if dataset is None else DataLoader(dataset(), 2), **options)
    return loader, loader.set_epoch


LOADERS = {
    "torchdata": torchdata_loader,
    "a stateful sampler": functools.partial(torchdata_loader, StatefulDistributedSampler),
    "a generator": lambda: (StatefulDataLoader(range(6), 2, True, generator=torch.Generator().manual_seed(3)), int),
    "Accelerate": accelerate_loader,
    "Accelerate on a stream": functools.partial(accelerate_loader, stream),
}


def epoch_in_the_state(make):
    """A step is a batch or the end of an epoch, so a save can come on either side of that end."""
    loader, set_epoch = make()
    progress, running = {"epoch": 0}, {"next": None}

    def step(number):
        if running["next"] != number:
            set_epoch(progress["epoch"])
            running["batches"] = iter(loader)
        batch = next(running["batches"], None)
        running["next"] = None if batch is None else number + 1
        progress["epoch"] += batch is None
        return batch, torch.rand(())

    return {"data": loader, "progress": progress}, step


def epoch_from_the_step(make):
    """After a save at an epoch's last batch, this loop starts with the next epoch."""
    loader, set_epoch = make()
    running = {"next": None}

    def step(number):
        if running["next"] == number and number % BATCHES == 0:
            assert next(running["batches"], None) is None
        if running["next"] != number or number % BATCHES == 0:
            set_epoch(number // BATCHES)
            running["batches"] = iter(loader)
        running["next"] = number + 1
        return next(running["batches"]), torch.rand(())

    return {"data": loader}, step


def resumes(run, build, stops, until=13):
    assert_resumes(run, build, stops, until, final=lambda _: None)


@pytest.mark.parametrize("name", LOADERS)
def test_a_loop_that_keeps_its_epoch_in_the_state(run, name):
    resumes(run, lambda: epoch_in_the_state(LOADERS[name]), (0, 5, 7, 8))


@pytest.mark.parametrize("name", ["torchdata", "a stateful sampler", "Accelerate"])
def test_a_loop_that_derives_its_epoch_from_the_step(run, name):
    resumes(run, lambda: epoch_from_the_step(LOADERS[name]), (4, 6), 11)


@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_start_only_after_set_epoch(run, is_persistent):
    loaders = []

    def make():
        loaders.append(torchdata_loader(num_workers=1, persistent_workers=is_persistent))
        return loaders[-1]

    resumes(run, lambda: epoch_in_the_state(make), (5,), 12)
    for loader, _ in loaders:
        if loader._iterator is not None:
            loader._iterator._shutdown_workers()


def test_accelerate_on_three_ranks(run):
    def job(rank):
        resumes(run, lambda: epoch_in_the_state(accelerate_loader), (5, 7))

    run_ranks(3, job)


def saved_within_an_epoch(run, make=torchdata_loader, steps=5):
    state, step = epoch_in_the_state(make)
    outputs = [step(number) for number in range(steps)]
    save(run, state)
    return outputs, step


def test_a_restored_loader_can_be_copied_and_loaded_again(run):
    _, step = saved_within_an_epoch(run)
    expected = step(5)[0]
    state, _ = epoch_in_the_state(torchdata_loader)
    restore(run, state)
    loader = state["data"]
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert type(twin) is StatefulDataLoader and next(iter(twin)).equal(expected)
    loader.load_state_dict(torchdata_loader()[0].state_dict())
    assert type(loader) is StatefulDataLoader and len(list(loader)) == BATCHES


def test_another_epoch_than_the_saved_one_is_warned_of(run, caplog):
    saved_within_an_epoch(run)
    loader, set_epoch = torchdata_loader()
    restore(run, {"data": loader}, only="data")
    set_epoch(0)
    iter(loader)
    assert "data was saved within epoch 1" in caplog.text


def test_another_number_of_workers_is_refused(run):
    saved_within_an_epoch(run)
    with pytest.raises(StateMismatchError, match="num_workers=0, and has 2"):
        restore(run, {"data": torchdata_loader(num_workers=2)[0]}, only="data")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: StatefulDataLoader(range(6), 2, sampler=RandomSampler(range(6))), "Pass shuffle=True"),
        (lambda: accelerate_loader(use_seedable_sampler=False)[0], "use_seedable_sampler=True"),
        (lambda: stream().shuffle(0, buffer_size=3), "shuffle buffer"),
        (lambda: StatefulDataLoader(stream().shuffle(0, buffer_size=3).map(dict), 2), "shuffle buffer"),
    ],
)
def test_an_order_that_is_not_saved_is_warned_of_once(run, make, words):
    loader = make()
    next(iter(loader))
    with pytest.warns(UserWarning, match=f"data .*{words}") as said, Checkpointer(run, {"data": loader}) as ckpt:
        ckpt.save(1), ckpt.save(2)
    assert sum(words in str(warning.message) for warning in said) == 1


@pytest.mark.parametrize("name", LOADERS)
def test_sound_loaders_get_no_warning(run, recwarn, name):
    saved_within_an_epoch(run, LOADERS[name])
    assert [warning for warning in recwarn if str(warning.message).startswith("data ")] == []


def test_an_accelerate_loader_with_no_state_is_refused(run):
    with pytest.raises(UnsupportedStateError, match="use_stateful_dataloader=True"):
        save(run, {"data": accelerate_loader(use_stateful_dataloader=False)[0]})


def test_a_stream_keeps_its_place_through_a_save_before_it_is_read(run):
    rows = stream()
    rows.set_epoch(1)
    reading = iter(rows)
    next(reading), next(reading)
    save(run, {"data": rows})
    with Checkpointer(run, {"data": stream()}) as ckpt:
        ckpt.save(ckpt.restore().step + 1)
    restore(run, {"data": (again := stream())})
    assert list(again) == list(reading) != []


class Holder:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)

    def state_dict(self):
        return {"loader": self.loader.state_dict()}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["loader"])


class Offset(torch.utils.data.IterableDataset):
    """Nobody can see whether this position is global."""

    offset = 0

    def __iter__(self):
        while True:
            self.offset += 1
            yield self.offset

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def readers():
    rank, size = place()
    seed_all(0)
    return {
        "split": split_dataset_by_node(stream(48), rank, size),
        "sharded": stream(48).shard(size, rank),
        "accelerate": prepared(DataLoader(range(48), 2)),
        "sampler": StatefulDistributedSampler(range(48)),
        "wrapped": Holder(StatefulDataLoader(range(48), 2, sampler=DistributedSampler(range(48)))),
        "same_batches": prepared(DataLoader(range(48), 6 // size, shuffle=True)),
        "whole": stream(48),
        "offset": Offset(),
    }


def test_a_position_of_one_rank_is_not_handed_to_another_world_size(run, caplog):
    def first(rank):
        state = readers()
        reading = {name: iter(reader) for name, reader in state.items()}
        for batches in reading.values():
            next(batches), next(batches)
        save(run, state)
        return next(reading["same_batches"]).tolist()

    def second(rank):
        state = readers()
        for name in ("split", "sharded", "accelerate", "sampler", "wrapped"):
            with pytest.raises(StateMismatchError, match=rf"{name} holds a position.*saved by 2 ranks.*reset"):
                restore(run, state, only=name)
            assert list(restore(run, {name: PerRank(state[name], on_resize="reset")}, only=name).reset) == [name]
        restore(run, state, only=["same_batches", "whole", "offset"])
        assert (next(iter(state["whole"])), next(iter(state["offset"]))) == ({"x": 2}, 3)
        warned = [record.getMessage().split()[0] for record in caplog.records if "holds a position" in record.msg]
        assert warned == (["offset", "whole"] if rank == 0 else [])
        return next(iter(state["same_batches"])).tolist()

    before, after = run_ranks(2, first), run_ranks(3, second)
    assert [index for batch in after for index in batch] == [index for batch in before for index in batch]
