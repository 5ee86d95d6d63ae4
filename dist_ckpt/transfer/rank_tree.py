"""Collectives along a tree of ranks, in which a rank talks only to its parent and its children."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dist_ckpt.transfer.links import Links

T = TypeVar("T")

FAN_OUT = 4


def family(rank: int, size: int) -> tuple[list[int], list[int]]:
    """A rank's parent, if it has one, and its children. A subtree is a range of ranks, so most links stay on a node."""
    parent: list[int] = []
    head, end = 0, size
    while True:
        below = end - head - 1
        bounds = sorted({head + 1 + below * part // FAN_OUT for part in range(FAN_OUT + 1)})
        if head == rank:
            return parent, bounds[:-1]
        parent = [head]
        head, end = next((start, stop) for start, stop in itertools.pairwise(bounds) if rank < stop)


class RankTree:
    def __init__(self, links: Links, rank: int, size: int) -> None:
        self._links = links
        self._parent, self._children = family(rank, size)
        self.neighbours = [*self._parent, *self._children]

    def gather(self, value: Any) -> list[Any]:
        """Rank zero's own value is not even pickled, and the others' are unpickled only there."""
        below = [one for part in self._from_children() for one in part]
        if not self._parent:
            return [value, *map(pickle.loads, below)]
        self._links.send(self._parent, pickle.dumps([pickle.dumps(value), *below]))
        return []

    def broadcast(self, value: T) -> T:
        if not self._parent:
            self._links.send(self._children, pickle.dumps(value))
            return value
        (message,) = self._links.receive(self._parent, needed=self._children)
        if self._children:
            self._links.send(self._children, message)
        return pickle.loads(message)  # type: ignore[no-any-return]

    def combine(self, value: T, join: Callable[[Sequence[T]], T]) -> T:
        """All ranks get the join of their values. `join` gets values, or joins of them, in the order of the ranks."""
        value = join([value, *self._from_children()])
        if self._parent:
            self._links.send(self._parent, pickle.dumps(value))
        return self.broadcast(value)

    def _from_children(self) -> list[Any]:
        """No neighbour can have finished yet, since a broadcast always follows."""
        messages = self._links.receive(self._children, needed=self.neighbours) if self._children else []
        return [pickle.loads(message) for message in messages]
