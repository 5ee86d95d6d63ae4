"""`ElasticStream`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from dist_ckpt.data.shares import data_parallel_place, micro_batches
from dist_ckpt.data.stream import arguments, feed, position
from dist_ckpt.data.stream.chance import key_of
from dist_ckpt.data.stream.lane import LanePosition, Recipe, SourcePosition
from dist_ckpt.data.workers import refuse_own_options, seed_globally
from dist_ckpt.errors import UsageError, require_int
from dist_ckpt.events import log
from dist_ckpt.format.stream import POSITIONS, size_problem, uneven_passes
from dist_ckpt.state.lanes import LanePositions
from dist_ckpt.state.rng import keep_global_rng


class ElasticStream(LanePositions):
    """An endless stream of batches that resumes exactly, at any world size and with any number of workers.

    The data is cut into a fixed number of lanes. Every global batch takes an equal share from each lane, and the ranks
    divide the lanes among themselves. A lane that runs out starts its next pass, so stop the job by its step count.
    Put the stream in the state of the `Checkpointer`.

    The global random generators of Python, NumPy and torch are seeded for each item, so a random `transform` repeats
    as well. The random state of the training loop is not affected.

    Args:
        source: A `datasets.IterableDataset`, a function `(lane, lanes)` that returns an iterable over that lane's
            items, or a list of these. A source must give the same items in every job. If the iterable has
            `state_dict` and `load_state_dict`, a resume seeks. Otherwise it replays the lane's current pass.
        global_batch_size: The number of items, or of packed rows, in one optimizer step over all data-parallel ranks.
        lanes: The number of lanes. It must divide `global_batch_size`, and the number of data-parallel ranks must
            divide it. By default it is the largest divisor of `global_batch_size` up to 128. It cannot change later.
        seed: The seed of the shuffle, the mixture and the transform. Pass the same value on every rank.
        weights: For a list of sources, how often each gives the next item. By default they are equal.
        shuffle_buffer: How many items are held for shuffling, over all lanes and sources together. 0 keeps the order.
        transform: A function that is applied to each item, after shuffling and before packing.
        pack_to: Joins the items, which must be sequences of token ids, into int64 rows of exactly this length.
        dp_rank: This process's data-parallel rank. By default it is the process's global rank. Tensor-parallel and
            pipeline-parallel peers, which must read the same items, pass the same value.
        dp_size: The number of data-parallel ranks. By default it is the world size. Give both `dp_rank` and
            `dp_size`, or neither.
        micro_batch_size: For gradient accumulation, the most items in one yielded batch. If this rank's slice of a
            global batch is larger, it is yielded in `accumulation_steps` parts of this size, which must divide it.
        **options: As for `torch.utils.data.DataLoader`, such as `num_workers`, `collate_fn` and `pin_memory`. Workers
            read, transform and pack, and `collate_fn` runs in the training process. The stream refuses `batch_size`,
            `shuffle`, `sampler`, `batch_sampler`, `generator` and `in_order=False`.

    Attributes:
        global_batch_size: As it was passed in.
        lanes: The number of lanes.
        accumulation_steps: How many yielded batches make up one optimizer step. It is 1 without `micro_batch_size`.

    Raises:
        UsageError: The lanes do not divide the batch, or the ranks do not divide the lanes; a `datasets` stream is
            already shuffled, mixed or split by rank, or has fewer rows than lanes; or another argument is invalid.

    Example:
        text = datasets.load_dataset("parquet", data_files="corpus/*.parquet", split="train", streaming=True)
        stream = ElasticStream(text, 256, shuffle_buffer=10_000, transform=tokenize, pack_to=1024, num_workers=4)
        with Checkpointer("runs/gpt", {"model": model, "optimizer": optimizer, "data": stream}) as ckpt:
            restored = ckpt.restore()
            for step, tokens in zip(range(restored.step + 1 if restored else 1, 100_001), stream):
                train_on(tokens)
                ckpt.maybe_save(step)
    """

    _steps: int  # the global batches that have been consumed
    _feed: Iterator[feed.Share] | None

    def __init__(
        self,
        source: Any,
        global_batch_size: int,
        *,
        lanes: int | None = None,
        seed: int = 0,
        weights: Sequence[float] | None = None,
        shuffle_buffer: int = 0,
        transform: Callable[[Any], Any] | None = None,
        pack_to: int | None = None,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        micro_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        refuse_own_options("ElasticStream", options)
        if options.get("shuffle"):
            raise UsageError("A stream is shuffled through a buffer. Pass shuffle_buffer= in place of shuffle=.")
        if unknown := options.keys() - inspect.signature(DataLoader).parameters.keys():
            raise UsageError(f"Neither ElasticStream nor DataLoader has the option {min(unknown)}=.")
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of one item, not {transform!r:.100}.")
        self.global_batch_size = require_int("global_batch_size", global_batch_size, 1)
        self.lanes = arguments.lane_count(lanes, self.global_batch_size)
        self._rank, self._size = data_parallel_place(dp_rank, dp_size)
        if problem := size_problem(self.lanes, self._size):
            raise UsageError(f"{problem} A new run can instead pass lanes=, and a global batch that it divides.")
        self.accumulation_steps = micro_batches(self.global_batch_size // self._size, micro_batch_size)
        self._shuffle_buffer = require_int("shuffle_buffer", shuffle_buffer, 0)
        seed = require_int("seed", seed, 0)
        pack_to = None if pack_to is None else require_int("pack_to", pack_to, 1)
        sources = arguments.sources_of(source, self.lanes)
        window = max(2, self._shuffle_buffer // (self.lanes * len(sources))) if self._shuffle_buffer else 1
        shares = arguments.weights_of(weights, len(sources))
        self._recipe = Recipe(sources, shares, self.lanes, seed, window, transform, pack_to)
        self._source, self._described = source, [one.describe() for one in sources]
        self._collate = options.pop("collate_fn", None) or default_collate
        self._pins = bool(options.pop("pin_memory", False)) and torch.accelerator.is_available()
        options.pop("drop_last", None)  # no batch is ever short
        self._options = {**options, "num_workers": require_int("num_workers", options.get("num_workers", 0), 0)}
        self._iteration = 0  # tells an iterator that it has been replaced
        self._has_warned = False
        start = LanePosition(0, 0, 0, (SourcePosition(),) * len(sources))
        self._move_to(0, dict.fromkeys(self._own_lanes(), start))

    @property
    def at_step_boundary(self) -> bool:
        """Whether the batch that was yielded last completed a global batch.

        Step the optimizer and save only when this is true. Without `micro_batch_size` it is always true.
        """
        return self._at_step_boundary

    def __iter__(self) -> Iterator[Any]:
        """Iterate over this rank's batches without end, from the first global batch that was not completed.

        Returns:
            An iterator over collated batches.

        Raises:
            UsageError: A lane has no items. The iterator also raises this if it is used after the stream was
                restored, or after a newer iteration began.
        """
        self._iteration += 1
        return self._batches(self._iteration)

    def _batches(self, iteration: int) -> Iterator[Any]:
        size = self.global_batch_size // self._size // self.accumulation_steps
        while True:
            for part in range(self.accumulation_steps):
                if iteration != self._iteration:
                    raise UsageError(
                        "The stream was restored, or iterated again, during this iteration. Start a new one."
                    )
                if part == 0:
                    items, positions = self._next_share()
                batch = self._collated(items[part * size : (part + 1) * size], part)
                batch = pin_memory(batch) if self._pins else batch
                self._at_step_boundary = part == self.accumulation_steps - 1
                if self._at_step_boundary:
                    self._steps, self._positions, self._is_ahead = self._steps + 1, positions, False
                    self._warn_of_uneven_passes()
                yield batch

    def _collated(self, items: list[Any], part: int) -> Any:
        if self._collate is default_collate:  # it draws nothing
            return default_collate(items)
        with keep_global_rng():
            seed_globally(key_of("collate", self._recipe.seed, self._steps, self._rank, part) >> 1)
            return self._collate(items)

    def _next_share(self) -> feed.Share:
        if self._feed is None or self._is_ahead:
            self._feed = None  # lets the old workers end first
            per_lane = self.global_batch_size // self.lanes
            self._feed = feed.shares(self._recipe, self._positions, per_lane, self._source, self._options)
        self._is_ahead = True  # until the global batch is complete, whatever interrupts it
        return next(self._feed)

    def _warn_of_uneven_passes(self) -> None:
        if not self._has_warned and self._steps % 8 == 0:
            passes = [[source.passes for source in lane.sources] for lane in self._positions.values()]
            if warning := uneven_passes(passes):
                self._has_warned = True
                log.warning("%s", warning)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of this rank's lanes. A `Checkpointer` calls this for you when it saves.

        Returns:
            A dict with the settings that decide the order, the number of global batches consumed, and the position of
            each lane that this rank reads. Batches that workers have only prefetched do not count as consumed.

        Raises:
            UsageError: Only some micro-batches of a global batch have been yielded. Save after `optimizer.step()`,
                when `at_step_boundary` is true.
        """
        if not self._at_step_boundary:
            raise UsageError(
                "The stream is in the middle of a global batch, whose gradients a checkpoint would lose. "
                "Save after optimizer.step(), when stream.at_step_boundary is true."
            )
        positions = {str(lane): position.to_plain(at) for lane, at in self._positions.items()}
        return {**self._settings(), "steps": self._steps, "dp_size": self._size, POSITIONS: positions}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move the stream to a saved position. A `Checkpointer` calls this for you when it restores.

        Start a new iteration afterwards. If `global_batch_size`, `weights` or the length in `pack_to` has changed, the
        stream logs a warning, and every lane goes on where it was.

        Args:
            state: What `state_dict` returned. It must have the positions of this rank's lanes.

        Raises:
            StateMismatchError: `state` is not from an `ElasticStream`, or lacks one of this rank's lanes; or the
                sources, `lanes`, `seed` or `shuffle_buffer` have changed, or `pack_to` was added or removed.
        """
        self._check_state(state)
        self._take_checked(state)

    def _check_state(self, state: Any) -> None:
        position.check_settings(state, self._settings())
        position.check_first_items(self._recipe, position.positions_in(state, self._own_lanes()))

    def _take_checked(self, state: Any) -> None:
        for name, value in self._settings().items():
            if state[name] != value and self._rank == 0:
                log.warning("The stream's %s changed from %s. Every lane goes on where it was.", name, state[name])
        self._move_to(state["steps"], position.positions_in(state, self._own_lanes()))

    def _move_to(self, steps: int, positions: dict[int, LanePosition]) -> None:
        self._steps, self._positions = steps, positions
        self._feed = None
        self._is_ahead, self._at_step_boundary = False, True
        self._iteration += 1

    def _settings(self) -> dict[str, Any]:
        return {
            "lanes": self.lanes,
            "global_batch_size": self.global_batch_size,
            "seed": self._recipe.seed,
            "shuffle_buffer": self._shuffle_buffer,
            "pack_to": self._recipe.pack_to,
            "sources": list(self._described),
            "weights": list(self._recipe.weights),
        }

    def _own_lanes(self) -> range:
        count = self.lanes // self._size
        return range(self._rank * count, (self._rank + 1) * count)

    def _data_parallel_place(self) -> tuple[int, int]:
        return self._rank, self._size
