"""Which boxes of a global tensor a rank holds."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.layout import Box, Shape, boxes_of_range, shape_problem
from dist_ckpt.state.flattening import can_flatten, local_of
from dist_ckpt.state.stand_in import StandIn
from dist_ckpt.state.tensors import DTYPE_NAMES, is_lazy, new_tensor, part_of

_SHOW_INNER_TENSORS = "Store its inner tensors, or give it __tensor_flatten__ and __tensor_unflatten__"
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_MOST_CUTS = 2**16
_Runs = list[tuple[int, int]]  # (start, length) along one dimension
_Split = tuple[int, int, int, int]  # dimension, stride factor, number of shards, this rank's shard


class ShardBox(NamedTuple):
    box: Box  # in the global tensor
    local: Box  # in this rank's tensor

    def locate(self, inner: Box) -> Box:
        """Where a box inside this one lies in the rank's tensor."""
        shifts = zip(inner.offsets, self.box.offsets, self.local.offsets, strict=True)
        return Box(tuple(offset - origin + local for offset, origin, local in shifts), inner.sizes)


class FlatBoxes(tuple[ShardBox, ...]):
    """The boxes of a shard that is one run of a flattened tensor. Their local offsets are the global ones."""

    start: int  # of the run
    strides: Shape  # by which the tensor was flattened

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(shape: Shape, strides: Shape, start: int, length: int) -> FlatBoxes:
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        in_memory = boxes_of_range(tuple(shape[dim] for dim in order), start, start + length) if length else ()
        boxes = (
            Box(*(tuple(half[order.index(dim)] for dim in range(len(shape))) for half in one)) for one in in_memory
        )
        made = FlatBoxes(ShardBox(box, box) for box in boxes)
        made.start, made.strides = start, strides
        return made


class LocalShard(NamedTuple):
    """A rank's own tensor, and where its boxes lie in the global one. A strided shard has several."""

    local: torch.Tensor
    shape: Shape
    boxes: tuple[ShardBox, ...]

    def part(self, box: Box) -> torch.Tensor:
        """A view of the rank's tensor. `box` lies inside the `local` of one of the boxes."""
        if not isinstance(self.boxes, FlatBoxes):
            return part_of(self.local, box)
        strides = self.boxes.strides
        first = sum(offset * stride for offset, stride in zip(box.offsets, strides, strict=True)) - self.boxes.start
        return self.local[first:].as_strided(box.sizes, strides)


def is_sharded(tensor: object) -> bool:
    """Whether its shape is that of a global tensor, of which this rank may hold only a part."""
    return isinstance(tensor, (DTensor, StandIn))


def local_shard(tensor: torch.Tensor, path: str) -> LocalShard:
    """Refuses tensors whose bytes would not tell the whole story."""
    if isinstance(tensor, StandIn):
        _check_plain(tensor.local, path)
        return LocalShard(tensor.local, tuple(tensor.shape), tensor.boxes)
    local = local_of(tensor)
    if local is not tensor and type(local).__name__ == "AsyncCollectiveTensor":
        local = local.wait()
    _check_plain(local, path)
    if local.requires_grad:
        local = local.detach()
    shape = tuple(tensor.shape)
    return LocalShard(
        local, shape, boxes_of(tensor, path) if isinstance(tensor, DTensor) else _boxes(shape, (), shape, path)
    )


def boxes_of(tensor: DTensor, path: str) -> tuple[ShardBox, ...]:
    cut = _cut_of(tensor)
    if cut.is_partial:
        raise UnsupportedStateError(f"{path} is a DTensor with a pending reduction. Call redistribute() on it first.")
    shape, local_shape = tuple(tensor.shape), tuple(tensor._local_tensor.shape)
    return () if cut.splits is None else _boxes(shape, cut.splits, local_shape, path)


class _Cut(NamedTuple):
    """What a mesh and placements say. Asking them for each tensor would be much of a save's pause."""

    mesh: weakref.ref[DeviceMesh]
    placements: Sequence[Any]
    is_partial: bool
    splits: tuple[_Split, ...] | None
    description: dict[str, Any]


_cuts: dict[tuple[int, int], _Cut] = {}  # by the ids of the mesh and the placements


def _cut_of(tensor: DTensor) -> _Cut:
    mesh, placements = tensor._spec.mesh, tensor._spec.placements
    cut = _cuts.get((id(mesh), id(placements)))
    if cut is None or cut.mesh() is not mesh:
        if len(_cuts) >= _MOST_CUTS:
            _cuts.clear()
        is_partial = any(placement.is_partial() for placement in placements)
        description = {
            "dims": [getattr(one, "dim", None) for one in placements],
            "mesh": list(mesh.mesh_dim_names or ()),
        }
        splits = None if is_partial else _splits(mesh, placements)
        cut = _cuts[id(mesh), id(placements)] = _Cut(weakref.ref(mesh), placements, is_partial, splits, description)
    return cut


def _check_plain(local: torch.Tensor, path: str) -> None:
    is_usual = type(local) in _PLAIN_TYPES and local.layout is torch.strided and not (local.is_nested or local.is_meta)
    if is_usual and local.dtype in DTYPE_NAMES and local.untyped_storage().nbytes():
        return
    if is_lazy(local):
        problem = "belongs to a lazy module that has not run yet. Run one forward pass first"
    elif type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not _has_memory(local):
        problem = f"is a {type(local).__name__}, whose data is not plain memory. {_SHOW_INNER_TENSORS}"
    elif local.is_meta:
        problem = "is on the meta device. Materialise the model first, for example with to_empty(device=...)"
    elif local.layout != torch.strided or local.is_nested or local.dtype not in DTYPE_NAMES:
        problem = f"is a nested, quantized or opaque tensor ({local.dtype}). Store it as ordinary tensors"
    else:
        return
    raise UnsupportedStateError(f"{path} {problem}.")


def _has_memory(local: torch.Tensor) -> bool:
    """FSDP and offloading libraries free a tensor's storage and keep its shape."""
    if local.layout != torch.strided or local.is_nested or local.is_meta:
        return True
    return not local.numel() or local.untyped_storage().nbytes() > 0


def _splits(mesh: DeviceMesh, placements: Sequence[Any]) -> tuple[_Split, ...] | None:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    return tuple(
        (placement.dim, int(getattr(placement, "split_factor", 1)), mesh.size(axis), coordinate[axis])
        for axis, placement in enumerate(placements)
        if not placement.is_replicate()
    )


def _boxes(shape: Shape, splits: tuple[_Split, ...], local_shape: Shape, path: str) -> tuple[ShardBox, ...]:
    try:
        return _cached_boxes(shape, splits, local_shape)
    except ValueError as error:
        raise UnsupportedStateError(f"{path} has {error}.") from None


@functools.lru_cache(maxsize=4096)
def _cached_boxes(shape: Shape, splits: tuple[_Split, ...], local_shape: Shape) -> tuple[ShardBox, ...]:
    if problem := shape_problem(shape):
        raise ValueError(problem)
    # FSDP2 cuts a tensor-parallel shard again. For some uneven sizes its strided placement misdescribes that.
    nested = [s for s in splits if s[1] == 1] + [(s[0], 1, *s[2:]) for s in reversed(splits) if s[1] != 1]
    for reading in (splits, nested):
        runs = _runs(shape, reading)
        if _lengths(runs) == local_shape:
            break
    else:
        raise ValueError(
            f"a local shard of shape {local_shape}, which its placements cannot give for the shape {shape}. "
            "For uneven shards, pass shape= and stride= to DTensor.from_local"
        )
    placed = [zip(along, itertools.accumulate((n for _, n in along), initial=0), strict=False) for along in runs]
    boxes = []
    for corner in itertools.product(*placed):
        sizes = tuple(length for (_, length), _ in corner)
        offsets, local = tuple(run[0] for run, _ in corner), tuple(at for _, at in corner)
        boxes.append(ShardBox(Box(offsets, sizes), Box(local, sizes)))
    return tuple(boxes)


def _lengths(runs: list[_Runs]) -> Shape:
    return tuple(sum(length for _, length in along) for along in runs)


def _runs(shape: Shape, splits: Sequence[_Split]) -> list[_Runs]:
    runs = [[(0, length)] if length else [] for length in shape]
    for dim, factor, count, index in splits:
        runs[dim] = [run for group in range(factor) for run in _chunk(_chunk(runs[dim], factor, group), count, index)]
    return runs


def _chunk(runs: _Runs, count: int, index: int) -> _Runs:
    """What `torch.chunk` gives to shard `index` of `count`."""
    size = -(-sum(length for _, length in runs) // count)
    skip, taken = size * index, []
    for start, length in runs:
        first, last = max(skip, 0), min(skip + size, length)
        if first < last:
            taken.append((start + first, last - first))
        skip -= length
    return taken


def describe(tensor: DTensor) -> dict[str, Any]:
    """Enough to shard it alike when the restoring job has no such tensor yet. It must not be changed."""
    return _cut_of(tensor).description


def is_description(description: Any, shape: Shape) -> bool:
    """Whether `describe` could have said this of a tensor of that shape."""
    if not (isinstance(description, dict) and all(isinstance(description.get(k), list) for k in ("dims", "mesh"))):
        return False
    return all(dim is None or (type(dim) is int and -len(shape) <= dim < len(shape)) for dim in description["dims"])


def new_like(template: torch.Tensor, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
    """An empty tensor with the template's shape, sharding and memory format, and by default its device."""
    local = local_of(template)
    if hasattr(local, "__create_chunk_list__"):  # only its class knows its chunks
        return torch.empty_like(template, dtype=dtype)
    if can_flatten(template):
        local = torch.empty_strided(local.shape, local.stride(), dtype=dtype, device=local.device)
    else:
        local = local_shard(template, "The template").local
    if local.is_contiguous():
        made = new_tensor(local.shape, dtype, device or local.device)
    else:
        made = torch.empty_like(local, dtype=dtype, device=device or local.device)
    if isinstance(template, StandIn):
        return template.over(made)
    if not isinstance(template, DTensor):
        return made
    return _empty_dtensor(made, template.device_mesh, template.placements, template.shape, template.stride())


def new_sharded(
    shape: Shape,
    dtype: torch.dtype,
    description: dict[str, Any],
    meshes: Sequence[DeviceMesh],
    device: torch.device | None = None,
) -> torch.Tensor | None:
    """An empty DTensor on the live mesh that is most like the saved one; None if no mesh fits."""
    dims = description["dims"]
    fitting = [mesh for mesh in meshes if mesh.ndim == len(dims) and mesh.get_coordinate() is not None]
    if not fitting:
        return None
    mesh = max(fitting, key=lambda mesh: list(mesh.mesh_dim_names or ()) == description["mesh"])
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    local_shape = _lengths(_runs(shape, _splits(mesh, placements) or ()))
    local = new_tensor(local_shape, dtype, device or torch.device(mesh.device_type))
    return _empty_dtensor(local, mesh, placements, torch.Size(shape), torch.empty(shape, device="meta").stride())


def _empty_dtensor(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Any], shape: torch.Size, stride: tuple[int, ...]
) -> torch.Tensor:
    """Its shard is like `local`, and on the same device."""
    if local.device.type == mesh.device_type:
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)
    # FSDP2 offloads shards to the host, and from_local would move them back. It leaves only meta tensors alone.
    outline = DTensor.from_local(local.to("meta"), mesh, placements, shape=shape, stride=stride)
    return torch.empty_like(outline, device=local.device)


class Templates:
    """The live job's DTensors, which show how to shard a saved tensor that has no live counterpart yet."""

    def __init__(self) -> None:
        self._meshes: list[DeviceMesh] = []
        self._by_shape: dict[Shape, list[DTensor]] = {}

    def add(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor, DTensor) and not tensor.is_meta:
            self._by_shape.setdefault(tuple(tensor.shape), []).append(tensor)
            if not any(mesh is tensor.device_mesh for mesh in self._meshes):
                self._meshes.append(tensor.device_mesh)

    def new(self, shape: Shape, dtype: torch.dtype, description: dict[str, Any]) -> torch.Tensor | None:
        """None if the job has no mesh that fits."""
        alike = self._by_shape.get(shape, [])
        template = next((tensor for tensor in alike if describe(tensor) == description), None)
        if template is None and len({(tensor.device_mesh, tensor.placements) for tensor in alike}) == 1:
            template = alike[0]  # another layout than was saved, but the only one for this shape
        return new_sharded(shape, dtype, description, self._meshes) if template is None else new_like(template, dtype)
