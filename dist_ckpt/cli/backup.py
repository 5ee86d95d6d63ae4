"""`dist-ckpt backup`."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.exits import exit_for
from dist_ckpt.cli.output import complain, progress_bar, say, say_json
from dist_ckpt.errors import UsageError, require_seconds
from dist_ckpt.events import Event

_LISTS = {"backed_up": "copied", "deleted": "deleted", "backup_failed": "failed"}


def backup(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A run, or one checkpoint's folder: a path or a URL.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="The run to copy into. It need not exist.")],
    step: Annotated[
        str | None, typer.Option("--step", metavar="STEP", help='Copy just "latest", "best" or a step.')
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep copying new checkpoints until stopped.")] = False,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="With --follow: the pause between looks.")] = 10.0,
    keep_last: options.KeepLast = None,
    keep_every: options.KeepEvery = None,
    recheck: Annotated[
        bool, typer.Option("--recheck", help="Read what DST already has, and replace damaged files.")
    ] = False,
    workers: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Files to copy at once.")] = 4,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    source_options: Annotated[
        list[str] | None, typer.Option("--src-option", metavar="KEY=VALUE", help="A storage option for SRC alone.")
    ] = None,
    target_options: Annotated[
        list[str] | None, typer.Option("--dst-option", metavar="KEY=VALUE", help="A storage option for DST alone.")
    ] = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Copy a run between any two runs, verified. Run it again to continue.

    --keep-last and --keep-every apply to DST. No checkpoint is ever deleted from SRC.
    """
    from dist_ckpt.tools.copy import CopyCommand

    keep, interval = options.parse_keep(keep_last, keep_every), require_seconds("--interval", interval)
    which = None if step is None else options.parse_step(step)
    if follow and which is not None:
        raise UsageError("Give --follow or --step, not both.")
    settings = [[*(storage_options or ()), *(own or ())] for own in (source_options, target_options)]
    runs = [options.open_location(one, own, timeout) for one, own in zip((source, target), settings, strict=True)]
    done: dict[str, list[dict[str, Any]]] = {name: [] for name in _LISTS.values()}

    def report(event: Event) -> None:
        kind = _LISTS[event.kind]
        outcome = {"problem": event.detail} if kind == "failed" else {"bytes": event.bytes}
        record = {"step": event.step, "location": event.location, **outcome}
        if not follow:
            done[kind].append(record)
        elif as_json:
            say_json({"event": kind, **record}, one_line=True)
        if kind == "failed":
            complain(f"error: Step {event.step} was not copied. {event.detail}")
        elif not as_json:
            say(f"{kind} step {event.step} ({filesize.decimal(event.bytes)}, {event.location})")

    command = CopyCommand(runs[0], runs[1], keep, report, progress_bar, workers=workers, recheck=recheck)
    with options.unwinding_on_sigterm():
        if follow:
            command.follow(interval)
        else:
            command.copy_once(which)
    if as_json:
        say_json({"source": runs[0].url, "target": runs[1].url, **done})
    elif not any(done.values()):
        say(f"Nothing to copy: {runs[1].url} is up to date.")
    if command.failures:
        raise typer.Exit(min(map(exit_for, command.failures.values())))
