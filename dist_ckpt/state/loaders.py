"""Other people's data loaders and streams. Their position belongs to one rank."""

from __future__ import annotations

from typing import Any

import torch

from dist_ckpt.state.adapter import Adapter, is_stateful
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.per_rank import PerRankAdapter
from dist_ckpt.state.stateful import StatefulAdapter

_NOT_BEGUN = "not begun"


def adapter_of(key: str, obj: Any) -> Adapter:
    return PerRankAdapter(TorchdataLoaderAdapter(key, obj), None)


def is_loader(obj: Any) -> bool:
    return any(cls.__name__ == "StatefulDataLoader" for cls in type(obj).__mro__)


class TorchdataLoaderAdapter(StatefulAdapter):
    """torchdata's StatefulDataLoader draws from the global RNG whenever it makes an iterator."""

    def capture(self, out: Capture) -> None:
        # Asking a loader that has not begun would make its iterator, and the run would miss that draw.
        if getattr(self.obj, "_iterator", True) is not None or self.obj.next_iter_state is not None:
            out.add_value(self.key, self.obj.state_dict())
        else:
            streams = [generator.get_state() for generator in self._generators()]
            dataset = self.obj.dataset.state_dict() if is_stateful(self.obj.dataset) else None
            out.add_value(self.key, {_NOT_BEGUN: streams, "dataset": dataset})

    def load(self, value: Any) -> None:
        if _NOT_BEGUN in value:
            self.obj.load_state_dict({})
            for generator, state in zip(self._generators(), value[_NOT_BEGUN], strict=True):
                generator.set_state(state)
            if value["dataset"] is not None:
                self.obj.dataset.load_state_dict(value["dataset"])
        else:
            self.obj.load_state_dict(value)
            self.obj.state_dict()  # makes the iterator now, before the RNG is restored; the next iter() takes it over

    def _generators(self) -> list[torch.Generator]:
        owners = self.obj, self.obj.sampler, getattr(self.obj.batch_sampler, "sampler", None)
        return [one.generator for one in owners if isinstance(getattr(one, "generator", None), torch.Generator)]  # type: ignore[union-attr]

    def _live_tensors(self) -> dict[str, torch.Tensor]:
        return {}
