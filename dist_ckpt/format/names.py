"""The names of folders and files."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from dist_ckpt.storage.local import final_name

MANIFEST = "manifest.json"
GENERATIONS = "generations"
FENCE = "fence"
HAS_COMMITTED = "committed"  # in the fence's folder
PINS = "pins"
MILESTONES = "milestones"

_FOLDER = re.compile(r"step-([0-9]{8,19})-g([0-9]{1,19})-([0-9]{1,19})")
_OWN_FILE = re.compile(r"manifest\.json|rank-[0-9]{5,}(\.json|-[0-9]{3,}\.safetensors)")


class CheckpointId(NamedTuple):
    """Ordered by age: the latest checkpoint is the greatest, whatever its step."""

    generation: int
    attempt: int
    step: int

    @property
    def folder(self) -> str:
        return f"step-{self.step:08d}-g{self.generation}-{self.attempt}"

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(folder: str) -> CheckpointId | None:
        match = _FOLDER.fullmatch(folder)
        found = CheckpointId(int(match[2]), int(match[3]), int(match[1])) if match else None
        return found if found and found.folder == folder else None


def receipt_name(rank: int) -> str:
    return f"rank-{rank:05d}.json"


def shard_name(rank: int, number: int) -> str:
    return f"rank-{rank:05d}-{number:03d}.safetensors"


def rank_of_file(name: str) -> int | None:
    """The rank that wrote a receipt or a shard file."""
    match = re.match(r"rank-([0-9]+)", name)
    return int(match[1]) if match else None


def generation_path(generation: int) -> str:
    return f"{GENERATIONS}/{generation:06d}"


def fence_path(generation: int) -> str:
    return f"{FENCE}/{generation:06d}"


def is_own_file(name: str) -> bool:
    """Whether the library wrote this file in a checkpoint's folder."""
    return _OWN_FILE.fullmatch(final_name(name)) is not None
