"""Races between the contenders. Each function runs on every rank and returns {row: {contender: [seconds]}}."""

import collections
import contextlib
import os
import shutil
import time
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist

from benchmarks import states
from benchmarks.contenders import CONTENDERS


def new_table():
    return collections.defaultdict(lambda: collections.defaultdict(list))


def plain(table):
    return {row: dict(cells) for row, cells in table.items()}


def timed(call):
    """The slowest rank's time, and the call's result."""
    dist.barrier()
    started = time.perf_counter()
    result = call()
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item(), result


@contextlib.contextmanager
def lined_up(root, names, model, optimizer):
    chosen = [name for name in names if CONTENDERS[name].on_s3 or not root.startswith("s3://")]
    contenders = {name: CONTENDERS[name](f"{root}/{CONTENDERS[name].__name__}", model, optimizer) for name in chosen}
    yield contenders
    for contender in contenders.values():
        contender.close()


def _stored_files(contender):
    for path in (path for folder in contender.stored_paths() for path in Path(folder).rglob("*") if path.is_file()):
        with open(path, "rb", buffering=0) as file:
            yield file


def drop_from_cache(contender):
    for file in _stored_files(contender):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_cache(contender):
    """A restore that uses direct I/O leaves the cache cold."""
    buffer = bytearray(2**20)
    for file in _stored_files(contender):
        while file.readinto(buffer):
            pass


def remove(contender):
    dist.barrier()
    if dist.get_rank() == 0:
        for path in contender.stored_paths():
            if contender.is_remote:
                fsspec.filesystem("s3", skip_instance_cache=True).rm(path, recursive=True)
            else:
                shutil.rmtree(path, ignore_errors=True)
        os.sync()  # so that the next contender does not pay for this one's leftovers


def checked_restore(contender, *, fresh_optimizer=False):
    """Time a restore, after spoiling the state so that a contender which skipped its work would be caught."""

    def ends():
        return [
            tensor.view(-1)[-1:]
            for tensor in states.local_tensors(contender.model, contender.optimizer)
            if tensor.dim()
        ]

    expected = torch.cat(ends()).sort().values
    for end in ends():
        end.fill_(-1)
    if fresh_optimizer:
        contender.optimizer.state.clear()
    with contender.restarted() as restore:
        seconds, _ = timed(restore)
    assert torch.equal(torch.cat(ends()).sort().values, expected), f"{type(contender).__name__} restored wrongly"
    return seconds


def disk(rank, root, names, repeats):
    table = new_table()
    with lined_up(root, names, *states.gpt2()) as contenders:
        for _ in range(repeats + 1):
            for name, contender in contenders.items():
                table["Save to disk"][name].append(timed(contender.save)[0])
                drop_from_cache(contender)
                table["Restore, cold cache"][name].append(checked_restore(contender))
                read_into_cache(contender)
                table["Restore, warm cache"][name].append(checked_restore(contender))
                remove(contender)
    return plain(table)


def restart(rank, root, names, repeats):
    """The optimizer has no state yet, so the restore must allocate two thirds of what it reads."""
    table = new_table()
    with lined_up(root, names, *states.gpt2()) as contenders:
        for contender in contenders.values():
            contender.save()
        for _ in range(repeats + 1):
            for name, contender in contenders.items():
                drop_from_cache(contender)
                table["Restore, cold cache, new optimizer"][name].append(
                    checked_restore(contender, fresh_optimizer=True)
                )
    return plain(table)


def pause(rank, root, names, repeats):
    table = new_table()
    with lined_up(root, [name for name in names if CONTENDERS[name].save_async], *states.gpt2()) as contenders:
        for _ in range(repeats + 1):
            for name, contender in contenders.items():
                seconds, wait = timed(contender.save_async)
                wait()
                table["Training pause, async save"][name].append(seconds)
                remove(contender)
    return plain(table)


def _save_and_restore(label, root, names, repeats, state):
    table = new_table()
    with lined_up(root, names, *state) as contenders:
        for _ in range(repeats + 1):
            for name, contender in contenders.items():
                table[f"Save {label[0]}"][name].append(timed(contender.save)[0])
                if not contender.is_remote:
                    drop_from_cache(contender)
                table[f"Restore {label[1]}"][name].append(checked_restore(contender))
                remove(contender)
    return plain(table)


def s3(rank, root, names, repeats):
    return _save_and_restore(("to MinIO", "from MinIO"), root, names, repeats, states.gpt2(layers=4))


def replicated_s3(rank, root, names, repeats):
    """Also returns the bytes that this rank fetched, as a share of the checkpoint."""
    table = new_table()
    with lined_up(root, names, *states.gpt2(layers=4, layout="replicated")) as contenders:
        for contender in contenders.values():
            contender.save()
        for _ in range(repeats + 1):
            for name, contender in contenders.items():
                table["Restore a DDP state on 4 ranks from MinIO"][name].append(checked_restore(contender))
        ours = contenders["dist_ckpt"]
        size = sum(tensor.nbytes for tensor in states.local_tensors(ours.model, ours.optimizer))
        return plain(table), ours.events[-1].bytes / size


def small(rank, root, names, repeats):
    return _save_and_restore(["10,000 small tensors"] * 2, root, names, repeats, states.small_tensors())


def replicated(rank, root, names, repeats):
    return _save_and_restore(["a DDP state"] * 2, root, names, repeats, states.gpt2(layers=4, layout="replicated"))


def save_for_resharding(rank, root, names):
    with lined_up(root, names, *states.gpt2()) as contenders:
        for contender in contenders.values():
            contender.save()


def resharded(rank, root, names, repeats):
    """Also returns the bytes that we read for each byte needed."""
    table = new_table()
    with lined_up(root, names, *states.gpt2()) as contenders:
        for _ in range(repeats + 1):
            for name, contender in contenders.items():
                contender.count = 1
                with contender.restarted() as restore:
                    table["Restore 4 ranks' checkpoint on 3"][name].append(timed(restore)[0])
        ours = contenders["dist_ckpt"]
        needed = sum(tensor.nbytes for tensor in states.local_tensors(ours.model, ours.optimizer))
        return plain(table), ours.events[-1].bytes / needed


def throughput(rank, root, names, repeats, steps=150):
    """Seconds for a fixed piece of training, alone and with one background save that begins with it."""
    net = torch.nn.Sequential(*(layer for _ in range(24) for layer in (torch.nn.Linear(128, 128), torch.nn.GELU())))
    batch = torch.randn(128, 128)

    def train(start_save=lambda: lambda: None):
        wait = start_save()
        for _ in range(steps):
            net(batch).sum().backward()
        return wait

    table, row = new_table(), f"{steps} training steps and one async save"
    with lined_up(root, names, *states.gpt2()) as contenders:
        for _ in range(repeats + 1):
            table[row]["no save"].append(timed(train)[0])
            for name, contender in contenders.items():
                seconds, wait = timed(lambda contender=contender: train(contender.save_async))
                wait()
                table[row][name].append(seconds)
                remove(contender)
    return plain(table)
