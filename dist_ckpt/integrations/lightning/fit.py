"""One `Trainer.fit` under a Checkpointer: when it saves, and how it goes on from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar

from dist_ckpt.checkpointer import Checkpointer
from dist_ckpt.integrations.lightning.loops import Loops
from dist_ckpt.integrations.lightning.position import TrainLoaderPosition
from dist_ckpt.integrations.lightning.trainer_state import TrainerState, real_optimizers, sharded_model
from dist_ckpt.state.left_out import warn_of_hooks
from dist_ckpt.state.per_rank import PerRank
from dist_ckpt.state.rng import keep_global_rng
from dist_ckpt.storage import Location


class CheckpointedFit:
    def __init__(self, trainer: Trainer, location: Location, options: Mapping[str, Any]) -> None:
        self._trainer, self.loops, self._position = trainer, Loops(trainer), TrainLoaderPosition(trainer)
        self._trainer_state = TrainerState(trainer, self._progress)
        self._state: dict[str, Any] = {
            "model": sharded_model(trainer),
            "data": self._position,
            "trainer": self._trainer_state,
            # Plateau schedulers and early stopping may look at a value that was logged before the restart.
            "metrics": PerRank(_Metrics(self.loops), on_resize="reset"),
        }
        self._checkpointer = Checkpointer(location, self._state, **options).__enter__()
        self._resume: dict[str, Any] | None = None  # until the loops have been put where they were
        self._rng = keep_global_rng()
        self._step_before = 0
        self._seen_metrics: dict[str, Any] = {}
        self._has_begun = self._is_mid_epoch = self._has_ended = self._owes_stop = False
        self.loops.attach(
            restore=self._restore,
            before_epoch=self._before_epoch,
            before_batches=self._before_batches,
            after_batch=self._after_batch,
            after_epoch=self._after_epoch,
        )

    def close(self, error: BaseException | None) -> None:
        self.loops.detach()
        self._checkpointer.__exit__(None if error is None else type(error))

    def _restore(self) -> None:
        model, callbacks = self._trainer.strategy.model, self._trainer.callbacks
        assert model is not None
        warn_of_hooks("model", model, list(callbacks), "call those from the same methods of a Callback")
        self._name_optimizers()
        if self._checkpointer.restore() is not None:
            self._resume = self._trainer_state.restored
            self.loops.load(self._resume["loops"]["fit_loop"])
            self._seen_metrics = dict(self.loops.metrics)
            self._rng.__enter__()

    def _before_epoch(self) -> None:
        if self._resume is None:
            return
        self._rng.__exit__()  # making loaders and on_train_start drew their numbers in the first job already
        self._owes_stop = self._resume["dist_ckpt"]["should_stop"]
        if not self._resume["dist_ckpt"]["mid_epoch"]:
            self.loops.carry_on(self._resume["loops"]["fit_loop"])

    def _before_batches(self) -> None:
        trainer, resume, self._resume = self._trainer, self._resume, None
        is_mid_epoch = resume is not None and resume["dist_ckpt"]["mid_epoch"]
        if resume and is_mid_epoch:
            self.loops.carry_on(resume["loops"]["fit_loop"])
            # The epoch's start hooks have run in the first job. These two keep nothing of that in a checkpoint.
            for callback in trainer.callbacks:
                if isinstance(callback, GradientAccumulationScheduler | ProgressBar):
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
        self._position.adopt(self.loops.train_loaders)
        if resume:
            scale = self._position.loader.accumulation_steps / resume["dist_ckpt"]["batches_per_step"]
            self.loops.recount_batches(self._position.restored_batches(), scale)
        self._position.move_to(trainer.current_epoch, self.loops.batches_done)
        self.loops.refetch()
        self._has_begun, self._step_before = True, trainer.global_step

    def _after_batch(self) -> None:
        trainer = self._trainer
        has_stepped, self._step_before = trainer.global_step > self._step_before, trainer.global_step
        trainer.should_stop, self._owes_stop = trainer.should_stop or self._owes_stop, False
        if self.loops.is_last_batch:
            return
        if has_stepped and self._position.loader.at_step_boundary and not self.loops.is_accumulating:
            self._offer(mid_epoch=True)
        else:  # a stop waits for the step to end, since no checkpoint holds pending gradients
            trainer.should_stop, self._owes_stop = False, trainer.should_stop

    def _after_epoch(self) -> None:
        if not self._has_ended:  # Lightning closes an epoch that was cut short, but the next job must finish it
            self._position.move_to(self._trainer.current_epoch, 0)
            self._offer(mid_epoch=False)

    def _offer(self, *, mid_epoch: bool) -> None:
        self._is_mid_epoch, self._has_ended = mid_epoch, self.loops.is_stopping
        self._name_optimizers()
        # Only what was logged since the last step: an older val_loss says nothing about these weights.
        metrics = {
            name: value for name, value in self.loops.metrics.items() if value is not self._seen_metrics.get(name)
        }
        self._seen_metrics = dict(self.loops.metrics)
        save = self._checkpointer.save if self._has_ended else self._checkpointer.maybe_save
        save(self._trainer.global_step, metrics=metrics)

    def _name_optimizers(self) -> None:
        """Callbacks may replace them during a fit."""
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        for name, objects in (("optimizers", real_optimizers(self._trainer)), ("schedulers", schedulers)):
            self._state.pop(name, None)
            if objects:
                self._state[name] = objects

    def _progress(self) -> dict[str, Any] | None:
        if not self._has_begun:
            return None
        own = {
            "mid_epoch": self._is_mid_epoch,
            "batches_per_step": self._position.loader.accumulation_steps,
            "should_stop": self._trainer.should_stop and not self._has_ended,  # held back by min_epochs or min_steps
        }
        return {"loops": {"fit_loop": self.loops.state()}, "dist_ckpt": own}


class _Metrics:
    def __init__(self, loops: Loops) -> None:
        self._loops = loops

    def state_dict(self) -> dict[str, Any]:
        return dict(self._loops.metrics)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loops.metrics.update(state)
