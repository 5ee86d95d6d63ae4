"""A stream's state dict: writing it, reading it, and telling whether it suits a stream."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dist_ckpt.data.stream.lane import LanePosition, Recipe, SourcePosition
from dist_ckpt.data.stream.readers import END, Frozen, FunctionSource, fingerprint
from dist_ckpt.errors import StateMismatchError
from dist_ckpt.format.stream import POSITIONS, is_stream_state
from dist_ckpt.state.rng import keep_global_rng

_START_ANEW = (
    "To start the data anew instead, give the stream a new name in the state and restore with allow_missing=True and "
    "allow_extra=True."
)


def to_plain(position: LanePosition) -> dict[str, Any]:
    sources = []
    for source in position.sources:
        plain = source._asdict()
        if isinstance(bookmark := plain.pop("bookmark"), Frozen):
            plain["state"] = bookmark.thawed()
        elif bookmark is not None:
            plain["piece"] = list(bookmark)
        sources.append(plain)
    return {**position._asdict(), "sources": sources}


def positions_in(state: Mapping[str, Any], lanes: range) -> dict[int, LanePosition]:
    if missing := [lane for lane in lanes if str(lane) not in state[POSITIONS]]:
        raise StateMismatchError(
            f"The stream's state lacks lane {missing[0]}, which another rank read. Put the stream itself in the "
            "Checkpointer's state on every rank, and not inside PerRank or another object."
        )
    try:
        return {lane: _from_plain(state[POSITIONS][str(lane)], len(state["sources"])) for lane in lanes}
    except (KeyError, TypeError, ValueError) as error:
        raise StateMismatchError(f"That is not the state of an ElasticStream: {error!r}.") from None


def _from_plain(plain: Any, count: int) -> LanePosition:
    sources = []
    for one in plain["sources"]:
        bookmark = Frozen.of(one["state"]) if "state" in one else _counts(*one["piece"]) if "piece" in one else None
        passes, start, used = _counts(one["passes"], one["start"], one["used"])
        sources.append(SourcePosition(passes, start, used, bookmark, one["first"]))
    items, tokens, packing = _counts(plain["items"], plain["tokens"], plain["packing"])
    if not packing < len(sources) == count:
        raise ValueError("a lane has another number of sources")
    return LanePosition(items, tokens, packing, tuple(sources))


def _counts(*numbers: Any) -> tuple[int, ...]:
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError("a count is not a natural number")
    return numbers


def check_settings(state: Any, live: Mapping[str, Any]) -> None:
    if not (is_stream_state(state) and isinstance(state.get(POSITIONS), Mapping)):
        raise StateMismatchError("That is not the state of an ElasticStream.")
    for name in ("lanes", "seed", "shuffle_buffer", "pack_to"):
        if state[name] != live[name] and not (name == "pack_to" and state[name] and live[name]):
            raise StateMismatchError(
                f"The stream was saved with {name}={state[name]} and has {name}={live[name]}, so its position means "
                f"other items. Pass {name}={state[name]}. {_START_ANEW}"
            )
    if state["sources"] != live["sources"]:
        was, now = (" and ".join(map(str, one["sources"])) for one in (state, live))
        raise StateMismatchError(
            f"The stream's sources have changed: it read {was}, and now reads {now}. Pass the same sources in the "
            f"same order, with files of the same names and sizes. {_START_ANEW}"
        )


def check_first_items(recipe: Recipe, positions: Mapping[int, LanePosition]) -> None:
    """Nothing else tells one function from another, since its name may change and its arguments are hidden."""
    for source, weight in enumerate(recipe.weights):
        firsts = [(lane, at.sources[source].first) for lane, at in positions.items() if at.sources[source].first]
        is_described = not isinstance(recipe.sources[source], FunctionSource)
        for lane, first in firsts[: 0 if not weight else 1 if is_described else None]:
            with keep_global_rng():
                item = recipe.open(source, lane, SourcePosition()).read()
            if item is END or fingerprint(item) != first:
                raise StateMismatchError(
                    f"The stream's sources have changed: lane {lane} of source {source} begins with another item than "
                    "when it was saved. Pass the same sources in the same order. Each must give the same items in "
                    f"every job, so seed any generator of its own. {_START_ANEW}"
                )
