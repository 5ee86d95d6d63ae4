"""What a `Trainer` run stores about its batch. The job and `dist-ckpt resume` judge a new size by it alike."""

from __future__ import annotations

from typing import Literal

import msgspec

from dist_ckpt.errors import some

BATCH = "trainer_batch"
PROGRESS = "trainer"
RANKS = "trainer_ranks"


class TrainerBatch(msgspec.Struct, frozen=True):
    """`data` says who cuts the batches: `attach` from a dataset, an elastic loader of the user's, or another loader."""

    data: Literal["dataset", "iterable", "elastic", "other"]
    global_batch_size: int
    per_device: int
    world_size: int

    @staticmethod
    def parse(value: object) -> TrainerBatch | None:
        try:
            batch = msgspec.convert(value, TrainerBatch)
        except msgspec.ValidationError:
            return None
        return batch if min(batch.global_batch_size, batch.per_device, batch.world_size) > 0 else None

    def problem(self, size: int, per_device: int) -> str | None:
        """Why `size` ranks could not keep the global batch. An elastic loader judges that itself."""
        total = self.global_batch_size
        if self.data == "other" and (size, per_device) != (self.world_size, self.per_device):
            return (
                f"The Trainer has a loader or sampler of its own, which resumes only as it was saved: at world size "
                f"{self.world_size}, with a batch of {self.per_device} on each device. To change the size, train from "
                "a plain dataset, an ElasticDataLoader or an ElasticStream."
            )
        if self.data == "elastic" or total % (size * per_device) == 0:
            return None
        problem = f"No accumulation gives the saved global batch of {total} on {size} ranks with {per_device} on each."
        if total % per_device == 0:
            problem += f" World sizes that would do: {_divisors(total // per_device, size)}."
        if total % size == 0:
            problem += f" At this size, per_device_train_batch_size could be: {_divisors(total // size, per_device)}."
        elif total % per_device:
            problem += f" It was saved at world size {self.world_size}, with {self.per_device} on each device."
        return problem


def _divisors(number: int, near: int) -> str:
    divisors = [n for n in range(1, min(number, 1 << 17) + 1) if number % n == 0]
    return some(sorted(sorted(divisors, key=lambda n: abs(n - near))[:12]), 12)
