"""A stand-in for training whose state is known exactly after every step, at any world size."""

import hashlib
import random

import torch

from dist_ckpt import ElasticDataLoader

BATCH = 12
ROWS, COLUMNS = 23, 64  # the rows split unevenly over 2, 3 and 4 ranks
_PRIME = 2**31 - 1


class Model:
    """Each value is a hash of all batches so far, in order: one skipped, repeated or swapped changes everything."""

    def __init__(self, rank=0, size=1):
        self.rows = rows_of(rank, size)
        self._cells = torch.arange(1, ROWS * COLUMNS + 1).reshape(ROWS, COLUMNS)[self.rows]
        self.shard = self._cells.clone()
        self.replica = torch.arange(BATCH)
        self.progress = {"step": 0, "batches": b""}
        self.loader = ElasticDataLoader(range(100), BATCH, seed=5, dp_rank=rank, dp_size=size)

    def batches(self):
        while True:
            yield from self.loader

    def learn(self, batch):
        """`batch` is the global one."""
        self.replica.copy_((self.replica * 31 + batch) % _PRIME)
        self.shard.copy_((self.shard * 31 + self._cells * (self.replica.sum() % _PRIME)) % _PRIME)
        self.progress["step"] += 1
        self.progress["batches"] += bytes(batch.tolist())

    def fingerprint(self):
        return fingerprint(self.shard, self.replica, self.progress)


def loss_at(step):
    """It falls, with so much noise that the best checkpoint is often not the newest."""
    return 10 * random.Random(step).random() - step


def rows_of(rank, size):
    count = -(-ROWS // size)
    return slice(rank * count, min(ROWS, (rank + 1) * count))


def fingerprint(shard, replica, progress):
    parts = shard.numpy().tobytes(), replica.numpy().tobytes(), repr(sorted(progress.items())).encode()
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


class Uninterrupted:
    """The oracle: one process that never saves or restores."""

    def __init__(self):
        self._model = Model()
        self._batches = self._model.batches()
        self._states = []

    def batch(self, step):
        return list(self._state(step)[2]["batches"][-BATCH:])

    def fingerprint(self, step, rank, size):
        whole, replica, progress = self._state(step)
        return fingerprint(whole[rows_of(rank, size)], replica, progress)

    def _state(self, step):
        model = self._model
        while len(self._states) <= step:
            self._states.append((model.shard.clone(), model.replica.clone(), dict(model.progress)))
            model.learn(next(self._batches))
        return self._states[step]
