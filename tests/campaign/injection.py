"""Brings a fault about inside a forked rank, by wrapping the stores' methods. The library has no hooks."""

import errno
import os
import re
import signal
import threading

from dist_ckpt.format.names import GENERATIONS, MANIFEST
from dist_ckpt.run import commit
from dist_ckpt.storage import Store, file_io, local
from dist_ckpt.storage.s3.store import S3Store
from tests.campaign import disk
from tests.campaign.faults import REQUESTS
from tests.campaign.place import BACKUP, RUN, is_s3, options_for
from tests.support.proxy import ALWAYS, Proxy

_RECEIPT = r"rank-\d+\.json$"
_SHARD = r"\.safetensors$"
# A stage is just before, within or just after a call to a store, for a path that matches.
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
    "between deleted files": ("within", "delete_many", r"^rank-"),
}
_FULL_BUCKET = {
    "before the claim": "the claim",
    "in a shard": "a shard",
    "before a receipt": "a receipt",
    "before the manifest": "the manifest",
}
STORE_CLASSES = (local.LocalStore, S3Store)


class Injector:
    """Made on every rank; it acts on the job's trigger rank only."""

    def __init__(self, job, place, rank, note):
        self._job, self._place, self._note = job, place, note
        self._is_mine = rank == job.trigger
        self._side = BACKUP if job.action == "kill copy" else RUN
        self._armed = threading.Semaphore(0)  # taken by the one call that sets the fault off
        self._has_fired = self._is_full = False
        self._proxy = None
        self.storage_options = options_for(place.run)
        self.pids = []
        if not self._is_mine:
            return
        if job.action in ("kill", "kill copy", "stop"):
            if job.stage in _STAGES:
                self._at_stage(self._signal)
        elif job.action == "full" and not is_s3(place.run):
            self._at_stage(self._fill_disk)
        elif job.action == "full" or job.stage in REQUESTS:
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

    def after_save(self, has_failed):
        """A save may get past a full store by freeing room, and the store must not stay full then."""
        if has_failed or self._is_full or (self._job.action == "full" and self._has_fired):
            self._heal()

    def _heal(self):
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
        os.kill(self.pids[self._job.victim], signal.SIGSTOP if self._job.action == "stop" else signal.SIGKILL)

    def _fill_disk(self):
        self._is_full, failed = True, Store._failed

        def noting(*args):
            error = failed(*args)
            if error.is_full:
                self._fired(str(error))
            return error

        Store._failed = noting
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
        store_class = _class_of(self._place.locations[self._side])
        original = getattr(store_class, method)

        def act_once():
            if self._armed.acquire(blocking=False):
                act()

        def interrupted(parts):
            """A local file is open by then, and still without its name."""
            first, *rest = parts
            yield first
            act_once()
            yield from rest

        def is_stage(store, path):
            paths = path if method == "delete_many" else [path]
            if self._place.side_of(store) != self._side or not any(re.search(pattern, one) for one in paths):
                return False
            return method != "delete" or path in store.names()  # a sweep also deletes a manifest that is not there

        def wrapper(store, path, *args):
            if not is_stage(store, path):
                return original(store, path, *args)
            if when == "within" and method == "write":
                return original(store, path, interrupted(args[0]), args[1])
            if when == "within":  # a batch that has taken effect in part
                original(store, path[:1])
                path = path[1:]
            if when != "after":
                act_once()
            result = original(store, path, *args)
            if when == "after":
                act_once()
            return result

        setattr(store_class, method, wrapper)


def _class_of(location):
    return S3Store if is_s3(location) else local.LocalStore


def note_manifests(place, note):
    """Record each of the run's manifests before it is written, so that a folder can be traced to its job."""
    create = _class_of(place.run).create

    def wrapper(folder, path, data):
        if path == MANIFEST and place.side_of(folder) == RUN:
            note("publishing", folder=folder.name)
        return create(folder, path, data)

    _class_of(place.run).create = wrapper


def break_commit_order(place):
    """Hold the run's shard files back until after the manifest. Returns the function that writes them."""
    write, held = _class_of(place.run).write, []

    def hold_back(folder, path, parts, size):
        if not re.search(_SHARD, path) or place.side_of(folder) != RUN:
            return write(folder, path, parts, size)
        held.append((folder, path, [memoryview(b"".join(parts))], size))
        return folder.put(".placeholder", b"")  # makes the folder

    def write_held():
        while held:
            write(*held.pop())

    _class_of(place.run).write = hold_back
    commit.check_reports = lambda *args: None
    return write_held
