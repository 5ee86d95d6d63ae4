"""`dist-ckpt pin`."""

from __future__ import annotations

from typing import Annotated

import typer

from dist_ckpt.cli import options
from dist_ckpt.cli.output import say, say_json


def pin(
    location: options.Location,
    step: options.Step = "latest",
    remove: Annotated[bool, typer.Option("--remove", help="Take the pin off.")] = False,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Keep a checkpoint, whatever a job's retention or prune would do."""
    from dist_ckpt.tools import pinning

    which = options.parse_step(step)
    opened = options.open_location(location, storage_options, timeout)
    if remove:
        run, chosen = pinning.unpin(opened, which)
    else:
        run, pinned = pinning.pin(opened, which)
        chosen = [pinned]
    verb = "unpinned" if remove else "pinned"
    if as_json:
        say_json({verb: [{"step": found.step, "location": run.store.url_of(found.folder)} for found in chosen]})
    else:
        say(
            *[f"{verb} step {found.step} ({run.store.url_of(found.folder)})" for found in chosen]
            or ["It is not pinned."]
        )
