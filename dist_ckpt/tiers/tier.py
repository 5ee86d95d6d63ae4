"""A place that holds a run's checkpoints."""

from __future__ import annotations

from typing import NamedTuple

from dist_ckpt.run.retention import Keep
from dist_ckpt.run.run import Run


class Tier(NamedTuple):
    """The run's own location or its backup, with the retention that applies there."""

    run: Run
    keep: Keep
