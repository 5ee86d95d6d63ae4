"""The metrics that a user passes with a save."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping

from dist_ckpt.errors import UsageError
from dist_ckpt.events import log
from dist_ckpt.format.manifest import Metric


def plain_metrics(metrics: object) -> dict[str, Metric]:
    """A metric that is no scalar is left out: it must not cost the checkpoint."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise UsageError(f'metrics must be a dict such as {{"loss": 0.5}}, not {type(metrics).__name__}.')
    plain: dict[str, Metric] = {}
    for name, value in metrics.items():
        if hasattr(value, "item") and math.prod(getattr(value, "shape", (2,))) == 1:
            value = value.item()
        if value is None or isinstance(value, bool):
            plain[_text(name)] = value
        elif isinstance(value, str):
            plain[_text(name)] = _text(value)
        elif isinstance(value, int) and abs(value) < 2**63:
            plain[_text(name)] = int(value)
        elif isinstance(value, float) or (isinstance(value, numbers.Real) and value < 1e308 and not value <= -1e308):
            plain[_text(name)] = float(value)
        else:
            log.warning("The metric %r is a %s, not a scalar, and is not stored.", name, type(value).__name__)
    return plain


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()
