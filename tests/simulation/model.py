"""The judge. It sees the stored bytes and what users were told, and never asks the code under test."""

import json
import re
from dataclasses import dataclass, field

MANIFEST = "manifest.json"
_FOLDER = re.compile(r"step-(\d+)-g(\d+)-(\d+)")


@dataclass(eq=False)
class Saved:
    """One attempt to save."""

    folder: str
    job: object
    state: bytes
    parent: "Saved | None"
    loss: float | None
    trail: tuple = ()  # every earlier save of its state, of either kind and committed or not
    files: dict = field(default_factory=dict)  # as its ranks wrote them
    manifest: bytes | None = None
    is_acknowledged: bool = False
    is_fenced: bool = False  # whether a successor had taken over when its manifest was written

    def __post_init__(self):
        self.step, *order = map(int, _FOLDER.fullmatch(self.folder).groups())
        self.order = tuple(order)
        self.line = {self} | (self.parent.line if self.parent else set())
        # What it descends from, or was made in knowledge of.
        self.knows = {self} | (self.parent.knows if self.parent else set()) | self.job.knows

    def __repr__(self):
        return f"{self.folder} of {self.job.name}"


class Model:
    def __init__(self, world):
        self.violations = []
        self.saves = {}  # by job id and folder
        self.floors = {}  # for each disk, the newest checkpoint that it was said to hold
        self.pinned = []
        self.has_committed = False
        self._world = world
        self._by_manifest = {}
        self._vouched = set()  # (disk, saved) that a user was told about
        self._landed = set()  # (disk, saved) whose manifests were written
        self._rotten = set()  # (disk, saved) that were damaged from outside
        self._sound = {}  # what each damaged file held before

    def violation(self, text):
        self._world.note(None, "VIOLATION", text)
        self.violations.append(text)

    # What the stored bytes say.

    def committed_in(self, disk, folder):
        return self._by_manifest.get(disk.folders.get(f"{disk.name}/run/{folder}", {}).get(MANIFEST))

    def commits(self, disk):
        """Newest first."""
        found = (self.committed_in(disk, name) for name in disk.folders.get(f"{disk.name}/run", ()))
        return sorted(filter(None, found), key=lambda saved: saved.order, reverse=True)

    def is_whole(self, disk, saved):
        files = disk.folders.get(f"{disk.name}/run/{saved.folder}", {})
        return files.get(MANIFEST, b"") == saved.manifest and saved.files.items() <= files.items()

    def whole(self, disk):
        return [saved for saved in self.commits(disk) if self.is_whole(disk, saved)]

    def begun_in(self, disk):
        """All that has a folder there, committed or not."""
        names = disk.folders.get(f"{disk.name}/run", ())
        begun = [saved for saved in self.saves.values() if saved.folder in names and disk in saved.job.disks]
        return begun + self.commits(disk)  # a command may have copied them, for a job that had no backup

    def changed(self, actor, disk, path, before, data, *, is_flipped):
        _, _, folder, *rest = path.split("/")
        if folder == "fence" and data is not None and actor.is_reader and disk is actor.disk:
            self.violation("a reader fenced a job")
        if not folder.startswith("step-") or not rest or data is before:
            return
        if actor.is_reader and data is None and disk is actor.disk:
            self.violation("a reader deleted a file")
        if data is not None and rest != [MANIFEST]:
            saved = actor.attempts_in(disk).get(folder)
            if saved:
                saved.files[rest[0]] = self._sound.get(data, data)
            elif is_flipped and before is not None:  # over what another copier has verified, or is about to
                for saved in [saved for saved in self.saves.values() if saved.folder == folder]:
                    self.rot(disk, saved)
        elif data is not None:
            self._published(actor, disk, folder, data)
            self._landed.add((disk, self._by_manifest[data]))
        elif rest == [MANIFEST] and before in self._by_manifest:
            self._deleted(actor, disk, self._by_manifest[before])
        if before is not None:
            self.check_floor(disk)
            self.check_not_torn(disk, self.committed_in(disk, folder))

    def _published(self, actor, disk, folder, manifest):
        if manifest not in self._by_manifest:
            saved = self._by_manifest[manifest] = self.saves[json.loads(manifest)["summary"]["job_id"], folder]
            saved.manifest, self.has_committed = manifest, True
            if saved.parent and saved.order < saved.parent.order:
                self.violation("a checkpoint sorts before the one that it descends from")
            saved.is_fenced = any(other.has_fenced(actor, saved) for other in self._world.actors)
            return
        saved, floor = (
            self._by_manifest[manifest],
            actor.floors.get(disk) if actor.is_command else self.floors.get(disk),
        )
        overrides = floor and floor.order < saved.order and floor not in saved.knows
        if overrides and (actor.is_command or saved.step < floor.step):
            self.violation("a copy superseded a checkpoint that its history has not seen")

    def _deleted(self, actor, disk, saved):
        rest = self.whole(disk)
        if not rest or not saved.is_acknowledged or (disk, saved) in self._rotten:
            return
        files = disk.folders.get(f"{disk.name}/run/{saved.folder}", {})
        if (disk, saved) not in self._vouched and not saved.files.items() <= files.items():
            return  # a copier takes back a manifest that came after its files were swept
        head, every = rest[0], self._world.config.keep_at(disk).every
        if self._rotten_after(disk, head):  # the true head is that one, whose line may have left this behind
            return
        if saved not in head.knows and disk is not saved.job.disk and saved.step > head.step:
            self.violation("a checkpoint was deleted that the newest has not seen")
        # Whoever began before the newest was committed may be keeping another branch's checkpoints.
        if saved not in head.line or (head.job is not actor and not actor.knows_of(head)):
            return
        rest = [other for other in rest if other in head.line]
        if every and saved.step % every == 0 and all(other.step != saved.step for other in rest):
            self.violation("a keep_every checkpoint was deleted")
        if saved.loss is not None and not self._rotten and not self.has_better(self.commits(disk), saved):
            self.violation("the best checkpoint was deleted")

    def _rotten_after(self, disk, saved):
        return any(where is disk and other.order > saved.order for where, other in self._rotten)

    @staticmethod
    def has_better(others, saved):
        return any(other.loss is not None and other.loss <= saved.loss for other in others)

    def check_floor(self, disk):
        floor = self.floors.get(disk)
        if floor and not self.is_whole(disk, floor) and all(saved.order < floor.order for saved in self.whole(disk)):
            self.violation("the newest acknowledged checkpoint was lost")
            del self.floors[disk]
        if any(where is disk and not self.is_whole(disk, saved) for where, saved in self.pinned):
            self.violation("a pinned checkpoint was lost")

    def check_not_torn(self, disk, saved):
        if (disk, saved) in self._vouched and (disk, saved) not in self._rotten and not self.is_whole(disk, saved):
            self.violation("an acknowledged checkpoint has its manifest and lacks a file")

    def rot(self, disk, saved):
        """The disk itself has damaged this checkpoint. Nothing is promised until the next one is there."""
        self._rotten.add((disk, saved))
        self.floors.pop(disk, None)
        self.pinned = [pin for pin in self.pinned if pin != (disk, saved)]

    def rot_file(self, disk, before, damaged):
        self._sound[damaged] = self._sound.get(before, before)
        hit = {path.rpartition("/")[2] for path, files in disk.folders.items() if damaged in files.values()}
        for saved in self.saves.values():
            if saved.folder in hit and self._sound[damaged] in (*saved.files.values(), saved.manifest):
                self.rot(disk, saved)

    def cloned(self, actor, disk, path, data):
        """A job reads back only some of its clones, and a copier all."""
        folder = path.split("/")[2]
        saved = actor.attempts_in(disk).get(folder)
        if saved and not any(
            other.is_acknowledged
            and other.order[0] == saved.order[0]
            and self._sound.get(data, data) in other.files.values()
            for other in actor.attempts.values()
        ):
            self.violation("a file was cloned from what its generation had not committed")
        if data in self._sound:
            is_verified = self.committed_in(disk, folder) or disk.get(path) is not None  # and this clone came late
            for other in (
                [saved] if saved else [one for one in self.saves.values() if one.folder == folder and is_verified]
            ):
                self.rot(disk, other)

    def check_sharing(self, disk):
        """One bad file must leave one of the newest two steps whole, and all of a `keep_every` checkpoint."""
        keep, commits = self._world.config.keep_at(disk), self.commits(disk)
        inodes = {saved: set(map(id, disk.folders[f"{disk.name}/run/{saved.folder}"].values())) for saved in commits}
        line = [
            one for one in self.saves.values() if commits and one in commits[0].line and one.step != commits[0].step
        ]
        # One whose manifest has rotted was the one bad file.
        there = [one for one in line if one in inodes or (disk, one) in self._rotten]
        fallback = max(there, key=lambda one: one.order, default=None)
        is_shared = fallback in inodes and inodes[fallback] & inodes[commits[0]]
        if is_shared and disk is not fallback.job.disk:  # a copier also counts a commit that its job never heard of
            is_shared = not any(fallback.order < one.order < commits[0].order for one in commits)
        if keep.last != 1 and is_shared and not self._rotten_after(disk, commits[0]):
            self.violation("the newest two checkpoints share a file")
        for saved in (one for one in commits if keep.every and one.step % keep.every == 0):
            if any(inodes[saved] & inodes[other] for other in commits if other is not saved):
                self.violation("a keep_every checkpoint shares a file")

    def forget(self, disk):
        self.floors.pop(disk, None)
        self.pinned = [pin for pin in self.pinned if pin[0] is not disk]

    @property
    def has_rot(self):
        return bool(self._rotten)

    # What users were told.

    def acknowledged(self, disk, saved):
        if disk is saved.job.disk and not saved.is_acknowledged and saved.is_fenced:
            self.violation("a fenced save was acknowledged")
        saved.is_acknowledged |= disk is saved.job.disk
        self._vouched.add((disk, saved))
        # The news may come so late that a successor has replaced this checkpoint, and has then rotted.
        rotten = [other for where, other in self._rotten & self._vouched if where is disk]
        is_replaced = not self.is_whole(disk, saved) or disk is not saved.job.disk  # a copier also takes older ones
        if is_replaced and any(other.order > saved.order for other in rotten):
            return
        if (disk, saved) not in self._rotten and (disk not in self.floors or saved.order > self.floors[disk].order):
            self.floors[disk] = saved
        self.check_floor(disk)
        if self._world.config.incremental:
            self.check_sharing(disk)

    def restored_latest(self, saved, floors, skipped):
        """`floors` are those of the places that the restore could reach, from when it began."""
        for floor in floors:
            if saved is None:
                self.violation("a run with an acknowledged checkpoint started afresh")
            elif floor in saved.knows or (skipped and self._rotten):
                continue
            elif saved.step < floor.step or saved.order < floor.order:
                self.violation("a restore was older than an acknowledged checkpoint")

    def has_parted_histories(self):
        """Whether two checkpoints were made of which neither knew of the other, or two jobs had one generation."""
        saves = [saved for saved in self.saves.values() if saved.manifest]
        if any(one not in other.knows and other not in one.knows for one in saves for other in saves):
            return True
        # A job that the backup has failed may have missed a copy that was under way there.
        for one in (saved for saved in saves if saved.job.backup in saved.job.troubled):
            if any(
                one.job.disk is not other.job.disk and other not in one.line and one not in other.line
                for other in saves
            ):
                return True
        claims = (disk.folders.get(f"{disk.name}/run/generations", {}) for disk in self._world.disks.values())
        owners = {(name, json.loads(claim)["job_id"]) for files in claims for name, claim in files.items()}
        return len(owners) > len(dict(owners)) or bool(self._rotten)

    def has_torn_checkpoint(self):
        """A manifest that landed after its files were swept. Nobody was told that it is committed there."""
        return any(not self.is_whole(disk, saved) for disk, saved in self._landed - self._vouched)

    def folders_in_use(self, disk, every):
        """Those with data that count against the room, as pinned and `keep_every` ones do not."""
        root, used = f"{disk.name}/run", set()
        for name in disk.folders.get(root, ()):
            if name.startswith("step-") and any(file.startswith("rank") for file in disk.folders[f"{root}/{name}"]):
                is_multiple = every and int(name[5:13]) % every == 0 and MANIFEST in disk.folders[f"{root}/{name}"]
                if not is_multiple and name not in disk.folders.get(f"{root}/pins", ()):
                    used.add(name)
        return used

    def is_jammed(self, disk, job):
        """Nothing is deleted on account of a damaged checkpoint, so only its owner can make room on such a disk."""
        newest = self.whole(disk)[:1]
        return disk in job.troubled and any(
            where is disk and all(saved.order > one.order for one in newest) for where, saved in self._rotten
        )

    def check_at_rest(self, last, backup):
        """After a job has restored and saved with no fault."""
        config, disk = self._world.config, last.disk
        if backup and not self.is_whole(backup, last.head) and not self.is_jammed(backup, last):
            self.violation("the backup did not catch up")
        for place in (place for place in last.disks if not self.is_jammed(place, last)):
            keep = config.keep_at(place)
            used = self.folders_in_use(place, keep.every)
            if any(MANIFEST not in place.folders[f"{place.name}/run/{name}"] for name in used):
                self.violation("the remains of a save or a copy were not swept")
            current = [saved for saved in self.commits(place) if saved.folder in used and saved in last.head.line]
            if keep.last and len(current) > keep.last + bool(config.best_rule) + (place is disk and bool(backup)):
                self.violation("more is kept than the manual says")
        acknowledged = [saved for saved in self.saves.values() if saved.is_acknowledged and saved.loss is not None]
        is_plain = config.cast == "jobs" and not self._rotten
        if is_plain and not all(self.has_better(self.whole(disk), saved) for saved in acknowledged):
            self.violation("a takeover cost the best checkpoint")
