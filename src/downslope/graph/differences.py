"""Finite differences. Each returns a *jet*: the value and then the derivatives, stacked."""

import math
from collections.abc import Callable, Sequence
from operator import neg
from typing import NamedTuple

import numpy as np

EPSILON = float(np.finfo(np.float64).eps)
DEFAULT_STEP = EPSILON ** (1 / 3)  # Balances rounding against the error of a central difference.
_SINGLE_EPSILON = float(np.finfo(np.float32).eps)
_GOOD_ENOUGH = 300  # Times the error that a well-scaled function has.
_MAX_ERROR, _MAX_TRIES = 0.01, 6
_MAX_DRIFT = 100  # Once any entry has changed by such a factor, all steps are chosen anew.
_REACH = 4  # Forward steps. Slopes that were found so near are about as good as new ones.

type ArrayFunction = Callable[[np.ndarray], np.ndarray]
type Bound = np.ndarray | float


def by_rows(function: ArrayFunction, at: np.ndarray, step: float | None) -> np.ndarray:
    """Differentiate in an argument that has rows. They are independent, so all move at once."""
    columns = [np.array(function(at))]
    for entry in np.ndindex(at.shape[1:]):
        here, place = at[:, *entry], (..., *entry)
        shift = (step or DEFAULT_STEP) * (np.abs(here) + 1e-3 * np.abs(here).mean())
        shift[shift == 0] = DEFAULT_STEP
        above = np.array(function(_changed(at, place, here + shift)))
        columns.append(((above - function(_changed(at, place, here - shift))).T / (2 * shift)).T)
    return np.array(columns)


def by_entries(
    function: ArrayFunction,
    at: np.ndarray,
    low: Bound,
    high: Bound,
    step: float | None,
    noise: float,
) -> np.ndarray:
    """Differentiate by central differences, or by one-sided ones of the same order at a bound."""
    jet = _started_jet(function, at)
    noise = max(noise, _precision(jet[0]))
    for number, line in enumerate(_lines(function, at, low, high), 1):
        jet[number] = _central(line, jet[0], step, noise).slope
    return jet


class ForwardDifferences:
    """Differentiates with one call for each entry, at one point after another.

    At the first point, central differences measure the distance over which each slope changes.
    With the function's noise, that gives the forward step whose two errors are equal.

    With `in_chunks`, the calls are at one point, on a sample of the rows and then on parts of them.
    """

    def __init__(self, low: Bound, high: Bound, noise: float, in_chunks: bool = False) -> None:
        self.low, self.high, self.noise, self.in_chunks = low, high, noise, in_chunks
        self.steps: list[float] = []  # Zero where none is known.
        self.scale: list[float] = []  # The point at which they were chosen.
        self.limits: list[tuple[float, float]] = []
        self.origin, self.slopes = list[float](), np.zeros(0)  # The last that were found.

    def __call__(
        self, function: ArrayFunction, at: np.ndarray, jet: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the function's value and derivatives at a point.

        A `jet` that is given is filled in, and only this object may write to it afterwards.
        """
        if jet is None:
            jet = _started_jet(function, at)
        else:
            jet[0] = function(at)
        value, changes, point = jet[0, ...], jet[1:], at.ravel().tolist()
        is_settled = self.in_chunks and bool(self.steps)
        if not self.steps:
            self.steps, self.noise = [0.0] * at.size, max(self.noise, _precision(value))
            self.limits = list(zip(_by_entry(self.low, at), _by_entry(self.high, at), strict=True))
        elif not self.in_chunks and self._is_near_origin(point):
            jet[1:] = self.slopes
            return jet
        if not self._has_same_scale(point):
            self.steps, self.scale = [0.0] * at.size, point
        if not math.isfinite(value.item(0)) and not np.isfinite(value).any():
            changes[...], self.origin = np.nan, []
            return jet
        unclear = self._forward_slopes(function, at, jet) if any(self.steps) else range(at.size)
        if is_settled:
            unclear = [entry for entry, step in enumerate(self.steps) if not step]
        lines = _lines(function, at, self.low, self.high) if unclear else []
        for entry in unclear:
            changes[entry], step = _central(lines[entry], value, None, self.noise)
            self.steps[entry] = 0.0 if is_settled else step
        self.origin, self.slopes = point, changes
        return jet

    def _forward_slopes(
        self, function: ArrayFunction, at: np.ndarray, jet: np.ndarray
    ) -> Sequence[int]:
        """Put the slopes in the jet. Return the entries whose steps keep too few of the digits."""
        taken = [self._step(function, at, entry, jet) for entry in range(at.size)]
        changes, axes = jet[1:], tuple(range(1, jet.ndim))
        changes -= jet[0]
        highest, lowest = np.maximum.reduce(jet, axes), np.minimum.reduce(jet, axes)
        size, *largest = map(max, highest.tolist(), map(neg, lowest.tolist()), strict=True)
        np.divide(changes.T, taken, out=changes.T)
        least = self.noise**0.65 * size
        return [entry for entry, change in enumerate(largest) if not change > least]

    def _has_same_scale(self, point: list[float]) -> bool:
        for now, then in zip(map(abs, point), map(abs, self.scale), strict=False):
            if not (now <= _MAX_DRIFT * then and then <= _MAX_DRIFT * now):
                return False
        return bool(self.scale)

    def _is_near_origin(self, point: list[float]) -> bool:
        moves = zip(point, self.origin, self.steps, strict=False)
        return bool(self.origin) and all(abs(a - b) <= _REACH * step for a, b, step in moves)

    def _step(self, function: ArrayFunction, at: np.ndarray, entry: int, jet: np.ndarray) -> float:
        """Put in the jet the value one step away, within the bounds, and return that step."""
        (low, high), here, step = self.limits[entry], at.item(entry), self.steps[entry]
        there = here + step if here + step <= high else here - step
        if there == here or there < low:
            jet[1 + entry] = jet[0]
            return 1.0
        moved = at.copy()
        moved.flat[entry] = there
        jet[1 + entry] = function(moved)
        return there - here


class _Line(NamedTuple):
    """A function of one entry of an argument."""

    function: Callable[[float], np.ndarray]
    at: float
    low: float
    high: float


class _Estimate(NamedTuple):
    slope: np.ndarray
    forward_step: float


def _started_jet(function: ArrayFunction, at: np.ndarray) -> np.ndarray:
    value = function(at)
    jet = np.empty((1 + at.size, *value.shape))
    jet[0] = value
    return jet


def _changed(at: np.ndarray, place: tuple, to: Bound) -> np.ndarray:
    changed = at.copy()
    changed[place] = to
    return changed


def _by_entry(values: Bound, like: np.ndarray) -> list[float]:
    is_whole = isinstance(values, np.ndarray) and values.shape == like.shape
    return np.asarray(values if is_whole else np.full(like.shape, values), float).ravel().tolist()


def _lines(function: ArrayFunction, at: np.ndarray, low: Bound, high: Bound) -> list[_Line]:
    def along(entry: tuple[int, ...]) -> Callable[[float], np.ndarray]:
        return lambda to: function(_changed(at, entry, to))

    columns = (_by_entry(x, at) for x in (at, low, high))
    return list(map(_Line, map(along, np.ndindex(at.shape)), *columns, strict=True))


def _precision(values: np.ndarray) -> float:
    """Return the rounding error of some values: that of float32 or of float64.

    Values that float32 holds exactly were most likely computed in it, as JAX's are.
    """
    some = values.ravel()[:: values.size // 64 + 1]
    return _SINGLE_EPSILON if some.any() and (some.astype(np.float32) == some).all() else EPSILON


def _central(
    line: _Line, centre: np.ndarray, relative_step: float | None, noise: float
) -> _Estimate:
    """Return the slope along a line.

    The step starts relative to the entry, which suits neither a value that happens to be near
    zero nor one with a large offset: so it grows while noise dominates, and shrinks while
    curvature does.
    """
    function, at, low, high = line
    step = (relative_step or noise ** (1 / 3)) * (abs(at) or 1.0)
    size = _largest(centre)
    best, least_error = _Estimate(np.zeros(()), 0.0), np.inf
    usual_error = noise ** (2 / 3)
    good_enough = min(_GOOD_ENOUGH * usual_error, _MAX_ERROR)
    for _ in range(_MAX_TRIES):
        step = min(step, max(high - at, at - low) / 2)
        inward = step if high - at > at - low else -step
        fits = low <= at - step and at + step <= high
        near, far = (at + step, at - step) if fits else (at + inward, at + 2 * inward)
        if near == at:
            break
        first, second = ((function(to) - centre) * (1 / (to - at)) for to in (near, far))
        second_difference = first - second
        slope = first + second_difference * ((near - at) / (far - near))
        if relative_step:
            return _Estimate(slope, 0.0)
        steepest = _largest(slope)
        if steepest == 0 and _largest(first) == 0:
            step *= noise**-0.4
            least_error = min(least_error, 1.0)  # A wild slope from afar is no better than none.
            continue
        # A step that spans a whole peak finds slopes that cancel, and not one lost in rounding.
        rounding = noise * size / max(steepest, _largest(first)) / step
        truncation = min(_largest(second_difference) / steepest, 1e3) ** 2 if steepest else 1e6
        if not math.isfinite(rounding + truncation):
            rounding, truncation = 0.0, 1e6
        if rounding + truncation >= least_error:
            break
        # A share s of this step errs forwards by rounding/s + s·√truncation.
        share = min(math.sqrt(rounding / math.sqrt(truncation)), 1.0) if truncation else 1.0
        best = _Estimate(slope, share * step if share > 0 else 0.0)
        least_error = rounding + truncation
        if least_error < good_enough:
            break
        shrinking = max((usual_error / truncation) ** 0.5, 1e-4) if truncation else 1.0
        step *= rounding / usual_error if rounding > 0.01 * truncation else shrinking
    is_sound = least_error < max(good_enough, _MAX_ERROR**3)
    return best if is_sound else best._replace(forward_step=0.0)


def _largest(values: np.ndarray) -> float:
    return max(float(np.maximum.reduce(values, None)), -float(np.minimum.reduce(values, None)))
