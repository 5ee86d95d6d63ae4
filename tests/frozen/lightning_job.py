"""The fit that wrote `format-1-lightning`: DDP on 2 ranks, saved after its first epoch and preempted in its second.

All its numbers are small multiples of powers of two, so no sum is rounded, and `by_hand` gives the same bits as any
world size on any machine. `freeze.py` runs `write_run` against the release that defines the format.
"""

import os
import signal
import time

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn

from dist_ckpt import ElasticDataLoader
from dist_ckpt.integrations.lightning import ElasticCheckpoint
from tests.support.ranks import Died, run_ranks
from tests.support.training import seed_all

EPOCH_END, PREEMPTED, LAST = 4, 6, 12  # steps
FEATURES = torch.tensor([[1.0, index, index * index % 7] for index in range(16)])
# The global batch of each step: the order for 16 samples and seed 5 is part of the format.
BATCHES = [
    *([7, 15, 2, 8], [3, 5, 11, 4], [6, 9, 0, 13], [12, 1, 10, 14]),
    *([0, 11, 2, 6], [14, 15, 7, 3], [4, 12, 1, 9], [13, 10, 8, 5]),
    *([12, 8, 1, 5], [9, 15, 0, 6], [11, 14, 7, 3], [10, 2, 13, 4]),
]


class Model(pl.LightningModule):
    def __init__(self, preempt):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3))
        self.preempt = preempt
        self.epochs_begun = []  # saved by a hook
        self.batches, self.draws = [], []  # of this job alone

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        return ElasticDataLoader(range(len(FEATURES)), 4, seed=5)

    def training_step(self, indices):
        self.batches.append(indices.tolist())
        self.draws.append(torch.rand(1).item())
        if self.preempt and self.global_step + 1 == PREEMPTED:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1.5)  # after a slow step the ranks stop at once, and not one step later
        self.log("samples", 4.0 * (self.global_step + 1))
        return (FEATURES[indices] @ self.weight).mean()

    def on_train_batch_end(self, *_):
        seed_all(10 * self.global_step + self.global_rank)

    def on_train_epoch_start(self):
        self.epochs_begun.append(self.current_epoch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_begun"] = self.epochs_begun

    def on_load_checkpoint(self, checkpoint):
        self.epochs_begun = checkpoint["epochs_begun"]


class BatchCounter(pl.Callback):
    count = 0

    def on_train_batch_start(self, *_):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def fit(run, *, preempt=False):
    """Train to the end on the ranks of the present group, and return the Trainer."""
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=dist.get_world_size(),
        plugins=[TorchElasticEnvironment()],
        max_epochs=LAST // EPOCH_END,
        callbacks=[BatchCounter(), ElasticCheckpoint(run, every_steps=EPOCH_END)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(preempt))
    return trainer


def by_hand(steps):
    """The weight and its momentum after that many steps, without Lightning, an optimizer or dist_ckpt."""
    weight = momentum = torch.zeros(3)
    for step, batch in enumerate(BATCHES[:steps]):
        momentum = momentum / 2 + FEATURES[batch].mean(0)
        weight = weight - 0.5 ** (step // 5) * momentum
    return weight, momentum


def write_run(run):
    assert run_ranks(2, lambda rank: fit(run, preempt=True), may_die=True) == [Died(75)] * 2
