"""The user's whole state: finds each object's adapter, and captures or restores them together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from dist_ckpt.errors import CheckpointError, PartialRestoreError, UnsupportedStateError, UsageError
from dist_ckpt.format.keys import GLOBAL_RNG, inner_optimizer_key, is_chosen, is_under, join_key
from dist_ckpt.state import lanes, left_out, loaders, model_config, registry, rng, stateful, titan
from dist_ckpt.state.adapter import Adapter, children, is_by_parameter, is_stateful, leaves
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.devices import devices_in_use, using
from dist_ckpt.state.fsdp1_optimizer import with_flat_optimizers
from dist_ckpt.state.graphs import keeping_captured_gradients
from dist_ckpt.state.held import class_mismatch, held_by
from dist_ckpt.state.module import ModuleAdapter
from dist_ckpt.state.optimizer import OptimizerAdapter, ParameterName, hidden_optimizers
from dist_ckpt.state.ownership import note_restored, own_zeros
from dist_ckpt.state.per_rank import PerRank, PerRankAdapter
from dist_ckpt.state.plain import FolderAdapter, PlainAdapter, content_of, is_plain
from dist_ckpt.state.replicas import mark_replicas
from dist_ckpt.state.saved_groups import SavedGroups
from dist_ckpt.state.source import Source, write_expanded
from dist_ckpt.state.stand_in import StandIn
from dist_ckpt.state.wrapper import WrapperAdapter


def _is_a(*types: type) -> Callable[[Any], bool]:
    return lambda obj: isinstance(obj, types)


# The first row that matches wins. Anything else must be a container.
_ADAPTERS: list[tuple[Callable[[Any], bool], Callable[[str, Any], Adapter]]] = [
    (_is_a(torch.nn.Module), ModuleAdapter),
    (titan.is_container, titan.ContainerAdapter),
    (_is_a(torch.optim.Optimizer), OptimizerAdapter),
    (_is_a(torch.optim.lr_scheduler.LRScheduler), stateful.SchedulerAdapter),
    (_is_a(lanes.LanePositions), lanes.LanesAdapter),
    (_is_a(stateful.DataPosition), stateful.DataAdapter),
    (_is_a(*rng.GENERATOR_TYPES), lambda key, obj: rng.StreamAdapter(key, rng.stream_of(obj))),
    (loaders.is_loader, loaders.adapter_of),
    (is_stateful, WrapperAdapter),
]


class LiveState:
    """Made afresh for each save and restore, as the state may have changed shape since the last."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(name, str) and name for name in state):
            raise UsageError('The state must be a dict from names to objects, such as {"model": model}.')
        found = [adapter for name, obj in state.items() for adapter in _adapters(join_key("", name), obj)]
        self.adapters = _in_order(with_flat_optimizers(_named_after_parameters(found)))

    def capture(self) -> Capture:
        out = Capture()
        shared: list[Adapter] = []
        with rng.keep_global_rng():  # a state_dict() may draw from it
            for key, stream in rng.global_streams(self._devices()).items():
                rng.StreamAdapter(key, stream).capture(out)
            self.name_parameters()
            for adapter in self.adapters:
                if isinstance(_inner(adapter), FolderAdapter):
                    continue
                try:
                    adapter = adapter.specialized(None)
                    adapter.capture(out)
                except CheckpointError:
                    raise
                except Exception as error:
                    raise CheckpointError(f"Getting the state of {adapter.key} raised {error!r}.") from error
                out.objects[adapter.key] = adapter.entry()
                if not isinstance(adapter, PerRankAdapter):
                    shared.append(adapter)
            model_config.capture(out, {adapter.key: adapter.obj for adapter in self.adapters})
            mark_replicas(out, [adapter.obj for adapter in shared], _held(shared))
        left_out.warn_of_unsaved_state({adapter.key: adapter.obj for adapter in self.adapters})
        out.survey.finish()
        return out

    def stream_tokens(self, world_size: int) -> dict[str, tuple[int, int | None]]:
        """How this rank's random streams look now, and which data it shares with other ranks."""
        places = [one.obj._data_parallel_place() for one in self.adapters if isinstance(one.obj, stateful.DataPosition)]
        data = next((rank for rank, size in places if size < world_size), None)
        streams = {one.key: one.obj for one in self.adapters if isinstance(one.obj, rng.RandomStream)}
        streams.update(rng.global_streams(self._devices()))
        return {key: (rng.token_of(stream), data) for key, stream in streams.items()}

    def plan(self, source: Source, only: Collection[str] | None, with_rng: bool, *, add_groups: bool = True) -> None:
        """Check every chosen object, and ask for its data."""
        self._main_device = next(iter(self._devices()), None)
        with using(self._main_device):  # where tensors go that have no live counterpart
            self._plan_objects(source, only, add_groups)
        self._global_streams: list[Adapter] = []
        if with_rng:
            stored = [key for key in source.checkpoint.value_keys() if is_under(key, GLOBAL_RNG)]
            streams = rng.global_streams(self._devices(wake=len(stored) > 3))
            self._global_streams = [rng.StreamAdapter(key, one) for key, one in streams.items() if key in stored]
            for adapter in self._global_streams:
                adapter.plan(source)

    def _plan_objects(self, source: Source, only: Collection[str] | None, add_groups: bool) -> None:
        self._chosen: list[Adapter] = []
        self.name_parameters()
        groups = SavedGroups(source.checkpoint, self._parameters() if add_groups else {})
        for adapter in map(_inner, self.adapters):
            if isinstance(adapter, OptimizerAdapter | stateful.SchedulerAdapter):
                adapter.saved_groups = groups
        for adapter in self.adapters:
            if isinstance(_inner(adapter), ModuleAdapter):
                for _, tensor in adapter.named_tensors():
                    source.reserve(tensor)
        for adapter in self.adapters:
            if not is_chosen(adapter.key, only):
                continue
            saved = source.entry(adapter.key)
            if saved is None:
                if not isinstance(_inner(adapter), FolderAdapter):
                    source.report.note_missing(adapter.key)
                continue
            adapter = adapter.specialized(saved)
            live = adapter.entry()
            if (saved.kind, saved.type) != (live.kind, live.type):
                source.settle(adapter.key)
                source.report.refuse(
                    f"{adapter.key} is {saved.type or saved.kind} in the checkpoint and {live.type or live.kind} "
                    "here. Build it as it was, or leave it out with only=."
                )
                continue
            if problem := class_mismatch(adapter.key, saved, adapter.held):
                source.settle(adapter.key)
                source.report.refuse(problem)
                continue
            if saved.private and not live.private:
                adapter = PerRankAdapter(adapter, None)
            elif not live.private and live.kind == "stateful":
                loaders.check_resize(adapter.key, adapter.obj, source)
            adapter.plan(source)
            self._chosen.append(adapter)
        self._zeros = own_zeros(source)

    def build(self, source: Source) -> None:
        with using(self._main_device):
            for adapter in (*self._chosen, *self._global_streams):
                adapter.build(source)

    def apply(self, source: Source) -> None:
        with rng.keep_global_rng(), keeping_captured_gradients(self._optimizers()), source.loans.guarded():
            for tensor in self._zeros:
                tensor.zero_()
            for key, live, whole in source.expanded:
                _load(key, write_expanded, live, whole)
            for adapter in self._chosen:
                _load(adapter.key, adapter.apply)
        note_restored(source, [*(adapter.obj for adapter in self._chosen), *_held(self._chosen)])
        for adapter in self._global_streams:  # last, since loading an object may draw from them
            _load(adapter.key, adapter.apply)

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        objects = (*(adapter.obj for adapter in self.adapters), *_held(self._chosen))
        return [one for one in objects if isinstance(one, torch.optim.Optimizer)]

    def _devices(self, *, wake: bool = False) -> list[torch.device]:
        def objects() -> Iterator[Any]:
            for adapter in map(_inner, self.adapters):
                yield adapter.obj
                if isinstance(adapter, PlainAdapter):
                    yield from (tensor for _, tensor in adapter.named_tensors())
                elif isinstance(adapter, WrapperAdapter):
                    yield from held_by(adapter.obj, with_tensors=True).values()

        return devices_in_use(objects(), wake=wake)

    def _parameters(self) -> dict[str, torch.Tensor]:
        """The tensors that an optimizer could be given, by key. A module's state dict may show copies of its own."""
        found: dict[str, torch.Tensor] = {}
        for adapter in self.adapters:
            own = set(map(id, adapter.obj.parameters())) if isinstance(adapter.obj, torch.nn.Module) else None
            for key, tensor in adapter.named_tensors():
                if own is None or id(tensor) in own or isinstance(tensor, StandIn):
                    found[key] = tensor
        return found

    def name_parameters(self) -> None:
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


def _held(adapters: list[Adapter]) -> list[Any]:
    return list({id(one): one for adapter in adapters for one in adapter.held.values()}.values())


def _named_after_parameters(found: list[Adapter]) -> list[Adapter]:
    """Opens the dicts that are keyed by parameters. Each object is named after its parameter, or else by its place."""
    waiting = [
        adapter for adapter in found if is_by_parameter(adapter.obj) and isinstance(_inner(adapter), PlainAdapter)
    ]
    if not waiting:
        return found
    found = [adapter for adapter in found if adapter not in waiting]
    names: dict[int, str] = {}
    for adapter in _in_order(found):
        for key, tensor in adapter.named_tensors():
            names.setdefault(id(tensor), key)
    for adapter in waiting:
        content = {names.get(id(one), place): value for place, (one, value) in enumerate(adapter.obj.items())}
        opened = list(_container_adapters(adapter.key, content, is_saved=type(_inner(adapter)) is PlainAdapter))
        found += (
            [PerRankAdapter(one, adapter.rule) for one in opened] if isinstance(adapter, PerRankAdapter) else opened
        )
    return found


def _in_order(adapters: list[Adapter]) -> list[Adapter]:
    return sorted(adapters, key=lambda adapter: (_inner(adapter).order, adapter.key))


def _is_object(value: Any) -> bool:
    """Whether a value inside a container is an object in its own right."""
    is_known = isinstance(value, (PerRank, *rng.GENERATOR_TYPES)) or is_stateful(value) or is_by_parameter(value)
    return is_known and type(value) not in registry.BY_TYPE


def _adapters(key: str, obj: Any) -> Iterator[Adapter]:
    if isinstance(obj, PerRank):
        for adapter in _adapters(key, obj.obj):
            yield PerRankAdapter(_inner(adapter), obj.on_resize)
    elif make := next((make for matches, make in _ADAPTERS if matches(obj)), None):
        yield make(key, obj)
        for name, hidden in hidden_optimizers(obj) if make is OptimizerAdapter else ():
            yield from _adapters(inner_optimizer_key(key, name), hidden)
    elif is_by_parameter(obj):
        yield FolderAdapter(key, obj)  # opened once the parameters have names
    else:
        yield from _container_adapters(key, obj)


def _container_adapters(key: str, obj: Any, *, is_saved: bool = False) -> Iterator[Adapter]:
    """`is_saved` says that a saved container refers to this one, which must then be saved too."""
    content = content_of(obj)
    inner = {name: leaf for name, leaf in leaves(content, key) if _is_object(leaf)}
    is_folder = inner and not is_saved and sum(name in inner for name, _ in children(content, key)) == len(content)
    for name, leaf in inner.items():
        yield from [PlainAdapter(name, leaf)] if is_by_parameter(leaf) and not is_folder else _adapters(name, leaf)
    if is_folder:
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
