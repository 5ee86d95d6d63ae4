"""A FUSE filesystem that passes calls through to a folder. `tests.support.fuse` starts it and sets its switches.

It has no fallocate, like NFS before 4.2.
"""

import errno
import functools
import json
import os
import re
import sys
from pathlib import Path

import mfusepy

BACKING, POINT, CONTROL = map(Path, sys.argv[1:4])
_STATUS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")
_calls = open(CONTROL / "calls", "a", buffering=1)  # noqa: SIM115


def switched(method):
    """A switch is a file named for the call, with an error, a pattern for the path, and when and how often it acts."""

    @functools.wraps(method)
    def call(self, path, *args, **options):
        name, switch = method.__name__, CONTROL / method.__name__
        print(name, file=_calls)
        rule = json.loads(switch.read_text()) if switch.exists() else None
        if not rule or not re.search(rule["pattern"], path):
            return method(self, path, *args, **options)
        if rule["once"]:
            switch.unlink()
        if rule["after"]:
            method(self, path, *args, **options)
        raise OSError(rule["code"], os.strerror(rule["code"]))

    return call


def real(path):
    return f"{BACKING}{path}"


class Passthrough(mfusepy.Operations):
    use_ns = True

    @switched
    def getattr(self, path, fh=None):
        found = os.lstat(real(path))
        return {field: getattr(found, field) for field in _STATUS}

    @switched
    def readdir(self, path, fh):
        return [".", "..", *os.listdir(real(path))]

    @switched
    def mkdir(self, path, mode):
        return os.mkdir(real(path), mode) or 0

    @switched
    def rmdir(self, path):
        return os.rmdir(real(path)) or 0

    @switched
    def unlink(self, path):
        return os.unlink(real(path)) or 0

    @switched
    def rename(self, old, new):
        if (CONTROL / "no-overwrite").exists() and os.path.exists(real(new)):
            raise OSError(errno.EPERM, "no overwrite")
        return os.rename(real(old), real(new)) or 0

    @switched
    def link(self, new, old):
        return os.link(real(old), real(new)) or 0

    @switched
    def create(self, path, mode, flags=0):
        return os.open(real(path), os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)

    @switched
    def open(self, path, flags):
        return os.open(real(path), flags & ~os.O_DIRECT)

    @switched
    def read(self, path, size, offset, fh):
        if not os.fstat(fh).st_nlink:  # as on NFS, when another client has deleted the file
            raise OSError(errno.ESTALE, "stale")
        return os.pread(fh, size, offset)

    @switched
    def write(self, path, data, offset, fh):
        return os.pwrite(fh, data, offset)

    @switched
    def truncate(self, path, length, fh=None):
        return os.truncate(real(path), length) or 0

    @switched
    def flush(self, path, fh):
        return 0

    @switched
    def fsync(self, path, datasync, fh):
        return 0

    @switched
    def fsyncdir(self, path, datasync, fh):
        return 0

    def release(self, path, fh):
        return os.close(fh) or 0


if __name__ == "__main__":
    names = {name: value or True for name, value in (word.split("=") for word in sys.argv[4:])}
    mfusepy.FUSE(Passthrough(), str(POINT), foreground=True, nothreads=True, attr_timeout=0, entry_timeout=0, **names)
