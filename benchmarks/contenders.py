"""Each contender, used as its own documentation shows. `save` ends with the data durable."""

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from benchmarks.states import local_tensors
from dist_ckpt import Checkpointer
from dist_ckpt.state.tensors import memory_of
from dist_ckpt.storage import open_store
from dist_ckpt.storage.base import fill
from dist_ckpt.storage.buffers import MIB, BufferPool, allocate, copy_bytes


class Contender:
    """Every save goes to a new path, as in training. `save_async` returns a function that waits."""

    on_s3 = True
    save_async = None

    def __init__(self, root, model, optimizer):
        self.root, self.model, self.optimizer = root, model, optimizer
        self.count = 0
        self.is_remote = root.startswith("s3://")

    @property
    def path(self):
        return f"{self.root}/{self.count}"

    def next_path(self):
        self.count += 1
        return self.path

    def stored_paths(self):
        return [self.path]

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def put_back(self, state):
        both = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **both)

    def flush(self):
        """For those that never call fsync themselves."""
        if not self.is_remote:
            files = sorted(path for path in Path(self.path).rglob("*") if path.is_file())
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(_fsync, files[dist.get_rank() :: dist.get_world_size()]))

    def restarted(self):
        """Gives the restore of a new job, which has no plan or buffer to reuse."""
        return contextlib.nullcontext(self.restore)

    def close(self):
        pass


def _fsync(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())


class Ours(Contender):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.events = []
        self.ckpt = self._open()

    def _open(self):
        state = {"model": self.model, "optimizer": self.optimizer}
        return Checkpointer(self.root, state, on_event=self.events.append)

    def stored_paths(self):
        return [event.location for event in self.events if event.kind == "committed"][-1:]

    def save(self):
        self.count += 1
        self.ckpt.save(self.count)

    def save_async(self):
        self.count += 1
        self.ckpt.save_async(self.count)
        return self.ckpt.wait

    @contextlib.contextmanager
    def restarted(self):
        with self._open() as ckpt:
            yield ckpt.restore

    def close(self):
        self.ckpt.close()


class Dcp(Contender):
    threads = 1

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.group = dist.new_group(backend="gloo")

    def options(self):
        path = self.next_path()
        if self.is_remote:  # syncing would flush the whole machine for each file
            return {"storage_writer": FsspecWriter(path, sync_files=False, thread_count=self.threads)}
        return {"storage_writer": dcp.FileSystemWriter(path, thread_count=self.threads)}

    def save(self):
        dcp.save(self.state(), **self.options())

    def save_async(self, **more):
        return dcp.async_save(self.state(), process_group=self.group, **self.options(), **more).result

    def restore(self):
        state = self.state()
        dcp.load(state, storage_reader=(FsspecReader if self.is_remote else dcp.FileSystemReader)(self.path))
        self.put_back(state)


class DcpTuned(Dcp):
    """Four writer threads, cached plans, and one stager that is reused."""

    threads = 4

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.planner = type(f"Planner{id(self)}", (dcp.DefaultSavePlanner,), {})(enable_plan_caching=True)
        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def options(self):
        return {**super().options(), "planner": self.planner}

    def save_async(self):
        return super().save_async(async_stager=self.stager)

    def close(self):
        self.stager.close()


class TorchSnapshot(Contender):
    def _app(self):
        import torchsnapshot

        return {name: torchsnapshot.StateDict(part) for name, part in self.state().items()}

    def save(self):
        import torchsnapshot

        torchsnapshot.Snapshot.take(self.next_path(), self._app())
        self.flush()

    def save_async(self):
        import torchsnapshot

        return torchsnapshot.Snapshot.async_take(self.next_path(), self._app()).wait

    def restore(self):
        import torchsnapshot

        app = self._app()
        torchsnapshot.Snapshot(self.path).restore(app)
        self.put_back({name: dict(part) for name, part in app.items()})


class TorchCheckpointing(Contender):
    """With its direct I/O off: that makes unaligned writes, which ext4 refuses."""

    on_s3 = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.manager, self.background = self._build(is_async=False), None

    def _build(self, *, is_async):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config.with_async_save() if is_async else CheckpointManager.Config.with_sync_save()
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        if is_async:  # staging must be over before training goes on, so the pause includes it
            config.save.staging_config.use_async_staging = False
        return config.build()

    def save(self):
        self.manager.save(self.next_path(), self.state())
        dist.barrier()
        self.flush()

    def save_async(self):
        self.background = self.background or self._build(is_async=True)
        return self.background.save(self.next_path(), self.state()).result

    def restore(self):
        self.put_back(self.manager.load(self.path, into=self.state()))

    def close(self):
        for manager in (self.manager, self.background):
            if manager:
                manager.close()


class RankZero(Contender):
    """Gather everything, and `torch.save` it."""

    def save(self):
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        model, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        path = self.next_path()
        if dist.get_rank() == 0:
            with fsspec.open(f"{path}/state.pt", "wb") as file:
                torch.save({"model": model, "optimizer": optimizer}, file)
            self.flush()

    def restore(self):
        state = {"model": {}, "optimizer": {}}
        if dist.get_rank() == 0 and self.is_remote:
            with fsspec.open(f"{self.path}/state.pt", "rb") as file:
                state = torch.load(file)
        elif dist.get_rank() == 0:
            state = torch.load(f"{self.path}/state.pt", mmap=True)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(self.model, state["model"], options=options)
        set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"], options=options)


class Bare(Contender):
    """The limit: the rank's bytes hashed and moved by our storage layer, with no names, plan, check or commit."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.store = open_store(self.root)
        self.copy = None

    def _groups(self, limit):
        groups, room = [], 0
        for tensor in local_tensors(self.model, self.optimizer):
            memory = memory_of(tensor)
            while memory:
                if not room:
                    groups.append([])
                    room = limit
                groups[-1].append(memory[:room])
                memory, room = memory[room:], room - len(groups[-1][-1])
        return groups

    def _each(self, function, limit, workers):
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda job: function(*job), enumerate(self._groups(limit))))

    def save(self):
        from xxhash import xxh3_64_digest

        def parts(views):
            for part in (view[start : start + MIB] for view in views for start in range(0, len(view), MIB)):
                xxh3_64_digest(part)
                yield part

        self.count += 1
        name = f"{self.count}/{dist.get_rank()}"
        self._each(lambda n, views: self.store.write(f"{name}-{n}", parts(views), sum(map(len, views))), 64 * MIB, 4)

    def save_async(self):
        (views,) = self._groups(2**60)
        memory = self.copy = self.copy or allocate(sum(map(len, views)))
        for view in views:
            copy_bytes(memory[: len(view)], view)
            memory = memory[len(view) :]
        return lambda: None

    def restore(self):
        """Twice from a disk, as no byte may reach a tensor before all are verified. Once from a server."""
        from xxhash import xxh3_64_digest

        store, size = self.store, self.store.read_bytes if self.is_remote else MIB
        jobs, scratch = list(enumerate(self._groups(size))), BufferPool(size)

        def read(number, buffers):
            file, offset = divmod(number * size, 64 * MIB)
            store.read_into(f"{self.count}/{dist.get_rank()}-{file}", offset, buffers)
            for buffer in buffers:
                xxh3_64_digest(buffer)

        def through_scratch(job, *, delivers):
            with scratch.borrow() as buffer:
                read(job[0], [buffer[: sum(map(len, job[1]))]])
                if delivers:
                    fill(job[1], buffer)

        if self.is_remote:
            self._each(read, size, store.readers)
        else:
            for delivers in (False, True):
                store.map(functools.partial(through_scratch, delivers=delivers), jobs)


CONTENDERS = {
    "dist_ckpt": Ours,
    "DCP": Dcp,
    "DCP, tuned": DcpTuned,
    "torchsnapshot": TorchSnapshot,
    "torch-checkpointing": TorchCheckpointing,
    "torch.save": RankZero,
    "bare limit": Bare,
}
