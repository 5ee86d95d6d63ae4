"""What to keep."""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_ckpt.errors import UsageError, require_int
from dist_ckpt.events import log
from dist_ckpt.format.manifest import BestRule
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.line import Line
from dist_ckpt.run.view import RunView, rank_by_metric


@dataclass(frozen=True)
class Best:
    """Tells a `Checkpointer` to keep the checkpoints with the best value of a metric.

    The rule is stored with the run. A checkpoint whose metric is missing, NaN or infinite is saved, but never wins.

    Args:
        metric: The name of an entry in the `metrics` that you pass when you save.
        mode: "min" if a lower value is better, or "max" if a higher one is.
        keep: How many of the best checkpoints retention keeps.
        only_on_improvement: Makes `maybe_save` skip a due step whose metric is no better than the best so far.
            With no schedule, `maybe_save` then saves at every improvement.

    Raises:
        UsageError: The metric has no name, the mode is unknown, or `keep` is below 1.

    Example:
        with Checkpointer("runs/a", state, keep_last=2, best=Best("val_loss", "min")) as ckpt:
            ckpt.restore()
            ckpt.save(step, metrics={"val_loss": val_loss})
            ckpt.restore("best")
    """

    metric: str
    mode: str = "min"
    keep: int = 1
    only_on_improvement: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise UsageError(f"Best needs the name of a metric, not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise UsageError(f'The mode of Best is "min" or "max", not {self.mode!r}.')
        require_int("Best's keep", self.keep, 1)


def rule_of(best: Best) -> BestRule:
    return BestRule(best.metric, "min" if best.mode == "min" else "max", int(best.keep))


class Keep(NamedTuple):
    """The newest `last` steps (None keeps everything), and every step that is a multiple of `every`."""

    last: int | None = None
    every: int | None = None

    @staticmethod
    def checked(last: object, every: object, prefix: str = "") -> Keep:
        if every is not None and last is None:
            log.warning("%skeep_every has no effect without %skeep_last: everything is kept.", prefix, prefix)
        return Keep(
            None if last is None else require_int(f"{prefix}keep_last", last, 1),
            None if every is None else require_int(f"{prefix}keep_every", every, 1),
        )


class Reason(enum.Enum):
    """Why a folder stays. docs/commands.md lists them."""

    LATEST = "latest"
    KEEP_LAST = "keep-last"
    KEEP_EVERY = "keep-every"
    BEST = "best"
    NO_LIMIT = "no-keep-last"
    NONE_SOUND = "none-sound"
    UNREADABLE = "unreadable"
    OTHER_RUN = "other-run"
    OTHER_HISTORY = "other-history"
    ABANDONED = "abandoned"
    DAMAGED = "damaged"
    UNFINISHED = "unfinished"
    OTHER_FILES = "other-files"
    PINNED = "pinned"
    BEING_COPIED = "being-copied"
    CHANGED = "changed"


class Ruling(NamedTuple):
    """A folder may go exactly if there is no reason for it to stay."""

    entry: Entry
    reasons: tuple[Reason, ...]


def surplus(
    view: RunView,
    keep: Keep,
    *,
    is_full: bool = False,
    damaged: Collection[CheckpointId] = (),
    seen: Line | None = None,
) -> list[Entry]:
    """The commits that the policy lets go."""
    rulings = judge_commits(view, keep, is_full=is_full, damaged=damaged, seen=seen)
    return [entry for entry, reasons in rulings if not reasons]


def judge_commits(
    view: RunView,
    keep: Keep,
    *,
    is_full: bool = False,
    damaged: Collection[CheckpointId] = (),
    seen: Line | None = None,
) -> list[Ruling]:
    """Why the policy keeps each commit. On a store that `is_full`, those that take no place do not wait."""
    sound = [entry for entry in view.commits if entry.summary and not (is_full and entry.id in damaged)]
    line = view.line
    current = [entry.summary for entry in sound if entry.summary and line.includes(entry.id, entry.job)]
    if keep.last is None or not current:
        reason = Reason.NO_LIMIT if keep.last is None else Reason.NONE_SOUND
        return [Ruling(entry, (reason,)) for entry in view.commits]
    newest_of_step = {summary.step: summary.id for summary in reversed(current)}
    recent = sorted(newest_of_step.values(), reverse=True)[: keep.last]
    kept = {Reason.LATEST: set(recent[:1]), Reason.KEEP_LAST: set(recent)}
    kept[Reason.KEEP_EVERY] = {found for step, found in newest_of_step.items() if keep.every and step % keep.every == 0}
    if rule := current[0].best_rule:
        kept[Reason.BEST] = {summary.id for summary in rank_by_metric(sound, line, rule)[: rule.keep]}

    def reasons(entry: Entry) -> tuple[Reason, ...]:
        if entry.summary is None and not entry.is_damaged:
            # A newer format, a folder that someone renamed, or a manifest that the store withholds.
            return (Reason.UNREADABLE,)
        if entry.summary is not None and entry.summary.run_id != current[0].run_id:
            return (Reason.OTHER_RUN,)
        if line.is_recorded and not line.has_seen(entry.id, entry.job):
            # It was copied here late. The history that needs the room may have left it behind.
            is_left_behind = seen and seen.has_seen(entry.id, entry.job) and not seen.competes(entry.id, entry.job)
            return () if is_full and is_left_behind and entry.id.step <= current[0].step else (Reason.OTHER_HISTORY,)
        rules = tuple(reason for reason, ids in kept.items() if entry.id in ids)
        if entry.summary is not None and line.competes(entry.id, entry.job) and rules:
            return rules
        if entry.summary is not None and line.includes(entry.id, entry.job):
            return ()
        # Abandoned and damaged checkpoints take no place, and stay until `last` good ones are newer.
        if is_full or (len(recent) == keep.last and entry.id < recent[-1]):
            return ()
        return (Reason.DAMAGED if entry.is_damaged else Reason.ABANDONED,)

    return [Ruling(entry, reasons(entry)) for entry in view.commits]


def leftovers(view: RunView, last_finished: int) -> list[Entry]:
    """The remains of saves and copies that will not be finished: those up to a generation."""
    return [entry for entry, reasons in judge_unfinished(view, last_finished) if not reasons]


def judge_unfinished(view: RunView, last_finished: int) -> list[Ruling]:
    """Why each folder that has no manifest stays."""

    def reasons(entry: Entry) -> tuple[Reason, ...]:
        if entry.is_stray:
            return (Reason.OTHER_FILES,)
        return () if entry.id.generation <= last_finished else (Reason.UNFINISHED,)

    return [Ruling(entry, reasons(entry)) for entry in view.entries if not entry.committed]
