"""Freeing the tensors of a restore that failed. Errors refer to them through their tracebacks, and often in cycles."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Iterable

import torch

from dist_ckpt.errors import CheckpointError
from dist_ckpt.storage.buffers import MIB

_WORTH_BYTES = 64 * MIB  # on the host. A full collection takes tenths of a second.


def are_worth_freeing(tensors: Iterable[torch.Tensor]) -> bool:
    return sum(one.nbytes if one.is_cpu else _WORTH_BYTES for one in tensors) >= _WORTH_BYTES


def free_leftovers(error: BaseException | None = None, earlier: BaseException | None = None) -> None:
    """`error` may live on, as when its handler tries another checkpoint. `earlier` is not the restore's."""
    waiting, seen = [error], {id(None), id(earlier)}
    while waiting:
        one = waiting.pop()
        if one is not None and id(one) not in seen:
            seen.add(id(one))
            traceback.clear_frames(one.__traceback__)
            if isinstance(one, CheckpointError) and one is not error:
                one.__traceback__ = None  # even a cleared frame keeps its closure, and the message says it all
            waiting += [one.__cause__, one.__context__]
    gc.collect()
