"""Which checkpoints on the nodes belong to a run's present history. Only the claims in its location decide that."""

from __future__ import annotations

from typing import NamedTuple

from dist_ckpt.events import log
from dist_ckpt.format.claim import Claim, read_claim
from dist_ckpt.format.manifest import Stretch, Summary, job_tag
from dist_ckpt.format.names import CheckpointId, generation_path
from dist_ckpt.run.generations import newest_claimed
from dist_ckpt.run.handoff import is_same_location
from dist_ckpt.run.line import Line
from dist_ckpt.run.view import RunView
from dist_ckpt.storage import Store


class LocalHistory(NamedTuple):
    """The newest claim. What counts is its own job's local checkpoints, and those that its job went on from."""

    generation: int
    claim: Claim
    is_here: bool  # false if the run has been copied or moved since, for the original may have gone on

    @staticmethod
    def read(run: Store) -> LocalHistory | None:
        generation = newest_claimed(run)
        claim = read_claim(run, generation) if generation else None
        if claim is None:
            if generation:
                path = run.url_of(generation_path(generation))
                log.warning("%s is damaged, so any checkpoints that its job saved on its nodes are not used.", path)
            return None
        return LocalHistory(generation, claim, bool(claim.local and is_same_location(run.url, claim.local.location)))

    def job_of(self, found: CheckpointId) -> str | None:
        """The tag of the job that must have saved this checkpoint. None if it does not count, whoever did."""
        if not (self.is_here and self.claim.local):
            return None
        if found.generation == self.generation:
            return job_tag(self.claim.job_id)
        stretches = self.claim.local.after
        return next(
            (job for number, last, job in stretches if number == found.generation and found.attempt <= last), None
        )


def agrees_with(local: Summary, view: RunView) -> bool:
    """Whether the location's newest checkpoint descends from this one, or this one was made in knowledge of it."""
    tip = view.tip
    return tip is None or view.line.includes(local.id, local.job) or Line.of(local).has_seen(tip.id, tip.job)


def base_of(local: Summary, view: RunView) -> Summary | None:
    """The newest checkpoint in the view that a local one descends from."""
    line = Line.of(local)
    return next((one.summary for one in view.commits if one.summary and line.includes(one.id, one.job)), None)


class LocalLine:
    """The local checkpoints that a job's live state descends from, for its next claim to name."""

    def __init__(self) -> None:
        self.newest: Summary | None = None  # that was committed or restored
        self._begun: Summary | None = None  # it may be whole on the nodes before the job hears of that

    def restart(self, restored: Summary | None) -> None:
        self.newest, self._begun = restored, None

    def begun(self, summary: Summary) -> None:
        self._begun = summary

    def committed(self, summary: Summary) -> None:
        self.newest = summary

    def record(self) -> tuple[Stretch, ...]:
        known = {one.generation: one for one in (self.newest, self._begun) if one}
        return tuple((one.generation, one.attempt, one.job) for one in known.values())
