"""Checking the arguments of `ElasticStream`."""

from __future__ import annotations

import inspect
import math
from typing import Any

from dist_ckpt.data.stream.hf_datasets import source_of, source_within_lane
from dist_ckpt.data.stream.readers import FunctionSource, LaneSource
from dist_ckpt.errors import UsageError, require_int, some
from dist_ckpt.format.stream import MAX_LANES, divisors
from dist_ckpt.state.loaders.kinds import is_datasets_stream

_DEFAULT_LANES_UP_TO = 128


def lane_count(lanes: int | None, batch: int) -> int:
    if lanes is None:
        return divisors(batch, _DEFAULT_LANES_UP_TO)[-1]
    count = require_int("lanes", lanes, 1)
    if count > MAX_LANES:
        raise UsageError(f"A stream can have at most {MAX_LANES} lanes, not {count}.")
    if batch % count:
        nearest = sorted(sorted(divisors(batch, MAX_LANES), key=lambda one: abs(one - count))[:12])
        raise UsageError(
            f"A global batch of {batch} cannot be divided among {count} lanes. Counts that would do: "
            f"{some(nearest, 12)}."
        )
    return count


def sources_of(source: Any, lanes: int) -> list[LaneSource]:
    given = source if isinstance(source, list | tuple) else [source]
    if not given:
        raise UsageError("The list of sources is empty.")
    return [_source(one, lanes) for one in given]


def _source(source: Any, lanes: int) -> LaneSource:
    if is_datasets_stream(source):
        return source_of(source, lanes)
    if callable(source) and _takes_two_arguments(source):
        return FunctionSource(source, lanes, source_within_lane)
    hint = "For other data, pass a function such as `lambda lane, lanes: itertools.islice(data, lane, None, lanes)`."
    if isinstance(source, dict):
        hint = 'If it holds the splits of a dataset, pass one of them, such as source["train"].'
    elif hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, str):
        hint = "For a map-style dataset, use ElasticDataLoader."
    raise UsageError(
        "A stream's source must be a datasets.IterableDataset, a function of (lane, lanes) that returns an iterable, "
        f"or a list of these, not {source!r:.100}. {hint}"
    )


def _takes_two_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind(0, 1)
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        pass
    return True


def weights_of(weights: Any, count: int) -> list[float]:
    try:
        numbers = [1.0] * count if weights is None else [float(weight) for weight in weights]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or not (min(numbers) >= 0 and 0 < sum(numbers) < math.inf):
        raise UsageError(
            f"weights must have one number for each of the {count} sources, with none negative and at least one "
            f"positive, not {weights!r:.100}."
        )
    return numbers
