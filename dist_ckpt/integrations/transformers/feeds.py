"""What the Trainer iterates over: a kind of training data, with the position that a checkpoint keeps of it."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from dist_ckpt.data.loader import ElasticDataLoader
from dist_ckpt.data.stream.chance import key_of
from dist_ckpt.data.stream.readers import fingerprint
from dist_ckpt.data.stream.stream import ElasticStream
from dist_ckpt.data.workers import batch_loader, seed_globally, start_iterating
from dist_ckpt.errors import StateMismatchError, UsageError
from dist_ckpt.integrations.transformers.shares import parts_of_batch, share_of_batch
from dist_ckpt.state.loaders.kinds import parts_of
from dist_ckpt.state.rng import keep_global_rng


class Feed(ABC):
    """`loader` answers whatever else the Trainer and its callbacks ask of a `DataLoader`."""

    position: Any = None  # an object for the Checkpointer's state, if the count of steps is not enough
    mark: str | None = None  # the fingerprint of the last step's data, for a feed that resumes by reading it again

    def __init__(self, loader: Any, accumulation: int) -> None:
        self.loader, self.accumulation = loader, accumulation
        self.epoch = self.steps = 0  # the optimizer steps that this epoch has had

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # during a copy
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)  # the Trainer takes a TypeError for "unknown"

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.steps, self.mark = epoch, 0, None

    @abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """The rest of the epoch."""

    @abstractmethod
    def is_epoch_over(self) -> bool: ...


class ElasticFeed(Feed):
    def __init__(self, loader: ElasticDataLoader | ElasticStream) -> None:
        super().__init__(loader, loader.accumulation_steps)
        self.position = loader

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if isinstance(self.loader, ElasticDataLoader):
            self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader

    def is_epoch_over(self) -> bool:
        return isinstance(self.loader, Sized) and self.steps * self.accumulation >= len(self.loader)


class ReplayedFeed(Feed):
    """Data that has no position, so a resume reads the epoch again from its start.

    It is read with random generators of its own, so that reading it again disturbs nothing and gives the same data.
    """

    def __init__(self, loader: Any, accumulation: int, seed: int) -> None:
        super().__init__(loader, accumulation)
        self._seed = seed
        self._ahead: list[Any] = []

    @abstractmethod
    def _read_steps(self) -> Iterator[list[Any]]:
        """The data of each optimizer step in the epoch."""

    @abstractmethod
    def _batches(self, data: list[Any]) -> list[Any]: ...

    def is_epoch_over(self) -> bool:
        return not self._ahead

    def __iter__(self) -> Iterator[Any]:
        steps, data = self._read_steps(), []
        for step in range(self.steps):
            data = self._seeded(step, next, steps, [])
        if self.steps and fingerprint(data) != self.mark:
            raise StateMismatchError(
                f"Step {self.steps} of epoch {self.epoch} now has other data than when it was saved. The training data "
                "must give the same items in the same order in every job and on every rank. Undo any change to it, to "
                "the seed or to dataloader_num_workers, and seed any generator that the dataset has of its own."
            )
        self._ahead = self._seeded(self.steps, next, steps, [])
        for step in itertools.count(self.steps + 1):
            if not (data := self._ahead):
                return
            self.mark = fingerprint(data)
            self._ahead = self._seeded(step, next, steps, [])
            yield from self._seeded(-step, self._batches, data)

    def _seeded(self, number: int, function: Callable[..., Any], *args: Any) -> Any:
        with keep_global_rng():
            seed_globally(self._key(number))
            return function(*args)

    def _key(self, use: int | str) -> int:
        return key_of("trainer", self._seed, self.epoch, use) >> 1


class IterableFeed(ReplayedFeed):
    """Every rank reads all items and keeps its share, so the global batches are the same at any world size."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        batch: int,
        micro: int,
        seed: int,
        args: Any,
        **options: Any,
    ) -> None:
        super().__init__(batch_loader(_Chunks(dataset, batch), **options), batch // micro // args.world_size, seed)
        self.dataset, self._collate, self._batch, self._micro, self._args = dataset, collate, batch, micro, args

    def __len__(self) -> int:
        steps, tail = divmod(len(self.dataset), self._batch)
        last = 0 if self._args.dataloader_drop_last else parts_of_batch(tail, self._args.world_size, self._micro)
        return steps * self.accumulation + last

    def _read_steps(self) -> Iterator[list[Any]]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        self.loader.generator.manual_seed(self._key("workers"))
        items = itertools.chain.from_iterable(start_iterating(self.loader))
        data = list(itertools.islice(items, self._batch))
        if len(set(gather_object([fingerprint(data)]))) > 1:
            raise UsageError(
                "The iterable dataset gives different items on different ranks. attach divides it among the ranks, so "
                "do not split it by rank, and seed any generator of its own. An ElasticStream reads by rank."
            )
        while len(data) == self._batch:
            yield data
            data = list(itertools.islice(items, self._batch))
        if not self._args.dataloader_drop_last:
            yield data

    def _batches(self, data: list[Any]) -> list[Any]:
        batches, key = [], torch.initial_seed()
        for start, stop in share_of_batch(len(data), self._args.process_index, self._args.world_size, self._micro):
            seed_globally(key_of(key, start) >> 1)  # or a random collator would treat all ranks' batches alike
            batches.append(self._collate(data[start:stop]))
        return batches


class _Chunks(IterableDataset[Any]):
    """A worker sends many items at once, which is quicker."""

    def __init__(self, dataset: Any, size: int) -> None:
        self.dataset, self._size = dataset, size

    def __iter__(self) -> Iterator[list[Any]]:
        items = iter(self.dataset)
        while chunk := list(itertools.islice(items, self._size)):
            yield chunk


class OtherFeed(ReplayedFeed):
    """A loader that a subclass of the Trainer has built, and has divided among the ranks."""

    def _read_steps(self) -> Iterator[list[Any]]:
        for part in parts_of(self.loader):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(self._key("generator"))  # or it would depend on the earlier epochs
        batches = iter(self.loader)
        while data := list(itertools.islice(batches, self.accumulation)):
            yield data

    def _batches(self, data: list[Any]) -> list[Any]:
        return data
