"""The metrics that a user passes with a save."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from dist_ckpt.errors import UsageError, some
from dist_ckpt.events import log
from dist_ckpt.format.manifest import BestRule, Metric

_SAVES_OF_PATIENCE = 3  # a metric may come only with an occasional evaluation


class Metrics:
    """Makes a job's metrics storable, and says once what it could not use."""

    def __init__(self, best_rule: BestRule | None) -> None:
        self._awaited = best_rule.metric if best_rule else None  # until it has arrived, or has been warned of
        self._names: set[str] = set()
        self._left_out: set[str] = set()
        self._saves = 0

    def plain(self, metrics: object) -> dict[str, Metric]:
        """A metric that is no scalar is left out: it must not cost the checkpoint."""
        if metrics is None:
            return {}
        if not isinstance(metrics, Mapping):
            raise UsageError(f'metrics must be a dict such as {{"loss": 0.5}}, not {type(metrics).__name__}.')
        plain: dict[str, Metric] = {}
        for name, value in metrics.items():
            try:
                plain[_text(name)] = _scalar(value)
            except _Unstorable as reason:
                if _text(name) not in self._left_out:
                    self._left_out.add(_text(name))
                    log.warning("The metric %r is not stored: %s", name, reason)
        self._names.update(plain)
        if self._awaited and isinstance(plain.get(self._awaited), int | float):
            self._awaited = None
        return plain

    def of_save(self, metrics: object, *, has_best: bool) -> dict[str, Metric]:
        plain = self.plain(metrics)
        self._saves += 1
        if has_best:
            self._awaited = None
        if self._saves >= _SAVES_OF_PATIENCE:
            self.warn_if_awaited()
        return plain

    def warn_if_awaited(self) -> None:
        if self._awaited and self._saves:
            log.warning(
                "best= ranks checkpoints by the metric %r, but no save has had a number for it, so none is kept as "
                "the best. The metrics passed so far are: %s.",
                self._awaited,
                some(sorted(self._names)) if self._names else "none",
            )
            self._awaited = None


class _Unstorable(Exception):
    pass


def _scalar(value: Any) -> Metric:
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (2,))) == 1:
        # Only rank 0 is here, so the ranks' parts of a DTensor cannot be gathered.
        for dim, placement in enumerate(getattr(value, "placements", ())):
            if not placement.is_replicate() and value.device_mesh.size(dim) > 1:
                raise _Unstorable("each rank has only a part of this DTensor. Call full_tensor() on it on all ranks.")
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    if isinstance(value, float) or (isinstance(value, numbers.Real) and value < 1e308 and not value <= -1e308):
        return float(value)
    raise _Unstorable(f"it is a {type(value).__name__}, not a scalar.")


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()
