"""An evaluator follows the run in random schedules. The judge's other rules show that it disturbs no trainer."""

import contextlib

from dist_ckpt.errors import StorageError
from dist_ckpt.reader.run import SavedRun
from tests.simulation import sweeps
from tests.simulation.actors import Actor
from tests.simulation.world import World


class Follower(Actor):
    is_reader = True

    def __init__(self, world, timeout=3):
        super().__init__(world, "follow", world.disks["one"])
        self.taken, self._timeout = [], timeout

    def work(self, rank, process):
        following = SavedRun(self.store(process, self.disk)).follow(self._timeout)
        for _ in range(4):
            with contextlib.suppress(StorageError):
                self._take(following, process)
                return
            if not self.troubled:
                self.model.violation("a follower failed needlessly")

    def _take(self, following, process):
        while True:
            floor, losses = self.model.floors.get(self.disk), self.disk.losses
            checkpoint = next(following, None)
            if checkpoint is None:
                break
            saved = self.model.saves[checkpoint._summary.job_id, checkpoint.location.rpartition("/")[2]]
            if saved.manifest is None:
                self.model.violation("a follower took a checkpoint that was not committed")
            if saved in self.taken:
                self.model.violation("a follower took a checkpoint twice")
            if any(saved in earlier.line for earlier in self.taken) and self.disk.losses == self.disk_losses:
                self.model.violation("a follower took a checkpoint after its successor")
            self.taken.append(saved)
            process.sleep(self.world.rng.choice((0, 0.5)))
        is_intact = not self.model.has_rot and losses == self.disk.losses == self.disk_losses
        if floor and is_intact and all(saved.order < floor.order for saved in self.taken):
            self.model.violation("a follower missed the newest checkpoint")

    def _change(self, *arguments):
        self.model.violation("a follower wrote to the store")

    def store(self, process, disk):
        store = super().store(process, disk)
        store._change = self._change
        return store


class FollowedWorld(World):
    def _cast(self):
        super()._cast()
        self.follower = Follower(self).start(self.rng.choice((0, self.config.gap)))


def test_a_follower_takes_each_checkpoint_at_most_once_and_in_order():
    violations, taken = [], 0
    for seed in range(300):
        world = FollowedWorld(seed).run()
        violations += [(seed, violation) for violation in world.model.violations]
        taken += len(world.follower.taken)
    assert violations == [] and taken > 200


def test_a_job_overtakes_a_follower_at_each_of_its_calls(monkeypatch):
    race = ([sweeps.job(sweeps.SAVE * 4)], lambda world: Follower(world, 0), sweeps.job(sweeps.SAVE * 2))
    monkeypatch.setitem(sweeps.RACES, "a follower and a job", race)
    assert list(sweeps.race_violations("a follower and a job", False)) == []
