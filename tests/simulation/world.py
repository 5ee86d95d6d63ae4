"""One schedule: a seed draws the settings, the actors and the faults, and the model judges what happens."""

import contextlib
import functools
import random
from dataclasses import dataclass

from greenlet import getcurrent

from dist_ckpt.errors import CorruptCheckpointError, DivergedError, StorageError
from dist_ckpt.events import log
from dist_ckpt.format.manifest import BestRule
from dist_ckpt.protocol.local import serving
from dist_ckpt.run import incremental
from dist_ckpt.run.retention import Keep
from tests.simulation import faults
from tests.simulation.actors import Command, Trainer
from tests.simulation.kernel import Kernel, Process
from tests.simulation.model import Model
from tests.simulation.nodes import Nodes
from tests.simulation.store import Disk

# Who may follow the first trainer.
CASTS = {
    "jobs": ("train", "train", "train", "read"),
    "commands": ("train", "train", "rollback", "start over", "prune", "pin", "read"),
    "backed up": ("train", "train", "rollback", "read", "pin", "prune the backup", "copy", "train alone"),
    "copies": ("train", "rollback", "copy", "copy", "prune the backup", "train in the copy", "copy back", "pin"),
    "two disks": ("train", "train", "train", "train", "train alone", "rollback", "read", "copy"),
}
COPIED = ("backed up", "copies", "two disks")
CALLS = ("save", "save", "save", "save_async", "save_async", "milestone", "go back", "train")
FEATURES = ("incremental", "nodes")
LOCAL_CALLS = ("save_locally",) * 5 + ("save_async", "save_async", "save", "go back", "milestone")
NODE_EVENTS = ("lost node", "lost node", "node rot", "node rot", "a user's file")
# Besides the faults of single calls.
EVENTS = ("rot", "lost disk", "backup down at the start")
# Each schedule has one of these too, so that few pass without a fault.
COMMON = [kind for kind, verbs in faults.KINDS.items() if len(verbs) > 2]


@dataclass
class Config:
    cast: str
    keep: Keep
    backup_keep: Keep
    best_rule: BestRule | None
    rollbacks: bool
    kinds: list[str]
    has_room: bool  # for more than the manual asks for
    rate: float  # of faults, for each call
    stalls: tuple[float, ...]
    skew: float
    pace: float  # the longest step
    gap: float  # between the starts of two actors
    incremental: bool = False
    nodes: bool = False
    small_bytes: int = serving.SMALL_BYTES

    @staticmethod
    def drawn(rng):
        choose, cast = rng.choice, rng.choice(list(CASTS))
        return Config(
            cast=cast,
            keep=Keep(choose((1, 1, 2)), choose((None, None, 3))),
            backup_keep=choose((Keep(1), Keep(1), Keep(2, 3), Keep())),
            best_rule=choose((None, BestRule("loss", "min", 1))),
            rollbacks="rollback" in CASTS[cast],
            kinds=[kind for kind in (*faults.KINDS, *EVENTS) if rng.random() < 0.25] + [choose(COMMON)],
            has_room=rng.random() < 0.7,
            rate=choose((0.005, 0.01, 0.03)),
            stalls=choose(((0.3, 1), (1, 3), (0.3, 3, 400))),
            skew=choose((0, 0, 60)),
            pace=choose((0, 0.3)),
            gap=choose((0.1, 0.5, 2, 100)),
        )

    def add(self, feature, rng):
        """Its draws come after the others, so that a seed's plain schedule stays as it is."""
        if feature == "incremental":
            self.incremental, self.rate = True, self.rate / 3  # its jobs make more calls
            self.keep = Keep(rng.choice((1, 2, 2, 3)), rng.choice((None, None, 5)))
            self.backup_keep = rng.choice((Keep(1), Keep(2), Keep(2, 5), Keep()))
            self.kinds += ["rot"] * (rng.random() < 0.5)
        if feature == "nodes":
            self.nodes, self.rate, self.small_bytes = (
                True,
                self.rate / (1 if self.incremental else 4),
                rng.choice((0, self.small_bytes)),
            )
            self.kinds += NODE_EVENTS

    def keep_at(self, disk):
        return self.backup_keep if disk.name == "backup" else self.keep


class World:
    def __init__(self, seed, *, trace=False, features=()):
        self.rng = random.Random(seed)
        self.kernel, self.config, self.model = Kernel(self.rng), Config.drawn(self.rng), Model(self)
        for feature in features:
            self.config.add(feature, self.rng)
        self.disks = {name: self._new_disk(name) for name in ("one", "two", "backup")}
        self.nodes = Nodes(self) if self.config.nodes else None
        self.trace = [] if trace else None
        self.actors, self.calls, self.clones, self.faults = [], 0, 0, []
        self.is_calm = self.is_flipping = self.has_rolled_back = False
        self._outside = Process(self.kernel, "outside")
        self._kinds = {
            verb: [kind for kind in self.config.kinds if verb in faults.KINDS.get(kind, ())]
            for verb in faults.KINDS["kill"]
        }
        if trace:
            self.note(None, self.config, {name: disk.posix for name, disk in self.disks.items()})

    def run(self):
        log.addFilter(self._on_log)
        # Files this small would all be read back at every save. Now they take turns, as large ones do.
        checked_bytes, incremental._CHECKED_BYTES = incremental._CHECKED_BYTES, 1
        # Twelve bytes would never be relayed, and a stall would be polled through in real time.
        served = serving.SMALL_BYTES, serving._IDLE_PAUSE
        serving.SMALL_BYTES, serving._IDLE_PAUSE = self.config.small_bytes, 5.0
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
            incremental._CHECKED_BYTES = checked_bytes
            serving.SMALL_BYTES, serving._IDLE_PAUSE = served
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

    def later(self, seconds, effect, note="a write lands late"):
        def land():
            if note:
                self.note(None, note)
            with contextlib.suppress(StorageError):
                effect()

        self.kernel.spawn(self._outside, land, seconds)

    def lose_power(self, process):
        for actor in self.actors:
            if actor.has_begun:
                actor.kill()
        for disk in self.nodes.disks if self.nodes else ():
            disk.lose_power(self.rng)
        for disk in self.disks.values():
            disk.lose_power(self.rng)
            self.model.check_floor(disk)
            for saved in self.model.commits(disk):
                self.model.check_not_torn(disk, saved)

    def lacks_room(self, disk, path, data):
        """A full disk still takes empty files. A small one has just the room that the manual asks for."""
        if not data:
            return False
        keep, folder = self.config.keep_at(disk), path.split("/")[2]
        if disk.full_until > self.kernel.now:
            return True
        if self.config.has_room or keep.last is None or not path.endswith(".safetensors"):
            return False
        room = keep.last + 1 + bool(self.config.best_rule) + (disk.name != "backup" and self.config.cast in COPIED)
        return len(self.model.folders_in_use(disk, keep.every) | {folder}) > room

    def _new_disk(self, name):
        kind = self.rng.random()
        disk = Disk(name, posix=kind < 0.5, versioned=kind > 0.85)
        disk.down_until = disk.full_until = 0.0
        disk.losses = 0
        disk.can_clone = not self.config.incremental or self.rng.random() < 0.9
        return disk

    def _on_log(self, record):
        process = getattr(getcurrent(), "process", None)
        if self.trace is not None:
            self.note(process, "logs:", record.getMessage())
        if process and process.actor and "backup cannot be reached" in record.msg:
            process.actor.missed_backup = True
        return False

    def _cast(self):
        rng, config, start = self.rng, self.config, 0.0
        for kind in ["train", *rng.choices(CASTS[config.cast], k=rng.randint(2, 3))]:
            if rng.random() < 0.3:
                self.later(start, functools.partial(self._befall, rng.choice(EVENTS)), "")
            self._actor(kind).start(start)
            if config.incremental:  # damage in the middle of a job is what its clones hand on
                self.later(start + 2 * rng.random(), functools.partial(self._befall, "rot"), "")
            for _ in range(rng.randint(0, 2) if config.nodes else 0):
                self.later(start + 3 * rng.random(), functools.partial(self._befall, rng.choice(NODE_EVENTS)), "")
            start += 2 * config.gap * rng.random()

    def _actor(self, kind):
        rng, cast, backup = self.rng, self.config.cast, self.disks["backup"]
        disk = self.disks[rng.choice(("one", "two")) if cast == "two disks" else "one"]
        if kind in ("prune", "pin", "prune the backup"):
            return Command(self, kind.split()[0], backup if "backup" in kind else disk)
        if kind in ("copy", "copy back"):
            source, target = (disk, backup) if kind == "copy" else (backup, disk)
            return Command(self, "backup", source, target, rng.choice((None, None, "latest")))
        script = [] if kind == "read" else rng.choices(CALLS, k=rng.randint(1, 3))
        script += rng.choices(CALLS[:5], k=rng.randint(1, 4)) if script and self.config.incremental else []
        script += rng.choices(LOCAL_CALLS, k=rng.randint(1, 4)) if script and self.config.nodes else []
        script = rng.sample(script, min(len(script), rng.randint(1, 5))) if self.config.nodes else script
        script += ["preempt"] * (kind != "read" and rng.random() < 0.15)
        begin = kind if kind in ("rollback", "start over") else "latest"
        has_backup = cast in ("backed up", "two disks") and kind != "train alone"
        where = backup if kind == "train in the copy" else disk
        return Trainer(self, kind.split()[0], where, script, begin, backup if has_backup else None)

    def _befall(self, event):
        rng, disk = self.rng, self.disks[self.rng.choice(("one", "two"))]
        if event not in self.config.kinds:
            return
        if event in NODE_EVENTS:
            if not (disk := self.nodes.befall(event)) or event == "a user's file":
                return
        elif event == "backup down at the start" and self.config.cast in COPIED:
            self._take_backup_down()
            if rng.random() < 0.5:
                self.later(0.4 * rng.random(), self._take_backup_down, "the backup goes down again")
        elif event == "lost disk" and self.config.cast == "two disks":
            for actor in self.actors:
                if actor.has_begun and actor.disk is disk:
                    actor.kill()
            self.model.forget(disk)
            disk.folders.clear()
            disk.remnants.clear()
            disk.losses += 1
        elif event == "rot" and (whole := self.model.whole(disk := self._disk_to_rot(disk))):
            inode = disk.get(f"{disk.name}/run/{whole[0].folder}/{rng.choice([*whole[0].files, 'manifest.json'])}")
            self.model.rot_file(disk, inode, disk.damage(inode, faults.flip(inode, rng)))
        else:
            return
        self.faults.append(event)
        self.note(None, f"FAULT: {event}", disk.name)

    def _disk_to_rot(self, drawn):
        return self.disks[self.rng.choice(("one", "one", drawn.name, "backup"))] if self.config.incremental else drawn

    def _take_backup_down(self):
        self.disks["backup"].down_until = self.kernel.now + self.rng.choice((0.05, 0.3, 3)) * self.rng.random()

    def _finale(self):
        """Once the faults have stopped, a job restores, saves and backs up. Its owner follows an error's advice."""
        self.is_calm = True
        self.kernel.now += 2000
        self.note(None, "the faults stop")
        for actor in self.actors:
            actor.kill()
        disk = self.disks["one"]
        backup = self.disks["backup"] if self.config.cast in COPIED else None
        last = self._last_job(disk, backup)
        if isinstance(last.error, DivergedError):
            chosen = self.rng.choice((disk, backup))
            if whole := self.model.whole(chosen):
                last = self._last_job(disk, backup, source=(chosen, whole[0]))
        elif isinstance(last.error, CorruptCheckpointError):
            last = self._last_job(disk, backup, "start over")
        if "two different runs" in str(last.error):
            backup = None
            last = self._last_job(disk, backup)
        # Only its owner can make room on a small disk whose every checkpoint has rotted.
        is_excused = self.model.has_rot and (not isinstance(last.error, StorageError) or last.head is None)
        is_excused |= self.model.is_jammed(disk, last)
        if not last.has_ended or (last.error and not is_excused):
            self.model.violation("the run is stuck")
        elif not last.error:
            self.model.check_at_rest(last, backup)
            if self.nodes:
                self.nodes.check_at_rest(last)

    def _last_job(self, disk, backup, begin="latest", source=None):
        last = Trainer(self, "last", disk, ["save"], begin, backup, size=2 if self.nodes else 1)
        last.source = source
        last.start()
        self.kernel.run(5000)
        return last
