"""`dist-ckpt diff`."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dist_ckpt.cli import options
from dist_ckpt.cli.exits import Exit
from dist_ckpt.cli.listing import facts
from dist_ckpt.cli.output import count_text, progress_bar, say, say_json, table

if TYPE_CHECKING:
    from dist_ckpt.sources.checkpoint import Checkpoint
    from dist_ckpt.tools.compare import Change, Comparison


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A run, or one checkpoint's folder.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, or the same run.")],
    step_a: Annotated[str, typer.Option(metavar="STEP", help='In A: "latest", "best" or a step.')] = "latest",
    step_b: Annotated[str, typer.Option(metavar="STEP", help="The same for B.")] = "latest",
    only: options.Only = None,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Show what differs in config, names and values. Exits with 1 if anything does."""
    from dist_ckpt.run.entry import Entry
    from dist_ckpt.run.search import with_checkpoint
    from dist_ckpt.tools.compare import compare

    def against_b(first: Checkpoint) -> tuple[list[Checkpoint], Comparison]:
        return with_checkpoint(
            stores[1], steps[1], lambda second: ([first, second], compare(first, second, only or (), progress_bar))
        )

    steps = options.parse_step(step_a, "--step-a"), options.parse_step(step_b, "--step-b")
    stores = [options.open_location(location, storage_options, timeout) for location in (a, b)]
    checkpoints, found = with_checkpoint(stores[0], steps[0], against_b)
    sides = [facts(Entry.of(one)) for one in checkpoints]
    if as_json:
        config = {name: {"a": old, "b": new} for name, (old, new) in found.config.items()}
        head = {"identical": found.identical, "a": sides[0], "b": sides[1]}
        say_json({**head, **dataclasses.asdict(found), "config": config})
    else:
        _print(sides, found)
    raise typer.Exit(Exit.OK if found.identical else Exit.FOUND)


def _print(sides: list[dict[str, Any]], found: Comparison) -> None:
    for label, side in zip("AB", sides, strict=True):
        say(f"{label}: step {side['step']}, {count_text(side['world_size'], 'rank')} ({side['location']})")
    if sides[0]["world_size"] != sides[1]["world_size"]:
        say("Per-rank state is compared on the ranks that both have.")
    sections: dict[str, list[tuple[str, ...]]] = {
        "Config": [
            (name, " -> ".join(json.dumps(value, ensure_ascii=False) for value in values))
            for name, values in found.config.items()
        ],
        "Only in A": [(name,) for name in found.only_in_a],
        "Only in B": [(name,) for name in found.only_in_b],
        "Changed": [_row(change) for change in found.changed],
    }
    for title, rows in sections.items():
        if rows:
            say("", title, *table(rows, indent="  "))
    if found.identical:
        say("No differences.")


def _row(change: Change) -> tuple[str, str]:
    name = change.name if change.rank is None else f"{change.name} (rank {change.rank})"
    if change.kind != "elements":
        return name, "differs" if change.a == change.b else f"{change.a} -> {change.b}"
    gap = "" if change.max_abs_difference is None else f", by up to {change.max_abs_difference:.3g}"
    return name, f"{change.differing:,} of {change.elements:,} elements{gap}"
