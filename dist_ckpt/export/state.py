"""A checkpoint as the nested state dict that its objects would have given, whole and on the CPU."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

import torch

from dist_ckpt.errors import CorruptCheckpointError, UsageError, some
from dist_ckpt.export.casting import cast_bytes
from dist_ckpt.export.options import ExportOptions
from dist_ckpt.format.checkpoint import Checkpoint
from dist_ckpt.format.names import is_under, split_key
from dist_ckpt.format.tree import Tree, tag_of, tensor_nodes
from dist_ckpt.run import contents
from dist_ckpt.run.audit import Meter
from dist_ckpt.run.slabs import read_slabs
from dist_ckpt.state.decode import decode
from dist_ckpt.state.tensors import CPU, memory_of, new_tensor, torch_dtype
from dist_ckpt.storage.memory import copy_bytes


class PlainState:
    """`by_name` keys optimizer state by parameter name, as DCP's `get_state_dict` does, and not by number."""

    def __init__(self, checkpoint: Checkpoint, options: ExportOptions, meter: Meter, *, by_name: bool) -> None:
        self._checkpoint, self._options, self._by_name = checkpoint, options, by_name
        self._objects = {
            k: one for k, one in checkpoint.contents.objects.items() if contents.is_chosen(k, options.only)
        }
        for name in options.only:
            if not any(is_under(key, name) for key in self._objects):
                choices = some(checkpoint.contents.objects, 20)
                raise UsageError(f"There is no object named {name!r} in {checkpoint.folder.url}. It has: {choices}.")
        self._trees = {key: checkpoint.value(key, options.rank) for key in self._own(checkpoint.value_keys())}
        self.tensors = self._read_tensors(meter)

    def build(self) -> dict[Any, Any]:
        built: dict[str, Any] = {}
        for key in sorted(self._objects, key=lambda key: -key.count("/")):  # a container after what it holds
            try:
                built[key] = self._object(key, built)
            except (KeyError, TypeError, AttributeError) as error:
                raise CorruptCheckpointError(f"The stored object {key!r} is malformed: {error!r}.") from error
        state: dict[Any, Any] = {}
        for key in self._objects:
            if not any(other != key and is_under(key, other) for other in self._objects):
                *folders, name = map(_plain_name, key.split("/"))
                place = state
                for folder in folders:
                    place = place.setdefault(folder, {})
                place[name] = built[key]
        return state

    def _own(self, keys: list[str]) -> list[str]:
        return [key for key in keys if contents.owner_of(self._checkpoint, key) in self._objects]

    def _read_tensors(self, meter: Meter) -> dict[str, torch.Tensor]:
        checkpoint, options = self._checkpoint, self._options
        modules = [key for key, entry in self._objects.items() if entry.kind == "module"]
        entries = [key for module in modules for key in contents.module_entries(checkpoint, module).values()]
        weights = [key for key in entries if key not in self._trees]
        weights += [self._trees[key]["key"] for key in entries if tag_of(self._trees.get(key)) == "tensor"]
        keys = dict.fromkeys([*weights, *(node["key"] for node in tensor_nodes(list(self._trees.values())))])
        options.check_rank(checkpoint, [*keys, *self._trees])
        stored, cast = [checkpoint.tensor(key, options.rank) for key in keys], set(weights)
        dtypes = [options.dtype_for(one.dtype) if one.key in cast else one.dtype for one in stored]
        tensors = [new_tensor(one.shape, torch_dtype(dtype), CPU) for one, dtype in zip(stored, dtypes, strict=True)]
        unfilled = [memory_of(tensor) for tensor in tensors]
        with meter("Reading", sum(one.size for one in stored)) as progress:
            for index, one, data in read_slabs(checkpoint, stored):
                part = data.data if dtypes[index] == one.dtype else cast_bytes(data, one, dtypes[index])
                copy_bytes(unfilled[index][: len(part)], part)
                unfilled[index] = unfilled[index][len(part) :]
                progress(len(data))
        return dict(zip(keys, tensors, strict=True))

    def _decode(self, key: str, tree: Tree, objects: dict[str, Any] | None = None) -> Any:
        return decode(tree, key, lambda node: self.tensors[node["key"]], objects, keep_unknown=True)

    def _object(self, key: str, built: dict[str, Any]) -> Any:
        kind = self._objects[key].kind
        if kind == "module":
            return {
                name: self._decode(entry, self._trees[entry]) if entry in self._trees else self.tensors[entry]
                for name, entry in contents.module_entries(self._checkpoint, key).items()
            }
        if kind == "optimizer":
            return self._optimizer(key)
        value = self._decode(key, self._trees[key], built)
        if kind == "generator" and isinstance(value, bytes):  # as torch.Generator.set_state takes it
            return torch.frombuffer(bytearray(value), dtype=torch.uint8)
        return value

    def _optimizer(self, key: str) -> dict[str, Any]:
        groups = self._groups(key)
        names = list(dict.fromkeys(name for group in groups for name in group["params"]))
        labels = dict(zip(names, _parameter_names(names) if self._by_name else range(len(names)), strict=True))
        rest = self._decode(key, self._trees[key])
        packed = {**rest["other"], "state": dict(rest["state"])}
        for name, label in labels.items():
            state_key, stray_key = f"{key}/state/{name}", f"{key}/params/{name}"
            state = self._decode(state_key, self._trees[state_key]["state"])
            if state is not None:
                packed["state"][label] = state
            if stray_key in self._trees:  # a parameter that no other object holds
                packed.setdefault("parameters", {})[label] = self._decode(stray_key, self._trees[stray_key])
        packed["param_groups"] = [{**group, "params": [labels[name] for name in group["params"]]} for group in groups]
        return packed

    def _groups(self, key: str) -> list[dict[str, Any]]:
        """Pipeline stages each saved a part of a group. Parts with the same place and options are joined."""
        records = [self._decode(name, tree) for name, tree in self._trees.items() if name.startswith(f"{key}/groups/")]
        groups: dict[tuple[int, str], dict[str, Any]] = {}
        for record in sorted(records, key=lambda record: record["index"]):
            group = groups.setdefault((record["index"], repr(record["options"])), {**record["options"], "params": []})
            known = set(group["params"])
            group["params"] += [name for name in record["params"] if name not in known]
        return list(groups.values())


def _plain_name(part: str) -> str | int:
    """A key's part as the dict key that it came from."""
    return int(part[2:]) if part.startswith("%#") and part[2:].isdecimal() else unquote(part)


def _parameter_names(keys: list[str]) -> list[str]:
    """Names within the module if the parameters are all of one, and with their objects' names in front if not."""
    if len({split_key(key)[0] for key in keys}) == 1:
        return [split_key(key)[1] for key in keys]
    return [".".join(map(unquote, key.split("/"))) for key in keys]
