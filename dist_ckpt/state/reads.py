"""A request to read one stored tensor for one rank."""

from __future__ import annotations

import enum
from typing import NamedTuple

from dist_ckpt.sources.readable import StoredTensor
from dist_ckpt.state.sharding import LocalShard


class Action(enum.Enum):
    LOAD = enum.auto()
    VERIFY = enum.auto()  # check the stored bytes, and leave the tensor alone
    COMPARE = enum.auto()  # check that the tensor holds them


class ShardRead(NamedTuple):
    stored: StoredTensor
    shard: LocalShard
    action: Action = Action.LOAD
