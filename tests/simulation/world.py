"""One schedule: a seed draws the settings, the actors and the faults, and the model judges what happens."""

import contextlib
import random
from dataclasses import dataclass

from greenlet import getcurrent

from dist_ckpt.errors import CheckpointError, StorageError
from dist_ckpt.events import log
from dist_ckpt.format.manifest import BestRule
from dist_ckpt.run.retention import Keep
from tests.simulation import faults
from tests.simulation.actors import Command, Trainer
from tests.simulation.kernel import Kernel, Process
from tests.simulation.model import Model
from tests.simulation.store import Disk

CASTS = {
    "jobs": ("train", "train", "train", "read"),
    "commands": ("train", "train", "rollback", "prune", "pin", "read"),
}
CALLS = ("save", "save", "save_async", "save_async", "milestone", "go back", "train")
FAULTS = ("kill", "kill one rank", "error", "stall", "lost reply", "late write", "power loss")


@dataclass
class Config:
    cast: str
    keep: Keep
    backup_keep: Keep
    best_rule: BestRule | None
    rollbacks: bool
    kinds: list[str]
    rate: float  # of faults, for each call
    stalls: tuple[float, ...]
    skew: float
    pace: float  # the longest step
    gap: float  # between the starts of two actors

    @staticmethod
    def drawn(rng):
        choose, cast = rng.choice, rng.choice(list(CASTS))
        return Config(
            cast=cast,
            keep=Keep(choose((1, 1, 2)), choose((None, None, 3))),
            backup_keep=choose((Keep(1), Keep(1), Keep(2, 3), Keep())),
            best_rule=choose((None, BestRule("loss", "min", 1))),
            rollbacks="rollback" in CASTS[cast],
            kinds=[kind for kind in FAULTS if rng.random() < 0.4] or [choose(FAULTS)],
            rate=choose((0.01, 0.02, 0.04)),
            stalls=choose(((0.3, 1), (1, 3), (0.3, 3, 400))),
            skew=choose((0, 0, 60)),
            pace=choose((0, 0.3)),
            gap=choose((0.1, 0.5, 2)),
        )

    def keep_at(self, disk):
        return self.backup_keep if disk.name == "backup" else self.keep


class World:
    def __init__(self, seed, *, trace=False):
        self.rng = random.Random(seed)
        self.kernel, self.config, self.model = Kernel(self.rng), Config.drawn(self.rng), Model(self)
        self.disks = {name: self._new_disk(name) for name in ("one", "two", "backup")}
        self.trace = [] if trace else None
        self.actors, self.calls, self.faults = [], 0, []
        self.is_calm = self.is_flipping = self.has_rolled_back = False
        self._outside = Process(self.kernel, "outside")
        self._kinds = {
            verb: [kind for kind in self.config.kinds if verb in faults.KINDS[kind]] for verb in faults.KINDS["kill"]
        }
        if trace:
            self.note(None, self.config, {name: disk.posix for name, disk in self.disks.items()})

    def run(self):
        log.addFilter(self._on_log)
        try:
            self._cast()
            self.kernel.run(20_000)
            if any(not actor.has_ended for actor in self.actors):
                self.model.violation("an actor hung")
            self._finale()
        finally:
            self.is_calm = True
            violations, self.model.violations = self.model.violations, []  # what follows is only unwinding
            self.kernel.end()
            self.model.violations = list(dict.fromkeys(violations))
            log.removeFilter(self._on_log)
        return self

    def note(self, process, *words):
        if self.trace is not None:
            self.trace.append(
                f"{self.kernel.now:9.3f} {process.name if process else '':12} " + " ".join(map(str, words))
            )

    def draw_fault(self, actor, verb):
        self.calls += 1
        if self.is_calm:
            return None
        if self.rng.random() < self.config.rate * (2 if verb in faults.CHANGES else 1) and self._kinds[verb]:
            return self.rng.choice(self._kinds[verb])
        return None

    def fired(self, process, disk, kind, verb, path):
        self.faults.append(kind)
        self.note(process, verb, path, f"FAULT: {kind}")
        if kind not in faults.LIES:  # one odd answer excuses no failure
            process.actor.troubled.add(disk)

    def later(self, seconds, effect):
        def land():
            self.note(None, "a write lands late")
            with contextlib.suppress(StorageError):
                effect()

        self.kernel.spawn(self._outside, land, seconds)

    def lose_power(self, process):
        for actor in self.actors:
            if actor.has_begun:
                actor.kill()
        for disk in self.disks.values():
            disk.lose_power(self.rng)
            self.model.check_floor(disk)
            for saved in self.model.commits(disk):
                self.model.check_not_torn(disk, saved)

    def lacks_room(self, disk, path, data):
        return disk.is_full

    def has_torn_checkpoint(self):
        """A manifest that landed after a successor had swept its files. Nobody was told that it is committed."""
        unfinished = (saved for saved in self.model.saves.values() if saved.manifest and not saved.is_acknowledged)
        return any(not self.model.is_whole(saved.job.disk, saved) for saved in unfinished)

    def _new_disk(self, name):
        disk = Disk(name, posix=self.rng.random() < 0.5)
        disk.down_until, disk.is_full = 0.0, False
        return disk

    def _on_log(self, record):
        process = getattr(getcurrent(), "process", None)
        if self.trace is not None:
            self.note(process, "logs:", record.getMessage())
        if process and process.actor and "backup cannot be reached" in record.msg:
            process.actor.missed_backup = True
        return False

    def _cast(self):
        rng, disk, start = self.rng, self.disks["one"], 0.0
        for kind in ["train", *rng.choices(CASTS[self.config.cast], k=rng.randint(2, 3))]:
            if kind in ("prune", "pin"):
                actor = Command(self, kind, disk)
            else:
                script = [] if kind == "read" else rng.choices(CALLS, k=rng.randint(1, 4))
                script += ["preempt"] * (kind != "read" and rng.random() < 0.15)
                actor = Trainer(self, kind, disk, script, "rollback" if kind == "rollback" else "latest")
            actor.start(start)
            start += 2 * self.config.gap * rng.random()

    def _finale(self):
        """Once the faults have stopped, a job restores and saves."""
        self.is_calm = True
        self.kernel.now += 2000
        self.note(None, "the faults stop")
        for actor in self.actors:
            actor.kill()
        last = Trainer(self, "last", self.disks["one"], ["save"]).start()
        self.kernel.run(5000)
        if not last.has_ended or isinstance(last.error, CheckpointError):
            self.model.violation("the run is stuck")
