"""How each kind of fault is played out, and how its jobs may end."""

import itertools
import os
import random
import shutil
import signal
from dataclasses import replace

from tests.campaign.faults import draw_job
from tests.campaign.judge import MISBEHAVED, Violation, require
from tests.campaign.runner import Runner
from tests.support.ranks import Died

_TRIES = 12
_PEER_ERRORS = {"RankLostError", "PeerLost", "PartialRestoreError"}
_KILLED = Died(-signal.SIGKILL)


class Scenarios(Runner):
    """Each scenario returns whether its fault fired."""

    def __init__(self, place, journal, stack, max_ranks):
        super().__init__(place, journal, stack)
        self.last = None
        self._max_ranks = max_ranks
        self._numbers = itertools.count(0, 2)  # a fault with two jobs also uses the odd number
        self._frozen = []
        self._is_behind = True  # whether the run is empty, or may lack the backup's newest work

    def inject(self, kind, seed):
        """Start jobs until one really meets the fault. The stage stays, so one that cannot fire is found out."""
        stage = random.Random(seed).choice(kind.stages)
        play = {
            "takeover": self._takeover,
            "race": self._race,
            "backup down": self._backup_down,
            "lose disk": self._replace_disk,
            "old disk": self._replace_disk,
            "command": self._command,
            "kill command": self._command,
        }.get(kind.action, self._single)
        for attempt in range(_TRIES):
            rng = random.Random(f"{seed}-{attempt}")
            self.last = self._draw(rng, kind.action, stage)
            if play(self.last, rng):
                return
            self.totals["misses"] += 1
            self._clean(self._draw(rng))  # a stage may need a checkpoint to read or to delete
        raise Violation(MISBEHAVED, f"{kind.name} never fired at {stage!r}")

    def conclude(self, rng):
        """The last fault gets its restart too."""
        self._settle(rng)
        self._clean(self._draw(rng))
        if self.place.backup:  # for an audit of what the restart has copied
            self._clean(replace(self._draw(rng), world_size=1))

    def _draw(self, rng, *fault):
        return draw_job(rng, next(self._numbers), self._max_ranks, *fault)

    def _clean(self, job):
        self.start(job)
        self._thaw(job)
        self.expect(job, self.finish(job), {None})
        self.require_saves(job)
        self._is_behind = False
        if self.place.backup and job.stage != "for the whole job":
            self.journal.write("caught up", job.number)

    def _single(self, job, rng):
        self.start(job)
        self._thaw(job)
        if job.action == "stop":
            return self._freeze(job)
        ends, fired = self.finish(job), self.did(job, "fired")
        if job.action in ("kill", "kill copy") and fired:
            killed = ends.pop(job.victim)
            self.expect(job, ends, {None, *_PEER_ERRORS})
            return killed == _KILLED
        if job.hurried:  # on a busy machine its timeout can run out by itself
            self.expect(job, ends, {None, "StorageError", *_PEER_ERRORS})
            return fired
        self.expect(job, ends, {None})
        self.require_saves(job, may_fail=job.action == "full" and fired)
        return fired

    def _freeze(self, job):
        """The other ranks must give up by themselves. The stopped one stays, to be woken under the next job."""
        group = self.groups[job.number]

        def is_stopped():
            return self.did(job, "fired") and group.running() == [job.victim]

        self.wait(job, lambda: is_stopped() or not group.running())
        if group.running():
            self._frozen.append(job)
            return True
        self.expect(job, self.finish(job), {None, "StorageError", *_PEER_ERRORS})
        return False

    def _thaw(self, successor):
        """Wake stopped ranks once `successor` has committed and swept their files, or has got as far as it will."""
        frozen, self._frozen = self._frozen, []
        for job in frozen:
            group = self.groups[successor.number]
            self.wait(
                successor,
                lambda: self.did(successor, "saved") or self.did(successor, "fired") or not group.running(),  # noqa: B023
            )
            sleeper = self.groups[job.number]

            def has_ended(job=job, sleeper=sleeper):
                if running := sleeper.running():
                    os.kill(sleeper.pids[job.victim], signal.SIGCONT)
                return not running

            self.wait(job, has_ended)
            self.expect(job, self.finish(job), {None, "FencedError", "StorageError", *_PEER_ERRORS})

    def _takeover(self, old, rng):
        """A job starts while another is saving and deleting as fast as it can. The new one must win."""
        self._settle(rng)
        group = self.start(old)
        self.wait(old, lambda: self.did(old, "saved") or not group.running())
        self._clean(draw_job(rng, old.number + 1, self._max_ranks))
        self.expect(old, self.finish(old), {"FencedError"})
        return True

    def _race(self, first, rng):
        """Two jobs restore, then save at the same moment. Exactly one may."""
        self._settle(rng)
        jobs = first, replace(draw_job(rng, first.number + 1, self._max_ranks), action="race")
        for job in jobs:
            self.start(job)
        ends = [self.finish(job) for job in jobs]
        winners = [job for job in jobs if self.did(job, "acknowledged")]
        require(len(winners) == 1, MISBEHAVED, f"{len(winners)} of two racing jobs committed: {ends}")
        for job, end in zip(jobs, ends, strict=True):
            self.expect(job, end, {None} if job in winners else {"FencedError"})
        return True

    def _backup_down(self, job, rng):
        """The job must train and save all the same, and catch up if the backup returns."""
        self._settle(rng, needs_run=True)
        self._clean(job)
        return self.did(job, "backup failed")

    def _replace_disk(self, job, rng):
        """One job gets newer work into the backup. The next is killed while it saves, and its disk goes with it."""
        self._settle(rng, needs_run=job.action == "old disk")
        run, older = self.place.run, self.journal.path.with_name("older")
        if job.action == "old disk":
            if not os.path.isdir(run):
                return False
            shutil.copytree(run, older)
        self._clean(self._draw(rng))
        self._single(self._draw(rng, "kill", "at a random time"), rng)
        shutil.rmtree(run)
        if job.action == "old disk":
            older.rename(run)
        self.journal.write("disk replaced", job.number)
        self._is_behind = True
        return True

    def _command(self, job, rng):
        """The job must not notice the command."""
        self._settle(rng, needs_run=job.stage == "backup")
        group = self.start(job)
        self.wait(job, lambda: self.did(job, "saved") or not group.running())
        result = self.run_command(job)
        self.expect(job, self.finish(job), {None})
        self.require_saves(job)
        return result == _KILLED if job.action == "kill command" else result > 0

    def _settle(self, rng, needs_run=False):
        """A job that cannot see the backup, on a run that is behind it, would rightly begin a second history."""
        if self._frozen or (needs_run and self._is_behind):
            self._clean(self._draw(rng))
