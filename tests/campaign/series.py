"""Takes one run through its faults. The job that restarts after one fault is the one that meets the next."""

import contextlib
import itertools
import os
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from tests.campaign import disk
from tests.campaign.faults import DISK, draw_job
from tests.campaign.journal import Journal
from tests.campaign.judge import HUNG, MISBEHAVED, Judge, Violation, require
from tests.campaign.trainer import PATIENT_SECONDS, Place, run_rank
from tests.support.ranks import Died, RankGroup
from tests.support.s3 import new_s3_location

# Below the jobs' own timeout, so a rank that ends only because that ran out counts as hung.
HANG_SECONDS = 0.75 * PATIENT_SECONDS
_TRIES = 12
_PEER_ERRORS = {"RankLostError", "PeerLost", "PartialRestoreError"}


@dataclass
class Outcome:
    fired: Counter = field(default_factory=Counter)  # by kind's name and store
    totals: Counter = field(default_factory=Counter)
    violation: tuple[str, str] | None = None  # verdict and text
    full_disk: str | None = None


def run_series(series, folder, break_order):
    """`folder` is new, and gets the run and the journal."""
    outcome, rng = Outcome(), random.Random(series.name)
    (folder / "disk").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        mounted = False
        if series.store == DISK and any(kind.action == "full" for kind in series.kinds):
            mounted = stack.enter_context(disk.small_disk(folder / "disk"))
            outcome.full_disk = "a real 2 MiB tmpfs" if mounted else "ENOSPC injected, as mounting is not permitted"
        location = str(folder / "disk" / "run") if series.store == DISK else new_s3_location()
        ballast = folder / "disk" / "ballast" if mounted else None
        place = Place(location, series.store, rng.choice((1, 2)), ballast, break_order)
        runner = _Runner(place, Journal(folder / "journal.jsonl"), stack)
        try:
            for position, kind in enumerate(series.kinds):
                runner.inject(kind, f"{series.name}-{position}")
                outcome.fired[kind.name, series.store] += 1
            runner.conclude(rng)
        except Violation as violation:
            outcome.violation = violation.verdict, f"{violation}\n  in {runner.journal.path}, after {runner.last}"
    judge = runner.judge
    outcome.totals.update(runner.totals, restores=judge.restores, batches=judge.batches, saves=len(judge.acknowledged))
    return outcome


class _Runner:
    def __init__(self, place, journal, stack):
        self.place, self.journal, self.judge = place, journal, Judge()
        self.totals, self.last = Counter(), None
        self._stack = stack
        self._numbers = itertools.count(0, 2)  # a fault with two jobs also uses the odd number
        self._groups = {}  # of the jobs that have not ended
        self._frozen = []
        self._seen = 0

    def inject(self, kind, seed):
        """Start jobs until one really meets the fault."""
        for attempt in range(_TRIES):
            rng = random.Random(f"{seed}-{attempt}")
            job = self.last = draw_job(rng, next(self._numbers), kind)
            if {"takeover": self._takeover, "race": self._race}.get(job.action, self._single)(job, rng):
                return
            self.totals["misses"] += 1
            self._clean(draw_job(rng, next(self._numbers)))  # a stage may need a checkpoint to read or to delete
        raise Violation(MISBEHAVED, f"{kind.name} never fired")

    def conclude(self, rng):
        """The last fault gets its restart too."""
        if self._frozen:
            self._clean(draw_job(rng, next(self._numbers)))
        self._clean(draw_job(rng, next(self._numbers)))

    def _clean(self, job):
        self._start(job)
        self._thaw(job)
        self._expect(job, self._finish(job), {None})
        self._require_saves(job)

    def _single(self, job, rng):
        self._start(job)
        self._thaw(job)
        if job.action == "stop":
            return self._freeze(job)
        ends, fired = self._finish(job), self._did(job, "fired")
        if job.action == "kill" and fired:
            killed = ends.pop(job.victim)
            self._expect(job, ends, {None, *_PEER_ERRORS})
            return killed == Died(-signal.SIGKILL)
        if job.hurried:  # on a busy machine its timeout can run out by itself
            self._expect(job, ends, {None, "StorageError", *_PEER_ERRORS})
            return fired
        self._expect(job, ends, {None})
        self._require_saves(job, failures=int(job.action == "full" and fired))
        return fired

    def _freeze(self, job):
        """The other ranks must give up by themselves. The stopped one stays, to be woken under the next job."""
        group = self._groups[job.number]

        def is_stopped():
            return self._did(job, "fired") and group.running() == [job.victim]

        self._wait(job, lambda: is_stopped() or not group.running())
        if group.running():
            self._frozen.append(job)
            return True
        self._expect(job, self._finish(job), {None, "StorageError", *_PEER_ERRORS})
        return False

    def _thaw(self, successor):
        """Wake stopped ranks once `successor` has committed and swept their files, or has got as far as it will."""
        frozen, self._frozen = self._frozen, []
        for job in frozen:
            group = self._groups[successor.number]
            self._wait(
                successor,
                lambda: self._did(successor, "saved") or self._did(successor, "fired") or not group.running(),  # noqa: B023
            )
            sleeper = self._groups[job.number]

            def has_ended(job=job, sleeper=sleeper):
                if running := sleeper.running():
                    os.kill(sleeper.pids[job.victim], signal.SIGCONT)
                return not running

            self._wait(job, has_ended)
            self._expect(job, self._finish(job), {None, "FencedError", "StorageError", *_PEER_ERRORS})

    def _takeover(self, old, rng):
        """A job starts while another is saving and deleting as fast as it can. The new one must win."""
        self._settle(rng)
        group = self._start(old)
        self._wait(old, lambda: self._did(old, "saved") or not group.running())
        self._clean(draw_job(rng, old.number + 1))
        self._expect(old, self._finish(old), {"FencedError"})
        return True

    def _race(self, first, rng):
        """Two jobs restore, then save at the same moment. Exactly one may."""
        self._settle(rng)
        jobs = first, replace(draw_job(rng, first.number + 1), action="race")
        for job in jobs:
            self._start(job)
        ends = [self._finish(job) for job in jobs]
        winners = [job for job in jobs if self._did(job, "acknowledged")]
        require(len(winners) == 1, MISBEHAVED, f"{len(winners)} of two racing jobs committed: {ends}")
        for job, end in zip(jobs, ends, strict=True):
            self._expect(job, end, {None} if job in winners else {"FencedError"})
        return True

    def _settle(self, rng):
        if self._frozen:
            self._clean(draw_job(rng, next(self._numbers)))

    def _start(self, job):
        self.journal.write("started", job.number, size=job.world_size, beside=list(self._groups), plan=repr(job))
        self.totals["jobs"] += 1
        group = RankGroup(job.world_size, run_rank, job, self.place, self.journal, group_timeout=PATIENT_SECONDS)
        self._groups[job.number] = self._stack.enter_context(group)
        return group

    def _finish(self, job):
        group = self._groups[job.number]
        self._wait(job, lambda: not group.running())
        del self._groups[job.number]
        try:
            ends = group.results()
        except AssertionError as error:
            raise Violation(MISBEHAVED, f"job {job.number} crashed:\n{error}") from None
        self.journal.write("ended", job.number, ends=repr(ends))
        self._review()
        return ends

    def _wait(self, job, condition):
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                self._review()
                raise Violation(HUNG, f"ranks {self._groups[job.number].running()} of job {job.number} did not end")
            time.sleep(0.02)

    def _review(self):
        records = self.journal.read()
        for record in records[self._seen :]:
            self.judge.see(record)
        self._seen = len(records)

    def _did(self, job, what):
        return bool(self.journal.read(what, job.number))

    def _expect(self, job, ends, allowed):
        names = {end[0] if isinstance(end, tuple) else end and repr(end) for end in ends}
        require(names <= allowed, MISBEHAVED, f"job {job.number} ended with {ends}")

    def _require_saves(self, job, failures=0):
        """A failure reaches every rank, and the save after it works."""
        failed = self.journal.read("save failed", job.number)
        require(len(failed) == failures * job.world_size, MISBEHAVED, f"job {job.number} had these failures: {failed}")
        saves = [record for record in self.journal.read(job=job.number) if record.what in ("saved", "save failed")]
        last = {record.rank: record.what for record in saves}
        require(set(last.values()) == {"saved"}, MISBEHAVED, f"the last save of job {job.number} failed")
