"""Modules, whatever wraps them."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from xxhash import xxh3_64_intdigest

from dist_ckpt.errors import StateMismatchError
from dist_ckpt.format.keys import join_key, split_key
from dist_ckpt.format.tree import tag_of
from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state import hooks
from dist_ckpt.state.adapter import Adapter, dense_tensors
from dist_ckpt.state.capture import Capture, Role, tensor_node
from dist_ckpt.state.fsdp1 import FlatModel, units_of
from dist_ckpt.state.module_names import ModuleNames, Place
from dist_ckpt.state.report import Coverage
from dist_ckpt.state.sharded_tensor import from_stand_in, to_stand_in
from dist_ckpt.state.source import Planned, Source, built
from dist_ckpt.state.stand_in import StandIn
from dist_ckpt.state.tensors import CPU, is_dense, is_lazy, torch_dtype
from dist_ckpt.state.unsaved_buffers import UnsavedBuffers


class ModuleAdapter(Adapter):
    """Each entry of the state dict has its own key, so that pipeline stages add up to one model."""

    kind = "module"
    order = 0

    def __init__(self, key: str, obj: nn.Module) -> None:
        super().__init__(key, obj)
        self._names = ModuleNames(obj)
        self._unsaved = UnsavedBuffers(key, obj)
        self._replaced: dict[str, Planned] = {}  # the entries that are not restored in place
        self._for_hooks: list[str] = []  # those of them that the module's load hooks must make room for

    @property
    def is_flat(self) -> bool:
        """Whether it uses FSDP1."""
        return bool(units_of(self.obj))

    @functools.cached_property
    def flat_model(self) -> FlatModel:
        return FlatModel(self.key, self.obj)

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        with self.flat_model.unflattened():
            # This also makes FSDP2 put its sharded parameters back after a forward pass with no backward.
            state = hooks.state_of(self.obj)
        self.flat_model.uncast_buffers(state)
        for name, value in state.items():
            state[name] = to_stand_in(value, f"{self.key}/{name}")
        return state

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        return {name: join_key(self.key, self._names.locate(name).plain_name) for name in self._state}

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((self._keys[name], value) for name, value in self._state.items() if is_dense(value))

    def capture(self, out: Capture) -> None:
        for name, value in self._state.items():
            key = self._keys[name]
            if not is_dense(value):
                out.add_value(key, value)
                continue
            # Two buffers may be one tensor on some ranks only, so each is stored in its own right.
            is_parameter = isinstance(value, nn.Parameter)
            first = out.add_tensor(key, value, Role.SHARED if is_parameter else Role.LOOSE, may_alias=is_parameter)
            if first != key:
                out.add_tree(key, tensor_node(first, value))
        self._unsaved.capture(out)

    def plan(self, source: Source) -> None:
        loaded: dict[str, StoredTensor | None] = {}
        globs = source.renaming.globs
        skipped = {name for name, key in self._keys.items() if globs and source.renaming.skips(split_key(key)[1])}
        skipped_tensors = {id(self._state[name]) for name in skipped if is_dense(self._state[name])}
        source.report.is_altered |= bool(skipped)
        for name, live in self._state.items():
            key = self._keys[name]
            stored_key = key if source.has_tensor(key) else None
            if source.has_value(key):
                tree = source.tree(key)
                if not (is_dense(live) and tag_of(tree) == "tensor"):
                    self._replaced[name], loaded[name] = self._plan_other(source, name, tree), None
                    continue
                stored_key = stored_key or tree["key"]  # it has both if it was tied on some pipeline stages only
            if stored_key is None:
                if name not in skipped and id(live) not in skipped_tensors:
                    source.report.note_missing(key)
                continue
            stored = loaded[name] = source.stored(stored_key)
            if is_dense(live) and not _takes_any_shape(name, live, stored.shape):
                if self._is_for_hooks(source, name, live, stored):
                    self._for_hooks.append(name)
                    self._replaced[name] = source.new({}, stored, live)
                elif source.may_grow(stored, live):
                    source.overwrite_corner(key, stored, live)
                else:
                    source.overwrite(key, stored, live)
            elif is_lazy(live):
                source.may_cast(key, torch_dtype(stored.dtype), live.dtype)
                self._replaced[name] = source.new({}, stored)
            elif is_dense(live) or name.endswith("_extra_state"):
                self._replaced[name] = source.new({}, stored, live if is_dense(live) else None)
            else:
                source.report.refuse(f"{key} is a dense tensor in the checkpoint but not here.")
        self._plan_created(source)
        self._context = self._plan_context(source) if self._for_hooks else {}
        self._unsaved.compare(source)
        source.report.coverage[self.key] = self._coverage(source, loaded)

    def build(self, source: Source) -> None:
        self._value = {}
        for name, key in self._keys.items():
            source.check_ties([key])
            if name in self._replaced:
                self._value[name] = built(self._replaced[name])
        if self._for_hooks:
            self._check_hooks(source)

    def apply(self) -> None:
        state = copy.copy(self._state)
        for name, value in self._value.items():
            live: Any = None if name in self._for_hooks else state[name]
            if is_dense(live) and is_dense(value) and not name.endswith("_extra_state") and not is_lazy(live):
                live.data = value.to(live.device)
            state[name] = value
        self._shield_buffers(state)
        for name, value in state.items():
            state[name] = from_stand_in(value)
        # The tensors are in place already. This runs the module's hooks, and hands over all that is not a tensor.
        with self.flat_model.unflattened():
            hooks.load_into(self.obj, state)
        self.flat_model.drop_gathered()
        for parameter in self.obj.parameters():
            if parameter.grad is not None:
                parameter.grad = None
        self._unsaved.warn()

    def plan_for_rule(self, source: Source) -> Planned:
        return {
            name: source.value(key) if source.has_value(key) else source.new({}, source.stored(key))
            for name, key in self._keys.items()
            if source.has_value(key) or source.has_tensor(key)
        }

    def _coverage(self, source: Source, loaded: dict[str, StoredTensor | None]) -> Coverage:
        sizes = {name: one.numel() if is_dense(one) and not is_lazy(one) else 0 for name, one in self._state.items()}
        grown = {name: math.prod(one.shape) for name, one in loaded.items() if one and one.key in source.grown}
        created = self._keys.keys() - sizes.keys()
        return Coverage(
            names=xxh3_64_intdigest(ascii(list(self._keys.values())).encode()),
            tensors=len(self._keys),
            loaded=len(loaded) + len(created),
            grown=len(grown),
            elements=sum(sizes.values()),
            loaded_elements=sum(grown.get(name, sizes[name]) for name in loaded),
        )

    def _plan_other(self, source: Source, name: str, tree: Any) -> Planned:
        key, live = self._keys[name], self._state[name]
        is_sparse = isinstance(live, torch.Tensor) and not is_dense(live)
        fits = is_sparse and tag_of(tree) == "sparse" and tree.get("shape") == list(live.shape)
        if isinstance(live, torch.Tensor) and not name.endswith("_extra_state") and not fits:
            source.report.refuse(f"{key} has another shape or layout in the checkpoint than here.")
        like = dense_tensors(live, key)
        return source.subtree(key, tree, lambda node, stored: source.new(node, stored, like.get(stored.key)))

    def _plan_created(self, source: Source) -> None:
        """Stored tensors that have no place here yet, and that a load hook turns out to make one for."""
        if not any(map(hooks.has_load_hook, self.obj.modules())):
            return
        known, candidates = set(self._keys.values()), {}
        for key in source.checkpoint.tensor_keys():
            if key in known or split_key(key)[0] != self.key or not source.has_tensor(key):
                continue
            holders = source.checkpoint.tensor_sources(key)
            place = self._names.locate(split_key(key)[1], is_plain=True)
            is_mine = holders is None or source.saved_rank is None or holders[source.saved_rank] >= 0
            if is_mine and any(map(hooks.has_load_hook, place.path)):
                candidates[place.name] = key, place, source.checkpoint.tensor(key, source.saved_rank)
        blanks = {
            name: torch.zeros((), dtype=torch_dtype(stored.dtype), device=_device_of(place)).expand(stored.shape)
            for name, (_, place, stored) in candidates.items()
            if stored.size <= source.checkpoint.summary.bytes
        }
        resized = {name: torch.zeros_like(self._replaced[name]) for name in self._for_hooks}  # type: ignore[arg-type]
        try:
            after = self._rehearse({**resized, **blanks}) if blanks else {}
        except Exception:  # the hook may need the real values, which `build` has
            after = {name: None for name, (_, place, _) in candidates.items() if _is_unset_buffer(place)}
        for name in (name for name in blanks if name in after):
            key, place, _ = candidates[name]
            self._keys[name] = key
            self._for_hooks.append(name)
            self._replaced[name] = source.new({}, source.stored(key), torch.empty(0, device=_device_of(place)))

    def _plan_context(self, source: Source) -> dict[str, torch.Tensor]:
        """Copies of the small stored buffers, as a hook may take one buffer's size from the value of another."""
        context = {}
        for name, live in self._state.items():
            is_small = type(live) is torch.Tensor and is_dense(live) and live.nbytes <= hooks.SMALL_BYTES
            if is_small and name not in self._replaced and source.has_tensor(self._keys[name]):
                context[name] = source.new({}, source.stored(self._keys[name]), live)
        return context

    def _check_hooks(self, source: Source) -> None:
        """The hooks must give each buffer that was left to them its stored shape and dtype."""
        arriving = {name: self._value[name] for name in self._for_hooks}
        others = {name: value for name, value in self._value.items() if not isinstance(value, torch.Tensor)}
        try:
            after = self._rehearse({**self._context, **others, **arriving})
        except Exception as error:
            differences = " ".join(self._difference(name, self._state.get(name)) for name in self._for_hooks[:6])
            raise StateMismatchError(f"{differences} The module's load hooks do not mend that: {error!r}.") from error
        for name, saved in arriving.items():
            made = after.get(name)
            if made is None or made.shape != saved.shape or (made.dtype != saved.dtype and not source.allow_cast):
                raise StateMismatchError(self._difference(name, made))
            source.may_cast(self._keys[name], saved.dtype, made.dtype)

    def _difference(self, name: str, live: torch.Tensor | None) -> str:
        key, saved = self._keys[name], self._value[name]
        if live is None:
            return f"The checkpoint also has {key}."
        if live.shape != saved.shape:
            return f"{key} has shape {tuple(saved.shape)} in the checkpoint and {tuple(live.shape)} here."
        return f"{key} is {saved.dtype} in the checkpoint and {live.dtype} here; see allow_cast=True."

    def _rehearse(self, arriving: dict[str, Any]) -> dict[str, Any]:
        with self.flat_model.unflattened():
            return hooks.rehearse(self.obj, self._state, arriving)

    def _is_for_hooks(self, source: Source, name: str, live: torch.Tensor, stored: StoredTensor) -> bool:
        """Whether it is a buffer that does not fit, and that a load hook has a say in."""
        fits = live.shape == stored.shape and (live.dtype == torch_dtype(stored.dtype) or source.allow_cast)
        return not fits and _is_buffer(live) and any(map(hooks.has_load_hook, self._names.locate(name).path))

    def _shield_buffers(self, state: dict[str, Any]) -> None:
        """A hook that clears or replaces a buffer's data must not do that to the values that it is about to load."""
        hooked = {id(module) for module in self.obj.modules() if hooks.has_load_hook(module)}
        for name, value in state.items() if hooked else ():
            if type(value) is torch.Tensor and is_dense(value) and value.is_contiguous():
                place = self._names.locate(name)
                if not hooked.isdisjoint(map(id, place.path)):
                    state[name] = value.clone() if id(place.owner) in hooked else value.detach()


def _takes_any_shape(name: str, live: torch.Tensor, shape: tuple[int, ...]) -> bool:
    """Lazy parameters, extra state, and buffers that get their size from the data."""
    if is_lazy(live) or name.endswith("_extra_state"):
        return True
    if live.shape == shape or not _is_buffer(live):
        return False
    return not live.numel() or 0 in shape or (live.shape, shape) == ((), (1,))  # torch takes the last too


def _is_buffer(tensor: torch.Tensor) -> bool:
    return not (isinstance(tensor, nn.Parameter | StandIn) or is_lazy(tensor) or tensor.is_meta)


def _is_unset_buffer(place: Place) -> bool:
    return place.owner is not None and place.owner._buffers.get(place.name.rpartition(".")[2], False) is None


def _device_of(place: Place) -> torch.device:
    """Where the nearest tensor is."""
    tensors = (one for module in reversed(place.path) for one in itertools.chain(module.buffers(), module.parameters()))
    return next((tensor.device for tensor in tensors if not tensor.is_meta), CPU)
