"""Holds a run's journal against the promises. It uses nothing of the library but the folder names."""

import copy
import math
from dataclasses import dataclass, field

from dist_ckpt.format.names import CheckpointId
from tests.campaign.model import Uninterrupted, loss_at
from tests.campaign.place import BACKUP, KEEP_EVERY, RUN

LOST, WRONG, HUNG, TORN, MISBEHAVED = "lost", "wrong", "hung", "torn", "misbehaved"
VERDICTS = (LOST, WRONG, TORN, HUNG, MISBEHAVED)


class Violation(Exception):
    def __init__(self, verdict, text):
        super().__init__(f"{verdict}: {text}")
        self.verdict = verdict


def require(condition, verdict, text):
    if not condition:
        raise Violation(verdict, text)


@dataclass
class _Promises:
    """What users have been told about one place."""

    commits: set = field(default_factory=set)
    pins: set = field(default_factory=set)


def _lowest_loss(checkpoints):
    return min((loss_at(found.step) for found in checkpoints), default=math.inf)


class Judge:
    """Give it each record once, in the journal's order."""

    def __init__(self):
        self.restores = self.batches = 0
        self.acknowledged = set()
        self._oracle = Uninterrupted()
        self._told = {RUN: _Promises(), BACKUP: _Promises()}
        self._sizes = {}  # these are by job
        self._floor = {}  # the last acknowledged checkpoint when it started
        self._owed = {}  # what had been promised by then
        self._beside = {}
        self._step = {}
        self._head = {}  # the checkpoint that its state descends from
        self._newest_at_save = {}
        self._overlapped = set()
        self._author = {}  # these are by checkpoint
        self._parent = {}

    def see(self, record):
        getattr(self, "_on_" + record.what.replace(" ", "_"), lambda record: None)(record)

    def _newest(self):
        return max(self._told[RUN].commits | self._told[BACKUP].commits, default=None)

    def _line(self, found):
        while found is not None:
            yield found
            found = self._parent[found]

    def _is_excused(self, folder):
        """A fenced job's manifest may stand over swept files for a moment. Nobody was told that it is committed."""
        found = CheckpointId.parse(folder)
        return found not in self.acknowledged and self._author[found] in self._overlapped

    def _on_started(self, record):
        self._sizes[record.job], self._floor[record.job] = record.size, self._newest()
        self._overlapped.update(record.beside)
        self._owed[record.job], self._beside[record.job] = copy.deepcopy(self._told), record.beside

    def _on_audited(self, record):
        for folder, problem in record.damaged.items():
            require(self._is_excused(folder), TORN, f"{folder} has a manifest in the {record.side}, but {problem}")
        owed, sound = self._owed[record.job][record.side], set(map(CheckpointId.parse, record.sound))
        lacks = f"the {record.side} has {record.sound}, and lacks"
        require(owed.pins <= sound, LOST, f"{lacks} the pinned {owed.pins - sound}")
        if self._beside[record.job] or not owed.commits:  # a live job replaces checkpoints while they are listed
            return
        newest = max(owed.commits)
        require(any(found >= newest for found in sound), LOST, f"{lacks} the newest, {newest}")
        require(_lowest_loss(sound) <= _lowest_loss(owed.commits), LOST, f"{lacks} the best")
        kept = {found.step for found in self._line(newest) if found in owed.commits and found.step % KEEP_EVERY == 0}
        missing = kept - {found.step for found in sound}
        require(not missing, LOST, f"{lacks} steps {missing} of keep_every")

    def _on_restored_best(self, record):
        """A commit that nobody heard of may be better still."""
        job, step = record.job, record.step
        lowest = min(_lowest_loss(owed.commits) for owed in self._owed[job].values())
        loss = math.inf if step is None else loss_at(step)
        require(loss <= lowest, LOST, f"job {job} got step {step} as the best, though one has a loss of {lowest}")
        require(record.holds == (step or 0), WRONG, f"job {job} got the state of step {record.holds} for step {step}")

    def _on_restored(self, record):
        job, found, floor = record.job, record.folder and CheckpointId.parse(record.folder), self._floor[record.job]
        require(floor is None or (found and found >= floor), LOST, f"job {job} restored {found}, older than {floor}")
        require(all(map(self._is_excused, record.skipped)), TORN, f"job {job} had to skip {record.skipped}")
        expected = self._oracle.fingerprint(record.step, record.rank, self._sizes[job])
        require(record.fingerprint == expected, WRONG, f"rank {record.rank} of job {job} has not step {record.step}")
        if job not in self._head:
            self._head[job], self._step[job] = found, record.step
            self.restores += found is not None

    def _on_trained(self, record):
        job, step = record.job, record.step
        require(step == self._step[job] + 1, WRONG, f"job {job} went from step {self._step[job]} to {step}")
        require(record.batch == self._oracle.batch(step), WRONG, f"job {job} got another batch for step {step}")
        self._step[job] = step
        self.batches += 1

    def _on_saving(self, record):
        self._newest_at_save.setdefault((record.job, record.step), self._newest())

    def _on_publishing(self, record):
        found = CheckpointId.parse(record.folder)
        rivals = {job for other, job in self._author.items() if other.generation == found.generation} - {record.job}
        require(not rivals, MISBEHAVED, f"jobs {rivals} and {record.job} share generation {found.generation}")
        self._author[found], self._parent[found] = record.job, self._head[record.job]
        self._head[record.job] = found

    def _on_acknowledged(self, record):
        found, before = CheckpointId.parse(record.folder), self._newest_at_save[record.job, record.step]
        require(before is None or found > before, LOST, f"{found} was acknowledged, though {before} supersedes it")
        self.acknowledged.add(found)
        self._told[RUN].commits.add(found)

    def _on_backed_up(self, record):
        self._told[BACKUP].commits.add(CheckpointId.parse(record.folder))

    def _on_pinned(self, record):
        self._told[RUN].pins.add(CheckpointId.parse(record.folder))

    def _on_caught_up(self, record):
        """The job has ended in order, with its backup within reach."""
        head = self._head[record.job]
        require(head in self._told[BACKUP].commits, MISBEHAVED, f"job {record.job} ended without backing up {head}")
        self._told[BACKUP].pins |= self._owed[record.job][RUN].pins

    def _on_disk_replaced(self, record):
        self._told[RUN] = _Promises()
