"""Calling `dcp.save` and `dcp.load` for one rank's part.

Ranks agree through a `Group` instead of DCP's collectives, which pickle every rank's plan and every exception, and
time out on a rank that is merely slow.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint.api import CheckpointException

T = TypeVar("T")

_ALONE = "torch.distributed is disabled, unavailable or uninitialized, assuming the intent"


def call_alone(function: Callable[..., object], state: dict[Any, Any], **arguments: object) -> None:
    # Each change of the filters makes Python repeat its once-only warnings.
    if not any(getattr(message, "pattern", None) == _ALONE for _, message, *_ in warnings.filters):
        warnings.filterwarnings("ignore", _ALONE)
    try:
        function(state, no_dist=True, **arguments)
    except CheckpointException as wrapped:  # a BaseException, which `except Exception` would miss
        cause = wrapped.failures[0][0]
    else:
        return
    raise cause


def finished(result: T) -> torch.futures.Future[T]:
    future: torch.futures.Future[T] = torch.futures.Future()
    future.set_result(result)
    return future
