"""Atomic, checksummed, reshardable checkpoints for multi-GPU PyTorch jobs.

`Checkpointer` saves and restores a job's state, and `ElasticDataLoader` gives it the same batches at any world size.
`ElasticStream` does the same for streamed data.
`StorageWriter` and `StorageReader` serve code that calls `torch.distributed.checkpoint` itself.
`open_run` reads checkpoints with no model and no process group.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dist_ckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    DivergedError,
    FencedError,
    FormatVersionError,
    PartialRestoreError,
    Preempted,
    RankLostError,
    StateMismatchError,
    StepMismatchError,
    StorageError,
    UnsupportedStateError,
    UsageError,
)
from dist_ckpt.events import Event
from dist_ckpt.version import VERSION as __version__

if TYPE_CHECKING:
    from dist_ckpt.checkpointer import Checkpointer
    from dist_ckpt.data.loader import ElasticDataLoader
    from dist_ckpt.data.stream.stream import ElasticStream
    from dist_ckpt.integrations.dcp import StorageReader, StorageWriter
    from dist_ckpt.reader import SavedCheckpoint, open_run
    from dist_ckpt.run.retention import Best
    from dist_ckpt.schedule.notices import CloudNotice
    from dist_ckpt.state.per_rank import PerRank
    from dist_ckpt.state.registry import register_type
    from dist_ckpt.transfer.loading import Restored
    from dist_ckpt.transfer.milestone import Milestone

# Imported on first use, so that commands which need no torch start at once.
_LAZY = {
    "Best": "run.retention",
    "Checkpointer": "checkpointer",
    "CloudNotice": "schedule.notices",
    "ElasticDataLoader": "data.loader",
    "ElasticStream": "data.stream.stream",
    "Milestone": "transfer.milestone",
    "PerRank": "state.per_rank",
    "Restored": "transfer.loading",
    "SavedCheckpoint": "reader",
    "StorageReader": "integrations.dcp",
    "StorageWriter": "integrations.dcp",
    "open_run": "reader",
    "register_type": "state.registry",
}

__all__ = [
    "Best",
    "CheckpointError",
    "CheckpointNotFoundError",
    "Checkpointer",
    "CloudNotice",
    "CorruptCheckpointError",
    "DivergedError",
    "ElasticDataLoader",
    "ElasticStream",
    "Event",
    "FencedError",
    "FormatVersionError",
    "Milestone",
    "PartialRestoreError",
    "PerRank",
    "Preempted",
    "RankLostError",
    "Restored",
    "SavedCheckpoint",
    "StateMismatchError",
    "StepMismatchError",
    "StorageError",
    "StorageReader",
    "StorageWriter",
    "UnsupportedStateError",
    "UsageError",
    "__version__",
    "open_run",
    "register_type",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
