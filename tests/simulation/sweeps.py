"""Systematic searches, for the narrow windows that random schedules seldom hit."""

import itertools
import re

from dist_ckpt.format.manifest import BestRule
from dist_ckpt.run.retention import Keep
from tests.simulation import faults
from tests.simulation.actors import Command, Trainer
from tests.simulation.kernel import Latch
from tests.simulation.world import World

SAVE = ["save"]


def job(script, disk="one", size=1, backup=False, **options):
    def make(world):
        second = world.disks["backup"] if backup else None
        return Trainer(
            world, "train" if script else "read", world.disks[disk], script, backup=second, size=size, **options
        )

    return make


def command(kind, disk="one", target=None, which=None):
    return lambda world: Command(world, kind, world.disks[disk], world.disks.get(target), which)


COPY = command("backup", target="backup")
# What has happened before, and two actors that then overlap.
RACES = {
    "two jobs": ([job(SAVE)], job(SAVE), job(SAVE * 2)),
    "a reader and a job": ([job(SAVE * 4)], job([]), job(SAVE * 2)),
    "a job and a pin": ([job(SAVE)], job(SAVE), command("pin", which=1)),
    "a pin of the latest and a job": ([job(SAVE * 4)], command("pin", which="latest"), job(SAVE * 2)),
    "prune and a job": ([job(SAVE)], command("prune"), job(SAVE * 2)),
    "two disks with one backup": ([job(SAVE, backup=True)], job(SAVE, backup=True), job(SAVE, "two", backup=True)),
    "a copy and prune": ([job(SAVE), COPY, job(SAVE)], COPY, command("prune", "backup")),
    "a sweep and a copy": ([job(SAVE, backup=True), job(SAVE)], job(SAVE), COPY),
}
# Actors that run one after another.
STORIES = {
    "restarts": [job(SAVE * 2, size=2), job(["save_async", "milestone", "go back", "save", "preempt"], size=2)],
    "commands": [job(SAVE * 2), command("pin", which="latest"), job(SAVE * 2), command("prune"), job([])],
    "a returning disk": [job(SAVE, size=2, backup=True), job(SAVE, "two", backup=True), job(SAVE, backup=True)],
    "copies": [job(SAVE), COPY, job(SAVE), COPY],
}
# Whether the store is a filesystem, the kind of fault, and whether it lasts.
FAULTS = [
    (False, "error", False),
    (False, "error", True),
    (False, "late write", False),
    (False, "flipped copy", False),
    (True, "power loss", False),
]


class _Directed(World):
    def __init__(self, name, posix, trace):
        super().__init__(0, trace=trace)
        config = self.config
        config.keep, config.backup_keep, config.best_rule = Keep(1, 3), Keep(1), None
        config.rollbacks, config.pace, config.skew, config.has_room = True, 0, 0, True
        config.cast = "two disks" if re.search("disk|cop", name) else "commands"
        for disk in self.disks.values():
            disk.posix = posix

    def _in_turn(self, actors):
        for make in actors:
            make(self).start()
            self.kernel.run(2000)


class Race(_Directed):
    """The first actor stops before its call `stop`. The second runs until its change `until`, and waits there."""

    def __init__(self, name, posix, stop, until, trace=False):
        super().__init__(name, posix, trace)
        self._name, self._stop, self._until = name, stop, until
        self._first = self._second = None
        self.first_calls = self.second_changes = 0
        self._first_goes_on, self._second_goes_on = Latch(self.kernel), Latch(self.kernel)

    def draw_fault(self, actor, verb):
        if actor is self._first:
            self.first_calls += 1
            if self.first_calls > self._stop:
                self._first_goes_on.wait()
        elif actor is self._second:
            self.second_changes += verb in faults.CHANGES
            if self.second_changes > self._until:
                self._second_goes_on.wait()

    def _cast(self):
        before, first, second = RACES[self._name]
        self._in_turn(before)
        self._first = first(self).start()
        self.kernel.run(5)
        self._second = second(self).start()
        for latch in (self._first_goes_on, self._second_goes_on):
            self.kernel.run(5)
            latch.set()


class NthCall(_Directed):
    """Call `number` meets the fault, and so does every later one if it `lasts`."""

    def __init__(self, name, posix, number, kind, lasts=False, trace=False):
        super().__init__(name, posix, trace)
        self.config.best_rule = BestRule("loss", "min", 1)
        self._name, self._number, self._kind, self._lasts = name, number, kind, lasts

    def draw_fault(self, actor, verb):
        self.calls += not self.is_calm
        is_hit = self.calls == self._number or (self._lasts and self.calls > self._number)
        return self._kind if is_hit and not self.is_calm and verb in faults.KINDS[self._kind] else None

    def _cast(self):
        self._in_turn(STORIES[self._name])


def race_violations(name, posix, stride=1):
    """Yields each violation, with the arguments of the `Race` that shows it. One overlap in `stride` is tried."""
    for stop in itertools.count():
        for until in itertools.count(stop % stride, stride):
            world = Race(name, posix, stop, until).run()
            yield from ((violation, (name, posix, stop, until)) for violation in world.model.violations)
            if world.second_changes <= until:
                break
        if world.first_calls <= stop:
            return


def nth_call_violations(name, posix, kind, lasts=False, stride=1):
    for number in itertools.count(1, stride):
        world = NthCall(name, posix, number, kind, lasts).run()
        yield from ((violation, (name, posix, number, kind, lasts)) for violation in world.model.violations)
        if world.calls < number:
            return


def all_violations():
    for name, posix in itertools.product(RACES, (False, True)):
        yield from race_violations(name, posix)
    for name, fault in itertools.product(STORIES, FAULTS):
        yield from nth_call_violations(name, *fault)
