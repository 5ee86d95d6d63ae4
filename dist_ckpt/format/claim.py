"""A generation's file: the claim of the job that wrote its checkpoints."""

from __future__ import annotations

import msgspec

from dist_ckpt.errors import CorruptCheckpointError, MissingFileError
from dist_ckpt.format.document import MAX_DOCUMENT_BYTES, read_twice, unseal
from dist_ckpt.format.manifest import Ancestry, Lineage, Stretch
from dist_ckpt.format.names import generation_path
from dist_ckpt.storage import Store


class LocalUse(msgspec.Struct, frozen=True):
    """Says that the job also saves on its nodes."""

    location: str  # a copy of the run has the same claims, and the nodes' checkpoints are not its own
    after: tuple[Stretch, ...] = ()  # the local checkpoints of earlier generations that the job went on from


class Claim(msgspec.Struct, frozen=True, omit_defaults=True):
    job_id: str
    run_id: str
    lineage: Lineage  # also in the job's manifests; this copy serves when the latest manifest is damaged
    ancestry: Ancestry | None = None
    local: LocalUse | None = None


def read_claim(run: Store, generation: int) -> Claim | None:
    path = generation_path(generation)
    try:
        return read_twice(lambda: unseal(run.read(path, MAX_DOCUMENT_BYTES), Claim, run.url_of(path)))
    except (MissingFileError, CorruptCheckpointError):
        return None
