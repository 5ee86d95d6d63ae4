"""Dividing a global batch of any length. The Trainer keeps an epoch's last batch, however short it is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dist_ckpt.data.loader import ElasticDataLoader
from dist_ckpt.data.order import Order, Slice


def parts_of_batch(count: int, size: int, micro: int) -> int:
    """How many batches of at most `micro` each of `size` ranks needs for `count` samples."""
    return -(-count // (size * micro))


def share_of_batch(count: int, rank: int, size: int, micro: int) -> Iterator[tuple[int, int]]:
    """One rank's batches, as ranges. A batch that would be empty repeats a sample, since all ranks must take part."""
    parts = parts_of_batch(count, size, micro)
    slots = parts * size
    for slot in range(rank * parts, (rank + 1) * parts):
        if count < slots:
            yield slot % count, slot % count + 1
        else:
            yield count * slot // slots, count * (slot + 1) // slots


@dataclass(frozen=True)
class _AnyTailOrder(Order):
    def problem(self, size: int, consumed: int = 0) -> str | None:
        return None  # `TrainerBatch` has judged the size

    def slices(self, consumed: int, rank: int, size: int, micro_batches: int) -> Iterator[Slice]:
        batch = self.global_batch_size
        for start in range(consumed, self.length - (batch if self.drop_last else 1) + 1, batch):
            count = min(batch, self.length - start)
            parts = list(share_of_batch(count, rank, size, batch // size // micro_batches))
            for number, (first, stop) in enumerate(parts, 1):
                yield Slice(start + first, start + stop, start + count if number == len(parts) else None)


class AnyTailLoader(ElasticDataLoader):
    """Accepts a last batch that has fewer samples than there are ranks."""

    _order_type = _AnyTailOrder

    def __init__(self, dataset: Any, global_batch_size: int, micro_batch_size: int, **options: Any) -> None:
        super().__init__(dataset, global_batch_size, micro_batch_size=micro_batch_size, **options)
        self.batch_size = micro_batch_size

    def __len__(self) -> int:
        steps, tail = divmod(self._order.length, self._order.global_batch_size)
        last = 0 if self._order.drop_last else parts_of_batch(tail, self._size, self.batch_size)
        return steps * self.accumulation_steps + last
