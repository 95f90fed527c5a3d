"""An objective as L-BFGS sees it: in centred coordinates, with a preconditioner."""

from collections import deque

import numpy as np

from downslope.methods.lbfgs import sums
from downslope.methods.lbfgs.coordinates import Coordinates
from downslope.methods.lbfgs.iteration import CurvaturePair, Evaluation
from downslope.methods.lbfgs.preconditioner import Preconditioner
from downslope.problem.objective import Objective, loss_sums

_EPSILON = np.finfo(float).eps
# A loss with linear stretches curves in few rows, and they change. So each row is given this share
# of the mean curvature.
_SHARED_CURVATURE = 0.1
# A likelihood's curvature in a column, per row: under the first, its rows are beyond all doubt.
_SATURATED, _MIN_CURVATURE = 1e-10, 1e-14
_FAST = 0.05  # If two steps shrink the reduction so much, better correlations would not repay.


class CentredObjective(Coordinates):
    """A `PreconditionedProblem`. `variables` are further inputs of the objective's graph."""

    def __init__(self, objective: Objective, theta: np.ndarray, **variables: np.ndarray) -> None:
        super().__init__(objective, theta, variables)
        layout = objective.parameters
        self._places_in_parameters = [
            self.places[self.owners == owner] - layout.slices[each.name].start
            for owner, each in enumerate(layout.moving)
        ]
        self.saturated = np.zeros(self.places.shape, bool)
        self.preconditioner = Preconditioner(self)
        self._set_curvature(self.totals, self.totals[0] * self.variances, self.totals[0])
        self.start = self.at(self.position_of(theta))
        self.preconditioner.sums_to_zero = self._ignores_common_shifts()

    def at(self, position: np.ndarray) -> Evaluation:
        objective, theta = self.objective, self.theta_of(position)
        total, *parts = objective.sums(loss_sums(objective.graph, True))(theta, **self.variables)
        loss, penalty = total / objective.count, objective.penalty
        gradient = self._in_use(parts)
        if penalty.own_slopes:
            gradient += penalty.smooth_gradient(theta)[self.places]
            loss = loss + penalty.value(theta)
        else:  # The same, on the columns in use alone.
            values = theta[self.places]
            l2_gradient = self.l2 * values
            gradient += l2_gradient
            loss = loss + np.vdot(l2_gradient, values) / 2 + penalty.constant
            if penalty.has_l1:
                loss += np.vdot(self.l1, abs(values))
        gradient -= self.centres * gradient[self.intercept].sum(0)
        return Evaluation(position, float(loss), gradient)

    def hessian_times(self, position: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Multiply by the Hessian of the loss and the L2 penalty, in one pass."""
        objective, along = self.objective, self.theta_of(direction).copy()
        named = objective.parameters.inputs(along)
        inputs = {sums.DIRECTION + name: values for name, values in named.items()}
        parts = objective.sums(sums.hessian_product(objective.graph))(
            self.theta_of(position), **inputs, **self.variables
        )
        product = self._in_use(parts) + self.l2 * along[self.places]
        return product - self.centres * product[self.intercept].sum(0)

    def _in_use(self, sums_by_parameter: list[np.ndarray]) -> np.ndarray:
        """Return sums over rows as means, laid out like a position."""
        pairs = zip(sums_by_parameter, self._places_in_parameters, strict=True)
        means = np.concatenate([each.take(places) for each, places in pairs])
        means /= self.objective.count
        return means

    def precondition(self, gradient: np.ndarray) -> np.ndarray:
        return self.preconditioner(gradient)

    def refresh(self, point: Evaluation, steps: int, pairs: deque[CurvaturePair]) -> None:
        theta, loss = self.theta_of(point.position), self.objective.graph.loss
        if not loss.is_quadratic:
            totals, *columns = sums.column_means(self.objective, theta, True, **self.variables)
            means, squares = (each[self.places] for each in columns)
            weight = means[self.intercept].sum(0)
            if loss.is_likelihood and (weight > 0).all():
                self._recentre(means / weight, point, pairs)
            self._set_curvature(totals, self.centred_squares(means, squares, weight), weight)
        is_fast = len(pairs) > 2 and pairs[-1].curvature < _FAST * pairs[-3].curvature
        if not self.is_constrained and not (is_fast and self.preconditioner.dense):
            self.preconditioner.measure_correlations(steps)

    def rounding(self, point: Evaluation) -> float:
        theta = self.theta_of(point.position)[self.places]
        return 100 * _EPSILON**2 * self.curvature * float(np.vdot(theta * self.squares, theta))

    def gradient_norm(self, point: Evaluation) -> float:
        """Return the norm of the gradient with respect to theta."""
        gradient = point.gradient + self.centres * point.gradient[self.intercept].sum(0)
        return float(np.linalg.norm(gradient))

    def _ignores_common_shifts(self) -> bool:
        """Return whether only differences between classes matter, so that other steps are idle."""
        if self.objective.graph.loss.target != "classes" or self.is_constrained:
            return False
        gradient, is_even = self.start.gradient, (self.l2 == self.l2[:, :1]).all()
        is_plain = is_even and gradient.shape[1] > 1 and not self.objective.penalty.own_slopes
        gradient = gradient * np.sqrt(self.preconditioner.inverse.mean(1, keepdims=True))
        return bool(is_plain and abs(gradient.sum(1)).sum() <= 1e-6 * abs(gradient).sum())

    def _set_curvature(
        self, totals: np.ndarray, diagonal: np.ndarray, weight: np.ndarray | float
    ) -> None:
        """Take the Hessian's diagonal, and `weight`, the curvature in a shift of all rows."""
        curvature, squared_gradient, mean_loss = totals
        loss = self.objective.graph.loss
        if loss.is_likelihood:
            self.saturated = diagonal < _SATURATED * self.variances
            diagonal = np.maximum(diagonal, _MIN_CURVATURE * self.variances)
        elif not loss.is_quadratic:
            secant = squared_gradient / (2 * mean_loss) if mean_loss else 0
            weight = curvature = max(curvature, secant)
            diagonal += _SHARED_CURVATURE * curvature * self.variances
        self.curvature = curvature
        self.dispersion = squared_gradient / curvature if curvature else 0.0
        self.preconditioner.set_diagonal(diagonal, np.maximum(weight, 1e-300))

    def _recentre(
        self, centres: np.ndarray, point: Evaluation, pairs: deque[CurvaturePair]
    ) -> None:
        """Change the centres, and put the point and the pairs in the new coordinates."""
        centres[self.intercept] = 0
        shift, self.centres = centres - self.centres, centres
        for step, gradient in [(point.position, point.gradient), *(x[:2] for x in pairs)]:
            step[self.intercept] += np.vecdot(shift.T, step.T)
            gradient -= shift * gradient[self.intercept].sum(0)
