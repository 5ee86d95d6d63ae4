"""The functions of a `LambdaLR`, which no checkpoint holds.

A script builds them anew, with lengths that it may have multiplied by the number of processes. A save records some of
their values. From those, a restore finds out how the run's ticks map to the arguments of the new functions.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

_LADDER = sorted({round(1.08**power) for power in range(210)})  # optimizer steps, up to about ten million
_TOLERANCE = 0.05  # of the highest rate; it allows for lengths that were rounded
_GRID = 1024


class Curve:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        # The scheduler itself saves the attributes of a callable object, and so its lengths.
        self._functions = {
            group: one
            for group, one in enumerate(scheduler.lr_lambdas)
            if isinstance(one, types.FunctionType) or not getattr(one, "__dict__", None)
        }
        self._scale, self._shift = Fraction(1), 0

    def record(self, ticks_per_step: int, processes: int) -> dict[str, Any]:
        now = max(self._scheduler.last_epoch, 0)
        unit = ticks_per_step * processes  # its multiples stay whole numbers under any stretch
        ticks = [now, now + unit, *(now - now % unit + unit * (steps + 1) for steps in _LADDER)]
        return {
            "scale": [self._scale.numerator, self._scale.denominator],
            "shift": self._shift,
            "ticks": ticks,
            "values": [self._value(_argument(tick, self._scale, self._shift)) for tick in ticks],
        }

    def resume(self, saved: Mapping[str, Any], stretches: list[Fraction]) -> bool:
        """Returns whether the rest of the curve is the saved one. Without a stretch, any change is the user's own."""
        self._scale, self._shift = Fraction(*saved["scale"]), saved["shift"]
        fits = set(stretches) == {1} or self._fit(saved["ticks"], saved["values"], stretches)
        for group, function in self._functions.items():
            is_plain = self._scale == 1 and not self._shift
            self._scheduler.lr_lambdas[group] = function if is_plain else _mapped(function, self._scale, self._shift)
        return fits

    def _fit(self, ticks: list[int], values: list[float | None], stretches: list[Fraction]) -> bool:
        def errors(scale: Fraction, shift: int) -> list[float]:
            found = (self._value(_argument(tick, scale, shift)) for tick in ticks)
            return list(map(_distance, found, values))

        scales = [self._scale * stretch for stretch in (Fraction(1), *stretches)]
        maps = [(scale, shift) for scale in scales for shift in dict.fromkeys([self._shift, 0])]
        self._scale, self._shift = min(maps, key=lambda one: sum(errors(*one)))
        if errors(self._scale, self._shift)[0] > 1e-12:
            now, step = ticks[0], max(round((ticks[1] - ticks[0]) * self._scale), 1)
            places = [_argument(now, *one) for one in maps]
            span = max(min(places) - step, 0), max(places) + step
            self._shift = self._nearest(values[0], values[1], step, *span) - round(now * self._scale)
        highest = max((abs(value) for value in values if value is not None), default=0.0)
        return max(errors(self._scale, self._shift)) <= _TOLERANCE * highest

    def _nearest(self, value: float | None, following: float | None, step: int, low: int, high: int) -> int:
        """The argument with the saved value. A warmup passes through the values of the decay, so the slope counts."""
        expected = _argument(0, self._scale, (low + high) // 2)

        def cost(argument: int) -> tuple[bool, float, int]:
            here = self._value(argument)
            is_opposite = _slope(here, self._value(argument + step)) * _slope(value, following) < 0
            return is_opposite, _distance(here, value), abs(argument - expected)

        while True:
            spacing = (high - low) // _GRID + 1
            best = min(range(low, high + 1, spacing), key=cost)
            if spacing == 1:
                return best
            low, high = max(best - spacing, 0), best + spacing

    def _value(self, argument: int) -> float | None:
        """None where a function is not defined, as it may not be past the end of training."""
        try:
            total = math.fsum(float(function(argument)) for function in _distinct(self._functions.values()))
        except Exception:
            return None
        return total if math.isfinite(total) else None


def _distinct(functions: Iterable[Any]) -> Iterable[Any]:
    return {id(one): one for one in functions}.values()


def _argument(tick: int, scale: Fraction, shift: int) -> int:
    return max(round(tick * scale) + shift, 0)


def _mapped(function: Callable[[int], float], scale: Fraction, shift: int) -> Callable[[int], float]:
    return lambda tick: function(_argument(tick, scale, shift))


def _distance(one: float | None, other: float | None) -> float:
    return float(one is not other) if one is None or other is None else abs(one - other)


def _slope(first: float | None, second: float | None) -> float:
    return 0.0 if first is None or second is None else second - first
