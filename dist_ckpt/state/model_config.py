"""What a transformers or PEFT model needs, beside its weights, to be built again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dist_ckpt.state.capture import Capture


def capture(out: Capture, objects: Mapping[str, Any]) -> None:
    """`objects` are those of the state, by key."""
