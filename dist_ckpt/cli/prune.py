"""`dist-ckpt prune`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.output import count_text, progress_bar, say, say_json


def prune(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run: a path or a URL.")],
    keep_last: options.KeepLast = None,
    keep_every: options.KeepEvery = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be deleted.")] = False,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Delete old checkpoints and the remains of interrupted saves.

    No checkpoint is deleted without --keep-last. The latest, the best and pinned ones always stay.
    """
    from dist_ckpt.run import prune as pruning

    keep = options.parse_keep(keep_last, keep_every)
    run = options.open_location(location, storage_options, timeout)
    deleted, total = [], 0
    with options.unwinding_on_sigterm():
        for entry, size in pruning.prune(run, keep, progress_bar, dry_run=dry_run):
            total += size
            deleted.append(
                {"step": entry.id.step, "location": entry.folder.url, "bytes": size, "incomplete": not entry.committed}
            )
            if not as_json:
                kind = "" if entry.committed else ", incomplete"
                say(f"{'would delete' if dry_run else 'deleted'} {entry.id.folder} ({filesize.decimal(size)}{kind})")
    if as_json:
        say_json({"dry_run": dry_run, "deleted": deleted, "bytes": total})
    elif deleted:
        say(
            f"{'Would free' if dry_run else 'Freed'} {filesize.decimal(total)} in {count_text(len(deleted), 'folder')}."
        )
    else:
        say("Nothing to delete." + (" Checkpoints are deleted only with --keep-last." if keep_last is None else ""))
