"""`dist-ckpt list`."""

from __future__ import annotations

import textwrap
import time
from typing import TYPE_CHECKING, Any

from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.output import age_text, inert, metrics_text, say, say_json, table, terminal_too_narrow, time_text

if TYPE_CHECKING:
    from dist_ckpt.run.entry import Entry


def listing(
    location: options.Location,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """List a run's checkpoints, oldest first."""
    from dist_ckpt.tools.listing import list_checkpoints

    run = options.open_location(location, storage_options, timeout)
    listed = list_checkpoints(run)
    if as_json:
        rows = [
            {**facts(entry), "marks": marks, "problem": entry.error and str(entry.error)} for entry, marks in listed
        ]
        say_json({"location": run.url, "checkpoints": rows})
    elif listed:
        _print([_row(entry, marks) for entry, marks in listed])
    else:
        say(f"{run.url} has no checkpoint yet.")


def facts(entry: Entry) -> dict[str, Any]:
    summary = entry.summary
    return {
        "step": entry.id.step,
        "generation": entry.id.generation,
        "attempt": entry.id.attempt,
        "location": entry.folder.url,
        "created": summary and time_text(summary.created),
        "world_size": summary and summary.world_size,
        "bytes": summary and summary.bytes,
        "metrics": summary.metrics if summary else {},
    }


def _print(rows: list[list[object]]) -> None:
    rows = [["STEP", "AGE", "WORLD", "SIZE", "FOLDER", "MARKS", "METRICS"], *rows]
    lines = table(rows, right=range(4))
    if columns := terminal_too_narrow(lines):  # the metrics go below
        heading, *starts = table([row[:-1] for row in rows], right=range(4))
        indent, lines = " " * (heading.index("STEP") + len("STEP  ")), [heading]
        for start, row in zip(starts, rows[1:], strict=True):
            lines += [start, *textwrap.wrap(inert(row[-1]), columns, initial_indent=indent, subsequent_indent=indent)]
    say(*lines)


def _row(entry: Entry, marks: list[str]) -> list[object]:
    summary = entry.summary
    if summary is None:
        return [entry.id.step, "-", "-", "-", entry.folder.name, ",".join(marks), ""]
    sizes = age_text(time.time() - summary.created), summary.world_size, filesize.decimal(summary.bytes)
    return [summary.step, *sizes, entry.folder.name, ",".join(marks), metrics_text(summary.metrics)]
