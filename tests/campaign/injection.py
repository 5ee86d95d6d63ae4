"""Brings a fault about inside a forked rank, by wrapping the stores' methods. The library has no hooks."""

import errno
import os
import re
import signal
import threading

from dist_ckpt.errors import StorageError
from dist_ckpt.format.names import GENERATIONS, MANIFEST
from dist_ckpt.run import commit
from dist_ckpt.storage import file_io, local
from dist_ckpt.storage.s3 import S3Store
from tests.campaign import disk
from tests.campaign.faults import DISK, REQUESTS, S3
from tests.campaign.warmup import warm_options
from tests.support.proxy import ALWAYS, Proxy

_RECEIPT = r"rank-\d+\.json$"
_SHARD = r"\.safetensors$"
# A stage is just before or just after a call to a store, for a path that matches.
_STAGES = {
    "while restoring": ("before", "read_into", _SHARD),
    "before the claim": ("before", "create", GENERATIONS),
    "after the claim": ("after", "create", GENERATIONS),
    "in a shard": ("within", "write", _SHARD),
    "before a receipt": ("before", "write", _RECEIPT),
    "after a receipt": ("after", "write", _RECEIPT),
    "before the manifest": ("before", "create", MANIFEST),
    "after the manifest": ("after", "create", MANIFEST),
    "before a deletion": ("before", "delete", MANIFEST),
    "after deleting a manifest": ("after", "delete", MANIFEST),
    "between deleted files": ("after", "delete", r"^rank-"),
}
_FULL_BUCKET = {
    "before the claim": "the claim",
    "in a shard": "a shard",
    "before a receipt": "a receipt",
    "before the manifest": "the manifest",
}
_STORE_CLASSES = {DISK: local.LocalStore, S3: S3Store}


class Injector:
    """Made on every rank; it acts on the job's trigger rank only."""

    def __init__(self, job, place, rank, note):
        self._job, self._place, self._note = job, place, note
        self._is_mine = job.action is not None and rank == job.trigger
        self._store_class = _STORE_CLASSES[place.store]
        self._armed = threading.Semaphore(0)  # taken by the one call that sets the fault off
        self._has_fired = self._is_full = False
        self._proxy = None
        self.storage_options = warm_options() if place.store == S3 else {}
        self.pids = []
        if not self._is_mine or job.action in ("takeover", "race"):
            return
        if job.action in ("kill", "stop"):
            if job.stage in _STAGES:
                self._at_stage(self._signal)
        elif place.store == DISK:
            self._at_stage(self._fill_disk)
        else:
            self._proxy = Proxy(os.environ["AWS_ENDPOINT_URL"], lambda rule, request: self._fired(request)).__enter__()
            self.storage_options |= self._proxy.options

    def arm(self, seconds_per_save):
        job = self._job
        if not self._is_mine:
            return
        if job.stage == "at a random time":
            threading.Timer(job.chance * seconds_per_save, self._signal).start()
        elif self._proxy is None:
            self._armed.release()
        elif job.action == "full":
            self._proxy.add(507, REQUESTS[_FULL_BUCKET[job.stage]], ALWAYS)
        else:
            self._proxy.add(job.action, REQUESTS[job.stage], ALWAYS if job.outage else job.burst)

    def heal(self):
        if self._proxy:
            self._proxy.heal()
        if self._is_full and self._place.ballast:
            self._place.ballast.unlink()
        self._is_full = False

    def _fired(self, detail):
        if not self._has_fired:
            self._has_fired = True
            self._note("fired", detail=detail)

    def _signal(self):
        self._fired(self._job.stage)
        os.kill(self.pids[self._job.victim], signal.SIGKILL if self._job.action == "kill" else signal.SIGSTOP)

    def _fill_disk(self):
        self._is_full = True
        if self._place.ballast:
            disk.fill(self._place.ballast)
            return
        write_all = file_io.write_all

        def refuse(fd, data):
            if self._is_full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write_all(fd, data)

        file_io.write_all = refuse

    def _at_stage(self, act):
        when, method, pattern = _STAGES[self._job.stage]
        original = getattr(self._store_class, method)

        def act_once():
            if self._armed.acquire(blocking=False):
                act()

        def interrupted(parts):
            """A local file is open by then, and still without its name."""
            first, *rest = parts
            yield first
            act_once()
            yield from rest

        def wrapper(store, path, *args):
            if not re.search(pattern, path):
                return original(store, path, *args)
            if when == "before":
                act_once()
            try:
                result = original(store, path, *((interrupted(args[0]), args[1]) if when == "within" else args))
            except StorageError as error:
                if os.strerror(errno.ENOSPC) in str(error):
                    self._fired(str(error))
                raise
            if when == "after":
                act_once()
            return result

        setattr(self._store_class, method, wrapper)


def note_manifests(store, note):
    """Record each manifest before it is written, so that a folder can be traced to its job."""
    create = _STORE_CLASSES[store].create

    def wrapper(folder, path, data):
        if path == MANIFEST:
            note("publishing", folder=folder.name)
        return create(folder, path, data)

    _STORE_CLASSES[store].create = wrapper


def break_commit_order(store):
    """Hold shard files back until after the manifest. Returns the function that writes them."""
    write, held = _STORE_CLASSES[store].write, []

    def hold_back(folder, path, parts, size):
        if not re.search(_SHARD, path):
            return write(folder, path, parts, size)
        held.append((folder, path, [memoryview(b"".join(parts))], size))
        return folder.put(".placeholder", b"")  # makes the folder

    def write_held():
        while held:
            write(*held.pop())

    _STORE_CLASSES[store].write = hold_back
    commit.check_reports = lambda *args: None
    return write_held
