"""What an export is asked for, and what it reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from dist_ckpt.errors import UsageError, some
from dist_ckpt.events import log
from dist_ckpt.sources.checkpoint import Checkpoint
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.sources.subclasses import data_of
from dist_ckpt.storage import Store

CASTABLE = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class ExportOptions:
    out: Store
    only: tuple[str, ...] = ()
    dtype: str | None = None
    rank: int | None = None
    overwrite: bool = False
    earlier: tuple[Checkpoint, ...] = ()  # to average with the exported one, newest first

    def dtype_for(self, stored: str) -> str:
        """Integers, and the floats of quantized weights, are never cast."""
        return self.dtype if self.dtype and stored in CASTABLE else stored

    def inner_tensors(self, checkpoint: Checkpoint, keys: Iterable[str]) -> dict[str, dict[str, StoredTensor]]:
        """For those of `keys` that are packed subclasses. An export has no class to rebuild them with."""
        found = {key: parts for key in keys if (parts := data_of(checkpoint, key, self.rank)) is not None}
        if found:
            log.warning("These are tensor subclasses, and are exported as their inner tensors: %s.", some(found))
        return found

    def check_rank(self, checkpoint: Checkpoint, keys: Iterable[str]) -> None:
        """Say so if some of `keys` differ between ranks, since an export holds one rank's copy."""
        size = checkpoint.summary.world_size
        if self.rank is not None and self.rank >= size:
            raise UsageError(f"There is no rank {self.rank}: {checkpoint.folder.url} was saved by {size}.")
        sources = {key: checkpoint.tensor_sources(key) or checkpoint.value_sources(key) or () for key in keys}
        differing = [key for key, ranks in sources.items() if len(set(ranks) - {-1}) > 1]
        if differing and self.rank is None:
            log.warning(
                "These differ between ranks, and the lowest rank's are exported (see --rank): %s.", some(differing)
            )


@dataclass
class Exported:
    files: dict[str, int] = field(default_factory=dict)  # with their sizes
    tensors: int = 0
    tied: dict[str, str] = field(default_factory=dict)  # names left out, and the name that each is stored under
