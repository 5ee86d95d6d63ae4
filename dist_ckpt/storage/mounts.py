"""What kind of filesystem a folder is on."""

from __future__ import annotations

import ctypes
import os
import sys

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
_libc = ctypes.CDLL(None)


def is_own_disk(path: str) -> bool:
    fields = (ctypes.c_uint32 * 64)()  # room for a `struct statfs`, which begins with the magic number
    return sys.platform == "linux" and _libc.statfs(os.fsencode(path), fields) == 0 and fields[0] in _OWN_DISKS
