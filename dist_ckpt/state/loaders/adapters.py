"""Saving and restoring the loaders of torchdata and Accelerate, and the streams of `datasets`."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist

from dist_ckpt.errors import StateMismatchError, UnsupportedStateError
from dist_ckpt.format.keys import reserved_key
from dist_ckpt.format.tree import NOT_BEGUN
from dist_ckpt.state.adapter import is_stateful
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.loaders.iteration import Iteration, forgetful_samplers, waiting_iteration
from dist_ckpt.state.loaders.kinds import is_datasets_stream, parts_of
from dist_ckpt.state.loaders.resize import share_key, share_of
from dist_ckpt.state.source import Planned, Source, built
from dist_ckpt.state.stateful import StatefulAdapter
from dist_ckpt.state.warn import not_yet_said, warn_safely


class _ReaderAdapter(StatefulAdapter):
    def _live_tensors(self) -> dict[str, torch.Tensor]:
        return {}  # asking for the state would start the loader

    def _warn_once(self, message: str) -> None:
        if not_yet_said(self.obj, [message]) and not (dist.is_initialized() and dist.get_rank()):
            warn_safely(message)

    def _warn_of_shuffle_buffers(self) -> None:
        if any(is_datasets_stream(part) and _has_shuffle_buffer(part._ex_iterable) for part in parts_of(self.obj)):
            self._warn_once(
                f"{self.key} reads a stream with a shuffle buffer, which `datasets` leaves out of its state. "
                "A resume skips the samples that were in the buffer.",
            )


class _LoaderAdapter(_ReaderAdapter):
    _way_to_shuffle = "Pass shuffle=True instead, or a sampler that has set_epoch or state_dict."

    def __init__(self, key: str, obj: Any) -> None:
        super().__init__(key, obj)
        self._rest_key = reserved_key(key, "iteration")
        self._planned_rest: Planned | None = None  # stays None under a resize function, and for older checkpoints
        self._rest: dict[str, Any] = {}

    def capture(self, out: Capture) -> None:
        iteration = Iteration.of(self.obj)
        rest = dict(vars(iteration))
        out.add_value(self.key, rest.pop("state"))
        out.add_value(self._rest_key, rest)
        self._warn_of_shuffle_buffers()
        for sampler in forgetful_samplers(self.obj, iteration.state):
            self._warn_once(
                f"{self.key} shuffles with a {type(sampler).__name__} whose order is not in its state, so a resume "
                f"within an epoch repeats and skips samples. {self._way_to_shuffle}",
            )

    def plan(self, source: Source) -> None:
        super().plan(source)
        if source.has_value(self._rest_key):
            self._planned_rest = source.value(self._rest_key)

    def build(self, source: Source) -> None:
        super().build(source)
        if self._planned_rest is not None:
            self._rest = built(self._planned_rest)

    def check(self, state: Any) -> None:
        if "_snapshot" in state or "_num_yielded" in state:
            saved = state["_snapshot"]["_main_snapshot"]["_num_workers"] if "_snapshot" in state else 0
            if saved != self.obj.num_workers:
                raise StateMismatchError(
                    f"{self.key} was saved with num_workers={saved}, and has {self.obj.num_workers} here. "
                    "Build it as it was, or leave it out with only=."
                )

    def load(self, value: Any) -> None:
        if value:
            Iteration(value, **self._rest).load_into(self.obj, self.key)
        else:
            self.obj.load_state_dict(value)


class TorchdataLoaderAdapter(_LoaderAdapter):
    def capture(self, out: Capture) -> None:
        loader = self.obj
        # Asking a loader that has not begun would make its iterator, and the run would miss that draw.
        if waiting_iteration(loader) or getattr(loader, "_iterator", True) is not None or loader.next_iter_state:
            super().capture(out)
        else:
            streams = [generator.get_state() for generator in self._generators()]
            dataset = loader.dataset.state_dict() if is_stateful(loader.dataset) else None
            out.add_value(self.key, {NOT_BEGUN: streams, "dataset": dataset})

    def load(self, value: Any) -> None:
        if NOT_BEGUN not in value:
            super().load(value)
            return
        self.obj.load_state_dict({})
        self.obj.next_iter_state = None
        for generator, state in zip(self._generators(), value[NOT_BEGUN], strict=True):
            generator.set_state(state)
        if value["dataset"] is not None:
            self.obj.dataset.load_state_dict(value["dataset"])

    def _generators(self) -> list[torch.Generator]:
        owners: Any = self.obj, self.obj.sampler, getattr(self.obj.batch_sampler, "sampler", None)
        return [one.generator for one in owners if isinstance(getattr(one, "generator", None), torch.Generator)]


class AccelerateLoaderAdapter(_LoaderAdapter):
    _way_to_shuffle = "Pass use_seedable_sampler=True to Accelerate's DataLoaderConfiguration."

    def __init__(self, key: str, obj: Any) -> None:
        super().__init__(key, obj)
        if not obj.use_stateful_dataloader:
            raise UnsupportedStateError(
                f"{key} is a DataLoader that Accelerate has prepared, and has no position to save. "
                "Pass use_stateful_dataloader=True to Accelerate's DataLoaderConfiguration."
            )

    def capture(self, out: Capture) -> None:
        super().capture(out)
        out.add_value(share_key(self.key), share_of(self.obj))


class DatasetsStreamAdapter(_ReaderAdapter):
    def capture(self, out: Capture) -> None:
        super().capture(out)
        out.add_value(share_key(self.key), share_of(self.obj))
        self._warn_of_shuffle_buffers()

    def load(self, value: Any) -> None:
        super().load(value)
        if "epoch" in value:  # the stream ignores the position of any other epoch
            self.obj.set_epoch(value["epoch"])
        self.obj._state_dict = copy.deepcopy(value)  # or it would report its start until it is next read


def _has_shuffle_buffer(iterable: Any) -> bool:
    inner = [*getattr(iterable, "ex_iterables", ()), *filter(None, [getattr(iterable, "ex_iterable", None)])]
    return type(iterable).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))
