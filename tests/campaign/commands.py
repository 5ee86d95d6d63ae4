"""Runs `dist-ckpt pin`, `prune` or `backup` again and again beside a live job, in a process of its own."""

import os
import random
import signal
import time

from dist_ckpt import storage
from dist_ckpt.cli.exits import Exit
from tests.campaign.injection import STORE_CLASSES
from tests.campaign.place import KEEP_EVERY, folder_of, options_for
from tests.support.commands import dist_ckpt

_ROUNDS, _USEFUL_ROUNDS = 20, 2
_KILL_CHANCE = {"pin": 0.6, "prune": 0.15, "backup": 0.05}  # a longer command has more instants to die in
# The field of each command's reply that lists its work, and what the journal calls that.
_WORK = {"pin": ("pinned", "pinned"), "prune": ("deleted", "pruned"), "backup": ("copied", "backed up")}


def run_command(rank, job, place, journal):
    """Returns how many rounds pinned, deleted or copied something."""
    rng, useful, (field, what) = random.Random(job.chance), 0, _WORK[job.stage]
    _use_warm_session()
    if job.action == "kill command":
        _die_at_random(rng, _KILL_CHANCE[job.stage])
    for _ in range(_ROUNDS):
        ran = dist_ckpt(*_words(job.stage, place, rng), "--json")
        if ran.code == Exit.STORAGE:  # it lost a race with the job's retention, and says so
            journal.write("command refused", job.number, error=ran.err)
            continue
        assert ran.code == Exit.OK, ran
        for done in ran.json[field]:
            journal.write(what, job.number, folder=folder_of(done["location"]))
        useful += bool(ran.json[field])
        if useful >= _USEFUL_ROUNDS and job.action == "command":
            break
        time.sleep(0.1)
    return useful


def _words(command, place, rng):
    if command == "pin":
        return "pin", place.run, "--step", rng.choice(("latest", "best"))
    if command == "prune":
        return "prune", place.run, "--keep-last", 1, "--keep-every", KEEP_EVERY
    return "backup", place.run, place.backup, "--keep-last", place.backup_keep_last, "--keep-every", KEEP_EVERY


def _use_warm_session():
    """The command line cannot pass one, and each round would spend half a second on making its own."""
    open_store = storage.open_store
    storage.open_store = lambda location, given, *rest: open_store(location, given | options_for(location), *rest)


def _die_at_random(rng, chance):
    """Just before or just after a call that changes a store. A timer would mostly hit the command while it reads."""

    def may_die():
        if rng.random() < chance / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def deadly(original):
        def wrapper(*args):
            may_die()
            result = original(*args)
            may_die()
            return result

        return wrapper

    for store_class in STORE_CLASSES:
        for method in ("write", "create", "delete", "delete_many"):
            setattr(store_class, method, deadly(getattr(store_class, method)))
