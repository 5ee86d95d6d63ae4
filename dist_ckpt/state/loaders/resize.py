"""Whether a position in the data still means the same at another world size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

from dist_ckpt.events import log
from dist_ckpt.format.keys import reserved_key
from dist_ckpt.format.tree import Tree
from dist_ckpt.state.adapter import is_stateful
from dist_ckpt.state.loaders.kinds import (
    is_accelerate_loader,
    is_datasets_stream,
    is_dispatcher,
    is_distributed_sampler,
    parts_of,
)
from dist_ckpt.state.source import Source

# Keys that show a position of torchdata or of `datasets` within the state of some other object.
_POSITION_KEYS = {"_num_yielded", "_snapshot", "examples_iterable"}


def share_key(key: str) -> str:
    return reserved_key(key, "share")


def share_of(reader: Any) -> str:
    """What the position of an Accelerate loader or a `datasets` stream counts. The words are stored and compared."""
    if is_dispatcher(reader):
        return "all the data"
    if is_accelerate_loader(reader) and not isinstance(reader.dataset, IterableDataset):
        return f"global batches of {reader.total_batch_size}" if reader.batch_sampler is not None else "single items"
    shards = next((f"{part.num_shards} shards" for part in parts_of(reader) if is_datasets_stream(part)), "a stream")
    return f"one of {_count_parts(reader)} parts of {shards}"


def check_resize(key: str, obj: Any, source: Source) -> None:
    """For an object with no `PerRank` rule: refuse what is plainly wrong, and warn of what may be."""
    if not (source.resized and is_stateful(obj) and source.has_value(key)):
        return
    is_known = bool(_POSITION_KEYS.intersection(_names_in(source.checkpoint.value(key, None))))
    if not (is_known or _is_reader(obj)):
        return
    sizes = f"was saved by {source.checkpoint.summary.world_size} ranks, and this job has {source.world_size}"
    if source.has_value(share_key(key)) and (is_accelerate_loader(obj) or is_datasets_stream(obj)):
        saved, live = source.checkpoint.value(share_key(key), None), share_of(obj)
        if saved == live and live.startswith("global batches"):
            return
        if live.startswith("global batches") and _is_between_passes(key, source):
            if source.rank == 0:
                log.warning("%s counted %s, and its next pass has %s.", key, saved, live)
            return
        is_wrong, detail = saved != live, f" It counted {saved}, and would now count {live}."
    else:
        readers = filter(_is_reader, [obj, *getattr(obj, "__dict__", {}).values()])
        is_wrong, detail = is_known and any(_count_parts(reader) > 1 for reader in readers), ""
    if is_wrong or is_distributed_sampler(obj):
        source.report.refuse(
            f"{key} holds a position in one rank's data. It {sizes}.{detail} Resume as it was saved, or wrap it in "
            'PerRank(..., on_resize="reset") to start that data again.'
        )
    elif source.rank == 0:
        log.warning(
            "%s holds a position in the data that %s. If each rank reads its own part, samples are now skipped or "
            'repeated. Wrap it in PerRank(...) to refuse a resize, with on_resize="rank0" if the position is global.',
            key,
            sizes,
        )


def _is_between_passes(key: str, source: Source) -> bool:
    """As an evaluation loader is. It then has no position that another batch size could change."""
    state, rest_key = source.checkpoint.value(key, None), reserved_key(key, "iteration")
    rest = source.checkpoint.value(rest_key, None) if source.has_value(rest_key) else None
    if not (isinstance(state, dict) and isinstance(rest, dict)):
        return False
    batches = state["_snapshot"].get("_snapshot_step") if "_snapshot" in state else state.get("_num_yielded")
    return rest.get("phase") == "over" or (batches == 0 and not state.get("_steps_since_snapshot"))


def _count_parts(reader: Any) -> int:
    """Into how many parts the data is visibly split."""
    for part in parts_of(reader):
        if isinstance(part, DistributedSampler):
            return part.num_replicas
        if is_datasets_stream(part) and part._distributed:
            return int(part._distributed.world_size)
        if type(part).__name__ in ("BatchSamplerShard", "IterableDatasetShard"):
            return int(part.num_processes)
    return 1


def _is_reader(obj: Any) -> bool:
    return isinstance(obj, DataLoader | IterableDataset | Sampler) or is_datasets_stream(obj)


def _names_in(tree: Tree) -> Iterator[str]:
    if isinstance(tree, dict):
        yield from tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _names_in(child)
