"""The objective in coordinates that suit a descent: only columns in use, centred and scaled."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from downslope.methods.lbfgs import sums
from downslope.methods.lbfgs.scaling import Scaling
from downslope.problem.losses import Softmax, Squared
from downslope.problem.objective import Objective, loss_sums

_EPSILON = np.finfo(float).eps
_LEAST_VARIANCE = 1e-13  # As a share of the mean square, from which it comes by subtraction.
# A loss with straight stretches curves in few rows, and they change. So each is given this share
# of the mean curvature.
_SHARED_CURVATURE = 0.1
# A likelihood's curvature in a column, per row: under the first, its rows are beyond all doubt.
_SATURATED, _LEAST_CURVATURE = 1e-10, 1e-14
_FADED = 0.1  # Once a column's curvature falls by more, the pairs overstate it.
_FAST = 0.05  # If two steps shrink the gain so much, better correlations would not repay.

Pair = tuple[np.ndarray, np.ndarray, float]  # A step, the gradient's change, and their product.


class Point(NamedTuple):
    position: np.ndarray
    loss: float
    gradient: np.ndarray  # Without that of an L1 penalty.


class Space:
    """A position has a row for each column that matters, and in it an entry for each output.

    `variables` are further inputs of the objective's graph.
    """

    def __init__(self, objective: Objective, theta: np.ndarray, **variables: Any) -> None:
        self.objective, self.variables, self.theta = objective, variables, theta.copy()
        layout, penalty = objective.parameters, objective.penalty
        totals, means, squares = sums.column_means(objective, theta, False, **variables)
        places, owners = sums.places_by_output(objective)
        matters = (squares != 0) | (theta != 0) | bool(penalty.own_slopes)
        used = np.flatnonzero(matters[places].any(1))
        self.places, self.owners = places[used], owners[used]
        self.within = [  # The same places, in each variable.
            self.places[self.owners == owner] - layout.slices[each.name].start
            for owner, each in enumerate(layout.moving)
        ]
        self.l1, self.l2, self.low, self.high, means, self.squares = (
            self._taken(each)
            for each in (penalty.l1, penalty.l2, layout.low, layout.high, means, squares)
        )
        self.is_constrained = layout.is_bounded or penalty.has_l1
        self.anchor, self.factors = self._flags(means)
        self.centres = means * bool(len(self.anchor))
        self.centres[self.anchor] = 0
        self.spread = self._centred(means, self.squares, 1.0)
        self.saturated = np.zeros(self.places.shape, bool)
        self.preconditioned = Scaling(self)
        self._scale(totals, totals[0] * self.spread, totals[0])
        start = theta[self.places]
        start[self.anchor] += np.vecdot(self.centres.T, start.T)
        self.start = self.at(start)
        self.preconditioned.sums_to_zero = self._ignores_common_shifts()

    def _taken(self, flat: np.ndarray) -> np.ndarray:
        if flat.strides == (0,):
            return np.broadcast_to(flat[0], self.places.shape)
        return flat[self.places]

    def _flags(self, means: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The anchor, and beside an intercept the levels of each category.

        The anchor's columns add up to one in every row: an intercept, or one for each group. They
        take up the other columns' means, so they must be free to move.
        """
        is_flag = (abs(self.squares - means) <= 1e-9 * means).all(1)
        if self.is_constrained:
            is_flag &= ((self.l1 == 0) & np.isinf(self.low) & np.isinf(self.high)).all(1)
        shares = means[:, 0] * is_flag
        totals, others = np.bincount(self.owners, shares), np.bincount(self.owners, ~is_flag)
        tables = np.flatnonzero((totals > 0.5) & (totals < 1 + 1e-9) & (others == 0))
        levels = [np.flatnonzero(self.owners == table) for table in tables]
        intercept = np.flatnonzero(abs(shares - 1) < 1e-9)[-1:]
        if len(intercept):
            return intercept, [x for x in levels if len(x) > 2 and intercept[0] not in x]
        return next((x for x in levels if shares[x].sum() > 1 - 1e-9), intercept), []

    def _centred(self, means: np.ndarray, squares: np.ndarray, weight: Any) -> np.ndarray:
        centred = squares + self.centres * (self.centres * weight - 2 * means)
        # The squares fall short where one row uses a parameter twice, as repeated entries do.
        centred = np.where(centred < -1e-9 * squares, squares, centred)
        return np.maximum(centred, _LEAST_VARIANCE * squares)

    def _ignores_common_shifts(self) -> bool:
        """Softmax sees only differences between classes: steps along the rest are wasted."""
        if not isinstance(self.objective.graph.loss, Softmax) or self.is_constrained:
            return False
        slope, is_even = self.start.gradient, (self.l2 == self.l2[:, :1]).all()
        is_plain = is_even and slope.shape[1] > 1 and not self.objective.penalty.own_slopes
        slope = slope * np.sqrt(self.preconditioned.inverse.mean(1, keepdims=True))
        return bool(is_plain and abs(slope.sum(1)).sum() <= 1e-6 * abs(slope).sum())

    def theta_of(self, position: np.ndarray) -> np.ndarray:
        """Its result lasts until the next call."""
        self.theta[self.places] = position
        self.theta[self.places[self.anchor]] -= np.vecdot(self.centres.T, position.T)
        return self.theta

    def at(self, position: np.ndarray) -> Point:
        objective, theta = self.objective, self.theta_of(position)
        total, *slopes = objective.sums(loss_sums(objective.graph, True))(theta, **self.variables)
        loss, penalty = total / objective.count, objective.penalty
        gradient = np.concatenate([x.take(at) for x, at in zip(slopes, self.within, strict=True)])
        gradient /= objective.count
        if penalty.own_slopes:
            gradient += penalty.smooth_gradient(theta)[self.places]
            loss = loss + penalty.value(theta)
        else:  # The same, on the columns in use alone.
            values = theta[self.places]
            pull = self.l2 * values
            gradient += pull
            loss = loss + np.vdot(pull, values) / 2 + penalty.constant
            loss += np.vdot(self.l1, abs(values)) if penalty.has_l1 else 0
        gradient -= self.centres * gradient[self.anchor].sum(0)
        return Point(position, float(loss), gradient)

    def _scale(self, totals: np.ndarray, diagonal: np.ndarray, weight: Any) -> None:
        curvature, slope_squared, loss = totals
        kind = self.objective.graph.loss
        if kind.is_likelihood:
            self.saturated = diagonal < _SATURATED * self.spread
            diagonal = np.maximum(diagonal, _LEAST_CURVATURE * self.spread)
        elif not isinstance(kind, Squared):
            weight = curvature = max(curvature, slope_squared / (2 * loss) if loss else 0)
            diagonal += _SHARED_CURVATURE * curvature * self.spread
        self.curvature = curvature
        self.dispersion = slope_squared / curvature if curvature else 0.0
        self.preconditioned.set_diagonal(diagonal, np.maximum(weight, 1e-300))

    def measure(self, point: Point, passes: int, pairs: deque[Pair]) -> None:
        """Take the curvature anew. The centres follow it; the point and pairs change to match."""
        theta, loss = self.theta_of(point.position), self.objective.graph.loss
        if not isinstance(loss, Squared):
            totals, *columns = sums.column_means(self.objective, theta, True, **self.variables)
            means, squares = (each[self.places] for each in columns)
            weight, before = means[self.anchor].sum(0), self.preconditioned.inverse
            if loss.is_likelihood and (weight > 0).all():
                self._recentre(means / weight, [(point.position, point.gradient, 0.0), *pairs])
            self._scale(totals, self._centred(means, squares, weight), weight)
            if loss.is_likelihood:
                _fade(pairs, before / self.preconditioned.inverse)
        is_fast = len(pairs) > 2 and pairs[-1][2] < _FAST * pairs[-3][2]
        if not self.is_constrained and not (is_fast and self.preconditioned.block):
            self.preconditioned.measure_correlations(passes)

    def _recentre(self, centres: np.ndarray, pairs: list[Pair]) -> None:
        centres[self.anchor] = 0
        shift, self.centres = centres - self.centres, centres
        for step, change, _ in pairs:
            step[self.anchor] += np.vecdot(shift.T, step.T)
            change -= shift * change[self.anchor].sum(0)

    def gradient_norm(self, point: Point) -> float:
        """In the parameters' own coordinates."""
        return float(
            np.linalg.norm(point.gradient + self.centres * point.gradient[self.anchor].sum(0))
        )

    def rounding(self, point: Point) -> float:
        """The loss that the predictions' rounding alone would cause."""
        theta = self.theta_of(point.position)[self.places]
        return 100 * _EPSILON**2 * self.curvature * float(np.vdot(theta * self.squares, theta))


def _fade(pairs: deque[Pair], ratios: np.ndarray) -> None:
    """Shrink the gradient's old changes in entries whose curvature has shrunk."""
    faded = np.nonzero(ratios < _FADED)
    for _ in range(len(pairs) if len(faded[0]) else 0):
        step, change, _ = pairs.popleft()
        change[faded] *= ratios[faded]
        if (curve := float(np.vdot(step, change))) > 0:
            pairs.append((step, change, curve))
