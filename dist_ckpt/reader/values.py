"""Reading tensors, values and state dicts. The rest of the reader imports this late, as it needs torch."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dist_ckpt.errors import StateMismatchError
from dist_ckpt.events import log
from dist_ckpt.format.keys import DCP_INDEX, dict_path, split_key
from dist_ckpt.format.subclass import resized
from dist_ckpt.format.tree import Tree, tag_of, tensor_nodes
from dist_ckpt.reader.index import Item
from dist_ckpt.reader.merged import MergedCheckpoint
from dist_ckpt.sources import contents, subclasses
from dist_ckpt.state.decode import decode
from dist_ckpt.state.flattening import unflatten
from dist_ckpt.state.whole import WholeState, whole_tensors


def read_part(checkpoint: MergedCheckpoint, item: Item) -> Any:
    with contents.well_formed():
        keys, names = [node["key"] for node in tensor_nodes(item.tree)], set(_objects_in(item.tree))
    checkpoint.warn_of_other_copies(dict.fromkeys(keys if tag_of(item.tree) == "tensor" else [*keys, item.stored_key]))
    tensors, objects = _read_tensors(checkpoint, keys), {name: read_object(checkpoint, name) for name in names}
    return decode(item.tree, item.stored_key, lambda node: tensors[node["key"]], objects, keep_unknown=True)


def read_object(checkpoint: MergedCheckpoint, key: str) -> Any:
    """`key` may also be that of a dict that holds only objects."""
    return functools.reduce(operator.getitem, dict_path(key), _ObjectState(checkpoint, key).build())


class _ObjectState(WholeState):
    def __init__(self, checkpoint: MergedCheckpoint, key: str) -> None:
        super().__init__(checkpoint, None, [key], by_name=False)
        with contents.well_formed():
            keys = self.tensor_keys()
        checkpoint.warn_of_other_copies(dict.fromkeys([*keys, *self._trees]))
        self.tensors = _read_tensors(checkpoint, keys)

    def _object(self, key: str, built: dict[str, Any]) -> Any:
        value = super()._object(key, built)
        if self._objects[key].kind == "optimizer":
            value.pop("parameters", None)  # those that no module has, which are no part of an optimizer's state dict
        elif DCP_INDEX in self._checkpoint.contents.values:
            _mend_optimizers(value)
        return value

    def _groups(self, key: str) -> list[dict[str, Any]]:
        """`load_state_dict` matches parameters by their order alone, and does not notice another one."""
        groups = super()._groups(key)
        places = {name: place for place, name in enumerate(self._checkpoint.contents.tensors)}
        for index, group in enumerate(groups):
            pairs = itertools.pairwise(name for name in group["params"] if name in places)
            if any(places[one] > places[after] and split_key(one)[0] == split_key(after)[0] for one, after in pairs):
                log.warning(
                    "The saved %s had its parameters in another order than their module, as FSDP1's have. Build yours "
                    "in the order of saved[%r], or use Checkpointer.restore, which matches them by name.",
                    key,
                    f"{key}/param_groups/{index}/params",
                )
                break
        return groups


def _mend_optimizers(value: Any) -> None:
    """DCP turns the numbers of parameters into strings, whose state `load_state_dict` would ignore in silence."""
    if not isinstance(value, dict | list):
        return
    groups = value.get("param_groups") if isinstance(value, dict) else None
    if isinstance(value, dict) and isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
        labels = {str(label): label for group in groups for label in group.get("params", ())}
        value["state"] = {labels.get(name, name): state for name, state in value.get("state", {}).items()}
        return
    for child in value.values() if isinstance(value, dict) else value:
        _mend_optimizers(child)


def _objects_in(tree: Tree) -> Iterator[str]:
    if tag_of(tree) == "object":
        yield tree["name"]
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _objects_in(child)


def _read_tensors(checkpoint: MergedCheckpoint, keys: Iterable[str]) -> dict[str, Any]:
    inner = {key: subclasses.data_of(checkpoint, key) for key in keys}
    stored = [
        one for key, parts in inner.items() for one in ([checkpoint.tensor(key)] if parts is None else parts.values())
    ]
    read = iter(whole_tensors(checkpoint, stored))
    tensors: dict[str, Any] = {}
    problems = []
    for key, parts in inner.items():
        tensors[key] = next(read) if parts is None else {name: next(read) for name in parts}
        try:
            tensors[key] = tensors[key] if parts is None else _subclass(checkpoint, key, tensors[key])
        except StateMismatchError as error:
            problems.append(error)
    if problems:
        log.warning(
            "%d tensor(s) of a subclass are given as dicts of their inner tensors. %s", len(problems), problems[0]
        )
    return tensors


def _subclass(checkpoint: MergedCheckpoint, key: str, parts: dict[str, torch.Tensor]) -> Any:
    shards = subclasses.saved_shards(checkpoint, key, None)
    try:
        subclasses.joined_parts(checkpoint, shards)
    except subclasses.NotJoinableError as error:
        raise StateMismatchError(f"The shards of {key} cannot be joined: {error}.") from None
    form = resized(shards[0].record.form, shards[0].record.shape)
    assert form is not None
    return unflatten(form, parts, key)
