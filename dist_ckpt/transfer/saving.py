"""One rank's side of a save: capturing the live state, and writing this rank's chunks of it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from dist_ckpt.dcp.writer import ChunkData, ShardWriter
from dist_ckpt.errors import CheckpointError
from dist_ckpt.events import log
from dist_ckpt.format.layout import Box, Grid, Shape
from dist_ckpt.format.manifest import Contents
from dist_ckpt.format.shards import Chunk
from dist_ckpt.format.tree import Tree
from dist_ckpt.protocol.staging import Division, Shard
from dist_ckpt.run.commit import Attempt, ShardReport
from dist_ckpt.run.incremental import IncrementalFiles
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.copying import synchronize
from dist_ckpt.state.live import LiveState
from dist_ckpt.state.sharding import ShardBox
from dist_ckpt.storage import Store
from dist_ckpt.transfer.digests import digests_of
from dist_ckpt.transfer.plan import Assignment, Outline, WritePlan
from dist_ckpt.transfer.snapshot import Snapshot


class _OwnedChunks(NamedTuple):
    """The chunks that this rank writes. It holds no tensors, so it is reused from save to save."""

    per_rank: Collection[str]  # the tensors that differ between ranks
    own: Collection[str]  # those of them that this rank stores
    chunks: list[Chunk]
    boxes: list[Box]  # of each chunk, in the rank's own tensor


class _Taken(NamedTuple):
    chunks: list[Chunk]
    tensors: Sequence[ChunkData]
    own_tensors: dict[str, tuple[str, Shape]]
    own_values: dict[str, Tree]
    shared_values: dict[str, Tree]
    frozen: set[str]


class LiveShard(Shard):
    """A spare one never makes training wait: without memory for its copy, the save fails."""

    def __init__(self, state: Mapping[str, Any], rank: int, snapshot: Snapshot, *, is_spare: bool = False) -> None:
        self._state, self._rank, self._snapshot, self._is_spare = state, rank, snapshot, is_spare
        self._writer, self._local_writer = ShardWriter(snapshot.buffers), ShardWriter(snapshot.buffers)
        self._incremental = IncrementalFiles(rank)
        self._capture = Capture()
        self._plan: WritePlan  # on the leader
        self._assignment: Assignment
        self._outline: Outline | None = None
        self._checked: Outline | None = None  # the outline for which the replicas were compared whole
        self._owned: _OwnedChunks | None = None
        self._taken: _Taken | None = None
        self._was_short_of_memory = False

    def capture(self) -> bytes | None:
        self._capture = capture = LiveState(self._state).capture()
        synchronize([tensor.shard.local for tensor in capture.tensors.values()])
        self._outline = Outline.of(capture)
        if self._outline != self._checked or self._owned is None:
            return None
        buffers = self._snapshot.buffers
        return digests_of(capture, self._assignment, buffers, thorough=False, differed=self._owned.per_rank)

    def outline(self) -> Outline | None:
        self._checked = self._owned = None
        return self._outline

    def plan(self, outlines: list[Outline]) -> Assignment:
        self._plan = WritePlan(outlines)
        return self._plan.assignment

    def adopt(self, assignment: Assignment) -> bytes:
        self._assignment = assignment
        return digests_of(self._capture, assignment, self._snapshot.buffers, thorough=True)

    def divide(self, digests: list[Any]) -> Division | None:
        return None if None in digests else self._plan.divide(digests)

    def take(self, division: Division, *, copy: bool) -> None:
        self._checked = self._outline  # only now: replicas that failed the check get the whole check again
        capture, self._capture, rank = self._capture, Capture(), self._rank
        per_rank = division.per_rank_tensors.keys()
        own = {key for key, number in division.per_rank_tensors.items() if division.sources[number][rank] == rank}
        if self._owned is None or self._owned[:2] != (per_rank, own):
            self._owned = self._find_chunks(capture, per_rank, own)
        chunks, boxes = self._owned.chunks, self._owned.boxes
        tensors = [capture.tensors[one.key].shard.part(box) for one, box in zip(chunks, boxes, strict=True)]
        own_values, shared_values = {}, {}
        for key, value in capture.values.items():
            if key not in division.per_rank_values:
                if self._assignment.value_writers[key] == rank:
                    shared_values[key] = value.tree
            elif division.sources[division.per_rank_values[key]][rank] == rank:
                own_values[key] = value.tree
        own_tensors = {key: (capture.tensors[key].dtype, capture.tensors[key].shard.shape) for key in sorted(own)}
        copies = self._snapshot.copy(tensors) if copy else None
        if copy and copies is None and self._is_spare:
            raise CheckpointError(
                f"There is too little free host memory for a second copy of {sum(one.nbytes for one in tensors) >> 20} "
                "MiB, so local saves are skipped while an upload is in flight."
            )
        self.reads_live_state = copies is None
        if copies is None:
            self._snapshot.vacate()
        if copy and copies is None and not self._was_short_of_memory:
            self._was_short_of_memory = True
            log.warning(
                "Rank %d has too little free host memory for a copy of its %d MiB, so training waits while it writes.",
                rank,
                sum(tensor.nbytes for tensor in tensors) >> 20,
            )
        data = tensors if copies is None else copies
        self._taken = _Taken(chunks, data, own_tensors, own_values, shared_values, capture.frozen)

    def write(self, folder: Store, attempt: Attempt) -> ShardReport:
        taken = self._taken
        assert taken is not None
        receipt = msgspec.structs.replace(
            attempt.receipt(self._rank), tensors=taken.own_tensors, values=taken.own_values
        )
        rules = attempt.clone_rules
        fill = rules and functools.partial(self._incremental.write, folder, attempt.id, rules, taken.frozen)
        writer = self._local_writer if attempt.is_local else self._writer
        report = writer.write(folder, receipt, taken.chunks, taken.tensors, fill)
        return report._replace(values=taken.shared_values)

    def contents(self, division: Division, reports: Sequence[ShardReport]) -> Contents:
        return self._plan.contents(division, [report.values for report in reports])

    def acknowledge(self) -> None:
        self._incremental.acknowledge()

    def let_go(self) -> None:
        self._taken = None

    def release(self) -> None:
        self._capture, self._taken = Capture(), None
        self._snapshot.release()

    def _find_chunks(self, capture: Capture, per_rank: Collection[str], own: Collection[str]) -> _OwnedChunks:
        assignment, owned = self._assignment, _OwnedChunks(per_rank, own, [], [])

        @functools.cache
        def grid_of(layout: int) -> tuple[Grid, list[int]]:
            return assignment.layouts[layout].grid(), assignment.layouts[layout].owner_list()

        @functools.cache
        def mine(layout: int, boxes: tuple[ShardBox, ...]) -> list[tuple[int, Box, Box]]:
            grid, owners = grid_of(layout)
            held = ((number, part) for part in boxes for number in grid.chunks_in(part.box))
            return [(n, grid.box(n), part.locate(grid.box(n))) for n, part in held if owners[n] == self._rank]

        for key, (_, dtype, shard) in capture.tensors.items():
            if key not in per_rank:
                found = mine(assignment.tensors[key].layout, shard.boxes)
            else:
                found = [(0, *part) for part in shard.boxes] if key in own else []
            for number, box, local in found:
                owned.chunks.append(Chunk(key, number, dtype, shard.shape, box))
                owned.boxes.append(local)
        return owned
