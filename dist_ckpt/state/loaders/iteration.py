"""A loader's position, which waits from a restore until the script next iterates over the loader.

torchdata loads a position by making an iterator. That has to follow the script's `set_epoch`, and must not draw from
the random generators, as the saved run did not draw at that point.
"""

from __future__ import annotations

import contextlib
import operator
from dataclasses import dataclass, field
from typing import Any

import torch

from dist_ckpt.events import log
from dist_ckpt.state.adapter import leaves
from dist_ckpt.state.loaders.kinds import is_accelerate_loader, is_distributed_sampler, parts_of
from dist_ckpt.state.rng import keep_global_rng

# Accelerate hides `__class__` behind a property.
_set_class = vars(object)["__class__"].__set__


@dataclass
class Iteration:
    """`state` is the loader's own state dict. The rest is what that leaves out, in the order of `parts_of`."""

    state: dict[str, Any]
    epochs: list[int] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    generators: list[torch.Tensor | None] = field(default_factory=list)
    phase: str | None = None  # "last batch" until the loop has seen the end, and "over" from then on

    @classmethod
    def of(cls, loader: Any) -> Iteration:
        if waiting := waiting_iteration(loader):
            return waiting
        state = loader.state_dict()
        phase = _phase(loader, state)
        # A sampler that shuffles again to find its place needs its generator as it was built.
        spared = [] if phase else [sampler.generator for sampler in forgetful_samplers(loader, state)]
        generators = [None if one in spared else one.get_state() for one in _generators(loader)]
        return cls(state, _epochs(loader), [part.initial_seed for part in _seeded(loader)], generators, phase)

    def load_into(self, loader: Any, key: str) -> None:
        loader.load_state_dict(self.state)
        for part, seed in zip(_seeded(loader), self.seeds, strict=False):
            part.initial_seed = seed
        for part, epoch in zip(_epoch_keepers(loader), self.epochs, strict=False):
            part.set_epoch(epoch)
        if is_accelerate_loader(loader):
            loader.dl_state_dict = self.state
            if self.phase == "last batch":  # Accelerate takes this for the start of the next epoch
                loader.set_epoch(loader.iteration + 1)
        _await_iteration(loader, key, self)

    def iterate(self, loader: Any, key: str) -> Any:
        """What the first `iter(loader)` after the restore returns."""
        is_same_epoch = all(map(operator.eq, self.epochs, _epochs(loader)))
        if self.phase == "last batch" and is_same_epoch and is_accelerate_loader(loader):
            loader.iteration += 1
            self.phase, self.epochs = "over", _epochs(loader)
            _await_iteration(loader, key, self)
            return iter(())  # the script has asked for the saved epoch, of which nothing is left
        if self.phase is None and not is_same_epoch:
            log.warning(
                "%s was saved within epoch %d, but set_epoch has since chosen another, so the rest of that epoch "
                "comes in another order. Keep the epoch in the state, and start the loop from it.",
                key,
                self.epochs[0],
            )
        base = getattr(loader, "base_dataloader", loader)
        with keep_global_rng():
            base.state_dict()  # makes the iterator, which the next iter() takes over
        for generator, state in zip(_generators(loader), self.generators, strict=False):
            if state is not None:
                generator.set_state(state)
        if self.phase == "last batch" and not is_same_epoch and base is loader:
            next(base._iterator, None)  # the script has gone on to the next epoch, so end the saved one
        if self.phase == "over":
            for sampler in filter(is_distributed_sampler, parts_of(loader)):
                sampler.next_yielded = None  # or it would skip all of the next epoch
        return iter(loader)


def waiting_iteration(loader: Any) -> Iteration | None:
    return getattr(type(loader), "_waiting_iteration", None)


def _await_iteration(loader: Any, key: str, iteration: Iteration) -> None:
    """Python looks `__iter__` up on the class, so the loader gets a subclass until it is next used."""
    own: Any = type(loader)

    def iterate(self: Any) -> Any:
        _set_class(self, own)
        return iteration.iterate(self, key)

    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        _set_class(self, own)
        self.load_state_dict(state_dict)

    members = {
        "__iter__": iterate,
        "load_state_dict": load_state_dict,
        "state_dict": lambda self: iteration.state,
        "__reduce_ex__": lambda self, protocol: (object.__new__, (own,), vars(self)),
        "_waiting_iteration": iteration,
    }
    _set_class(loader, type(own.__name__, (own,), members))


def forgetful_samplers(loader: Any, state: dict[str, Any]) -> list[Any]:
    """Samplers that draw an order which neither the state nor the epoch determines."""
    if any(name.endswith("/generator") for name, _ in leaves(state, "state")):
        return []
    return [
        part
        for part in parts_of(loader)
        if isinstance(part, torch.utils.data.Sampler)
        and hasattr(part, "generator")
        and not (hasattr(part, "set_epoch") or hasattr(part, "state_dict"))
    ]


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(part, "__dict__", {}).get("generator") for part in parts_of(loader))
    return [one for one in found if isinstance(one, torch.Generator)]


def _seeded(loader: Any) -> list[Any]:
    """Accelerate's seedable sampler takes the seed of the process that built it."""
    return [part for part in parts_of(loader) if type(part).__name__ == "SeedableRandomSampler"]


def _epoch_keepers(loader: Any) -> list[Any]:
    if is_accelerate_loader(loader):  # it passes its own count on to its parts
        return [loader]
    return [one for one in parts_of(loader) if hasattr(one, "set_epoch") and type(getattr(one, "epoch", None)) is int]


def _epochs(loader: Any) -> list[int]:
    return [loader.iteration] if is_accelerate_loader(loader) else [one.epoch for one in _epoch_keepers(loader)]


def _phase(loader: Any, state: dict[str, Any]) -> str | None:
    if is_accelerate_loader(loader):
        if not loader.end_of_dataloader:
            return None
        return "last batch" if any(one is loader for one in loader.gradient_state.dataloader_references) else "over"
    if state.get("_iterator_finished"):
        return "over"
    with contextlib.suppress(TypeError):  # a stream has no length
        return "last batch" if loader._iterator._num_yielded == len(loader._index_sampler) else None
    return None
