"""A stream's random choices. Checkpoints store only counts, so these are part of the format and must never change."""

from __future__ import annotations

from xxhash import xxh3_64_intdigest


def key_of(*parts: str | int) -> int:
    return xxh3_64_intdigest("/".join(map(str, parts)).encode())


def draw(key: int, number: int) -> int:
    """63 random bits."""
    return xxh3_64_intdigest(number.to_bytes(8, "little"), key) >> 1


def permutation(key: int, length: int) -> list[int]:
    return sorted(range(length), key=lambda number: draw(key, number))
