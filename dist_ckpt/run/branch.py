"""A job's place in its run's history."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dist_ckpt.errors import UsageError
from dist_ckpt.format.manifest import BestRule, Metric, Summary
from dist_ckpt.run.view import Line


@dataclass
class Branch:
    best_rule: BestRule | None = None
    head: Summary | None = None  # the checkpoint that the live state descends from
    has_restored: bool = False
    rollback: int | None = None  # the last `resume --step` that this history has obeyed

    @property
    def line(self) -> Line:
        return Line.of(self.head)

    def continue_from(self, summary: Summary | None, rollback: int | None) -> None:
        self.head, self.has_restored = summary, True
        self.rollback = summary.rollback if summary and rollback is None else rollback

    def inherit_rule(self, rule: BestRule, url: str) -> None:
        """Leaving best= out must not delete the best, and neither may a new rule."""
        if self.best_rule and not _same_metric(self.best_rule, rule):
            raise UsageError(
                f"{url} ranks its checkpoints by {rule.metric!r} ({rule.mode}), not by "
                f"{self.best_rule.metric!r} ({self.best_rule.mode}). Keep the rule, or start a new run from this "
                "one with restore(source=...)."
            )
        self.best_rule = self.best_rule or rule

    def improves(self, metrics: Mapping[str, Metric]) -> bool | None:
        """Whether these metrics beat the best so far; None if they cannot be compared."""
        rule = self.best_rule
        loss = rule.loss(metrics.get(rule.metric)) if rule else None
        if rule is None or loss is None:
            return None
        best = rule.loss(self._best_value())
        return best is None or loss < best

    def best_value_with(self, metrics: Mapping[str, Metric]) -> float | None:
        value = metrics[self.best_rule.metric] if self.best_rule and self.improves(metrics) else self._best_value()
        return None if value is None else float(value)

    def _best_value(self) -> float | None:
        return self.head.best_value if self.head and _same_metric(self.head.best_rule, self.best_rule) else None


def _same_metric(first: BestRule | None, second: BestRule | None) -> bool:
    return bool(first and second and (first.metric, first.mode) == (second.metric, second.mode))
