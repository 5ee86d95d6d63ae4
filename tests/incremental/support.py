"""A state of which little changes, and what its checkpoints share on a disk."""

import collections
from pathlib import Path

import torch

from dist_ckpt import Checkpointer
from tests.support.training import assert_same

KIB = 1024


def make_state(seed=0):
    """Nothing tells the library which tensors change."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {f"base{number}": torch.rand(128 * KIB, generator=generator) for number in range(3)}
    return {"weights": {**tensors, "adapter": torch.rand(KIB, generator=generator)}}


class Job:
    """It keeps what it saved at each step, and its "committed" events."""

    def __init__(self, location, state=None, **options):
        self.location, self.state, self.saved, self.commits = location, state or make_state(), {}, {}
        self.weights = self.state["weights"]
        self.ckpt = Checkpointer(location, self.state, incremental=True, on_event=self._note, **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.ckpt.__exit__(*exception)

    def _note(self, event):
        if event.kind == "committed":
            self.commits[event.step] = event

    def save(self, *steps):
        for step in steps:
            self.weights["adapter"] += 1
            self.saved[step] = {name: tensor.clone() for name, tensor in self.weights.items()}
            self.ckpt.save(step)
        return self

    def cloned(self):
        """The steps that cloned most of their bytes."""
        return [step for step, event in self.commits.items() if event.cloned_bytes > event.written_bytes]

    def check(self, which="latest", source=None, **options):
        """Restores it, and returns the step."""
        state = {"weights": {name: torch.zeros_like(tensor) for name, tensor in self.weights.items()}}
        with Checkpointer(source or self.location, state, **options) as ckpt:
            step = ckpt.restore(which).step
        assert_same(state["weights"], self.saved[step])
        return step


def files_of(run, step):
    return sorted(Path(run).glob(f"step-{step:08d}-*/*"), key=lambda path: -path.stat().st_size)


def groups(run):
    """The steps whose largest files are one file."""
    steps = collections.defaultdict(list)
    for step in sorted({int(folder.name[5:13]) for folder in Path(run).glob("step-*")}):
        steps[files_of(run, step)[0].stat().st_ino].append(step)
    return list(steps.values())


def disk_bytes(run):
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(run).glob("step-*/*")}.values())


def rot(path):
    """In place, as a disk does it."""
    with open(path, "r+b") as file:
        file.seek(-1, 2)
        last = file.read(1)[0]
        file.seek(-1, 2)
        file.write(bytes([last ^ 1]))
