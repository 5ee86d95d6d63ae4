"""A store that misbehaves. A seed turns some kinds of fault on, and decides at each call whether one fires."""

from dist_ckpt.errors import StorageError
from tests.simulation.store import Inode, MemoryStore

CHANGES = ("write", "create", "delete", "clone")
# Each kind, and the calls that it can hit.
KINDS = {
    "kill": (*CHANGES, "flush", "read", "list"),
    "kill one rank": (*CHANGES, "read"),
    "error": (*CHANGES, "flush", "read", "list"),
    "outage": (*CHANGES, "read", "list"),
    "stall": (*CHANGES, "flush", "read", "list"),
    "lost reply": CHANGES,
    "late write": CHANGES,
    "power loss": (*CHANGES, "flush"),
    "full": ("write", "create", "clone"),
    "short read": ("read",),
    "false not found": ("read",),
    "flipped read": ("read",),
    "flipped copy": ("write",),
}
LIES = ("short read", "false not found", "flipped read")


def flip(data, rng):
    position = rng.randrange(min(len(data), 16) if rng.random() < 0.2 else len(data))
    return data[:position] + bytes([data[position] ^ 1 << rng.randrange(8)]) + data[position + 1 :]


class FaultyStore(MemoryStore):
    def __init__(self, world, process, disk):
        super().__init__(disk, f"{disk.name}/run")
        self.world, self.runtime, self._losses = world, process, disk.losses

    def clone(self, origin, path):
        if not self.disk.can_clone:
            raise StorageError(f"Cannot clone {origin}: Operation not permitted.")
        super().clone(origin, path)

    def _create(self, path, data):
        actor = self.runtime.actor
        if self.world.nodes and path.startswith("generations/") and self.disk is actor.disk and not actor.is_command:
            self.world.nodes.claiming(actor, int(path.rpartition("/")[2]))
        return super()._create(path, data)

    def links(self, path=""):
        """Without clones they tell nothing, and the call would shift every later draw of a seed."""
        return super().links(path) if self.world.config.incremental else {}

    def _call(self, verb, path, effect):
        world, process, disk = self.world, self.runtime, self.disk
        kernel = world.kernel
        kernel.block(0.01 * kernel.rng.random())
        kind = world.draw_fault(process.actor, verb)
        if kind is not None:
            return self._misbehave(kind, verb, path, effect)
        if disk.down_until > kernel.now:
            self._fail("the outage goes on", verb, path)
        result = effect()
        if world.trace is not None:
            world.note(process, verb, path, result if verb in ("list", "create", "clone") else "" if result else "-")
        return result

    def _change(self, path, data):
        world, disk = self.world, self.disk
        if disk.losses != self._losses and self.runtime.is_dead:  # it was meant for the disk that is gone
            return
        if data is not None and world.lacks_room(disk, path, data):
            self._fail("No space left on device", "write", path)
        if data is not None and world.is_flipping:
            data = flip(data, world.kernel.rng)
        before = disk.get(path)
        if isinstance(data, Inode):
            world.clones += 1
            world.model.cloned(self.runtime.actor, disk, path, data)
        disk.set(path, data)
        if data is None and before:
            disk.full_until = 0.0
        world.model.changed(self.runtime.actor, disk, path, before, data, is_flipped=world.is_flipping)

    def _misbehave(self, kind, verb, path, effect):
        world, process, disk = self.world, self.runtime, self.disk
        kernel, rng = world.kernel, world.kernel.rng
        is_copy = "/rank-" in path and path.split("/")[2] not in process.actor.attempts_in(disk)
        if (
            (kind in LIES and (path in process.fooled or not disk.get(path)))
            or (kind == "flipped copy" and not is_copy)
            or (kind == "late write" and disk.posix and verb == "delete")
        ):
            return effect()
        world.fired(process, disk, kind, verb, path)
        if kind in LIES:  # one odd answer: the next is true
            process.fooled.add(path)
            data = disk.get(path)
            return {"short read": data[: rng.randrange(len(data))], "flipped read": flip(data, rng)}.get(kind)
        if kind == "flipped copy":
            world.is_flipping = True
            try:
                return effect()
            finally:
                world.is_flipping = False
        if kind == "stall":
            seconds = rng.choice(world.config.stalls) * rng.random()
            kernel.block(min(seconds, self.deadline))
            if seconds < self.deadline:
                return effect()
        elif kind == "lost reply":
            effect()
        elif kind == "late write":
            world.later(rng.choice((0.3, 3, 60)) * rng.random(), effect)
        elif kind == "outage":
            disk.down_until = kernel.now + rng.choice((0.3, 3, 100)) * rng.random()
        elif kind == "full":
            disk.full_until = kernel.now + rng.choice((0.3, 3, 1000)) * rng.random()
            return effect()
        elif kind != "error":
            if rng.random() < 0.5:
                world.later(0, effect)  # the request was on its way
            {"kill": process.actor.kill, "kill one rank": process.actor.lose, "power loss": world.lose_power}[kind](
                process
            )
            kernel.block()
        return self._fail(kind, verb, path)

    def _fail(self, cause, verb, path):
        self.runtime.actor.troubled.add(self.disk)
        self.world.note(self.runtime, verb, path, f"fails: {cause}")
        error = StorageError(f"Cannot {verb} {path}: {cause}.")
        error.is_full = cause.startswith("No space")
        raise error
