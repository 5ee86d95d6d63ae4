"""Arguments that several commands share."""

from __future__ import annotations

import contextlib
import json
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dist_ckpt.errors import UsageError, require_int, require_seconds
from dist_ckpt.run.secrets import is_secret_name

if TYPE_CHECKING:
    from dist_ckpt.run.retention import Keep
    from dist_ckpt.run.run import Run

TIMEOUT = 300.0
_FIRST_ANSWER_SECONDS = 30.0  # a silent endpoint is most likely a mistyped one
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30}

Location = Annotated[str, typer.Argument(metavar="RUN", help="A run, or one checkpoint's folder: a path or a URL.")]
Step = Annotated[str, typer.Option("--step", metavar="STEP", help='"latest", "best" or a step.')]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ShowAll = Annotated[bool, typer.Option("--all", help="One line for every name: do not fold repeated layers.")]
Only = Annotated[
    list[str] | None, typer.Option("--only", metavar="NAME", help="Just this object, such as model. Can be repeated.")
]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option", metavar="KEY=VALUE", help="For the fsspec driver, such as profile=NAME. Can be repeated."
    ),
]
Timeout = Annotated[float, typer.Option("--timeout", metavar="SECONDS", help="The limit for one storage request.")]
KeepLast = Annotated[int | None, typer.Option("--keep-last", metavar="N", help="Keep the newest N checkpoints.")]
KeepEvery = Annotated[
    int | None, typer.Option("--keep-every", metavar="N", help="With --keep-last: keep steps that are multiples of N.")
]


def open_location(location: str, options: Sequence[str] | None, timeout: float) -> Run:
    """A location that has answered once."""
    from dist_ckpt.run.run import Run
    from dist_ckpt.storage import open_store

    store = open_store(location, parse_storage_options(options or ()), require_seconds("--timeout", timeout))
    store.with_deadline(_FIRST_ANSWER_SECONDS).names()
    return Run(store)


def parse_storage_options(settings: Sequence[str]) -> dict[str, Any]:
    """No error repeats a value, which may be a secret."""
    options: dict[str, Any] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or not name.isidentifier():
            raise UsageError("A storage option is KEY=VALUE, such as endpoint_url=http://localhost:9000.")
        options[name] = value
        is_text = is_secret_name(name) or name in ("profile", "username")
        if value.lower() in ("true", "false") and not is_text:
            options[name] = value.lower() == "true"
        elif not is_text and (value.startswith("{") or re.fullmatch(r"0|[1-9][0-9]{0,17}", value)):
            try:
                options[name] = json.loads(value)
            except ValueError:
                raise UsageError(f"The storage option {name} begins like JSON, but is not valid JSON.") from None
    return options


def parse_step(text: str, flag: str = "--step") -> str | int:
    if text in ("latest", "best"):
        return text
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise UsageError(f'{flag} takes "latest", "best" or the number of a step, not {text!r}.')
    return int(text)


def parse_keep(last: int | None, every: int | None) -> Keep:
    from dist_ckpt.run.retention import Keep

    if every is not None and last is None:
        raise UsageError("--keep-every needs --keep-last, without which every checkpoint is kept.")
    return Keep(
        None if last is None else require_int("--keep-last", last, 1),
        None if every is None else require_int("--keep-every", every, 1),
    )


def parse_size(text: str, flag: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]|[kmg]i|)b?", text.lower())
    size = int(float(match[1]) * _SIZE_UNITS[match[2]]) if match else 0
    if size < 1:
        raise UsageError(f"{flag} takes a size such as 5GB or 500MiB, not {text!r}.")
    return size


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM remove marks and temporary files on its way out, as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
