"""All that depends on the insides of Lightning's loops.

No hook lies between two batches: validation, plateau schedulers and the counters come after `on_train_batch_end`,
and the next batch is fetched before `on_train_batch_start`. Lightning's own restart has to guess what is left of a
step, and repeats or drops scheduler steps. So the loops' methods are wrapped for the length of a fit, checkpoints
are taken only when nothing is left, and a resumed loop is told that it never stopped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from dist_ckpt.errors import StateMismatchError


class Loops:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fit: Any = trainer.fit_loop
        self._epoch: Any = trainer.fit_loop.epoch_loop
        self._replaced: list[tuple[object, str]] = []

    def attach(
        self,
        *,
        restore: Callable[[], None],
        before_epoch: Callable[[], None],
        before_batches: Callable[[], None],
        after_batch: Callable[[], None],
        after_epoch: Callable[[], None],
    ) -> None:
        """`restore` runs where Lightning's own ends, under every strategy."""
        self._wrap(self._trainer._checkpoint_connector, "resume_end", after=restore)
        self._wrap(self._fit, "on_advance_start", before=before_epoch)
        self._wrap(self._epoch, "on_run_start", after=before_batches)
        self._wrap(self._epoch, "on_advance_end", after=after_batch)
        self._wrap(self._fit, "on_advance_end", after=after_epoch)
        # Lightning's SIGTERM handler runs a collective on whichever ranks got the signal, then exits with no save.
        self._replace(self._trainer._signal_connector, "register_signal_handlers", lambda: None)

    def detach(self) -> None:
        while self._replaced:
            delattr(*self._replaced.pop())

    @property
    def batches_done(self) -> int:
        """In this epoch."""
        return int(self._epoch.batch_progress.current.ready)

    @property
    def is_last_batch(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    @property
    def is_stopping(self) -> bool:
        """Whether the fit ends here, having reached a limit or been asked to stop."""
        trainer = self._trainer
        limits = (trainer.global_step, trainer.max_steps), (trainer.current_epoch, trainer.max_epochs)
        reached = any(limit is not None and 0 <= limit <= count for count, limit in limits)
        return reached or bool(trainer.should_stop and self._fit._can_stop_early)

    @property
    def metrics(self) -> dict[str, Any]:
        """`trainer.callback_metrics` as it stands; that property would compute more, with collectives."""
        return self._trainer._logger_connector._callback_metrics

    @property
    def train_loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    @property
    def validation_loaders(self) -> list[Any]:
        return list(self._epoch.val_loop._combined_loader.flattened)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._fit.state_dict()
        state["state_dict"].pop("combined_loader", None)  # the position is an object of its own
        return {**state, "last_reload": self._fit._last_train_dl_reload_epoch}

    def load(self, state: dict[str, Any]) -> None:
        self._fit.load_state_dict(state)
        self._epoch.val_loop.restarting = True  # no sanity check: it would go through the restored callbacks

    def carry_on(self, state: dict[str, Any]) -> None:
        """Undo what the loops inferred from a restart."""
        self._fit.load_state_dict(state)
        self._fit._last_train_dl_reload_epoch = state["last_reload"]
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def recount_batches(self, done: int, scale: float) -> None:
        """On fewer ranks a step may take more batches: `scale` times as many."""
        if done >= self._trainer.num_training_batches:
            raise StateMismatchError(
                f"The checkpoint is {done} batches into its epoch, which now has {self._trainer.num_training_batches}. "
                "Raise limit_train_batches."
            )
        progress = self._epoch.batch_progress
        earlier = progress.total.ready - progress.current.ready
        progress.total.increment_by(round(earlier * scale) + done - progress.total.ready)
        progress.current.increment_by(done - progress.current.ready)

    def refetch(self) -> None:
        """After the loader has moved. Lightning fetches ahead only from loaders that have no length."""
        iter(self._fit._data_fetcher)
        self._fit._data_fetcher.fetched = self.batches_done

    def _wrap(
        self,
        owner: object,
        name: str,
        before: Callable[[], None] = lambda: None,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> None:
            before()
            original(*args, **kwargs)
            after()

        self._replace(owner, name, call)

    def _replace(self, owner: object, name: str, method: Callable[..., None]) -> None:
        setattr(owner, name, method)
        self._replaced.append((owner, name))
