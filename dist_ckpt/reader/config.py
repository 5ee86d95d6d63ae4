"""A stored config, whose names are flat such as "optimizer.betas[0]", nested again."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

_MAX_DEPTH = 64
_NAME = re.compile(r"(.?[^.\[]*)(.*)", re.DOTALL)
_ITEM = re.compile(r"\[([0-9]+)\](.*)", re.DOTALL)


class _NotNestedError(Exception):
    """The dots or brackets must have been part of the user's own names."""


def nested_config(flat: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, inner in _grouped(flat, _NAME).items():
        try:
            nested[name] = _value(inner, depth + 1)
        except _NotNestedError:
            nested.update((name + rest, copy.copy(value)) for rest, value in inner.items())
    return nested


def _value(inner: dict[str, Any], depth: int) -> Any:
    """`inner` has the settings under one name, by what follows that name."""
    if list(inner) == [""]:
        return copy.copy(inner[""])
    if depth > _MAX_DEPTH:
        raise _NotNestedError
    if all(rest.startswith(".") for rest in inner):
        return nested_config({rest[1:]: value for rest, value in inner.items()}, depth)
    items = _grouped(inner, _ITEM)
    if items.keys() != set(map(str, range(len(items)))):
        raise _NotNestedError
    return [_value(items[str(index)], depth + 1) for index in range(len(items))]


def _grouped(flat: Mapping[str, Any], pattern: re.Pattern[str]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        match = pattern.fullmatch(name)
        if match is None:
            raise _NotNestedError
        groups.setdefault(match[1], {})[match[2]] = value
    return groups
