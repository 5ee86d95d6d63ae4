"""Runs our batches through torch's `DataLoader`, without disturbing the training process."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from dist_ckpt.errors import UsageError
from dist_ckpt.schedule import signals

_OWN_OPTIONS = ("batch_size", "sampler", "batch_sampler", "generator")


def refuse_own_options(owner: str, options: dict[str, Any]) -> None:
    taken = [name for name, value in options.items() if name in _OWN_OPTIONS or (name == "in_order" and not value)]
    if taken:
        raise UsageError(f"{owner} decides the order and the batches itself; leave out {taken[0]}=.")


def batch_loader(batches: Any, **options: Any) -> DataLoader[Any]:
    """`batches` gives whole batches, and has the user's data as its `dataset`."""
    options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
    # With a generator of its own, making an iterator draws nothing from the global one.
    return DataLoader(batches, batch_size=None, collate_fn=_unchanged, generator=torch.Generator(), **options)


def start_iterating(loader: DataLoader[Any]) -> Iterator[Any]:
    with (
        signals.starting_workers() if loader.num_workers else contextlib.nullcontext(),
        torch.device("cpu") if _has_default_device() else contextlib.nullcontext(),
    ):
        return iter(loader)  # it draws a seed from our generator, which is on the host


def seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 31)
    torch.default_generator.manual_seed(seed)


def _start_worker(user_function: Callable[[int], object] | None, worker_id: int) -> None:
    signals.shield_worker()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # users expect their own dataset there
    if user_function is not None:
        user_function(worker_id)


def _has_default_device() -> bool:
    return torch.get_default_device().type != "cpu"


def _unchanged(batch: Any) -> Any:
    return batch
