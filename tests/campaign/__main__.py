"""Injects faults into a training job, restarts it after each, and checks what it restores."""

import tests.support.environment  # noqa: F401  # isort: skip

import argparse
import contextlib
import functools
import math
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tests.campaign.faults import DISK, KINDS, S3, draw_campaign
from tests.campaign.judge import VERDICTS
from tests.campaign.series import run_series
from tests.campaign.warmup import warm_options, warm_up
from tests.support import s3

STORE_NAMES = {DISK: "Disk", S3: s3.SERVER}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="how many must fire (default: 500)")
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no further fault after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chains", type=int, default=4, help="how many runs to work on at once (default: 4)")
    parser.add_argument("--max-ranks", type=int, default=4, help="the largest world size (default: 4)")
    parser.add_argument("--store", choices=list(STORE_NAMES), help="only this one")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the faults whose name contains this")
    parser.add_argument(
        "--break-commit-order", action="store_true", help="write shards after the manifest; the campaign must fail"
    )
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.chains, arguments.max_ranks) < 1:
        parser.error("--faults, --chains and --max-ranks must be at least 1")
    stores = [arguments.store] if arguments.store else list(STORE_NAMES)
    kinds = [kind for kind in KINDS if arguments.only.lower() in kind.name.lower()]
    arguments.campaign = draw_campaign(arguments.seed, arguments.faults, stores, kinds)
    if not arguments.campaign:
        parser.error(f"no fault fits; they are: {'; '.join(kind.name for kind in KINDS)}")
    return arguments


def table(fired):
    def row(name, counts):
        return f"| {name} | {' | '.join(str(count or '-') for count in counts)} |"

    lines = [row("Fault", STORE_NAMES.values()), "|---|---:|---:|"]
    for kind in KINDS:
        if any(counts := [fired[kind.name, store] for store in STORE_NAMES]):
            lines.append(row(kind.name, counts))
    sums = [sum(fired[kind.name, store] for kind in KINDS) for store in STORE_NAMES]
    return "\n".join([*lines, row("**Total**", sums)])


def report(outcomes, seed, seconds):
    fired = sum((outcome.fired for outcome in outcomes), Counter())
    totals = sum((outcome.totals for outcome in outcomes), Counter())
    verdicts = Counter(outcome.violation[0] for outcome in outcomes if outcome.violation)
    print(table(fired), end="\n\n")
    for method in {outcome.full_disk for outcome in outcomes} - {None}:
        print(f"Full disk: {method}.")
    print(
        f"Seed {seed}: {fired.total()} faults fired in {seconds:.0f} s ({totals['misses']} more did not, and are not "
        f"counted). {totals['jobs']} jobs in {len(outcomes)} runs, {totals['restores']} restores, {totals['saves']} "
        f"acknowledged saves, {totals['batches']} batches, {totals['backed up']} copies, {totals['pinned']} pins, "
        f"{totals['command refused']} commands that ended with a storage error."
    )
    print("FAILED:" if verdicts else "Passed:", ", ".join(f"{verdicts[name]} {name}" for name in VERDICTS) + ".")
    return not verdicts


def main():
    arguments, started, outcomes = parse_arguments(), time.monotonic(), []
    folder = Path(tempfile.mkdtemp(prefix="campaign-"))
    with contextlib.ExitStack() as stack:
        if any(series.store == S3 for series in arguments.campaign):
            stack.enter_context(s3.s3_server())
            warm_options()
        warm_up(folder / "warm-up")
        pool = stack.enter_context(ProcessPoolExecutor(arguments.chains, multiprocessing.get_context("fork")))
        deadline = started + 60 * arguments.minutes
        run = functools.partial(
            run_series, max_ranks=arguments.max_ranks, break_order=arguments.break_commit_order, deadline=deadline
        )
        for future in as_completed([pool.submit(run, one, folder / one.name) for one in arguments.campaign]):
            outcomes.append(future.result())
            done = sum(outcome.fired.total() for outcome in outcomes)
            print(f"{done} of {arguments.faults} faults, {time.monotonic() - started:.0f} s", file=sys.stderr)
            if outcomes[-1].violation:
                print(outcomes[-1].violation[1], flush=True)
    if not report(outcomes, arguments.seed, time.monotonic() - started):
        return 1  # the journals stay
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
