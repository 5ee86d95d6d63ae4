"""Runs a check as a job of forked ranks. The parent never starts CUDA, which would not survive a fork."""

import datetime
import importlib.metadata
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it on first use; here that is paid once, before the forks
import torch.distributed as dist
from packaging.requirements import Requirement

_FORK = multiprocessing.get_context("fork")


class CheckFailed(Exception):
    pass


@dataclass(frozen=True)
class Check:
    """Each rank calls `function(run, device)`. What rank 0 returns is printed."""

    function: Callable[[str, torch.device], str | None]
    ranks: int = 1
    backend: str = "nccl"
    bound: bool = False  # the default group gets device_id=, and so connects at once
    own_gpus: bool = False  # each rank has a GPU to itself, so a small machine runs fewer ranks
    on_cpu: bool = True  # whether the check can also run without a GPU
    seconds: float = 60
    needs: tuple[str, ...] = ()  # requirements without which the check is skipped

    def missing(self):
        return [text for text in self.needs if not _is_installed(Requirement(text))]

    def world_size(self, gpus):
        return max(1, min(self.ranks, gpus)) if self.own_gpus else self.ranks


def _is_installed(wanted):
    return any(found.version in wanted.specifier for found in importlib.metadata.distributions(name=wanted.name))


def find_gpus():
    """Their names, asked for in a child process."""
    with ProcessPoolExecutor(1, _FORK) as pool:
        return pool.submit(_gpu_names).result()


def _gpu_names():
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def run_check(check, gpus):
    """Returns rank 0's text, or raises `CheckFailed`. With no GPUs, the ranks use the CPU and gloo."""
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        numbers = range(check.world_size(gpus))
        ranks = [_FORK.Process(target=_rank, args=(check, gpus, rank, Path(folder))) for rank in numbers]
        try:
            for process in ranks:
                process.start()
            problem = _first_problem(ranks, check.seconds)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        if problem:
            tracebacks = [path.read_text() for path in sorted(Path(folder).glob("error-*"))]
            raise CheckFailed("\n".join([problem, *tracebacks]))
        return Path(folder, "result-0").read_text()


def _first_problem(ranks, seconds):
    deadline = time.monotonic() + seconds
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        ended = multiprocessing.connection.wait(running, max(0, deadline - time.monotonic()))
        if not ended:
            return f"Ranks {list(running.values())} did not finish within {seconds:g} s."
        for rank in map(running.pop, ended):
            ranks[rank].join()
            if ranks[rank].exitcode:
                return f"Rank {rank} exited with {ranks[rank].exitcode}."
    return None


def _rank(check, gpus, rank, folder):
    try:
        size = check.world_size(gpus)
        device = torch.device("cuda", rank if check.own_gpus else 0) if gpus else torch.device("cpu")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        torch.get_device_module(device).set_device(device)
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(
            check.backend if gpus else "gloo",
            store=store,
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=30),
            device_id=device if gpus and check.bound else None,
        )
        (folder / f"result-{rank}").write_text(check.function(str(folder / "run"), device) or "")
        dist.destroy_process_group()
    except BaseException:
        (folder / f"error-{rank}").write_text(traceback.format_exc(limit=-6))
        os._exit(1)
    os._exit(0)
