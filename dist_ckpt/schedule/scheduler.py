"""`maybe_save`: the ranks vote at every step, and act on what they have agreed."""

from __future__ import annotations

import os
from collections.abc import Mapping

from dist_ckpt.errors import Preempted, require_int
from dist_ckpt.events import log
from dist_ckpt.protocol.group import Vote
from dist_ckpt.protocol.job import Job
from dist_ckpt.schedule.notices import CloudNotice, NoticeWatch
from dist_ckpt.schedule.policy import Decision, Policy, Votes, decide
from dist_ckpt.schedule.signals import SignalWatch

_SLOW_STEP_SECONDS = 1.0


class Scheduler:
    """An ordinary step does not wait for its vote: the next step counts it."""

    def __init__(self, job: Job, policy: Policy, notice: CloudNotice | None) -> None:
        self.policy = policy
        self._job, self._notice = job, notice
        self._signals = SignalWatch()
        self._notices: NoticeWatch | None = None
        self._anchor = job.anchor
        self._last_step: int | None = None
        self._last_call = self._last_save = self._pause_ended = job.anchor.time
        self._open_vote: Vote | None = None
        self._carried = Votes(0)
        self._has_warned = self._has_stopped = False

    def watch(self) -> None:
        self._signals.start()
        if self._notice and self._notices is None and os.environ.get("LOCAL_RANK", "0") == "0":
            self._notices = NoticeWatch(self._notice, self._job.runtime)

    def close(self) -> None:
        self._signals.stop()
        if self._notices:
            self._notices.stop()
            if self._notices.received and not self._has_stopped:  # the next watch would take it for an old one
                self._signals.hand_on()
            self._notices = None

    def maybe_save(self, step: int, metrics: object) -> bool:
        job, step = self._job, require_int("step", step, 0)
        job.require_open()
        self.watch()
        if not job.has_claimed:  # claiming is a collective, which no rank may enter alone
            job.group.vote("maybe_save", step).count()
        job.claim()
        if not self._has_advanced(step):
            self._count_open_vote()
            self._open_vote = job.group.vote("repeat", step)  # the step may have advanced on other ranks
            return False
        votes = self._vote(step, metrics)
        decision = decide(votes, self.policy)
        if decision is Decision.SAVE_AND_STOP:
            self._save_and_stop(step, metrics)
        if decision is not Decision.TRAIN_ON:
            job.in_flight.collect(is_news=Votes.UNSEEN in votes)
        if decision is Decision.SAVE_IF_BETTER and job.group.on_leader(job.coordinator.improves, metrics) is False:
            self._last_save, decision = job.runtime.monotonic(), Decision.TRAIN_ON
        if decision in (Decision.TRAIN_ON, Decision.COLLECT):
            if Votes.LOCAL_DUE in votes:
                job.save_locally(step, metrics)
            return False
        job.save_async(step, metrics)
        self._pause_ended = job.runtime.monotonic()
        return True

    def _save_and_stop(self, step: int, metrics: object) -> None:
        try:
            self._job.save_and_stop(step, metrics)
        except Preempted:
            self._has_stopped = True
            self._signals.answer()
            raise

    def _has_advanced(self, step: int) -> bool:
        if self._anchor is not self._job.anchor:  # the state was saved or restored since the last step
            self._count_open_vote()
            self._last_step, self._last_save, unsaved = self._anchor = self._job.anchor
            self._carried &= ~Votes.DUE
            if unsaved and (  # the last job died before its upload had ended, or before one was due
                _passes_multiple(self.policy.every_steps, unsaved.after_step, self._last_step or 0)
                or (self.policy.every_seconds is not None and unsaved.seconds >= self.policy.every_seconds)
            ):
                self._carried |= Votes.DUE
        if self._last_step is not None and step < self._last_step and not self._has_warned:
            self._has_warned = True
            log.warning(
                "maybe_save got step %d after step %d, and saves nothing until it is passed.", step, self._last_step
            )
        return step > (self._last_step or 0)

    def _count_open_vote(self) -> None:
        vote, self._open_vote = self._open_vote, None
        if vote is not None:
            self._carried |= Votes(vote.count())

    def _vote(self, step: int, metrics: object) -> Votes:
        """What all ranks act on at this step."""
        self._count_open_vote()
        job, policy, now = self._job, self.policy, self._job.runtime.monotonic()
        before = step - 1 if self._last_step is None else self._last_step
        is_due = Votes.DUE in self._carried or _passes_multiple(policy.every_steps, before, step)
        is_local_due = _passes_multiple(policy.local_every_steps, before, step)
        is_judge = policy.saves_each_improvement and job.group.rank == 0
        unsaved_seconds = now - max(job.anchor.time, self._pause_ended)
        said = {
            Votes.PREEMPTED: self._signals.received or (self._notices and self._notices.received),
            Votes.DUE: is_due or (policy.every_seconds is not None and now - self._last_save >= policy.every_seconds),
            Votes.LOCAL_DUE: is_local_due,
            Votes.AT_RISK: self._notices and self._notices.urges_save(unsaved_seconds),
            Votes.SLOW: now - self._last_call > _SLOW_STEP_SECONDS,
            Votes.WRITING: job.in_flight.is_writing,
            Votes.FAILED: job.in_flight.has_failed,
            Votes.UNSEEN: job.in_flight.is_unseen,
            Votes.NOT_BETTER: is_judge and not (isinstance(metrics, Mapping) and job.coordinator.improves(metrics)),
        }
        carried, self._carried = self._carried, Votes(0)
        self._last_step, self._last_call = step, now
        vote = job.group.vote("maybe_save", step, sum(flag for flag, holds in said.items() if holds))
        # While a save is in flight the vote is counted at once, so that its failure stops all ranks at one step.
        may_save = is_due or is_local_due or carried or policy.saves_each_improvement
        if not (may_save or job.in_flight.is_open or job.group.size == 1):
            self._open_vote = vote
            return Votes(0)
        agreed = Votes(vote.count()) | (carried & Votes.PREEMPTED)
        self._carried = agreed & Votes.SLOW
        return agreed


def _passes_multiple(every: int | None, before: int, step: int) -> bool:
    return every is not None and step // every > before // every
