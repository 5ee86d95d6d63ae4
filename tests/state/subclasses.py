"""Tensor subclasses as users write them, and a way to look at any subclass's bits."""

import dataclasses
import enum

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only


class Rounding(enum.Enum):
    NEAREST = 1


@dataclasses.dataclass(frozen=True)
class Scaling:
    factor: float
    rounding: object = Rounding.NEAREST


class Scaled(torch.Tensor):
    """Its context is state."""

    @staticmethod
    def __new__(cls, codes, scaling):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scaling):
        self.codes, self.scaling = codes, scaling

    def __tensor_flatten__(self):
        return ["codes"], self.scaling

    @classmethod
    def __tensor_unflatten__(cls, inner, scaling, size, stride):
        return cls(inner["codes"], scaling)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.view.default):
            return cls(func(args[0].codes, *args[1:]), args[0].scaling)
        if func is torch.ops.aten.copy_.default:
            args[0].codes.copy_(args[1].codes)
            args[0].scaling = args[1].scaling
            return args[0]
        return func(*tree_map_only(Scaled, lambda one: one.codes * one.scaling.factor, args), **(kwargs or {}))


class Totalled(Scaled):
    """Its constructor copies the data and looks at it."""

    def __init__(self, codes, scaling):
        super().__init__(codes.clone(), scaling)
        self.total = float(codes.sum())


class Dealt(torch.Tensor):
    """A table whose rows are dealt to the ranks in turn. It speaks DCP's protocol."""

    @staticmethod
    def __new__(cls, table):
        return torch.Tensor._make_wrapper_subclass(cls, table.shape, dtype=table.dtype)

    def __init__(self, table):
        numbers = range(dist.get_rank(), len(table), dist.get_world_size())
        self.rows = {number: table[number : number + 1].clone() for number in numbers}

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        raise NotImplementedError(func)

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size([number, 0]), row.shape) for number, row in self.rows.items()]

    def __create_write_items__(self, fqn, object):
        data = (TensorWriteData(one, TensorProperties(self.dtype), self.shape) for one in self.__create_chunk_list__())
        return [WriteItem(MetadataIndex(fqn, one.chunk.offsets), WriteItemType.SHARD, tensor_data=one) for one in data]

    def __get_tensor_shard__(self, index):
        return self.rows[index.offset[0]]


def bits(value):
    """The classes and bytes of what this rank holds."""
    if isinstance(value, dict):
        return {name: bits(child) for name, child in value.items()}
    if isinstance(value, list):
        return [bits(child) for child in value]
    if isinstance(value, DTensor):
        return bits(value._local_tensor)
    if hasattr(value, "__tensor_flatten__"):
        inner = {name: bits(getattr(value, name)) for name in value.__tensor_flatten__()[0]}
        return {"class": type(value).__name__, "shape": tuple(value.shape), **inner}
    if isinstance(value, torch.Tensor):
        return value.detach().reshape(-1).view(torch.uint8).numpy().tobytes()
    return value
