"""Generations: each job that writes to a run claims the next number, which fences the jobs before it."""

from __future__ import annotations

from dist_ckpt.errors import FencedError
from dist_ckpt.events import log
from dist_ckpt.format.claim import Claim, read_claim
from dist_ckpt.format.document import seal
from dist_ckpt.format.names import generation_path
from dist_ckpt.run.run import Run


class Lease:
    """One job's right to write to a run. Until it is taken, `generation` is the highest that the job has seen."""

    def __init__(self, run: Run) -> None:
        self.job_id = run.runtime.token(16)
        self.generation = 0
        self.claim: Claim | None = None
        self._run = run
        self._unconfirmed: Claim | None = None  # a claim that failed, and may have been written all the same
        self._is_guarded = True  # whether the store keeps a rival from overwriting the claim

    def take(self, claim: Claim) -> None:
        run, store = self._run, self._run.store
        if self._unconfirmed not in (None, claim) and read_claim(store, self.generation + 1) == self._unconfirmed:
            self.generation += 1
        self._unconfirmed = claim
        generation = self.generation + 1
        path, data = generation_path(generation), seal(claim)
        # Looking first narrows the race to a moment on a store that would let the create through.
        is_taken = run.highest_generation() >= generation and read_claim(store, generation) != claim
        if is_taken or not store.create(path, data):
            raise _fenced(run, generation)
        check_fence(run, generation)
        self._is_guarded = store.honours_create(path, data)
        self.claim, self._unconfirmed, self.generation = claim, None, generation
        if not self._is_guarded:
            log.warning(
                "%s ignores create-if-absent, so two jobs that start at the same moment may both write to this run "
                "and damage each other's checkpoints. Make sure that only one does.",
                run.url,
            )

    def check(self) -> None:
        """Raise `FencedError` if another job has taken over."""
        check_fence(self._run, self.generation)
        self.check_owner(self._run)

    def check_owner(self, run: Run) -> None:
        claim = None if self._is_guarded else read_claim(run.store, self.generation)
        if claim is not None and claim.job_id != self.job_id:
            raise _fenced(run, self.generation)


def check_fence(run: Run, generation: int) -> None:
    highest = run.highest_generation()
    if highest > generation:
        raise _fenced(run, highest)


def _fenced(run: Run, generation: int) -> FencedError:
    return FencedError(
        f"Another job has taken over {run.url} (generation {generation}), so this one may no longer save. "
        "Let it exit; a restart would resume from the other job's checkpoints."
    )
