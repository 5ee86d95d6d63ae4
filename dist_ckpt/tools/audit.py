"""The verdicts of `dist-ckpt verify`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from dist_ckpt.errors import CorruptCheckpointError, FormatVersionError, MissingFileError, StepMismatchError
from dist_ckpt.events import Meter
from dist_ckpt.format.names import MANIFEST, CheckpointId
from dist_ckpt.run.entry import Entry, is_deleted
from dist_ckpt.run.run import Run
from dist_ckpt.run.search import with_entry
from dist_ckpt.run.view import Which
from dist_ckpt.sources.boxes import as_numbers, read_boxes
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.verify import Damage, verify
from dist_ckpt.storage import Store


@dataclass
class NonFiniteCount:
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
    non_finite: list[NonFiniteCount] | None = None  # None unless they were looked for
    unreadable: str | None = None


def audit_one(run: Run, which: Which, meter: Meter, *, finite: bool = False) -> Verdict:
    if not run.is_one_checkpoint():
        return with_entry(run, which, lambda entry: _audit_entry(entry, meter, finite))
    named = CheckpointId.parse(run.store.name)
    verdict = Verdict(named.step if named else None, run.url)
    return _audit(verdict, run.store, lambda: with_entry(run, which, Entry.open), meter, finite)


def audit_all(run: Run, meter: Meter, *, finite: bool = False) -> Iterator[Verdict]:
    """Oldest first, leaving out what a live job deletes meanwhile."""
    audited = False
    for entry in run.entries()[::-1]:
        if entry.committed:
            with contextlib.suppress(MissingFileError):
                yield _audit_entry(entry, meter, finite)
                audited = True
    if not audited:
        yield audit_one(run, "latest", meter, finite=finite)


def _audit_entry(entry: Entry, meter: Meter, finite: bool) -> Verdict:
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


def _find_non_finite(checkpoint: Checkpoint, meter: Meter) -> list[NonFiniteCount]:
    tensors = [tensor for tensor in checkpoint.all_tensors() if "float" in tensor.dtype or "complex" in tensor.dtype]
    found: dict[int, NonFiniteCount] = {}
    with meter(f"Scanning step {checkpoint.summary.step}", sum(tensor.size for tensor in tensors)) as progress:
        for index, tensor, data in read_boxes(checkpoint, tensors):
            numbers = as_numbers(data, tensor.dtype)
            bad = 0 if numbers is None else numbers.size - int(np.count_nonzero(np.isfinite(numbers)))
            if numbers is not None and bad:
                rank = tensor.owners[0] if checkpoint.tensor_sources(tensor.key) else None
                counts, nan = found.setdefault(index, NonFiniteCount(tensor.key, rank)), int(np.isnan(numbers).sum())
                counts.nan += nan
                counts.inf += bad - nan
            progress(len(data))
    return list(found.values())
