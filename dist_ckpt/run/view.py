"""Which checkpoint "latest", "best" or a step means, in a run and its backup."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dist_ckpt.errors import CheckpointNotFoundError, some
from dist_ckpt.format.manifest import BestRule, Lineage, Summary
from dist_ckpt.format.names import CheckpointId
from dist_ckpt.run.catalog import Catalog, Entry
from dist_ckpt.run.generations import read_claim
from dist_ckpt.threads import map_parallel


@dataclass(frozen=True)
class Line:
    """A checkpoint and all that it descends from."""

    lineage: Lineage = ()

    @staticmethod
    def through(head: CheckpointId, lineage: Lineage) -> Line:
        return Line((*lineage, (head.generation, head.attempt)))

    @staticmethod
    def of(summary: Summary) -> Line:
        return Line.through(summary.id, summary.lineage)

    def __contains__(self, found: CheckpointId) -> bool:
        return any(found.generation == generation and found.attempt <= last for generation, last in self.lineage)


def line_of(commits: Iterable[Entry]) -> Line:
    """The line of the first of these commits, which come newest first."""
    unplaced: Lineage = ()
    for entry in commits:
        known = entry.summary or read_claim(entry.folder.parent(), entry.id.generation)
        if known is not None:
            return Line.through(entry.id, known.lineage + unplaced)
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


class History:
    """One listing of a run's stores. Manifests are read as they are needed."""

    def __init__(self, catalogs: Sequence[Catalog]) -> None:
        self._url = catalogs[0].run.url
        listed = [(found, catalog) for catalog in catalogs for found in catalog.ids()]
        self._listed = sorted(listed, key=lambda item: item[0], reverse=True)  # stable: the run before its backup
        self._catalogs = catalogs
        self.ids = [found for found, _ in self._listed]
        self._absent: set[tuple[CheckpointId, Catalog]] = set()  # read, and found without a manifest

    def commits(self, step: int | None = None) -> Iterator[Entry]:
        """Newest first. A checkpoint that is in two stores comes twice."""
        entries = (self._entry(listed) for listed in self._listed if step in (None, listed[0].step))
        return (entry for entry in entries if entry.committed)

    def was_overtaken(self) -> bool:
        """Whether a folder that had no manifest may have lost it to a live job's retention since the listing.

        What was read then makes an old checkpoint, or none, look like the latest. Retention deletes only after a
        newer commit, so that commit is looked for: oldest first, and then among folders that are new.
        """
        oldest = None
        for found, catalog in sorted(self._absent, key=lambda item: item[0]):
            if not catalog.entry(found).committed:
                oldest = oldest or found
            elif oldest is not None and found > oldest:
                return True
        return oldest is not None and any(found > oldest for found in set(History(self._catalogs).ids) - set(self.ids))

    def newest_commits(self) -> list[Entry]:
        """The commits down to the first that can be read."""
        commits = []
        for entry in self.commits():
            commits.append(entry)
            if entry.summary:
                break
        return commits

    def latest_summary(self) -> Summary | None:
        return next((entry.summary for entry in self.commits() if entry.summary), None)

    def candidates(self, which: str | int) -> Iterator[Entry]:
        """What to try, in order. Only "latest" offers more than the copies of one checkpoint."""
        newest = self.newest_commits()
        if not newest:
            return
        line = line_of(newest)
        if which == "latest":
            yield from (entry for entry in self.commits() if entry.id in line)
            return
        chosen = self._at_step(which, line) if isinstance(which, int) else self._best(line)
        yield from (entry for entry in self.commits(chosen.step) if entry.id == chosen)

    def _entry(self, listed: tuple[CheckpointId, Catalog]) -> Entry:
        entry = listed[1].entry(listed[0])
        if not entry.committed:
            self._absent.add(listed)
        return entry

    def _at_step(self, step: int, line: Line) -> CheckpointId:
        found = [entry.id for entry in self.commits(step)]
        if not found:
            steps = dict.fromkeys(entry.id.step for entry in self.commits())
            raise CheckpointNotFoundError(f"{self._url} has no checkpoint of step {step}. It has: {some(steps, 20)}.")
        return max(found, key=lambda one: (one in line, one))

    def _best(self, line: Line) -> CheckpointId:
        listed = [item for item in self._listed if item[0] in line]
        entries = map_parallel(self._entry, listed, self._catalogs[0].run.readers)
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
            raise CheckpointNotFoundError(f"{self._url} was saved without best=, so it has no best checkpoint.")
        if not ranked:
            raise CheckpointNotFoundError(f"No checkpoint in {self._url} has a finite {rule.metric!r} metric.")
        return ranked[0].id
