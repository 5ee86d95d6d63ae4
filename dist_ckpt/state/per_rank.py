"""State that differs by rank on purpose."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, TypeVar

import msgspec
import torch

from dist_ckpt.errors import UsageError
from dist_ckpt.format.keys import ranks_key, split_key
from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.state.adapter import Adapter, Apply
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.source import Pending, Source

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
        self.inner, self._rule = inner, rule

    def entry(self) -> ObjectEntry:
        return msgspec.structs.replace(self.inner.entry(), private=True)

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.inner.named_tensors()

    def capture(self, out: Capture) -> None:
        out.private = True
        out.add_tree(ranks_key(self.key), None)
        self.inner.capture(out)
        out.private = False

    def prepare(self, source: Source) -> Apply:
        checkpoint, findings, rule = source.checkpoint, source.findings, self._rule
        sources = checkpoint.value_sources(ranks_key(self.key)) or range(checkpoint.summary.world_size)
        holders = [rank for rank, found in enumerate(sources) if found >= 0]
        if not source.resized and source.rank in holders:
            return self._prepare_own(source.as_rank(source.rank))
        if rule == "rank0":
            findings.borrowed[self.key] = holders[0]
            return self.inner.prepare(source.as_rank(holders[0]))
        findings.settled.add(self.key)
        if rule == "reset":
            findings.reset.append(self.key)
        elif callable(rule):
            states = [self.inner.read_plain(source.as_rank(rank)) for rank in holders]
            mine = Pending()

            def resize() -> None:
                mine.value = rule([state.value for state in states], source.rank, source.world_size)

            findings.after_read.append(resize)
            return lambda: self.inner.load_plain(mine.value)
        else:
            findings.problems.append(
                f"{self.key} is per-rank state of {len(holders)} ranks, and has no rule for a job of "
                f"{source.world_size}. Resume as it was saved, or wrap it in PerRank(..., on_resize=...)."
            )
        return lambda: None

    def _prepare_own(self, source: Source) -> Apply:
        """That another rank has a place for a name does not account for this rank's copy."""
        apply = self.inner.prepare(source)
        if self.inner.kind == "module":
            source.findings.unclaimed.update(
                key
                for key in source.checkpoint.contents.per_rank_tensors
                if split_key(key)[0] == self.key and source.has_tensor(key) and key not in source.findings.used
            )
        return apply
