"""Reading a local checkpoint whose files lie on several nodes. Nothing is written, so a node needs no room for it."""

from __future__ import annotations

import collections
import contextlib
import copy
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from dist_ckpt.errors import CheckpointError, MissingFileError, RankLostError, StorageError
from dist_ckpt.protocol.group import Group
from dist_ckpt.protocol.local.nodes import turns
from dist_ckpt.runtime import Latch
from dist_ckpt.storage import Store
from dist_ckpt.storage.base import fill
from dist_ckpt.storage.buffers import KIB, GrowingBuffer
from dist_ckpt.threads import patiently

# All ranks may want the same small tensor. Such replies go through the leader, or every pair would need a connection.
SMALL_BYTES = 256 * KIB
_BUSY_PAUSE, _IDLE_PAUSE = 0.001, 0.02
_FILE_SIZE = struct.Struct("<q")  # it opens each reply, and is negative if the file could not be read


class Request(NamedTuple):
    folder: str
    name: str
    offset: int
    size: int


class _Order(NamedTuple):
    request: Request
    client: int
    server: int | None  # None if no node has the file


class _Waiting(NamedTuple):
    request: Request
    buffers: Sequence[memoryview]
    answered: Latch
    file_size: list[int]


class FileService:
    """A thread on each rank that trades ranges of files with the others, in rounds, until any rank stops it.

    On the leader, `server_of` names a rank on another node that can read a request's file for a client.
    """

    def __init__(self, group: Group, own: Store, server_of: Callable[[Request, int], int | None]) -> None:
        self._group, self._own, self._server_of, self._runtime = group, own, server_of, own.runtime
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._outgoing, self._incoming = GrowingBuffer(), GrowingBuffer()
        self._wake, self._ended = self._runtime.latch(), self._runtime.latch()
        self._is_stopping = False
        self._cause = "The restore has ended."
        self._runtime.spawn(self._run, "files")

    def read_into(self, folder: str, name: str, offset: int, buffers: Sequence[memoryview]) -> int:
        waiting = _Waiting(Request(folder, name, offset, sum(map(len, buffers))), buffers, self._runtime.latch(), [])
        self._queue.append(waiting)
        self._wake.set()
        if not self._ended.is_set():
            patiently(waiting.answered.wait)
        if not waiting.file_size:
            raise RankLostError(self._cause)
        if waiting.file_size[0] < 0:
            raise MissingFileError(f"No node can read {folder}/{name}.")
        return waiting.file_size[0]

    def stop(self, *, wait: bool) -> None:
        self._is_stopping = True
        self._wake.set()
        if wait:
            patiently(self._ended.wait)

    def _run(self) -> None:
        taken: list[_Waiting] = []
        pause = _BUSY_PAUSE
        try:
            while True:
                if self._wake.wait(pause):
                    self._wake.clear()
                    self._runtime.sleep(_BUSY_PAUSE)  # for this rank's other readers
                taken = [self._queue.popleft() for _ in range(len(self._queue))]
                asked = None if self._is_stopping else [one.request for one in taken]
                orders = self._group.decide(self._route, copy.copy, asked)
                if orders is None:
                    return
                self._trade(orders, taken)
                pause = _BUSY_PAUSE if orders else min(2 * pause, _IDLE_PAUSE)
        except CheckpointError as error:
            self._cause = str(error)
        finally:
            self._ended.set()
            for waiting in (*taken, *self._queue.copy()):
                waiting.answered.set()

    def _route(self, asked: list[list[Request] | None]) -> list[_Order] | None:
        if None in asked:
            return None
        return [
            _Order(request, client, self._server_of(request, client))
            for client, requests in enumerate(asked)
            for request in dict.fromkeys(requests or ())
        ]

    def _trade(self, orders: list[_Order], taken: list[_Waiting]) -> None:
        group, rank = self._group, self._group.rank

        def deliver(requests: Iterable[Request], replies: memoryview) -> None:
            for request in requests:
                for waiting in (one for one in taken if one.request == request and not one.file_size):
                    fill(waiting.buffers, replies[_FILE_SIZE.size : _room([request])])
                    waiting.file_size.extend(_FILE_SIZE.unpack_from(replies))
                    waiting.answered.set()
                replies = replies[_room([request]) :]

        lacking = {order.request for order in orders if order.client == rank and order.server is None}
        for waiting in (one for one in taken if one.request in lacking):
            waiting.file_size.append(-1)
            waiting.answered.set()
        served = [order for order in orders if order.server is not None]
        if small := {one.request: one.server for one in served if one.request.size <= SMALL_BYTES}:
            mine = [request for request, server in small.items() if server == rank]
            gathered = group.decide(list, lambda: (mine, bytes(self._answer(mine))))
            for requests, replies in gathered:
                deliver(requests, memoryview(replies))
        sent: dict[int | None, list[Request]] = {}
        wanted: dict[int | None, list[Request]] = {}
        for request, client, server in (order for order in served if order.request not in small):
            if server == rank:
                sent.setdefault(client, []).append(request)
            if client == rank:
                wanted.setdefault(server, []).append(request)
        for to, source in turns(group, sent, wanted):  # type: ignore[arg-type]
            outgoing, incoming = self._answer(sent.get(to, [])), self._incoming.view(_room(wanted.get(source, [])))
            group.relay(outgoing, to or 0, incoming, source or 0)
            deliver(wanted.get(source, []), incoming)

    def _answer(self, requests: list[Request]) -> memoryview:
        rest = replies = self._outgoing.view(_room(requests))
        for request in requests:
            reply, rest, size = rest[: _room([request])], rest[_room([request]) :], -1
            with contextlib.suppress(StorageError):
                path = f"{request.folder}/{request.name}"
                size = self._own.read_into(path, request.offset, [reply[_FILE_SIZE.size :]])
            _FILE_SIZE.pack_into(reply, 0, size)
        return replies


def _room(requests: Iterable[Request]) -> int:
    return sum(_FILE_SIZE.size + request.size for request in requests)


class SpreadFolder(Store):
    """One local checkpoint, as if it were in one place. `own` is this node's folder, and `here` its sound files.

    A file that cannot be read counts as missing, whatever the cause, so that a restore turns to its other copy.
    """

    readers = 8

    def __init__(self, url: str, own: Store, here: Collection[str], service: FileService, *, has_all: bool) -> None:
        super().__init__("", url, own.deadline)
        self.runtime = own.runtime
        self._own, self._here, self._service, self._has_all = own, here, service, has_all

    def is_local(self) -> bool:
        return self._has_all

    @contextlib.contextmanager
    def holding(self, paths: Collection[str]) -> Iterator[Store]:
        view = copy.copy(self)
        with self._own.holding([path for path in paths if path in self._here]) as view._own:
            yield view

    def read(self, path: str, limit: int) -> bytes:
        size = self.read_into(path, 0, [])
        self._check_size(path, size, limit)
        data = bytearray(size)
        self.read_into(path, 0, [memoryview(data)])
        return bytes(data)

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> int:
        if path not in self._here:
            return self._service.read_into(self.name, path, offset, buffers)
        try:
            return self._own.read_into(path, offset, buffers)
        except StorageError as error:
            raise MissingFileError(str(error)) from error

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise self._failed("use", "", "a checkpoint on several nodes can only be read")

    names = sizes = write = delete = _create = _refuse
