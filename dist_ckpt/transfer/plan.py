"""Rank zero's plan for a save: how tensors are cut, who writes each chunk, and what must be equal.

It is made once and reused for as long as no rank's state changes shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from dist_ckpt.errors import StateMismatchError, StepMismatchError, UnsupportedStateError, some
from dist_ckpt.events import log
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.keys import is_step_key
from dist_ckpt.format.layout import Box, Grid, Layout, Shape, tile
from dist_ckpt.format.manifest import Contents, ObjectEntry, TensorEntry
from dist_ckpt.protocol.staging import Division
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.storage.buffers import KIB

# Small replicas go to few ranks, so that a restoring rank needs few receipts.
_TINY_BYTES = KIB
_SMALL_BYTES = 64 * KIB
_WRITERS_OF_SMALL = 8

PROBABLE = (Role.ALIKE, Role.SPARE, Role.BLANK)  # probable replicas

_Geometry = tuple[Shape, tuple[Box, ...]]


class _Inventory(msgspec.Struct, array_like=True):
    objects: dict[str, ObjectEntry]
    tensors: list[tuple[str, int, str, int]]  # key, role, dtype, index of its geometry
    values: list[tuple[str, int]]


class Outline(NamedTuple):
    """The shape of one rank's state. Most ranks have equal `items`, which are then decoded only once."""

    items: bytes
    geometries: bytes

    @staticmethod
    def of(capture: Capture) -> Outline:
        numbers: dict[object, int] = {}
        tensors = [
            (key, int(role), dtype, numbers.setdefault((shard.shape, shard.boxes), len(numbers)))
            for key, (role, dtype, shard) in capture.tensors.items()
        ]
        geometries = [(shape, [one.box for one in boxes]) for shape, boxes in numbers]  # type: ignore[misc,has-type]
        items = _Inventory(capture.objects, tensors, [(key, int(value.role)) for key, value in capture.values.items()])
        return Outline(msgspec.msgpack.encode(items), msgspec.msgpack.encode(geometries))


class Assignment(NamedTuple):
    """What every rank is told about the plan."""

    layouts: list[Layout]
    tensors: dict[str, TensorEntry]
    value_writers: dict[str, int]
    compared_tensors: set[str]  # ranks send a digest of each of these that they hold, then of the values
    compared_values: set[str]
    probable: list[str]  # the compared tensors that are probable replicas


class _Cohort(NamedTuple):
    ranks: list[int]
    items: _Inventory


class _Spread(NamedTuple):
    """How one key lies over the ranks. Many keys share one."""

    holders: list[int]
    groups: dict[_Geometry, list[int]]  # ranks that hold the same part
    leaders: np.ndarray  # for each rank, the lowest rank it must equal


class _PlannedKey(NamedTuple):
    key: str
    is_tensor: bool
    role: Role
    spread: _Spread
    bytes_by_rank: dict[int, int]  # of each rank's copy; only for tensors that may be stored per rank


class WritePlan:
    def __init__(self, outlines: Sequence[Outline]) -> None:
        self._world_size = len(outlines)
        self._geometries = [msgspec.msgpack.decode(one.geometries, type=list[_Geometry]) for one in outlines]
        ranks_of: dict[bytes, list[int]] = {}
        for rank, outline in enumerate(outlines):
            ranks_of.setdefault(outline.items, []).append(rank)
        self._cohorts = [
            _Cohort(ranks, msgspec.msgpack.decode(raw, type=_Inventory)) for raw, ranks in ranks_of.items()
        ]
        self._objects = self._merge_objects()
        self._spreads: dict[object, _Spread] = {}
        self._tilings: dict[int, tuple[Grid, list[Sequence[int]]]] = {}
        self._placements: dict[tuple[int, int], tuple[int, np.ndarray]] = {}
        self._layouts: dict[Layout, int] = {}
        self._load = np.zeros(self._world_size, np.int64)  # bytes per rank if nothing differs
        self._tensors: dict[str, TensorEntry] = {}
        items = [*self._plan_tensors(), *self._plan_values()]
        self._private = [item for item in items if item.role == Role.PRIVATE]
        self._compared = [item for item in items if item.role != Role.PRIVATE and self._has_replicas(item)]
        self.assignment = Assignment(
            list(self._layouts),
            self._tensors,
            {item.key: item.spread.holders[0] for item in items if not item.is_tensor},
            {item.key for item in self._compared if item.is_tensor},
            {item.key for item in self._compared if not item.is_tensor},
            [item.key for item in self._compared if item.role == Role.ALIKE],
        )
        self._index_digests()
        self._is_new = self._is_in_doubt = True  # while in doubt, the ranks hash probable replicas whole

    def divide(self, digests: Sequence[bytes]) -> Division | None:
        """Compare the ranks' digests. None if samples of probable replicas differ, so that a whole check is needed."""
        table = np.zeros(self._leaders.shape, np.uint64)
        for cohort, columns in zip(self._cohorts, self._columns, strict=True):
            for rank in cohort.ranks:
                table[rank, columns] = np.frombuffer(digests[rank], np.uint64)
        differs = table != np.take_along_axis(table, self._leaders, axis=0)
        columns_that_differ = np.flatnonzero(differs.any(axis=0)).tolist()
        if wrong := [column for column in columns_that_differ if self._compared[column].role == Role.SHARED]:
            raise self._unequal(wrong, int(np.flatnonzero(differs[:, wrong[0]])[0]))
        parted = [item.key for item in map(self._compared.__getitem__, columns_that_differ) if item.role == Role.ALIKE]
        if parted and not self._is_in_doubt:
            return None
        if parted and self._is_new:
            log.warning(
                "%s differ between ranks, so each rank's copy is saved. If they are replicas, they have diverged. If "
                "they are not, give each its own name in the state, or wrap the object in PerRank.",
                some(parted, 4),
            )
        self._is_new, self._is_in_doubt = False, bool(parted)
        division, load = Division({}, {}, [], []), self._load.copy()
        numbers: dict[bytes, int] = {}

        def store_per_rank(item: _PlannedKey, first_equal: np.ndarray) -> None:
            holders = np.array(item.spread.holders)
            sources = np.full(self._world_size, -1)
            sources[holders] = holders[first_equal]
            if sources.tobytes() not in numbers:
                numbers[sources.tobytes()] = len(division.sources)
                division.sources.append(sources.tolist())
            (division.per_rank_tensors if item.is_tensor else division.per_rank_values)[item.key] = numbers[
                sources.tobytes()
            ]
            if item.is_tensor:
                for rank in np.unique(sources[holders]).tolist():
                    load[rank] += item.bytes_by_rank[rank]
                for owner in self.assignment.layouts[self._tensors[item.key].layout].owner_list():
                    load[owner] -= item.bytes_by_rank[item.spread.holders[0]]

        for item in self._private:
            store_per_rank(item, np.arange(len(item.spread.holders)))
        for column in columns_that_differ:
            item = self._compared[column]
            _, first, inverse = np.unique(table[item.spread.holders, column], return_index=True, return_inverse=True)
            store_per_rank(item, first[inverse])
        return division._replace(planned_bytes=load.tolist())

    def contents(self, division: Division, values: Sequence[dict[str, object]]) -> Contents:
        """`values` are the shared values that each rank was to contribute."""
        tensors = {key: entry for key, entry in self._tensors.items() if key not in division.per_rank_tensors}
        merged = {key: tree for contribution in values for key, tree in contribution.items()}
        per_rank = division.per_rank_tensors, division.per_rank_values, division.sources
        return Contents(self._objects, self.assignment.layouts, tensors, merged, *per_rank)

    def _merge_objects(self) -> dict[str, ObjectEntry]:
        objects: dict[str, ObjectEntry] = {}
        for cohort in self._cohorts:
            for key, entry in cohort.items.objects.items():
                first = objects.setdefault(key, entry)
                if msgspec.structs.replace(entry, holds=first.holds) != first:
                    raise _not_alike(key, cohort.ranks[0], "is another kind of object")
                objects[key] = msgspec.structs.replace(first, holds=tuple(dict.fromkeys(first.holds + entry.holds)))
        return objects

    def _plan_tensors(self) -> list[_PlannedKey]:
        held: dict[str, list[tuple[int, int, str, int]]] = {}
        for number, cohort in enumerate(self._cohorts):
            for key, role, dtype, geometry in cohort.items.tensors:
                held.setdefault(key, []).append((number, role, dtype, geometry))
        items, sized = [], []
        for key, entries in held.items():
            entries = _reconciled(entries)
            _, role, dtype, _ = entries[0]
            for number, other_role, other_dtype, _ in entries:
                if other_role != role or (role == Role.SHARED and other_dtype != dtype):
                    raise _not_alike(key, self._cohorts[number].ranks[0], "has another dtype or role")
            spread = self._spread(tuple((number, geometry) for number, _, _, geometry in entries), role)
            sizes = {}
            if role != Role.SHARED:
                for number, _, own_dtype, geometry in entries:
                    for rank in self._cohorts[number].ranks:
                        sizes[rank] = math.prod(self._geometries[rank][geometry][0]) * ITEM_SIZES[own_dtype]
            items.append(_PlannedKey(key, True, Role(role), spread, sizes))
            sized.append((math.prod(next(iter(spread.groups))[0]) * ITEM_SIZES[dtype], key, dtype, spread))
        entries_by_key = {
            key: self._assign(key, dtype, size, spread)
            for size, key, dtype, spread in sorted(sized, key=lambda one: -one[0])
        }
        self._tensors.update((key, entries_by_key[key]) for key in held)
        return items

    def _plan_values(self) -> list[_PlannedKey]:
        held: dict[str, list[tuple[int, int]]] = {}
        for number, cohort in enumerate(self._cohorts):
            for key, role in cohort.items.values:
                held.setdefault(key, []).append((number, role))
        items = []
        for key, entries in held.items():
            role = max(role for _, role in entries)
            spread = self._spread(tuple((number, -1) for number, _ in entries), role)
            items.append(_PlannedKey(key, False, Role(role), spread, {}))
        return items

    def _spread(self, places: tuple[tuple[int, int], ...], role: int) -> _Spread:
        """`places` are (cohort, geometry) pairs; a value has no geometry."""
        is_whole = role != Role.SHARED
        if (places, is_whole) not in self._spreads:
            geometry_of = {
                rank: self._geometries[rank][geometry] if geometry >= 0 else ((), ())
                for number, geometry in places
                for rank in self._cohorts[number].ranks
            }
            holders = sorted(geometry_of)
            groups: dict[_Geometry, list[int]] = {}
            leaders = np.arange(self._world_size, dtype=np.int32)
            for rank in holders:
                # Whole tensors may differ even in shape; the plan covers the case that all equal the first.
                group = groups.setdefault(geometry_of[holders[0] if is_whole else rank], [])
                group.append(rank)
                leaders[rank] = group[0]
            self._spreads[places, is_whole] = _Spread(holders, groups, leaders)
        return self._spreads[places, is_whole]

    def _assign(self, key: str, dtype: str, size: int, spread: _Spread) -> TensorEntry:
        """Give the tensor to the set of replicas that has least to write so far."""
        if id(spread) not in self._tilings:
            self._tilings[id(spread)] = _tile(key, spread)
        grid, holders = self._tilings[id(spread)]
        most = 1 if size <= _TINY_BYTES else _WRITERS_OF_SMALL if size <= _SMALL_BYTES else None
        choices = holders[0][:most] if holders else []
        choice = int(self._load[choices].argmin()) if len(choices) > 1 else 0
        if (id(spread), choice) not in self._placements:
            owners = [ranks[choice % len(ranks)] for ranks in holders]
            elements = np.zeros(self._world_size, np.int64)
            for chunk, owner in enumerate(owners):
                elements[owner] += grid.box(chunk).elements
            layout = self._layouts.setdefault(Layout.of(grid, owners), len(self._layouts))
            self._placements[id(spread), choice] = layout, elements
        layout, elements = self._placements[id(spread), choice]
        self._load += elements * ITEM_SIZES[dtype]
        return TensorEntry(dtype, layout)

    @staticmethod
    def _has_replicas(item: _PlannedKey) -> bool:
        if len(item.spread.groups) == len(item.spread.holders):
            return False
        is_partial = item.is_tensor and item.role == Role.SHARED
        return any(len(ranks) > 1 and (boxes or not is_partial) for (_, boxes), ranks in item.spread.groups.items())

    def _index_digests(self) -> None:
        column = {(item.is_tensor, item.key): number for number, item in enumerate(self._compared)}
        self._leaders = np.zeros((self._world_size, len(column)), np.int32)
        for number, item in enumerate(self._compared):
            self._leaders[:, number] = item.spread.leaders
        self._columns = []
        for cohort in self._cohorts:
            keys = [
                *((True, one[0]) for one in cohort.items.tensors),
                *((False, one[0]) for one in cohort.items.values),
            ]
            self._columns.append(np.array([column[key] for key in keys if key in column], np.int64))

    def _unequal(self, columns: list[int], rank: int) -> Exception:
        keys = [self._compared[column].key for column in columns]
        where = f"{some(keys, 4)} should be the same on ranks {self._leaders[rank, columns[0]]} and {rank}, but differ"
        kinds = [self._objects[key].kind for key in keys if key in self._objects]
        if "data" in kinds or any(map(is_step_key, keys)):
            return StepMismatchError(
                f"{where}: the ranks have not taken the same steps over the same data order. Nothing was saved."
            )
        return StateMismatchError(
            f"{where}. Nothing was saved. If they are replicas, they have diverged. If they are not, as with "
            "pipeline stages, give each its own name in the state, or wrap the object in PerRank."
        )


def _reconciled(entries: list[tuple[int, int, str, int]]) -> list[tuple[int, int, str, int]]:
    """Untouched copies yield to changed ones. A probable replica on one rank is compared as such on all."""
    for yielding in (Role.BLANK, Role.SPARE):
        entries = [entry for entry in entries if entry[1] != yielding] or entries
    roles = {role for _, role, _, _ in entries}
    if roles.isdisjoint(PROBABLE) or not roles <= {Role.LOOSE, *PROBABLE}:
        return entries
    return [(number, Role.ALIKE, dtype, geometry) for number, _, dtype, geometry in entries]


def _tile(key: str, spread: _Spread) -> tuple[Grid, list[Sequence[int]]]:
    shape = next(iter(spread.groups))[0]
    boxes: dict[Box, list[int]] = {}
    for (other_shape, parts), ranks in spread.groups.items():
        if other_shape != shape or any(boxes.setdefault(box, ranks) is not ranks for box in parts):
            raise _not_alike(key, ranks[0], "has another shape or sharding")
    try:
        return tile(shape, boxes)
    except ValueError as error:
        raise UnsupportedStateError(
            f"The shards of {key} do not make up one tensor: {error}. Every rank of its mesh must have it in its state."
        ) from None


def _not_alike(key: str, rank: int, how: str) -> StateMismatchError:
    return StateMismatchError(
        f"{key} {how} on rank {rank} than on lower ranks. Nothing was saved. If these are different objects, as "
        "with pipeline stages, give each its own name in the state."
    )
