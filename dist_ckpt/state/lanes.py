"""A position in the data that is stored by lane, so that ranks of any number can divide the lanes anew."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, cast

import msgspec

from dist_ckpt.format.manifest import ObjectEntry
from dist_ckpt.format.stream import POSITIONS, STREAM_TYPE, lane_key
from dist_ckpt.state.adapter import Adapter
from dist_ckpt.state.capture import Capture, Role
from dist_ckpt.state.source import Planned, Source, built
from dist_ckpt.state.stateful import DataPosition

_MANIFEST_BYTES = 2048  # a lane's position that is longer than this goes into its rank's receipt


class LanePositions(DataPosition):
    """Its state dict is the same on all ranks, except for the entry that has this rank's lanes."""

    @abstractmethod
    def _own_lanes(self) -> range: ...

    @abstractmethod
    def _take_checked(self, state: Any) -> None:
        """Load a state that `_check_state` has accepted."""


class LanesAdapter(Adapter):
    kind = "data"
    order = 3

    def entry(self) -> ObjectEntry:
        return ObjectEntry(self.kind, STREAM_TYPE)

    def capture(self, out: Capture) -> None:
        state = self.obj.state_dict()
        for lane, position in state.pop(POSITIONS).items():
            key = lane_key(self.key, int(lane))
            out.add_value(key, position, Role.SHARED)
            if len(msgspec.json.encode(out.values[key].tree)) > _MANIFEST_BYTES:
                out.add_tree(key, out.values[key].tree, Role.PRIVATE)
        out.add_value(self.key, state, Role.SHARED)

    def plan(self, source: Source) -> None:
        self._planned = source.value(self.key)
        stored = set(source.checkpoint.value_keys())
        whoever_had_it = source.as_rank(cast(int, None))
        keys = {str(lane): lane_key(self.key, lane) for lane in self.obj._own_lanes()}
        self._lanes: Planned = {lane: whoever_had_it.value(key) for lane, key in keys.items() if key in stored}

    def build(self, source: Source) -> None:
        assert self._planned is not None
        settings = built(self._planned)
        self._value = {**settings, POSITIONS: built(self._lanes)} if isinstance(settings, dict) else settings
        self.obj._check_state(self._value)

    def apply(self) -> None:
        self.obj._take_checked(self._value)
