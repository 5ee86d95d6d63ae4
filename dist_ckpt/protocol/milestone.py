"""The order of a milestone: work that is done once for a step, across restarts, with each rank taking a slice."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from dist_ckpt.format.tree import Tree
from dist_ckpt.protocol.coordinator import Coordinator
from dist_ckpt.protocol.group import Group, require_same
from dist_ckpt.run.milestones import Record, check_name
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

    def run(self, group: Group, coordinator: Coordinator) -> Outcome:
        group.decide(require_same("ask for the same milestone"), self._describe)
        if earlier := group.on_leader(self._find, coordinator):
            return earlier
        slices = group.gather(self.work.do, self.name, group.rank, group.size)
        return group.on_leader(self._commit, coordinator, slices)

    def _describe(self) -> str:
        check_name("A milestone's name", self.name)
        flatten_config(self.provenance, "provenance")
        return f"{self.name!r} with {self.work.count()} items"

    def _find(self, coordinator: Coordinator) -> Outcome | None:
        found = coordinator.find_milestone(self.name, self.step)
        return Outcome.of(*found, reused=True) if found else None

    def _commit(self, coordinator: Coordinator, slices: list[list[Tree]]) -> Outcome:
        results = [slices[index % len(slices)][index // len(slices)] for index in range(self.work.count())]
        files, provenance = self.work.make_files(results), flatten_config(self.provenance, "provenance")
        return Outcome.of(*coordinator.commit_milestone(self.name, self.step, results, files, provenance), reused=False)
