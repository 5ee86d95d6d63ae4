"""What a checkpoint records about the job that wrote it: config, command, commit and versions."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import enum
import functools
import math
import os
import platform
import re
import subprocess
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from dist_ckpt.errors import UsageError
from dist_ckpt.format.manifest import Command, Provenance
from dist_ckpt.run.secrets import REDACTED, is_plainly_secret, is_secret_name, is_secret_text, redact_arguments
from dist_ckpt.version import VERSION

ABSENT = "<absent>"
_MAX_DEPTH = 32
_MAX_SETTINGS = 100_000

# Noted early: the command's relative paths count from here, even if the script changes folder later.
_START_FOLDER = "/"
with contextlib.suppress(OSError):
    _START_FOLDER = os.getcwd()


def flatten_config(config: object, what: str = "config") -> dict[str, Any] | None:
    """Dotted names to JSON scalars, without secrets. It is compared and shown, never turned back into objects."""
    if config is None:
        return None
    if _fields(config) is None:
        raise UsageError(f"{what} must be a dict, a dataclass or an argparse.Namespace, not {type(config).__name__}.")
    flat: dict[str, Any] = {}
    for name, value in _settings(config, "", 0):
        while name in flat:  # "a.b" beside {"a": {"b": ...}}, or 1 beside "1"
            name += "'"
        flat[name] = value
        if len(flat) > _MAX_SETTINGS:
            raise UsageError(f"{what} has more than {_MAX_SETTINGS} settings. Put bulk data in the state.")
    return flat


def config_changes(saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each changed key with its saved and its present value."""
    pairs = {name: (saved.get(name, ABSENT), live.get(name, ABSENT)) for name in {**saved, **live}}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def _fields(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return vars(value) if isinstance(value, argparse.Namespace | types.SimpleNamespace) else None


def _settings(value: object, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > _MAX_DEPTH:
        raise UsageError(f"The setting {name[:80]!r} is nested more than {_MAX_DEPTH} deep, or contains itself.")
    if hasattr(type(value), "tolist"):  # NumPy and torch values
        value = value.tolist()  # type: ignore[attr-defined]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    fields = _fields(value)
    if fields is not None:
        for key, child in fields.items():
            yield from _settings(child, f"{name}.{_text(key)}" if name else _text(key), depth + 1)
        if name and not fields:
            yield name, {}
    elif isinstance(value, list | tuple):
        for index, child in enumerate(value):
            yield from _settings(child, f"{name}[{index}]", depth + 1)
        if not value:
            yield name, []
    elif value is None or isinstance(value, bool):
        yield name, value
    elif (is_plainly_secret if isinstance(value, int | float) else is_secret_name)(re.sub(r"\[\d+\]", "", name)):
        yield name, REDACTED
    elif isinstance(value, int) and not isinstance(value, enum.Enum) and abs(value) < 2**63:
        yield name, int(value)
    elif isinstance(value, float) and math.isfinite(value):
        yield name, float(value)
    else:
        yield name, REDACTED if is_secret_text(_text(value)) else _text(value)


def _text(value: object) -> str:
    """The same in every process: no addresses."""
    text = str(value) if isinstance(value, str) else re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
    return text.encode(errors="backslashreplace").decode()


def current_provenance() -> Provenance:
    versions = {"dist_ckpt": VERSION, "python": platform.python_version()}
    versions.update((name, str(sys.modules[name].__version__)) for name in ("torch", "numpy") if name in sys.modules)
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    commit, dirty = _git_state(os.path.dirname(_absolute(script)) if script else _START_FOLDER)
    return Provenance(versions, commit, dirty, _command())


def _command() -> Command | None:
    main = sys.modules.get("__main__")
    script, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if not script:
        return None
    program = ["-m", spec.name.removesuffix(".__main__")] if spec else [_absolute(script)]
    arguments = [_text(argument) for argument in redact_arguments(sys.argv[1:])]
    return Command([*map(_text, program), *arguments], _text(_START_FOLDER), arguments != sys.argv[1:])


def _absolute(path: str) -> str:
    return os.path.normpath(os.path.join(_START_FOLDER, path))


@functools.cache
def _git_state(folder: str) -> tuple[str | None, bool | None]:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        output = subprocess.run(command, cwd=folder, capture_output=True, timeout=3, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None, None
    commit = re.search(rb"^# branch\.oid ([0-9a-f]+)$", output, re.MULTILINE)
    dirty = any(not line.startswith(b"#") for line in output.splitlines())
    return (commit[1].decode(), dirty) if commit else (None, None)
