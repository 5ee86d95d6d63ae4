"""The storage interface over a cloud's single requests.

The driver supplies the credentials, the endpoint and the options. Its file calls are not used: they report a missing
bucket as a missing file, read `?` and `#` as syntax, and retry for minutes with the global random generator.
"""

from __future__ import annotations

import os
import threading
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import aiohttp

from dist_ckpt.errors import StorageError
from dist_ckpt.storage import network
from dist_ckpt.storage.base import fill
from dist_ckpt.storage.buffers import MIB
from dist_ckpt.storage.driven import DrivenStore, DriverError, Entries, spare_global_generator
from dist_ckpt.storage.retries import Outlook
from dist_ckpt.storage.urls import Url

C = TypeVar("C")
R = TypeVar("R")

NETWORK_ERRORS = (OSError, aiohttp.ClientError)


class Refusal(Exception):
    """The server's answer to a request that failed. `code` is empty if a gateway gave it, and not the store."""

    def __init__(self, status: int, code: str = "", message: str = "") -> None:
        super().__init__(": ".join(filter(None, (f"{status} {code}".strip(), message))))
        self.status, self.code = status, code
        self.may_pass = status in network.PASSING_STATUSES
        self.blames_credentials = status == 401
        self.blames_bucket = False


class StrangeReply(Exception):
    """A web server or a login page has answered in the store's place. Its reply must not pass for an empty run."""


class _Connection(Generic[C]):
    """Shared by all views of a store."""

    client: C | None = None
    pid = 0

    def __init__(self) -> None:
        self.lock = threading.Lock()


class CloudStore(DrivenStore, Generic[C]):
    """`C` is the cloud's client. Each request is made once, on the calling thread's behalf, and raises `Refusal`."""

    writers = 4
    readers = 8
    read_bytes = 32 * MIB
    _container_word = "bucket"

    def __init__(self, url: Url, options: Mapping[str, Any], deadline: float) -> None:
        super().__init__(url, options, deadline)
        self._connection: _Connection[C] = _Connection()

    @abstractmethod
    def _connect(self) -> C: ...

    @abstractmethod
    def _list(self, client: C, prefix: str) -> Iterable[tuple[str, int | None]]:
        """Whole keys with their sizes, and the prefixes of folders with None."""

    @abstractmethod
    def _get(self, client: C, key: str, offset: int, length: int, limit: float) -> tuple[int, bytes]:
        """The object's size and its bytes in the range, which may be left out if it is larger than `limit`."""

    @abstractmethod
    def _put(self, client: C, key: str, views: Sequence[memoryview], *, overwrite: bool) -> bool:
        """False if the server refused because the object exists."""

    @abstractmethod
    def _remove(self, client: C, key: str) -> None: ...

    def _key(self, path: str) -> str:
        return self._full(path)[1:]

    def read(self, path: str, limit: int) -> bytes:
        size, data = self._fetch(path, 0, limit + 1, limit)
        self._check_size(path, size, limit)
        return data

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        size, data = self._fetch(path, offset, max(1, sum(map(len, buffers))), float("inf"))
        fill(buffers, data)  # only now: a request that is given up must not write to the caller's memory
        return size

    def write(self, path: str, parts: Iterable[memoryview], size: int) -> None:
        views = list(parts)
        self._run("write", path, lambda client: self._put(client, self._key(path), views, overwrite=True))

    def _create(self, path: str, data: bytes) -> bool:
        views = [memoryview(data)]
        return self._run("create", path, lambda client: self._put(client, self._key(path), views, overwrite=False))

    def delete(self, path: str) -> None:
        self._run("delete", path, lambda client: self._remove(client, self._key(path)))

    def _fetch(self, path: str, offset: int, length: int, limit: float) -> tuple[int, bytes]:
        def request(client: C) -> tuple[int, bytes]:
            size, data = self._get(client, self._key(path), offset, length, limit)
            expected = max(0, min(length, size - offset))
            if size <= limit and len(data) != expected:
                raise OSError(f"got {len(data)} of {expected} bytes")
            return size, data

        return self._run("read", path, request)

    def _entries(self, path: str) -> Entries:
        prefix = f"{key}/" if (key := self._key(path)) else ""
        listed = self._run("list", path, lambda client: list(self._list(client, prefix)))
        entries = {key.removeprefix(prefix).rstrip("/"): size for key, size in listed}
        entries.pop("", None)  # consoles and mounts mark a folder with an object of its name
        return entries

    def _run(self, verb: str, path: str, request: Callable[[C], R]) -> R:
        def attempt() -> R:
            client = self._client()
            try:
                return request(client)
            except Refusal as refusal:
                if refusal.blames_credentials and self._connection.client is client:
                    self._connection.client = None  # the next try reads them again
                raise

        return self._bounded(verb, path, attempt)

    def _client(self) -> C:
        connection = self._connection
        if connection.pid not in (0, os.getpid()):
            connection.lock, connection.client = threading.Lock(), None
        connection.pid = os.getpid()
        with connection.lock:
            if (client := connection.client) is None:
                spare_global_generator()  # setting up may fetch a token
                try:
                    client = connection.client = self._connect()
                except Exception as error:
                    raise self._set_up_failure(error) from error
                spare_global_generator()
            return client

    def _wait(self, request: Awaitable[R], seconds: float | None = None) -> R:
        return network.finish(request, seconds or self.deadline, "the server stopped answering")

    def _outlook(self, error: Exception) -> Outlook:
        contact = self._contact
        if isinstance(error, DriverError):  # the source of the credentials may be down
            return Outlook.PASSING if contact.is_known else Outlook.FINAL
        if isinstance(error, Refusal) and error.may_pass:
            return Outlook.PASSING if error.code or error.status == 429 else Outlook.NO_CONTACT
        if isinstance(error, Refusal) and error.blames_credentials:  # wrong if they never worked, or else out of date
            return Outlook.PASSING if contact.has_worked else Outlook.FINAL
        if isinstance(error, StrangeReply) or (isinstance(error, Refusal) and error.status == 404 and not error.code):
            return Outlook.PASSING if contact.is_known else Outlook.FINAL  # a gateway may have lost its route
        return Outlook.NO_CONTACT if isinstance(error, NETWORK_ERRORS) else Outlook.FINAL

    def _explain(self, verb: str, path: str, error: Exception) -> StorageError:
        said = self._one_line(error)
        if isinstance(error, StrangeReply):
            cause = "the reply is not the storage service's. Check the endpoint"
        elif not isinstance(error, Refusal):
            cause = f"{said}. Check the endpoint, the credentials and the network"
        elif error.blames_bucket:
            cause = f"the {self._container_word} does not exist ({said}). Check its name and the endpoint, or create it"
        elif error.status in (401, 403) and not error.may_pass:
            cause = f"access refused ({said}). Check the credentials and their permissions"
        else:
            cause = f"the server answered {said}" + ("" if error.code else ". Check the endpoint")
        return self._failed(verb, path, cause, isinstance(error, Refusal) and error.status == 507)


def close_later(close: Callable[[], Coroutine[Any, Any, None]], pid: int) -> None:
    """For a finalizer, which may run on the event loop itself, or in a forked process that shares the sockets."""
    if pid == os.getpid():
        network.start(close())
