"""Which checkpoint "latest", "best" or a step means. Nothing here touches storage."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from dist_ckpt.errors import CheckpointNotFoundError, UsageError, require_int, some
from dist_ckpt.format.manifest import BestRule, Lineage, Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.entry import Entry

Which = str | int  # "latest", "best" or a step
ALL = "all"  # asks `Run.view` to read every manifest


def parse_which(which: object) -> Which:
    if isinstance(which, str):
        if which not in ("latest", "best"):
            raise UsageError(f'Restore "latest", "best" or a step as an integer, not {which!r}.')
        return which
    return require_int("The step", which, 0)


@dataclass(frozen=True)
class Line:
    """A checkpoint and all that it descends from."""

    lineage: Lineage = ()

    @staticmethod
    def through(head: CheckpointId, lineage: Lineage) -> Line:
        return Line((*lineage, (head.generation, head.attempt)))

    @staticmethod
    def of(summary: Summary | None) -> Line:
        return Line.through(summary.id, summary.lineage) if summary else Line()

    def __contains__(self, found: CheckpointId) -> bool:
        return any(found.generation == generation and found.attempt <= last for generation, last in self.lineage)


def line_of(commits: Iterable[Entry]) -> Line:
    """The line of the first of these commits, which come newest first."""
    unplaced: Lineage = ()
    for entry in commits:
        known = entry.summary.lineage if entry.summary else entry.claimed_lineage
        if known is not None:
            return Line.through(entry.id, known + unplaced)
        unplaced += ((entry.id.generation, entry.id.attempt),)
    return Line(unplaced)


def rank_by_metric(summaries: Iterable[Summary], rule: BestRule) -> list[Summary]:
    """Best first, and the earlier of two equals. Of the saves of one step, the last with a usable metric counts."""
    by_step = {}
    for summary in sorted(summaries, key=lambda summary: summary.id):
        loss = rule.loss(summary.metrics.get(rule.metric))
        if loss is not None:
            by_step[summary.step] = (loss, summary.id, summary)
    return [summary for _, _, summary in sorted(by_step.values(), key=lambda item: item[:2])]


class RunView:
    """A listing of a run, newest first: `ids` are its folders, and `entries` those whose manifests were read."""

    def __init__(self, url: str, ids: list[CheckpointId], entries: list[Entry]) -> None:
        self.url, self.ids, self.entries = url, ids, entries
        self.commits = [entry for entry in entries if entry.committed]
        self.head = next((entry.summary for entry in entries if entry.summary), None)  # the newest that can be read
        self.line = line_of(self.commits)
        self.is_one_checkpoint = False

    @staticmethod
    def of_one(entry: Entry) -> RunView:
        view = RunView(entry.folder.url, [entry.id], [entry])
        view.is_one_checkpoint = True
        return view

    def with_backup(self, backup: RunView) -> RunView:
        """A checkpoint that is in both places comes twice, and the run's copy first."""
        if self.head and backup.head and self.head.run_id != backup.head.run_id:
            raise UsageError(
                f"{self.url} and {backup.url} hold two different runs, which must not be mixed. "
                "Give each run a backup location of its own."
            )
        entries = sorted([*self.entries, *backup.entries], key=lambda entry: entry.id, reverse=True)
        return RunView(self.url, sorted({*self.ids, *backup.ids}, reverse=True), entries)

    def candidates(self, which: Which) -> list[Entry]:
        """What to try, in order. Only "latest" offers more than the copies of one checkpoint."""
        if self.is_one_checkpoint and isinstance(which, int) and which != self.ids[0].step:
            raise CheckpointNotFoundError(f"{self.url} is step {self.ids[0].step}, not step {which}.")
        if which == "latest" or self.is_one_checkpoint or not self.commits:
            return [entry for entry in self.commits if entry.id in self.line]
        chosen = self._at_step(which) if isinstance(which, int) else self._best()
        return [entry for entry in self.commits if entry.id == chosen]

    def _at_step(self, step: int) -> CheckpointId:
        found = [entry.id for entry in self.commits if entry.id.step == step]
        if not found:
            unfinished = {entry.id for entry in self.entries} - {entry.id for entry in self.commits}
            steps = dict.fromkeys(one.step for one in self.ids if one not in unfinished)
            raise CheckpointNotFoundError(f"{self.url} has no checkpoint of step {step}. It has: {some(steps, 20)}.")
        return max(found, key=lambda one: (one in self.line, one))

    def _best(self) -> CheckpointId:
        entries = [entry for entry in self.commits if entry.id in self.line]
        sound = {entry.id: entry.summary for entry in entries if entry.summary}
        latest = sound[max(sound)] if sound else None
        rule = latest.best_rule if latest else None
        ranked = rank_by_metric(sound.values(), rule) if rule else []
        # An unreadable manifest may be the best, unless a later one records the very value that was found.
        confirmed = latest and rule and ranked and ranked[0].metrics[rule.metric] == latest.best_value
        for entry in entries:
            if entry.error and entry.id not in sound and not (confirmed and entry.id < max(sound)):
                raise type(entry.error)(f"Cannot tell which is best: {entry.error} Restore a step by its number.")
        if rule is None:
            raise CheckpointNotFoundError(f"{self.url} was saved without best=, so it has no best checkpoint.")
        if not ranked:
            raise CheckpointNotFoundError(f"No checkpoint in {self.url} has a finite {rule.metric!r} metric.")
        return ranked[0].id
