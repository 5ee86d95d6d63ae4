"""Run schedules in which a fault fired, and exit with 1 if any broke a promise."""

import argparse
import collections
import concurrent.futures
import functools
import itertools
import sys
import time

from tests.simulation import mutants, sweeps
from tests.simulation.search import Tally, run_seeds
from tests.simulation.world import FEATURES, World

BATCH = 500


def in_batches(first_seed, schedules, workers, mutant, features):
    """The first `schedules` seeds with a fault, whatever the number of workers."""
    total, seed, work = Tally(), first_seed, functools.partial(run_seeds, mutant=mutant, features=features)
    with concurrent.futures.ProcessPoolExecutor(workers) as pool:
        while (left := schedules - total.schedules) > 0:
            edges = [*range(seed, seed + left, min(BATCH, -(-left // workers))), seed + left]
            for tally in pool.map(work, itertools.starmap(range, itertools.pairwise(edges))):
                total.add(tally)
                if sys.stderr.isatty():
                    print(f"{total.schedules} schedules", end="\r", file=sys.stderr)
            seed += left
    return total, seed - 1


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--schedules", type=int, default=1000, help="how many with a fault")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--trace", type=int, metavar="SEED", help="print all that happens in one schedule")
    parser.add_argument("--mutant", choices=mutants.MUTANTS, metavar="NAME", help="remove a guard first")
    parser.add_argument("--sweeps", action="store_true", help="try every overlap and every failing call instead")
    parser.add_argument("--with", dest="features", choices=FEATURES, action="append", default=[], help="turn it on")
    options = parser.parse_args()
    if min(options.schedules, options.workers) < 1:
        parser.error("--schedules and --workers must be at least 1")
    if options.trace is not None:
        with mutants.applied(options.mutant):
            world = World(options.trace, trace=True, features=options.features).run()
        print(*world.trace, f"seed {options.trace}: {len(world.model.violations)} violations", sep="\n")
        return bool(world.model.violations)
    if options.sweeps:
        with mutants.applied(options.mutant):
            found = list(sweeps.all_violations())
        print(*found, f"{len(found)} violations in the sweeps", sep="\n")
        return bool(found)
    started = time.monotonic()
    total, last_seed = in_batches(
        options.first_seed, options.schedules, options.workers, options.mutant, options.features
    )
    seeds = collections.defaultdict(list)
    for _, seed, violation in sorted(total.violations):
        seeds[violation].append(seed)
    if total.violations:
        with mutants.applied(options.mutant):
            print(*World(min(total.violations)[1], trace=True, features=options.features).run().trace, sep="\n")
    for violation, found in seeds.items():
        print(f"{violation}: {len(found)} schedules, such as seeds {found[:4]}")
    print(", ".join(f"{count} {kind}" for kind, count in total.faults.most_common()))
    print(
        f"{total.schedules} schedules with a fault (seeds {options.first_seed} to {last_seed}), "
        f"{total.faults.total()} faults, {total.calls} store calls, {total.clones} clones, "
        f"{total.restores['local']} restores from nodes, {len(total.violations)} violations, "
        f"{total.schedules / total.cpu_seconds:.0f} schedules a CPU second, {time.monotonic() - started:.0f} s"
    )
    return bool(total.violations)


if __name__ == "__main__":
    sys.exit(main())
