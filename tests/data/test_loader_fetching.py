"""When a dataset's `__getitems__` is used. The oracle is the same dataset with that method hidden."""

import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset

from dist_ckpt import ElasticDataLoader, UsageError


class OneByOne:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


class OnlyBatches(Dataset):
    def __init__(self, read=list):
        self.read = read

    def __len__(self):
        return 12

    def __getitems__(self, indices):
        return self.read(indices)


class Both(OnlyBatches):
    def __getitem__(self, index):
        return index + random.random()


class Doubled(datasets.Dataset):
    def __getitem__(self, key):
        return {"id": super().__getitem__(key)["id"] * 2}


def random_collate(samples):
    return repr(samples), random.random(), np.random.rand(), torch.rand(1).item()


def epoch_of(dataset, **options):
    return list(ElasticDataLoader(dataset, 4, collate_fn=random_collate, **options))


def padded(rows):
    longest = max(map(len, rows["tokens"]))
    return {"tokens": [tokens + [0] * (longest - len(tokens)) for tokens in rows["tokens"]]}


@pytest.mark.parametrize(
    ("view", "is_batched"),
    [
        pytest.param(lambda table: table, True, id="plain"),
        pytest.param(lambda table: table.shuffle(seed=1).with_format(columns=["tokens"]), True, id="shuffled"),
        pytest.param(lambda table: Subset(Subset(table, np.arange(11, 1, -1)), range(1, 9)), True, id="subsets"),
        pytest.param(lambda table: table.with_transform(padded), False, id="transform"),
        pytest.param(lambda table: table.with_format("numpy"), False, id="format"),
        pytest.param(lambda table: Doubled(table.data), False, id="subclass"),
        pytest.param(lambda _: Both(), False, id="own class"),
    ],
)
def test_batched_reads_change_no_sample(view, is_batched, monkeypatch):
    columns = {"id": range(12), "tokens": [[1] * n for n in range(1, 13)], "label": [None, 1, 2] * 4}
    dataset, calls, read = view(datasets.Dataset.from_dict(columns)), [], datasets.Dataset.__getitems__
    monkeypatch.setattr(datasets.Dataset, "__getitems__", lambda *given: calls.append(1) or read(*given))
    batches = epoch_of(dataset)
    assert batches == epoch_of(OneByOne(dataset))
    assert len(calls) == (len(batches) if is_batched else 0)


def test_columns_serve_as_weights_and_lengths():
    table, numbers = datasets.Dataset.from_dict({"n": range(12)}), list(range(12))
    expected = epoch_of(OneByOne(table), weights=numbers, lengths=numbers)
    assert epoch_of(table, weights=table["n"], lengths=table["n"]) == expected


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_dataset_may_have_only_batched_reads(num_workers):
    assert epoch_of(OnlyBatches(), num_workers=num_workers) == epoch_of(range(12))


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda indices: [random.random() for _ in indices], "Define __getitem__"),
        (lambda indices: [np.random.rand() for _ in indices], "Define __getitem__"),
        (lambda indices: [torch.rand(1) for _ in indices], "Define __getitem__"),
        (lambda indices: indices[1:], "one sample for each index"),
        (torch.tensor, "must return a list"),
    ],
)
def test_a_batched_read_that_would_not_repeat_is_refused(read, message):
    with pytest.raises(UsageError, match=message):
        epoch_of(OnlyBatches(read))
