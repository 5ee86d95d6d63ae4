"""The differences between a checkpoint and the live state, on one rank or on all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from dist_ckpt.format.keys import public_name


class Coverage(NamedTuple):
    """How much of a module's tensors the checkpoint has."""

    names: int  # a digest, which tells pipeline stages apart
    tensors: int
    loaded: int
    grown: int
    elements: int
    loaded_elements: int


class RestoreReport:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.missing: set[str] = set()
        self.extra: set[str] = set()  # stored keys for which this rank has no place; another rank may
        self.unclaimed: set[str] = set()  # extra in this rank's own state, whatever other ranks use
        self.cast: list[str] = []
        self.reset: list[str] = []
        self.reseeded: list[str] = []
        self.borrowed: dict[str, int] = {}
        self.config_changes: dict[str, tuple[Any, Any]] = {}
        self.coverage: dict[str, Coverage] = {}  # by module
        self.renamed: dict[str, str] = {}  # a digest of each module's new names
        self.skipped_in: set[str] = set()  # the modules of which `skip` hid stored entries
        self.is_altered = False  # whether `rename`, `skip` or `allow_grow` made a difference

    def refuse(self, problem: str) -> None:
        self.problems.append(problem)

    def note_missing(self, key: str) -> None:
        self.missing.add(key)

    def note_unclaimed(self, keys: Iterable[str]) -> None:
        self.unclaimed.update(keys)

    def note_cast(self, key: str) -> None:
        self.cast.append(key)

    def note_reset(self, key: str) -> None:
        self.reset.append(key)

    def note_reseeded(self, key: str) -> None:
        self.reseeded.append(public_name(key))

    def note_borrowed(self, name: str, rank: int) -> None:
        self.borrowed[name] = rank
