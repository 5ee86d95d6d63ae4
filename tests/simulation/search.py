"""Running many seeds."""

import collections
import gc
import time
from dataclasses import dataclass, field

from tests.simulation import mutants
from tests.simulation.world import World


@dataclass
class Tally:
    schedules: int = 0  # in which a fault fired
    calls: int = 0
    clones: int = 0
    cpu_seconds: float = 0.0
    faults: collections.Counter = field(default_factory=collections.Counter)
    restores: collections.Counter = field(default_factory=collections.Counter)  # by tier, of jobs with nodes
    violations: list = field(default_factory=list)  # each with the schedule's length and its seed

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def run_seeds(seeds, mutant=None, features=()):
    """A schedule with no fault is judged too, but is not counted."""
    gc.set_threshold(20_000, 20, 50)  # each world is garbage at once, and frequent collections cost a tenth
    tally, started = Tally(), time.process_time()
    with mutants.applied(mutant):
        for seed in seeds:
            try:
                world = World(seed, features=features).run()
            except Exception as error:
                raise RuntimeError(f"The schedule of seed {seed} crashed.") from error
            tally.schedules += bool(world.faults)
            tally.calls += world.calls
            tally.clones += world.clones
            tally.faults.update(world.faults)
            tally.restores.update(world.nodes.restores if world.nodes else ())
            tally.violations += [(world.calls, seed, violation) for violation in world.model.violations]
    tally.cpu_seconds = time.process_time() - started
    return tally
