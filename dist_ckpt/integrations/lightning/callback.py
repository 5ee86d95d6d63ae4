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
    """A Lightning callback that saves `Trainer.fit`, and resumes it in the middle of an epoch at any world size.

    `fit` resumes from the run's latest checkpoint if there is one. It saves in the background when a save is due, and
    once more at the end. On SIGTERM or SIGUSR1 it saves and exits with code 75; Lightning's own signal handlers,
    including its SLURM requeue, are turned off. Start the job with `torchrun` or `dist-ckpt resume`, because
    Lightning's launchers take that exit for a crash.

    A checkpoint holds the model, optimizers, schedulers, loop progress, callbacks, datamodule, precision plugin,
    random generators and data position, and whatever `on_save_checkpoint` adds. Its step is `trainer.global_step`.
    Train from one `ElasticDataLoader` that is built in `train_dataloader()`, and validate with plain `DataLoader`s.

    Args:
        location: The path or URL of the run, which all ranks must be able to reach.
        **options: The keyword arguments of `Checkpointer`, such as `every_steps`, `every_seconds`, `keep_last`,
            `best` and `backup_to`. `start_over=True` is refused: to start over, use a new location.

    Raises:
        UsageError: `Checkpointer` has no such option, or `start_over` is true. `fit` raises this later if the Trainer
            has a second `ElasticCheckpoint`, a `BaseFinetuning` or a `StochasticWeightAveraging` callback; if
            `training_step` takes `dataloader_iter`; or if the loaders are not as described above, or disagree with
            the strategy or with `accumulate_grad_batches`. `fit` can also raise any error of `Checkpointer`.

    Example:
        class Data(pl.LightningDataModule):
            def train_dataloader(self):
                return ElasticDataLoader(dataset, global_batch_size=256)

        trainer = pl.Trainer(max_epochs=10, callbacks=[ElasticCheckpoint("runs/gpt", every_steps=100, keep_last=3)])
        trainer.fit(model, datamodule=Data())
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
        """Check that this fit could be resumed. Lightning calls this hook.

        Args:
            trainer: The Trainer, whose callbacks are checked.
            pl_module: The module, whose `training_step` is checked.
            stage: What the Trainer is about to do. Only "fit" is checked.

        Raises:
            UsageError: A callback or the `training_step` is of a kind that cannot be resumed.
        """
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
        """Open the run, unless `trainer` is in `fast_dev_run` mode. Lightning calls this hook.

        `pl_module` is restored later, once the strategy has set up the model and its optimizers.
        """
        if not getattr(trainer, "fast_dev_run", False):
            self._fit = CheckpointedFit(trainer, self._location, self._options)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the loaders with which `trainer` validates `pl_module` during a fit. Lightning calls this hook.

        Raises:
            UsageError: A validation loader is an `ElasticDataLoader`.
        """
        if self._fit and any(isinstance(one, ElasticDataLoader) for one in self._fit.loops.validation_loaders):
            raise UsageError(
                "An ElasticDataLoader keeps its position, so a second validation would see no data. "
                "Validate with a plain DataLoader."
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Wait for the last save and its backup, and close the run.

        Lightning calls this hook when `trainer` has finished fitting `pl_module`.
        """
        self._close(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Wait for the save in flight, and close the run without starting another save.

        Lightning calls this hook when `exception` interrupts the work of `trainer` on `pl_module`.
        """
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.close(error)
