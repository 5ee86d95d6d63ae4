"""The ways to set up a `Trainer` that could not be resumed exactly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.integrations.transformers.internals import keeps_generations

_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def check(trainer: Any) -> None:
    if problem := next(_problems(trainer), None):
        raise UnsupportedStateError(problem)


def _problems(trainer: Any) -> Iterator[str]:
    args = trainer.args
    uses_deepspeed = args.deepspeed or trainer.is_deepspeed_enabled
    if engine := "DeepSpeed" if uses_deepspeed else _ENGINES.get(trainer.accelerator.distributed_type.name):
        yield (
            f"{engine} keeps the weights and the optimizer's state in a form that dist_ckpt cannot save. "
            "Use DDP or FSDP, or the Trainer's own checkpoints."
        )
    stages = getattr(getattr(getattr(trainer.model, "config", None), "distributed_config", None), "pp_size", None) or 1
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() * stages > 1:
        yield "attach does not support tensor, pipeline, context or sequence parallelism. Use DDP or FSDP."
    optimizer = getattr(args.optim, "value", args.optim)
    if "layerwise" in optimizer or "lomo" in optimizer:
        yield f"optim={optimizer!r} steps inside the backward pass, and hides its state. Choose another optimizer."
    if args.auto_find_batch_size:
        yield "auto_find_batch_size changes the global batch. Turn it off, and set per_device_train_batch_size."
    if args.ignore_data_skip:
        yield "ignore_data_skip would repeat data after a restart. Turn it off."
    if args.accelerator_config.split_batches:
        yield "attach does not support split_batches. Turn it off, and give per_device_train_batch_size for one device."
    if args.ddp_static_graph and args.world_size > 1:
        yield "With ddp_static_graph, DDP sums each job's first gradients in another order. Turn it off."
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        yield 'An attached Trainer writes no checkpoint folders to push to the Hub. Set hub_strategy="end".'
    if keeps_generations(trainer):
        yield (
            f"{type(trainer).__name__} keeps generated samples from one step to the next, and a checkpoint would lose "
            "them. Use the Trainer's own checkpoints."
        )
    if getattr(args, "sync_ref_model", False):
        yield "With sync_ref_model the reference model changes, and a checkpoint would not hold it. Turn it off."
