"""Generations in one store. Each job that writes there claims a higher number, which fences the jobs before it."""

from __future__ import annotations

import contextlib

from dist_ckpt.errors import FencedError, MissingFileError, StorageError
from dist_ckpt.format.claim import Claim, read_claim
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, seal
from dist_ckpt.format.names import FENCE, GENERATIONS, HAS_COMMITTED, CheckpointId, fence_path, generation_path
from dist_ckpt.storage import Store


def highest_generation(store: Store) -> int:
    """Folder names count too, since a run may have been copied without its generation files."""
    names = store.names()
    used = [found.generation for found in map(CheckpointId.parse, names) if found]
    claimed = [number for folder in (GENERATIONS, FENCE) if folder in names for number in _numbers(store, folder)]
    return max([0, *claimed, *used])


def stake(store: Store, generation: int, claim: Claim) -> bool:
    """Put the claim and its fence there. False if the generation is another job's."""
    # Looking first narrows the race to a moment on a store that would let the create through.
    there = read_claim(store, generation)
    if there is not None and there.job_id != claim.job_id:
        return False
    raise_fence(store, generation)  # first, so that whoever sees the claim knows that earlier jobs are fenced
    if there is not None or store.create(generation_path(generation), seal(claim)):
        return True
    there = read_claim(store, generation)
    return there is None or there.job_id == claim.job_id  # a damaged claim is nobody's


def raise_fence(store: Store, generation: int) -> None:
    """The claims pile up with a run's age. The fence is one empty file, which even a full disk usually takes."""
    lower = _numbers(store, FENCE)
    if generation > max(lower, default=0):
        store.put(fence_path(generation), b"")
        with contextlib.suppress(StorageError):
            store.delete_many([fence_path(number) for number in lower if number < generation])


def check_fence(store: Store, generation: int) -> bool:
    """Raise `FencedError` if there is a later generation. Returns whether this one's own fence is still up."""
    highest = max(_numbers(store, FENCE), default=0)
    if highest > generation:
        raise fenced(store, highest)
    with contextlib.suppress(MissingFileError):  # a job of the first release raises no fence
        store.read(generation_path(generation + 1), MAX_DOCUMENT_BYTES)
        raise fenced(store, generation + 1)
    return highest == generation


def note_commit(store: Store) -> None:
    store.put(f"{FENCE}/{HAS_COMMITTED}", b"")


def shows_commits(store: Store) -> bool:
    """Whether the run has had a checkpoint, here or in its other place."""
    if HAS_COMMITTED in store.names(FENCE):
        return True
    generation = newest_claimed(store)
    claim = read_claim(store, generation) if generation else None
    return claim is not None and bool(claim.lineage)


def newest_claimed(store: Store) -> int:
    return max(_numbers(store, GENERATIONS), default=0)


def fenced(store: Store, generation: int) -> FencedError:
    return FencedError(
        f"Another job has taken over {store.url} (generation {generation}), so this one may no longer save. "
        "Let it exit; a restart would resume from the other job's checkpoints."
    )


def _numbers(store: Store, folder: str) -> list[int]:
    return [int(name) for name in store.names(folder) if name.isascii() and name.isdigit()]
