"""What a checkpoint holds of an `ElasticStream`: the parts that need no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dist_ckpt.errors import some
from dist_ckpt.format.keys import item_key, reserved_key

STREAM_TYPE = "ElasticStream"  # the `type` of its object, whose kind is "data"
POSITIONS = "positions"  # the entry of its state dict that is stored lane by lane
MAX_LANES = 1 << 17


def lane_key(stream: str, lane: int) -> str:
    return item_key(reserved_key(stream, "lanes"), lane)


def is_stream_state(state: Any) -> bool:
    least = {"lanes": 1, "global_batch_size": 1, "dp_size": 1, "seed": 0, "shuffle_buffer": 0, "steps": 0}
    return (
        isinstance(state, Mapping)
        and all(type(state.get(name)) is int and state[name] >= number for name, number in least.items())
        and all(isinstance(state.get(name), list) for name in ("sources", "weights"))
        and isinstance(state.get("pack_to", ""), int | None)
        and state["lanes"] <= MAX_LANES
    )


def divisors(number: int, most: int) -> list[int]:
    return [one for one in range(1, min(number, most) + 1) if number % one == 0]


def size_problem(lanes: int, size: int) -> str | None:
    """Why `size` data-parallel ranks could not read the stream."""
    if lanes % size == 0:
        return None
    nearest = sorted(sorted(divisors(lanes, MAX_LANES), key=lambda one: abs(one - size))[:12])
    return (
        f"The stream's {lanes} lanes cannot be divided among {size} data-parallel ranks. "
        f"Sizes that would do: {some(nearest, 12)}."
    )


def passes_in(positions: Any) -> list[list[int]] | None:
    """Each lane's completed passes over each source, or None if the stored positions are malformed."""
    try:
        passes = [[source["passes"] for source in lane["sources"]] for lane in positions.values()]
    except (AttributeError, KeyError, TypeError):
        return None
    return passes if all(type(count) is int for lane in passes for count in lane) else None


def uneven_passes(passes: Sequence[Sequence[int]]) -> str | None:
    """A warning if short lanes are being repeated. `passes` has each lane's completed passes over each source."""
    for source, counts in enumerate(zip(*passes, strict=False)):
        if max(counts) - min(counts) > max(1, min(counts) // 4):
            return (
                f"Some lanes of the stream's source {source} have been read {max(counts)} times and others "
                f"{min(counts)} times, so the short lanes are oversampled. Give the lanes similar amounts of data."
            )
    return None
