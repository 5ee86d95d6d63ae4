"""Telling loaders apart, and finding their parts."""

from __future__ import annotations

from typing import Any


def _inherits(obj: Any, package: str, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith(package) for cls in type(obj).__mro__)


def is_torchdata_loader(obj: Any) -> bool:
    return _inherits(obj, "", "StatefulDataLoader")


def is_distributed_sampler(obj: Any) -> bool:
    return _inherits(obj, "torchdata.", "StatefulDistributedSampler")


def is_accelerate_loader(obj: Any) -> bool:
    return _inherits(obj, "accelerate.", "DataLoaderAdapter")


def is_dispatcher(obj: Any) -> bool:
    """Accelerate's loader that reads everything on rank 0."""
    return _inherits(obj, "accelerate.", "DataLoaderDispatcher")


def is_datasets_stream(obj: Any) -> bool:
    return _inherits(obj, "datasets.", "IterableDataset")


def parts_of(loader: Any) -> list[Any]:
    """A loader, its samplers and its datasets, however they wrap each other."""
    parts = [loader]
    for part in parts:
        for name in ("base_dataloader", "batch_sampler", "sampler", "dataset"):
            inner = getattr(part, "__dict__", {}).get(name)
            if inner is not None and not any(inner is known for known in parts):
                parts.append(inner)
    return parts
