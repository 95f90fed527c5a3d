"""Functions that cannot be traced: called as they are, and differentiated by differences."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

_EPSILON = float(np.finfo(np.float64).eps)
DEFAULT_STEP = _EPSILON ** (1 / 3)  # Balances rounding against the error of a central difference.
_GOOD_ENOUGH = 300  # Times the error that a well-scaled function has.
_MAX_TRIES = 6


@dataclass(frozen=True, eq=False)
class Opaque:
    """What an opaque node calls: a function of arrays, with rows first where there are rows."""

    function: Callable[..., np.ndarray]
    per_row: Sequence[bool]
    step: float | None = None  # Relative. None adapts it to the function.
    bounds: Mapping[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    exact: Mapping[int, Callable[..., np.ndarray]] = field(default_factory=dict)
    _derivatives: dict[int, Opaque] = field(default_factory=dict, init=False)

    def derivative(self, position: int) -> Opaque:
        """The derivative by one argument, whose axes come last in the result."""

        def differenced(*args: Any) -> np.ndarray:
            at = np.array(args[position], np.float64)

            def moved(entry: tuple[Any, ...], to: Any) -> np.ndarray:
                changed = at.copy()
                changed[entry] = to
                return self.function(*args[:position], changed, *args[position + 1 :])

            slopes = self._by_rows if self.per_row[position] else self._by_entries
            return slopes(moved, at, position)

        function = self.exact.get(position, differenced)
        return self._derivatives.setdefault(position, replace(self, function=function, exact={}))

    def _by_rows(self, moved: Callable, at: np.ndarray, _: int) -> np.ndarray:
        """Rows are independent, so one pair of calls moves them all."""
        columns = []
        for entry in np.ndindex(at.shape[1:]):
            here = at[:, *entry]
            step = (self.step or DEFAULT_STEP) * (np.abs(here) + 1e-3 * np.abs(here).mean())
            step[step == 0] = DEFAULT_STEP
            above, below = (moved((..., *entry), here + shift) for shift in (step, -step))
            columns.append(((above - below).T / (2 * step)).T)
        return _joined(columns, at.shape[1:])

    def _by_entries(self, moved: Callable, at: np.ndarray, position: int) -> np.ndarray:
        low, high = (
            np.broadcast_to(x, at.shape) for x in self.bounds.get(position, (-np.inf, np.inf))
        )
        centre = moved((...,), at)
        # Values that float32 holds exactly were most likely computed in it, as JAX's are.
        some = centre.ravel()[:: centre.size // 64 + 1]
        is_single = some.any() and (some.astype(np.float32) == some).all()
        columns = [
            _slope(
                lambda to, entry=entry: moved(entry, to),
                centre,
                float(at[entry]),
                float(low[entry]),
                float(high[entry]),
                self.step,
                float(np.finfo(np.float32).eps) if is_single else _EPSILON,
            )
            for entry in np.ndindex(at.shape)
        ]
        return _joined(columns, at.shape)


def _joined(columns: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    return np.moveaxis(np.array(columns), 0, -1).reshape(columns[0].shape + shape)


def _slope(
    function: Callable[..., np.ndarray],
    centre: np.ndarray,
    at: float,
    low: float,
    high: float,
    relative_step: float | None,
    epsilon: float,
) -> np.ndarray:
    """The slope in one number.

    The step starts relative to that number, which suits neither a value that happens to be near
    zero nor one with a large offset: so it grows while rounding dominates, and shrinks while
    curvature does.
    """
    step = (relative_step or epsilon ** (1 / 3)) * (abs(at) or 1.0)
    size = _largest(centre)
    best, least_error = np.zeros_like(centre), np.inf
    usual_error = epsilon ** (2 / 3)
    for _ in range(_MAX_TRIES):
        step = min(step, max(high - at, at - low) / 2)
        inward = step if high - at > at - low else -step
        fits = low <= at - step and at + step <= high
        near, far = (at + step, at - step) if fits else (at + inward, at + 2 * inward)
        if near == at:
            break
        first, second = ((function(to) - centre) * (1 / (to - at)) for to in (near, far))
        bend = first - second
        slope = first + bend * ((near - at) / (far - near))
        steepest = _largest(slope)
        if relative_step:
            return slope
        if steepest == 0 and _largest(first) == 0:
            step *= epsilon**-0.4
            least_error = min(least_error, 1.0)  # A wild slope from afar is no better than none.
            continue
        rounding = epsilon * size / steepest / step if steepest else 0.0
        curving = min(_largest(bend) / steepest, 1e3) ** 2 if steepest else 1e6
        curving = 1e6 if np.isnan(curving) else curving
        if rounding + curving >= least_error:
            break
        best, least_error = slope, rounding + curving
        if least_error < _GOOD_ENOUGH * usual_error:
            break
        shrinking = max((usual_error / curving) ** 0.5, 1e-4) if curving else 1.0
        step *= rounding / usual_error if rounding > 0.01 * curving else shrinking
    return best


def _largest(values: np.ndarray) -> float:
    return max(float(values.max()), -float(values.min()))
