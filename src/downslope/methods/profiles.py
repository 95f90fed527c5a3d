"""Profile likelihoods: the least loss with one quantity held at each of several values.

A profile is measured by its root, the square root of the loss's rise in units of one standard
error's rise (Bates and Watts, Nonlinear Regression Analysis, section 6.1). It is nearly linear in
the value, so the secant method finds a limit in a few steps. All sides take their steps together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from downslope.graph.nodes import Node, variable
from downslope.graph.tracer import Traced
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import DescentOptions, minimise, minimise_many
from downslope.problem.objective import Objective

_OPTIONS = DescentOptions(tolerance=1e-5, max_evaluations=500, first_radius=1.0)
_TOLERANCE = 1e-6  # Of the root at a limit.
_MAX_ROUNDS = 120
_MAX_GROWTH = 4.0  # Of the distance in one step, so that the descents stay in their valley.
# In units of the estimate or its error. A profile that has levelled off beyond the first, or is
# still under its threshold at the second, sets no limit.
_FAR, _FARTHEST = 1e3, 1e15
_LEVEL = 1e-3  # A step that closes less than this share of the root's shortfall has levelled off.
_OVERSHOOT = 0.25  # A root so far beyond its threshold may be that of a worse local minimum.
_NEAR = 0.99, 1.2  # Of the threshold's rise.
_STIFFNESS = 1e7  # Of the penalty that holds a tied value, relative to the profile's curvature.
_PROFILED_VALUE, _PENALTY_WEIGHT = variable("profiled value"), variable("profile's stiffness")


class Subject(NamedTuple):
    """What is profiled: an entry of theta, or else the node of a tied parameter."""

    at: int | Node
    estimate: float
    error: float  # A positive guess will do.
    unit: float  # The rise in the mean loss at which the root is 1.
    path: np.ndarray  # How theta moves with it, near the estimate.
    bounds: tuple[float, float] = (-np.inf, np.inf)


class ProfilePoint(NamedTuple):
    distance: float  # From the estimate.
    root: float
    theta: np.ndarray


@dataclass
class Side:
    """The search, in one direction from an estimate, for where the root reaches a threshold."""

    subject: Subject
    sign: int
    threshold: float
    inside: list[ProfilePoint]  # Those under the threshold, in order of distance.
    outside: ProfilePoint | None = None  # The nearest above it.
    reach: float | None = None  # The answer, as a distance.

    def __post_init__(self) -> None:
        self._last = self._before = self.inside[0]
        low, high = self.subject.bounds
        self.bound = high if self.sign > 0 else low
        self.room = abs(self.bound - self.subject.estimate)
        self._scale = max(self.subject.error, abs(self.subject.estimate))
        if self.room == 0 or self.subject.unit == 0:
            self.reach = 0.0

    @property
    def limit(self) -> float:
        assert self.reach is not None
        return self.value(self.reach)

    def value(self, distance: float) -> float:
        if distance >= self.room:
            return self.bound
        return self.subject.estimate + self.sign * distance

    def next_distance(self) -> float:
        inner, outer = self.inside[-1], self.outside
        secant = self._secant()
        if outer is not None:
            is_bracketed = inner.distance < secant < outer.distance
            return secant if is_bracketed else (inner.distance + outer.distance) / 2
        if inner.distance == 0:
            return min(self.subject.error * min(self.threshold, 1.0), self.room)
        farthest = _MAX_GROWTH * inner.distance
        return min(secant if inner.distance < secant < farthest else farthest, self.room)

    def _secant(self) -> float:
        last, before = self._last, self._before
        rise = last.root - before.root
        if not 0 < abs(rise) < math.inf:
            return math.nan
        return (
            last.distance + (self.threshold - last.root) * (last.distance - before.distance) / rise
        )

    def start_at(self, distance: float) -> np.ndarray:
        """Return a guess at theta, along the line through the nearest points that are known."""
        before = [each for each in self.inside if each.distance <= distance]
        inner, outer = before[-1], self.outside
        other = next(iter(self.inside[len(before) :] or before[-2:-1]), None)
        if inner is self.inside[-1] and outer and outer.root < self.threshold + 1:
            other = outer
        if other is None:
            return inner.theta + self.sign * distance * self.subject.path
        share = (distance - inner.distance) / (other.distance - inner.distance)
        return inner.theta + share * (other.theta - inner.theta)

    def add(self, point: ProfilePoint) -> None:
        self._before, self._last = self._last, point
        inner, shortfall = self.inside[-1], self.threshold - point.root
        if shortfall < 0:
            self.outside = point
        else:
            self.inside.append(point)
        if self.outside and self.outside.distance <= self.inside[-1].distance:
            self.outside = None
        is_level = point.root - inner.root < _LEVEL * shortfall
        if abs(shortfall) < _TOLERANCE:
            self.reach = point.distance
        elif self.outside:
            if self.outside.distance <= self.inside[-1].distance * (1 + _TOLERANCE / 100):
                self.reach = self.inside[-1].distance  # The model's domain ends here.
        elif point.distance >= min(self.room, self._scale * (_FAR if is_level else _FARTHEST)):
            self.reach = self.room


class Profiler:
    """`lowest` is the least mean loss that any descent has reached."""

    def __init__(self, objective: Objective, theta: np.ndarray) -> None:
        self.objective = objective.on(objective.rows, dtype=np.float64)
        self.objective.visits = [0]
        self.theta = theta
        self.outcome = minimise(self.objective, theta, _OPTIONS)
        self.minimum = self.lowest = self.outcome.loss

    def search(self, subjects: Sequence[Subject], thresholds: Sequence[float]) -> list[Side]:
        """Return the lower and then the upper side of each subject, with their reach."""
        sides = [
            Side(subject, sign, threshold, [ProfilePoint(0.0, 0.0, self.theta)])
            for subject, threshold in zip(subjects, thresholds, strict=True)
            for sign in (-1, 1)
        ]
        for _ in range(_MAX_ROUNDS):
            if not (active := [side for side in sides if side.reach is None]):
                break
            trials = [(side, side.next_distance()) for side in active]
            for side, point in zip(active, self.points(trials), strict=True):
                side.add(point)
            self._recheck([side for side in active if side.reach is None])
        for side in sides:
            side.reach = side.inside[-1].distance if side.reach is None else side.reach
        return sides

    def _recheck(self, sides: Sequence[Side]) -> None:
        """Try again, from a nearer start, the points that were far above their threshold."""
        trials = [
            (side, side.outside.distance)
            for side in sides
            if side.outside
            and side.outside.root > side.threshold + _OVERSHOOT
            and side.outside.distance < 1.5 * side.inside[-1].distance
        ]
        for (side, _), point in zip(trials, self.points(trials), strict=True):
            if point.root < side.threshold:
                side.add(point)

    def points(self, trials: Sequence[tuple[Side, float]]) -> list[ProfilePoint]:
        """Return the profile at each side and distance."""
        points = self._descend(trials, [side.start_at(distance) for side, distance in trials])
        doubted = [i for i, x in enumerate(points) if x.root > trials[i][0].threshold + _OVERSHOOT]
        starts = [trials[i][0].inside[-1].theta for i in doubted]
        again = self._descend([trials[i] for i in doubted], starts)
        for i, point in zip(doubted, again, strict=True):
            points[i] = min(points[i], point, key=lambda each: each.root)
        return points

    def _descend(
        self, trials: Sequence[tuple[Side, float]], guesses: Sequence[np.ndarray]
    ) -> list[ProfilePoint]:
        if not trials:
            return []
        layout, count = self.objective.parameters, len(trials)
        low, high = np.tile(layout.low, (count, 1)), np.tile(layout.high, (count, 1))
        entries = []
        for i, (side, distance) in enumerate(trials):
            if isinstance(at := side.subject.at, int):
                entries.append(i)
                low[i, at] = high[i, at] = side.value(distance)
        thetas, losses = np.clip(guesses, low, high), np.full(count, np.nan)
        if entries:
            limits = low[entries], high[entries]
            found = minimise_many(self.objective, thetas[entries], _OPTIONS, *limits)
            is_settled = found["is_regular"] | (found["ending"] == Ending.NOT_FINITE)
            if self.outcome.is_regular and not self.outcome.evaluator:
                # Plain sums suit this model, so the others are far out in a flat valley. Python
                # is slow to follow that, and gains little: it only matters near the threshold.
                sides = [trials[i][0] for i in entries]
                limit = np.array([side.subject.unit * side.threshold**2 for side in sides])
                shares = (found["total"] / self.objective.count - self.minimum) / limit
                is_settled |= (shares < _NEAR[0]) | (shares > _NEAR[1])
            thetas[entries] = found["theta"]
            losses[entries] = np.where(is_settled, found["total"] / self.objective.count, np.nan)
        # On its own, a descent can whiten its sums.
        for i in np.flatnonzero(np.isnan(losses)).tolist():
            outcome = minimise(self._constrained(*trials[i], low[i], high[i]), thetas[i], _OPTIONS)
            thetas[i], losses[i] = outcome.theta, outcome.loss
        self.lowest = min(self.lowest, losses.min())
        rises = np.maximum(losses - self.minimum, 0).tolist()
        return [
            ProfilePoint(distance, math.sqrt(rise / side.subject.unit), theta)
            for (side, distance), rise, theta in zip(trials, rises, thetas, strict=True)
        ]

    def _constrained(
        self, side: Side, distance: float, low: np.ndarray, high: np.ndarray
    ) -> Objective:
        """Return the objective with a subject fixed: by its bounds, or else by a stiff penalty."""
        objective, subject = self.objective, side.subject
        if isinstance(subject.at, int):
            return objective.with_parameters(low=low, high=high, is_bounded=True)
        stiffness = _STIFFNESS * subject.unit / max(subject.error, distance / _MAX_GROWTH) ** 2
        inputs = {
            _PROFILED_VALUE: np.array(side.value(distance)),
            _PENALTY_WEIGHT: np.array(stiffness),
        }
        term = Traced(_PENALTY_WEIGHT) * (Traced(subject.at) - Traced(_PROFILED_VALUE)) ** 2
        return objective.with_penalty_term(term.node, inputs)
