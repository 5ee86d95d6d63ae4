"""Nodes that die, return and are renumbered, their disks, and the judge of the checkpoints on them."""

import collections
import json
from dataclasses import dataclass, field

from tests.simulation import faults
from tests.simulation.model import MANIFEST
from tests.simulation.store import Disk

POOL = 5
NOTES = "notes.txt"  # a file of the user's


@dataclass(eq=False)
class Stretch:
    """One job's life from one full restore to the next."""

    trail: list = field(default_factory=list)  # every save that its state descends from, of either kind
    counted: list = field(default_factory=list)  # its own saves, and the local one that it went on from


class NodeStore(faults.FaultyStore):
    def __init__(self, world, process, disk):
        super().__init__(world, process, disk)
        self.deadline = 20.0

    def _change(self, path, data):
        world, disk = self.world, self.disk
        if disk.losses != self._losses and self.runtime.is_dead:
            return
        if data and disk.full_until > world.kernel.now:
            self._fail("No space left on device", "write", path)
        world.nodes.changing(self.runtime.actor, disk, path, data, is_flipped=world.is_flipping)
        disk.set(path, faults.flip(data, world.rng) if data and world.is_flipping else data)


class Nodes:
    def __init__(self, world):
        self.disks = [Disk(f"node{number}", posix=True) for number in range(POOL)]
        for disk in self.disks:
            disk.down_until = disk.full_until = 0.0
            disk.losses = 0
        self.restores = collections.Counter()
        self._world, self._model, self._lineup = world, world.model, self.disks[:]
        self._claims = []  # the disk, generation, job and stretch of each claim that was attempted or relied on
        self._files = collections.defaultdict(dict)  # by save: what its ranks wrote
        self._paths = {}  # by save: its folder within a node
        self._acknowledged, self._rots = [], 0
        self._harmed = set()  # saves that have lost a file through no fault of their job

    # What happens to the nodes.

    def assign(self, size):
        """Each rank's node. Mostly they are the last job's, or those with one replaced."""
        rng, lineup = self._world.rng, self._lineup
        change = rng.choice(("none", "none", "one", "one", "order", "all"))
        if change == "one":
            lineup.append(lineup.pop(rng.randrange(3)))
        elif change != "none":
            count = 3 if change == "order" else POOL
            lineup[:count] = rng.sample(lineup[:count], count)
        per_node = rng.choice((1, 1, 1, 2))
        return [lineup[rank // per_node] for rank in range(size)]

    def befall(self, event):
        """Returns the node, or None if nothing happened."""
        rng = self._world.rng
        disk = rng.choice(self._lineup[:3])
        files = [f"{path}/{name}" for path, held in disk.folders.items() for name, one in held.items() if one]
        if event == "lost node":
            for actor in (one for one in self._world.actors if one.has_begun and not one.has_ended):
                for process, node in zip(actor.processes, actor.nodes, strict=False):
                    if node is disk and not process.is_dead:
                        actor.lose(process)
            if rng.random() < 0.5:  # or else it keeps its disk, and may return
                disk.folders.clear()
                disk._unsynced.clear()
                disk.losses += 1
                self._harmed.update(self._paths)
            self._lineup.append(self._lineup.pop(self._lineup.index(disk)))
        elif not files:
            return None
        elif event == "node rot":
            path = rng.choice(files)
            self._harm(path)
            self._rots += 1
            disk.damage(disk.get(path), faults.flip(disk.get(path), rng))
        else:
            disk.set(f"{rng.choice(files).rpartition('/')[0]}/{NOTES}", b"mine")
            disk._unsynced.clear()
        return disk

    # What the stored bytes say.

    def changing(self, actor, disk, path, data, *, is_flipped):
        _, _, subfolder, folder, name = path.split("/")
        saved = actor.attempts.get(folder)
        if actor.is_reader:
            self._model.violation("a reader changed a node's folder")
        if data is not None and saved:
            self._files[saved].setdefault(name, data)
            self._paths[saved] = f"run/{subfolder}/{folder}"
        if data is not None and not is_flipped and (disk.get(path) is None or disk.get(path) == data):
            return
        if name == NOTES:
            self._model.violation("a file of the user's was deleted")
        if data is None and disk.get(path) is not None:
            self._check_deletion(actor, disk, path)
        self._harm(path, but=None if data is not None else actor)

    def _harm(self, path, but=None):
        self._harmed.update(one for one, where in self._paths.items() if f"/{where}/" in path and one.job is not but)

    def _check_deletion(self, actor, disk, path):
        newest = {saved.job: saved for saved in self._acknowledged}
        for saved in newest.values():
            is_its_file = path.startswith(f"{disk.name}/{self._paths[saved]}/")
            if not is_its_file or disk.get(path) != self._files[saved].get(path.rpartition("/")[2]):
                continue
            if saved.job is actor and saved in actor.stretch.counted and not actor.has_ended:
                self._model.violation("a job deleted its newest local checkpoint")
            is_successor = saved.job.disk is actor.disk and saved.job.disk_losses == actor.disk_losses
            if is_successor and saved.order[0] > actor.generation and saved.job.generation > actor.generation:
                self._model.violation("a fenced job deleted its successor's local checkpoint")

    def copies(self, saved, disks):
        """The fewest sound copies that any of its files has on these nodes."""
        folders = [disk.folders.get(f"{disk.name}/{self._paths[saved]}", {}) for disk in dict.fromkeys(disks)]
        return min(sum(one.get(name) == data for one in folders) for name, data in self._files[saved].items())

    # What users were told.

    def claiming(self, actor, generation):
        self._claims.append((actor.disk, generation, actor, actor.stretch))

    def acknowledged(self, saved):
        if saved not in self._acknowledged:
            self._acknowledged.append(saved)
            wanted = min(2, len(set(saved.job.nodes)))
            if saved not in self._harmed and self.copies(saved, saved.job.nodes) < wanted:
                self._model.violation("a local commit lacks a second copy")

    def watch_restore(self, actor):
        """Returns the function that judges its outcome."""
        stored = actor.disk.folders.get(f"{actor.disk.name}/run/generations", {})
        generation, since = max(map(int, stored), default=0), len(self._claims)
        owner = generation and json.loads(stored[f"{generation:06d}"])["job_id"]
        own = [
            stretch
            for *claim, stretch in self._claims
            if claim[:2] == [actor.disk, generation] and claim[2].job_id == owner
        ]
        owed = [saved for saved in self._acknowledged if own and saved in own[-1].trail and saved in own[-1].counted]
        floor = max(owed, key=lambda saved: saved.order, default=None)
        was_whole, rots = floor and self.copies(floor, actor.nodes), self._rots

        def judge(saved, tier, which):
            later = [
                stretch
                for index, (disk, number, _, stretch) in enumerate(self._claims)
                if disk is actor.disk and (index >= since or number > generation)
            ]
            self.restores[tier] += 1
            if tier == "local" and not any(saved in stretch.trail for stretch in own[-1:] + later):
                self._model.violation("a local checkpoint undid a rollback or a successor")
            if which != "latest" or not was_whole or later or not self.copies(floor, actor.nodes):
                return
            if rots != self._rots:  # damage that arrives in the middle of a restore may cost a fallback
                return
            unseen = [one for disk in actor.disks for one in self._model.commits(disk) if one not in known_to(floor)]
            # Two copies of a run may give two checkpoints one folder, and then neither is of any use.
            has_twin = list(self._paths.values()).count(self._paths[floor]) > 1
            if actor.troubled or unseen or has_twin or self._model.has_rot or self._model.has_torn_checkpoint():
                return
            if saved is None or saved.order < floor.order or (saved is floor and tier != "local"):
                self._model.violation("a restore passed over a whole local commit")

        return judge

    def check_at_rest(self, last):
        """After a job has restored and saved with no fault."""
        saved = next((one for one in self._acknowledged if one.job is last), None)
        if saved is None:
            self._model.violation("a local save failed needlessly")
            return
        root = self._paths[saved].rpartition("/")[0]
        # Those of a copy of the run look like a successor's, and go after the next restore or generation.
        theirs = [path for one, path in self._paths.items() if one.order[0] > saved.order[0]]
        for disk in last.nodes:
            own = (path for path in disk.folders if path.startswith(f"{disk.name}/{root}/"))
            folders = [disk.folders[path] for path in own if path.partition("/")[2] not in theirs]
            if sum(any(name == MANIFEST or name.startswith("rank") for name in files) for files in folders) > 2:
                self._model.violation("a node holds more than two checkpoints")


def trail_to(saved):
    """An upload may write its first file after a later local save has, and is then missing from that one's trail."""
    own = (one for one in saved.job.attempts.values() if (saved.order[0], 0) < one.order <= saved.order)
    return list(dict.fromkeys([*saved.trail, *own]))


def known_to(saved):
    return saved.knows.union(*(one.knows for one in saved.trail))
