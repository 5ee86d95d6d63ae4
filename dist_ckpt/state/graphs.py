"""What a captured CUDA graph needs of a restore: the graph goes on writing to the addresses that it has seen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch


@contextlib.contextmanager
def keeping_captured_gradients(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
    """Where the block drops the gradients of a `capturable` group, they are put back as zeros."""
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    parameters = (one for group in groups if group.get("capturable") for one in group["params"])
    kept = [(one, one.grad) for one in parameters if one.grad is not None and not one.is_cpu]
    yield
    for parameter, gradient in kept:
        if parameter.grad is None and parameter.shape == gradient.shape:
            gradient.detach().zero_()
            parameter.grad = gradient
