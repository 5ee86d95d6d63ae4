"""Jobs whose checkpoints say who saved them, so that two histories with the same steps can be told apart."""

from pathlib import Path

import torch

from dist_ckpt import Checkpointer
from tests.support.commands import dist_ckpt


class NamedJob(Checkpointer):
    def __init__(self, location, name="", *, size=4, **options):
        self.name, self.weights, self.saver, self.events = name, torch.zeros(size), {"name": ""}, []
        options.setdefault("on_event", self.events.append)
        super().__init__(location, {"weights": self.weights, "saver": self.saver}, **options)

    def resume(self, *args, **options):
        """The step that was restored and the name of the job that saved it, or None."""
        restored = self.restore(*args, **options)
        assert restored is None or self.weights.eq(restored.step).all()
        return restored and (restored.step, self.saver["name"])

    def reach(self, step):
        self.weights.fill_(step)
        self.saver["name"] = self.name
        return step

    def train(self, steps):
        """`steps` may be a dict that gives each one's loss."""
        for step in steps:
            self.save(self.reach(step), metrics={"loss": steps[step]} if isinstance(steps, dict) else None)

    def reported(self, kind):
        return [event for event in self.events if event.kind == kind]


def train(location, steps=(), name="", *, which="latest", source=None, **options):
    """One whole job. Returns what it resumed from."""
    with NamedJob(location, name, **options) as job:
        resumed = None if which is None else job.resume(which, source=source)
        job.train(steps)
    return resumed


def plan(run, *options):
    return dist_ckpt("resume", run, *options, "--dry-run", "--json", "--", __file__)


def checkpoint_files(*places):
    return {path: path.read_bytes() for place in places for path in Path(place).glob("step-*/*")}


def assert_refused(ran, code, message):
    assert (ran.code, message in ran.err, "Traceback" in ran.err) == (code, True, False), ran
