"""The weights that another tool saved, under the names of a live module."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable
from typing import Any

import torch

from dist_ckpt.errors import StateMismatchError, UsageError
from dist_ckpt.format.keys import join_key, split_key
from dist_ckpt.sources.foreign.catalog import FileTensor
from dist_ckpt.sources.foreign.checkpoint import ForeignCheckpoint
from dist_ckpt.sources.renaming import NewNames, Renaming, require_distinct
from dist_ckpt.state.foreign.values import ForeignEncoder
from dist_ckpt.state.module import ModuleAdapter

_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PARALLEL = "module."


class ForeignModule:
    """One module's entries in the source, and the names that they get."""

    def __init__(self, adapter: ModuleAdapter, saved: dict[Any, Any], renaming: Renaming) -> None:
        if not all(isinstance(name, str) for name in saved):
            raise StateMismatchError(f"The checkpoint's entry for {adapter.key} is not the state_dict of a module.")
        self.adapter, self.key, self._renaming = adapter, adapter.key, renaming
        self._live = {split_key(key)[1]: tensor for key, tensor in adapter.named_tensors()}
        self.names = require_distinct(self.key, self.new_names(saved))
        self.entries = {new: saved[old] for old, new in self.names.items() if new is not None}
        self.is_renamed = renaming.renames
        for names in self._tied_names():
            if kept := [name for name in names if isinstance(self.entries.get(name), FileTensor)]:
                left_out = (name for name in names if name not in self.entries and not renaming.skips(name))
                self.entries |= dict.fromkeys(list(left_out), self.entries[kept[0]])

    def new_names(self, names: Collection[str]) -> NewNames:
        """What DDP and torch.compile add to names is taken off, before or after `rename`: whichever fits better."""
        renaming, plain = self._renaming, {name: _WRAPPERS.sub("", name) for name in names}
        ways = [plain, {name: name for name in names}]
        if all(name.startswith(_PARALLEL) for name in plain.values()):
            ways.insert(0, {old: name.removeprefix(_PARALLEL) for old, name in plain.items()})
        results, errors = [], []
        for way in (way for number, way in enumerate(ways) if way not in ways[:number]):
            try:
                found = {old: renaming.new_name(name) for old, name in way.items()}
            except UsageError as error:
                errors.append(error)
            else:
                results.append({old: new and _WRAPPERS.sub("", new) for old, new in found.items()})
        if not results:
            raise errors[0]
        return max(results, key=lambda found: sum(name in self._live for name in found.values()))

    def add_to(self, checkpoint: ForeignCheckpoint) -> None:
        encoder = ForeignEncoder(checkpoint)
        for name, value in self.entries.items():
            key = join_key(self.key, name)
            tree = encoder.encode(value, key)
            if not (isinstance(value, FileTensor) and tree["key"] == key):
                checkpoint.contents.values[key] = tree

    def skips(self, name: str) -> bool:
        return self._renaming.skips(name)

    def keeps_order(self) -> bool:
        """Whether the entries that both sides have come in the same order."""
        saved = [name for name in self.names.values() if name in self._live]
        tied = {name for names in self._tied_names() for name in names}
        common = set(saved) - tied
        return [name for name in saved if name in common] == [name for name in self._live if name in common]

    def _tied_names(self) -> list[list[str]]:
        names: dict[Hashable, list[str]] = {}
        for name, tensor in self._live.items():
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.numel() and tensor.data_ptr()
            same = (
                (tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride())
                if is_plain
                else id(tensor)
            )
            names.setdefault(same, []).append(name)
        return [group for group in names.values() if len(group) > 1]
