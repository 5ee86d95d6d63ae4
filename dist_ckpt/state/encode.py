"""Python values to the tagged tree. Types are matched exactly: a subclass would come back as its base."""

from __future__ import annotations

import argparse
import base64
import datetime
import decimal
import fractions
import io
import pathlib
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from dist_ckpt.errors import UnsupportedStateError
from dist_ckpt.format.keys import child_key, is_utf8, item_key, join_key, reserved_key
from dist_ckpt.format.tree import MAX_VALUE_DEPTH, TAG, Tree, encode_float
from dist_ckpt.state import registry

_INLINE_BYTES = 16 * 1024  # more than this goes into the shard files

SEQUENCES: dict[str, type] = {"tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter, "defaultdict": defaultdict}
NAMESPACES: dict[str, type] = {"namespace": argparse.Namespace, "simple_namespace": types.SimpleNamespace}
FACTORIES: dict[str, type] = {
    cls.__name__: cls for cls in (int, float, str, bool, list, dict, set, tuple, deque, Counter, OrderedDict)
}
# Types that their own text describes in full: the class, how to write it, and how to read it.
TEXTUAL: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "path": (pathlib.PosixPath, str, pathlib.Path),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "fraction": (fractions.Fraction, str, fractions.Fraction),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
}
SPARSE_PARTS = {
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
    "sparse_coo": ("_indices", "_values"),  # the public methods refuse an uncoalesced tensor
}
_TAGS = {cls: tag for table in (SEQUENCES, MAPPINGS, NAMESPACES) for tag, cls in table.items()}
_TAGS.update((cls, tag) for tag, (cls, _, _) in TEXTUAL.items())


class Encoder:
    """`on_tensor(tensor, key)` stores a dense tensor and returns its node. `objects` are saved elsewhere.

    With `names_classes`, an enum, a named tuple or a dataclass need not be registered.
    """

    def __init__(
        self,
        on_tensor: Callable[[torch.Tensor, str], Tree],
        objects: Mapping[int, str] | None = None,
        *,
        names_classes: bool = False,
    ) -> None:
        self._on_tensor, self._names_classes = on_tensor, names_classes
        self._objects = objects or {}
        self._open: list[int] = []

    def encode(self, value: Any, key: str) -> Tree:
        cls = type(value)
        if value is None or cls is bool:
            return value
        if cls is int:
            return value if -(2**63) <= value < 2**63 else {TAG: "int", "hex": hex(value)}
        if cls is float:
            return encode_float(value)
        if cls is str:
            return value if is_utf8(value) else {TAG: "str", "data": _text(value.encode(errors="surrogatepass"))}
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and cls not in registry.BY_TYPE:
            return self._on_tensor(value, key)
        if id(value) in self._objects:
            return {TAG: "object", "name": self._objects[id(value)]}
        if id(value) in self._open:
            raise UnsupportedStateError(f"{key} contains itself. Break the cycle, or leave that part out.")
        if len(self._open) >= MAX_VALUE_DEPTH:
            raise UnsupportedStateError(f"{key} is nested more than {MAX_VALUE_DEPTH} levels deep. Flatten it.")
        self._open.append(id(value))
        try:
            return self._compound(value, key)
        finally:
            self._open.pop()

    def _compound(self, value: Any, key: str) -> Tree:
        cls = type(value)
        tag = _TAGS.get(cls)
        if codec := registry.BY_TYPE.get(cls):
            return {TAG: "user", "type": codec.name, "value": self.encode(codec.encode(value), key)}
        if cls is list:
            return self._items(value, key)
        if cls is deque:
            return {TAG: "deque", "items": self._items(value, key), "maxlen": value.maxlen}
        if tag in SEQUENCES:
            items = self._items(value, key)
            # Sorted, because a set's order differs between processes and equal ranks must look equal.
            return {TAG: tag, "items": sorted(items, key=msgspec.json.encode) if "set" in tag else items}
        if tag in MAPPINGS:
            return self._mapping(value, tag, key)
        if tag in NAMESPACES:
            return {TAG: tag, "value": self.encode(vars(value), key)}
        if tag in TEXTUAL:
            fold = {"fold": 1} if getattr(value, "fold", 0) else {}  # the second of a repeated local hour
            return {TAG: tag, "text": self.encode(TEXTUAL[tag][1](value), key), **fold}
        if cls in (bytes, bytearray):
            return {TAG: cls.__name__, "data": self._blob(value, key)}
        if cls is io.BytesIO:
            if value.closed:
                raise UnsupportedStateError(f"{key} is a BytesIO that has been closed. Leave it open.")
            return {TAG: "bytes_io", "data": self._blob(value.getvalue(), key), "position": value.tell()}
        if cls is complex:
            return {TAG: "complex", "items": [encode_float(value.real), encode_float(value.imag)]}
        if cls is range:
            return {TAG: "range", "items": self._items((value.start, value.stop, value.step), key)}
        if cls is datetime.timedelta:
            return {TAG: "timedelta", "items": [value.days, value.seconds, value.microseconds]}
        if cls is torch.dtype:
            return {TAG: "dtype", "name": str(value).removeprefix("torch.")}
        if cls is torch.device:
            return {TAG: "device", "type": value.type, "index": value.index}
        if isinstance(value, torch.Tensor) and str(value.layout).removeprefix("torch.") in SPARSE_PARTS:
            return self._sparse(value, key)
        if cls is np.ndarray or isinstance(value, np.generic | np.dtype):
            return self._numpy(value, key)
        if self._names_classes and (codec := registry.record_codec(cls)):
            fields = self.encode(codec.encode(value), key)
            return {TAG: "record", "module": cls.__module__, "type": codec.name, "value": fields}
        raise UnsupportedStateError(
            f"{key} is a {cls.__module__}.{cls.__qualname__}, which cannot be saved without pickle. Convert it to "
            "plain values, leave it out, or declare it with dist_ckpt.register_type."
        )

    def _items(self, values: Iterable[Any], key: str) -> list[Tree]:
        return [
            self.encode(value, key if type(value) in (int, float) else item_key(key, index))  # a number needs no key
            for index, value in enumerate(values)
        ]

    def _mapping(self, value: Any, tag: str, key: str) -> Tree:
        if tag == "dict" and all(type(name) is str and name != TAG and is_utf8(name) for name in value):
            return {name: self.encode(child, join_key(key, name)) for name, child in value.items()}
        if any(isinstance(name, torch.Tensor) for name in value):
            raise UnsupportedStateError(f"{key} has tensors as keys, which no restore could match. Use names.")
        pairs = [[self.encode(name, key), self.encode(child, child_key(key, name))] for name, child in value.items()]
        node: dict[str, Tree] = {TAG: tag, "items": pairs}
        if tag == "ordered_dict" and hasattr(value, "_metadata"):  # a module's state_dict keeps versions there
            node["metadata"] = self.encode(value._metadata, key)
        if tag == "defaultdict" and value.default_factory is not None:
            if value.default_factory not in FACTORIES.values():
                raise UnsupportedStateError(
                    f"{key} is a defaultdict whose factory is code. Use a dict, or a built-in type as the factory."
                )
            node["factory"] = value.default_factory.__name__
        return node

    def _blob(self, data: bytes | bytearray, key: str) -> Tree:
        if len(data) <= _INLINE_BYTES:
            return _text(data)
        return self._on_tensor(torch.frombuffer(bytearray(data), dtype=torch.uint8), reserved_key(key, "bytes"))

    def _sparse(self, tensor: torch.Tensor, key: str) -> Tree:
        layout = str(tensor.layout).removeprefix("torch.")
        parts = [self._on_tensor(getattr(tensor.detach(), n)(), reserved_key(key, n)) for n in SPARSE_PARTS[layout]]
        coalesced = layout == "sparse_coo" and tensor.is_coalesced()
        node = {TAG: "sparse", "layout": layout, "shape": list(tensor.shape), "parts": parts, "coalesced": coalesced}
        return {**node, "requires_grad": tensor.requires_grad}

    def _numpy(self, value: Any, key: str) -> Tree:
        dtype = value if isinstance(value, np.dtype) else value.dtype
        if dtype.hasobject:
            raise UnsupportedStateError(f"{key} is a NumPy value that holds Python objects. Use a list instead.")
        node = {TAG: "numpy_dtype", "dtype": self.encode(np.lib.format.dtype_to_descr(dtype), key)}
        if np.lib.format.descr_to_dtype(np.lib.format.dtype_to_descr(dtype)) != dtype:
            raise UnsupportedStateError(f"{key} has the dtype {dtype}, which NumPy cannot name. Use a torch tensor.")
        if isinstance(value, np.dtype):
            return node
        array = np.asarray(value)
        shape = list(array.shape) if isinstance(value, np.ndarray) else None
        node["dtype"] = self.encode(np.lib.format.dtype_to_descr(array.dtype), key)
        return {**node, TAG: "numpy", "shape": shape, "data": self._blob(array.tobytes(), key)}


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()
