"""Runs a rank's lanes, in this process or in workers. Every worker gives its lanes' part of every global batch."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker

from dist_ckpt.data.stream.lane import Lane, LanePosition, Recipe
from dist_ckpt.data.workers import batch_loader, start_iterating
from dist_ckpt.state.rng import keep_global_rng

Share = tuple[list[Any], dict[int, LanePosition]]  # items in the order of their lanes, and the positions after them


def shares(
    recipe: Recipe, positions: dict[int, LanePosition], per_lane: int, dataset: Any, options: dict[str, Any]
) -> Iterator[Share]:
    """This rank's share of each global batch."""
    workers = min(options.get("num_workers", 0), len(positions))
    if not workers:
        parts = _read(recipe, positions, per_lane)
        return (
            _guarded(parts)
            if recipe.transform is not None or any(source.may_draw for source in recipe.sources)
            else parts
        )
    loader = batch_loader(_Parts(recipe, positions, per_lane, dataset), **{**options, "num_workers": workers})
    return _joined(start_iterating(loader), workers)


def _read(recipe: Recipe, positions: dict[int, LanePosition], per_lane: int) -> Iterator[Share]:
    lanes = {number: Lane(recipe, number, at) for number, at in positions.items()}
    while True:
        items = [lane.take() for lane in lanes.values() for _ in range(per_lane)]
        yield items, {number: lane.position() for number, lane in lanes.items()}


def _guarded(parts: Iterator[Share]) -> Iterator[Share]:
    while True:
        with keep_global_rng():
            share = next(parts)
        yield share


def _joined(parts: Any, workers: int) -> Iterator[Share]:
    try:
        while True:
            items, positions = [], {}
            for _ in range(workers):  # a DataLoader asks its workers in turn
                more, moved = pickle.loads(next(parts))
                items += more
                positions.update(moved)
            yield items, positions
    except Exception:
        parts._shutdown_workers()  # the traceback would keep them, and the garbage collector waits 5 s for each
        raise


class _Parts(IterableDataset[bytes]):
    def __init__(self, recipe: Recipe, positions: dict[int, LanePosition], per_lane: int, dataset: Any) -> None:
        self._recipe, self._positions, self._per_lane, self.dataset = recipe, positions, per_lane, dataset

    def __iter__(self) -> Iterator[bytes]:
        info: Any = get_worker_info()
        entries = list(self._positions.items())
        first, last = (len(entries) * edge // info.num_workers for edge in (info.id, info.id + 1))
        parts = _read(self._recipe, dict(entries[first:last]), self._per_lane)
        while True:
            with _as_if_no_worker():
                part = next(parts)
            # Pickled here, an item that cannot be sent raises an error. The queue would drop it and hang.
            message = io.BytesIO()
            _Pickler(message, pickle.HIGHEST_PROTOCOL).dump(part)
            yield message.getvalue()


@contextlib.contextmanager
def _as_if_no_worker() -> Iterator[None]:
    """A dataset that finds itself in a worker gives only that worker's share, and a lane would lose the rest."""
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """torch's own way is slow for small tensors, and sends the whole storage of a view."""
        if type(obj) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):
                return torch.from_numpy, (obj.numpy(),)
        return NotImplemented
