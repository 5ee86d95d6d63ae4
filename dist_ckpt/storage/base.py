"""The storage interface."""

from __future__ import annotations

import contextlib
import copy
import errno
import itertools
import posixpath
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from dist_ckpt import threads
from dist_ckpt.errors import CheckpointError, CorruptCheckpointError, MissingFileError, StorageError
from dist_ckpt.runtime import Runtime
from dist_ckpt.storage.buffers import MIB, copy_bytes
from dist_ckpt.storage.retries import Contact, Outlook
from dist_ckpt.storage.uploads import Upload

T = TypeVar("T")
R = TypeVar("R")

_bounding = threading.local()


class Link(NamedTuple):
    """One name of a file on a disk."""

    identity: Hashable  # equal for all its names
    names: int  # how many it has, anywhere
    size: int


class Store(ABC):
    """A folder somewhere. Paths are relative to it, joined with "/", and never treated as patterns.

    Every call ends within `deadline` seconds, and is tried again until then if its failure may pass. Failures are
    `StorageError`, and `MissingFileError` only when the store has said that the file is absent.
    """

    writers = 4
    readers = 4
    read_bytes = 8 * MIB  # the most to ask for in one request
    runtime = Runtime()
    _fills_cache = True

    def __init__(self, prefix: str, root: str, deadline: float) -> None:
        self._prefix = prefix
        self.root = root
        self.deadline = deadline
        self._contact = Contact()

    @property
    def url(self) -> str:
        return self._prefix + self.root

    @property
    def name(self) -> str:
        return self.root.rpartition("/")[2]

    def url_of(self, path: str) -> str:
        return self._prefix + self._full(path)

    def child(self, path: str) -> Store:
        return self._changed(self._full(path), self.deadline)

    def parent(self) -> Store:
        return self._changed(posixpath.dirname(self.root) or self.root, self.deadline)

    def with_deadline(self, seconds: float) -> Store:
        return self._changed(self.root, min(seconds, self.deadline))

    def without_caching(self) -> Store:
        """A view whose reads use the page cache but do not fill it, which costs as much as the read itself."""
        other = copy.copy(self)
        other._fills_cache = False
        return other

    def vouch(self) -> None:
        """Another rank has reached this store, so a first request that fails here means an outage and no typo."""
        self._contact.is_vouched_for = True

    def is_local(self) -> bool:
        """Whether this is the host's own disk, where a second read is cheap and an open file outlives its name."""
        return False

    def holding(self, paths: Collection[str]) -> contextlib.AbstractContextManager[Store]:
        """A view in which `read_into` still reads these files after they are deleted, if the store can do that."""
        return contextlib.nullcontext(self)

    @abstractmethod
    def names(self, path: str = "") -> list[str]:
        """The files and folders directly in a folder; none if it is absent."""

    def live_names(self) -> list[str]:
        """`names()`, at some cost, without the pile of deleted folders that a versioned bucket may go on listing."""
        return self.names()

    @abstractmethod
    def sizes(self, path: str = "") -> dict[str, int]:
        """The files directly in a folder, with their sizes."""

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes:
        """A whole file. One larger than `limit` is `CorruptCheckpointError`, and is not read."""

    @abstractmethod
    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        """Fill the buffers from `offset` as far as the file goes, and return the size of the whole file."""

    @abstractmethod
    def write(self, path: str, parts: Iterable[memoryview], size: int) -> None:
        """Write a file of `size` bytes, from parts that must stay unchanged until the call returns.

        The file is durable once `sync` has returned for its folder.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove one file, if it exists."""

    @abstractmethod
    def _create(self, path: str, data: bytes) -> bool:
        """Write a whole file unless one exists; False if the store refused for that reason."""

    def begin_upload(self, path: str, size: int) -> Upload:
        """For a file that is not empty, and may be too large to hold in memory. A local folder has no use for it."""
        raise self._failed("write", path, "this store takes no uploads in parts")

    def clone(self, origin: str, path: str) -> None:
        """Like `write`, with the bytes of another file here, which do not pass through this process.

        Whatever later happens to either name leaves the other as it is, but damage to a disk may hit both.
        """
        raise self._failed("clone", origin, "this store has no links and no server-side copy")

    def links(self, path: str = "") -> dict[str, Link]:
        """The files directly in a folder, if this is a store on which a clone shares its bytes. Otherwise none."""
        return {}

    def recycle(self, path: str, heir: str) -> None:
        """Like `delete`. The store may keep the file's room under a temporary name, for a coming write of `heir`."""
        self.delete(path)

    def delete_many(self, paths: Sequence[str]) -> None:
        """In any order, and with as few requests as the store allows."""
        self.runtime.map(self.delete, paths, self.writers)

    def sync(self, path: str = "") -> None:  # noqa: B027
        """Make a folder's list of names durable."""

    def remove_folder(self, path: str) -> None:  # noqa: B027
        """Remove a folder if it is empty."""

    def remove_link(self, path: str) -> bool:
        """Remove `path` if it is a symbolic link, and say whether it was."""
        return False

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply a function that reads a few MiB at most from this store to each item."""
        return self.runtime.map(function, items, self.readers)

    def put(self, path: str, data: bytes) -> None:
        self.write(path, [memoryview(data)], len(data))
        self.sync(path.rpartition("/")[0])

    def create(self, path: str, data: bytes) -> bool:
        """Create-if-absent. True if the file now holds `data`, False if it holds something else.

        A write whose reply was lost looks like a failure or a refusal, so both are settled by reading back.
        After a `StorageError` the file may still appear.
        """
        try:
            is_made, failure = self._create(path, data), None
        except StorageError as error:
            is_made, failure = False, error
        try:
            ours = is_made or self.holds(path, data)
            if failure and not ours:
                ours = self.read(path, len(data)) == data  # fails if nothing is there
        except CorruptCheckpointError:
            return False
        except StorageError as error:
            raise failure or StorageError(str(error)) from (failure.__cause__ if failure else error)
        if ours:
            # A failed flush is final: the kernel reports it once, and a second flush would succeed with nothing done.
            self.sync(path.rpartition("/")[0])
        return ours

    def holds(self, path: str, data: bytes) -> bool:
        """Whether a small file has exactly these bytes. A "no" is believed when it comes twice."""
        for _ in range(2):
            with contextlib.suppress(CorruptCheckpointError, MissingFileError):
                if self.read(path, len(data)) == data:
                    return True
        return False

    def honours_create(self, path: str, data: bytes) -> bool:
        """Whether creating `path` again is refused. It already holds `data`, so the test harms nothing."""
        return not self._create(path, data)

    def _full(self, path: str) -> str:
        return f"{self.root.rstrip('/')}/{path}" if path else self.root

    def _changed(self, root: str, deadline: float) -> Store:
        other = copy.copy(self)
        other.root, other.deadline = root, deadline
        return other

    def _bounded(self, verb: str, path: str, call: Callable[[], R]) -> R:
        """`_retried` for a call that may block for good. Calls within it share its deadline."""
        if (outer_start := getattr(_bounding, "started", None)) is not None:
            return self._retried(verb, path, call, outer_start)
        started = time.monotonic()

        def watched() -> R:
            _bounding.started = started
            try:
                return self._retried(verb, path, call, started)
            finally:
                _bounding.started = None

        future = threads.start(watched)
        if not threads.await_all([future], self.deadline):
            raise self._failed(verb, path, f"no answer in {self.deadline:g} s")
        return future.result()

    def _retried(self, verb: str, path: str, call: Callable[[], R], started: float) -> R:
        """Repeat a call for as long as `_outlook` allows, and raise the library's errors."""
        failure = None
        for tries in itertools.count(1):
            try:
                result = call()
            except CheckpointError:
                raise
            except FileNotFoundError as error:
                kind = MissingFileError if verb in ("read", "clone") else StorageError
                raise kind(f"Cannot {verb} {self.url_of(path)}: it or its folder does not exist.") from error
            except Exception as error:
                seconds = time.monotonic() - started
                if failure is None or seconds < self.deadline:  # a try that the deadline cut short says nothing new
                    failure = self._explain(verb, path, error)
                pause = self._contact.pause(self._outlook(error), tries, started, self.deadline)
                if pause is None:
                    if tries > 1:
                        failure.args = (f"{failure} It was tried {tries} times in {seconds:.0f} s.",)
                    raise failure from error
                self._contact.warn(failure, started, self.deadline)
                threads.patiently(threading.Event().wait, pause)
            else:
                self._contact.note_success()
                return result
        raise AssertionError("unreachable")

    def _outlook(self, error: Exception) -> Outlook:
        return Outlook.FINAL

    def _explain(self, verb: str, path: str, error: Exception) -> StorageError:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        return self._failed(verb, path, getattr(error, "strerror", None) or repr(error), is_full)

    def _failed(self, verb: str, path: str, cause: str, is_full: bool = False) -> StorageError:
        error = StorageError(f"Cannot {verb} {self.url_of(path)}: {cause}.")
        error.is_full = is_full
        return error

    def _check_size(self, path: str, size: int, limit: int) -> None:
        if size > limit:
            raise CorruptCheckpointError(f"{self.url_of(path)} has {size} bytes, past the limit of {limit}.")


def fill(buffers: Sequence[memoryview], data: bytes | memoryview) -> list[memoryview]:
    """Copy `data` to the front of the buffers and return what is left of them."""
    source = memoryview(data)
    for index, buffer in enumerate(buffers):
        count = min(len(buffer), len(source))
        copy_bytes(buffer[:count], source[:count])
        source = source[count:]
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
    return []


def list_twice(listing: Callable[[], R], nothing: R) -> R:
    """A folder counts as absent only if it is reported so twice."""
    for _ in range(2):
        with contextlib.suppress(FileNotFoundError):
            return listing()
    return nothing
