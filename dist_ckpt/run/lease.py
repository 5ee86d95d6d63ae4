"""Generations: each job that writes to a run claims the next number, which fences the jobs before it."""

from __future__ import annotations

import msgspec

from dist_ckpt.errors import CorruptCheckpointError, FencedError, MissingFileError
from dist_ckpt.events import log
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, seal, unseal
from dist_ckpt.format.manifest import Lineage
from dist_ckpt.format.names import GENERATIONS, CheckpointId, generation_path
from dist_ckpt.storage import Store


class Claim(msgspec.Struct, frozen=True):
    job_id: str
    run_id: str
    lineage: Lineage  # also in the job's manifests; this copy serves when the latest manifest is damaged


def highest_generation(run: Store) -> int:
    """Folder names count too, since a run may have been copied without its generation files."""
    claimed = [int(name) for name in run.names(GENERATIONS) if name.isascii() and name.isdigit()]
    used = [found.generation for found in map(CheckpointId.parse, run.names()) if found]
    return max([0, *claimed, *used])


def read_claim(run: Store, generation: int) -> Claim | None:
    path = generation_path(generation)
    try:
        return unseal(run.read(path, MAX_DOCUMENT_BYTES), Claim, run.url_of(path))
    except (MissingFileError, CorruptCheckpointError):
        return None


def claim_generation(run: Store, generation: int, claim: Claim) -> bool:
    """Returns whether the store guards the claim. If not, a rival can overwrite it: see `check_owner`."""
    path, data = generation_path(generation), seal(claim)
    # Looking first narrows the race to a moment on a store that would let the create through.
    if highest_generation(run) >= generation and read_claim(run, generation) != claim:
        raise _fenced(run, generation)
    if not run.create(path, data):
        raise _fenced(run, generation)
    check_fence(run, generation)
    if run.honours_create(path, data):
        return True
    log.warning(
        "%s ignores create-if-absent, so two jobs that start at the same moment may both write to this run and "
        "damage each other's checkpoints. Make sure that only one does.",
        run.url,
    )
    return False


def check_owner(run: Store, generation: int, job_id: str) -> None:
    claim = read_claim(run, generation)
    if claim is not None and claim.job_id != job_id:
        raise _fenced(run, generation)


def check_fence(run: Store, generation: int) -> None:
    highest = highest_generation(run)
    if highest > generation:
        raise _fenced(run, highest)


def _fenced(run: Store, generation: int) -> FencedError:
    return FencedError(
        f"Another job has taken over {run.url} (generation {generation}), so this one may no longer save. "
        "Let it exit; a restart would resume from the other job's checkpoints."
    )
