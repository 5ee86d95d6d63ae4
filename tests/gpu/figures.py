"""How long saves and restores of 4 GiB take, beside DCP's, and what they cost the host. Only wrong data fails it."""

import gc
import itertools
import os
import shutil
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from dist_ckpt import Checkpointer

REPEATS = 3


def measure(run, device):
    api, is_gpu = torch.get_device_module(device), device.type == "cuda"
    tensors = [torch.randn(2**25 if is_gpu else 16, device=device) for _ in range(32)]
    originals = [tensor.clone() for tensor in tensors]
    host = torch.empty(tensors[0].shape, pin_memory=is_gpu)
    seconds, resident, steps = defaultdict(list), {}, itertools.count(1)

    def timed(name, action):
        started = time.perf_counter()
        action()
        if is_gpu:
            api.current_stream().synchronize()
        seconds[name].append(time.perf_counter() - started)

    def copy_to_host():
        for tensor in tensors:
            host.copy_(tensor, non_blocking=True)

    api.synchronize()
    for _ in range(REPEATS):
        timed("bare copy to pinned memory", copy_to_host)
        timed("fork before any save", _fork)
    resident["before any save"] = _resident_mib()
    with Checkpointer(run, {"tensors": tensors}, keep_last=1) as ckpt:
        for name in ("first", *["later"] * REPEATS):
            timed(f"{name} save_async, pause", lambda: ckpt.save_async(next(steps)))
            timed(f"{name} save_async, write", ckpt.wait)
        for _ in range(REPEATS):
            timed("fork after saves", _fork)
            timed("save", lambda: ckpt.save(next(steps)))
        for low_memory in (False, True) * REPEATS:
            for tensor in tensors:
                tensor.zero_()
            api.synchronize()
            timed(f"restore, low_memory={low_memory}", lambda low=low_memory: ckpt.restore(low_memory=low))
            assert all(map(torch.equal, tensors, originals))
        resident["after saves and restores"] = _resident_mib()
    gc.collect()
    resident["after close"] = _resident_mib()
    state, writes, stock = {"tensors": tensors}, [], {"checkpoint_id": f"{run}-dcp", "no_dist": True}
    for _ in range(REPEATS):
        timed("dcp.async_save, pause", lambda: writes.append(dcp.async_save(state, **stock)))
        timed("dcp.async_save, write", writes.pop().result)
        timed("dcp.load", lambda: dcp.load(state, **stock))
        shutil.rmtree(stock["checkpoint_id"])
    for _ in range(REPEATS):  # what a training loop would wait, were a snapshot's copies left to overlap with it
        with api.stream(api.Stream()):
            copy_to_host()
        timed(".item() behind queued copies", tensors[0][0].item)
        api.synchronize()
    lines = [f"{name}: {_summary(times)}" for name, times in seconds.items()]
    return "\n".join(lines + [f"resident memory {name}: {mib} MiB" for name, mib in resident.items()])


def _summary(times):
    spread = f" ({min(times):.4f} to {max(times):.4f})" if len(times) > 1 else ""
    return f"{statistics.median(times):.4f} s{spread}"


def _fork():
    """As a data loader does for each worker."""
    if pid := os.fork():
        os.waitpid(pid, 0)
    else:
        os._exit(0)


def _resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 2**20
