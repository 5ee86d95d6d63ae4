"""What failures cost a job: the steps that it loses, the time to resume, and the share of its time that is useful.

Each contender first trains undisturbed, which shows what a save costs and how long it takes to commit. That gives its
best interval. It then trains at that interval, and is killed at random instants.
"""

import contextlib
import itertools
import json
import math
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

from benchmarks import states
from benchmarks.contenders import Dcp
from benchmarks.throttle import throttled
from dist_ckpt import Checkpointer
from dist_ckpt.storage import open_store
from tests.support.ranks import RankGroup

NODES, STEP_SECONDS, STORE_RATE = 2, 2.0, 100e6
UPLOAD_EVERY = 15  # steps, for the job that saves on its nodes
FAILURE_SECONDS, LAUNCH_SECONDS = 600, 0  # the mean time between failures; what a launcher adds to each restart
PROJECTED = {"failure_seconds": 86400 / 128, "launch_seconds": 60}  # 128 nodes, each of which is lost once a day


class Ours:
    is_local, fixed_interval = False, None

    def __init__(self, root, local_dir, every, model, optimizer, log):
        def on_event(event):
            if event.kind == ("committed_locally" if self.is_local else "committed"):
                log("committed", event.step)

        schedule = {"every_steps": every}
        if self.is_local:
            schedule = {"every_steps": UPLOAD_EVERY, "local_dir": local_dir, "local_every_steps": every}
        state = {"model": model, "optimizer": optimizer}
        self._ckpt = Checkpointer(root, state, keep_last=2, on_event=on_event, **schedule)
        self.after_step = self._ckpt.maybe_save

    def restore(self):
        restored = self._ckpt.restore()
        assert restored is None or (restored.tier == "local") == self.is_local, restored
        return restored.step if restored else 0


class OnNodes(Ours):
    is_local = True


class OnNodesAtEveryStep(OnNodes):
    fixed_interval = 1


class Stock:
    """As DCP's recipe for `async_save` has it: each save first waits for the one before."""

    is_local, fixed_interval = False, None

    def __init__(self, root, local_dir, every, model, optimizer, log):
        self._dcp, self._every, self._log, self._wait = Dcp(root, model, optimizer), every, log, int

    def restore(self):
        store = open_store(self._dcp.root)
        self._dcp.count = max((int(name) for name in store.names() if ".metadata" in store.names(name)), default=0)
        if self._dcp.count:
            self._dcp.restore()
        return self._dcp.count

    def after_step(self, step):
        if step % self._every == 0:
            self._wait()
            self._dcp.count = step - 1
            self._wait = self._dcp.save_async()
            self._wait.__self__.add_done_callback(lambda _: self._log("committed", step))


CONTENDERS = {"nodes, every step": OnNodesAtEveryStep, "nodes": OnNodes, "store alone": Ours, "dcp.async_save": Stock}


def _train(rank, contender, root, folders, endpoints, every, path):
    def log(kind, step):
        if rank == 0:
            with path.open("a") as file:
                file.write(json.dumps([kind, step, time.monotonic()]) + "\n")

    os.environ.update(GROUP_RANK=str(rank), AWS_ENDPOINT_URL=endpoints[rank])
    model, optimizer = states.gpt2(layers=4)
    marks = [tensor.view(-1)[-1:] for tensor in states.local_tensors(model, optimizer) if tensor.dim()]
    dist.barrier()
    log("started", 0)
    saver = contender(root, folders[rank], every, model, optimizer, log)
    dist.barrier()
    log("restoring", 0)
    first = saver.restore()
    assert not first or all(mark.item() == first for mark in marks)
    dist.barrier()
    log("restored", first)
    for step in itertools.count(first + 1):
        log("began", step)
        time.sleep(STEP_SECONDS)
        for mark in marks:
            mark.fill_(step)
        dist.barrier()
        log("trained", step)
        saver.after_step(step)


class _Job:
    def __init__(self, contender, root, nodes, endpoints):
        self._contender, self._root, self._nodes, self._endpoints = contender, root, nodes, endpoints
        self.folders = [nodes / str(rank) for rank in range(NODES)]

    def run(self, every, steps, then_seconds=0.0):
        """Trains for so many steps and seconds, and is killed. Returns the time of each step, by kind."""
        path = self._nodes / "log"
        path.write_text("")

        def read():
            times = {kind: {} for kind in ("started", "restoring", "restored", "began", "trained", "committed")}
            for kind, step, when in map(json.loads, path.read_text().split("\n")[:-1]):
                times[kind][step] = when
            return times

        arguments = self._contender, self._root, self.folders, self._endpoints, every, path
        with RankGroup(NODES, _train, *arguments, group_timeout=600) as ranks:
            while len(read()["began"]) <= steps:
                if len(ranks.running()) < NODES:
                    ranks.results(10)
                time.sleep(0.05)
            time.sleep(then_seconds)
        return read()


def _cost(times, every, first, last):
    """The seconds that a save adds to the steps from `first` to `last`, and that it takes to commit."""
    added = times["began"][last + 1] - times["began"][first] - (last + 1 - first) * STEP_SECONDS
    lags = [when - times["trained"][step] for step, when in times["committed"].items() if step >= first - 1]
    return added / ((last + 1 - first) / every), statistics.mean(lags)


def useful_share(every, cost, lag, restart, failure_seconds=FAILURE_SECONDS, launch_seconds=LAUNCH_SECONDS):
    """A failure loses half an interval on average, and all that was done while the last save was in flight."""
    interval = every * STEP_SECONDS + cost
    lost = interval / 2 + lag + restart + launch_seconds
    return (1 - cost / interval) * (1 - lost / failure_seconds)


def _best_interval(cost, lag, **rates):
    shortest = math.ceil(lag / STEP_SECONDS)
    return max(range(shortest, 1000), key=lambda every: useful_share(every, cost, lag, 0, **rates))


def _measure(contender, job, failures, rng):
    # The first save touches new memory, and is left out. The steps that count include an upload.
    trial, first, last = (1, 3, 2 + 2 * UPLOAD_EVERY) if contender.fixed_interval else (5, 10, 19)
    times = job.run(trial, last, STEP_SECONDS)
    cost, lag = _cost(times, trial, first, last)
    every = contender.fixed_interval or _best_interval(cost, lag)
    lost, restarts, restores = [], {"process": [], "node": []}, {"process": [], "node": []}
    for number in range(failures + 1):
        kind = "node" if number % 2 else "process"
        if kind == "node" and contender.is_local:
            shutil.rmtree(job.folders[0])
            job.folders.reverse()  # the survivor is renumbered, and an empty node joins it
        # A random instant of the cycle that follows the first commit.
        steps = every + math.ceil(lag / STEP_SECONDS) + bool(contender.fixed_interval)
        began = max(times["began"])
        times = job.run(every, *((steps, rng.uniform(0, every * STEP_SECONDS)) if number < failures else (0, 0)))
        ((restored, at),) = times["restored"].items()
        lost += [began - restored] * (number > 0)
        restarts[kind].append(at - times["started"][0])
        restores[kind].append(at - times["restoring"][0])
    restart = statistics.mean(restarts["process"] + restarts["node"])
    projected = contender.fixed_interval or _best_interval(cost, lag, **PROJECTED)
    return {
        "seconds that a save costs": round(cost, 3),
        "seconds to commit": round(lag, 2),
        "best interval, steps": every,
        "slowdown, %": round(100 * cost / (every * STEP_SECONDS), 1),
        "steps lost, with the one in progress": lost,
        "restore, s": {kind: [round(one, 2) for one in seconds] for kind, seconds in restores.items()},
        "restart to first step, s": {kind: round(statistics.median(seconds), 2) for kind, seconds in restarts.items()},
        "useful, %": round(100 * useful_share(every, cost, lag, restart), 2),
        "projected interval, steps": projected,
        "projected useful, %": round(100 * useful_share(projected, cost, lag, restart, **PROJECTED), 2),
    }


def measure(endpoint, repeats):
    rng, figures = random.Random(0), {}
    with contextlib.ExitStack() as stack:
        endpoints = [stack.enter_context(throttled(endpoint, STORE_RATE)) for _ in range(NODES)]
        for number, (name, contender) in enumerate(CONTENDERS.items()):
            with tempfile.TemporaryDirectory(prefix="goodput-", dir="/dev/shm") as nodes:
                job = _Job(contender, f"s3://bucket/goodput-{number}", Path(nodes), endpoints)
                figures[name] = _measure(contender, job, repeats * (3 if contender.fixed_interval else 1), rng)
            print(f"{name}: {json.dumps(figures[name])}", file=sys.stderr, flush=True)  # it takes minutes
    return figures
