"""Ranks that need the same tensors, as in DDP, each fetch a part of them and pass it on to the others."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xxhash import xxh3_128_digest

from dist_ckpt.format.layout import Grid
from dist_ckpt.protocol.group import Group
from dist_ckpt.state.pinned import PinnedBuffers
from dist_ckpt.state.reads import ShardRead
from dist_ckpt.state.source import Source
from dist_ckpt.transfer.ring import pass_around

_NEGLIGIBLE = 0.01  # of the checkpoint: fetching that much more is quicker than passing it on

Offers = dict[bytes, int]  # the digest and size of each set of reads that a rank would share
Rings = dict[bytes, list[int]]  # the ranks that share each set, in the same order on all ranks


class _ReadSet(NamedTuple):
    is_live: bool
    reads: list[ShardRead]


def form_rings(offers: Sequence[Offers], checkpoint_bytes: int) -> Rings:
    rings: Rings = {}
    for rank, offered in enumerate(offers):
        for digest in offered:
            rings.setdefault(digest, []).append(rank)
    spared = {digest: (len(ranks) - 1) * offers[ranks[0]][digest] for digest, ranks in rings.items()}
    return {digest: ranks for digest, ranks in rings.items() if spared[digest] > _NEGLIGIBLE * checkpoint_bytes}


class Sharing:
    """On a local disk nothing is shared, since the page cache already does that."""

    def __init__(self, source: Source, group: Group) -> None:
        self._source, self._group = source, group
        self._sets = {} if group.size == 1 or source.checkpoint.is_local() else _read_sets(source)
        self._shared: list[tuple[_ReadSet, list[int], list[int]]] = []  # with its ring, and who fetches each read

    def offers(self) -> Offers:
        return {digest: sum(read.shard.local.nbytes for read in one.reads) for digest, one in self._sets.items()}

    def own_part(self, rings: Mapping[bytes, list[int]]) -> Source:
        """The source without the reads that other ranks will do for this one."""
        mine = [(self._sets[digest], ring) for digest, ring in rings.items() if digest in self._sets]
        self._shared = [(one, ring, _deal(one.reads, ring)) for one, ring in mine]
        dealt = (pair for one, _, fetchers in self._shared for pair in zip(one.reads, fetchers, strict=True))
        return self._source.without_reads([read for read, fetcher in dealt if fetcher != self._group.rank])

    def pass_on(self, pool: PinnedBuffers, *, live: bool) -> None:
        """Every rank's own part must be in place by now."""
        for one, ring, fetchers in self._shared:
            if one.is_live == live:
                pass_around(self._group, ring, [read.shard.local for read in one.reads], fetchers, pool)


def _read_sets(source: Source) -> dict[bytes, _ReadSet]:
    """Reads are shared by the set, so that what rank 0 gathers does not grow with the number of tensors.

    The sets follow the ways in which jobs replicate: whole tensors and shards have different replicas, and a model
    may be replicated while its optimizer is not.
    """
    sets: dict[tuple[object, ...], _ReadSet] = {}
    for is_live, reads in ((False, source.new_reads), (True, source.live_reads)):
        for read in reads:
            key, shard = read.stored.key, read.shard
            if shard.local.numel():
                is_per_rank = key not in source.checkpoint.contents.tensors
                kind = (key.partition("/")[0], is_live, is_per_rank, shard.local.shape == shard.shape)
                sets.setdefault(kind, _ReadSet(is_live, [])).reads.append(read)
    for one in sets.values():
        one.reads.sort(key=lambda read: read.stored.owners[0])  # as they lie in the files, to need few requests
    return {_digest(one): one for one in sets.values()}


def _digest(one: _ReadSet) -> bytes:
    """Equal digests mean that the reads give equal bytes."""
    owners_by_id = {id(read.stored.owners): read.stored.owners for read in one.reads}

    @functools.cache
    def layout(grid: Grid, owners: int) -> bytes:
        return xxh3_128_digest(repr((grid.edges, owners_by_id[owners])).encode())

    described: list[object] = [one.is_live]
    for stored, shard, _ in one.reads:
        saved = (stored.key, stored.dtype, stored.is_stacked, layout(stored.grid, id(stored.owners)))
        described.append(
            (saved, shard.boxes, getattr(shard.boxes, "__dict__", None), shard.local.shape, shard.local.dtype)
        )
    return xxh3_128_digest(repr(described).encode())


def _deal(reads: Sequence[ShardRead], ring: Sequence[int]) -> list[int]:
    """The rank that fetches each read. Each gets one run of them, of about the same size."""
    sizes = [read.shard.local.nbytes for read in reads]
    fetchers, before, total = [], 0, sum(sizes)
    for size in sizes:
        fetchers.append(ring[(before + size // 2) * len(ring) // total])
        before += size
    return fetchers
