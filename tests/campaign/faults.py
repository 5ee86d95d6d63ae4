"""Which faults there are, and drawing a seeded campaign from them."""

import itertools
import random
from dataclasses import dataclass

DISK, S3 = "disk", "s3"
FAULTS_PER_RUN = 24

RANK_STAGES = ("while restoring", "in a shard", "before a receipt", "after a receipt")
DELETION_STAGES = ("before a deletion", "after deleting a manifest", "between deleted files")
LEADER_STAGES = ("after the claim", "before the manifest", "after the manifest", *DELETION_STAGES)
COPY_STAGES = ("after the claim", "in a shard", "before the manifest", "after the manifest")
COMMANDS = ("pin", "prune", "backup")
REQUESTS = {  # as patterns for the proxy
    "any request": "",
    "a listing": r"^GET .*list-type",
    "a read": r"^GET .*/step-",
    "the claim": r"^PUT .*/generations/",
    "a shard": r"^PUT .*\.safetensors",
    "a receipt": r"^PUT .*/rank-\d+\.json",
    "the manifest": r"^PUT .*/manifest\.json",
    "a deletion": r"^DELETE .*/manifest\.json",
    "a batch of deletions": r"^POST .*\?delete",
}
_FOR_ANY_RANK = (*RANK_STAGES, "at a random time", "any request", "a read", "a shard", "a receipt")
_FROM_THE_START = ("while restoring", "after the claim", "before the claim", "a read", "the claim")


@dataclass(frozen=True)
class Kind:
    """A row of the table. `stages` are drawn from."""

    name: str
    action: str | int
    stages: tuple[str, ...] = ("",)
    stores: tuple[str, ...] = (DISK, S3)
    weight: int = 1
    of_backup: bool = False  # the store is then the backup's, and the run is on a disk


KINDS = (
    *(Kind(f"SIGKILL {stage}", "kill", (stage,)) for stage in (*RANK_STAGES, *LEADER_STAGES)),
    Kind("SIGKILL at a random time", "kill", ("at a random time",), weight=3),
    Kind("SIGSTOP, woken under its successor", "stop", (*RANK_STAGES[1:], *LEADER_STAGES), weight=2),
    Kind("Full disk", "full", ("in a shard", "before a receipt", "before the manifest", "before the claim"), weight=2),
    Kind("Two jobs: one takes over", "takeover"),
    Kind("Two jobs: both claim at once", "race"),
    Kind("HTTP 500", 500, tuple(REQUESTS), (S3,)),
    Kind("HTTP 503", 503, tuple(REQUESTS), (S3,)),
    Kind("HTTP 409", 409, ("the claim", "the manifest", "a shard"), (S3,)),
    Kind("Connection reset", "reset", tuple(REQUESTS), (S3,)),
    Kind("Silence", "silence", tuple(REQUESTS), (S3,)),
    Kind("Lost reply to the manifest write", "lost reply", ("the manifest",), (S3,)),
    *(Kind(f"Backup: SIGKILL {stage}", "kill copy", (stage,), of_backup=True) for stage in COPY_STAGES),
    Kind("Backup: SIGKILL in its retention", "kill copy", DELETION_STAGES, weight=2, of_backup=True),
    Kind("Backup: down at the start", "backup down", ("for one save", "for the whole job"), of_backup=True),
    Kind("Backup: the run's disk is lost", "lose disk", of_backup=True),
    Kind("Backup: the run's disk is an older copy", "old disk", of_backup=True),
    *(Kind(f"`{name}` beside a job", "command", (name,), of_backup=name == "backup") for name in COMMANDS),
    *(Kind(f"`{name}` killed beside a job", "kill command", (name,), of_backup=name == "backup") for name in COMMANDS),
)


@dataclass(frozen=True)
class Job:
    """One start of the training job, and the fault that it meets, if any."""

    number: int
    world_size: int
    background: bool  # save_async rather than save
    action: str | int | None = None
    stage: str = ""
    trigger: int = 0  # the rank that meets the stage
    victim: int = 0  # the rank that gets the signal
    armed_from: int = 0  # the save, counted from 1; 0 is before the restore
    burst: int = 1
    outage: bool = False  # silence that lasts until a call has failed
    chance: float = 0.0

    @property
    def hurried(self):
        """Whether the job has a short timeout, because the fault can end in no other way."""
        return self.action in ("stop", "silence")

    @property
    def has_command(self):
        return self.action in ("command", "kill command")


def draw_job(rng, number, max_ranks, action=None, stage=""):
    size, background = rng.randint(1, max_ranks), rng.random() < 0.5
    if action is None:
        return Job(number, size, background)
    victim = rng.randrange(size)
    trigger = victim if stage in _FOR_ANY_RANK else 0
    # It matters most when the rank that is at the stage is the one that is hit. A copy may outlive the other ranks.
    if rng.random() < 0.3 or action == "kill copy":
        victim = trigger
    armed_from = 0 if stage in _FROM_THE_START else 2 if stage == "at a random time" else rng.choice((1, 1, 2))
    outage = action == "silence" and rng.random() < 0.5
    burst = 1 if action in ("silence", "lost reply") else rng.randint(1, 3)
    return Job(number, size, background, action, stage, trigger, victim, armed_from, burst, outage, rng.random())


@dataclass(frozen=True)
class Series:
    """Faults that one run meets, one after another."""

    name: str
    store: str  # the column of the table
    run_store: str
    backup_store: str | None
    kinds: tuple[Kind, ...]


def draw_campaign(seed, count, stores, kinds):
    """`count` faults. Every kind comes once, with the stores taking turns, and then on its other store."""
    pairs = [(kind, store) for kind in kinds for store in kind.stores if store in stores]
    pairs.sort(key=lambda pair: (kinds.index(pair[0]) + pair[0].stores.index(pair[1])) % len(pair[0].stores))
    pairs += [(kind, store) for kind, store in pairs for _ in range(kind.weight - 1)]
    drawn = list(itertools.islice(itertools.cycle(pairs), count))
    rng = random.Random(seed)
    rng.shuffle(drawn)
    campaign = []
    for store in (S3, DISK):  # the slower first, so that the chains end together
        mine = [kind for kind, where in drawn if where == store]
        # A run whose disk must fill up lives on a small one. Grouping those leaves the others on the real disk.
        full = [kind for kind in mine if kind.action == "full" and store == DISK]
        common = [kind for kind in mine if not kind.of_backup and kind not in full]
        groups = {(store, None): common[::2], (store, DISK): common[1::2]}
        groups.setdefault((DISK, store), []).extend(kind for kind in mine if kind.of_backup)
        for places, group in (*groups.items(), ((DISK, None), full)):
            rng.shuffle(group)
            runs = -(-len(group) // FAULTS_PER_RUN)
            for number in range(runs):
                campaign.append(Series(f"{seed}-{store}-{len(campaign)}", store, *places, tuple(group[number::runs])))
    return campaign
