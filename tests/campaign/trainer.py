"""What each rank of a job does: restore, train, save, and write down what it saw."""

import datetime
import itertools
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dist_ckpt import Checkpointer, CheckpointError, StorageError
from dist_ckpt.format.names import MANIFEST
from dist_ckpt.run.run import Run
from dist_ckpt.sources.verify import verify
from dist_ckpt.storage import open_store
from tests.campaign import injection
from tests.campaign.faults import S3
from tests.campaign.model import BATCH, COLUMNS, ROWS, Model
from tests.campaign.warmup import warm_options

PATIENT_SECONDS = 120.0
HURRIED_SECONDS = 2.5
KEEP_EVERY = 25
_SAVES_AFTER_ARMING = 4  # enough for retention to have something to delete


@dataclass(frozen=True)
class Place:
    """A run, and how all its jobs treat it."""

    location: str
    store: str
    keep_last: int
    ballast: Path | None  # where to write to fill its disk, if that is a small one
    break_order: bool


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
        injection.note_manifests(place.store, self.note)
        self.write_held = injection.break_commit_order(place.store) if place.break_order else lambda: None

    def run(self):
        job, model = self.job, self.model
        if self.rank == 0:
            self.audit()
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        weights = DTensor.from_local(model.shard, mesh, [Shard(0)], shape=(ROWS, COLUMNS), stride=(COLUMNS, 1))
        state = {"weights": weights, "replica": model.replica, "progress": model.progress, "data": model.loader}
        self.injector.pids = self.gather(torch.tensor([os.getpid()]), PATIENT_SECONDS).tolist()
        with Checkpointer(
            self.place.location,
            state,
            keep_last=self.place.keep_last,
            keep_every=KEEP_EVERY,
            timeout=self.timeout,
            storage_options=self.injector.storage_options,
            on_event=self.on_event,
        ) as ckpt:
            if job.armed_from == 0:
                self.injector.arm(0)
            restored = ckpt.restore()
            self.note(
                "restored",
                step=restored.step if restored else 0,
                folder=restored and restored.location.rpartition("/")[2],
                skipped=[event.location.rpartition("/")[2] for event in restored.skipped] if restored else [],
                fingerprint=model.fingerprint(),
            )
            if job.action == "race":
                self.wait_for_rival()
            self.train(ckpt)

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
                self.injector.heal()
            else:
                self.note("saved")
            seconds = time.monotonic() - started

    def saves(self):
        """Counts the saves. All ranks come to the same count."""
        job = self.job
        if job.action is None:
            yield 1
        elif job.action == "takeover":
            for number in itertools.count(1):  # until it is fenced; ever more slowly, or no reader could keep up
                yield number
                time.sleep(min(0.002 * 1.5**number, 2.0))
        elif job.action in ("kill", "stop"):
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
            ckpt.save_async(step)
            self.step(batches)  # changes the state under the save in flight
            ckpt.wait()
        else:
            ckpt.save(step)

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
            self.note("acknowledged", step=event.step, folder=event.location.rpartition("/")[2])

    def wait_for_rival(self):
        """The two jobs of a race have neighbouring numbers, and each waits until both have restored."""
        both = {self.job.number, self.job.number ^ 1}
        while not both <= {record.job for record in self.journal.read("restored")}:
            time.sleep(0.005)

    def audit(self):
        """Read every byte of every checkpoint that the last fault left visible."""
        options = warm_options() if self.place.store == S3 else {}
        entries = Run(open_store(self.place.location, options, PATIENT_SECONDS)).entries()
        sound, damaged = [], {}
        for entry in entries:
            if entry.committed:
                try:
                    problems = verify(entry.open())
                except CheckpointError as error:
                    problems = [error]
                if not problems:
                    sound.append(entry.id.folder)
                elif MANIFEST in entry.folder.names():  # otherwise a live job's retention took it meanwhile
                    damaged[entry.id.folder] = str(problems[0])
        self.note("audited", sound=sound, damaged=damaged)
