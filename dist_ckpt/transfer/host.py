"""This rank's part of the machine."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import torch


def ranks_on_this_host() -> int:
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(told) if told.isdigit() else torch.accelerator.device_count())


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


def _cgroup_folders() -> list[Path]:
    roots = [Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/memory")]
    with contextlib.suppress(OSError):
        own = {Path(line.split(":", 2)[2].lstrip("/")) for line in Path("/proc/self/cgroup").read_text().splitlines()}
        return list({root / folder for root in roots for path in own for folder in (path, *path.parents)})
    return roots


def _table(path: str | Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, Path(path).read_text().splitlines())}
