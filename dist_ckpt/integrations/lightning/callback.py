"""`ElasticCheckpoint`."""

from __future__ import annotations

import inspect
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, Checkpoint, StochasticWeightAveraging

from dist_ckpt.checkpointer import Checkpointer
from dist_ckpt.data.loader import ElasticDataLoader
from dist_ckpt.errors import UsageError
from dist_ckpt.integrations.lightning.fit import CheckpointedFit
from dist_ckpt.storage import Location


class ElasticCheckpoint(Checkpoint):
    """Makes `Trainer.fit` resume from the run at `location`, and save there when due, when preempted and at the end.

    The options are those of `Checkpointer`, and its steps are `trainer.global_step`.
    """

    best_model_path = ""  # Lightning reads this from any Checkpoint when it is asked for ckpt_path="best"

    def __init__(self, location: Location, **options: Any) -> None:
        try:
            inspect.signature(Checkpointer).bind(location, {}, **options)
        except TypeError as error:
            raise UsageError(f"ElasticCheckpoint takes the options of Checkpointer, and {error}.") from None
        if options.get("start_over"):
            raise UsageError("ElasticCheckpoint always resumes. To start over, give it a new location.")
        self._location, self._options = location, options
        self._fit: CheckpointedFit | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if sum(isinstance(callback, ElasticCheckpoint) for callback in trainer.callbacks) > 1:
            raise UsageError("A Trainer takes one ElasticCheckpoint. For a second copy, use its backup_to=.")
        for callback in trainer.callbacks:
            if isinstance(callback, BaseFinetuning | StochasticWeightAveraging):
                raise UsageError(
                    f"{type(callback).__name__} rebuilds optimizers or schedulers during the fit, so its checkpoints "
                    "could not be resumed. Give each phase its own fit and location; WeightAveraging works."
                )
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise UsageError("With dataloader_iter, Lightning does not count batches. Let training_step take a batch.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not getattr(trainer, "fast_dev_run", False):
            self._fit = CheckpointedFit(trainer, self._location, self._options)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit and any(isinstance(one, ElasticDataLoader) for one in self._fit.loops.validation_loaders):
            raise UsageError(
                "An ElasticDataLoader keeps its position, so a second validation would see no data. "
                "Validate with a plain DataLoader."
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.close(error)
