"""`dist-ckpt diff`."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dist_ckpt.cli import options
from dist_ckpt.cli.exits import Exit
from dist_ckpt.cli.folding import Folder, Row, fold_equal
from dist_ckpt.cli.listing import facts
from dist_ckpt.cli.output import count_text, progress_bar, say, say_json, section
from dist_ckpt.errors import UsageError

if TYPE_CHECKING:
    from dist_ckpt.sources.checkpoint import Checkpoint
    from dist_ckpt.tools.compare import Change, Comparison

_RANDOM_STATE = '"random state '
_UNUSUAL = 10  # a layer that changed this many times more, or less, than the median layer is not folded with it


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A run, or one checkpoint's folder.")],
    b: Annotated[str | None, typer.Argument(metavar="B", help="Another. By default, the run A again.")] = None,
    step_a: Annotated[str, typer.Option(metavar="STEP", help='In A: "latest", "best" or a step.')] = "latest",
    step_b: Annotated[str, typer.Option(metavar="STEP", help="The same for B.")] = "latest",
    only: options.Only = None,
    show_all: options.ShowAll = False,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Show what differs in config, names and values. Exits with 1 if anything does.

    Within one run: dist-ckpt diff RUN --step-a 100 --step-b 200
    """
    from dist_ckpt.run.entry import Entry
    from dist_ckpt.run.search import with_checkpoint
    from dist_ckpt.tools.compare import compare

    def against_b(first: Checkpoint) -> tuple[list[Checkpoint], Comparison]:
        return with_checkpoint(
            stores[1], steps[1], lambda second: ([first, second], compare(first, second, only or (), progress_bar))
        )

    steps = options.parse_step(step_a, "--step-a"), options.parse_step(step_b, "--step-b")
    if b is None and steps == ("latest", "latest"):
        raise UsageError(
            "Say what to compare: give a second location, or --step-a STEP to compare that step with the latest. "
            "`dist-ckpt list` shows the steps."
        )
    stores = [options.open_location(location, storage_options, timeout) for location in (a, a if b is None else b)]
    checkpoints, found = with_checkpoint(stores[0], steps[0], against_b)
    sides = [facts(Entry.of(one)) for one in checkpoints]
    if as_json:
        config = {name: {"a": old, "b": new} for name, (old, new) in found.config.items()}
        head = {"identical": found.identical, "a": sides[0], "b": sides[1]}
        say_json({**head, **dataclasses.asdict(found), "config": config})
    else:
        _print(sides, found, show_all)
    raise typer.Exit(Exit.OK if found.identical else Exit.FOUND)


def _print(sides: list[dict[str, Any]], found: Comparison, show_all: bool) -> None:
    for label, side in zip("AB", sides, strict=True):
        say(f"{label}: step {side['step']}, {count_text(side['world_size'], 'rank')} ({side['location']})")
    if sides[0]["world_size"] != sides[1]["world_size"]:
        say("Per-rank state is compared on the ranks that both have.")
    if sides[0]["location"] == sides[1]["location"]:
        say("A and B are the same checkpoint.")
    config = [
        (name, " -> ".join(json.dumps(value, ensure_ascii=False) for value in values))
        for name, values in found.config.items()
    ]
    section("Config", config)
    for title, names in (("Only in A", found.only_in_a), ("Only in B", found.only_in_b)):
        _folded_section(title, fold_equal([(name,) for name in names], show_all=show_all), len(names))
    named = [(one.name if one.rank is None else f"{one.name} (rank {one.rank})", one) for one in found.changed]
    _folded_section("Changed", Folder(_kinds, _cells).rows(named, show_all=show_all), len(named))
    if found.identical:
        say("No differences.")


def _folded_section(title: str, rows: list[Row], count: int) -> None:
    section(f"{title} ({count:,}, folded; --all lists each)" if len(rows) < count else title, rows)


def _kinds(changes: list[Change]) -> list[Hashable]:
    """Training changes every layer by another amount, so only an unusual amount sets a layer apart."""
    forms = [(one.kind, _values_text(one), _non_finite(one)) for one in changes]
    amounts = [(one.differing or 0, 0 if _non_finite(one) else one.max_abs_difference or 0) for one in changes]
    by_form = defaultdict(list)
    for form, amount in zip(forms, amounts, strict=True):
        by_form[form].append(amount)
    usual = {form: [*map(statistics.median_low, zip(*alike, strict=True))] for form, alike in by_form.items()}
    return [(form, *map(_distance, amount, usual[form])) for form, amount in zip(forms, amounts, strict=True)]


def _distance(amount: float, usual: float) -> float:
    """In whole factors of `_UNUSUAL`."""
    if not (amount and usual):
        return 0 if amount == usual else math.inf
    return math.trunc(math.log(amount, _UNUSUAL) - math.log(usual, _UNUSUAL))


def _values_text(change: Change) -> str:
    if change.a.startswith(_RANDOM_STATE) and change.b.startswith(_RANDOM_STATE):
        return "another random state"  # its checksums say no more, and would keep the ranks from folding
    return "differs" if change.a == change.b and change.kind != "elements" else f"{change.a} -> {change.b}"


def _non_finite(change: Change) -> str:
    gap = change.max_abs_difference
    return "" if gap is None or math.isfinite(gap) else "NaN" if math.isnan(gap) else "inf"


def _cells(changes: list[Change]) -> Row:
    one = changes[0]
    if one.kind != "elements":
        return (_values_text(one),)
    counts = [change.differing or 0 for change in changes]
    count = f"{min(counts):,}" + (f" to {max(counts):,}" if min(counts) < max(counts) else "")
    text = f"{count} of {count_text(one.elements or 0, 'element')}"
    if _non_finite(one):
        return (f"{text}, with {_non_finite(one)} in A or B",)
    gaps = [change.max_abs_difference for change in changes if change.max_abs_difference is not None]
    return (f"{text}, by up to {max(gaps):.3g}" if gaps else text,)
