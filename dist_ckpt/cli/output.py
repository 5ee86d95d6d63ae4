"""Printing. Stored and typed text passes through `inert`, and none of it is ever read as markup."""

from __future__ import annotations

import contextlib
import datetime
import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dist_ckpt.cli.exits import Exit

_AGES = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_WIDEST_PADDING = 72  # one very long name must not push every row off the screen
_NARROWEST_NAME = 4


def inert(text: object) -> str:
    """One line that a terminal shows and does not obey: control characters become escapes."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(*lines: object) -> None:
    _write("".join(f"{inert(line)}\n" for line in lines))


def complain(*lines: object) -> None:
    print("".join(f"{inert(line)}\n" for line in lines), end="", file=sys.stderr, flush=True)


def say_json(document: object, *, one_line: bool = False) -> None:
    """Strict JSON in ASCII. NaN and the infinities, which JSON lacks, become "nan", "inf" and "-inf"."""
    _write(json.dumps(_finite(document), indent=None if one_line else 2).replace("\x7f", "\\u007f") + "\n")


def table(rows: Sequence[Sequence[object]], right: Iterable[int] = (), indent: str = "") -> list[str]:
    """Aligned lines. `right` numbers the columns that are aligned to the right. A row of one cell is left as it is."""
    cells, right = [[inert(cell) for cell in row] for row in rows], set(right)
    columns = zip(*(row for row in cells if len(row) > 1), strict=True)
    widths = [min(_WIDEST_PADDING, max(map(len, column))) for column in columns] or [0]
    pads = [str.rjust if index in right else str.ljust for index in range(len(widths))]
    return [
        (indent + "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=False))).rstrip()
        for row in cells
    ]


def section(title: str, rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    """A titled table, if it has rows. On a narrow terminal, a name that leaves no room gets a line of its own."""
    if not rows:
        return
    lines = table(rows, right, "  ")
    if columns := terminal_too_narrow(lines):
        rest = table([("", *row[1:]) for row in rows], right, "  ")
        room = columns - max(map(len, rest))
        if room >= _NARROWEST_NAME:
            fitted: list[Sequence[str]] = []
            for row in rows:
                is_long = len(row) > 1 and len(inert(row[0])) > room
                fitted += [row[:1], (" " * room, *row[1:])] if is_long else [row]
            lines = table(fitted, right, "  ")
    say("", title, *lines)


def terminal_too_narrow(lines: Sequence[str]) -> int | None:
    """Its width, if the output goes to a terminal that would break one of these lines."""
    columns = shutil.get_terminal_size().columns
    return columns if sys.stdout and sys.stdout.isatty() and max(map(len, lines)) > columns else None


def age_text(seconds: float) -> str:
    return next((f"{int(seconds // length)} {unit}" for length, unit in _AGES if seconds >= length), "0 s")


def time_text(timestamp: float) -> str:
    return datetime.datetime.fromtimestamp(timestamp, datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def metrics_text(metrics: Mapping[str, object]) -> str:
    return " ".join(
        f"{name}={f'{value:.6g}' if isinstance(value, float) else value}" for name, value in metrics.items()
    )


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each count of bytes done. The bar shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich import console, progress  # slow to import

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    screen = console.Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
    with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(inert(label), total=total)
        yield lambda done: bar.advance(task, done)


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:  # Typer would exit with 1, which scripts read as "found differences" or "found NaN"
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at its exit
        sys.exit(Exit.PIPE_CLOSED)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(child) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(child) for child in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
