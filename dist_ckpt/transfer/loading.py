"""A restore: choose, check, read, agree, and only then apply."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dist_ckpt.engine.ranks import Ranks, by_rank
from dist_ckpt.dcp.reader import Action, Read, read_tensors
from dist_ckpt.engine.staging import Staging
from dist_ckpt.engine.transfer import Transfer
from dist_ckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    PartialRestoreError,
    StateMismatchError,
    UsageError,
    some,
)
from dist_ckpt.events import Event, Reporter
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.format.manifest import Metric, Summary
from dist_ckpt.format.names import GLOBAL_RNG, is_under
from dist_ckpt.run.provenance import config_changes
from dist_ckpt.run.search import Search
from dist_ckpt.state import rng
from dist_ckpt.state.adapter import Apply
from dist_ckpt.state.live import LiveState, apply_all, describe_names, unused_names
from dist_ckpt.state.source import Source
from dist_ckpt.storage import Store


@dataclass(frozen=True)
class Restored:
    """What a restore did. `reseeded`, `borrowed`, `reset` and `cast` speak of this rank; the rest of all ranks."""

    step: int
    saved_world_size: int
    metrics: dict[str, Metric]
    location: str
    skipped: list[Event]  # damaged checkpoints that were passed over
    reseeded: list[str]  # random streams that are new
    borrowed: dict[str, int]  # state that was taken from another rank, and from which
    reset: list[str]  # PerRank state that was left as it was built
    cast: list[str]
    missing: list[str]  # in the state and not in the checkpoint
    extra: list[str]  # in the checkpoint and not in the state
    config_changes: dict[str, tuple[Any, Any]]  # saved and present value


@dataclass(frozen=True)
class Options:
    only: tuple[str, ...] | None
    rng: bool
    allow_cast: bool
    allow_missing: bool
    allow_extra: bool
    strict_config: bool
    read_back: bool
    low_memory: bool | None


class _Names(NamedTuple):
    """How a checkpoint fits one rank, or all."""

    problems: list[str]
    missing: set[str]
    extra: set[str]
    borrowed: set[str]
    config_changes: dict[str, tuple[Any, Any]]
    unclaimed: frozenset[str] = frozenset()  # extra in this rank's own state, whatever other ranks use


class Restore:
    """`stores` are those in which `search`, which is made on rank zero only, may find a checkpoint."""

    def __init__(
        self,
        ranks: Ranks,
        state: Mapping[str, Any],
        stores: Sequence[Store],
        options: Options,
        staging: Staging,
        config: Callable[[], dict[str, Any] | None],
        report: Reporter,
    ) -> None:
        self._ranks, self._state, self._stores, self._options = ranks, state, stores, options
        self._staging, self._config, self._report = staging, config, report
        self.summary: Summary | None = None
        self.is_whole = False  # whether every object of the checkpoint was asked for
        self.has_touched = False
        self._borrowed: set[str] = set()

    def run(self, request: str, make_search: Callable[[], Search]) -> Restored | None:
        """`request` describes what was asked for, which must be the same on all ranks."""
        ranks, started = self._ranks, time.monotonic()
        peers = ranks.agree(lambda: (f"{request}, {self._options}", self._look()), _compare_requests)
        search = functools.cache(make_search)
        damage: CorruptCheckpointError | None = None

        def choose() -> tuple[tuple[int, str, bytes] | None, list[Event]]:
            if damage is not None:
                search().reject(damage)
            checkpoint = search().next()
            offer = (*self._locate(checkpoint.folder), checkpoint.manifest_bytes) if checkpoint else None
            return offer, search().skipped

        reported = 0
        while True:
            offer, skipped = ranks.lead(choose)
            for event in skipped[reported:]:
                self._report(event)
            reported = len(skipped)
            if offer is None:
                return None
            try:
                source, names, transfer, steps = self._check_and_read(offer, peers)
            except CorruptCheckpointError as error:
                damage = error.with_traceback(None)
            else:
                break
        self._apply(source, transfer, steps)
        return self._result(source, names, list(skipped), transfer.bytes_read, time.monotonic() - started)

    def _look(self) -> dict[str, Any]:
        return LiveState(self._state).stream_tokens(self._ranks.size)

    def _locate(self, folder: Store) -> tuple[int, str]:
        for number, store in enumerate(self._stores):
            if store.url in (folder.url, folder.parent().url):
                return number, "" if store.url == folder.url else folder.name
        raise CheckpointError(f"{folder.url} is in none of the run's stores.")

    def _check_and_read(
        self, offer: tuple[int, str, bytes], peers: dict[str, list[Any]]
    ) -> tuple[Source, _Names, Transfer, list[tuple[str, Apply]]]:
        ranks, options = self._ranks, self._options
        source: Source
        transfer: Transfer
        steps: list[tuple[str, Apply]] = []

        def check() -> _Names:
            nonlocal source
            checkpoint = Checkpoint(self._stores[offer[0]].child(offer[1]), offer[2])
            source = Source(checkpoint, ranks.rank, ranks.size, options.allow_cast)
            source.stream_peers = peers
            with rng.keep_global_rng():
                steps.extend(LiveState(self._state).prepare(source, options.only, options.rng))
            found, saved, live = source.findings, checkpoint.manifest.config, self._config()
            changes = config_changes(saved, live) if saved is not None and live is not None else {}
            unused = unused_names(checkpoint, source, options.only)
            return _Names(
                found.problems, set(found.missing), unused, set(found.borrowed), changes, frozenset(found.unclaimed)
            )

        def read() -> None:
            nonlocal transfer
            transfer = Transfer(source.checkpoint, source.findings.requests, self._staging, options.low_memory)
            # Between them, the ranks of a full restore check every receipt, header and file size.
            audited = range(ranks.rank, source.checkpoint.summary.world_size, ranks.size)
            transfer.fetch(audited if options.only is None else ())

        def build() -> None:
            with rng.keep_global_rng():
                for action in source.findings.after_read:
                    action()

        names = ranks.agree(check, lambda names: self._judge(source.checkpoint, names))
        ranks.agree(read, slow=True)
        ranks.agree(build)  # after this, and not before, every rank knows that every rank can go on
        return source, names, transfer, steps  # type: ignore[used-before-def]

    def _judge(self, checkpoint: Checkpoint, names: list[_Names]) -> _Names:
        options = self._options
        problems = list(dict.fromkeys(problem for one in names for problem in one.problems))
        problems[6:] = [f"And {len(problems) - 6} more."] if len(problems) > 6 else []
        missing = set().union(*(one.missing for one in names))
        extra = set.intersection(*(one.extra for one in names)).union(*(one.unclaimed for one in names))
        changes = names[0].config_changes
        known = [*checkpoint.contents.objects, *missing]
        if unknown := [name for name in options.only or () if not any(is_under(key, name) for key in known)]:
            raise UsageError(
                f"only= names {some(unknown)}; the checkpoint has {some(checkpoint.contents.objects, 20)}."
            )
        if missing and not options.allow_missing:
            problems.append(f"The checkpoint lacks {describe_names(missing)}; see allow_missing=True.")
        if extra and not options.allow_extra:
            hint = (
                " Add groups that were added during training before restoring."
                if any("/groups/" in k for k in extra)
                else ""
            )
            problems.append(f"The checkpoint also has {describe_names(extra)}; see only= and allow_extra=True.{hint}")
        if changes and options.strict_config:
            problems.append(_describe_changes(changes))
        if problems:
            raise StateMismatchError(f"{checkpoint.folder.url} does not fit the state. " + " ".join(problems))
        return _Names([], missing, extra, set().union(*(one.borrowed for one in names)), changes)

    def _apply(self, source: Source, transfer: Transfer, steps: list[tuple[str, Apply]]) -> None:
        self.has_touched = True
        try:
            self._ranks.agree(transfer.overwrite_live, slow=True)
            self._ranks.agree(lambda: apply_all(steps))
            if self._options.read_back:
                self._ranks.agree(lambda: self._read_back(source), slow=True)
        except CheckpointError as error:
            raise PartialRestoreError(
                f"{error} The state is now partly restored, so saves are refused until a restore succeeds."
            ) from error

    def _read_back(self, source: Source) -> None:
        """Compare what the objects now report with the stored bits."""
        asked = {request.stored.key: request.stored for request in source.findings.requests}
        reads = [
            Read(asked[key], tensor.held, Action.COMPARE)
            for key, tensor in LiveState(self._state).capture().tensors.items()
            if key in asked and not any(is_under(key, name) for name in source.findings.settled)
        ]
        if wrong := [read.stored.key for read in reads if read.stored.shape != read.held.shape]:
            raise CheckpointError(f"{some(wrong)} does not have the stored shape after the restore.")
        read_tensors(source.checkpoint, reads)

    def _result(self, source: Source, names: _Names, skipped: list[Event], size: int, seconds: float) -> Restored:
        checkpoint, found, only = source.checkpoint, source.findings, self._options.only
        self.summary = summary = checkpoint.summary
        self.is_whole = only is None or all(
            any(is_under(key, name) for name in only) for key in checkpoint.contents.objects
        )
        self._report(Event("restored", summary.step, checkpoint.folder.url, size, seconds))
        self._borrowed = names.borrowed
        return Restored(
            step=summary.step,
            saved_world_size=summary.world_size,
            metrics=summary.metrics,
            location=checkpoint.folder.url,
            skipped=skipped,
            reseeded=[key.replace(GLOBAL_RNG, "rng") for key in found.reseeded],
            borrowed=found.borrowed,
            reset=found.reset,
            cast=found.cast,
            missing=sorted(names.missing),
            extra=sorted(names.extra),
            config_changes=names.config_changes,
        )

    def warn(self, restored: Restored) -> None:
        """Last of all, since the user may have turned warnings into errors."""
        if self._ranks.rank == 0 and restored.config_changes:
            warnings.warn(_describe_changes(restored.config_changes), stacklevel=3)
        if self._ranks.rank == 0 and self._borrowed:
            warnings.warn(
                f"{some(sorted(self._borrowed))} differed between the saving ranks, and came from the lowest rank "
                "that had them. PerRank(..., on_resize=...) gives another rule.",
                stacklevel=3,
            )


def _compare_requests(looks: list[tuple[str, dict[str, Any]]]) -> dict[str, list[Any]]:
    if len({request for request, _ in looks}) > 1:
        raise UsageError(f"All ranks must restore alike: {by_rank([request for request, _ in looks])}.")
    keys = {key for _, tokens in looks for key in tokens}
    return {key: [tokens.get(key, (-1 - rank, None)) for rank, (_, tokens) in enumerate(looks)] for key in keys}


def _describe_changes(changes: Mapping[str, tuple[Any, Any]]) -> str:
    listed = "; ".join(f"{name} was {old!r} and is {new!r}" for name, (old, new) in changes.items())
    return f"The config differs from the checkpoint's: {listed}."
