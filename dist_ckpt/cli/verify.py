"""`dist-ckpt verify`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.exits import Exit
from dist_ckpt.cli.folding import fold_equal
from dist_ckpt.cli.output import progress_bar, say, say_json
from dist_ckpt.errors import UsageError

if TYPE_CHECKING:
    from dist_ckpt.tools.audit import Verdict

_WORST_FIRST = {"damaged": Exit.DAMAGED, "unreadable": Exit.FAILED, "non-finite": Exit.FOUND, "sound": Exit.OK}


def verify(
    location: options.Location,
    step: options.Step = "latest",
    every: Annotated[bool, typer.Option("--all", help="Every checkpoint of the run.")] = False,
    finite: Annotated[bool, typer.Option("--finite", help="Also look for NaN and inf in tensors.")] = False,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Read every byte, and check checksums, coverage and steps."""
    from dist_ckpt.tools.audit import audit_all, audit_one

    which = options.parse_step(step)
    if every and which != "latest":
        raise UsageError("Give --all or --step, not both.")
    run = options.open_location(location, storage_options, timeout)
    verdicts = []
    for verdict in (
        audit_all(run, progress_bar, finite=finite) if every else [audit_one(run, which, progress_bar, finite=finite)]
    ):
        verdicts.append(verdict)
        if not as_json:
            _print(verdict)
    code = next(code for status, code in _WORST_FIRST.items() if status in map(_status, verdicts))
    if as_json:
        results = [{"status": _status(verdict), **dataclasses.asdict(verdict)} for verdict in verdicts]
        say_json({"ok": code == Exit.OK, "checkpoints": results})
    raise typer.Exit(code)


def _status(verdict: Verdict) -> str:
    if verdict.damage:
        return "damaged"
    return "unreadable" if verdict.unreadable else "non-finite" if verdict.non_finite else "sound"


def _print(verdict: Verdict) -> None:
    size = "" if verdict.bytes is None else f"{filesize.decimal(verdict.bytes)}, "
    say(f"step {'?' if verdict.step is None else verdict.step}: {_status(verdict)} ({size}{verdict.location})")
    for damage in verdict.damage:
        say(f"  {'' if damage.rank is None else f'rank {damage.rank}: '}{damage}")
    counts = [
        (one.tensor + ("" if one.rank is None else f" on rank {one.rank}"), f"{one.nan:,} NaN, {one.inf:,} inf")
        for one in verdict.non_finite or ()
    ]
    say(*(f"  {': '.join(row)}" for row in fold_equal(counts)))
    if verdict.unreadable:
        say(f"  {verdict.unreadable}")
