"""Reading a pickle as data. Nothing that it names is imported or called.

The unpickler only records each call that the pickle asks for. A second pass makes values of the calls that it knows.
`torch.load(weights_only=True)` is not used, because `add_safe_globals` in any library widens what that will run.
"""

from __future__ import annotations

import argparse
import datetime
import functools
import io
import pathlib
import pickle
import pickletools
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.dtypes import ITEM_SIZES
from dist_ckpt.format.layout import Box
from dist_ckpt.format.tree import MAX_VALUE_DEPTH, TAG
from dist_ckpt.sources.foreign.catalog import Encoded, FileTensor, Part, Size, checked_shape, span
from dist_ckpt.sources.foreign.window import Window

_STORAGE_TYPES = {
    f"torch.{kind}Storage": dtype
    for kind, dtype in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Bool": "bool",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
        "storage.Untyped": "uint8",
    }.items()
}
_FACTORIES = {f"builtins.{cls.__name__}": cls for cls in (int, float, str, bool, list, dict, set, tuple)}
_OTHER_SPELLINGS = {
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
}
_DCP_CLASSES = {
    f"torch.distributed.checkpoint.{name}"
    for name in (
        *("metadata.Metadata", "metadata.MetadataIndex", "metadata.StorageMeta", "metadata.TensorProperties"),
        *("metadata.TensorStorageMetadata", "metadata.BytesStorageMetadata", "metadata.ChunkStorageMetadata"),
        *("metadata._MEM_FORMAT_ENCODING", "filesystem._StorageInfo"),
    )
} | {f"torch.distributed._shard.sharded_tensor.metadata.{name}" for name in ("TensorProperties", "MEM_FORMAT_ENCODING")}


class Storage(NamedTuple):
    key: str
    dtype: str
    size: int  # in bytes


class Place(NamedTuple):
    """Where a storage's bytes are."""

    file: str
    offset: int
    size: int


class Record:
    """An object of one of DCP's classes."""

    def __init__(self, name: str, state: Any) -> None:
        self.name, self.state = name.rpartition(".")[2], state


class _Call:
    """Each allowed name has a subclass, which stands for it. An instance is a call of it that was not made."""

    name: str
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]

    def __new__(cls, *arguments: Any) -> _Call:
        call = super().__new__(cls)
        call.arguments, call.state, call.items = arguments, None, []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


@functools.cache
def _stand_in(name: str) -> type[_Call]:
    return type("Call", (_Call,), {"name": name})


class Pickle(pickle.Unpickler):
    """Takes one pickle from a stream. `url` names it in errors."""

    def __init__(self, stream: Window | io.BytesIO, url: str, *, is_dcp_metadata: bool = False) -> None:
        data = _scan(stream)
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._url, self._records = url, _DCP_CLASSES if is_dcp_metadata else set()
        self._budget = 100_000 + 8 * len(data)  # a small pickle can refer to one list a billion times
        self.storages: dict[str, Storage] = {}
        self._places: Mapping[str, Place] = {}
        self._loaded = self.load()

    def find_class(self, module: str, name: str) -> Any:
        full = f"{_OTHER_SPELLINGS.get(module, module)}.{name}".replace("builtins.long", "builtins.int")
        if full in _MAKERS or full in _CONSTANTS or full in self._records or full in _TENSOR_MAKERS:
            return _stand_in(full)
        raise UnsupportedStateError(
            f"{self._url} refers to {full[:200]!r}, which could run code or is not a dense tensor, so it is not "
            "loaded. If you trust the file, load it yourself and save only its tensors and plain values."
        )

    def persistent_load(self, saved_id: Any) -> Storage:
        kind, storage_type, key, _, count, *view = saved_id
        if kind != "storage" or type(key) is not str or type(count) is not int or count < 0 or any(view):
            raise ValueError("a tensor has no ordinary storage")
        dtype = _STORAGE_TYPES[storage_type.name]
        storage = Storage(key, dtype, count * ITEM_SIZES[dtype])
        self.storages.setdefault(key, storage)
        return storage

    def value(self, places: Mapping[str, Place] | None = None) -> Any:
        """`places` has an entry for each of `storages`."""
        self._places = places or {}
        return self._plain(self._loaded, 0)

    def _plain(self, value: Any, depth: int) -> Any:
        cls = type(value)
        self._budget -= 1 + (len(value) // 16 if cls in (str, bytes, bytearray) else 0)
        if self._budget < 0 or depth > 3 * MAX_VALUE_DEPTH:
            raise ValueError("its values contain themselves, or are nested or repeated beyond reason")
        if value is None or cls in (bool, int, float, str, bytes, bytearray, Storage):
            return value
        if cls in (list, tuple, set, frozenset):
            return cls([self._plain(item, depth + 1) for item in value])
        if cls is dict:
            return {self._plain(key, depth + 1): self._plain(item, depth + 1) for key, item in value.items()}
        if not isinstance(value, _Call):
            return _CONSTANTS.get(value.name, value.name)
        arguments, state, items = (self._plain(one, depth + 1) for one in (value.arguments, value.state, value.items))
        if value.name in self._records:
            return Record(value.name, state)
        if value.name in _TENSOR_MAKERS:
            return self._tensor(value.name, arguments)
        return _MAKERS[value.name](arguments, state, items)

    def _tensor(self, maker: str, arguments: tuple[Any, ...]) -> FileTensor:
        if maker.endswith("from_type_v2"):  # a tensor with attributes of its own
            return self._tensor(arguments[0], arguments[2])
        if "parameter" in maker and isinstance(arguments[0], FileTensor):
            return arguments[0]
        storage, first, shape, strides, *rest = arguments
        dtype = rest.pop(2).tree["name"] if maker.endswith("v3") else storage.dtype
        if len(rest) > 2 and rest[2] and any(rest[2].values()):
            raise UnsupportedStateError(f"{self._url} has a lazily conjugated tensor. Save it after resolve_conj().")
        shape, place, width = checked_shape(shape), self._places[storage.key], ITEM_SIZES[dtype]
        if not all(type(number) is int and number >= 0 for number in (first, *strides)):
            raise ValueError("a tensor has a negative offset or stride")
        if 0 in shape:
            return FileTensor(dtype, shape, ())
        if (first + span(shape, strides)) * width > place.size:
            raise ValueError(f"a tensor of shape {shape} reaches past its {place.size} stored bytes")
        strides = tuple(stride if length > 1 else 0 for stride, length in zip(strides, shape, strict=True))
        return FileTensor(dtype, shape, (Part(Box.whole(shape), place.file, place.offset + first * width, strides),))


def _scan(stream: Window | io.BytesIO) -> bytes:
    """The next pickle. The unpickler would believe its sizes, and look up extensions without `find_class`."""
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):  # type: ignore[arg-type]
        name = opcode.name
        if name.startswith("EXT") or (name.endswith("PUT") and argument > count):  # type: ignore[operator]
            raise ValueError(f"its pickle has a bad {name}")
    size = stream.tell() - start
    stream.seek(start)
    return stream.read(size)


def _of(kind: type | tuple[type, ...], value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"its pickle has a {type(value).__name__} in the wrong place")
    return value


def _numpy_dtype(arguments: Any, state: Any, items: Any) -> Any:
    if not re.fullmatch(r"[<>|=][biufc]\d{1,2}", text := state[1] + arguments[0]):
        raise ValueError("it has a NumPy value that is not made of numbers")
    return np.dtype(text)


def _numpy_array(arguments: Any, state: Any, items: Any) -> Any:
    _, shape, dtype, is_fortran, data = state
    return np.frombuffer(data, _of(np.dtype, dtype)).reshape(shape, order="F" if is_fortran else "C")


def _device(arguments: Any, state: Any, items: Any) -> Encoded:
    return Encoded(
        {TAG: "device", "type": _of(str, arguments[0]), "index": _of(int, arguments[1]) if arguments[1:] else None}
    )


# Each takes the call's arguments, the state that it was given, and the items that were put into it.
_MAKERS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "collections.OrderedDict": lambda arguments, _, items: OrderedDict([*(arguments[0] if arguments else ()), *items]),
    "collections.Counter": lambda arguments, *_: Counter(_of(dict, arguments[0])),
    "collections.defaultdict": lambda arguments, _, items: defaultdict(
        _FACTORIES[arguments[0]] if arguments else None, items
    ),
    "collections.deque": lambda arguments, _, items: deque(
        [*(arguments[0] if arguments else ()), *items], *arguments[1:]
    ),
    "builtins.set": lambda arguments, *_: set(*arguments),
    "builtins.frozenset": lambda arguments, *_: frozenset(*arguments),
    "builtins.complex": lambda arguments, *_: complex(*arguments),
    "builtins.bytes": lambda arguments, *_: _of(bytes, arguments[0]) if arguments else b"",
    "builtins.bytearray": lambda arguments, *_: bytearray(_of(bytes, arguments[0]) if arguments else b""),
    "_codecs.encode": lambda arguments, *_: _of(str, arguments[0]).encode("latin1"),
    "_io.BytesIO": lambda _, state, __: io.BytesIO(state[0]),
    "argparse.Namespace": lambda _, state, __: argparse.Namespace(**(state or {})),
    "datetime.timedelta": lambda arguments, *_: datetime.timedelta(*arguments),
    "pathlib.PosixPath": lambda arguments, *_: pathlib.Path(*arguments),
    "numpy.dtype": _numpy_dtype,
    "numpy._core.multiarray.scalar": lambda arguments, *_: np.frombuffer(arguments[1], _of(np.dtype, arguments[0]))[0],
    "numpy._core.multiarray._reconstruct": _numpy_array,
    "torch.Size": lambda arguments, *_: Size(_of(int, length) for length in arguments[0]),
    "torch.device": _device,
    "torch.serialization._get_layout": lambda arguments, *_: _of(str, arguments[0]),
}
_CONSTANTS: dict[str, Any] = {
    **{name: name for name in (*_STORAGE_TYPES, *_FACTORIES, "numpy.ndarray", "torch.Tensor")},
    **{f"torch.{name}": Encoded({TAG: "dtype", "name": name}) for name in ITEM_SIZES},
}
_TENSOR_MAKERS = {
    *(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")),
    *(f"torch._utils._rebuild_parameter{kind}" for kind in ("", "_with_state")),
    "torch._tensor._rebuild_from_type_v2",
}
