"""From the plans of DCP's planner to chunks, layouts and keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem

from dist_ckpt.dcp.writer import box_of
from dist_ckpt.errors import StateMismatchError, UnsupportedStateError
from dist_ckpt.format.layout import Grid, Layout, Shape, tile
from dist_ckpt.format.manifest import Contents, TensorEntry
from dist_ckpt.format.shards import Chunk
from dist_ckpt.format.tree import Tree
from dist_ckpt.integrations.dcp.index import Index, Path
from dist_ckpt.state.tensors import DTYPE_NAMES


class RankValues(NamedTuple):
    """What a rank learns only when the planner hands its non-tensors over."""

    trees: dict[str, Tree]  # by DCP's name
    tensors: dict[str, tuple[str, Shape]]  # those inside the trees, each stored whole
    size: int


class Tiling:
    """Made on the coordinator, from every rank's plan."""

    def __init__(self, plans: Sequence[SavePlan]) -> None:
        paths: dict[str, Path | None] = {}
        shards: dict[str, list[tuple[int, TensorWriteData]]] = {}
        nesting: dict[str, Path] = {}
        for plan in plans:
            nesting.update(plan.planner_data if isinstance(plan.planner_data, Mapping) else {})
        for rank, plan in enumerate(plans):
            for item in plan.items:
                path = nesting.get(item.index.fqn)
                paths[item.index.fqn] = path if isinstance(path, tuple) else None
                if item.tensor_data is not None:
                    shards.setdefault(item.index.fqn, []).append((rank, item.tensor_data))
        # In the state dict's order, and not in that of the ranks which happen to write the items.
        self._index = Index({**{name: None for name in nesting if name in paths}, **paths}, shards.keys())
        self.keys = self._index.keys
        self._layouts: dict[Layout, int] = {}
        self._tensors: dict[str, TensorEntry] = {}
        self._grids = {name: self._place(name, found) for name, found in shards.items()}

    def chunks_of(self, item: WriteItem) -> list[Chunk]:
        if item.tensor_data is None:
            return []
        key, grid = self.keys[item.index.fqn], self._grids[item.index.fqn]
        numbers = grid.chunks_in(box_of(item.tensor_data))
        return [Chunk(key, number, self._tensors[key].dtype, grid.shape, grid.box(number)) for number in numbers]

    def contents(self, extras: Sequence[RankValues]) -> Contents:
        for rank, extra in enumerate(extras):
            for key, (dtype, shape) in extra.tensors.items():
                grid = Grid.covering(shape, [])
                self._add(key, dtype, Layout.of(grid, [rank] * grid.count))
        contents = Contents(layouts=list(self._layouts), tensors=self._tensors)
        self._index.fill(contents, {name: tree for extra in extras for name, tree in extra.trees.items()})
        return contents

    def _place(self, name: str, shards: list[tuple[int, TensorWriteData]]) -> Grid:
        shape, dtype = tuple(shards[0][1].size), shards[0][1].properties.dtype
        if any((tuple(shard.size), shard.properties.dtype) != (shape, dtype) for _, shard in shards):
            raise StateMismatchError(f"The shards of {name} differ in dtype or global shape. Nothing was saved.")
        if dtype not in DTYPE_NAMES:
            raise UnsupportedStateError(f"{name} is a quantized or opaque tensor ({dtype}). Store ordinary tensors.")
        boxes = {box_of(shard): [rank] for rank, shard in shards if box_of(shard).elements}
        try:
            grid, holders = tile(shape, boxes)
        except ValueError as error:
            raise UnsupportedStateError(f"The shards of {name} do not make up one tensor: {error}.") from None
        self._add(self.keys[name], DTYPE_NAMES[dtype], Layout.of(grid, [ranks[0] for ranks in holders]))
        return grid

    def _add(self, key: str, dtype: str, layout: Layout) -> None:
        if key in self._tensors:
            raise UnsupportedStateError(f"Two tensors of the state are both named {key}. Rename one.")
        self._tensors[key] = TensorEntry(dtype, self._layouts.setdefault(layout, len(self._layouts)))
