"""The objective in coordinates that suit a descent: only columns in use, centred and scaled."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy

from downslope.methods.wide import sums
from downslope.problem.losses import Softmax, Squared
from downslope.problem.objective import Objective, loss_sums

_EPSILON = np.finfo(float).eps
_LEAST_VARIANCE = 1e-13  # As a share of the mean square, from which it comes by subtraction.
# A loss with straight stretches curves in few rows, and they change. So each is given this share
# of the mean curvature.
_SHARED_CURVATURE = 0.1
_GRAM_SPEED = 16  # Products of a Gram matrix that cost as much as one cell does in a pass.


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
        places, owners = self._places_by_output()
        matters = (squares != 0) | (theta != 0) | bool(penalty.own_slopes)
        used = np.flatnonzero(matters[places].any(1))
        self.places, self.owners = places[used], owners[used]
        self.l1, self.l2, self.low, self.high, means, self.squares = (
            self._taken(each)
            for each in (penalty.l1, penalty.l2, layout.low, layout.high, means, squares)
        )
        self.is_constrained = layout.is_bounded or penalty.has_l1
        self.anchor = self._anchor(means)
        self.centres = means * bool(len(self.anchor))
        self.centres[self.anchor] = 0
        self.spread = self._centred(means, self.squares, 1.0)
        self.block: tuple[np.ndarray, np.ndarray] | None = None
        self.sums_to_zero = False
        self._scale(totals, totals[0] * self.spread)
        start = theta[self.places]
        start[self.anchor] += np.vecdot(self.centres, start, axis=0)
        self.start = self.at(start)
        self.sums_to_zero = self._ignores_common_shifts()

    def _taken(self, flat: np.ndarray) -> np.ndarray:
        if flat.strides == (0,):
            return np.broadcast_to(flat[0], self.places.shape)
        return flat[self.places]

    def _places_by_output(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions in theta as a table, and the variable that owns each row of it."""
        graph, layout = self.objective.graph, self.objective.parameters
        tables = [
            np.arange(layout.slices[x.name].start, layout.slices[x.name].stop).reshape(x.shape)
            for x in layout.moving
        ]
        axes = sums.output_axes(graph)
        if axes is not None:
            tables = [np.moveaxis(x, axis, -1) for x, axis in zip(tables, axes, strict=True)]
        tables = [x.reshape(-1, 1 if axes is None else graph.prediction.size) for x in tables]
        owners = np.repeat(np.arange(len(tables), dtype=np.int16), [len(x) for x in tables])
        return np.concatenate(tables), owners

    def _anchor(self, means: np.ndarray) -> np.ndarray:
        """Columns that add up to one in every row: an intercept, or one for each group.

        They take up the other columns' means, so they must be free to move.
        """
        is_flag = (abs(self.squares - means) <= 1e-9 * means).all(1)
        if self.is_constrained:
            is_flag &= ((self.l1 == 0) & np.isinf(self.low) & np.isinf(self.high)).all(1)
        shares = means[:, 0] * is_flag
        whole = np.flatnonzero(abs(shares - 1) < 1e-9)[-1:]
        tables = np.flatnonzero(abs(np.bincount(self.owners, shares) - 1) < 1e-9)
        if len(whole) or not len(tables):
            return whole
        return np.flatnonzero(is_flag & (self.owners == tables[0]))

    def _centred(self, means: np.ndarray, squares: np.ndarray, weight: Any) -> np.ndarray:
        centred = squares + self.centres * (self.centres * weight - 2 * means)
        return np.maximum(centred, _LEAST_VARIANCE * squares)

    def _ignores_common_shifts(self) -> bool:
        """Softmax sees only differences between classes: steps along the rest are wasted."""
        if not isinstance(self.objective.graph.loss, Softmax) or self.is_constrained:
            return False
        slope, is_even = self.start.gradient, (self.l2 == self.l2[:, :1]).all()
        is_plain = is_even and slope.shape[1] > 1 and not self.objective.penalty.own_slopes
        slope = slope * np.sqrt(self.inverse.mean(1, keepdims=True))
        return bool(is_plain and abs(slope.sum(1)).sum() <= 1e-6 * abs(slope).sum())

    def theta_of(self, position: np.ndarray) -> np.ndarray:
        """Its result lasts until the next call."""
        self.theta[self.places] = position
        self.theta[self.places[self.anchor]] -= np.vecdot(self.centres, position, axis=0)
        return self.theta

    def at(self, position: np.ndarray) -> Point:
        objective, theta = self.objective, self.theta_of(position)
        total, *slopes = objective.sums(loss_sums(objective.graph, True))(theta, **self.variables)
        loss, gradient = total / objective.count, sums.joined(slopes, objective.count)
        penalty = objective.penalty
        if penalty.own_slopes:
            gradient = (gradient + penalty.smooth_gradient(theta))[self.places]
            loss = loss + penalty.value(theta)
        else:  # The same, on the columns in use alone.
            values, gradient = theta[self.places], gradient[self.places]
            pull = self.l2 * values
            gradient += pull
            loss = loss + np.vdot(pull, values) / 2 + penalty.constant
            loss += np.vdot(self.l1, abs(values)) if penalty.has_l1 else 0
        gradient -= self.centres * gradient[self.anchor].sum(0)
        return Point(position, float(loss), gradient)

    def _scale(self, totals: np.ndarray, diagonal: np.ndarray) -> None:
        curvature, slope_squared, loss = totals
        loss_kind = self.objective.graph.loss
        if not loss_kind.is_likelihood and not isinstance(loss_kind, Squared):
            secant = slope_squared / (2 * loss) if loss else 0
            curvature = max(curvature, secant)
            diagonal += _SHARED_CURVATURE * curvature * self.spread
        self.curvature = curvature
        self.dispersion = slope_squared / curvature if curvature else 0.0
        diagonal += self.l2 + self.centres**2 * self.l2[self.anchor].sum(0)
        flat = ~(diagonal > 1e-300)
        diagonal[flat] = 1.0 if flat.all() else diagonal[~flat].mean()
        self.inverse = 1 / diagonal

    def measure(self, point: Point, passes: int) -> None:
        """Take the curvature anew, at a cost within that of the `passes` made so far."""
        theta = self.theta_of(point.position)
        totals, means, squares = sums.column_means(self.objective, theta, True, **self.variables)
        means, squares = means[self.places], squares[self.places]
        self._scale(totals, self._centred(means, squares, means[self.anchor].sum(0)))
        if not self.is_constrained:
            self._measure_correlations(passes)

    def _measure_correlations(self, passes: int) -> None:
        objective, (dense, gram) = self.objective, sums.dense_gram(self.objective.graph)
        if gram is None:
            return
        width, outputs = gram.shape[0], self.places.shape[1]
        affordable = passes * objective.count * outputs**0.5 * _GRAM_SPEED / width - width
        if affordable < min(objective.count, 8 * width):
            return
        places, owners = self._places_by_output()
        first, members = (
            places[np.isin(owners, dense), 0],
            np.flatnonzero(np.isin(self.owners, dense)),
        )
        in_use = np.isin(first, self.places[members, 0])
        centres = np.zeros(width)
        centres[in_use] = self.centres[members, 0]
        part = objective.part(int(affordable), np.random.default_rng(passes))
        (upper,) = part.sums([gram])(self.theta, **self.variables, **{sums.CENTRES: centres})
        matrix = np.triu(upper[np.ix_(in_use, in_use)]) / part.count
        matrix[np.diag_indices(len(matrix))] += self.l2[members].mean(1)
        sizes = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        matrix /= np.outer(sizes, sizes)
        # Rare columns can look alike in a sample by chance, so it is trusted only so far.
        np.fill_diagonal(matrix, 1 + 1e-10 + 1e-3 * (part.count < objective.count))
        factor, failed = scipy.linalg.lapack.dpotrf(matrix)
        self.block = None if failed else (members, factor)

    def preconditioned(self, gradient: np.ndarray) -> np.ndarray:
        """A cheap inverse of the Hessian, times a gradient."""
        step = gradient * self.inverse
        if self.block is not None:
            members, factor = self.block
            roots = np.sqrt(self.inverse[members])
            scaled = roots * gradient[members]
            step[members] = roots * scipy.linalg.cho_solve(
                (factor, False), scaled, check_finite=False
            )
        if self.sums_to_zero:
            step -= step.mean(1, keepdims=True)
        return step

    def gradient_norm(self, point: Point) -> float:
        """In the parameters' own coordinates."""
        return float(
            np.linalg.norm(point.gradient + self.centres * point.gradient[self.anchor].sum(0))
        )

    def rounding(self, point: Point) -> float:
        """The loss that the predictions' rounding alone would cause."""
        theta = self.theta_of(point.position)[self.places]
        return 100 * _EPSILON**2 * self.curvature * float(np.vdot(theta * self.squares, theta))
