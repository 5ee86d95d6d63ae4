"""One `Trainer.train()` under a Checkpointer: when it saves, and how it goes on from a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from accelerate.optimizer import AcceleratedOptimizer

from dist_ckpt.checkpointer import Checkpointer
from dist_ckpt.errors import CheckpointNotFoundError, StateMismatchError, UsageError
from dist_ckpt.events import Event, log
from dist_ckpt.format.trainer import BATCH, PROGRESS, RANKS, TrainerBatch
from dist_ckpt.integrations.transformers import buckets
from dist_ckpt.integrations.transformers.data import open_feed
from dist_ckpt.integrations.transformers.feeds import Feed
from dist_ckpt.integrations.transformers.internals import Hooks
from dist_ckpt.integrations.transformers.progress import Progress, RankProgress, resized
from dist_ckpt.state.per_rank import PerRank
from dist_ckpt.state.rng import keep_global_rng
from dist_ckpt.storage import Location
from dist_ckpt.transfer.loading import Restored


class CheckpointedTraining(contextlib.ExitStack):
    """A step is offered to the Checkpointer once all that belongs to it is done: its log, its evaluation and, for an
    epoch's last step, the end of the epoch."""

    def __init__(self, trainer: Any, location: Location, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._trainer, self._location, self._options = trainer, location, options
        self._state: dict[str, Any] = {BATCH: {}}
        self._rng: keep_global_rng | None = None
        self._metrics: dict[str, Any] = {}
        self._best_location: str | None = None
        self._unsaved: Restored | None = None
        self._step = self._offered_step = 0
        self._is_peeking = self._is_due = False

    def __enter__(self) -> CheckpointedTraining:
        handler = self._trainer.callback_handler
        # It would answer SIGTERM with a checkpoint folder, and end the job with code 0.
        handler.callbacks = [one for one in handler.callbacks if type(one).__name__ != "JITCheckpointCallback"]
        options = {**self._options, "on_event": self._on_event}
        self._checkpointer = self.enter_context(Checkpointer(self._location, self._state, **options))
        self.enter_context(Hooks(self._trainer, self).installed())
        return self

    def open_data(self, own_loader: Callable[[], Any]) -> Feed:
        self._feed, self._batch = open_feed(self._trainer, own_loader, self._saved_batch())
        buckets.before_wrapping(self._trainer)
        return self._feed

    def _saved_batch(self) -> TrainerBatch | None:
        """The global batch decides the number of steps, which the scheduler needs before it can be restored."""
        self._is_peeking = True
        try:
            restored = self._checkpointer.restore(only=BATCH)
        except StateMismatchError as error:
            raise UsageError(f"No attached Trainer wrote this run, so give attach a new location. {error}") from error
        finally:
            self._is_peeking = False
        return TrainerBatch.parse(self._state[BATCH]) if restored else None

    def restore(self) -> tuple[int, int]:
        """Returns the epoch to go on in, and how many of its batches are done."""
        trainer, feed = self._trainer, self._feed
        buckets.after_wrapping(trainer)
        self._progress, self._ranks = Progress(trainer, feed), RankProgress(trainer, feed)
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        objects = {
            "model": trainer.model_wrapped,
            "optimizer": optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "data": feed.position,
            PROGRESS: PerRank(self._progress, on_resize="rank0"),
            RANKS: PerRank(self._ranks, on_resize=resized),
        }
        self._state.update({name: one for name, one in objects.items() if one is not None})
        if (restored := self._checkpointer.restore()) is not None:
            if self._state[BATCH]["global_batch_size"] != self._batch.global_batch_size:
                raise StateMismatchError("Another job saved another global batch while this one started. Start again.")
            self._rng = keep_global_rng()
            self._rng.__enter__()
            self.callback(setattr, trainer.args, "eval_on_start", trainer.args.eval_on_start)
            trainer.args.eval_on_start = False
        self._state[BATCH] = msgspec.structs.asdict(self._batch)
        if trainer.args.process_index != 0:
            del self._state[PROGRESS]
        self._step = self._offered_step = trainer.state.global_step
        if self._is_finished():
            how = "was stopped early" if self._progress.has_stopped_early else "finished"
            self._warn("This run %s at step %d, so there is nothing left to train.", how, self._step)
            self._unsaved = restored if restored and restored.tier == "local" else None
            return trainer.state.num_train_epochs, 0
        self._checkpointer.maybe_save(self._step)  # saves nothing, but catches SIGTERM from here on
        return feed.epoch, feed.steps * feed.accumulation

    def before_epoch(self, epoch: int) -> None:
        self._feed.set_epoch(epoch)
        if not self._feed.steps:  # in mid-epoch, the first job has had on_epoch_begin already
            self._catch_up()

    def before_batches(self, epoch: int) -> None:
        self._catch_up()

    def _catch_up(self) -> None:
        if not self._ranks.is_in_place:
            self._ranks.put_in_place()
            if self._rng:
                self._rng.__exit__()

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        if self._trainer.state.global_step > self._offered_step:
            self._metrics.update(metrics)

    def save_requested(self) -> None:
        self._is_due = True

    def reported(self, was_stopping: bool) -> None:
        """The Trainer has logged and evaluated, after a step or after an epoch."""
        control, step = self._trainer.control, self._trainer.state.global_step
        # A stop that answers a log or an evaluation is a verdict on the run. Any other, as for time, is a pause.
        self._progress.has_stopped_early |= control.should_training_stop and not was_stopping
        if step > self._step:
            self._step = step
            self._feed.steps += 1
            if not (self._is_finished() or self._is_epoch_over()):
                self._offer()

    def after_epoch(self) -> None:
        if self._step > self._offered_step:  # otherwise a stop has cut the epoch short, perhaps within a step
            if self._is_epoch_over():
                self._feed.set_epoch(self._feed.epoch + 1)
            self._offer()

    def _is_epoch_over(self) -> bool:
        return bool(self._feed.is_epoch_over() or self._trainer.control.should_epoch_stop)

    def _is_finished(self) -> bool:
        state = self._trainer.state
        has_no_epoch_left = self._feed.epoch >= state.num_train_epochs
        return bool(state.global_step >= state.max_steps or has_no_epoch_left or self._progress.has_stopped_early)

    def _offer(self) -> None:
        trainer, step, metrics = self._trainer, self._step, self._metrics
        is_best = trainer.args.load_best_model_at_end and trainer.state.best_global_step == step
        is_due = self._is_due or is_best or trainer.control.should_training_stop or self._is_finished()
        self._offered_step, self._metrics, self._is_due = step, {}, False
        if not self._checkpointer.maybe_save(step, metrics=metrics) and is_due:
            self._checkpointer.save_async(step, metrics=metrics)

    def finish(self) -> float:
        """Returns how long the earlier jobs trained."""
        self._catch_up()
        if self._unsaved:  # the last job may have died during its last upload
            self._checkpointer.save(self._step, metrics=self._unsaved.metrics)
        self._checkpointer.wait()
        state = self._trainer.state
        if self._trainer.args.load_best_model_at_end and state.best_global_step:
            self._load_best(state.best_global_step)
        return self._progress.earlier_seconds

    def _load_best(self, step: int) -> None:
        try:
            best = self._checkpointer.restore(step, only="model")
        except CheckpointNotFoundError:  # it was deleted in favour of one that a rollback has since left behind
            best = self._checkpointer.restore("best", only="model")
            self._warn(
                "The best model, of step %d, is gone. Step %s is the best that is left.", step, best and best.step
            )
        self._best_location = best.location if best else None

    def _warn(self, message: str, *values: object) -> None:
        if self._trainer.args.process_index == 0:
            log.warning(message, *values)

    def after_finish(self) -> None:
        """Any earlier, the Trainer would try to load this folder as one of its own."""
        self._trainer.state.best_model_checkpoint = self._best_location

    def _on_event(self, event: Event) -> None:
        if (on_event := self._options.get("on_event")) and not self._is_peeking:
            on_event(event)
