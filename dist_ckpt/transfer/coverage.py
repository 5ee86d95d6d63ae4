"""How much of each module a restore fills, over all ranks, and what would make it fill more."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from dist_ckpt.errors import UsageError, some
from dist_ckpt.format.keys import split_key
from dist_ckpt.sources.contents import module_entries
from dist_ckpt.sources.readable import Readable
from dist_ckpt.sources.renaming import suggest_rename
from dist_ckpt.state.report import Coverage, RestoreReport


def join_coverage(reports: Sequence[RestoreReport]) -> dict[str, Coverage]:
    """Ranks with the same entries count once, and pipeline stages add up."""
    stages: dict[str, dict[int, Coverage]] = {}
    for report in reports:
        for module, one in report.coverage.items():
            stages.setdefault(module, {})[one.names] = one
    return {module: Coverage(*map(sum, zip(*ones.values(), strict=True))) for module, ones in stages.items()}


def require_same_names(reports: Sequence[RestoreReport]) -> None:
    first: dict[str, tuple[int, str]] = {}
    for rank, report in enumerate(reports):
        for module, digest in report.renamed.items():
            other, expected = first.setdefault(module, (rank, digest))
            if digest != expected:
                raise UsageError(f"All ranks must rename alike, and ranks {other} and {rank} differ for {module}.")


def unmatched(checkpoint: Readable, report: RestoreReport) -> Iterator[str]:
    """A problem for each module that would stay as it was built, although the checkpoint has tensors for it."""
    is_any_loaded = any(one.loaded for one in report.coverage.values())
    for module, one in report.coverage.items():
        if one.loaded:
            continue
        if names := module_entries(checkpoint, module):
            yield f"None of the checkpoint's tensors for {module} matches, so nothing would load: {some(names, 3)}."
        elif module in report.skipped_in and not is_any_loaded:
            yield f"skip= leaves out every tensor of {module}, so nothing would load."


def suggestions(checkpoint: Readable, report: RestoreReport, *, has_renamed: bool) -> Iterator[str]:
    for module in report.coverage:
        missing, extra = (_names_in(module, keys) for keys in (report.missing, report.extra))
        if missing and extra:
            stored = list(module_entries(checkpoint, module))
            if rename := suggest_rename(stored, (set(stored) - extra) | missing):
                after = ", after the renaming that you gave" if has_renamed else ""
                yield f"More names of {module} would match with rename={rename}{after}."


def describe_partial(url: str, report: RestoreReport) -> Iterator[str]:
    for module, one in report.coverage.items():
        extra = len(_names_in(module, report.extra))
        if one.loaded < one.tensors or one.grown or extra:
            share = 100 * one.loaded_elements // one.elements if one.elements else 100
            yield (
                f"Loaded {one.loaded} of the {one.tensors} tensors of {module} ({share}% of its values) from {url}."
                + f" {one.grown} of them have grown, and were filled in part." * bool(one.grown)
                + " The rest stays as it was built." * (one.loaded < one.tensors or bool(one.grown))
                + f" The checkpoint has {extra} more, which were left out." * bool(extra)
            )


def _names_in(module: str, keys: Collection[str]) -> set[str]:
    return {name for parent, name in map(split_key, keys) if parent == module}
