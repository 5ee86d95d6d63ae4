"""Records the calls that reach local folders, and makes them misbehave on request."""

import contextlib
import errno
import math
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dist_ckpt.errors import MissingFileError, StorageError
from dist_ckpt.storage.local import LocalStore

ALWAYS = math.inf

_VERBS = {"names": "list", "sizes": "list", "read": "read", "read_into": "fetch", "write": "write"}
_VERBS |= {"_create": "create", "delete": "delete", "sync": "flush"}


@dataclass
class Rule:
    """`action` takes the place of the next `times` calls whose "verb /path" matches. It is given the real call."""

    pattern: str
    action: Callable
    times: float = 1
    hits: int = 0


class Disks:
    """Forked ranks inherit the rules, and each keeps its own record."""

    def __init__(self, monkeypatch):
        self.calls, self.listed = [], []  # each "verb /path", and each name that a listing gave
        self.room = {}  # bytes, by folder
        self._rules, self._lock, self._older_threads = [], threading.Lock(), set(threading.enumerate())
        for method, verb in _VERBS.items():
            monkeypatch.setattr(LocalStore, method, self._watched(verb, getattr(LocalStore, method)))
        monkeypatch.setattr(LocalStore, "_temporary", self._limited(LocalStore._temporary))

    def add(self, pattern, action, times=1):
        self._rules.append(rule := Rule(pattern, action, times))
        return rule

    @contextlib.contextmanager
    def failing(self, pattern):
        rule = self.add(pattern, refuse, ALWAYS)
        try:
            yield rule
        finally:
            rule.times = 0

    def down(self, folder):
        return self.failing(f" {re.escape(str(folder))}(/|$)")

    def settle(self):
        """Wait for what closed jobs have left running, so that it cannot act once a fault is over."""
        for thread in set(threading.enumerate()) - self._older_threads:
            if thread.name in ("dist_ckpt-backup", "dist_ckpt-retention"):
                thread.join(60)

    def cost(self, work):
        """The number of calls that `work` makes, and of names that it is given."""
        calls, listed = len(self.calls), len(self.listed)
        work()
        return len(self.calls) - calls, len(self.listed) - listed

    def _watched(self, verb, method):
        def watched(store, path="", *args):
            call = f"{verb} {store.url_of(path)}"
            with self._lock:
                self.calls.append(call)
                rule = next((one for one in self._rules if one.hits < one.times and re.search(one.pattern, call)), None)
                if rule:
                    rule.hits += 1
            result = rule.action(lambda: method(store, path, *args)) if rule else method(store, path, *args)
            if verb == "list":
                self.listed.extend(result)
            return result

        return watched

    def _limited(self, temporary):
        def limited(store, path, parts, size):
            for folder, room in self.room.items():
                if store.url_of(path).startswith(f"{folder}/") and used(folder) + size > room:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return temporary(store, path, parts, size)

        return limited


def used(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total


def refuse(call):
    raise StorageError("The store did not answer.")


def deny_existence(call):
    raise MissingFileError("The store says that it does not exist.")


def cut_short(call):
    return call()[:100]


def after(work):
    """An action that lets another party do its `work` just before the call."""

    def action(call):
        work()
        return call()

    return action
