"""`dist-ckpt inspect`."""

from __future__ import annotations

import itertools
import json
import shlex
from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from rich import filesize

from dist_ckpt.cli import options
from dist_ckpt.cli.folding import Folder, Row, fold_equal, numbers_in, text_around_numbers
from dist_ckpt.cli.listing import facts
from dist_ckpt.cli.output import count_text, metrics_text, say, say_json, section, table

if TYPE_CHECKING:
    from dist_ckpt.sources.checkpoint import Checkpoint

_MOST_RANKS_LISTED = 8


def inspect(
    location: options.Location,
    step: options.Step = "latest",
    only: options.Only = None,
    show_all: options.ShowAll = False,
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
        _print(found, show_all)


def _print(found: dict[str, Any], show_all: bool) -> None:
    head = [
        ("Checkpoint", found["location"]),
        ("Step", found["step"]),
        ("Saved", f"{found['created']} by {count_text(found['world_size'], 'rank')}"),
        ("Size", filesize.decimal(found["bytes"])),
        ("Metrics", metrics_text(found["metrics"]) or "none"),
        ("Run id", found["run_id"]),
    ]
    say(*table(head))
    section("Objects", fold_equal([_object_row(one) for one in found["objects"]], show_all=show_all), right=[2])
    named = [(one["name"], one) for one in found["tensors"]]
    tensors = Folder(_tensor_kinds, _tensor_cells).rows(named, show_all=show_all)
    note = f" ({len(named):,}, folded; --all lists each)" if len(tensors) < len(named) else ""
    section(f"Tensors{note}", tensors, right=[3])
    tied = [(name, (name, other)) for name, other in found["tied"].items()]
    section("Tied tensors", Folder(_tie_kinds, _tie_cells).rows(tied, show_all=show_all))
    section("Sizes by rank", _rank_rows(found["ranks"], show_all), right=[0, 1])
    section("Data position", [(name, metrics_text(position)) for name, position in found["data"].items()])
    section("Config", [(name, json.dumps(one, ensure_ascii=False)) for name, one in (found["config"] or {}).items()])
    section("Provenance", _provenance_rows(found["provenance"]))


def _object_row(one: dict[str, Any]) -> tuple[str, ...]:
    kind = one["kind"] + (f" ({one['type']})" if one["type"] else "") + (", per rank" if one["per_rank"] else "")
    return one["name"], kind, filesize.decimal(one["bytes"])


def _tensor_kinds(tensors: list[dict[str, Any]]) -> list[Hashable]:
    """Replicas take turns to write, which is no difference. Ranks count where they hold stretches of layers."""
    forms = [
        (one.get("subclass"), one["dtype"], str(one["shape"]), one["bytes"], _cut_text(one), _count_ranks(one))
        for one in tensors
    ]
    ranks = [_ranks_text(one) for one in tensors]
    by_form = defaultdict(list)
    for form, text in zip(forms, ranks, strict=True):
        by_form[form].append(text)
    in_turns = {form for form, texts in by_form.items() if not _is_in_stretches(texts)}
    return [
        (form, None if form in in_turns and not one["per_rank"] else text)
        for one, form, text in zip(tensors, forms, ranks, strict=True)
    ]


def _is_in_stretches(ranks: list[str]) -> bool:
    """As in a pipeline, or with one odd layer in the middle."""
    return len(list(itertools.groupby(ranks))) <= min(len(set(ranks)) + 1, len(ranks) / 2)


def _tensor_cells(tensors: list[dict[str, Any]]) -> Row:
    one, ranks = tensors[0], set(map(_ranks_text, tensors))
    size = (
        filesize.decimal(one["bytes"]) if len(tensors) == 1 else f"{len(tensors):,} x {filesize.decimal(one['bytes'])}"
    )
    layout = _cut_text(one) + (ranks.pop() if len(ranks) == 1 else " on varying ranks")
    return one.get("subclass", one["dtype"]), str(one["shape"]), size, layout


def _cut_text(tensor: dict[str, Any]) -> str:
    if tensor["per_rank"]:
        return "per rank"
    if not tensor["ranks"]:
        return "empty"
    return "whole" if set(tensor["chunks"]) <= {1} else f"{'x'.join(map(str, tensor['chunks']))} chunks"


def _ranks_text(tensor: dict[str, Any]) -> str:
    ranks = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in tensor["ranks"])
    if tensor["per_rank"]:
        return f": {ranks}"
    return ranks and f" on {'rank' if _count_ranks(tensor) == 1 else 'ranks'} {ranks}"


def _count_ranks(tensor: dict[str, Any]) -> int:
    return sum(last - first + 1 for first, last in tensor["ranks"])


def _tie_kinds(ties: list[tuple[str, str]]) -> list[Hashable]:
    """Ties share a row if they lead to one tensor, or each to the tensor with its own numbers."""
    return [text_around_numbers(other) if numbers_in(name) == numbers_in(other) else other for name, other in ties]


def _tie_cells(ties: list[tuple[str, str]]) -> Row:
    others = fold_equal([(other,) for other in dict.fromkeys(other for _, other in ties)])
    return "is", " ".join(row[0].strip() for row in others)


def _rank_rows(ranks: list[dict[str, Any]], show_all: bool) -> list[Row]:
    def cells(one: dict[str, Any]) -> Row:
        return str(one["rank"]), filesize.decimal(one["bytes"]), count_text(one["files"], "file")

    if show_all or len(ranks) <= _MOST_RANKS_LISTED:
        return [cells(one) for one in ranks]
    by_size = sorted(ranks, key=lambda one: one["bytes"])
    chosen = {"smallest": by_size[0], "median": by_size[len(ranks) // 2], "largest": by_size[-1]}
    return [(*cells(one), f"the {label} of {len(ranks):,}") for label, one in chosen.items()]


def _provenance_rows(provenance: dict[str, Any]) -> list[tuple[str, str]]:
    rows = list(provenance["versions"].items())
    if provenance["git_commit"]:
        rows.append(("git commit", provenance["git_commit"] + (" with changes" if provenance["git_dirty"] else "")))
    if command := provenance["command"]:
        rows += [("command", shlex.join(command["arguments"])), ("started in", command["folder"])]
    return rows
