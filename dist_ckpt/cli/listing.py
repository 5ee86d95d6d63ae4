"""`dist-ckpt list`."""

from __future__ import annotations

import textwrap
import time
from typing import TYPE_CHECKING, Any

from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.output import age_text, inert, metrics_text, say, say_json, table, terminal_too_narrow, time_text

if TYPE_CHECKING:
    from dist_ckpt.format.names import CheckpointId
    from dist_ckpt.run.entry import Entry


def listing(
    location: options.Location,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """List a run's checkpoints, oldest first."""
    from dist_ckpt.tools.listing import list_checkpoints, shared_bytes

    run = options.open_location(location, storage_options, timeout)
    listed = list_checkpoints(run)
    shared, counted_twice = shared_bytes([entry for entry, _ in listed])
    total = sum(entry.summary.bytes for entry, _ in listed if entry.summary)
    if as_json:
        rows = [
            {
                **facts(entry),
                "marks": marks,
                "problem": entry.error and str(entry.error),
                "written_bytes": entry.summary and entry.summary.written,
                "shared_bytes": entry.summary and shared.get(entry.id, 0),
            }
            for entry, marks in listed
        ]
        say_json({"location": run.url, "checkpoints": rows, "stored_bytes": total - counted_twice})
    elif listed:
        _print([_row(entry, marks, shared) for entry, marks in listed], ["WRITTEN", "SHARED"] if shared else [])
        if counted_twice:
            stored, whole = filesize.decimal(total - counted_twice), filesize.decimal(total)
            say(f"They take {stored} on disk. Without shared files they would take {whole}.")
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


def _print(rows: list[list[object]], more_sizes: list[str]) -> None:
    rows = [["STEP", "AGE", "WORLD", "SIZE", *more_sizes, "FOLDER", "MARKS", "METRICS"], *rows]
    numbers = range(4 + len(more_sizes))
    lines = table(rows, right=numbers)
    if columns := terminal_too_narrow(lines):  # the metrics go below
        heading, *starts = table([row[:-1] for row in rows], right=numbers)
        indent, lines = " " * (heading.index("STEP") + len("STEP  ")), [heading]
        for start, row in zip(starts, rows[1:], strict=True):
            lines += [start, *textwrap.wrap(inert(row[-1]), columns, initial_indent=indent, subsequent_indent=indent)]
    say(*lines)


def _row(entry: Entry, marks: list[str], shared: dict[CheckpointId, int]) -> list[object]:
    summary = entry.summary
    if summary is None:
        return [entry.id.step, *"-" * (5 if shared else 3), entry.folder.name, ",".join(marks), ""]
    sizes = [summary.bytes, summary.written, shared.get(entry.id, 0)] if shared else [summary.bytes]
    numbers = age_text(time.time() - summary.created), summary.world_size, *map(filesize.decimal, sizes)
    return [summary.step, *numbers, entry.folder.name, ",".join(marks), metrics_text(summary.metrics)]
