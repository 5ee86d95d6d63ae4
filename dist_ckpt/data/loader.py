"""`ElasticDataLoader`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import default_collate

from dist_ckpt.data.fetching import Batches, is_map_style
from dist_ckpt.data.order import Order
from dist_ckpt.data.sampling import EpochOrder, Lengths, Weights
from dist_ckpt.data.shares import data_parallel_place, micro_batches
from dist_ckpt.data.workers import batch_loader, refuse_own_options, start_iterating
from dist_ckpt.errors import StateMismatchError, UsageError, require_int
from dist_ckpt.events import log
from dist_ckpt.state.stateful import DataPosition

# Added to the saved `shuffle` of an order with weights or lengths. Versions that know neither compare that field,
# so they refuse the state, where they would ignore a new field and resume with other samples.
_NOT_PLAIN = 2


class ElasticDataLoader(DataPosition):
    """A data loader that resumes in the middle of an epoch, at any world size.

    Use it in place of `DataLoader` and `DistributedSampler`, and put it in the state of the `Checkpointer`. Each rank
    gets an equal slice of every global batch. The global order of the samples depends on neither the world size nor
    the number of workers, so a resumed job sees the batches that the first job would have seen.

    The global random generators of Python, NumPy and torch are seeded for each sample from its position, so random
    augmentation repeats as well. The random state of the training loop is not affected.

    Args:
        dataset: A map-style dataset, which has `__len__` and `__getitem__`. A batched `__getitems__` is used if
            there is no `__getitem__`, and for a `datasets.Dataset` with neither a format nor a transform.
        global_batch_size: The number of samples in one optimizer step, over all data-parallel ranks together. The
            number of data-parallel ranks must divide it.
        shuffle: Whether each epoch visits the samples in a new random order.
        seed: The seed of the order and of the augmentation. Pass the same value on every rank.
        drop_last: Whether to leave out an epoch's last global batch if it is short. With False, that batch must
            have at least one sample for every rank.
        dp_rank: This process's data-parallel rank. By default it is the process's global rank. Tensor-parallel and
            pipeline-parallel peers, which must read the same samples, pass the same value.
        dp_size: The number of data-parallel ranks. By default it is the world size. Give both `dp_rank` and
            `dp_size`, or neither.
        micro_batch_size: For gradient accumulation, the most samples in one yielded batch. If this rank's slice of
            a global batch is larger, it is yielded in `accumulation_steps` parts of this size, which must divide it.
        weights: One number for each sample, as a list, array or tensor. An epoch then draws `len(dataset)` samples
            with replacement, each with a chance in proportion to its weight. It needs `shuffle=True`.
        lengths: One whole number for each sample, such as its count of tokens. Each global batch then holds samples
            of similar length, which need less padding.
        **options: Passed to `torch.utils.data.DataLoader`, such as `num_workers`, `collate_fn` and `pin_memory`.
            The loader decides the order and the batches itself, so it refuses `batch_size`, `sampler`,
            `batch_sampler`, `generator` and `in_order=False`.

    Attributes:
        dataset: The dataset that was passed in.
        accumulation_steps: How many yielded batches make up one optimizer step. It is 1 without `micro_batch_size`.

    Raises:
        UsageError: The dataset is not map-style, or with `drop_last` is shorter than one global batch; the batch
            cannot be divided among the ranks or into micro-batches; or another argument is invalid.

    Example:
        loader = ElasticDataLoader(dataset, global_batch_size=256, micro_batch_size=8, num_workers=4)
        state = {"model": model, "optimizer": optimizer, "data": loader}
        with Checkpointer("runs/gpt", state, every_steps=100) as ckpt:
            restored = ckpt.restore()
            step = restored.step if restored else 0
            while loader.epoch < 3:
                for batch in loader:
                    (compute_loss(model, batch) / loader.accumulation_steps).backward()
                    if loader.at_step_boundary:
                        optimizer.step()
                        optimizer.zero_grad()
                        step += 1
                        ckpt.maybe_save(step)
    """

    _order_type = Order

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
        weights: Any = None,
        lengths: Any = None,
        **options: Any,
    ) -> None:
        if not is_map_style(dataset):
            raise UsageError(
                "ElasticDataLoader needs a dataset with __len__ and __getitem__. For an iterable dataset, use "
                "ElasticStream, or put torchdata's StatefulDataLoader in the state."
            )
        refuse_own_options("ElasticDataLoader", options)
        self.dataset = dataset
        self._rank, self._size = data_parallel_place(dp_rank, dp_size)
        batch = require_int("global_batch_size", global_batch_size, 1)
        self._order = self._order_type(
            len(dataset), batch, require_int("seed", seed, 0), bool(shuffle), bool(drop_last)
        )
        self._order.check(self._size)
        self.accumulation_steps = micro_batches(batch // self._size, micro_batch_size)
        if weights is not None and not shuffle:
            raise UsageError("weights draws samples at random, which shuffle=False forbids. Leave out one of the two.")
        self._weights = None if weights is None else Weights(weights, len(dataset))
        self._lengths = None if lengths is None else Lengths(lengths, len(dataset))
        self._epoch = self._consumed = 0
        self._just_restored = False
        self._pulled_to_end = False  # an iterator gave the epoch's last batch, and was not asked for another
        self._iterator_dropped = False
        self._began_epoch = False  # the iterator started at the epoch's first batch, or where a restore left it
        self._at_step_boundary = True
        self._iteration = 0  # tells an iterator that it has been replaced
        self._sampler = _Sampler()
        batches = Batches(dataset, options.pop("collate_fn", None) or default_collate)
        self._loader = batch_loader(batches, sampler=self._sampler, **options)

    @property
    def epoch(self) -> int:
        """The number of the current epoch, counted from 0.

        It advances when a loop over the loader has taken the epoch's last batch and has ended. Breaking out of the
        loop before that batch does not advance it. A loop that calls `next` ends when it lets go of its iterator.
        """
        return self._epoch + (self._pulled_to_end and self._iterator_dropped)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration, as `DistributedSampler.set_epoch` does. Call it on every rank.

        The epoch that the loader is in keeps its position, so a loop that calls this after a restore still resumes in
        mid-epoch, and gets no batches if that epoch had none left. Any other epoch starts at its first batch.

        Args:
            epoch: The number of the epoch, counted from 0.

        Raises:
            UsageError: `epoch` is not an integer, or is negative.

        Example:
            for epoch in range(loader.epoch, 3):
                loader.set_epoch(epoch)
                for batch in loader:
                    train_on(batch)
        """
        epoch = require_int("epoch", epoch, 0)
        self._pulled_to_end = False
        if epoch == self._epoch:
            return
        follows = epoch == self._epoch + 1 and self._order.is_over(self._consumed)
        if self._just_restored and not follows and self._rank == 0:
            log.warning(
                "set_epoch(%s) discards the restored position, %s samples into epoch %s. To resume there, start the "
                "loop from loader.epoch.",
                *(epoch, self._consumed, self._epoch),
            )
        self._move_to(epoch, 0)

    def _move_to(self, epoch: int, consumed: int) -> None:
        self._epoch, self._consumed = epoch, consumed
        self._at_step_boundary = True
        self._just_restored = self._pulled_to_end = False
        self._iteration += 1

    @property
    def at_step_boundary(self) -> bool:
        """Whether the batch that was yielded last completed a global batch.

        Step the optimizer and save only when this is true. Without `micro_batch_size` it is always true.
        """
        return self._at_step_boundary

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in a whole epoch. Each micro-batch counts as one."""
        order = self._order
        steps, tail = divmod(order.length, order.global_batch_size)
        return steps * self.accumulation_steps + (
            0 if order.drop_last else min(self.accumulation_steps, tail // self._size)
        )

    def __iter__(self) -> Iterator[Any]:
        """Iterate over this rank's remaining batches of the current epoch.

        After a restore or a `break`, iteration begins with the first global batch that was not completed. If the
        checkpoint was saved after an epoch's last batch, the first iteration yields nothing and advances `epoch`.

        A loop may stop at the epoch's last batch, as one does that pulls exactly `len()` batches. The next iteration
        then starts the next epoch.

        Returns:
            An iterator over collated batches.

        Raises:
            UsageError: The dataset's length has changed. The iterator also raises this if it is used after the loader
                was restored, or after a newer iteration began.
        """
        if len(self.dataset) != self._order.length:
            raise UsageError(f"The dataset's length changed from {self._order.length} to {len(self.dataset)}.")
        # A loop that takes an epoch in several stretches, and keeps its iterator, still sees the old `epoch`.
        # It gets one empty iteration, so that `while loader.epoch < epochs` ends in time.
        if self._pulled_to_end and (self._iterator_dropped or self._began_epoch):
            self._move_to(self._epoch + 1, 0)
        self._iteration += 1
        self._began_epoch = self._just_restored or not self._consumed
        self._just_restored = self._iterator_dropped = False
        return self._batches(self._iteration)

    def _batches(self, iteration: int) -> Iterator[Any]:
        self._require_current(iteration)  # before it restarts persistent workers that a newer iteration uses
        order, epoch = self._order, self._epoch
        rest = functools.partial(order.slices, self._consumed, self._rank, self._size, self.accumulation_steps)
        indices_at = EpochOrder(order, epoch, self._weights, self._lengths).indices
        # No `self` in here: a cycle would keep the workers of a dropped loader until the next garbage collection.
        self._sampler.samples = lambda: order.samples(epoch, rest(), indices_at)
        batches = start_iterating(self._loader)
        for part in rest():
            self._require_current(iteration)
            batch = next(batches)
            self._at_step_boundary = part.completes is not None
            self._consumed = part.completes or self._consumed
            self._pulled_to_end = self._order.is_over(self._consumed)
            try:
                yield batch
            except GeneratorExit:
                if iteration == self._iteration:
                    self._iterator_dropped = True
                raise
        self._require_current(iteration)
        next(batches, None)  # lets the workers end
        self._move_to(self._epoch + 1, 0)

    def _require_current(self, iteration: int) -> None:
        if iteration != self._iteration:
            raise UsageError(
                "The loader was restored, set to another epoch, or iterated again, during this iteration. "
                "Start a new one."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position. A `Checkpointer` calls this for you when it saves.

        Returns:
            A dict with the epoch, the number of samples that all ranks together have consumed in it, and the settings
            that decide the order. It is the same on every rank. Batches that workers have only prefetched do not
            count as consumed.

        Raises:
            UsageError: Only some micro-batches of a global batch have been yielded. Save after `optimizer.step()`,
                when `at_step_boundary` is true.
        """
        if not self._at_step_boundary:
            raise UsageError(
                "The loader is in the middle of a global batch, whose gradients a checkpoint would lose. "
                "Save after optimizer.step(), when loader.at_step_boundary is true."
            )
        state = {**vars(self._order), "epoch": self._epoch, "consumed": self._consumed, "dp_size": self._size}
        if digests := self._digests():
            state.update(digests, shuffle=self._order.shuffle + _NOT_PLAIN)
        return state

    def _digests(self) -> dict[str, str]:
        tables: dict[str, Weights | Lengths | None] = {"weights": self._weights, "lengths": self._lengths}
        return {name: table.digest for name, table in tables.items() if table is not None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move the loader to a saved position. A `Checkpointer` calls this for you when it restores.

        Start a new iteration afterwards. If `global_batch_size` or `drop_last` has changed, the loader logs a warning
        and goes on with the same order of samples, in different batches.

        Args:
            state: What `state_dict` returned, at any world size.

        Raises:
            StateMismatchError: `state` is not from an `ElasticDataLoader`; the dataset's length, `seed`, `shuffle`,
                `weights` or `lengths` has changed; with `lengths`, `global_batch_size` has changed in mid-epoch; or
                the rest of the epoch cannot be divided among the present ranks.
        """
        self._check_state(state)
        for name in ("global_batch_size", "drop_last"):
            if state[name] != getattr(self._order, name) and self._rank == 0:
                log.warning(
                    "The loader's %s changed from %s. Samples go on in order, in other batches.", name, state[name]
                )
        self._move_to(state["epoch"], self._resumed_position(state))
        self._just_restored = True

    def _check_state(self, state: Any) -> None:
        names = [*vars(self._order), "epoch", "consumed"]
        if not (
            isinstance(state, Mapping) and all(isinstance(state.get(name), int) and state[name] >= 0 for name in names)
        ):
            raise StateMismatchError("That is not the state of an ElasticDataLoader.")
        if change := next(self._changes(state), None):
            raise StateMismatchError(
                f"{change}, so the saved position means other samples. Undo the change, or give the loader a new name "
                "in the state and restore with allow_missing=True and allow_extra=True."
            )
        if problem := self._order.problem(self._size, self._resumed_position(state)):
            raise StateMismatchError(problem)

    def _changes(self, state: Mapping[str, Any]) -> Iterator[str]:
        digests = self._digests()
        saved = {**state, "shuffle": {_NOT_PLAIN: False, _NOT_PLAIN + 1: True}.get(state["shuffle"], state["shuffle"])}
        for name, what in (("length", "The dataset's length"), ("seed", "The loader's seed"), ("shuffle", "shuffle")):
            if saved[name] != getattr(self._order, name):
                yield f"{what} was {saved[name]} and is {getattr(self._order, name)}"
        for name in ("weights", "lengths"):
            if (name in state) != (name in digests):
                yield f"The loader was saved {'with' if name in state else 'without'} {name}, unlike this one"
            elif state.get(name) != digests.get(name):
                yield f"The loader's {name} have changed"

    def _resumed_position(self, state: Mapping[str, Any]) -> int:
        """With lengths, the order depends on the batch size, which can therefore change only between epochs."""
        consumed: int = state["consumed"]
        saved, batch = state["global_batch_size"], self._order.global_batch_size
        if self._lengths is None or saved == batch or not consumed:
            return consumed
        if Order(**{name: state[name] for name in vars(self._order)}).is_over(consumed):
            return self._order.length
        raise StateMismatchError(
            f"global_batch_size was {saved} and is {batch}. With lengths, that changes the order of the samples. "
            f"Finish the epoch with {saved}."
        )

    def _data_parallel_place(self) -> tuple[int, int]:
        return self._rank, self._size


class _Sampler:
    samples: Callable[[], Iterator[list[tuple[int, int]]]]

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        return self.samples()
