"""Holds a run's journal against the promises. It uses nothing of the library but the folder names."""

from dist_ckpt.format.names import CheckpointId
from tests.campaign.model import Uninterrupted
from tests.campaign.trainer import KEEP_EVERY

LOST, WRONG, HUNG, TORN, MISBEHAVED = "lost", "wrong", "hung", "torn", "misbehaved"
VERDICTS = (LOST, WRONG, TORN, HUNG, MISBEHAVED)


class Violation(Exception):
    def __init__(self, verdict, text):
        super().__init__(f"{verdict}: {text}")
        self.verdict = verdict


def require(condition, verdict, text):
    if not condition:
        raise Violation(verdict, text)


class Judge:
    """Give it each record once, in the journal's order."""

    def __init__(self):
        self.restores = self.batches = 0
        self.acknowledged = set()
        self._oracle = Uninterrupted()
        self._sizes = {}  # these are by job
        self._floor = {}  # the last acknowledged checkpoint when it started
        self._owed = {}  # what keep_every must have kept by then
        self._step = {}
        self._head = {}  # the checkpoint that its state descends from
        self._newest_at_save = {}
        self._overlapped = set()
        self._author = {}  # these are by checkpoint
        self._parent = {}

    def see(self, record):
        getattr(self, "_on_" + record.what.replace(" ", "_"), lambda record: None)(record)

    def _newest(self):
        return max(self.acknowledged, default=None)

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
        line = [] if record.beside else self._line(self._newest())
        self._owed[record.job] = {
            found.step for found in line if found in self.acknowledged and found.step % KEEP_EVERY == 0
        }

    def _on_audited(self, record):
        for folder, problem in record.damaged.items():
            require(self._is_excused(folder), TORN, f"{folder} has a manifest, but {problem}")
        missing = self._owed[record.job] - {CheckpointId.parse(folder).step for folder in record.sound}
        require(not missing, LOST, f"keep_every should have kept steps {missing}")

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
