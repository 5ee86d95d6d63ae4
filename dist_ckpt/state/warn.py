"""Warnings of state that a checkpoint leaves out."""

from __future__ import annotations

import weakref

import torch.distributed as dist

from dist_ckpt.events import log

_said: dict[int, set[str]] = {}


def warn_once(subject: object, message: str) -> None:
    """Log on rank 0, once in the life of `subject`."""
    if id(subject) not in _said:
        _said[id(subject)] = set()
        weakref.finalize(subject, _said.pop, id(subject))
    if message not in _said[id(subject)] and not (dist.is_initialized() and dist.get_rank()):
        _said[id(subject)].add(message)
        log.warning("%s", message)
