"""`attach`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from dist_ckpt.checkpointer import Checkpointer
from dist_ckpt.errors import UsageError
from dist_ckpt.integrations.transformers import refusals
from dist_ckpt.integrations.transformers.internals import require_known_version
from dist_ckpt.integrations.transformers.training import CheckpointedTraining
from dist_ckpt.run.retention import Best
from dist_ckpt.storage import Location


def attach(trainer: Trainer, location: Location, **options: Any) -> None:
    """Make `trainer.train()` resume from a run, save to it, and survive preemption.

    Call it on every rank. `train()` then goes on from the run's latest checkpoint if there is one. At another world
    size it changes `gradient_accumulation_steps` to keep the saved global batch. It saves in the background when one
    of the `options` or the Trainer's own `save_strategy` asks for it, and once more at the end. On SIGTERM or SIGUSR1
    it saves and exits with code 75. The Trainer no longer writes `checkpoint-N` folders.

    Args:
        trainer: A `transformers.Trainer`, or a subclass such as TRL's `SFTTrainer`. Its `train_dataset` may be a
            map-style or iterable dataset, an `ElasticDataLoader` or an `ElasticStream`.
        location: The path or URL of the run, which all ranks must be able to reach.
        **options: The keyword arguments of `Checkpointer`, such as `every_steps`, `every_seconds` and `backup_to`.
            `keep_last` defaults to the Trainer's `save_total_limit`, and `best` to its `metric_for_best_model`.
            `start_over=True` is refused: to start over, use a new location.

    Raises:
        UsageError: `trainer` is not a `Trainer` or is attached already, an option is unknown, or this version of
            transformers lacks a method that dist_ckpt needs.
        UnsupportedStateError: The Trainer uses something that could not be resumed, such as DeepSpeed.
        StateMismatchError: Raised later by `train()`, if this world size cannot keep the saved global batch. `train()`
            can also raise any error of `Checkpointer`.

    Example:
        trainer = Trainer(model, TrainingArguments("out"), train_dataset=dataset)
        attach(trainer, "runs/bert", every_steps=100, keep_last=3)
        trainer.train()
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"attach takes a transformers.Trainer, and got a {type(trainer).__name__}.")
    require_known_version()
    if hasattr(trainer.train, "dist_ckpt_location"):
        raise UsageError("This Trainer is attached already. For a second copy of its checkpoints, use backup_to=.")
    try:
        inspect.signature(Checkpointer).bind(location, {}, **options)
    except TypeError as error:
        raise UsageError(f"attach takes the options of Checkpointer, and {error}.") from None
    if options.get("start_over"):
        raise UsageError("An attached Trainer always resumes. To start over, give it a new location.")
    refusals.check(trainer)
    _with_defaults(options, trainer.args)
    plain_train = trainer.train

    @functools.wraps(plain_train)
    def train(resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint not in (None, False, True):
            raise UsageError(
                "An attached Trainer resumes from its own run, so leave out resume_from_checkpoint. To start from "
                f"the weights in {resume_from_checkpoint}, load the model from there."
            )
        if trial is not None:
            raise UsageError("The trials of a search would resume each other. Attach one Trainer for each trial.")
        refusals.check(trainer)  # its arguments may have changed since
        with CheckpointedTraining(trainer, location, _with_defaults(options, trainer.args)):
            return plain_train(*((None, None, *args) if args else ()), **kwargs)

    train.dist_ckpt_location = location  # type: ignore[attr-defined]
    trainer.train = train


def _with_defaults(options: Mapping[str, Any], args: Any) -> dict[str, Any]:
    options = dict(options)
    if (args.save_total_limit or 0) > 0:
        options.setdefault("keep_last", args.save_total_limit)
    if (metric := args.metric_for_best_model) is None or "no" in (args.eval_strategy, args.save_strategy):
        return options
    wanted = Best(
        metric if metric.startswith("eval_") else f"eval_{metric}", "max" if args.greater_is_better else "min"
    )
    best = options["best"] = options.get("best") or wanted
    if (
        args.load_best_model_at_end
        and isinstance(best, Best)
        and (best.metric, best.mode) != (wanted.metric, wanted.mode)
    ):
        raise UsageError(
            f"load_best_model_at_end needs the checkpoint with the best {wanted.metric}, which best={best} would not "
            f"keep. Leave out best=, or pass Best({wanted.metric!r}, {wanted.mode!r})."
        )
    return options
