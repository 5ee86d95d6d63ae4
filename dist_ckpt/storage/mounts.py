"""What kind of filesystem a folder is on, and which bucket lies behind it."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import sys
from pathlib import Path, PurePosixPath
from typing import NamedTuple

# The magic numbers of statfs(2). Anything that is not known to be the host's own counts as a network mount.
_OWN_DISKS = {
    0xCA451A4E,  # bcachefs
    0x9123683E,  # btrfs
    0x0000EF53,  # ext2, ext3 and ext4
    0xF2F52010,  # f2fs
    0x794C7630,  # overlayfs
    0x858458F6,  # ramfs
    0x01021994,  # tmpfs
    0x58465342,  # xfs
    0x2FC12FC1,  # zfs
}
_TABLE = Path("/proc/self/mountinfo")  # unlike /proc/self/mounts, it tells which folder a bind mount shows
_MOUNTPOINT = ("mountpoint-s3", "mount-s3")
_BUCKETS = {
    **dict.fromkeys((*_MOUNTPOINT, "s3fs", "goofys", "geesefs", "rclone"), "s3://BUCKET"),
    "gcsfuse": "gs://BUCKET",
    **dict.fromkeys(("blobfuse", "blobfuse2"), "az://CONTAINER"),
}
_libc = ctypes.CDLL(None, use_errno=True)


def is_own_disk(path: str) -> bool:
    """For a folder that does not exist, whether it would be on one."""
    if sys.platform != "linux":
        return False
    fields = (ctypes.c_uint32 * 64)()  # room for a `struct statfs`, which begins with the magic number
    if _libc.statfs(os.fsencode(path), fields) == 0:
        return fields[0] in _OWN_DISKS
    return ctypes.get_errno() == errno.ENOENT and is_own_disk(os.path.dirname(os.path.abspath(path)))


class Mount(NamedTuple):
    point: str = "/"
    shown: str = "/"  # the folder of the filesystem that appears at `point`
    kind: str = ""
    source: str = ""

    @staticmethod
    def of(path: str) -> Mount:
        try:
            lines = os.fsdecode(_TABLE.read_bytes()).split("\n")
        except OSError:  # not Linux
            lines = []
        real, found = PurePosixPath(os.path.realpath(path)), Mount()
        for line in filter(None, lines):
            where, _, what = line.partition(" - ")
            shown, point, kind, source = map(_unescape, [*where.split(" ")[3:5], *what.split(" ")[:2]])
            if len(point) >= len(found.point) and real.is_relative_to(point):  # a later mount covers an earlier one
                found = Mount(point, shown, kind, source)
        return found

    @property
    def is_fuse(self) -> bool:
        return self.kind.partition(".")[0] == "fuse"

    @property
    def program(self) -> str:
        """The FUSE program that serves it, which gives its name as either the subtype or the source."""
        return (self.kind.partition(".")[2] or self.source) if self.is_fuse else ""

    @property
    def is_mountpoint_for_s3(self) -> bool:
        return self.program in _MOUNTPOINT

    def is_detached(self) -> bool:
        """Whether `point` is now a plain folder, or nothing."""
        try:
            return os.stat(f"{self.point}/.").st_dev == os.stat(os.path.dirname(self.point)).st_dev
        except FileNotFoundError:
            return True

    def advice(self, path: str) -> str:
        """A sentence with the URL that leads to `path` without this mount."""
        below = PurePosixPath(self.shown, os.path.relpath(os.path.realpath(path), self.point)).parts[1:]
        scheme, _, placeholder = _BUCKETS.get(self.program, "s3://BUCKET").partition("://")
        url = "/".join([f"{scheme}://{self._bucket() or placeholder}", *below])
        guess = f"If {self.point} shows a bucket, use its URL instead, such as {url} (or gs:// or az://)."
        if self.program == "rclone":
            return f"With a write cache, rclone uploads a checkpoint only some time after its commit. {guess}"
        if self.program not in _BUCKETS:
            return guess
        return f"Use {url} instead. If only a folder of the bucket is mounted, check that the URL includes it."

    def _bucket(self) -> str:
        if self.program not in _BUCKETS or self.source in (*_BUCKETS, "/dev/fuse"):
            return ""
        name = self.source.rpartition(":")[2] if self.program == "rclone" else self.source.replace(":", "/")
        return "/".join(part for part in name.split("/") if part)


class MountWatch:
    """While a FUSE program is restarted, its mount point is an empty local folder, which must not pass for the run."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._mount: Mount | None = None
        self._is_watched = False

    def require_attached(self) -> None:
        if self._mount is None:
            mount = Mount.of(self._folder)
            self._is_watched = mount.is_fuse and not mount.is_detached()
            self._mount = mount
        elif self._is_watched and self._mount.is_detached():
            raise OSError(errno.ENOTCONN, f"{self._mount.point} is no longer mounted")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
