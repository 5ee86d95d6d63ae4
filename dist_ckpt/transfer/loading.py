"""One rank's side of a restore: checking a checkpoint against the live state, reading it, and applying it."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dist_ckpt.errors import CheckpointError, StateMismatchError, UsageError, some
from dist_ckpt.events import Event, TierName, log
from dist_ckpt.format.keys import describe_keys, is_chosen, is_group_key, is_under, join_key
from dist_ckpt.format.manifest import Metric
from dist_ckpt.protocol.group import Group
from dist_ckpt.protocol.restore import Loader
from dist_ckpt.run.provenance import config_changes
from dist_ckpt.sources.foreign.checkpoint import ForeignCheckpoint
from dist_ckpt.sources.readable import Readable
from dist_ckpt.sources.renamed import Renamed
from dist_ckpt.sources.renaming import NewNames, Renaming, digest
from dist_ckpt.state import rng
from dist_ckpt.state.foreign.fitting import fit
from dist_ckpt.state.live import LiveState
from dist_ckpt.state.report import RestoreReport
from dist_ckpt.state.source import Source
from dist_ckpt.transfer import coverage
from dist_ckpt.transfer.intake import Intake
from dist_ckpt.transfer.leftovers import are_worth_freeing, free_leftovers
from dist_ckpt.transfer.read_back import read_back
from dist_ckpt.transfer.sharing import Offers, Rings, Sharing, form_rings
from dist_ckpt.transfer.snapshot import Snapshot


@dataclass(frozen=True)
class Restored:
    """What `Checkpointer.restore` did.

    `reseeded`, `borrowed`, `reset` and `cast` describe this rank. The other fields are the same on all ranks.

    Attributes:
        step: The step of the checkpoint that was loaded. For another tool's, the `step` that it holds, or 0.
        saved_world_size: The number of ranks that saved it.
        metrics: The metrics that were stored with it.
        location: Its folder, in the run, the backup or the `source`. For one on the nodes, its folder on rank 0's.
        skipped: An `Event` for each checkpoint that was passed over, because it is damaged or its nodes are gone.
        reseeded: The random generators that got a new seed, because the checkpoint has none for this rank.
        borrowed: The names of state that this rank took from another rank, each with that rank.
        reset: The `PerRank` objects that were left as they were built.
        cast: The tensors that `allow_cast` let change their dtype.
        missing: The names that the state has and the checkpoint lacks.
        extra: The names that the checkpoint has and the state lacks.
        config_changes: Each setting that differs, with its saved and its present value.
        has_checksums: False if the `source` was another tool's, so that its bytes could not be verified.
        tier: Where it came from: "location", "backup", "local" for the nodes, or "source" for another run or file.

    Example:
        restored = ckpt.restore()
        step = restored.step if restored else 0
    """

    step: int
    saved_world_size: int
    metrics: dict[str, Metric]
    location: str
    skipped: list[Event]
    reseeded: list[str]
    borrowed: dict[str, int]
    reset: list[str]
    cast: list[str]
    missing: list[str]
    extra: list[str]
    config_changes: dict[str, tuple[Any, Any]]
    has_checksums: bool = True
    tier: TierName = "location"


@dataclass(frozen=True)
class RestoreOptions:
    only: tuple[str, ...] | None
    rng: bool
    allow_cast: bool
    allow_missing: bool
    allow_extra: bool
    strict_config: bool
    read_back: bool
    low_memory: bool | None
    renaming: Renaming
    allow_grow: bool

    @staticmethod
    def of(only: str | Iterable[str] | None, rng: bool | None, *others: Any) -> RestoreOptions:
        names = [only] if isinstance(only, str) else only
        keys = None if names is None else tuple(sorted(join_key("", name) for name in names))
        return RestoreOptions(keys, keys is None if rng is None else rng, *others)


class _Findings(NamedTuple):
    report: RestoreReport
    offers: Offers


class _Verdict(NamedTuple):
    report: RestoreReport  # of all ranks
    rings: Rings


class LiveLoader(Loader):
    def __init__(
        self,
        state: Mapping[str, Any],
        options: RestoreOptions,
        config: dict[str, Any] | None,
        group: Group,
        snapshot: Snapshot,
    ) -> None:
        self._state, self._options, self._config, self._snapshot = state, options, config, snapshot
        self._group, self._rank, self._size = group, group.rank, group.size
        self.request, self.wants_all, self.reads_back = str(options), options.only is None, options.read_back
        self._intake: Intake | None = None
        self._is_applied = False
        self._only: Collection[str] | None = options.only

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """The whole restore. If it fails, its memory is free before the script hears of that."""
        earlier = sys.exc_info()[1]
        try:
            yield
        except CheckpointError as error:
            if self._drop_attempt():
                free_leftovers(error, earlier)
            raise
        else:
            if not self._is_applied and self._drop_attempt():  # all were damaged, and the job starts over
                free_leftovers()
        finally:
            self._close_intake()

    def _drop_attempt(self) -> bool:
        """Returns whether it had tensors that should not wait for the garbage collector."""
        reads = self._source.new_reads if hasattr(self, "_source") else []
        had_copies = self._intake is not None and self._intake.has_device_copies
        self._close_intake()
        for name in ("_source", "_live", "_sharing"):
            vars(self).pop(name, None)
        return had_copies or are_worth_freeing(read.shard.local for read in reads)

    def _close_intake(self) -> None:
        intake, self._intake = self._intake, None
        if intake:
            intake.close()

    def streams(self) -> dict[str, Any]:
        return LiveState(self._state).stream_tokens(self._size)

    def check(self, checkpoint: Readable, streams: dict[str, list[Any]]) -> _Findings:
        options = self._options
        if self._drop_attempt():  # at a checkpoint that turned out to be damaged
            free_leftovers()
        with rng.keep_global_rng():
            self._live = LiveState(self._state)
            self._source = source = self._open(checkpoint)
            source.stream_peers = streams
            self._live.plan(source, self._only, options.rng, add_groups=not options.allow_extra)
        report, saved, live = source.report, checkpoint.config, self._config
        report.config_changes = config_changes(saved, live) if saved is not None and live is not None else {}
        report.extra = source.unused(self._only)
        self._sharing = Sharing(source, self._group)
        return _Findings(report, self._sharing.offers())

    def _open(self, checkpoint: Readable) -> Source:
        """Shows the checkpoint under the names of the live state."""
        options, renaming, self._only = self._options, self._options.renaming, self._options.only
        names: dict[str, NewNames] = {}
        if isinstance(checkpoint, ForeignCheckpoint):
            self._only, names = fit(checkpoint, self._live, options.only, renaming, may_grow=options.allow_grow)
        elif renaming.renames or renaming.globs:
            checkpoint = Renamed(checkpoint, renaming)
            names = checkpoint.names
        source = Source(checkpoint, self._rank, self._size, options.allow_cast)
        source.renaming, source.allow_grow, report = renaming, options.allow_grow, source.report
        report.renamed = {module: digest(new) for module, new in names.items() if renaming.function}
        report.skipped_in = {module for module, new in names.items() if None in new.values()}
        report.is_altered = any(old != new for one in names.values() for old, new in one.items())
        return source

    def judge(self, findings: list[_Findings]) -> _Verdict:
        joined = self._join([one.report for one in findings])
        return _Verdict(joined, form_rings([one.offers for one in findings], self._source.checkpoint.summary.bytes))

    def _join(self, names: list[RestoreReport]) -> RestoreReport:
        checkpoint, options, joined = self._source.checkpoint, self._options, RestoreReport()
        coverage.require_same_names(names)
        problems = list(dict.fromkeys(problem for one in names for problem in one.problems))
        problems[6:] = [f"And {len(problems) - 6} more."] if len(problems) > 6 else []
        joined.missing = missing = set().union(*(one.missing for one in names))
        joined.extra = extra = set.intersection(*(one.extra for one in names)).union(*(one.unclaimed for one in names))
        joined.borrowed = {name: rank for one in names for name, rank in one.borrowed.items()}
        joined.config_changes = changes = names[0].config_changes
        joined.coverage, joined.is_altered = coverage.join_coverage(names), any(one.is_altered for one in names)
        joined.skipped_in = set().union(*(one.skipped_in for one in names))
        known = [*checkpoint.contents.objects, *missing]
        if unknown := [name for name in options.only or () if not any(is_under(key, name) for key in known)]:
            raise UsageError(
                f"only= names {some(unknown)}; the checkpoint has {some(checkpoint.contents.objects, 20)}."
            )
        problems += coverage.unmatched(checkpoint, joined)
        if missing and not options.allow_missing:
            problems.append(f"The checkpoint lacks {describe_keys(missing)}; see allow_missing=True.")
        if extra and not options.allow_extra:
            has_groups = any(map(is_group_key, extra))
            hint = " Add groups that were added during training before restoring." if has_groups else ""
            problems.append(f"The checkpoint also has {describe_keys(extra)}; see only= and allow_extra=True.{hint}")
        if changes and options.strict_config:
            problems.append(_describe_changes(changes))
        if problems:
            problems += coverage.suggestions(checkpoint, joined, has_renamed=options.renaming.renames)
            raise StateMismatchError(f"{checkpoint.url} does not fit the state. " + " ".join(problems))
        return joined

    def read(self, verdict: _Verdict) -> None:
        checkpoint, self.shares = self._source.checkpoint, bool(verdict.rings)
        self.is_altered, self._has_missing = verdict.report.is_altered, bool(verdict.report.missing)
        self._intake = Intake(self._sharing.own_part(verdict.rings), self._snapshot, self._options.low_memory)
        # Between them, the ranks of a full restore check every receipt, header and file size.
        self._intake.fetch(range(self._rank, checkpoint.summary.world_size, self._size) if self.wants_all else ())

    def share(self, is_live: bool) -> None:
        self._sharing.pass_on(self._snapshot.vacate(), live=is_live)
        if is_live:
            self._source.finish_overwriting()

    def build(self) -> None:
        with rng.keep_global_rng():
            self._source.finish_reading()
            self._live.build(self._source)

    def overwrite(self) -> None:
        assert self._intake is not None
        self._intake.overwrite_live()
        if not self.shares:
            self._source.finish_overwriting()
        self.bytes_read = self._intake.bytes_read

    def apply(self) -> None:
        self._live.apply(self._source)
        self._is_applied = True

    def read_back(self) -> None:
        read_back(self._source, LiveState(self._state).capture())

    def covers(self, checkpoint: Readable) -> bool:
        if isinstance(checkpoint, ForeignCheckpoint):  # it may have had far less than the state
            return not self._has_missing and all(is_chosen(join_key("", name), self._only) for name in self._state)
        return all(is_chosen(key, self._options.only) for key in checkpoint.contents.objects)

    def result(self, skipped: list[Event], verdict: _Verdict, tier: TierName) -> Restored:
        """Warnings come last of all, since the user may have turned them into errors."""
        checkpoint, found, differences = self._source.checkpoint, self._source.report, verdict.report
        for line in coverage.describe_partial(checkpoint.url, differences) if self._rank == 0 else ():
            log.warning("%s", line)
        if self._rank == 0 and differences.config_changes:
            warnings.warn(_describe_changes(differences.config_changes), stacklevel=3)
        if self._rank == 0 and differences.borrowed:
            warnings.warn(
                f"{some(sorted(differences.borrowed))} differed between the saving ranks, and came from the lowest "
                "rank that had them. PerRank(..., on_resize=...) gives another rule.",
                stacklevel=3,
            )
        return Restored(
            step=checkpoint.summary.step,
            saved_world_size=checkpoint.saved_world_size,
            metrics=checkpoint.summary.metrics,
            location=checkpoint.url,
            skipped=skipped,
            reseeded=found.reseeded,
            borrowed=found.borrowed,
            reset=found.reset,
            cast=found.cast,
            missing=sorted(differences.missing),
            extra=sorted(differences.extra),
            config_changes=differences.config_changes,
            has_checksums=checkpoint.has_checksums,
            tier=tier,
        )


def _describe_changes(changes: Mapping[str, tuple[Any, Any]]) -> str:
    listed = "; ".join(f"{name} was {old!r} and is {new!r}" for name, (old, new) in changes.items())
    return f"The config differs from the checkpoint's: {listed}."
