"""Calling `dcp.save` and `dcp.load` for one rank's part.

Ranks agree through `Ranks` instead of DCP's collectives, which pickle every rank's plan and every exception, and
time out on a rank that is merely slow.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.distributed.checkpoint.api import CheckpointException

T = TypeVar("T")


def call_alone(function: Callable[..., object], **arguments: object) -> None:
    warnings.filterwarnings(
        "ignore", "torch.distributed is disabled, unavailable or uninitialized, assuming the intent"
    )
    try:
        function({}, no_dist=True, **arguments)
    except CheckpointException as wrapped:  # a BaseException, which `except Exception` would miss
        cause = wrapped.failures[0][0]
    else:
        return
    raise cause


def finished(result: T) -> torch.futures.Future[T]:
    future: torch.futures.Future[T] = torch.futures.Future()
    future.set_result(result)
    return future
