"""The problem of one chunk: its losses, the earlier rows' quadratic model, and the penalty."""

import math
from collections import deque

import numpy as np

from downslope.methods.lbfgs.iteration import LBFGS, CurvaturePair, Evaluation
from downslope.methods.online.derivatives import row_derivatives
from downslope.methods.online.quadratic import (
    Design,
    DiagonalHessian,
    FullHessian,
    Selection,
    rows_of,
)
from downslope.methods.online.state import PenalisedLoss, StreamState

_TOLERANCE = 0.01  # In squared standard errors.
# A diagonal model is so rough that the tolerance may be that for each row, up to so many.
_MAX_TOLERATED_ROWS = 1000
_MAX_STEPS, _MAX_HALVINGS = 30, 60
_SHORT_STEP = 0.2  # In scores. Over this, the curvature of a likelihood changes by a fifth at most.
_RECENT_ROWS = 100  # The size of the residuals follows about so many.


class ChunkProblem:
    """A `PreconditionedProblem` in the `touched` columns. `past` already counts the new rows."""

    low, high = np.array(-np.inf), np.array(np.inf)

    def __init__(
        self,
        past: StreamState,
        touched: Selection,
        X: Design,
        y: np.ndarray,
        weights: np.ndarray,
        criterion: PenalisedLoss,
        origin: np.ndarray,
    ) -> None:
        self.past, self.touched, self.criterion, self.origin = past, touched, criterion, origin
        self.X, self.transposed, self.weights = X, X.T, weights
        is_label = criterion.loss.target == "classes"
        self.y = y if is_label else y.reshape(len(y), -1)
        self.is_piecewise = not criterion.loss.is_likelihood and not criterion.loss.is_quadratic
        self.is_constrained, self.width = criterion.l1 > 0, 0.0
        self._evaluate(origin)
        if criterion.loss.is_likelihood and "classes" not in criterion.loss.target:
            self._back_off()
        self._follow_residuals(len(y) / min(past.rows, _RECENT_ROWS + len(y)))
        self.earlier, self.earlier_gradient = (
            past.hessian.part(touched),
            rows_of(past.gradient, touched),
        )
        self.reduction = 0.0  # Of the objective, by `minimise`.

    def _back_off(self) -> None:
        """Halve the coefficients while that lowers the rows' loss, to find a start.

        Under a log link, an outlying row can have a loss that overflows. Newton's steps would also
        lower its score by only one at a time.
        """
        for _ in range(_MAX_HALVINGS):
            start, loss = self.evaluated, self.losses @ self.weights
            self._evaluate(np.concatenate([start[:-1] / 2, start[-1:]]))
            if np.isfinite(loss) and not self.losses @ self.weights < loss:
                self._evaluate(start)
                return

    def minimise(self, max_steps: int = _MAX_STEPS) -> np.ndarray:
        """Return the position with the least objective. Raises `OverflowError` on overflow."""
        point = self._descend(self.evaluated, max_steps)
        if not math.isfinite(point.loss + (point.gradient + self.hessian.diagonal()).sum()):
            raise OverflowError("The loss of these rows overflows. Use larger units for X or y.")
        self.point = point
        return point.position

    def minimise_from_zero(self, max_steps: int) -> np.ndarray:
        """Minimise from zero, since at the origin a classifier's curvature may have vanished."""
        self._evaluate(np.zeros_like(self.origin))
        position = self.minimise(max_steps)
        self.reduction = self.at(self.origin).loss - self.at(position).loss
        return position

    def remember(self, is_left_out: np.ndarray | None = None) -> None:
        """Add the rows to the quadratic model, which is then about the position of `minimise`."""
        position = self.point.position
        gradient = self.point.gradient - self.l2 * position
        if is_left_out is not None:
            self._evaluate(position)
            left_out = self.weights * is_left_out
            gradient = gradient - self.transposed @ (self.first_derivatives * left_out).T
            self.weights = self.weights - left_out
            self._add_curvature()
        self._remember(gradient)

    def highest_leverage(self, count: int) -> np.ndarray:
        """Return a mask of the rows whose scores are least well determined."""
        assert isinstance(self.hessian, FullHessian)
        is_high = np.zeros(len(self.weights), bool)
        is_high[self.hessian.score_variances(self.X, self.l2).argsort()[-count:]] = True
        return is_high

    @property
    def score_scale(self) -> float:
        """The change in a score over which the loss bends."""
        loss, squared_gradient = self.past.recent
        return self.criterion.loss.prediction_scale or loss / squared_gradient**0.5

    def chance_reduction(self) -> float:
        """Return how much a sample's own optimum may beat that of the rows it was drawn from.

        The mean is half the dispersion for each parameter. This allows about twice that, for up to
        as many parameters as half the rows.
        """
        count, first = len(self.weights), self.first_derivatives
        curvatures = np.broadcast_to(self._curvatures(), first.shape)
        dispersion = (first**2 @ self.weights).sum() / (curvatures @ self.weights).sum()
        if "classes" in self.criterion.loss.target:  # A sample may be separable.
            dispersion = max(dispersion, 1)
        return dispersion * self.weights.sum() * min((self.origin.size + 4) / count, 0.5)

    def recall(self) -> None:
        """Only remember the rows, for which the origin is the optimum."""
        self._add_curvature()
        self._set_penalty()
        self._remember(self.strengths.balanced(self.origin))

    def _descend(self, position: np.ndarray, max_steps: int) -> Evaluation:
        self._add_curvature()
        self._set_penalty()
        self.preconditioned = self.hessian.solver(self.l2)
        start = self.at(position)
        if (point := self._exact_step(start)) is not None:
            return point
        lbfgs = LBFGS(self, start, np.inf, max_steps)
        is_rough = isinstance(self.hessian, DiagonalHessian)
        rows = min(len(self.weights), _MAX_TOLERATED_ROWS) if is_rough else 1
        lbfgs.descend(rows * _TOLERANCE * self.dispersion)
        self.reduction += start.loss - lbfgs.point.loss
        return lbfgs.point

    def _exact_step(self, start: Evaluation) -> Evaluation | None:
        """Return the end of Newton's step, if the quadratic model is sure to hold that far."""
        is_whole = isinstance(self.hessian, FullHessian) and self.criterion.loss.target != "classes"
        if not (is_whole and self.criterion.loss.is_likelihood) or self.is_constrained:
            return None
        step = -self.preconditioned(start.gradient)
        if not abs(self.X @ step).max() < _SHORT_STEP:
            return None
        reduction = -float(np.vdot(start.gradient, step)) / 2
        self.reduction += reduction
        return Evaluation(start.position + step, start.loss - reduction, 0 * step)

    def _remember(self, gradient: np.ndarray) -> None:
        self.past.gradient[self.touched] = gradient
        self.past.hessian.update(self.touched, self.hessian)

    def _evaluate(self, position: np.ndarray) -> None:
        found = row_derivatives(self.criterion.loss, self.X @ position, self.y, self.width)
        self.losses, self.first_derivatives, self.second_derivatives = found
        self.evaluated = position

    def _follow_residuals(self, share: float) -> None:
        """Set the scale of the loss, and with it the curvature and smoothing of linear pieces."""
        past, (columns, outputs) = self.past, self.origin.shape
        self.unit_curvature, self.dispersion = 1.0, past.weight / past.rows
        is_likelihood, hessian = self.criterion.loss.is_likelihood, past.hessian
        if is_likelihood and isinstance(hessian, FullHessian):
            return
        sizes = self.second_derivatives.sum(0) if is_likelihood else self.losses
        sums = np.array([sizes, (self.first_derivatives**2).sum(0)]) @ self.weights
        sums /= outputs * self.weights.sum()
        if sums.all() and np.isfinite(sums).all():
            share = share if past.recent.all() else 1.0
            past.recent += share * (sums - past.recent)
        loss, squared_gradient = past.recent if past.recent.all() else (1.0, 1.0)
        if (
            isinstance(hessian, DiagonalHessian)
            and not self.is_piecewise
            and past.rows >= _RECENT_ROWS
        ):
            hessian.note_noise(max(squared_gradient / loss, 1) if is_likelihood else loss)
        if is_likelihood:
            return
        self.unit_curvature = squared_gradient / (2 * loss)
        self.dispersion *= min(loss, sums[0])
        if self.is_piecewise:  # As more rows come, narrower smoothing holds enough of them.
            self.width = loss / squared_gradient**0.5 * min(columns / past.rows, 1) ** (1 / 3)
            self._evaluate(self.evaluated)

    def _curvatures(self) -> np.ndarray | float:
        # Linear pieces get half their secant's: too much would stiffen the fit for good.
        return self.unit_curvature / 2 if self.is_piecewise else self.second_derivatives

    def _add_curvature(self) -> None:
        by_row = np.empty(self.first_derivatives.shape)
        np.multiply(self._curvatures(), self.weights, out=by_row)
        self.hessian = self.earlier.plus(self.transposed, by_row)

    def _set_penalty(self) -> None:
        length = self.X.size / len(self.weights)  # Of a sparse matrix, the stored entries.
        self.l1, self.l2 = self.strengths = self.past.penalty(
            self.criterion, self.hessian, self.touched, length, self.unit_curvature
        )

    def at(self, position: np.ndarray) -> Evaluation:
        if position is not self.evaluated:
            self._evaluate(position)
        earlier_gradient, l2_gradient = self.earlier_gradient, self.l2 * position
        loss = self.losses.dot(self.weights) + np.vdot(l2_gradient, position) / 2
        if position is not self.origin:
            step = position - self.origin
            earlier_gradient = earlier_gradient + self.earlier.times(step)
            loss += np.vdot(self.earlier_gradient + earlier_gradient, step) / 2
        if self.is_constrained:
            loss += np.vdot(abs(position).sum(1), self.l1)
        gradient = self.transposed @ (self.first_derivatives * self.weights).T
        gradient += earlier_gradient
        gradient += l2_gradient
        return Evaluation(position, float(loss), gradient)

    def precondition(self, gradient: np.ndarray) -> np.ndarray:
        return self.preconditioned(gradient)

    def refresh(self, point: Evaluation, steps: int, pairs: deque[CurvaturePair]) -> None:
        if self.criterion.loss.is_likelihood:
            self.at(point.position)
            self._add_curvature()
            self.preconditioned = self.hessian.solver(self.l2)

    def rounding(self, point: Evaluation) -> float:
        return 1e-28 * float(np.vdot(self.hessian.diagonal() * point.position, point.position))
