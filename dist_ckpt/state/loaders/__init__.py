"""Other people's data loaders and streams. None of their packages is imported."""

from __future__ import annotations

from typing import Any

from dist_ckpt.state.adapter import Adapter
from dist_ckpt.state.loaders.adapters import AccelerateLoaderAdapter, DatasetsStreamAdapter, TorchdataLoaderAdapter
from dist_ckpt.state.loaders.kinds import is_accelerate_loader, is_datasets_stream, is_torchdata_loader
from dist_ckpt.state.loaders.resize import check_resize
from dist_ckpt.state.per_rank import PerRankAdapter

__all__ = ["adapter_of", "check_resize", "is_loader"]


def is_loader(obj: Any) -> bool:
    return is_accelerate_loader(obj) or is_torchdata_loader(obj) or is_datasets_stream(obj)


def adapter_of(key: str, obj: Any) -> Adapter:
    if is_torchdata_loader(obj):
        return PerRankAdapter(TorchdataLoaderAdapter(key, obj), None)
    return AccelerateLoaderAdapter(key, obj) if is_accelerate_loader(obj) else DatasetsStreamAdapter(key, obj)
