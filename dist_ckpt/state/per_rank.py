"""State that differs by rank on purpose."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

import msgspec
import torch

from dist_ckpt.errors import UsageError
from dist_ckpt.format.keys import ranks_key
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.state.adapter import Adapter
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.source import Planned, Source, built

T = TypeVar("T")
ResizeRule = Literal["reset", "rank0"] | Callable[[list[Any], int, int], Any]


class PerRank(Generic[T]):
    """Marks an object in the state as different on each rank, such as a replay buffer.

    Every rank's copy is saved, and at the same world size each rank gets its own copy back. Wrap the object only in
    the state that you give to the `Checkpointer`, and go on using the object itself: it is restored in place.

    Args:
        obj: Anything that the state can hold, such as a dict, a module or an object with `state_dict` and
            `load_state_dict`. It is kept as the attribute `obj`.
        on_resize: What a restore does when the world size differs from the checkpoint's.
            None: The restore raises `StateMismatchError`. This is the default.
            "reset": The object is left as it is, and is listed in `Restored.reset`.
            "rank0": Every rank gets the state of the lowest old rank that had the object.
            A function: Each rank calls `on_resize(states, rank, world_size)` with a list of the old ranks' saved
            states, in rank order, and with its own rank and the new world size. The result is loaded into the object.

    Raises:
        UsageError: `on_resize` is none of these, or it is a function and `obj` is an optimizer.

    Example:
        def deal(states, rank, world_size):
            episodes = [episode for state in states for episode in state["episodes"]]
            return {"episodes": episodes[rank::world_size]}

        replay = {"episodes": []}
        with Checkpointer("runs/agent", {"model": model, "replay": PerRank(replay, on_resize=deal)}) as ckpt:
            ckpt.restore()
    """

    def __init__(self, obj: T, on_resize: ResizeRule | None = None) -> None:
        if not (on_resize in (None, "reset", "rank0") or callable(on_resize)):
            raise UsageError(f'on_resize must be "reset", "rank0" or a function, not {on_resize!r}.')
        if callable(on_resize) and isinstance(obj, torch.optim.Optimizer):
            raise UsageError('For an optimizer, on_resize must be "reset" or "rank0".')
        self.obj = obj
        self.on_resize = on_resize


class PerRankAdapter(Adapter):
    def __init__(self, inner: Adapter, rule: ResizeRule | None) -> None:
        super().__init__(inner.key, inner.obj)
        self.inner, self.rule = inner, rule
        self._is_direct = False  # whether one old rank's state is restored as it is
        self._old_states: list[Planned] = []

    def entry(self) -> ObjectEntry:
        return msgspec.structs.replace(self.inner.entry(), private=True)

    def specialized(self, saved: ObjectEntry | None) -> Adapter:
        self.inner = self.inner.specialized(saved)
        return self

    @property
    def held(self) -> Mapping[str, Any]:
        return self.inner.held

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.inner.named_tensors()

    def capture(self, out: Capture) -> None:
        out.private = True
        out.add_tree(ranks_key(self.key), None)
        self.inner.capture(out)
        out.private = False

    def plan(self, source: Source) -> None:
        checkpoint, rule = source.checkpoint, self.rule
        sources = checkpoint.value_sources(ranks_key(self.key)) or range(checkpoint.summary.world_size)
        holders = [rank for rank, found in enumerate(sources) if found >= 0]
        is_own = not source.resized and source.rank in holders
        self._is_direct = is_own or rule == "rank0"
        if not self._is_direct:
            source.settle(self.key)
        if is_own:
            own = source.as_rank(source.rank)
            self.inner.plan(own)
            if self.inner.kind == "module":  # another rank's place for a name does not account for this rank's copy
                source.report.note_unclaimed(own.unused_own(self.key))
        elif rule == "rank0":
            source.report.note_borrowed(self.key, holders[0])
            self.inner.plan(source.as_rank(holders[0]))
        elif rule == "reset":
            source.report.note_reset(self.key)
        elif callable(rule):
            self._old_states = [self.inner.plan_for_rule(source.as_rank(rank)) for rank in holders]
        else:
            source.report.refuse(
                f"{self.key} is per-rank state of {len(holders)} ranks, and has no rule for a job of "
                f"{source.world_size}. Resume as it was saved, or wrap it in PerRank(..., on_resize=...)."
            )

    def build(self, source: Source) -> None:
        if self._is_direct:
            self.inner.build(source)
        elif callable(self.rule):
            self._value = self.rule(list(map(built, self._old_states)), source.rank, source.world_size)

    def apply(self) -> None:
        if self._is_direct:
            self.inner.apply()
        elif callable(self.rule):
            self.inner.load(self._value)
