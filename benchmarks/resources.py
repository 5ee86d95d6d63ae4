"""Memory, growth with size, a profile, and the cost of a step that saves nothing. Each runs on every rank."""

import ctypes
import re
import statistics
import time
from pathlib import Path

from benchmarks import states
from benchmarks.timing import checked_restore, drop_from_cache, lined_up, read_into_cache, remove, timed
from dist_ckpt import Checkpointer
from dist_ckpt.dcp.writer import ShardWriter
from dist_ckpt.transfer.intake import Intake


def _mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _peak_during(call):
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory, and seem to take none
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _mib("VmRSS")
    call()
    return round(_mib("VmHWM") - before)


def memory(rank, root):
    """In MiB. Each call is the first of a new Checkpointer, so its buffers count."""
    model, optimizer = states.gpt2()
    state = {"model": model, "optimizer": optimizer}
    figures = {"rank's share": round(sum(tensor.nbytes for tensor in states.local_tensors(model, optimizer)) / 2**20)}
    with Checkpointer(root, state) as ckpt:
        figures["save"] = _peak_during(lambda: ckpt.save(0))
    with Checkpointer(root, state) as ckpt:
        figures["restore"] = _peak_during(ckpt.restore)
        figures["restore, low_memory=False"] = _peak_during(lambda: ckpt.restore(low_memory=False))
    with Checkpointer(f"{root}/async", state, keep_last=1) as ckpt:
        figures["save_async"] = _peak_during(lambda: ckpt.save_async(1).result())
        after_first = _mib("VmRSS")
        for step in range(2, 51):
            ckpt.save_async(step).result()
        figures["growth over 50 saves"] = round(_mib("VmRSS") - after_first)
    return figures


def growth(rank, root, layers, repeats):
    """Seconds per GB, and the most extra memory that a restore takes."""
    model, optimizer = states.gpt2(layers, vocabulary=8192)
    saves, restores, peaks = [], [], []
    with lined_up(root, ["dist_ckpt"], model, optimizer) as contenders:
        ours = contenders["dist_ckpt"]
        for _ in range(repeats + 1):
            saves.append(timed(ours.save)[0])
            drop_from_cache(ours)
            peaks.append(_peak_during(lambda: restores.append(checked_restore(ours))))
            remove(ours)
        size = next(event.bytes for event in ours.events if event.kind == "committed") / 1e9
    per_gb = [round(statistics.median(times[1:]) / size, 2) for times in (saves, restores)]
    return {"GB": round(size, 1), "save, s/GB": per_gb[0], "cold restore, s/GB": per_gb[1], "restore, MiB": max(peaks)}


def phases(rank, root, repeats):
    """Where rank zero's seconds go. What no phase names is Python: names, plans, checks and agreement."""
    spent = {}

    def clock(owner, name, label):
        original = getattr(owner, name)

        def call(*arguments):
            started = time.perf_counter()
            result = original(*arguments)
            spent[label] = time.perf_counter() - started
            return result

        setattr(owner, name, call)

    def note(row, call):
        spent.clear()
        cpu = time.process_time()
        spent["all"] = timed(call)[0]
        spent["CPU time"] = time.process_time() - cpu
        rounds.setdefault(row, []).append(dict(spent))

    clock(ShardWriter, "write", "hash and write")
    clock(Intake, "fetch", "read and verify")
    clock(Intake, "overwrite_live", "read again, verify and copy")
    rounds = {}
    with lined_up(root, ["dist_ckpt"], *states.gpt2()) as contenders:
        ours = contenders["dist_ckpt"]
        for _ in range(repeats + 1):
            note("save", ours.save)
            for row, prepare in (("cold restore", drop_from_cache), ("warm restore", read_into_cache)):
                prepare(ours)
                with ours.restarted() as restore:
                    note(row, restore)
            remove(ours)
    return {
        row: {label: round(statistics.median(one[label] for one in found[1:]), 2) for label in found[0]}
        for row, found in rounds.items()
    }


def idle_step(rank, root):
    """In ms, with 2 ms of other work between the calls."""
    times = []
    with Checkpointer(root, {}, every_steps=10**9, every_seconds=1e6) as ckpt:
        for step in range(1, 1001):
            time.sleep(0.002)
            started = time.perf_counter()
            ckpt.maybe_save(step)
            times.append(1000 * (time.perf_counter() - started))
    return {"median": round(statistics.median(times), 2), "99th percentile": round(sorted(times)[990], 2)}
