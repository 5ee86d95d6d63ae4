"""The order of a milestone: work that is done once for a step, across restarts, with each rank taking a slice.

A milestone claims no generation, so an evaluator may make one beside a live trainer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from dist_ckpt.errors import StorageError
from dist_ckpt.events import log
from dist_ckpt.format.manifest import Summary
from dist_ckpt.format.tree import Tree
from dist_ckpt.protocol.coordinator import Coordinator
from dist_ckpt.protocol.group import Group, require_same
from dist_ckpt.run.line import Line
from dist_ckpt.run.milestones import Record, check_name, commit_milestone, find_milestone
from dist_ckpt.run.provenance import flatten_config
from dist_ckpt.storage import Store


class MilestoneWork(ABC):
    @abstractmethod
    def count(self) -> int:
        """The number of items."""

    @abstractmethod
    def do(self, name: str, rank: int, size: int) -> list[Tree]:
        """One result for every `size`-th item from `rank` on."""

    @abstractmethod
    def make_files(self, results: list[Tree]) -> dict[str, bytes]: ...


class Outcome(NamedTuple):
    results: list[Tree]
    files: dict[str, str]
    reused: bool

    @staticmethod
    def of(folder: Store, record: Record, reused: bool) -> Outcome:
        return Outcome(record.results, {file: folder.url_of(file) for file in record.files}, reused)


class MilestoneCall(NamedTuple):
    name: str
    step: int
    work: MilestoneWork
    provenance: object

    def run(self, group: Group, coordinator: Coordinator, evaluated: Summary | None) -> Outcome:
        """`evaluated` is the checkpoint of which a job has restored a part, if it has restored none in full."""
        group.decide(require_same("ask for the same milestone"), self._describe)
        if earlier := group.on_leader(self._find, coordinator, evaluated):
            return earlier
        slices = group.gather(self.work.do, self.name, group.rank, group.size)
        return group.on_leader(self._commit, coordinator, evaluated, slices)

    def _describe(self) -> str:
        check_name("A milestone's name", self.name)
        flatten_config(self.provenance, "provenance")
        return f"{self.name!r} with {self.work.count()} items"

    def _find(self, coordinator: Coordinator, evaluated: Summary | None) -> Outcome | None:
        if coordinator.lease.held is None and (evaluated is None or coordinator.run.is_one_checkpoint()):
            coordinator.require_may_write()
        line = Line.of(evaluated) if evaluated else coordinator.branch.line
        found = find_milestone(coordinator.run.store, self.name, self.step, line)
        if found is None and coordinator.backup is not None:
            try:
                found = find_milestone(coordinator.backup.store, self.name, self.step, line)
            except StorageError as error:
                log.warning("The backup could not be searched for the milestone %r. %s", self.name, error)
        return Outcome.of(*found, reused=True) if found else None

    def _commit(self, coordinator: Coordinator, evaluated: Summary | None, slices: list[list[Tree]]) -> Outcome:
        results = [slices[index % len(slices)][index // len(slices)] for index in range(self.work.count())]
        files, store = self.work.make_files(results), coordinator.run.store
        if coordinator.lease.held is not None:
            coordinator.lease.check()
        head = evaluated or coordinator.branch.head
        record = Record(
            name=self.name,
            step=self.step,
            after=head.id.folder if head else None,
            created=store.runtime.time(),
            results=results,
            files={},
            user_provenance=flatten_config(self.provenance, "provenance"),
            provenance=coordinator.provenance,
            after_job=head.job if head else "",
            fork=(Line.of(evaluated) if evaluated else coordinator.branch.line).fork_at(self.step),
        )
        return Outcome.of(commit_milestone(store, record, files), record, reused=False)
