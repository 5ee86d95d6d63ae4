"""Which checkpoint "latest", "best" or a step means. Nothing here touches storage."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

from dist_ckpt.errors import CheckpointNotFoundError, UsageError, require_int, some
from dist_ckpt.format.manifest import BestRule, Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.entry import Entry
from dist_ckpt.run.line import Line

Which = str | int  # "latest", "best" or a step
ALL = "all"  # asks `Run.view` to read every manifest


def parse_which(which: object) -> Which:
    if isinstance(which, str):
        if which not in ("latest", "best"):
            raise UsageError(f'Restore "latest", "best" or a step as an integer, not {which!r}.')
        return which
    return require_int("The step", which, 0)


def rank_by_metric(commits: Iterable[Entry], line: Line, rule: BestRule) -> list[Summary]:
    """Best first, and the earlier of two equals. Of the saves of one step, the last with a usable metric counts."""
    by_step = {}
    for entry in sorted(commits, key=lambda entry: entry.id):
        loss = rule.loss(entry.summary.metrics.get(rule.metric)) if entry.summary else None
        if entry.summary and loss is not None and line.competes(entry.id, entry.job):
            by_step[entry.id.step if line.includes(entry.id, entry.job) else entry.id] = (loss, entry.id, entry.summary)
    return [summary for _, _, summary in sorted(by_step.values(), key=lambda item: item[:2])]


class RunView:
    """A listing of a run, newest first: `ids` are its folders, and `entries` those whose manifests were read."""

    def __init__(self, url: str, ids: list[CheckpointId], entries: list[Entry]) -> None:
        self.url, self.ids, self.entries = url, ids, entries
        self.commits = [entry for entry in entries if entry.committed]
        self.head = next((entry.summary for entry in entries if entry.summary), None)  # the newest that can be read
        self.tip = next((entry for entry in self.commits if entry.job), None)  # the newest whose history is known
        self.is_one_checkpoint = False

    @staticmethod
    def of_one(entry: Entry) -> RunView:
        view = RunView(entry.folder.url, [entry.id], [entry])
        view.is_one_checkpoint = True
        return view

    @functools.cached_property
    def line(self) -> Line:
        """The history of the newest commit. One that cannot be placed is taken to continue the one before it."""
        line = self.tip.line if self.tip else Line(is_recorded=False)
        for entry in itertools.takewhile(lambda entry: entry is not self.tip, self.commits):
            last, job = line.ancestors.get(entry.id.generation, (0, ""))
            line.ancestors[entry.id.generation] = max(last, entry.id.attempt), job
        return line

    @functools.cached_property
    def current(self) -> list[Entry]:
        """The commits on that line."""
        return [entry for entry in self.commits if self.line.includes(entry.id, entry.job)]

    def joined(self, other: RunView, leader: RunView) -> RunView:
        """Two places, along the leader's line. A checkpoint that is in both comes twice, and this view's copy first."""
        entries = sorted([*self.entries, *other.entries], key=lambda entry: entry.id, reverse=True)
        view = RunView(self.url, sorted({*self.ids, *other.ids}, reverse=True), entries)
        if leader.tip is not None:
            view.head, view.tip, view.line = leader.head or view.head, leader.tip, leader.line
            for entry in view.commits:
                if not entry.job and entry.id > leader.tip.id:  # it may be the newest, and is not passed in silence
                    view.line.ancestors[entry.id.generation] = entry.id.attempt, ""
        return view

    def candidates(self, which: Which) -> list[Entry]:
        """What to try, in order. Only "latest" offers more than the copies of one checkpoint."""
        if self.is_one_checkpoint and isinstance(which, int) and which != self.ids[0].step:
            raise CheckpointNotFoundError(f"{self.url} is step {self.ids[0].step}, not step {which}.")
        if which == "latest" or self.is_one_checkpoint or not self.commits:
            return self.current
        found, job = self._at_step(which) if isinstance(which, int) else self._best()
        return [entry for entry in self.commits if entry.id == found and (entry.job in (job, "") or not job)]

    def _at_step(self, step: int) -> tuple[CheckpointId, str]:
        found = [(entry.id, entry.job) for entry in self.commits if entry.id.step == step]
        if not found:
            unfinished = {entry.id for entry in self.entries} - {entry.id for entry in self.commits}
            steps = dict.fromkeys(one.step for one in self.ids if one not in unfinished)
            raise CheckpointNotFoundError(f"{self.url} has no checkpoint of step {step}. It has: {some(steps, 20)}.")
        return max(found, key=lambda one: (self.line.includes(*one), one))

    def _best(self) -> tuple[CheckpointId, str]:
        entries = [entry for entry in self.commits if self.line.competes(entry.id, entry.job)]
        sound = {entry.id for entry in entries if entry.summary}
        latest = next((entry.summary for entry in self.current if entry.summary), None)
        rule = latest.best_rule if latest else None
        ranked = rank_by_metric(entries, self.line, rule) if rule else []
        # An unreadable manifest may be the best, unless a later one records the very value that was found.
        confirmed = latest and rule and ranked and ranked[0].metrics[rule.metric] == latest.best_value
        for entry in entries:
            if entry.error and entry.id not in sound and not (confirmed and entry.id < max(sound)):
                raise type(entry.error)(f"Cannot tell which is best: {entry.error} Restore a step by its number.")
        if rule is None or latest is None:
            raise CheckpointNotFoundError(f"{self.url} was saved without best=, so it has no best checkpoint.")
        recorded = CheckpointId.parse(latest.best_folder or "")
        if recorded and recorded not in sound and not confirmed:
            here = f" The best here is step {ranked[0].step}." if ranked else ""
            raise CheckpointNotFoundError(
                f"The best checkpoint is step {recorded.step} ({rule.metric} {latest.best_value}), which is not in "
                f"{self.url}. Look in the run's other place, or give a step.{here}"
            )
        if not ranked:
            raise CheckpointNotFoundError(f"No checkpoint in {self.url} has a finite {rule.metric!r} metric.")
        return ranked[0].id, ranked[0].job
