"""Keeps DDP from regrouping its gradients after each job's first step, which would change the order of the sums."""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from dist_ckpt.integrations.transformers.internals import may_be_reentrant


def before_wrapping(trainer: Any) -> None:
    """DDP keeps its buckets if it looks for unused parameters, which it cannot do through reentrant checkpointing."""
    handler = trainer.accelerator.ddp_handler
    if trainer.args.world_size > 2 and handler is not None and not may_be_reentrant(trainer):
        handler.find_unused_parameters = True


def after_wrapping(trainer: Any) -> None:
    """Otherwise DDP regroups them now, and never again. That costs the overlap of the sums with the backward pass."""
    for module in trainer.model_wrapped.modules() if trainer.args.world_size > 2 else ():
        if isinstance(module, DistributedDataParallel) and not module.find_unused_parameters:
            module.reducer._push_all_rebuilt_params()
            module.reducer._rebuild_buckets()
