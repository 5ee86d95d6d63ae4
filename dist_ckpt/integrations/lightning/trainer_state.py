"""Lightning's checkpoint dict, with its hooks, less the parts that are saved as objects of their own."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.events import log
from dist_ckpt.state.fsdp1 import FlatModel, units_of


class TrainerState:
    """Lightning's `dump_checkpoint` is not used: a strategy may copy or gather the whole model for it."""

    def __init__(self, trainer: pl.Trainer, progress: Callable[[], dict[str, Any] | None]) -> None:
        """`progress` gives the entries that describe the loops, or None before training has begun."""
        self._trainer, self._progress = trainer, progress
        self.restored: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress()
        if progress is None:
            return {}  # a restore is looking for tensors to imitate, which must not run the hooks of a save
        trainer, module = self._trainer, self._trainer.lightning_module
        shown = self._shown()
        weights = dict(shown["state_dict"])
        checkpoint = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": pl.__version__,
            "callbacks": {one.state_key: state for one in trainer.callbacks if (state := one.state_dict())},
            **{name: state for name, owner in self._owners().items() if (state := owner.state_dict())},
            **progress,
            **shown,
        }
        trainer.precision_plugin.on_save_checkpoint(checkpoint)
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, module, checkpoint)
        module.on_save_checkpoint(checkpoint)
        left = checkpoint.get("state_dict", weights)
        if left.keys() != weights.keys() or any(left[name] is not weights[name] for name in left):
            del shown["state_dict"]  # a hook keeps something there, as WeightAveraging does its averages
        return {name: value for name, value in checkpoint.items() if name not in shown}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        checkpoint = {**self._shown(), **state}
        module.on_load_checkpoint(checkpoint)
        trainer.precision_plugin.on_load_checkpoint(checkpoint)
        for name, owner in self._owners().items():
            if name in checkpoint:
                owner.load_state_dict(checkpoint[name])
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, module, checkpoint)
        unclaimed = dict(checkpoint["callbacks"])
        for callback in trainer.callbacks:
            if callback.state_key in unclaimed:
                callback.load_state_dict(unclaimed.pop(callback.state_key))
        if unclaimed and trainer.is_global_zero:
            log.warning("The checkpoint has state for callbacks that this Trainer lacks: %s.", ", ".join(unclaimed))
        self.restored = {name: checkpoint[name] for name in ("loops", "dist_ckpt")}

    def _owners(self) -> dict[str, Any]:
        owners = self._trainer.precision_plugin, getattr(self._trainer, "datamodule", None)
        return {type(owner).__qualname__: owner for owner in owners if owner is not None}

    def _shown(self) -> dict[str, Any]:
        """Entries that hooks expect to find. They refer to the live tensors, so moving one costs no second copy."""
        trainer, module = self._trainer, self._trainer.lightning_module
        with FlatModel("model", sharded_model(trainer)).unflattened():
            weights = module.state_dict(keep_vars=True)
        for name in list(weights):  # in place, to keep the order and the dict's metadata
            weights[name.replace("_fsdp_wrapped_module.", "")] = weights.pop(name)
        for name, value in weights.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, DTensor):  # that is known by its identity
                weights[name] = value.detach()
        return {
            "state_dict": weights,
            "optimizer_states": [optimizer.state_dict() for optimizer in real_optimizers(trainer)],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            module.CHECKPOINT_HYPER_PARAMS_KEY: copy.copy(module.hparams),
        }


def sharded_model(trainer: pl.Trainer) -> torch.nn.Module:
    """The LightningModule, or the FSDP1 wrapper around it, which alone knows where its parameters lie."""
    model = trainer.strategy.model
    return model if model is not None and units_of(model) else trainer.lightning_module


def real_optimizers(trainer: pl.Trainer) -> list[torch.optim.Optimizer]:
    """Lightning puts an empty stand-in where a module has no optimizer."""
    return [optimizer for optimizer in trainer.optimizers if optimizer.param_groups]
