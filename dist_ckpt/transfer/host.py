"""This rank's part of the machine: its memory and its cores."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from ctypes import memmove
from pathlib import Path

import torch

from dist_ckpt.state.tensors import copy_into
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.threads import map_parallel

_JOB_BYTES = 16 * MIB

# Two addresses, a size, and the tensors. A thread must keep those alive, as it can outlast an interrupted caller.
_Move = tuple[int, int, int, object]
_TASKS_PER_NODE = ("SLURM_STEP_TASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def ranks_on_this_host() -> int:
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    if told.isdigit():
        return max(1, int(told))
    # Slurm writes "8(x2),4". It and MPI may show each rank only its own GPU, or start one process that spawns ranks.
    counts = re.findall(r"(?:^|,)(\d+)", ",".join(os.environ.get(name, "") for name in _TASKS_PER_NODE))
    return max(1, torch.accelerator.device_count(), *map(int, counts))


def spare_host_bytes() -> float:
    """This rank's part of the memory that the host, and the container if there is one, can still give."""
    spare = float("inf")
    with contextlib.suppress(OSError, ValueError, KeyError):
        spare = _table("/proc/meminfo")["MemAvailable:"] * 1024
    for folder in _cgroup_folders():
        for limit, used in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            with contextlib.suppress(OSError, ValueError, KeyError):
                cache = _table(folder / "memory.stat")["inactive_file"]
                spare = min(spare, int((folder / limit).read_text()) - int((folder / used).read_text()) + cache)
    return spare / ranks_on_this_host()


def host_budget(held: int = 0) -> float:
    """How much host memory this rank's copies may take in all, if they have `held` bytes of it already."""
    return (spare_host_bytes() + held) / 2


def copy_all(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy (target, source) pairs of equal shape on the host, on as many threads as this rank has cores."""
    jobs: list[list[_Move]] = []
    room = 0
    for target, source in pairs:
        if not (target.dtype is source.dtype and target.is_contiguous() and source.is_contiguous()):
            with torch.inference_mode(target.is_inference()):
                copy_into(target, source)
            continue
        to, of, left = target.data_ptr(), source.data_ptr(), source.nbytes
        while left:
            if not room:
                jobs.append([])
                room = _JOB_BYTES
            size = min(left, room)
            jobs[-1].append((to, of, size, (target, source)))
            to, of, left, room = to + size, of + size, left - size, room - size

    def run(job: list[_Move]) -> None:
        for to, of, size, _ in job:
            memmove(to, of, size)  # it lets go of the GIL

    map_parallel(run, jobs, min(8, (os.cpu_count() or 1) // ranks_on_this_host()))


def _cgroup_folders() -> list[Path]:
    roots = [Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/memory")]
    with contextlib.suppress(OSError):
        own = {Path(line.split(":", 2)[2].lstrip("/")) for line in Path("/proc/self/cgroup").read_text().splitlines()}
        return list({root / folder for root in roots for path in own for folder in (path, *path.parents)})
    return roots


def _table(path: str | Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, Path(path).read_text().splitlines())}
