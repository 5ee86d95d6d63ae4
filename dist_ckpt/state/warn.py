"""Saying once what a checkpoint leaves out."""

from __future__ import annotations

import warnings
import weakref

from dist_ckpt.events import log

_said: dict[int, set[str]] = {}  # by id, as a subject need not be hashable


def not_yet_said(subject: object, names: list[str]) -> list[str]:
    """Those of the names that no warning about `subject` has had. They count as said from now on."""
    if names and id(subject) not in _said:
        _said[id(subject)] = set()
        weakref.finalize(subject, _said.pop, id(subject))
    fresh = [name for name in names if name not in _said[id(subject)]]
    _said.get(id(subject), set()).update(fresh)
    return fresh


def warn_safely(message: str) -> None:
    try:
        warnings.warn(message, stacklevel=3)
    except UserWarning:  # a filter that makes warnings errors must not cost a checkpoint
        log.warning("%s", message)
