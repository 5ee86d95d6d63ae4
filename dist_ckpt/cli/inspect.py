"""`dist-ckpt inspect`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.listing import facts
from dist_ckpt.cli.output import count_text, metrics_text, say, say_json, table

if TYPE_CHECKING:
    from dist_ckpt.sources.checkpoint import Checkpoint


def inspect(
    location: options.Location,
    step: options.Step = "latest",
    only: options.Only = None,
    as_json: options.Json = False,
    storage_options: options.StorageOptions = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Show what one checkpoint holds and where it came from."""
    from dist_ckpt.run.entry import Entry
    from dist_ckpt.run.search import with_checkpoint
    from dist_ckpt.tools.describe import describe

    def look(checkpoint: Checkpoint) -> dict[str, Any]:
        return {**facts(Entry.of(checkpoint)), "run_id": checkpoint.summary.run_id, **describe(checkpoint, only or ())}

    which = options.parse_step(step)
    found = with_checkpoint(options.open_location(location, storage_options, timeout), which, look)
    if as_json:
        say_json(found)
    else:
        _print(found)


def _print(found: dict[str, Any]) -> None:
    head = [
        ("Checkpoint", found["location"]),
        ("Step", found["step"]),
        ("Saved", f"{found['created']} by {count_text(found['world_size'], 'rank')}"),
        ("Size", filesize.decimal(found["bytes"])),
        ("Metrics", metrics_text(found["metrics"]) or "none"),
        ("Run id", found["run_id"]),
    ]
    say(*table(head))
    _section("Objects", [_object_row(one) for one in found["objects"]], right=[2])
    tensors = [
        (
            one["name"],
            one.get("subclass", one["dtype"]),
            one["shape"],
            filesize.decimal(one["bytes"]),
            _layout_text(one),
        )
        for one in found["tensors"]
    ]
    _section("Tensors", tensors, right=[3])
    _section("Tied tensors", [(name, "is", other) for name, other in found["tied"].items()])
    ranks = [(one["rank"], filesize.decimal(one["bytes"]), count_text(one["files"], "file")) for one in found["ranks"]]
    _section("Sizes by rank", ranks, right=[0, 1])
    _section("Data position", [(name, metrics_text(position)) for name, position in found["data"].items()])
    _section("Config", [(name, json.dumps(one, ensure_ascii=False)) for name, one in (found["config"] or {}).items()])
    _section("Provenance", _provenance_rows(found["provenance"]))


def _section(title: str, rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> None:
    if rows:
        say("", title, *table(rows, right, "  "))


def _object_row(one: dict[str, Any]) -> tuple[str, ...]:
    kind = one["kind"] + (f" ({one['type']})" if one["type"] else "") + (", per rank" if one["per_rank"] else "")
    return one["name"], kind, filesize.decimal(one["bytes"])


def _layout_text(tensor: dict[str, Any]) -> str:
    ranks = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in tensor["ranks"])
    if tensor["per_rank"]:
        return f"per rank: {ranks}"
    if not ranks:
        return "empty"
    if set(tensor["chunks"]) <= {1}:
        return f"whole on rank {ranks}"
    return f"{'x'.join(map(str, tensor['chunks']))} chunks on ranks {ranks}"


def _provenance_rows(provenance: dict[str, Any]) -> list[tuple[str, str]]:
    rows = list(provenance["versions"].items())
    if provenance["git_commit"]:
        rows.append(("git commit", provenance["git_commit"] + (" with changes" if provenance["git_dirty"] else "")))
    if command := provenance["command"]:
        rows += [("command", shlex.join(command["arguments"])), ("started in", command["folder"])]
    return rows
