"""`dist-ckpt list`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.output import age_text, metrics_text, say, say_json, table, time_text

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
        heading = ["STEP", "AGE", "WORLD", "SIZE", "FOLDER", "MARKS", "METRICS"]
        say(*table([heading, *(_row(entry, marks) for entry, marks in listed)], right=range(4)))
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


def _row(entry: Entry, marks: list[str]) -> list[object]:
    summary = entry.summary
    if summary is None:
        return [entry.id.step, "-", "-", "-", entry.folder.name, ",".join(marks), ""]
    sizes = age_text(time.time() - summary.created), summary.world_size, filesize.decimal(summary.bytes)
    return [summary.step, *sizes, entry.folder.name, ",".join(marks), metrics_text(summary.metrics)]
