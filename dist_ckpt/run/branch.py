"""A job's place in its run's history."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError, UsageError
from dist_ckpt.format.claim import read_claim
from dist_ckpt.format.manifest import BestRule, Metric, Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.line import Line
from dist_ckpt.run.run import Run
from dist_ckpt.run.view import RunView, rank_by_metric
from dist_ckpt.sources.verify import verify


class BestSoFar(NamedTuple):
    value: float
    id: CheckpointId | None


@dataclass
class Branch:
    best_rule: BestRule | None = None
    head: Summary | None = None  # the checkpoint that the live state descends from
    line: Line = field(default_factory=Line)
    best: BestSoFar | None = None
    has_restored: bool = False
    has_gone_back: bool = False  # whether it left the latest checkpoint on purpose, and has not committed since
    rollback: int | None = None  # the last `resume --step` that this run has obeyed

    def continue_from(self, summary: Summary | None, fork: str | None) -> None:
        """`fork` names a history that is begun on purpose, as by a rollback."""
        self.has_restored = True
        if summary is not None:
            self.advance(summary, self.line)
        if fork is not None:
            self.line, self.has_gone_back = self.line.forked(summary.step if summary else -1, fork), True

    def continue_from_nodes(self, local: Summary, base: Summary | None, fork: str | None) -> None:
        """The job goes on as one that had restored `base` from the location, and had trained up to `local`."""
        before, line = self.line, Line.of(local)
        ancestors = {number: rest for number, rest in line.ancestors.items() if number != local.generation}
        self.has_restored, self.head, self.best = True, None, None
        if base is not None:
            self.advance(base)
            ancestors[base.generation] = base.attempt, base.job
        self.has_gone_back = fork is not None or line.forks != Line.of(base).forks
        line = dataclasses.replace(line, ancestors=ancestors).seeing([before])
        self.line = line if fork is None else line.forked(local.step, fork)
        self.rollback = local.rollback if self.rollback is None else self.rollback

    def advance(self, summary: Summary, *left_behind: Line) -> None:
        self.head, self.line, self.has_gone_back = summary, Line.of(summary).seeing(left_behind), False
        where = CheckpointId.parse(summary.best_folder or "")
        is_alike = _same_metric(summary.best_rule, self.best_rule or summary.best_rule)
        self.best = BestSoFar(summary.best_value, where) if summary.best_value is not None and is_alike else None

    def see(self, view: RunView) -> None:
        """From now on this history supersedes the commits in the view."""
        self.line = self.line.seeing(entry.line for entry in view.commits)

    def take_over(self, run: Run) -> RunView:
        """Supersede all that is in a place whose earlier jobs have just been fenced.

        One of them may yet publish a manifest, but only in a folder that is there by now.
        """
        view = run.view()
        unseen = {entry.id for entry in view.entries if not self.line.has_seen(entry.id, entry.job)}
        unseen |= {found for found in view.ids if not self.line.has_seen(found, "")}
        entries = [run.entry(found) for found in sorted(unseen)]
        entries = [
            entry if entry.job else dataclasses.replace(entry, claim=read_claim(run.store, entry.id.generation))
            for entry in entries
        ]
        # The job before may have saved after this one's restore, and deleted the old best for a better one.
        later = [found for found in view.ids if self.head is None or found > self.head.id]
        rivals = filter(self._is_overtaken, map(run.entry, later if self.best_rule and not self.has_gone_back else ()))
        contenders = {(entry.id.generation, entry.id.attempt, entry.job) for entry in rivals}
        line = self.line.seeing(entry.line for entry in entries)
        self.line = dataclasses.replace(line, contenders=line.contenders | contenders)
        return view

    def needs_ranking(self, views: Iterable[RunView]) -> bool:
        """Whether the inherited best may be gone, or beaten by a checkpoint off this line."""
        if self.best_rule is None or (self.best is None and not self.line.contenders):
            return False
        return bool(self.line.contenders) or not any(self.best and self.best.id in view.ids for view in views)

    def rank(self, views: Iterable[RunView], *, is_complete: bool) -> None:
        """Find the best among what is there. `is_complete` says that no place is missing from the views."""
        assert self.best_rule is not None
        rule, commits = self.best_rule, [entry for view in views for entry in view.commits]
        if is_complete:
            present = {(entry.id.generation, entry.id.attempt, entry.job) for entry in commits}
            self.line = dataclasses.replace(self.line, contenders=self.line.contenders & present)
            if self.best and not any(entry.id == self.best.id or entry.error for entry in commits):
                self.best = None
        for summary in rank_by_metric(commits, self.line, rule)[:1]:
            if self.best is None or self.improves(summary.metrics):
                self.best = BestSoFar(float(summary.metrics[rule.metric]), summary.id)  # type: ignore[arg-type]

    def inherit(self, latest: Summary, url: str) -> None:
        """Leaving best= out must not delete the best, and neither may a new rule."""
        rule = latest.best_rule
        if rule and self.best_rule and not _same_metric(self.best_rule, rule):
            raise UsageError(
                f"{url} ranks its checkpoints by {rule.metric!r} ({rule.mode}), not by "
                f"{self.best_rule.metric!r} ({self.best_rule.mode}). Keep the rule, or start a new run from this "
                "one with restore(source=...)."
            )
        self.best_rule = self.best_rule or rule
        self.rollback = latest.rollback if self.rollback is None else self.rollback

    def improves(self, metrics: Mapping[str, Metric]) -> bool | None:
        """Whether these metrics beat the best so far; None if they cannot be compared."""
        rule = self.best_rule
        loss = rule.loss(metrics.get(rule.metric)) if rule else None
        if rule is None or loss is None:
            return None
        best = rule.loss(self.best.value) if self.best else None
        return best is None or loss < best

    def best_with(self, found: CheckpointId, metrics: Mapping[str, Metric]) -> BestSoFar | None:
        improves = self.improves(metrics)
        if improves and self.best_rule:
            return BestSoFar(float(metrics[self.best_rule.metric]), found)  # type: ignore[arg-type]
        if improves is False and self.best and self.best.id and self.best.id.step == found.step:
            return self.best._replace(id=None)  # this save of the same step takes its place
        return self.best

    def _is_overtaken(self, entry: Entry) -> bool:
        head = self.head
        if not entry.summary:
            return False
        # It may have resumed from an earlier step than this job, and not on purpose.
        is_sibling = head and entry.summary.run_id == head.run_id and entry.line.forks == self.line.forks
        if head and not (is_sibling or entry.line.includes(head.id, head.job)):
            return False
        try:
            return not verify(entry.open(), read_data=False)
        except (CorruptCheckpointError, MissingFileError):
            return False


def _same_metric(first: BestRule | None, second: BestRule | None) -> bool:
    return bool(first and second and (first.metric, first.mode) == (second.metric, second.mode))
