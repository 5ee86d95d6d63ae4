"""Jobs whose ranks are on named nodes. Each node has a folder of its own."""

import logging
import os
import shutil
from pathlib import Path

import torch

from dist_ckpt import Checkpointer
from tests.support.ranks import run_ranks


class NodeJob(Checkpointer):
    """Its state is a mix of every step taken, so only the very same history gives the same bits."""

    def __init__(self, location, local_dir, *, size=6, **options):
        self.state = {"weights": torch.zeros(size), "steps": torch.zeros(())}
        self.state["echoes"] = [torch.zeros(size) for _ in range(3)]  # so that every rank has something to write
        self.events, self.step = [], 0
        super().__init__(location, self.state, local_dir=local_dir, on_event=self.events.append, **options)

    def resume(self, *args, **options):
        restored = self.restore(*args, **options)
        self.step = restored.step if restored else 0
        assert self.state["steps"] == self.step
        assert all(torch.equal(echo, self.state["weights"] * n) for n, echo in enumerate(self.state["echoes"], 2))
        return restored

    def take_step(self, salt=0):
        self.step += 1
        self.state["steps"] += 1
        self.state["weights"].mul_(0.5).add_(torch.arange(len(self.state["weights"])) + self.step + salt)
        for factor, echo in enumerate(self.state["echoes"], 2):
            echo.copy_(self.state["weights"] * factor)

    def train(self, until, salt=0):
        while self.step < until:
            self.take_step(salt)
            self.maybe_save(self.step)
        return self

    def steps_of(self, kind):
        return [event.step for event in self.events if event.kind == kind]


def weights_at(step, size=6):
    weights = torch.zeros(size)
    for number in range(1, step + 1):
        weights.mul_(0.5).add_(torch.arange(size) + number)
    return weights


class Cluster:
    def __init__(self, folder, location):
        self.folder, self.location = Path(folder), location

    def run(self, nodes, work, **options):
        """`nodes` has a letter for each rank. Returns what `work(local_dir)` gave on each."""

        def on_rank(rank):
            os.environ["GROUP_RANK"] = str(list(dict.fromkeys(nodes)).index(nodes[rank]))
            return work(self.folder / nodes[rank])

        return run_ranks(len(nodes), on_rank, **options)

    def train(self, nodes, until, *, salt=0, which="latest", **options):
        """Returns rank 0's `Restored`, and the warnings of all ranks."""
        options = {"every_steps": 4, "local_every_steps": 1} | options

        def work(local_dir):
            with Warnings() as warnings, NodeJob(self.location, local_dir, **options) as job:
                restored = job.resume(which)
                assert salt or torch.equal(job.state["weights"], weights_at(job.step, len(job.state["weights"])))
                job.train(until, salt)
                text = warnings.text if until <= (restored.step if restored else 0) else None
            return restored, warnings.text if text is None else text  # of a job that only reads, those of its restore

        results = self.run(nodes, work)
        assert len({one and (one.step, one.tier, one.location) for one, _ in results}) == 1
        return results[0][0], "".join(text for _, text in results)

    def restore(self, nodes, **options):
        """The step and the tier, and the warnings."""
        restored, warnings = self.train(nodes, 0, **options)
        return restored and (restored.step, restored.tier), warnings

    def files(self, node, pattern="*", step=None):
        return sorted((self.folder / node).glob(f"*/step-{'*' if step is None else f'{step:08d}'}-*/{pattern}"))

    def steps(self, node):
        return sorted({int(path.parent.name[5:13]) for path in self.files(node, "rank-*")})

    def lose(self, *nodes):
        for node in nodes:
            shutil.rmtree(self.folder / node)


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.text = ""

    def __enter__(self):
        logging.getLogger("dist_ckpt").addHandler(self)
        return self

    def __exit__(self, *exception):
        logging.getLogger("dist_ckpt").removeHandler(self)

    def emit(self, record):
        self.text += record.getMessage() + "\n"


def flip(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)
