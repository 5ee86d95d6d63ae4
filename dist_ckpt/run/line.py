"""A history: the checkpoints that one descends from, and those that it was made in knowledge of."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field

from dist_ckpt.format.manifest import Ancestry, Lineage, Stretch, Summary
from dist_ckpt.format.names import CheckpointId


@dataclass(frozen=True)
class Line:
    """A generation's number is unique in one store only, so each comes with its job. "" stands for any job."""

    ancestors: dict[int, tuple[int, str]] = field(default_factory=dict)  # by generation: the last attempt, and the job
    superseded: dict[tuple[int, str], int] = field(default_factory=dict)  # by generation and job: the last attempt
    contenders: frozenset[Stretch] = frozenset()
    forks: tuple[tuple[int, str], ...] = ()
    is_recorded: bool = True  # False if its release did not record what it had seen

    @staticmethod
    def through(head: CheckpointId, job: str, lineage: Lineage, ancestry: Ancestry | None) -> Line:
        recorded = ancestry or Ancestry()
        jobs = recorded.jobs if len(recorded.jobs) == len(lineage) else ("",) * len(lineage)
        ancestors = {generation: (last, tag) for (generation, last), tag in zip(lineage, jobs, strict=True)}
        ancestors[head.generation] = head.attempt, job
        superseded = {(generation, tag): last for generation, last, tag in recorded.superseded}
        return Line(ancestors, superseded, frozenset(recorded.contenders), recorded.forks, ancestry is not None)

    @staticmethod
    def of(summary: Summary | None) -> Line:
        if summary is None:
            return Line()
        return Line.through(summary.id, summary.job, summary.lineage, summary.ancestry)

    def record(self, generation: int | None = None) -> tuple[Lineage, Ancestry]:
        """As it is stored, for a checkpoint of `generation`."""
        ancestors = sorted((number, *rest) for number, rest in self.ancestors.items() if number != generation)
        superseded = sorted((number, last, job) for (number, job), last in self.superseded.items())
        jobs = tuple(job for _, _, job in ancestors)
        ancestry = Ancestry(jobs, tuple(superseded), tuple(sorted(self.contenders)), self.forks)
        return tuple((number, last) for number, last, _ in ancestors), ancestry

    @property
    def generations(self) -> list[int]:
        """Those that it descends from or has seen."""
        return [*self.ancestors, *(generation for generation, _ in self.superseded)]

    def includes(self, found: CheckpointId, job: str) -> bool:
        return self._includes(found.generation, found.attempt, job)

    def has_seen(self, found: CheckpointId, job: str) -> bool:
        if self.includes(found, job):
            return True
        jobs = (job, "") if job else (tag for generation, tag in self.superseded if generation == found.generation)
        return any(found.attempt <= self.superseded.get((found.generation, tag), -1) for tag in jobs)

    def competes(self, found: CheckpointId, job: str) -> bool:
        """Whether that checkpoint may be this history's best."""
        return self.includes(found, job) or (found.generation, found.attempt, job) in self.contenders

    def seeing(self, others: Iterable[Line]) -> Line:
        """This history, in knowledge of the others and of all that they have seen."""
        superseded = dict(self.superseded)
        for other in others:
            stretches = [((generation, job), last) for generation, (last, job) in other.ancestors.items()]
            for (generation, job), last in (*stretches, *other.superseded.items()):
                if not self._includes(generation, last, job):
                    superseded[generation, job] = max(last, superseded.get((generation, job), 0))
        return dataclasses.replace(self, superseded=superseded)

    def forked(self, step: int, name: str) -> Line:
        """The steps after `step` are taken anew on purpose, perhaps in another way."""
        return dataclasses.replace(self, forks=(*(fork for fork in self.forks if fork[0] < step), (step, name)))

    def fork_at(self, step: int) -> str:
        return next((name for start, name in reversed(self.forks) if start < step), "")

    def _includes(self, generation: int, attempt: int, job: str) -> bool:
        last, own = self.ancestors.get(generation, (-1, ""))
        return attempt <= last and (own == job or not own or not job)
