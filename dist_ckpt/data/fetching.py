"""Reads one batch of a map-style dataset, so that a sample does not depend on which others are read with it."""

from __future__ import annotations

import contextlib
import operator
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, get_worker_info

from dist_ckpt.data.workers import seed_globally
from dist_ckpt.errors import UsageError
from dist_ckpt.state.rng import keep_global_rng


def is_map_style(dataset: Any) -> bool:
    can_be_read = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return can_be_read and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


class Batches(Dataset[Any]):
    """Loads and collates a batch, given each sample's index and seed."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, samples: list[tuple[int, int]]) -> Any:
        with keep_global_rng() if get_worker_info() is None else contextlib.nullcontext():
            return self.collate(self._read(samples))

    def _read(self, samples: list[tuple[int, int]]) -> list[Any]:
        # An ordinary __getitems__ may pad to the longest sample or draw random numbers. Trying it would prove nothing
        # about later batches, and would disturb a dataset that has a generator of its own.
        base, subsets = self.dataset, []
        while type(base) is Subset:
            subsets.append(base.indices)
            base = base.dataset
        is_table = _is_plain_table(base)
        if is_table or _reads_only_batches(base):
            indices = [index for index, _ in samples]
            for chosen in subsets:
                indices = [operator.index(chosen[index]) for index in indices]
            seed_globally(samples[-1][1])  # a random collate_fn goes on from the last sample's seed
            return list(base.__getitems__(indices)) if is_table else _read_without_chance(base, indices)
        loaded = []
        for index, seed in samples:
            seed_globally(seed)
            loaded.append(self.dataset[index])
        return loaded


def _is_plain_table(dataset: Any) -> bool:
    """A `datasets.Dataset` that gives Python values. A transform sees all rows, and arrays get one dtype for all."""
    table_class = getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)
    return type(dataset) is table_class and dataset.format["type"] is None and bool(dataset.format["columns"])


def _reads_only_batches(dataset: Any) -> bool:
    read_one = getattr(type(dataset), "__getitem__", None)
    return hasattr(dataset, "__getitems__") and read_one in (None, Dataset.__getitem__)


def _read_without_chance(dataset: Any, indices: list[int]) -> list[Any]:
    before, name = _random_state(), type(dataset).__name__
    loaded = dataset.__getitems__(indices)
    if _random_state() != before:
        raise UsageError(
            f"{name}.__getitems__ drew random numbers, so its samples would change with the world size. "
            "Define __getitem__, for which the loader seeds each sample."
        )
    if not isinstance(loaded, list | tuple) or len(loaded) != len(indices):
        raise UsageError(f"{name}.__getitems__ must return a list with one sample for each index.")
    return list(loaded)


def _random_state() -> object:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch.get_rng_state().numpy().tobytes()
