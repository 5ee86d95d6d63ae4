"""A store in memory. It passes the contract tests of the real ones."""

import collections

from dist_ckpt.errors import MissingFileError, StorageError
from dist_ckpt.storage import Store
from dist_ckpt.storage.base import Link


class Inode(bytes):
    """A file's bytes. Its links are the names that hold this very object."""

    def __new__(cls, data):
        inode = super().__new__(cls, data)
        inode.number = object()
        return inode


class Disk:
    """The stored bytes. On a `posix` one, empty folders exist, and a name is lost with the power until it is synced.

    A `versioned` bucket goes on listing the folders that were deleted from it.
    """

    def __init__(self, name, *, posix, versioned=False):
        self.name, self.posix, self.versioned = name, posix, versioned
        self.remnants = {}  # for each folder, the deleted folders in it
        self.folders = {}  # each has its files' bytes, and None for each folder in it
        self._unsynced = {}  # for each folder, what its changed names held when it was last synced

    def get(self, path):
        folder, _, name = path.rpartition("/")
        return self.folders.get(folder, {}).get(name)

    def set(self, path, data):
        """None deletes."""
        folder, _, name = path.rpartition("/")
        before = self.get(path)
        if data is not None:
            self._folder(folder)[name] = data if isinstance(data, Inode) else Inode(data)
        elif before is not None:
            del self.folders[folder][name]
            if not self.posix:
                self.remove_if_empty(folder)
        if self.posix and data is not before:
            self._unsynced.setdefault(folder, {}).setdefault(name, before)

    def damage(self, inode, data):
        """Under all its names. Returns what they now hold."""
        damaged = Inode(data)
        damaged.number = inode.number
        for files in (*self.folders.values(), *self._unsynced.values()):
            files.update({name: damaged for name, one in files.items() if one is inode})
        return damaged

    def sync(self, folder):
        self._unsynced.pop(folder, None)

    def remove_if_empty(self, folder):
        if self.folders.get(folder) == {}:
            del self.folders[folder]
            parent, _, name = folder.rpartition("/")
            if parent:
                del self.folders[parent][name]
                if self.versioned:
                    self.remnants.setdefault(parent, {})[name] = None
                if not self.posix:
                    self.remove_if_empty(parent)

    def lose_power(self, rng):
        for folder, names in list(self._unsynced.items()):
            for name, before in list(names.items()):
                if rng.random() < 0.5:
                    self.set(f"{folder}/{name}", before)
        self._unsynced.clear()

    def _folder(self, path):
        if path not in self.folders:
            self.folders[path] = {}
            parent, _, name = path.rpartition("/")
            if parent:
                self._folder(parent)[name] = None
        return self.folders[path]


class MemoryStore(Store):
    """Every call goes through `_call`, and every change through `_change`, where a subclass can interfere."""

    def __init__(self, disk, root, deadline=480.0):
        super().__init__("sim://", root, deadline)
        self.disk = disk

    def names(self, path=""):
        full = self._full(path)
        disk = self.disk
        return self._call("list", full, lambda: list(disk.folders.get(full, {}) | disk.remnants.get(full, {})))

    def live_names(self):
        if len(self.disk.remnants.get(self.root, ())) < 3:  # as on S3, a few are left in
            return self.names()
        return self._call("list", self.root, lambda: list(self.disk.folders.get(self.root, ())))

    def sizes(self, path=""):
        full = self._full(path)

        def sizes():
            return {name: len(data) for name, data in self.disk.folders.get(full, {}).items() if data is not None}

        return self._call("list", full, sizes)

    def read(self, path, limit):
        data = self._fetch(path)
        self._check_size(path, len(data), limit)
        return data

    def read_into(self, path, offset, buffers):
        data = self._fetch(path)
        for buffer in buffers:
            part = data[offset : offset + len(buffer)]
            buffer[: len(part)] = part
            offset += len(buffer)
        return len(data)

    def write(self, path, parts, size):
        full, data = self._full(path), b"".join(parts)
        self._call("write", full, lambda: self._change(full, data))

    def clone(self, origin, path):
        source, full = self._full(origin), self._full(path)

        def clone():
            if (data := self.disk.get(source)) is not None:
                self._change(full, data if self.disk.posix else Inode(data))
            return data is not None

        if not self._call("clone", full, clone):
            raise MissingFileError(f"Cannot clone {source}: it does not exist.")

    def links(self, path=""):
        full, folders = self._full(path), self.disk.folders

        def links():
            names = collections.Counter(id(data) for files in folders.values() for data in files.values())
            files = folders.get(full, {}).items()
            return {name: Link(one.number, names[id(one)], len(one)) for name, one in files if one is not None}

        return self._call("list", full, links) if self.disk.posix else {}

    def delete(self, path):
        full = self._full(path)
        self._call("delete", full, lambda: self._change(full, None))

    def delete_many(self, paths):
        if self.disk.posix:
            super().delete_many(paths)
        elif paths:
            self._call("delete", self._full(paths[0]), lambda: [self._change(self._full(one), None) for one in paths])

    def sync(self, path=""):
        full = self._full(path)

        def sync():
            if full not in self.disk.folders:
                raise StorageError(f"Cannot flush {full}: it or its folder does not exist.")
            self.disk.sync(full)

        if self.disk.posix:
            self._call("flush", full, sync)

    def remove_folder(self, path):
        full = self._full(path)
        if self.disk.posix:
            self._call("delete", full, lambda: self.disk.remove_if_empty(full))

    def honours_create(self, path, data):
        return True

    def _create(self, path, data):
        full = self._full(path)

        def create():
            if self.disk.get(full) is not None:
                return False
            self._change(full, data)
            return True

        return self._call("create", full, create)

    def _fetch(self, path):
        full = self._full(path)
        data = self._call("read", full, lambda: self.disk.get(full))
        if data is None:
            raise MissingFileError(f"Cannot read {full}: it does not exist.")
        return data[:]

    def _changed(self, root, deadline):  # several times faster than copy.copy
        other = object.__new__(type(self))
        other.__dict__ = {**self.__dict__, "root": root, "deadline": deadline}
        return other

    def _call(self, verb, path, effect):
        return effect()

    def _change(self, path, data):
        self.disk.set(path, data)
