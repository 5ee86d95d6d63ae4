"""`ElasticDataLoader`."""

from __future__ import annotations

import contextlib
import functools
import os
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from dist_ckpt.data.order import Order
from dist_ckpt.errors import StateMismatchError, UsageError, require_int
from dist_ckpt.events import log
from dist_ckpt.schedule import signals
from dist_ckpt.state.rng import keep_global_rng
from dist_ckpt.state.stateful import DataPosition

_OWN_OPTIONS = ("batch_size", "sampler", "batch_sampler", "generator")


class ElasticDataLoader(DataPosition):
    """Batches of a map-style dataset, in a global order that depends on neither world size nor worker count.

    Each rank gets an equal slice of every global batch. With `micro_batch_size` that slice comes in
    `accumulation_steps` batches. Tensor- and pipeline-parallel peers pass the same `dp_rank` and `dp_size`.
    Other options go to `torch.utils.data.DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = True,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        micro_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise UsageError(
                "ElasticDataLoader needs a dataset with __len__ and __getitem__. For an iterable dataset, put "
                "torchdata's StatefulDataLoader in the state."
            )
        taken = [name for name, value in options.items() if name in _OWN_OPTIONS or (name == "in_order" and not value)]
        if taken:
            raise UsageError(f"ElasticDataLoader decides the order and the batches itself; leave out {taken[0]}=.")
        self.dataset = dataset
        self._rank, self._size = _place(dp_rank, dp_size)
        batch = require_int("global_batch_size", global_batch_size, 1)
        self._order = Order(len(dataset), batch, require_int("seed", seed, 0), bool(shuffle), bool(drop_last))
        self._order.check(self._size)
        self.accumulation_steps = _micro_batches(batch // self._size, micro_batch_size)
        self._epoch = self._consumed = 0
        self._at_step_boundary = True
        self._iteration = 0  # tells an iterator that it has been replaced
        self._sampler = _Sampler()
        batches = _Batches(dataset, options.pop("collate_fn", None) or default_collate)
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        # With a generator of its own, making an iterator draws nothing from the global one.
        self._loader = DataLoader(
            batches,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            **options,
        )

    @property
    def epoch(self) -> int:
        """Advances when an iteration is exhausted."""
        return self._epoch

    @property
    def at_step_boundary(self) -> bool:
        """Whether the last batch completed a global batch: the time to step the optimizer, and to save."""
        return self._at_step_boundary

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        order = self._order
        steps, tail = divmod(order.length, order.global_batch_size)
        return steps * self.accumulation_steps + (
            0 if order.drop_last else min(self.accumulation_steps, tail // self._size)
        )

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        if len(self.dataset) != self._order.length:
            raise UsageError(f"The dataset's length changed from {self._order.length} to {len(self.dataset)}.")
        self._iteration += 1
        return self._batches(self._iteration)

    def _batches(self, iteration: int) -> Iterator[Any]:
        rest = functools.partial(self._order.slices, self._consumed, self._rank, self._size, self.accumulation_steps)
        epoch = self._epoch
        self._sampler.samples = lambda: self._order.samples(epoch, rest())
        with signals.starting_workers() if self._loader.num_workers else contextlib.nullcontext():
            batches = iter(self._loader)
        for part in rest():
            self._require_current(iteration)
            batch = next(batches)
            self._at_step_boundary = part.completes is not None
            self._consumed = part.completes or self._consumed
            yield batch
        self._require_current(iteration)
        next(batches, None)  # lets the workers end
        self._epoch, self._consumed = self._epoch + 1, 0

    def _require_current(self, iteration: int) -> None:
        if iteration != self._iteration:
            raise UsageError("The loader was restored, or iterated again, during this iteration. Start a new one.")

    def state_dict(self) -> dict[str, Any]:
        if not self._at_step_boundary:
            raise UsageError(
                "The loader is in the middle of a global batch, whose gradients a checkpoint would lose. "
                "Save after optimizer.step(), when loader.at_step_boundary is true."
            )
        return {**vars(self._order), "epoch": self._epoch, "consumed": self._consumed, "dp_size": self._size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_state(state)
        for name in ("global_batch_size", "drop_last"):
            if state[name] != getattr(self._order, name) and self._rank == 0:
                log.warning(
                    "The loader's %s changed from %s. Samples go on in order, in other batches.", name, state[name]
                )
        self._epoch, self._consumed = state["epoch"], state["consumed"]
        self._at_step_boundary = True
        self._iteration += 1

    def _check_state(self, state: Any) -> None:
        names = [*vars(self._order), "epoch", "consumed"]
        if not (
            isinstance(state, Mapping) and all(isinstance(state.get(name), int) and state[name] >= 0 for name in names)
        ):
            raise StateMismatchError("That is not the state of an ElasticDataLoader.")
        for name, what in (("length", "The dataset's length"), ("seed", "The loader's seed"), ("shuffle", "shuffle")):
            if state[name] != getattr(self._order, name):
                raise StateMismatchError(
                    f"{what} was {state[name]} and is {getattr(self._order, name)}, so the saved position means other "
                    "samples. Undo the change, or give the loader a new name in the state and restore with "
                    "allow_missing=True and allow_extra=True."
                )
        if problem := self._order.problem(self._size, state["consumed"]):
            raise StateMismatchError(problem)

    def _data_parallel_place(self) -> tuple[int, int]:
        return self._rank, self._size


def _place(rank: int | None, size: int | None) -> tuple[int, int]:
    if (rank is None) != (size is None):
        raise UsageError("Give both dp_rank and dp_size, or neither.")
    if rank is None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if rank is None:  # under torchrun, before init_process_group
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    rank = require_int("dp_rank", rank, 0)
    return rank, require_int("dp_size", size, rank + 1)


def _micro_batches(per_rank: int, micro_batch_size: int | None) -> int:
    if micro_batch_size is None or require_int("micro_batch_size", micro_batch_size, 1) >= per_rank:
        return 1
    if per_rank % micro_batch_size:
        fitting = [size for size in range(micro_batch_size, 0, -1) if per_rank % size == 0]
        raise UsageError(
            f"Each rank's {per_rank} samples cannot be cut into micro-batches of {micro_batch_size}. "
            f"Sizes that would do: {', '.join(map(str, fitting[:6]))}."
        )
    return per_rank // int(micro_batch_size)


class _Sampler:
    samples: Callable[[], Iterator[list[tuple[int, int]]]]

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        return self.samples()


class _Batches(Dataset[Any]):
    """Loads and collates a batch, with the random generators seeded for each sample."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, samples: list[tuple[int, int]]) -> Any:
        with keep_global_rng() if get_worker_info() is None else contextlib.nullcontext():
            loaded = []
            for index, seed in samples:
                random.seed(seed)
                np.random.seed(seed >> 31)
                torch.default_generator.manual_seed(seed)
                loaded.append(self.dataset[index])
            return self.collate(loaded)


def _start_worker(user_function: Callable[[int], object] | None, worker_id: int) -> None:
    signals.shield_worker()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # users expect their own dataset there
    if user_function is not None:
        user_function(worker_id)


def _unchanged(batch: Any) -> Any:
    return batch
