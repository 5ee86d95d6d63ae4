"""What stands in for gloo and torch: a group in memory, and tensors of 12 bytes that the ranks shard."""

import collections
import contextlib
import functools
import hashlib
from typing import NamedTuple

from dist_ckpt.errors import RankLostError
from dist_ckpt.format.layout import Box, Grid, Layout
from dist_ckpt.format.manifest import Contents, TensorEntry
from dist_ckpt.format.shards import Chunk, plan_files, write_shard
from dist_ckpt.protocol.group import Group, RelayError, Tally
from dist_ckpt.protocol.milestone import MilestoneWork
from dist_ckpt.protocol.restore import Loader
from dist_ckpt.protocol.staging import Division, Shard
from dist_ckpt.run.commit import write_receipt
from dist_ckpt.run.incremental import IncrementalFiles
from dist_ckpt.sources.readable import ChunkRead

SIZE = 12
KEYS = ("state", "seldom", "frozen")  # a job that is not incremental has only the first


class Network:
    """What the ranks of one group share. Messages are numbered, so ranks that fall out of step are noticed."""

    def __init__(self, kernel, size):
        self.kernel, self.size, self.is_broken = kernel, size, False
        self.mail = collections.defaultdict(dict)
        self.kinds = {}
        self.failed = set()  # the numbers of the last messages before work that failed
        self.arrived = None

    def break_down(self):
        self.is_broken = True
        self.ring()

    def ring(self):
        if self.arrived is not None:
            self.arrived.set()
            self.arrived = None


class MemoryGroup(Group):
    def __init__(self, network, process, rank):
        super().__init__(rank, network.size)
        self._network, self._process, self._count = network, process, 0
        self._relayed, self._is_in_slow_work = collections.Counter(), False

    def close(self):
        self._network.break_down()

    def relay(self, outgoing, to, incoming, source):
        if outgoing.nbytes:
            self._next_box(self.rank, to)[self.rank] = bytes(outgoing)
            self._network.ring()
        if incoming.nbytes:
            (incoming[:],) = self._await(self._next_box(source, self.rank), [source], is_relay=self._is_in_slow_work)

    def _next_box(self, source, to):
        lane = self._count, source, to
        self._relayed[lane] += 1
        return self._network.mail[lane, self._relayed[lane]]

    def _end_relays(self):
        self._network.failed.add(self._count)
        self._network.ring()

    def _gather(self, value):
        box = self._post("gather", value)
        return self._await(box, range(self.size)) if self.rank == 0 else []

    def _broadcast(self, value):
        return self._await(self._post("broadcast", value), [0])[0]

    def _exchange(self, ballot):
        box = self._post("vote", ballot)
        return lambda: Tally.join(self._await(box, range(self.size)))

    @contextlib.contextmanager
    def _patience(self):
        self._is_in_slow_work = True
        try:
            yield
        finally:
            self._is_in_slow_work = False

    def _post(self, kind, value):
        network, self._count = self._network, self._count + 1
        assert network.kinds.setdefault(self._count, kind) == kind, "the ranks are out of step"
        box = network.mail[self._count]
        box[self.rank] = value
        if len(box) == self.size or (kind == "broadcast" and self.rank == 0):
            network.ring()
        return box

    def _await(self, box, ranks, is_relay=False):
        network = self._network
        while not all(map(box.__contains__, ranks)):
            if network.is_broken:
                raise RankLostError("A rank died.")
            if is_relay and self._count in network.failed:
                raise RelayError("A relay broke off.")
            network.arrived = network.arrived or self._process.latch()
            network.arrived.wait()
        return [box[rank] for rank in ranks]


class State:
    """It is a hash of every step so far, so no two histories are alike unless they took the same steps."""

    def __init__(self, tensors=1):
        self.step, self.data = 0, bytes(SIZE * tensors)

    def train(self):
        self.step += 1
        self.stir(b"step")
        if self.step % 5 == 0 and len(self.data) > SIZE:
            self.data = self.data[:SIZE] * 2 + self.data[2 * SIZE :]

    def stir(self, salt):
        self.data = hashlib.blake2b(self.data + salt, digest_size=SIZE).digest() + self.data[SIZE:]


class _Layout(NamedTuple):
    contents: Contents
    chunks: list
    files: list


@functools.cache
def _layout(size, state_bytes):
    grid, keys = Grid([list(range(0, SIZE + 1, SIZE // size))]), KEYS[: state_bytes // SIZE]
    chunks = [[Chunk(key, rank, "uint8", (SIZE,), grid.box(rank)) for key in keys] for rank in range(size)]
    contents = Contents(layouts=[Layout.of(grid, range(size))], tensors=dict.fromkeys(keys, TensorEntry("uint8", 0)))
    return _Layout(contents, chunks, [plan_files(rank, chunks[rank])[0] for rank in range(size)])


class StateShard(Shard):
    def __init__(self, state, rank, size, on_write):
        self._state, self._rank, self._size, self._on_write = state, rank, size, on_write
        self._is_planned = False
        self._layout, self._incremental = _layout(size, len(state.data)), IncrementalFiles(rank)

    def capture(self):
        return self._state.data if self._is_planned else None

    def outline(self):
        return SIZE

    def plan(self, outlines):
        return SIZE

    def adopt(self, assignment):
        self._is_planned = True
        return self._state.data

    def divide(self, digests):
        assert None in digests or len(set(digests)) == 1, "the ranks have different states"
        return None if None in digests else Division({}, {}, [], [len(self._state.data) // self._size] * self._size)

    def take(self, division, *, copy):
        self._taken = self._state.data

    def write(self, folder, attempt):
        self._on_write(attempt, self._taken)
        chunks, receipt, cloned = self._layout.chunks[self._rank], attempt.receipt(self._rank), 0
        (start,), (size,) = chunks[0].box
        views = [memoryview(self._taken)[at : at + size] for at in range(start, len(self._taken), SIZE)]

        def each(function, files):
            return [function(number, [views[piece.index] for piece in file]) for number, file in enumerate(files)]

        if attempt.clone_rules:
            receipt.files, cloned = self._incremental.write(folder, attempt.id, attempt.clone_rules, (), chunks, each)
        else:
            receipt.files = [write_shard(folder, self._layout.files[self._rank], chunks, views)]
        return write_receipt(folder, receipt, size * len(chunks))._replace(cloned_bytes=cloned)

    def contents(self, division, reports):
        return self._layout.contents

    def acknowledge(self):
        self._incremental.acknowledge()

    def let_go(self):
        pass

    def release(self):
        pass


class StateLoader(Loader):
    """Each rank reads the whole state."""

    request, wants_all, reads_back = "", True, False

    def __init__(self, state, rank, size):
        self._state, self._rank, self._size = state, rank, size

    def streams(self):
        return {}

    def check(self, checkpoint, streams):
        self._checkpoint = checkpoint

    def judge(self, names):
        pass

    def read(self, verdict):
        checkpoint, self._data, reads = self._checkpoint, bytearray(len(self._state.data)), []
        for at, key in zip(range(0, len(self._data), SIZE), KEYS, strict=False):
            stored = checkpoint.tensor(key)
            for chunk in range(stored.grid.count):
                (start,), shape = stored.grid.box(chunk)
                sink = memoryview(self._data)[at + start : at + start + shape[0]]
                reads.append(ChunkRead.covering(stored, chunk, shape, Box.whole(shape))._replace(sink=sink))
        checkpoint.read(reads, range(self._rank, checkpoint.summary.world_size, self._size))

    def build(self):
        pass

    def overwrite(self):
        self._state.step, self._state.data = self._checkpoint.summary.step, bytes(self._data)

    def apply(self):
        pass

    def read_back(self):
        pass

    def covers(self, checkpoint):
        return True


class Evaluation(MilestoneWork):
    """Its result is the state itself, so one that is reused on another history shows."""

    def __init__(self, state):
        self._state = state

    def count(self):
        return 1

    def do(self, name, rank, size):
        return [self._state.data.hex()] if rank == 0 else []

    def make_files(self, results):
        return {}
