"""The global order of samples, and each rank's part of it.

Checkpoints store only a position, so this order is part of the format and must never change. It is computed
here, rather than by a library's generator, for that reason, and so that it needs no memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from dist_ckpt.errors import UsageError, some

_ROUNDS = 8
_POSITIONS_AT_ONCE = 4096


def _key(*parts: object) -> np.uint64:
    return np.uint64(xxh3_64_intdigest(repr(parts).encode()))


def _mix(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(numbers ^ (numbers >> np.uint64(31)))


def shuffled(positions: np.ndarray, length: int, seed: int, epoch: int) -> np.ndarray:
    """The sample at each position: a Feistel permutation, applied again to whatever lands past the end."""
    half = np.uint64(max(3, ((length - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [_key("order", seed, epoch, number) for number in range(_ROUNDS)]
    indices = positions.astype(np.uint64)
    outside = np.arange(len(indices))
    while len(outside):
        left, right = indices[outside] >> half, indices[outside] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right ^ key) & mask)
        indices[outside] = (left << half) | right
        outside = outside[indices[outside] >= np.uint64(length)]
    return indices


def random_below(limit: int, positions: np.ndarray, *key: object) -> np.ndarray:
    """A uniform number for each position. One past the limit is drawn again, as a remainder would be biased."""
    mask = np.uint64((1 << (limit - 1).bit_length()) - 1)
    mixed = _mix(positions.astype(np.uint64))
    numbers, outside, attempt = np.empty_like(mixed), np.arange(len(mixed)), 0
    while len(outside):
        numbers[outside] = _mix(mixed[outside] ^ _key("draw", *key, attempt)) & mask
        outside, attempt = outside[numbers[outside] >= np.uint64(limit)], attempt + 1
    return numbers


class Slice(NamedTuple):
    """The positions that one rank loads as one batch."""

    start: int
    stop: int
    completes: int | None  # the global position after this optimizer step, if this is its last micro-batch


@dataclass(frozen=True)
class Order:
    length: int
    global_batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool

    def problem(self, size: int, consumed: int = 0) -> str | None:
        """Why `size` data-parallel ranks could not follow this order."""
        batch = self.global_batch_size
        tails = [] if self.drop_last else [self.length % batch, (self.length - consumed) % batch]
        most = min([tail for tail in tails if tail] or [batch])
        if batch % size == 0 and size <= most:
            return None
        divisors = [n for n in range(1, min(most, 1 << 17) + 1) if batch % n == 0]
        nearest = sorted(sorted(divisors, key=lambda n: abs(n - size))[:12])
        if batch % size:
            cause = f"A global batch of {batch} cannot be divided among {size} data-parallel ranks"
        else:
            cause = f"With drop_last=False an epoch's last batch has {most} samples, too few for {size} ranks"
        return f"{cause}. Sizes that would do: {some(nearest, 12)}."

    def check(self, size: int) -> None:
        if problem := self.problem(size):
            raise UsageError(problem)
        if self.drop_last and self.length < self.global_batch_size:
            raise UsageError(f"The dataset has {self.length} samples, less than a batch of {self.global_batch_size}.")

    def is_over(self, consumed: int) -> bool:
        """Whether an epoch has no batch left."""
        return self.length - consumed < (self.global_batch_size if self.drop_last else 1)

    def slices(self, consumed: int, rank: int, size: int, micro_batches: int) -> Iterator[Slice]:
        """The rest of an epoch. All ranks get the same number of batches, from a short last one too."""
        last_start = self.length - (self.global_batch_size if self.drop_last else 1)
        for start in range(consumed, last_start + 1, self.global_batch_size):
            count = min(self.global_batch_size, self.length - start)
            first, stop = start + count * rank // size, start + count * (rank + 1) // size
            parts = min(micro_batches, count // size)
            for part in range(parts):
                edges = (first + (stop - first) * edge // parts for edge in (part, part + 1))
                yield Slice(*edges, start + count if part == parts - 1 else None)  # type: ignore[call-arg,arg-type]

    def samples(
        self, epoch: int, slices: Iterator[Slice], indices_at: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[list[tuple[int, int]]]:
        """For each slice, its samples' indices and the seeds for their augmentation."""
        while True:
            group: list[Slice] = []
            count = 0
            while count < _POSITIONS_AT_ONCE and (one := next(slices, None)) is not None:
                group.append(one)
                count += one.stop - one.start
            if not group:
                return
            positions = np.concatenate([np.arange(one.start, one.stop, dtype=np.uint64) for one in group])
            indices = indices_at(positions)
            seeds = _mix(_mix(positions) ^ _key("augment", self.seed, epoch)) >> np.uint64(1)
            pairs = zip(indices.tolist(), seeds.tolist(), strict=True)
            for one in group:
                yield [next(pairs) for _ in range(one.stop - one.start)]
