"""The only module that touches the private parts of transformers, and of TRL."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import transformers
from transformers import PreTrainedModel, Trainer

from dist_ckpt.errors import UsageError, some

TESTED = "5.27.x"

# Each method that is replaced or called, with the parameters that this module relies on.
_METHODS = {
    "get_train_dataloader": (),
    "get_tp_size": (),
    "get_cp_size": (),
    "get_sp_size": (),
    "get_resumed_dataloader": ("dataloader", "num_batches"),
    "_init_training_state": ("max_steps", "num_train_epochs"),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_run_epoch": ("epoch", "resume_from_checkpoint", "epochs_trained", "steps_trained_in_current_epoch"),
    "_load_rng_state": ("checkpoint",),
    "_maybe_log_save_evaluate": (),
    "_evaluate": (),
    "_save_checkpoint": (),
    "_finalize_training": ("start_time",),
    "_get_dataloader": (),
    "_get_train_sampler": ("train_dataset",),
    "_remove_unused_columns": ("dataset", "description"),
    "_get_collator_with_removed_columns": ("data_collator", "description"),
}
# What `_inner_training_loop` resets for every job, and `set_sums` puts back.
_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def require_known_version() -> None:
    lacking = []
    for name, parameters in _METHODS.items():
        if (method := getattr(Trainer, name, None)) is None:
            lacking.append(name)
        else:
            lacking += [f"{name}({one}=)" for one in parameters if one not in inspect.signature(method).parameters]
    if lacking:
        raise _unknown_version(lacking)


def _unknown_version(lacking: list[str]) -> UsageError:
    return UsageError(
        f"The Trainer of transformers {transformers.__version__} lacks {some(lacking)}, which attach needs. It is "
        f"tested with transformers {TESTED}: pip install 'transformers==5.27.*'."
    )


class Listener(Protocol):
    """The moments of one `train()`, in their order."""

    def open_data(self, own_loader: Callable[[], Any]) -> Any: ...
    def restore(self) -> tuple[int, int]: ...
    def before_epoch(self, epoch: int) -> None: ...
    def before_batches(self, epoch: int) -> None: ...
    def evaluated(self, metrics: Mapping[str, Any]) -> None: ...
    def save_requested(self) -> None: ...
    def reported(self, was_stopping: bool) -> None: ...
    def after_epoch(self) -> None: ...
    def finish(self) -> float: ...
    def after_finish(self) -> None: ...


class Hooks:
    """Replaces methods on one Trainer while it trains. Each wraps what the Trainer's own class has."""

    def __init__(self, trainer: Any, listener: Listener) -> None:
        self._trainer, self._listener = trainer, listener
        self._loader: Any = None
        self._prepared: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer, "get_train_dataloader", self._get_loader),
            (trainer, "_init_training_state", self._init_state),
            (trainer, "_prepare_for_training", self._prepare),
            (handler, "on_train_begin", self._begin_training),
            (handler, "on_epoch_begin", self._begin_epoch),
            (trainer, "_run_epoch", self._run_epoch),
            (trainer, "get_resumed_dataloader", lambda own, dataloader, num_batches: dataloader),
            (trainer, "_load_rng_state", lambda own, checkpoint: None),
            (trainer, "_maybe_log_save_evaluate", self._report),
            (trainer, "_evaluate", self._evaluate),
            (trainer, "_save_checkpoint", lambda own, *args, **kwargs: self._listener.save_requested()),
            (trainer, "_finalize_training", self._finalize),
        ]
        with contextlib.ExitStack() as undo:
            for owner, name, hook in hooks:
                if name in vars(owner):
                    undo.callback(setattr, owner, name, vars(owner)[name])
                else:
                    undo.callback(delattr, owner, name)
                setattr(owner, name, functools.partial(hook, getattr(owner, name)))
            yield
        self._require_prepared()

    def _require_prepared(self) -> None:
        if self._prepared is None:
            raise UsageError(
                f"{type(self._trainer).__name__} has a training loop of its own, which attach can neither resume nor "
                "save. Put a Checkpointer into that loop."
            )

    def _get_loader(self, own: Callable[[], Any]) -> Any:
        if self._loader is not None:  # a callback wants one for itself
            return own()
        self._loader = self._listener.open_data(own)
        return self._loader

    def _init_state(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The Trainer fixes its position here, before it prepares the model. A restore needs them the other way."""
        own(*args, **kwargs)
        max_steps = _arguments("_init_training_state", args, kwargs)["max_steps"]
        self._prepared = self._trainer._prepare_for_training(max_steps, self._loader, None)
        self._epoch, batches = self._listener.restore()
        return self._epoch, batches

    def _prepare(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._prepared or own(*args, **kwargs)

    def _begin_training(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._require_prepared()
        if lacking := [name for name in _SUMS if not hasattr(self._trainer, name)]:
            raise _unknown_version(lacking)
        return own(*args, **kwargs)

    def _begin_epoch(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._listener.before_epoch(self._epoch)
        return own(*args, **kwargs)

    def _run_epoch(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        given = _arguments("_run_epoch", args, kwargs)
        self._listener.before_batches(given["epoch"])
        # The Trainer skips the epoch's finished steps only if it has the name of a checkpoint.
        own(**{**given, "resume_from_checkpoint": "dist_ckpt"})
        self._listener.after_epoch()
        self._epoch = given["epoch"] + 1

    def _report(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        was_stopping = self._trainer.control.should_training_stop
        own(*args, **kwargs)
        self._listener.reported(was_stopping)

    def _evaluate(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        metrics = own(*args, **kwargs)
        self._listener.evaluated(metrics)
        return metrics

    def _finalize(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = _arguments("_finalize_training", args, kwargs)
        earlier_seconds = self._listener.finish()
        output = own(**{**given, "start_time": given["start_time"] - earlier_seconds})
        self._listener.after_finish()
        return output


def _arguments(method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = inspect.signature(getattr(Trainer, method)).bind(None, *args, **kwargs).arguments
    return {name: value for name, value in given.items() if name != "self"}


def sums_of(trainer: Any) -> dict[str, Any]:
    """What this rank has added up since the last log."""
    sums = {
        "loss": trainer._tr_loss.item(),
        "flos": trainer.current_flos,
        "logged_loss": trainer._total_loss_scalar,
        "logged_step": trainer._globalstep_last_logged,
    }
    if isinstance(metrics := getattr(trainer, "_metrics", None), Mapping) and set(metrics) == {"train", "eval"}:
        sums["trl_metrics"] = {mode: {name: list(one) for name, one in metrics[mode].items()} for mode in metrics}
    if hasattr(trainer, "_total_train_tokens"):
        sums["trl_tokens"] = trainer._total_train_tokens
    return sums


def set_sums(trainer: Any, sums: Mapping[str, Any]) -> None:
    trainer._tr_loss.fill_(sums["loss"])
    trainer.current_flos = sums["flos"]
    trainer._total_loss_scalar, trainer._globalstep_last_logged = sums["logged_loss"], sums["logged_step"]
    trainer._initial_global_step = 0  # the final summary covers the whole run
    for mode, metrics in sums.get("trl_metrics", {}).items() if hasattr(trainer, "_metrics") else ():
        trainer._metrics[mode].clear()
        trainer._metrics[mode].update(metrics)
    if "trl_tokens" in sums:
        trainer._total_train_tokens = sums["trl_tokens"]


def keeps_generations(trainer: Any) -> bool:
    """TRL's trainers for reinforcement learning do."""
    return hasattr(trainer, "_buffered_inputs")


def may_be_reentrant(trainer: Any) -> bool:
    """transformers keeps the options of its checkpointing function in a `functools.partial`. Others do not tell."""
    if not any(isinstance(module, PreTrainedModel) for module in trainer.model.modules()):
        return True
    values = (
        value for module in trainer.model.modules() for name, value in vars(module).items() if "checkpoint" in name
    )
    return any(getattr(one, "keywords", {}).get("use_reentrant", True) for one in values if callable(one))


def batch_per_process(trainer: Any) -> int:
    return int(trainer._train_batch_size)


def builds_own_loader(trainer: Any, get_train_dataloader: Any) -> bool:
    methods = [getattr(one, "__func__", None) for one in (get_train_dataloader, trainer._get_dataloader)]
    return methods != [Trainer.get_train_dataloader, Trainer._get_dataloader]


def without_unused_columns(trainer: Any, dataset: Any) -> Any:
    """For a `datasets.Dataset`."""
    return trainer._remove_unused_columns(dataset, description="Training")


def collator_without_unused_columns(trainer: Any) -> Any:
    return trainer._get_collator_with_removed_columns(trainer.data_collator, description="Training")


def sampler_for(trainer: Any, dataset: Any) -> Any:
    return trainer._get_train_sampler(dataset)
