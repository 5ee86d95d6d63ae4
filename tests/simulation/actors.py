"""Who works on the run: jobs of several ranks, and the commands. They call the same code as the real ones do."""

import contextlib
import functools

from dist_ckpt import errors
from dist_ckpt.errors import CheckpointError, CheckpointNotFoundError, FencedError, Preempted, StorageError
from dist_ckpt.format.manifest import Provenance
from dist_ckpt.protocol.job import Job
from dist_ckpt.protocol.milestone import MilestoneCall
from dist_ckpt.protocol.settings import Settings
from dist_ckpt.run.prune import prune
from dist_ckpt.run.run import Run
from dist_ckpt.tools.copy import CopyCommand
from dist_ckpt.tools.pinning import pin
from tests.simulation.faults import FaultyStore
from tests.simulation.kernel import Process
from tests.simulation.model import Saved
from tests.simulation.nodes import NodeStore, Stretch, known_to, trail_to
from tests.simulation.ranks import Evaluation, MemoryGroup, Network, State, StateLoader, StateShard


class Actor:
    is_command = is_reader = False
    nodes = ()

    def __init__(self, world, kind, disk, size=1):
        self.world, self.model, self.disk = world, world.model, disk
        self.name = f"{kind}{len(world.actors)}"
        skew = world.config.skew * (2 * world.rng.random() - 1)
        self.processes = [Process(world.kernel, f"{self.name}.{rank}", self, skew) for rank in range(size)]
        self.attempts = {}  # by folder
        self.troubled = set()  # the disks that have failed it
        self.error = None
        self.has_begun = self.has_ended = False
        self.disk_losses = 0
        self._earlier = set()
        self._running = size
        world.actors.append(self)

    def start(self, delay=0.0):
        for rank, process in enumerate(self.processes):
            self.world.kernel.spawn(process, functools.partial(self._main, rank, process), delay)
        return self

    def kill(self, process=None):
        self.has_ended = True
        for process in self.processes:
            process.is_dead = True

    def lose(self, process):
        self.kill()

    def knows_of(self, saved):
        """Whether that checkpoint's job had committed before this actor began."""
        return saved.job in self._earlier

    def has_fenced(self, job, saved):
        return False

    def attempts_in(self, disk):
        return self.attempts if disk is self.disk else {}

    def store(self, process, disk):
        return FaultyStore(self.world, process, disk)

    def on_event(self, event):
        self.world.note(self.processes[0], event.kind, event.location, event.detail)
        if event.kind == "backed_up":
            name, _, folder = event.location.removeprefix("sim://").split("/")
            disk = self.world.disks[name]
            if saved := self.model.committed_in(disk, folder):
                self.model.acknowledged(disk, saved)

    def _main(self, rank, process):
        if not self.has_begun:
            self.has_begun, self.disk_losses = True, self.disk.losses
            self.floors = dict(self.model.floors)
            self._earlier = {saved.job for saved in self.model.saves.values() if saved.is_acknowledged}
        try:
            self.work(rank, process)
        except Preempted:
            pass
        except CheckpointError as error:
            self.world.note(process, "ends with", repr(error))
            self.error = self.error or error
            if not self.may_fail_with(error):
                self.model.violation(f"{self.name.rstrip('0123456789')} failed needlessly with {type(error).__name__}")
        self._running -= 1
        if not self._running:
            self.kill()  # its daemon threads end with it

    def may_fail_with(self, error):
        if type(error) is CheckpointError:  # any other exception, as it crosses the ranks
            return False
        if isinstance(error, errors.UsageError):
            return self.model.has_parted_histories()
        if "start_over" in str(error):
            return self.model.has_committed
        if "is being deleted" in str(error) or "deletion that began" in str(error):
            return self.is_command
        if isinstance(error, StorageError | errors.RankLostError | errors.CorruptCheckpointError):
            return bool(self.troubled - set(self.nodes)) or self.model.has_rot or self.model.has_torn_checkpoint()
        return isinstance(error, CheckpointNotFoundError)


class Trainer(Actor):
    """`begin` is "latest", "rollback" or "start over". With an empty `script` it only reads and evaluates."""

    def __init__(self, world, kind, disk, script, begin="latest", backup=None, size=None):
        rng = world.rng
        super().__init__(world, kind, disk, size or rng.choice((1, 2, 2, 3, 3) if world.nodes else (1, 1, 2, 2, 3)))
        self.backup, self.disks, self.is_reader = backup, [disk, backup] if backup else [disk], not script
        self.knows, self.head, self.losses = set(), None, {}
        self.generation = 0  # the highest that it is known to hold
        self.missed_backup = self.is_registered = False
        self.source = None
        self._begin, self._which = begin, None
        self._networks = [Network(world.kernel, len(self.processes)) for _ in range(3)]
        self.stretch, self.job_id = Stretch(), None
        if world.nodes and (world.is_calm or rng.random() < 0.9):
            self.nodes = world.nodes.assign(len(self.processes))
        self.script = script
        self._pauses = [world.config.pace * rng.random() for _ in self.script]
        self._gives_up = world.is_calm or rng.random() < 0.3

    def lose(self, process):
        process.is_dead = True
        self._running -= 1
        self.troubled.add(self.disk)
        for network in self._networks:
            network.break_down()
        if not self._running:
            self.kill()

    def has_fenced(self, job, saved):
        if self is job or self.generation <= saved.order[0]:
            return False
        shares_backup = self.is_registered and job.is_registered and self.backup not in job.troubled
        return (self.disk is job.disk and self.disk_losses == job.disk_losses) or shares_backup

    def may_fail_with(self, error):
        if isinstance(error, FencedError):
            return any(other is not self and other.has_begun and not other.is_reader for other in self.world.actors)
        return super().may_fail_with(error)

    def work(self, rank, process):
        config, size = self.world.config, len(self.processes)
        state = State(3 if config.incremental else 1)
        settings = Settings(
            self.store(process, self.disk),
            config.keep_at(self.disk),
            config.best_rule,
            start_over=self._begin == "start over",
            backup=self.backup and self.store(process, self.backup),
            backup_keep=config.backup_keep,
            backup_timeout=30.0,
            provenance=Provenance,
            incremental=config.incremental,
            local_dir=NodeStore(self.world, process, self.nodes[rank]) if self.nodes else None,
            node=self.nodes[rank].name if self.nodes else "",
        )
        groups = [MemoryGroup(network, process, rank) for network in self._networks]
        shard, spare = (StateShard(state, rank, size, self._on_write) for _ in range(2))
        try:
            job = Job(settings, *groups[:2], shard, self.on_event, (groups[2], spare) if self.nodes else None)
        except CheckpointError:
            groups[0].close()
            raise
        if rank == 0:
            self.job_id = job.coordinator.lease.job_id
        try:
            self._train(job, state, StateLoader(state, rank, size), process)
        except (CheckpointError, Preempted):
            job.abandon()
            raise
        job.close()

    def on_event(self, event):
        super().on_event(event)
        if event.kind == "committed":
            self.head = self.attempts[event.location.rpartition("/")[2]]
            self.model.acknowledged(self.disk, self.head)
        elif event.kind == "committed_locally":
            self.world.nodes.acknowledged(self.attempts[event.location.rpartition("/")[2]])

    def _train(self, job, state, loader, process):
        if self._begin != "latest":
            self.world.has_rolled_back = True
        if self._begin == "start over":
            if job.group.rank == 0:
                self._note_known()
            state.stir(self.name.encode())
        elif self._begin == "rollback":
            if self._which is None:
                self._which = self.world.rng.choice([one.step for one in self.model.commits(self.disk)] or [1])
            self._restore(job, state, loader, self._which)
        else:
            self._restore(job, state, loader, "latest")
        if self.is_reader:
            self._evaluate(job, state)
            return
        self._claim(job)
        for call, pause in zip(self.script, self._pauses, strict=True):
            process.sleep(pause)
            try:
                self._step(job, state, loader, call)
            except StorageError:
                if self._gives_up or not self.troubled:
                    raise

    def _step(self, job, state, loader, call):
        state.train()
        if call == "go back":
            if self.world.config.rollbacks and state.step > 2:
                self.world.has_rolled_back = True
                self._restore(job, state, loader, state.step - 2)
                self._claim(job)
        elif call == "milestone":
            self._evaluate(job, state)
        elif call == "preempt":
            job.save_and_stop(state.step, self._metrics(state))
        elif call == "save_locally":
            if self.nodes:
                job.save_locally(state.step, self._metrics(state))
        elif call != "train":
            getattr(job, call)(job.meet("save", state.step), self._metrics(state))

    def _metrics(self, state):
        return {"loss": self.losses.setdefault(state.data, state.data[0] + state.data[1] / 256 + state.data[2] / 2**16)}

    def _claim(self, job):
        job.claim()
        if job.group.rank == 0:
            self._note_claim(job.coordinator.lease.generation, job.coordinator.lease.job_id)
            if self.world.nodes:
                self.world.nodes.claiming(self, self.generation)

    def _note_claim(self, generation, job_id):
        claim = self.backup and self.backup.get(f"{self.backup.name}/run/generations/{generation:06d}")
        self.generation, self.is_registered = generation, bool(claim) and job_id.encode() in claim
        self._note_known()

    def _note_known(self, earlier=None):
        """A job that takes over supersedes all that is in its places, unless it was told that one is down."""
        for disk in [self.disk] if self.missed_backup else self.disks:
            for saved in self.model.begun_in(disk) + (earlier or {}).get(disk, []):
                self.knows |= saved.knows

    def _restore(self, job, state, loader, which):
        floors = {disk: (self.model.floors.get(disk), disk.losses) for disk in self.disks}
        job.meet("restore", 0)
        if job.group.rank == 0:
            self.missed_backup = False
        source = self.source and self.store(job.runtime, self.source[0]).child(self.source[1].folder)
        before = {disk: self.model.begun_in(disk) for disk in self.disks} if job.group.rank == 0 else {}
        judge = self.world.nodes.watch_restore(self) if self.nodes and job.group.rank == 0 and not source else None
        done = job.restore(loader, which, source)
        summary = done and done.checkpoint.summary
        saved = self.model.saves[summary.job_id, summary.id.folder] if done else None
        if saved and (state.step, state.data) != (saved.step, saved.state):
            self.model.violation("a restore gave the wrong state")
        if job.group.rank == 0:
            self.world.note(job.runtime, "restored", which, saved)
            reached = [self.disk] if self.missed_backup else self.disks
            self.knows |= self.head.knows if self.head else set()
            is_local = done and done.tier == "local"
            self.head = self._base_of(saved, done.base) if is_local else saved
            self.stretch = Stretch(trail_to(saved) if saved else [], [saved] if is_local else [])
            if judge:
                judge(saved, done and done.tier, which)
            self._note_known(before)
            if which == "latest" and source is None:
                floors = [
                    floor for disk in reached for floor, losses in [floors[disk]] if floor and losses == disk.losses
                ]
                floors = [floor for floor in floors if not (is_local and floor in known_to(saved))]
                self.model.restored_latest(saved, floors, done and [one for one in done.skipped if one.tier != "local"])
        if which != "latest":
            state.stir(self.name.encode())

    def _base_of(self, local, summary):
        base = summary and self.model.saves[summary.job_id, summary.id.folder]
        if base and base not in trail_to(local):
            self.model.violation("a job went on from a checkpoint that its state does not descend from")
        self.knows |= {saved for saved in known_to(local) if saved.manifest}
        return base

    def _evaluate(self, job, state):
        outcome = job.milestone(MilestoneCall("eval", job.meet("milestone", state.step), Evaluation(state), None))
        if outcome.results != [state.data.hex()]:
            self.model.violation("a milestone of another history was reused")

    def _on_write(self, attempt, data):
        folder = attempt.id.folder
        if folder not in self.attempts:
            if attempt.id.generation > self.generation:
                self._note_claim(attempt.id.generation, attempt.job_id)
            loss = self.losses[data] if self.world.config.best_rule else None
            saved = Saved(folder, self, data, self.head, loss, tuple(self.stretch.trail))
            self.attempts[folder] = self.model.saves[attempt.job_id, folder] = saved
            self.stretch.trail.append(saved)
            self.stretch.counted.append(saved)


class Command(Actor):
    is_command = True

    def __init__(self, world, kind, disk, target=None, which=None):
        super().__init__(world, kind, disk)
        self.work = lambda rank, process: getattr(self, f"_{kind}")(Run(self.store(process, disk)), process)
        self._target, self._which = target, which

    def _prune(self, run, process):
        list(prune(run, self.world.config.keep_at(self.disk), no_meter))

    def _pin(self, run, process):
        which = self._which or self.world.rng.choice(
            ["latest", *(saved.step for saved in self.model.commits(self.disk))]
        )
        floor = self.model.floors.get(self.disk)
        _, found = pin(run, which)
        saved = self.model.committed_in(self.disk, found.folder)
        self.world.note(process, "pinned", saved)
        if which == "latest" and floor and found[:2] < floor.order:
            self.model.violation("an old checkpoint was taken for the latest")
        if saved is None and not self.model.has_rot:
            self.model.violation("a pinned checkpoint was lost")
        elif saved and saved.is_acknowledged and (self.model.is_whole(self.disk, saved) or not self.model.has_rot):
            self.model.pinned.append((self.disk, saved))
            self.model.check_floor(self.disk)

    def _backup(self, run, process):
        target, keep = Run(self.store(process, self._target)), self.world.config.keep_at(self._target)
        CopyCommand(run, target, keep, self.on_event, no_meter, workers=1).copy_once(self._which)


def no_meter(label, total):
    return contextlib.nullcontext(lambda done: None)
