"""The tagged tree back to Python values. Nothing in a tree can name code to run."""

from __future__ import annotations

import base64
import datetime
import io
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from dist_ckpt.errors import CheckpointError, CorruptCheckpointError, StateMismatchError
from dist_ckpt.format.tree import TAG, Tree, decode_float
from dist_ckpt.state import registry
from dist_ckpt.state.encode import FACTORIES, MAPPINGS, NAMESPACES, SEQUENCES, SPARSE_PARTS, TEXTUAL
from dist_ckpt.state.tensors import accelerator, memory_of, torch_dtype


def decode(
    tree: Tree,
    key: str,
    tensor: Callable[[Tree], torch.Tensor],
    objects: Mapping[str, object] | None = None,
    *,
    keep_unknown: bool = False,
    names_classes: bool = False,
) -> Any:
    """With `keep_unknown`, an unregistered type is returned as the plain values it was stored as."""
    try:
        return _Decoder(key, tensor, objects or {}, keep_unknown, names_classes).decode(tree)
    except (CheckpointError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CorruptCheckpointError(f"The stored value {key!r} is malformed: {error!r}.") from error


class _Decoder:
    def __init__(
        self,
        key: str,
        tensor: Callable[[Tree], torch.Tensor],
        objects: Mapping[str, object],
        keep_unknown: bool,
        names_classes: bool,
    ) -> None:
        self._names_classes = names_classes
        self._key, self._tensor, self._objects, self._keep_unknown = key, tensor, objects, keep_unknown

    def decode(self, node: Tree) -> Any:
        if isinstance(node, list):
            return [self.decode(child) for child in node]
        if not isinstance(node, dict):
            return node
        if TAG not in node:
            return {name: self.decode(child) for name, child in node.items()}
        tag = node[TAG]
        if tag in SEQUENCES:
            return SEQUENCES[tag](self._items(node))
        if tag in MAPPINGS:
            return self._mapping(tag, node)
        if tag in NAMESPACES:
            return NAMESPACES[tag](**self.decode(node["value"]))
        if tag in TEXTUAL:
            if tag == "fraction" and not re.fullmatch(r"-?\d+(/\d+)?", node["text"]):  # "1e999999999" takes hours
                raise ValueError("not a fraction")
            value = TEXTUAL[tag][2](self.decode(node["text"]))
            return value.replace(fold=1) if "fold" in node else value
        return self._leaf(tag, node)

    def _items(self, node: Tree) -> list[Any]:
        if not isinstance(node["items"], list):  # a range in its place could stand for any number of items
            raise ValueError("the items are not a list")
        return [self.decode(child) for child in node["items"]]

    def _leaf(self, tag: str, node: Tree) -> Any:
        match tag:
            case "tensor":
                return self._tensor(node)
            case "float":
                return decode_float(node)
            case "int":
                return int(node["hex"], 16)
            case "str":
                return self._blob(node["data"]).decode(errors="surrogatepass")
            case "bytes":
                return bytes(self._blob(node["data"]))
            case "bytearray":
                return self._blob(node["data"])
            case "bytes_io":
                stream = io.BytesIO(self._blob(node["data"]))
                stream.seek(node["position"])
                return stream
            case "record" if self._names_classes:
                return self._record(node["module"], node["type"], self.decode(node["value"]))
            case "complex":
                return complex(*self._items(node))
            case "range":
                return range(*self._items(node))
            case "timedelta":
                return datetime.timedelta(*node["items"])
            case "deque":
                return deque(self._items(node), node["maxlen"])
            case "dtype":
                return torch_dtype(node["name"])
            case "device":
                saved = torch.device(node["type"], node["index"])
                return accelerator() if saved.index is not None and saved.type == accelerator().type != "cpu" else saved
            case "sparse":
                return self._sparse(node)
            case "numpy" | "numpy_dtype":
                return self._numpy(node)
            case "user":
                return self._user(node["type"], self.decode(node["value"]))
            case "object":
                if node["name"] not in self._objects and not self._keep_unknown:
                    raise StateMismatchError(f"The checkpoint has the object {node['name']!r}; the state lacks it.")
                return self._objects.get(node["name"])
        raise ValueError(f"unknown tag {tag!r}")

    def _mapping(self, tag: str, node: Tree) -> Any:
        items = {self.decode(name): self.decode(child) for name, child in node["items"]}
        if tag == "defaultdict":
            return defaultdict(FACTORIES[node["factory"]] if "factory" in node else None, items)
        mapping = Counter(items) if tag == "counter" else MAPPINGS[tag](items)
        if "metadata" in node:
            mapping._metadata = self.decode(node["metadata"])  # type: ignore[union-attr]
        return mapping

    def _blob(self, data: Tree) -> bytearray:
        if isinstance(data, str):
            return bytearray(base64.b64decode(data, validate=True))
        return bytearray(memory_of(self._tensor(data).cpu().contiguous()))

    def _sparse(self, node: Tree) -> torch.Tensor:
        if len(node["parts"]) != len(SPARSE_PARTS[node["layout"]]):
            raise ValueError("a sparse tensor lacks a part")
        parts: list[Any] = [self._tensor(part) for part in node["parts"]]
        common = {"size": node["shape"], "check_invariants": True, "requires_grad": node["requires_grad"]}
        if node["layout"] == "sparse_coo":
            return torch.sparse_coo_tensor(*parts, is_coalesced=node["coalesced"], **common)
        return torch.sparse_compressed_tensor(*parts, layout=getattr(torch, node["layout"]), **common)

    def _numpy(self, node: Tree) -> Any:
        dtype = np.lib.format.descr_to_dtype(self.decode(node["dtype"]))
        if dtype.hasobject:
            raise ValueError("a NumPy dtype with objects")
        if node[TAG] == "numpy_dtype":
            return dtype
        data = self._blob(node["data"])
        array = np.frombuffer(data, dtype) if dtype.itemsize else np.ndarray(node["shape"] or (), dtype)
        return array.reshape(())[()] if node["shape"] is None else array.reshape(node["shape"])

    def _record(self, module: str, name: str, value: Any) -> Any:
        codec = registry.record_codec(registry.imported_class(module, name))
        if codec is None:
            raise StateMismatchError(f"{self._key} holds a {name}. Import {module} before restoring.")
        return self._rebuilt(codec, value)

    def _user(self, name: str, value: Any) -> Any:
        codec = registry.BY_NAME.get(name)
        if codec is None:
            if self._keep_unknown:
                return value
            raise StateMismatchError(
                f"{self._key} holds a {name}. Declare that type with dist_ckpt.register_type before restoring."
            )
        return self._rebuilt(codec, value)

    def _rebuilt(self, codec: registry.Codec, value: Any) -> Any:
        try:
            return codec.decode(value)
        except Exception as error:
            raise StateMismatchError(
                f"{self._key} holds a {codec.name} that could not be rebuilt: {error!r}."
            ) from error
