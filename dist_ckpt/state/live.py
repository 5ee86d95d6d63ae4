"""The user's whole state: finds each object's adapter, and captures or restores them together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from dist_ckpt.errors import CheckpointError, PartialRestoreError, UnsupportedStateError, UsageError
from dist_ckpt.format.keys import GLOBAL_RNG, inner_optimizer_key, is_chosen, is_under, join_key
from dist_ckpt.state import left_out, loaders, registry, rng, stateful
from dist_ckpt.state.adapter import Adapter, children, is_stateful, leaves
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.fsdp1_optimizer import with_flat_optimizers
from dist_ckpt.state.module import ModuleAdapter
from dist_ckpt.state.optimizer import OptimizerAdapter, ParameterName, hidden_optimizers
from dist_ckpt.state.per_rank import PerRank, PerRankAdapter
from dist_ckpt.state.plain import FolderAdapter, PlainAdapter, content_of, is_plain
from dist_ckpt.state.source import Source, write_expanded


def _is_a(*types: type) -> Callable[[Any], bool]:
    return lambda obj: isinstance(obj, types)


# The first row that matches wins. Anything else must be a container.
_ADAPTERS: list[tuple[Callable[[Any], bool], Callable[[str, Any], Adapter]]] = [
    (_is_a(torch.nn.Module), ModuleAdapter),
    (_is_a(torch.optim.Optimizer), OptimizerAdapter),
    (_is_a(torch.optim.lr_scheduler.LRScheduler), stateful.SchedulerAdapter),
    (_is_a(stateful.DataPosition), stateful.DataAdapter),
    (_is_a(*rng.GENERATOR_TYPES), lambda key, obj: rng.StreamAdapter(key, rng.stream_of(obj))),
    (loaders.is_loader, loaders.adapter_of),
    (is_stateful, stateful.StatefulAdapter),
]


class LiveState:
    """Made afresh for each save and restore, as the state may have changed shape since the last."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(name, str) and name for name in state):
            raise UsageError('The state must be a dict from names to objects, such as {"model": model}.')
        found = [adapter for name, obj in state.items() for adapter in _adapters(join_key("", name), obj)]
        self.adapters = sorted(with_flat_optimizers(found), key=lambda adapter: (_inner(adapter).order, adapter.key))

    def capture(self) -> Capture:
        out = Capture()
        with rng.keep_global_rng():  # a state_dict() may draw from it
            for key, stream in rng.global_streams().items():
                rng.StreamAdapter(key, stream).capture(out)
            self._name_parameters()
            for adapter in self.adapters:
                if isinstance(_inner(adapter), FolderAdapter):
                    continue
                out.objects[adapter.key] = adapter.entry()
                try:
                    adapter.capture(out)
                except CheckpointError:
                    raise
                except Exception as error:
                    raise CheckpointError(f"Getting the state of {adapter.key} raised {error!r}.") from error
        left_out.warn_of_unsaved_state({adapter.key: adapter.obj for adapter in self.adapters})
        return out

    def stream_tokens(self, world_size: int) -> dict[str, tuple[int, int | None]]:
        """How this rank's random streams look now, and which data it shares with other ranks."""
        places = [one.obj._data_parallel_place() for one in self.adapters if isinstance(one.obj, stateful.DataPosition)]
        data = next((rank for rank, size in places if size < world_size), None)
        streams = {one.key: one.obj for one in self.adapters if isinstance(one.obj, rng.RandomStream)}
        return {key: (rng.token_of(stream), data) for key, stream in {**streams, **rng.global_streams()}.items()}

    def plan(self, source: Source, only: Collection[str] | None, with_rng: bool) -> None:
        """Check every chosen object, and ask for its data."""
        self._chosen: list[Adapter] = []
        self._global_streams: list[Adapter] = []
        self._name_parameters()
        for adapter in self.adapters:
            if isinstance(_inner(adapter), ModuleAdapter):
                for _, tensor in adapter.named_tensors():
                    source.reserve(tensor)
        for adapter in self.adapters:
            if not is_chosen(adapter.key, only):
                continue
            saved, live = source.entry(adapter.key), adapter.entry()
            if saved is None:
                if not isinstance(_inner(adapter), FolderAdapter):
                    source.report.note_missing(adapter.key)
                continue
            if (saved.kind, saved.type) != (live.kind, live.type):
                source.settle(adapter.key)
                source.report.refuse(
                    f"{adapter.key} is {saved.type or saved.kind} in the checkpoint and {live.type or live.kind} "
                    "here. Build it as it was, or leave it out with only=."
                )
                continue
            if saved.private and not live.private:
                adapter = PerRankAdapter(adapter, None)
            adapter.plan(source)
            self._chosen.append(adapter)
        if with_rng:
            stored = [key for key in source.checkpoint.value_keys() if is_under(key, GLOBAL_RNG)]
            streams = rng.global_streams(wake_accelerator=len(stored) > 3)
            self._global_streams = [rng.StreamAdapter(key, one) for key, one in streams.items() if key in stored]
            for adapter in self._global_streams:
                adapter.plan(source)

    def build(self, source: Source) -> None:
        for adapter in (*self._chosen, *self._global_streams):
            adapter.build(source)

    def apply(self, source: Source) -> None:
        with rng.keep_global_rng():
            for key, live, whole in source.expanded:
                _load(key, write_expanded, live, whole)
            for adapter in self._chosen:
                _load(adapter.key, adapter.apply)
        for adapter in self._global_streams:  # last, since loading an object may draw from them
            _load(adapter.key, adapter.apply)

    def _name_parameters(self) -> None:
        names: dict[int, ParameterName] = {}
        for adapter in self.adapters:
            role = Role.SHARED if isinstance(adapter, ModuleAdapter) else Role.LOOSE
            for key, tensor in adapter.named_tensors():
                names.setdefault(id(tensor), ParameterName(key, role, is_stored=True))
        for adapter in map(_inner, self.adapters):
            if isinstance(adapter, OptimizerAdapter):
                adapter.known_parameters = names


def _load(key: str, action: Callable[..., None], *arguments: object) -> None:
    try:
        action(*arguments)
    except Exception as error:
        raise PartialRestoreError(f"Loading the state of {key} raised {error!r}.") from error


def _inner(adapter: Adapter) -> Adapter:
    return adapter.inner if isinstance(adapter, PerRankAdapter) else adapter


def _is_object(value: Any) -> bool:
    """Whether a value inside a container is an object in its own right."""
    is_known = isinstance(value, (PerRank, *rng.GENERATOR_TYPES)) or is_stateful(value)
    return is_known and type(value) not in registry.BY_TYPE


def _adapters(key: str, obj: Any) -> Iterator[Adapter]:
    if isinstance(obj, PerRank):
        for adapter in _adapters(key, obj.obj):
            yield PerRankAdapter(_inner(adapter), obj.on_resize)
    elif make := next((make for matches, make in _ADAPTERS if matches(obj)), None):
        yield make(key, obj)
        for name, hidden in hidden_optimizers(obj) if make is OptimizerAdapter else ():
            yield from _adapters(inner_optimizer_key(key, name), hidden)
    else:
        yield from _container_adapters(key, obj)


def _container_adapters(key: str, obj: Any) -> Iterator[Adapter]:
    content = content_of(obj)
    inner = {name: leaf for name, leaf in leaves(content, key) if _is_object(leaf)}
    for name, leaf in inner.items():
        yield from _adapters(name, leaf)
    if inner and sum(name in inner for name, _ in children(content, key)) == len(content):
        if is_plain(obj):
            yield FolderAdapter(key, obj, inner)
        return
    if isinstance(obj, torch.utils.data.DataLoader):
        raise UnsupportedStateError(f"{key} is a DataLoader, which has no position to save. Use ElasticDataLoader.")
    if not is_plain(obj):
        raise UnsupportedStateError(
            f"{key} is a {type(obj).__name__}, which cannot be restored in place. Put it inside a dict, or give it "
            "state_dict() and load_state_dict()."
        )
    yield PlainAdapter(key, obj, inner)
