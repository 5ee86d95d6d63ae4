"""Tensor subclasses taken apart with `__tensor_flatten__`, and put together again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch.distributed.tensor import DTensor

from dist_ckpt.errors import CheckpointError, CorruptCheckpointError, StateMismatchError, UnsupportedStateError
from dist_ckpt.format.subclass import Form
from dist_ckpt.state import registry
from dist_ckpt.state.decode import decode
from dist_ckpt.state.encode import Encoder


class Flat(NamedTuple):
    form: Form
    parts: dict[str, torch.Tensor]  # the innermost tensors, by their dotted names


def local_of(tensor: torch.Tensor) -> Any:
    """Not `to_local`, which may give a view that lacks the shard's own attributes."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def can_flatten(tensor: torch.Tensor) -> bool:
    """Whether the tensor, or a DTensor's shard, is of a subclass that shows its inner tensors."""
    cls = type(local_of(tensor))
    if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:  # its own memory holds its data
        return False
    if cls.__name__ == "AsyncCollectiveTensor" or hasattr(cls, "__create_chunk_list__"):
        return False
    return hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__") and not tensor.is_nested


def flatten(local: Any, key: str) -> Flat:
    cls = type(local)

    def refuse(_: torch.Tensor, __: str) -> NoReturn:
        raise UnsupportedStateError(
            f"{key} is a {cls.__name__} whose __tensor_flatten__ has a tensor or a large array in its context. "
            "List it among the inner tensors."
        )

    names, context = local.__tensor_flatten__()
    inner: dict[str, Form | None] = {}
    parts = {}
    for name in names:
        part, inner[name] = getattr(local, name), None
        if not isinstance(part, torch.Tensor):
            raise UnsupportedStateError(
                f"{key} lists {name} as an inner tensor, which it is not. Put it in the context."
            )
        if can_flatten(part) and not isinstance(part, DTensor):
            inner[name], deeper = flatten(part, key)
            parts.update({f"{name}.{rest}": tensor for rest, tensor in deeper.items()})
        else:
            parts[name] = part
    tree = Encoder(refuse, names_classes=True).encode(context, f"{key}/context")
    return Flat(Form(cls.__module__, cls.__qualname__, tuple(local.shape), local.stride(), tree, inner), parts)


def unflatten(form: Form, parts: Mapping[str, torch.Tensor], key: str, like: object = None, prefix: str = "") -> Any:
    """`like` may show the class. Otherwise the program must have imported it."""

    def refuse(_: object) -> NoReturn:
        raise CorruptCheckpointError(f"The stored value {key!r} is malformed.")

    cls: Any = type(like)
    if cls.__qualname__ != form.type:
        cls = registry.imported_class(form.module, form.type, torch.Tensor)
    if not (isinstance(cls, type) and issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_unflatten__")):
        raise StateMismatchError(f"{key} is a {form.type}. Import {form.module} before restoring.")
    try:
        inner = {
            name: unflatten(one, parts, key, getattr(like, name, None), f"{prefix}{name}.")
            if one
            else parts[prefix + name]
            for name, one in form.inner.items()
        }
        context = decode(form.context, key, refuse, names_classes=True)
        tensor = cls.__tensor_unflatten__(inner, context, torch.Size(form.shape), form.strides)
        if tuple(tensor.shape) != form.shape:
            raise ValueError(f"it has the shape {tuple(tensor.shape)} for {form.shape}")
    except (CheckpointError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise StateMismatchError(
            f"{key} is a {form.type} that could not be rebuilt: {error!r}. Restore it with the code that saved it."
        ) from error
    return tensor


def set_part(local: Any, name: str, part: torch.Tensor | None) -> None:
    *path, last = name.split(".")
    for step in path:
        local = getattr(local, step)
    setattr(local, last, part)


def take_attributes(local: Any, other: Any, form: Form) -> None:
    """Give `local` the context of `other`, which was built from the same inner tensors."""
    kept = {name: getattr(local, name) for name in form.inner}
    slots = [name for cls in type(other).__mro__ for name in getattr(cls, "__slots__", ()) if hasattr(other, name)]
    for name in (*vars(other), *(name for name in slots if not name.startswith("__"))):
        if name not in kept:
            setattr(local, name, getattr(other, name))
    for name, one in form.inner.items():
        if one:
            take_attributes(kept[name], getattr(other, name), one)
