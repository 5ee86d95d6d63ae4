"""One rank's part of an incremental save: find the files that have not changed, clone them, and write the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128, xxh3_128_digest

from dist_ckpt.errors import StorageError
from dist_ckpt.events import log
from dist_ckpt.format.document import checksum
from dist_ckpt.format.names import CheckpointId, shard_name
from dist_ckpt.format.packing import Packed, Segment, pieces_of, repack, segments_of
from dist_ckpt.format.receipt import ShardFile
from dist_ckpt.format.shards import Chunk, PieceBytes, plan_file, write_shard
from dist_ckpt.run.cloning import MAX_ORIGINS, Cloner, CloneRules
from dist_ckpt.sources.verify import read_and_check
from dist_ckpt.storage import Store
from dist_ckpt.storage.buffers import MIB, allocate

_CHECKED_SHARE = 16  # a save reads back this part of what it has cloned,
_CHECKED_BYTES = 32 * MIB  # and at least this much

# Calls a function with the number of each of these files and the bytes of its pieces, and returns the results.
EachFile = Callable[[Callable[[int, Sequence[PieceBytes]], Any], Sequence[Packed]], list[Any]]
_Content = tuple[tuple[tuple[Chunk, int, int], ...], bytes]  # a file's pieces, and the digest of their bytes


@dataclass(eq=False)
class _Copy:
    """One write of a file. All clones of it have its fate."""

    checked: int  # the attempt in which it was written, or last read back
    is_damaged: bool = False


class _Stored(NamedTuple):
    file: ShardFile
    copy: _Copy


@dataclass
class _Saved:
    """What this rank put into one checkpoint."""

    id: CheckpointId
    chunks: Sequence[Chunk] = ()
    packing: list[Packed] = field(default_factory=list)
    digests: dict[Segment, bytes] = field(default_factory=dict)
    changed: set[Segment] = field(default_factory=set)  # since the checkpoint before

    def content(self, pieces: Packed) -> _Content:
        digest = xxh3_128_digest(b"".join(map(self.digests.__getitem__, segments_of(pieces))))
        return tuple((self.chunks[index], start, size) for index, start, size in pieces), digest

    def renumbered(self, chunks: Sequence[Chunk]) -> _Saved:
        """Of those of its chunks that are among `chunks`, by their places there."""
        if chunks is self.chunks:
            return self
        places = {chunk: index for index, chunk in enumerate(chunks)}
        moved = {old: places[chunk] for old, chunk in enumerate(self.chunks) if chunk in places}
        packing = [
            [one._replace(index=moved[one.index]) for one in file if one.index in moved] for file in self.packing
        ]
        digests = {(moved[index], at): digest for (index, at), digest in self.digests.items() if index in moved}
        changed = {(moved[index], at) for index, at in self.changed if index in moved}
        return _Saved(self.id, chunks, list(filter(None, packing)), digests, changed)


class IncrementalFiles:
    """It decides by hashes of the very bytes that it would write, so no change to a tensor can escape it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._last = _Saved(CheckpointId(0, 0, 0))
        self._commits: dict[CheckpointId, dict[_Content, _Stored]] = {}  # this job's newest acknowledged ones
        self._pending: tuple[_Saved, dict[_Content, _Stored]] | None = None
        self._has_warned = False

    def write(
        self,
        folder: Store,
        found: CheckpointId,
        rules: CloneRules,
        frozen: Container[str],
        chunks: Sequence[Chunk],
        each: EachFile,
    ) -> tuple[list[ShardFile], int]:
        """Returns the rank's files, and how many of their bytes were cloned."""
        self._pending = None
        last, now = self._last.renumbered(chunks), _Saved(found, chunks)
        # What changed last time will most likely have changed again. It is written unseen, and hashed on the way.
        calm = ([one for one in segments_of(file) if one not in last.changed] for file in last.packing)
        to_hash = [pieces_of(chunks, segments) for segments in calm if segments]
        each(lambda number, views: _hash(to_hash[number], views, now.digests), to_hash)
        is_unchanged = {segment: now.digests.get(segment) == digest for segment, digest in last.digests.items()}
        kept, others = repack(chunks, last.packing, is_unchanged, frozen)
        now.packing = sorted(kept + others)

        firsts = {file[0] for file in kept}
        stored = self._clone(folder, now, rules, [at for at, file in enumerate(now.packing) if file[0] in firsts])
        cloned_bytes = sum(one.file.size for one in stored.values())
        left = [number for number in range(len(now.packing)) if number not in stored]
        written = each(lambda at, views: self._write(folder, now, left[at], views), [now.packing[one] for one in left])
        stored.update(zip(left, written, strict=True))

        now.changed = {segment for segment, digest in last.digests.items() if now.digests[segment] != digest}
        origins = {now.content(now.packing[number]): one for number, one in stored.items()}
        self._pending = now, {} if rules.stands_alone(found.step) else origins
        return [stored[number].file for number in range(len(now.packing))], cloned_bytes

    def acknowledge(self) -> None:
        """The last write is part of a commit that no successor has fenced."""
        if self._pending is not None:
            self._last, self._commits[self._pending[0].id] = self._pending
            self._commits, self._pending = dict(sorted(self._commits.items())[-MAX_ORIGINS:]), None

    def _write(self, folder: Store, now: _Saved, number: int, views: Sequence[PieceBytes]) -> _Stored:
        pieces = now.packing[number]
        plan = plan_file(self._rank, number, now.chunks, pieces)
        hashed = [
            _Hashing(view, index, start, now.digests) for view, (index, start, _) in zip(views, pieces, strict=True)
        ]
        file = write_shard(folder, plan, now.chunks, hashed)
        file.digest = xxh3_128(plan.header + now.content(pieces)[1]).hexdigest()
        return _Stored(file, _Copy(now.id.attempt))

    def _clone(self, folder: Store, now: _Saved, rules: CloneRules, unchanged: Sequence[int]) -> dict[int, _Stored]:
        """Those of these files that could be cloned, by number."""
        found, cloner = now.id, Cloner(folder)
        earlier = [other for other in sorted(self._commits, reverse=True) if other.generation == found.generation]
        avoided = {one.copy for other in rules.rivals(found.step, earlier) for one in self._commits[other].values()}

        def clone(number: int) -> _Stored | None:
            content, name = now.content(now.packing[number]), shard_name(self._rank, number)
            for other in earlier:
                origin = self._commits[other].get(content)
                if origin and origin.copy not in avoided and not origin.copy.is_damaged:
                    made = _Stored(msgspec.structs.replace(origin.file, name=name), origin.copy)
                    is_cloned = cloner.clone(other, origin.file.name, name)
                    return made if is_cloned and _passes(_has_its_header, cloner, made) else None
            return None

        numbers = () if rules.stands_alone(found.step) else unchanged
        made = zip(numbers, folder.runtime.map(clone, numbers, folder.readers), strict=True)
        clones = {number: one for number, one in made if one}
        due = [] if rules.is_hurried else _longest_unchecked(clones)
        check = functools.partial(_passes, self._has_its_bytes, cloner)
        for number, is_sound in zip(due, folder.runtime.map(check, [clones[one] for one in due], 2), strict=True):
            clones[number].copy.checked = found.attempt
            if not is_sound:
                del clones[number]
        if cloner.refusal and not self._has_warned:
            self._has_warned = True
            (log.info if self._rank else log.warning)("%s Files that cannot be cloned are written.", cloner.refusal)
        return clones

    def _has_its_bytes(self, folder: Store, file: ShardFile) -> bool:
        return read_and_check(folder.without_caching(), self._rank, file, allocate(file.size)[: file.size]) is None


class _Hashing(NamedTuple):
    """A piece's bytes, whose digests are noted as they are written and still in the processor's cache."""

    view: PieceBytes
    chunk: int
    start: int
    digests: dict[Segment, bytes]

    def __getitem__(self, where: slice) -> memoryview:  # type: ignore[override]
        data = self.view[where]
        self.digests[self.chunk, self.start + where.start] = xxh3_128_digest(data)
        return data


def _hash(pieces: Packed, views: Sequence[PieceBytes], digests: dict[Segment, bytes]) -> None:
    for (index, start, size), view in zip(pieces, views, strict=True):
        for at in range(0, size, MIB):
            digests[index, start + at] = xxh3_128_digest(view[at : at + MIB])


def _passes(check: Callable[[Store, ShardFile], bool], cloner: Cloner, clone: _Stored) -> bool:
    """A copy that fails is never cloned again."""
    try:
        if check(cloner.folder, clone.file):
            return True
        log.warning(
            "%s was cloned from an earlier checkpoint and is damaged, so it is written anew. Earlier checkpoints "
            "have the same damage, and `dist-ckpt verify --all` shows which.",
            cloner.folder.url_of(clone.file.name),
        )
    except StorageError as error:
        cloner.refusal = str(error)
    clone.copy.is_damaged = True
    return False


def _has_its_header(folder: Store, file: ShardFile) -> bool:
    """And its size, without which the commit would fail. One odd read is not believed."""
    header = memoryview(bytearray(file.header_size))
    reads = ((folder.read_into(file.name, 0, [header]), checksum(header)) for _ in range(2))
    return (file.size, file.header_checksum) in reads


def _longest_unchecked(clones: dict[int, _Stored]) -> list[int]:
    due, left = [], max(_CHECKED_BYTES, sum(one.file.size for one in clones.values()) / _CHECKED_SHARE)
    for number in sorted(clones, key=lambda number: clones[number].copy.checked):
        if left > 0:
            due.append(number)
            left -= clones[number].file.size
    return due
