"""What each rank of a job does: restore, train, save, and write down what it saw."""

import contextlib
import datetime
import itertools
import logging
import os
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dist_ckpt import Best, Checkpointer, CheckpointError, CheckpointNotFoundError, StorageError
from tests.campaign import injection
from tests.campaign.audit import audit
from tests.campaign.model import BATCH, COLUMNS, ROWS, Model, loss_at
from tests.campaign.outage import backup_down
from tests.campaign.place import KEEP_EVERY, folder_of, options_for

PATIENT_SECONDS = 120.0
HURRIED_SECONDS = 2.5
_BACKUP_SECONDS = 30.0
_SAVES_AFTER_ARMING = 4  # enough for retention to have something to delete


class PeerLost(Exception):
    """The training loop's own collective failed."""


def run_rank(rank, job, place, journal):
    """Returns the name and text of the error that ended the job, if any."""
    logging.getLogger("dist_ckpt").disabled = True
    try:
        _Rank(rank, job, place, journal).run()
    except (CheckpointError, PeerLost) as error:
        return type(error).__name__, str(error)
    return None


class _Rank:
    def __init__(self, rank, job, place, journal):
        self.rank, self.job, self.place, self.journal = rank, job, place, journal
        self.note = lambda what, **details: journal.write(what, job.number, rank, **details)
        self.timeout = HURRIED_SECONDS if job.hurried else PATIENT_SECONDS
        self.model = Model(rank, job.world_size)
        self.injector = injection.Injector(job, place, rank, self.note)
        injection.note_manifests(place, self.note)
        self.write_held = injection.break_commit_order(place) if place.break_order else lambda: None
        self.outage = contextlib.ExitStack()

    def run(self):
        job, model = self.job, self.model
        for side, location in self.place.locations.items() if self.rank == 0 else ():
            sound, damaged = audit(location, PATIENT_SECONDS)
            self.note("audited", side=side, sound=sound, damaged=damaged)
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        weights = DTensor.from_local(model.shard, mesh, [Shard(0)], shape=(ROWS, COLUMNS), stride=(COLUMNS, 1))
        state = {"weights": weights, "replica": model.replica, "progress": model.progress, "data": model.loader}
        options = self.options() | self.backup_options()
        self.injector.pids = self.gather(torch.tensor([os.getpid()]), PATIENT_SECONDS).tolist()
        with self.outage, Checkpointer(self.place.run, state, **options) as ckpt:
            if job.action != "backup down":  # the best may be in the backup alone
                self.restore_best(ckpt)
            if job.armed_from == 0:
                self.injector.arm(0)
            self.restore(ckpt)
            if job.action == "race":
                self.wait_for_rival()
            self.train(ckpt)

    def options(self):
        keep_last = self.place.keep_last
        if self.job.stage == "prune":  # the command does all the deleting, or races the job's retention
            keep_last = None if self.job.chance < 0.5 else 3
        options = {"keep_last": keep_last, "keep_every": KEEP_EVERY, "best": Best("loss"), "timeout": self.timeout}
        return options | {"storage_options": self.injector.storage_options, "on_event": self.on_event}

    def backup_options(self):
        job, place = self.job, self.place
        if place.backup is None or (job.stage == "backup" and job.chance < 0.5):  # the command does all the copying
            return {}
        storage_options = options_for(place.backup)
        if job.action == "backup down":
            storage_options |= self.outage.enter_context(backup_down(place.backup, self.rank))
        return {
            "backup_to": place.backup,
            "backup_keep_last": place.backup_keep_last,
            "backup_keep_every": KEEP_EVERY,
            "backup_timeout": 0.5 if job.stage == "for the whole job" or job.hurried else _BACKUP_SECONDS,
            "backup_storage_options": storage_options,
        }

    def restore_best(self, ckpt):
        """As an evaluator would, so the job's history is not affected."""
        try:
            step = ckpt.restore("best", only="progress").step
        except CheckpointNotFoundError:
            step = None
        self.note("restored best", step=step, holds=self.model.progress["step"])

    def restore(self, ckpt):
        restored = ckpt.restore()
        self.note(
            "restored",
            step=restored.step if restored else 0,
            folder=restored and folder_of(restored.location),
            skipped=[folder_of(event.location) for event in restored.skipped] if restored else [],
            fingerprint=self.model.fingerprint(),
        )

    def train(self, ckpt):
        job, batches, seconds = self.job, self.model.batches(), 0.0
        for number in self.saves():
            if number == job.armed_from:
                self.injector.arm(seconds)
            started = time.monotonic()
            try:
                self.step_and_save(ckpt, batches)
            except StorageError as error:
                self.note("save failed", error=str(error))
                self.injector.after_save(has_failed=True)
            else:
                self.note("saved")
                self.injector.after_save(has_failed=False)
            seconds = time.monotonic() - started

    def saves(self):
        """Counts the saves. All ranks come to the same count."""
        job = self.job
        if job.action is None:
            yield 1
        elif job.action == "takeover" or job.has_command:
            for number in itertools.count(1):  # until it is fenced; ever more slowly, or no reader could keep up
                yield number
                time.sleep(min(0.002 * 1.5**number, 0.3 if job.has_command else 2.0))
                if job.has_command and self.has_command_ended():
                    return
        elif job.action == "backup down":
            yield 1
            if job.stage == "for one save":
                self.outage.close()
            yield 2
        elif job.action in ("kill", "kill copy", "stop"):
            yield from range(1, job.armed_from + _SAVES_AFTER_ARMING + 1)
            # No rank may leave while a signal is on its way: its id could go to another process.
            self.gather(torch.tensor([0]), self.timeout)
        else:
            may_fail = job.action in ("full", "silence")
            yield from range(1, max(job.armed_from, 1) + may_fail + 1)

    def step_and_save(self, ckpt, batches):
        step = self.step(batches)
        self.note("saving", step=step)
        if self.job.background:
            ckpt.save_async(step, metrics={"loss": loss_at(step)})
            self.step(batches)  # changes the state under the save in flight
            ckpt.wait()
        else:
            ckpt.save(step, metrics={"loss": loss_at(step)})

    def step(self, batches):
        batch = self.gather(next(batches), self.timeout)
        assert len(batch) == BATCH
        self.model.learn(batch)
        if self.rank == 0:
            self.note("trained", step=self.model.progress["step"], batch=batch.tolist())
        return self.model.progress["step"]

    def gather(self, mine, seconds):
        table = torch.zeros(self.job.world_size, len(mine), dtype=torch.int64)
        table[self.rank] = mine
        try:
            dist.all_reduce(table, async_op=True).wait(datetime.timedelta(seconds=seconds))
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
        return table.flatten()

    def on_event(self, event):
        if event.kind == "committed":  # the earliest that a user hears of it, and on any one rank
            self.write_held()
            self.note("acknowledged", step=event.step, folder=folder_of(event.location))
        elif event.kind == "backed_up":
            self.note("backed up", folder=folder_of(event.location))
        elif event.kind == "backup_failed":
            self.note("backup failed", error=event.detail)

    def has_command_ended(self):
        has_ended = bool(self.journal.read("command ended", self.job.number))
        return bool(self.gather(torch.tensor([int(has_ended)]), self.timeout).any())

    def wait_for_rival(self):
        """The two jobs of a race have neighbouring numbers, and each waits until both have restored."""
        both = {self.job.number, self.job.number ^ 1}
        while not both <= {record.job for record in self.journal.read("restored")}:
            time.sleep(0.005)
