"""Orders that depend on a number for each sample: weighted draws, and batches of similar length.

Like the plain order, these are part of the format and must never change. They use only integer arithmetic and
correctly rounded float64 operations, so they are the same on every platform.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from dist_ckpt.data.order import Order, random_below, shuffled
from dist_ckpt.errors import UsageError

_READ_AT_ONCE = 1 << 18
_MOST_TICKETS = 2**32 - 1
_BLOCK = 64  # samples that share one running total, which halves the memory
_DRAWN_AT_ONCE = 4096  # each draw needs a block's running totals
_WINDOW_BATCHES = 64


class Weights:
    """Draws with replacement. Each sample holds a whole number of tickets, in proportion to its weight."""

    def __init__(self, weights: Any, count: int) -> None:
        largest = max((float(chunk.max()) for _, chunk in _chunks("weights", weights, count)), default=0.0)
        if not largest:
            raise UsageError("All weights are 0, so no sample can be drawn. Give at least one a positive weight.")
        tickets = np.zeros(-(-count // _BLOCK) * _BLOCK, "<u4")
        for start, chunk in _chunks("weights", weights, count):
            share = np.rint(chunk.astype(np.float64) / largest * _MOST_TICKETS)
            tickets[start : start + len(chunk)] = np.maximum(share, chunk > 0)
        self.digest = xxh3_64_hexdigest(tickets.data)
        self._blocks = tickets.reshape(-1, _BLOCK)
        self._totals = np.zeros(len(self._blocks) + 1, np.uint64)  # the tickets before each block
        np.cumsum(self._blocks.sum(axis=1, dtype=np.uint64), out=self._totals[1:])

    def draw(self, positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        tickets = random_below(int(self._totals[-1]), positions, seed, epoch)
        parts = np.split(tickets, range(_DRAWN_AT_ONCE, len(tickets), _DRAWN_AT_ONCE))
        return np.concatenate([self._holders(part) for part in parts])

    def _holders(self, tickets: np.ndarray) -> np.ndarray:
        blocks = np.searchsorted(self._totals, tickets, side="right") - 1
        within = tickets - self._totals[blocks]
        passed = self._blocks[blocks].cumsum(axis=1, dtype=np.uint64) <= within[:, None]
        return np.asarray(blocks * _BLOCK + passed.sum(axis=1), np.uint64)


class Lengths:
    """Each sample's length, in the smallest type that holds them all."""

    def __init__(self, lengths: Any, count: int) -> None:
        self.values = np.zeros(count, "<u1")
        for start, chunk in _chunks("lengths", lengths, count):
            if chunk.dtype.kind == "f":
                _require("lengths", start, chunk, chunk == np.floor(chunk), "whole numbers, such as milliseconds")
            largest = int(chunk.max())
            if largest >= 2**62:
                raise UsageError(f"lengths must be below 2**62, and one is {largest}. Use a larger unit.")
            if largest > np.iinfo(self.values.dtype).max:
                narrow, self.values = self.values, np.zeros(count, np.min_scalar_type(largest).newbyteorder("<"))
                self.values[:start] = narrow[:start]
            self.values[start : start + len(chunk)] = chunk
        self.digest = xxh3_64_hexdigest(self.values.data)


class EpochOrder:
    """Which sample stands at each position of one epoch."""

    def __init__(self, order: Order, epoch: int, weights: Weights | None, lengths: Lengths | None) -> None:
        self._order, self._epoch, self._weights, self._lengths = order, epoch, weights, lengths
        batches = order.length // order.global_batch_size
        # One window for the whole epoch would put the same samples together in every epoch.
        windows = max(-(-batches // _WINDOW_BATCHES), 2 if batches >= 8 else 1)
        self._window_size = max(1, -(-batches // windows)) * order.global_batch_size
        self._last_window = (-1, np.empty(0, np.uint64))

    def indices(self, positions: np.ndarray) -> np.ndarray:
        """`positions` ascend."""
        if self._lengths is None:
            return self._ungrouped(positions)
        numbers, offsets = np.divmod(positions.astype(np.int64), self._window_size)
        found = []
        for number in np.unique(numbers).tolist():
            if number != self._last_window[0]:
                self._last_window = number, self._grouped(number, self._lengths.values)
            found.append(self._last_window[1][offsets[numbers == number]])
        return np.concatenate(found)

    def _ungrouped(self, positions: np.ndarray) -> np.ndarray:
        order = self._order
        if self._weights is not None:
            return self._weights.draw(positions, order.seed, self._epoch)
        return shuffled(positions, order.length, order.seed, self._epoch) if order.shuffle else positions

    def _grouped(self, window: int, lengths: np.ndarray) -> np.ndarray:
        """Sort a window by length, cut it into global batches, and shuffle those."""
        order, start = self._order, window * self._window_size
        indices = self._ungrouped(np.arange(start, min(start + self._window_size, order.length), dtype=np.uint64))
        # A short last batch stays out of the sort, or drop_last would always drop the shortest samples.
        whole, tail = np.split(indices, [len(indices) - len(indices) % order.global_batch_size])
        batches = whole[np.argsort(-lengths[whole].astype(np.int64), kind="stable")]
        batches = batches.reshape(-1, order.global_batch_size)
        if order.shuffle:
            ranks = random_below(2**62, np.arange(len(batches)), order.seed, self._epoch, "window", window)
            batches = batches[np.argsort(ranks, kind="stable")]
        return np.concatenate([batches.ravel(), tail])


def _chunks(name: str, values: Any, count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Checks the user's numbers, and reads them in parts so that no second whole copy is made."""
    advice = f"{name} must be a list, array or tensor with one number for each sample"
    try:
        given = len(values)
    except TypeError:
        given = None
    if given is None or isinstance(values, str | bytes | Mapping) or not hasattr(values, "__getitem__"):
        raise UsageError(f"{advice}, not this {type(values).__name__}.")
    if given != count:
        raise UsageError(f"{advice}. It has {given} entries, and the dataset has {count} samples.")
    for start in range(0, count, _READ_AT_ONCE):
        try:
            part = values[start : start + _READ_AT_ONCE]
            if isinstance(part, torch.Tensor):
                part = part.detach().cpu()
                part = part.double() if part.is_floating_point() else part  # NumPy has no bfloat16
            chunk = np.asarray(part)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"{advice}. Reading it failed: {error}") from error
        if chunk.ndim != 1 or chunk.dtype.kind not in "biuf":
            raise UsageError(f"{advice}. Some of its entries are not single numbers.")
        _require(name, start, chunk, np.isfinite(chunk) & (chunk >= 0), "finite and not negative")
        yield start, chunk


def _require(name: str, start: int, chunk: np.ndarray, sound: np.ndarray, rule: str) -> None:
    if not sound.all():
        first = int(sound.argmin())
        raise UsageError(f"{name}[{start + first}] is {chunk[first]}, and {name} must be {rule}.")
