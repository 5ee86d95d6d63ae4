"""Another library's settings as plain JSON, without credentials."""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dist_ckpt.run.secrets import is_secret_name, is_secret_text

_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|")  # what a setting such as image_token holds
_is_secret_name = functools.lru_cache(maxsize=1024)(is_secret_name)
_has_secret = functools.lru_cache(maxsize=16)(is_secret_text)


class _Unstorable(Exception):
    pass


def storable(settings: Mapping[str, Any], left_out: list[str]) -> dict[str, Any]:
    """The names of the settings that are secret, or that JSON cannot hold, are added to `left_out`."""
    converter = _Converter(reads_texts=False)
    plain: dict[str, Any] = converter.convert(settings, "")
    if _has_secret("\n".join(converter.texts)):  # at once, since a config may have thousands of labels
        converter = _Converter(reads_texts=True)
        plain = converter.convert(settings, "")
    left_out += converter.left_out
    return plain


class _Converter:
    def __init__(self, *, reads_texts: bool) -> None:
        self._reads_texts = reads_texts
        self.texts: list[str] = []
        self.left_out: list[str] = []

    def convert(self, value: Any, path: str) -> Any:
        if isinstance(value, enum.Enum):
            return self.convert(value.value, path)
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, str | os.PathLike):
            return self._text(os.fsdecode(value), path)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple):
            return [self.convert(item, path) for item in value]
        if isinstance(value, set | frozenset):  # in one order on all ranks
            return sorted((self.convert(item, path) for item in value), key=str)
        if isinstance(value, np.generic | np.ndarray):
            return self.convert(value.tolist(), path)
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        if hasattr(value, "to_dict"):
            return self.convert(value.to_dict(), path)
        raise _Unstorable

    def _text(self, text: str, path: str) -> str:
        is_named = not path.rpartition(".")[2].isdecimal() and _is_secret_name(path)
        if (is_named and not _SPECIAL_TOKEN.fullmatch(text)) or (self._reads_texts and is_secret_text(text)):
            raise _Unstorable
        self.texts.append(text)
        return text

    def _mapping(self, settings: Mapping[Any, Any], path: str) -> dict[str, Any]:
        plain = {}
        for name, value in settings.items():
            inner = f"{path}.{name}" if path else str(name)
            try:
                plain[str(name)] = self.convert(value, inner)
            except _Unstorable:
                self.left_out.append(inner)
        return plain
