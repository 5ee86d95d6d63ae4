"""Giving each file of a local save its second copy, on the next node."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator

import msgspec

from dist_ckpt.errors import CheckpointError, CorruptCheckpointError
from dist_ckpt.format.document import checksum
from dist_ckpt.format.receipt import ShardFile, parse_receipt
from dist_ckpt.format.shards import find_damage
from dist_ckpt.protocol.group import Group
from dist_ckpt.protocol.local.nodes import NodeMap, turns
from dist_ckpt.run.commit import ShardReport
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import GrowingBuffer

_LENGTH = struct.Struct("<Q")
_Listing = tuple[str, dict[str, int]]  # a receipt's checksum, and the sizes of that receipt and then of its files


class PeerCopies:
    """A rank sends what its disk gives back, and the peer verifies that. So both copies are known to be sound.

    The relays run between two collectives, where connections last from save to save but any exception would end the
    group. A rank that fails therefore goes on relaying, and raises its failure in `confirm`.
    """

    def __init__(self, group: Group, nodes: NodeMap) -> None:
        self._group = group
        self._targets = [nodes.peers[group.rank]] if group.rank in nodes.peers else []
        self._sources = [rank for rank, peer in nodes.peers.items() if peer == group.rank]
        self._outgoing, self._incoming = GrowingBuffer(), GrowingBuffer()
        self._failure: Exception | None = None

    def exchange(self, folder: Store, report: ShardReport) -> None:
        self._failure = None
        for to, source in turns(self._group, self._targets, self._sources):
            mine = ("", {}) if to is None else (report.checksum, report.files)
            expected, theirs = self._swap_listings(mine, to, source)
            arrival = _Arrival(folder, expected, source or 0)
            for sent, received in itertools.zip_longest(mine[1].items(), theirs.items(), fillvalue=("", 0)):
                outgoing, incoming = self._outgoing.view(sent[1]), self._incoming.view(received[1])
                with self._noting_failure():
                    if sent[0] and not self._failure:
                        _read(folder, sent[0], outgoing)
                self._group.relay(outgoing, to or 0, incoming, source or 0)
                with self._noting_failure():
                    if received[0] and not self._failure:
                        arrival.take(received[0], incoming)
            with self._noting_failure():
                if theirs and not self._failure:
                    arrival.finish()

    def confirm(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            self.release()  # a call that timed out may still be using the buffers
            raise failure

    def release(self) -> None:
        self._outgoing, self._incoming = GrowingBuffer(), GrowingBuffer()

    def _swap_listings(self, mine: _Listing, to: int | None, source: int | None) -> _Listing:
        text = b"" if to is None else msgspec.json.encode(mine)
        length = bytearray(0 if source is None else _LENGTH.size)
        self._group.relay(memoryview(text and _LENGTH.pack(len(text))), to or 0, memoryview(length), source or 0)
        theirs = bytearray(_LENGTH.unpack(length)[0] if length else 0)
        self._group.relay(memoryview(text), to or 0, memoryview(theirs), source or 0)
        return msgspec.json.decode(theirs, type=_Listing) if theirs else ("", {})

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self._failure = error


def _read(folder: Store, name: str, buffer: memoryview) -> None:
    if (size := folder.without_caching().read_into(name, 0, [buffer])) != len(buffer):
        raise CorruptCheckpointError(f"{folder.url_of(name)} has {size} bytes instead of {len(buffer)}.")


class _Arrival:
    """One rank's files. Its receipt comes first and is written last, since it vouches for the others."""

    def __init__(self, folder: Store, expected: str, source: int) -> None:
        self._folder, self._expected, self._source = folder, expected, source
        self._receipt: tuple[str, bytes] | None = None
        self._files: dict[str, ShardFile] = {}

    def take(self, name: str, data: memoryview) -> None:
        is_damaged = find_damage(data, self._files[name]) if self._receipt else checksum(data) != self._expected
        if is_damaged:
            raise CorruptCheckpointError(f"{name} came from rank {self._source} and does not match its checksums.")
        if self._receipt:
            self._folder.write(name, [data], len(data))
        else:
            self._receipt = name, bytes(data)
            self._files = {file.name: file for file in parse_receipt(bytes(data), name).files}

    def finish(self) -> None:
        assert self._receipt is not None
        self._folder.put(*self._receipt)
