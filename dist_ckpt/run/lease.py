"""One job's right to write to a run and its backup."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from dist_ckpt.errors import FencedError, StorageError
from dist_ckpt.events import log
from dist_ckpt.format.claim import Claim, read_claim
from dist_ckpt.format.document import seal
from dist_ckpt.format.manifest import job_tag
from dist_ckpt.format.names import CheckpointId, generation_path
from dist_ckpt.run.branch import Branch
from dist_ckpt.run.generations import check_fence, fenced, highest_generation, raise_fence, stake
from dist_ckpt.run.places import require_two_places
from dist_ckpt.storage import Store
from dist_ckpt.storage.local import LocalStore

_BACKUP_FENCE_SECONDS = 2.0  # the most that a backup may hold up a commit
_BACKUP_REST_SECONDS = 30.0  # after it did not answer


class Held(NamedTuple):
    generation: int
    claim: Claim


class Lease:
    """A generation is registered once the backup has its claim too. The backup's thread may see to that later."""

    def __init__(self, run: Store, backup: Store | None, branch: Branch) -> None:
        self.job_id = run.runtime.token(16)
        self.held: Held | None = None
        self.needs_renewal = False  # the backup had this generation's number, or a higher one, before it could be seen
        self._run, self._backup, self._branch = run, backup, branch
        self._noted: dict[Store, int] = {}  # the highest generation that each place had when it was first seen
        self._tried: set[int] = set()  # claims that failed may have been written all the same
        self._registered: int | None = None
        self._is_guarded = True  # whether the store keeps a rival from overwriting the claim
        self._lost_backup: FencedError | None = None
        self._backup_rests_until = 0.0

    @property
    def generation(self) -> int:
        """The one that it holds, or else the one that it would take."""
        return self.held.generation if self.held else self._next()

    @property
    def is_registered(self) -> bool:
        return self.held is not None and self.held.generation == self._registered

    def note(self, place: Store) -> None:
        """Raise `FencedError` if another job has claimed a generation there since the first look."""
        highest = highest_generation(place)
        if highest > self._noted.setdefault(place, highest) and self._is_rival(place, highest):
            raise fenced(place, highest)

    def take(self, claim: Claim, make_room: Callable[[int], object]) -> None:
        """Claim the next generation in the run. `make_room` is called with its number if the store is full."""
        run = self._run
        self.note(run)
        self.held, generation = None, self._next()
        self._tried.add(generation)
        try:
            is_ours = stake(run, generation, claim)
        except StorageError as error:
            if not error.is_full:
                raise
            raise_fence(run, generation)
            make_room(generation)
            is_ours = stake(run, generation, claim)
        if not is_ours:
            raise fenced(run, generation)
        self.note(run)
        self._is_guarded = run.honours_create(generation_path(generation), seal(claim))
        self.held, self.needs_renewal = Held(generation, claim), False
        if not self._is_guarded:
            log.warning(
                "%s ignores create-if-absent, so two jobs that start at the same moment may both write to this run "
                "and damage each other's checkpoints. Make sure that only one does.%s",
                run.url,
                f" Its filesystem has no hard links. {run.advice()}" if isinstance(run, LocalStore) else "",
            )

    def join_earlier_run(self) -> None:
        """Two first jobs may overlap so that neither saw the other's claim in time. They still make one run."""
        assert self.held is not None
        generation, claim = self.held
        if generation > 1 and (earlier := read_claim(self._run, generation - 1)):
            self.held = Held(generation, msgspec.structs.replace(claim, run_id=earlier.run_id))

    def register(self) -> None:
        """Claim the held generation in the backup too. The caller has checked that it may supersede what is there."""
        held, backup = self.held, self._backup
        assert backup is not None
        if held is None or self.needs_renewal:
            return
        require_two_places(self._run, backup)
        try:
            was_seen = backup in self._noted
            self.note(backup)
            if not was_seen and self._noted[backup] >= held.generation and self._is_rival(backup, self._noted[backup]):
                self.needs_renewal = True
            elif stake(backup, *held):
                self.note(backup)
                self._registered = held.generation
            else:
                raise fenced(backup, held.generation)
        except FencedError as error:
            self._lost_backup = error
            raise

    def check(self, run: Store | None = None) -> None:
        """Raise `FencedError` if another job has taken over either place. `run` may have a shorter deadline."""
        run, backup = run or self._run, self._backup
        assert self.held is not None
        check_fence(run, self.held.generation)
        claim = None if self._is_guarded else read_claim(run, self.held.generation)
        if claim is not None and claim.job_id != self.job_id:
            raise fenced(run, self.held.generation)
        if self._lost_backup is not None:
            raise self._lost_backup
        if backup is not None and self.is_registered and run.runtime.monotonic() >= self._backup_rests_until:
            try:
                check_fence(backup.with_deadline(_BACKUP_FENCE_SECONDS), self.held.generation)
            except StorageError:  # a backup never stops a save
                self._backup_rests_until = run.runtime.monotonic() + _BACKUP_REST_SECONDS

    def _is_rival(self, place: Store, generation: int) -> bool:
        """The backup may since have been given a claim that the run had all along."""
        claim = read_claim(place, generation)
        if generation in self._tried:
            return claim is not None and claim.job_id != self.job_id
        if place is self._run or generation > self._noted[self._run]:
            return True
        original = read_claim(self._run, generation)
        if claim is not None and original is None:  # the run may have been copied without its claims
            return not self._branch.line.has_seen(CheckpointId(generation, 0, 0), job_tag(claim.job_id))
        return claim is not None and original is not None and original.job_id != claim.job_id

    def _next(self) -> int:
        """The line counts too: the backup may have answered only while this job restored from it."""
        return max([0, *self._noted.values(), *self._tried, *self._branch.line.generations]) + 1
