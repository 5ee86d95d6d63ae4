"""`state_of`. Accelerate is never imported, and only this file reads its private lists."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from dist_ckpt.errors import UnsupportedStateError, UsageError
from dist_ckpt.integrations.accelerate.pace import Pace
from dist_ckpt.state.left_out import Witness
from dist_ckpt.state.loaders.kinds import parts_of
from dist_ckpt.state.stateful import LIVE_POSITIONS, DataPosition

_LISTS = {
    "model": "_models",
    "optimizer": "_optimizers",
    "scheduler": "_schedulers",
    "dataloader": "_dataloaders",
    "registered": "_custom_objects",
}
_REFUSED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def state_of(accelerator: Any) -> dict[str, Any]:
    """Return a state for a `Checkpointer`, with all that an `Accelerator` has prepared or registered.

    Call it after the last `prepare` and `register_for_checkpointing`, and save only when `accelerator.sync_gradients`
    is true. After a restore at another world size, each prepared scheduler gives every optimizer step the learning
    rate that the first job would have given it.

    Args:
        accelerator: An `accelerate.Accelerator`. If it prepares a `DataLoader`, build it with
            `DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)`. Its `prepare` ignores
            an `ElasticDataLoader` or `ElasticStream`, so pass such a loader to `register_for_checkpointing`.

    Returns:
        A new dict, to which you can add entries. The first object of each kind is named "model", "optimizer",
        "scheduler", "dataloader" or "registered", and later ones "model_1", "model_2" and so on. "scaler" is the
        gradient scaler, if there is one. "accumulation" and "scheduler_pace" hold Accelerate's counts.

    Raises:
        UsageError: `accelerator` is not an `Accelerator`, or it has prepared no model and no optimizer yet.
        UnsupportedStateError: It uses DeepSpeed, Megatron-LM or XLA, or it has prepared a `DataLoader` that reads
            from one of dist_ckpt's loaders.

    Example:
        model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        with Checkpointer("runs/gpt", state_of(accelerator), every_steps=100) as ckpt:
            restored = ckpt.restore()
    """
    _check(accelerator)
    state: dict[str, Any] = {}
    for kind, objects in _objects(accelerator).items():
        for number, obj in enumerate(objects):
            state[f"{kind}_{number}" if number else kind] = obj
    for name, obj in list(state.items()):
        for prepared in accelerator._schedulers:
            if prepared.scheduler is obj:
                state[f"{name}_pace"] = Pace.of(prepared, name, accelerator.num_processes)
    if accelerator.scaler is not None:
        state["scaler"] = accelerator.scaler
    state["accumulation"] = Accumulation(accelerator)
    return state


def _check(accelerator: Any) -> None:
    if not any(cls.__name__ == "Accelerator" for cls in type(accelerator).__mro__):
        raise UsageError(f"state_of takes an accelerate.Accelerator, and got a {type(accelerator).__name__}.")
    if lacking := [name for name in _LISTS.values() if not hasattr(accelerator, name)]:
        raise UnsupportedStateError(f"This Accelerator has no {lacking[0]}. state_of is tested with Accelerate 1.16.")
    if engine := _REFUSED.get(accelerator.distributed_type.name):
        raise UnsupportedStateError(
            f"{engine} keeps the weights and the optimizer's state in a form that dist_ckpt cannot save. "
            "Use DDP or FSDP, or save with accelerator.save_state."
        )
    has_module = any(isinstance(one, nn.Module) for one in accelerator._custom_objects)
    if not (accelerator._models or accelerator._optimizers or has_module):
        raise UsageError("The accelerator has no model or optimizer yet. Call state_of after accelerator.prepare.")
    for part in (part for loader in accelerator._dataloaders for part in parts_of(loader)):
        if isinstance(part, DataPosition):
            raise UnsupportedStateError(
                f"A prepared DataLoader reads from an {type(part).__name__}, so the data would be split among the "
                "ranks twice. Iterate over it directly, and pass it to accelerator.register_for_checkpointing."
            )


def _objects(accelerator: Any) -> dict[str, list[Any]]:
    """Each object once, and without Accelerate's wrapper, so that a job without Accelerate can restore it too."""
    inner = {id(one): one.optimizer for one in accelerator._optimizers}
    inner |= {id(one): one.scheduler for one in accelerator._schedulers}
    seen: set[Any] = set()
    found: dict[str, list[Any]] = {}
    for kind, attribute in _LISTS.items():
        found[kind] = []
        for obj in (inner.get(id(one), one) for one in getattr(accelerator, attribute)):
            if (identity := _identity(obj)) not in seen:
                seen.add(identity)
                found[kind].append(obj)
    return found


def _identity(obj: Any) -> Any:
    """A model is the same inside DDP or `torch.compile`, which the world size and the launch may add or leave out."""
    tensors = (*obj.parameters(), *obj.buffers()) if isinstance(obj, nn.Module) else ()
    return frozenset(map(id, tensors)) or id(obj)


class Accumulation(Witness):
    """The count of batches by which `accumulate` decides when to step. It also watches for what the state lacks."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._counts = {kind: len(getattr(accelerator, attribute)) for kind, attribute in _LISTS.items()}

    def state_dict(self) -> dict[str, int]:
        accelerator = self._accelerator
        if not accelerator.sync_gradients:
            raise UsageError(
                "The accelerator is in the middle of accumulating gradients, which a checkpoint would lose. "
                "Save only when accelerator.sync_gradients is true."
            )
        return {"batches": accelerator.step, "per_step": accelerator.gradient_accumulation_steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        accelerator = self._accelerator
        per_step = accelerator.gradient_accumulation_steps
        is_same = per_step == state["per_step"]
        accelerator.step = state["batches"] if is_same else state["batches"] // state["per_step"] * per_step
        accelerator.sync_gradients = True

    def unsaved(self, objects: Iterable[Any]) -> Iterator[str]:
        accelerator, objects = self._accelerator, list(objects)
        for kind, attribute in _LISTS.items():
            later = getattr(accelerator, attribute)[self._counts[kind] :]
            if later and not set(map(_identity, _objects(accelerator)[kind])) <= set(map(_identity, objects)):
                yield (
                    f"The accelerator got another {'object' if kind == 'registered' else kind} after state_of was "
                    "called, and it is not saved. Call state_of after the last prepare and register_for_checkpointing."
                )
        # `prepare` hands back what it does not know, and keeps no record of it.
        if not any(isinstance(one, DataPosition) for one in objects):
            for name in sorted({type(one).__name__ for one in LIVE_POSITIONS.values()}):
                yield (
                    f"This job has an {name} that is not in the state, so a resumed job reads its data from the "
                    "beginning. accelerator.prepare ignores it. If you train from it, pass it to "
                    "accelerator.register_for_checkpointing before you call state_of."
                )
        hook = getattr(accelerator.ddp_handler, "comm_hook", None)
        if "POWER_SGD" in getattr(hook, "name", "") and accelerator.num_processes > 1:
            yield "The state of DDP's PowerSGD hook is not saved, so a resumed run will differ."
