"""Runs a function on N forked gloo ranks. Forking skips the import of torch, which takes seconds."""

import contextlib
import datetime
import gc
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it on first use; here that is paid once, before the forks
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401

import dist_ckpt.checkpointer
import dist_ckpt.storage.s3.store  # noqa: F401

PATIENCE = 400  # seconds; even on a busy machine, only a hang uses them up


@dataclass
class Died:
    """Stands for the result of a rank that was killed or that exited."""

    code: int


class RankGroup:
    """Started at once. Use it as a context manager, so that no rank outlives the test."""

    def __init__(self, size, function, *args, group_timeout=60):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self._codes = {}
        self.pids = []
        sys.stdout.flush()
        gc.freeze()  # a collection in a child would copy every page of the parent
        for rank in range(size):
            pid = os.fork()
            if pid == 0:
                self._child(rank, size, function, args, group_timeout)
            self.pids.append(pid)
        gc.unfreeze()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._folder.cleanup()

    def _child(self, rank, size, function, args, group_timeout):
        code = 1
        try:
            os.setpgid(0, 0)  # as under torchrun
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
            store = dist.FileStore(f"{self._folder.name}/store", size)
            limit = datetime.timedelta(seconds=group_timeout)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
            store.set(f"up{rank}", "")
            store.wait([f"up{other}" for other in range(size)])  # a quick rank must not exit while others connect
            try:
                outcome = ("value", function(rank, *args))
            except Exception:
                outcome = ("error", traceback.format_exc())
            Path(self._folder.name, f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
            code = 0
        except SystemExit as exit:
            code = exit.code if isinstance(exit.code, int) else 1
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    def running(self):
        """The ranks that have not ended."""
        for rank, pid in enumerate(self.pids):
            if rank not in self._codes:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    self._codes[rank] = os.waitstatus_to_exitcode(status)
        return [rank for rank in range(len(self.pids)) if rank not in self._codes]

    def kill(self):
        for rank in self.running():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pids[rank], signal.SIGKILL)
            os.kill(self.pids[rank], signal.SIGKILL)
            self._codes[rank] = os.waitstatus_to_exitcode(os.waitpid(self.pids[rank], 0)[1])

    def results(self, timeout=PATIENCE, ignore=()):
        """Each rank's return value, or `Died`. A rank's exception fails the test. `ignore`d ranks are then killed."""
        deadline = time.monotonic() + timeout
        while hung := set(self.running()) - set(ignore):
            if time.monotonic() > deadline:
                raise TimeoutError(f"ranks {sorted(hung)} hung")
            time.sleep(0.005)
        self.kill()
        results, failures = [], []
        for rank in range(len(self.pids)):
            path = Path(self._folder.name, f"{rank}.pickle")
            kind, value = ("value", Died(self._codes[rank])) if self._codes[rank] else pickle.loads(path.read_bytes())
            results.append(value)
            if kind == "error":
                failures.append(f"rank {rank}:\n{value}")
        if failures:
            raise AssertionError("\n".join(failures))
        return results


def run_ranks(size, function, *args, may_die=False, timeout=PATIENCE):
    """Call `function(rank, *args)` on each rank, and return the results in rank order."""
    with RankGroup(size, function, *args) as group:
        results = group.results(timeout)
    assert may_die or not any(isinstance(result, Died) for result in results), results
    return results
