"""Starts the processes of one run, waits for them, and shows their journal to the judge."""

import time
from collections import Counter

from tests.campaign.commands import run_command
from tests.campaign.judge import HUNG, MISBEHAVED, Judge, Violation, require
from tests.campaign.trainer import PATIENT_SECONDS, run_rank
from tests.support.ranks import RankGroup

# Below the jobs' own timeout, so a rank that ends only because that ran out counts as hung.
HANG_SECONDS = 0.75 * PATIENT_SECONDS


class Runner:
    def __init__(self, place, journal, stack):
        self.place, self.journal, self.judge = place, journal, Judge()
        self.totals = Counter()
        self.groups = {}  # of the jobs that have not ended
        self._stack = stack
        self._seen = 0

    def start(self, job):
        self.journal.write("started", job.number, size=job.world_size, beside=list(self.groups), plan=repr(job))
        self.totals["jobs"] += 1
        group = RankGroup(job.world_size, run_rank, job, self.place, self.journal, group_timeout=PATIENT_SECONDS)
        self.groups[job.number] = self._stack.enter_context(group)
        return group

    def run_command(self, job):
        """Beside `job`, which saves until the command has ended. Returns its result, or `Died`."""
        with RankGroup(1, run_command, job, self.place, self.journal) as command:
            self.wait(job, lambda: not command.running())
            self.journal.write("command ended", job.number)
            return _results(command, f"the command beside job {job.number}")[0]

    def finish(self, job):
        group = self.groups[job.number]
        self.wait(job, lambda: not group.running())
        del self.groups[job.number]
        ends = _results(group, f"job {job.number}")
        self.journal.write("ended", job.number, ends=repr(ends))
        self.review()
        return ends

    def wait(self, job, condition):
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                self.review()
                raise Violation(HUNG, f"ranks {self.groups[job.number].running()} of job {job.number} did not end")
            time.sleep(0.02)

    def review(self):
        records = self.journal.read()
        for record in records[self._seen :]:
            self.judge.see(record)
        self._seen = len(records)

    def did(self, job, what):
        return bool(self.journal.read(what, job.number))

    def expect(self, job, ends, allowed):
        names = {end[0] if isinstance(end, tuple) else end and repr(end) for end in ends}
        require(names <= allowed, MISBEHAVED, f"job {job.number} ended with {ends}")

    def require_saves(self, job, may_fail=False):
        """A failure reaches every rank, and the save after it works."""
        failed = self.journal.read("save failed", job.number)
        require(
            len(failed) in (0, may_fail * job.world_size), MISBEHAVED, f"job {job.number} had these failures: {failed}"
        )
        saves = [record for record in self.journal.read(job=job.number) if record.what in ("saved", "save failed")]
        last = {record.rank: record.what for record in saves}
        require(set(last.values()) == {"saved"}, MISBEHAVED, f"the last save of job {job.number} failed")


def _results(group, name):
    try:
        return group.results()
    except AssertionError as error:
        raise Violation(MISBEHAVED, f"{name} crashed:\n{error}") from None
