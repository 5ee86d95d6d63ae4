"""Takes one run through its faults. The job that restarts after one fault is the one that meets the next."""

import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from tests.campaign import disk
from tests.campaign.faults import DISK, S3
from tests.campaign.journal import Journal
from tests.campaign.judge import Violation
from tests.campaign.place import Place
from tests.campaign.scenarios import Scenarios
from tests.support.s3 import new_s3_location


@dataclass
class Outcome:
    fired: Counter = field(default_factory=Counter)  # by kind's name and store
    totals: Counter = field(default_factory=Counter)
    violation: tuple[str, str] | None = None  # verdict and text
    full_disk: str | None = None


def run_series(series, folder, max_ranks, break_order, deadline):
    """`folder` is new, and gets the run, the backup and the journal."""
    outcome, rng = Outcome(), random.Random(series.name)
    (folder / "disk").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        mounted = False
        if series.store == DISK and any(kind.action == "full" for kind in series.kinds):
            mounted = stack.enter_context(disk.small_disk(folder / "disk"))
            outcome.full_disk = "a real 2 MiB tmpfs" if mounted else "ENOSPC injected, as mounting is not permitted"
        run = str(folder / "disk" / "run") if series.run_store == DISK else new_s3_location()
        backup, ballast = _new_backup(series.backup_store, folder), folder / "disk" / "ballast" if mounted else None
        place = Place(run, backup, rng.choice((1, 2)), rng.choice((1, 2)), ballast, break_order)
        runner = Scenarios(place, Journal(folder / "journal.jsonl"), stack, max_ranks)
        try:
            for position, kind in enumerate(series.kinds):
                if time.monotonic() > deadline:
                    break
                runner.inject(kind, f"{series.name}-{position}")
                outcome.fired[kind.name, series.store] += 1
            runner.conclude(rng)
            runner.review()
        except Violation as violation:
            outcome.violation = violation.verdict, f"{violation}\n  in {runner.journal.path}, after {runner.last}"
    judge = runner.judge
    outcome.totals.update(runner.totals, restores=judge.restores, batches=judge.batches, saves=len(judge.acknowledged))
    outcome.totals.update({what: len(runner.journal.read(what)) for what in ("backed up", "pinned", "command refused")})
    return outcome


def _new_backup(store, folder):
    if store != DISK:
        return new_s3_location() if store == S3 else None
    (folder / "second-disk").mkdir()
    (folder / "mount").symlink_to("second-disk")  # an outage points it elsewhere
    return str(folder / "mount" / "backup")
