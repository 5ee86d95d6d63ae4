"""The verdicts of `dist-ckpt verify`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from dist_ckpt.errors import CorruptCheckpointError, FormatVersionError, MissingFileError, StepMismatchError
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.format.names import MANIFEST, CheckpointId
from dist_ckpt.run.catalog import Catalog, Entry, is_checkpoint_folder
from dist_ckpt.run.choose import is_deleted, require_step, with_entry
from dist_ckpt.sources.slabs import as_numbers, read_slabs
from dist_ckpt.sources.verify import Damage, Progress, verify
from dist_ckpt.storage import Store

# Given a label and a count of bytes, shows a piece of work for as long as its block runs.
Meter = Callable[[str, int], contextlib.AbstractContextManager[Progress]]


@dataclass
class NonFinite:
    tensor: str
    rank: int | None  # set where the tensor differs between ranks
    nan: int = 0
    inf: int = 0


@dataclass
class Verdict:
    step: int | None
    location: str
    bytes: int | None = None
    damage: list[Damage] = field(default_factory=list)
    non_finite: list[NonFinite] | None = None  # None unless they were looked for
    unreadable: str | None = None


def audit_one(location: Store, which: str | int, meter: Meter, *, finite: bool = False) -> Verdict:
    if not is_checkpoint_folder(location):
        return with_entry(location, which, lambda entry: audit_entry(entry, meter, finite=finite))
    named = CheckpointId.parse(location.name)

    def open_checkpoint() -> Checkpoint:
        checkpoint = Checkpoint(location)
        require_step(location, checkpoint.summary.step, which)
        return checkpoint

    return _audit(Verdict(named.step if named else None, location.url), location, open_checkpoint, meter, finite)


def audit_all(location: Store, meter: Meter, *, finite: bool = False) -> Iterator[Verdict]:
    """Oldest first, leaving out what a live job deletes meanwhile."""
    audited = False
    for entry in [] if is_checkpoint_folder(location) else Run(location).entries()[::-1]:
        if entry.committed:
            with contextlib.suppress(MissingFileError):
                yield audit_entry(entry, meter, finite=finite)
                audited = True
    if not audited:
        yield audit_one(location, "latest", meter, finite=finite)


def audit_entry(entry: Entry, meter: Meter, *, finite: bool = False) -> Verdict:
    """`MissingFileError` if the checkpoint is deleted meanwhile."""
    return _audit(Verdict(entry.id.step, entry.folder.url), entry.folder, entry.open, meter, finite)


def _audit(
    verdict: Verdict, folder: Store, open_checkpoint: Callable[[], Checkpoint], meter: Meter, finite: bool
) -> Verdict:
    try:
        checkpoint = open_checkpoint()
        verdict.step, verdict.bytes = checkpoint.summary.step, checkpoint.summary.bytes
        with meter(f"Verifying step {verdict.step}", verdict.bytes) as progress:
            verdict.damage = verify(checkpoint, progress=progress)
        if finite and not verdict.damage:
            verdict.non_finite = _find_non_finite(checkpoint, meter)
    except (CorruptCheckpointError, StepMismatchError) as error:
        verdict.damage = [Damage(MANIFEST, None, str(error))]
    except FormatVersionError as error:
        verdict.unreadable = str(error)
    if verdict.damage and is_deleted(folder):
        raise MissingFileError(f"{folder.url} was deleted while it was being read.")
    return verdict


def _find_non_finite(checkpoint: Checkpoint, meter: Meter) -> list[NonFinite]:
    tensors = [tensor for tensor in checkpoint.all_tensors() if "float" in tensor.dtype or "complex" in tensor.dtype]
    found: dict[int, NonFinite] = {}
    with meter(f"Scanning step {checkpoint.summary.step}", sum(tensor.size for tensor in tensors)) as progress:
        for index, tensor, data in read_slabs(checkpoint, tensors):
            numbers = as_numbers(data, tensor.dtype)
            bad = 0 if numbers is None else numbers.size - int(np.count_nonzero(np.isfinite(numbers)))
            if numbers is not None and bad:
                rank = tensor.owners[0] if checkpoint.tensor_sources(tensor.key) else None
                counts, nan = found.setdefault(index, NonFinite(tensor.key, rank)), int(np.isnan(numbers).sum())
                counts.nan += nan
                counts.inf += bad - nan
            progress(len(data))
    return list(found.values())
