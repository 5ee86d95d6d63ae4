"""`dist-ckpt prune`."""

from __future__ import annotations

import itertools
from typing import Annotated, Any

import typer
from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.output import count_text, progress_bar, say, say_json, table

_MOST_ALIKE = 5  # more neighbours than this that stay for the same reasons share a line
# For the reasons whose names do not explain them.
_WORDS = {
    "no-keep-last": "no --keep-last was given",
    "none-sound": "the current history has no sound checkpoint",
    "unreadable": "its manifest is unreadable",
    "other-run": "it belongs to another run",
    "other-history": "it belongs to another history",
    "abandoned": "abandoned, until --keep-last sound ones are newer",
    "damaged": "damaged, until --keep-last sound ones are newer",
    "unfinished": "unfinished, and its job may still be running",
    "other-files": "it holds only files of another program",
    "being-copied": "being copied",
    "changed": "it or the run changed meanwhile; prune again",
}


def prune(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run: a path or a URL.")],
    keep_last: options.KeepLast = None,
    keep_every: options.KeepEvery = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be deleted.")] = False,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Delete old checkpoints and the remains of interrupted saves, and say why the rest stays.

    No checkpoint is deleted without --keep-last. The latest, the best and pinned ones always stay.
    """
    from dist_ckpt.run import prune as pruning

    keep = options.parse_keep(keep_last, keep_every)
    run = options.open_location(location, storage_options, timeout)
    deleted, kept, total = [], [], 0
    with options.unwinding_on_sigterm():
        for outcome in pruning.prune(run, keep, progress_bar, dry_run=dry_run):
            entry = outcome.entry
            place: dict[str, Any] = {"step": entry.id.step, "location": entry.folder.url}
            if not isinstance(outcome, pruning.Pruned):
                reasons = [reason.value for reason in outcome.reasons]
                kept.append((entry.id.folder, {**place, "reasons": reasons, "incomplete": not entry.committed}))
                continue
            size = outcome.bytes
            total += size
            deleted.append({**place, "bytes": size, "incomplete": not entry.committed})
            if not as_json:
                kind = "" if entry.committed else ", incomplete"
                say(f"{'would delete' if dry_run else 'deleted'} {entry.id.folder} ({filesize.decimal(size)}{kind})")
    if as_json:
        say_json({"dry_run": dry_run, "deleted": deleted, "bytes": total, "kept": [record for _, record in kept]})
        return
    say(*table(_kept_rows("would keep" if dry_run else "kept", [(name, one["reasons"]) for name, one in kept])))
    if deleted:
        say(
            f"{'Would free' if dry_run else 'Freed'} {filesize.decimal(total)} in {count_text(len(deleted), 'folder')}."
        )
    else:
        say("Nothing to delete." + (" Checkpoints are deleted only with --keep-last." if keep_last is None else ""))


def _kept_rows(verb: str, kept: list[tuple[str, list[str]]]) -> list[tuple[str, str]]:
    rows = []
    for reasons, alike in itertools.groupby(kept, key=lambda one: one[1]):
        folders, why = [folder for folder, _ in alike], ", ".join(_WORDS.get(reason, reason) for reason in reasons)
        if len(folders) > _MOST_ALIKE:
            folders[1:-1] = [f"{len(folders) - 2:,} more in between"]
        rows += [(f"{verb} {folder}", why) for folder in folders]
    return rows
