"""One chunk of a stream as a small problem: the past's parabola, the new losses and the penalty."""

from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from downslope.graph.interpret import evaluate
from downslope.graph.nodes import ONE, Node, column, variable
from downslope.graph.tracer import Traced
from downslope.methods.lbfgs.iteration import LBFGS, CurvaturePair, Evaluation
from downslope.methods.lbfgs.sums import loss_derivatives
from downslope.methods.newton.kinks import WIDTHS, is_piecewise_linear, rounded
from downslope.methods.online.quadratic import Diagonal, Full, Parabola
from downslope.problem.losses import Loss, Squared
from downslope.problem.objective import RowGraph

_TOLERANCE = 0.01  # In squared standard errors.
_MAX_STEPS = 30
_SHORT_ROW = 25  # Entries. Before any data, a score is then expected within five or so.
_SURE_SCORE, _JUMP = 3, 20  # A typical row that scores their product is on another scale.
_SIZED_ROWS = 10  # Fewer say little of the size of a column.
_RECENT_ROWS = 100  # The size of the residuals follows about so many.


class Goal(NamedTuple):
    loss: Loss
    l1: float
    l2: float
    is_standardised: bool  # Whether the penalty is on the coefficients of standardised columns.


@dataclass
class Past:
    """Arrays have a row for each column, and last one for the intercept."""

    parabola: Parabola
    slope: np.ndarray  # The parabola's, at the present coefficients.
    filled: np.ndarray  # The rows in which a column was not zero.
    least_size: np.ndarray  # The least of its typical squares so far, each over `filled` squared.
    recent: np.ndarray  # New rows' mean loss (of a likelihood, curvature) and squared slope.
    weight: float = 0.0
    rows: float = 0.0


@lru_cache(maxsize=32)
def _derivatives(loss: Loss, outputs: int) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """From (scores, targets, widths of corners) to a row's (loss, slopes, curvatures)."""
    scores = column("scores", (outputs,))
    target = column("y", () if loss.target == "classes" else (outputs,))
    losses = loss(Traced(scores, 0), Traced(target, 0))
    total = losses.sum(1) if losses.ndim > 1 else losses
    graph = RowGraph((), scores, target, ONE, loss, total.node)
    graph, gaps = rounded(graph) if is_piecewise_linear(graph) else (graph, ())
    slope, curvature = loss_derivatives(graph)
    widths = variable(WIDTHS, (max(len(gaps), 1),))
    return (scores, target, widths), (graph.unweighted, slope.node, curvature.node)


class Chunk:
    """A landscape for `Search`, in the columns that are `touched`. The `past` counts its rows."""

    low, high = np.array(-np.inf), np.array(np.inf)

    def __init__(
        self, past: Past, touched: Any, X: Any, y: Any, weights: Any, goal: Goal, origin: Any
    ) -> None:
        self.past, self.touched, self.goal, self.origin = past, touched, goal, origin
        self.X, self.transposed, self.weights = X, X.T, weights
        self.y = (y if goal.loss.target == "classes" else y.reshape(len(y), -1).T).astype(float)
        self.is_straight = not goal.loss.is_likelihood and not isinstance(goal.loss, Squared)
        self.is_constrained, self.width = goal.l1 > 0, 0.0
        if isinstance(past.parabola, Diagonal) and "classes" in goal.loss.target:
            self._follow_jump()
        self._evaluate(origin)
        self._follow_residuals(len(y) / min(past.rows, _RECENT_ROWS + len(y)))
        self.earlier, self.earlier_slope = past.parabola.part(touched), past.slope[touched]

    def _follow_jump(self) -> None:
        """If the columns have grown vastly, treat the earlier rows as if they had been as large.

        Else the curvature of the first few mistakes would set a diagonal fast for good.
        """
        scores = self.X @ self.origin - self.origin[-1]
        growth = float(np.median(abs(scores))) / _SURE_SCORE
        if growth > _JUMP:
            factors = np.append(np.full(len(self.origin) - 1, growth), 1)[:, None]
            self.origin /= factors
            self.past.slope[self.touched] *= factors
            earlier = self.past.parabola.part(self.touched)
            assert isinstance(earlier, Diagonal)
            grown = Diagonal(earlier.sums * factors, earlier.squares * factors**2)
            self.past.parabola.update(self.touched, grown)

    def learn(self) -> np.ndarray:
        """The new position."""
        is_first = self.past.rows == len(self.weights)
        point = self._descend(self.origin)
        # The first residuals are those of a model that knew nothing, and give the wrong scale.
        while is_first and self.goal.loss.of_residual and self.past.rows > 2 * len(self.origin):
            before, self.width = self.past.recent[0], 0.0
            self._evaluate(point.position)
            self._follow_residuals(1.0)
            point = self._descend(point.position)
            if not self.past.recent[0] < before / 2:
                break
        slope = point.gradient
        if not isinstance(self.both, Full):  # A diagonal would overshoot on what is left over.
            slope = self._balanced(point.position, slope)
        self._remember(slope - self.l2 * point.position)
        return point.position

    def recall(self) -> None:
        """Only remember the rows, for which the origin is the optimum."""
        self._add_curvature()
        self._set_penalty()
        self._remember(self._balanced(self.origin, 0.0) - self.l2 * self.origin)

    def _balanced(self, position: np.ndarray, slope: Any) -> np.ndarray:
        """The nearest slope with which a position would be the optimum."""
        at_zero = np.clip(slope, -self.l1, self.l1)
        return np.where(position == 0, at_zero, -self.l1 * np.sign(position))

    def _descend(self, position: np.ndarray) -> Evaluation:
        self._add_curvature()
        self._set_penalty()
        self.preconditioned = self.both.solver(self.l2)
        search = LBFGS(self, self.at(position), np.inf, _MAX_STEPS)
        search.descend(_TOLERANCE * self.dispersion)
        if self.goal.loss.is_likelihood and search.steps > 2:
            self._evaluate(search.point.position)
            self._add_curvature()
        return search.point

    def _remember(self, slope: np.ndarray) -> None:
        self.past.slope[self.touched] = slope
        self.past.parabola.update(self.touched, self.both)

    def _evaluate(self, position: np.ndarray) -> None:
        (scores, target, widths), outputs = _derivatives(self.goal.loss, position.shape[1])
        inputs = {scores: (self.X @ position).T, target: self.y}
        if self.is_straight:
            inputs[widths] = np.full((*widths.shape, 1), self.width)
        self.losses, self.slopes, self.curvatures = evaluate(outputs, inputs)
        self.evaluated = position

    def _follow_residuals(self, share: float) -> None:
        """Set the scale of the loss, and with it the curvature and width of straight pieces."""
        past, (columns, outputs) = self.past, self.origin.shape
        self.unit_curvature, self.dispersion = 1.0, past.weight / past.rows
        is_likelihood, parabola = self.goal.loss.is_likelihood, past.parabola
        if is_likelihood and isinstance(parabola, Full):
            return
        sizes = self.curvatures.sum(0) if is_likelihood else self.losses
        sums = np.array([sizes, (self.slopes**2).sum(0)]) @ self.weights
        sums /= outputs * self.weights.sum()
        if sums.all() and np.isfinite(sums).all():
            share = share if past.recent.all() else 1.0
            past.recent += share * (sums - past.recent)
        loss, slope_squared = past.recent if past.recent.all() else (1.0, 1.0)
        if isinstance(parabola, Diagonal) and not self.is_straight and past.rows >= _RECENT_ROWS:
            parabola.note_noise(max(slope_squared / loss, 1) if is_likelihood else loss)
        if is_likelihood:
            return
        self.unit_curvature = slope_squared / (2 * loss)
        self.dispersion *= min(loss, sums[0])
        if self.is_straight:  # As more rows come, narrower corners hold enough of them.
            self.width = loss / slope_squared**0.5 * min(columns / past.rows, 1) ** (1 / 3)
            self._evaluate(self.evaluated)

    def _add_curvature(self) -> None:
        # Straight pieces get half their secant's: too much would stiffen the fit for good.
        curvatures = self.unit_curvature / 2 if self.is_straight else self.curvatures
        by_row = np.multiply(curvatures, self.weights, out=np.empty(self.slopes.shape))
        self.both = self.earlier.plus(self.transposed, by_row)

    def _set_penalty(self) -> None:
        past, (loss, l1, l2, is_standardised) = self.past, self.goal
        variance = self.both.variances()[:, None]
        unit = variance if is_standardised else np.ones_like(variance)
        self.l1, self.l2 = past.weight * l1 * np.sqrt(unit), past.weight * l2 * unit
        if not (isinstance(loss, Squared) and isinstance(self.both, Full)):
            # A parabola taken at an overfitted point would mislead for long. So a column is held
            # back by the weight of a row in which it occurs, or of several if the rows are long.
            filled = np.maximum(past.filled[self.touched, None], 1)
            one_row = past.weight * variance / filled
            if not loss.is_likelihood:  # It grows slowly, lest large rows undo what was learnt.
                least = np.fmin(past.least_size[self.touched], one_row / filled**2)
                is_known = (filled >= _SIZED_ROWS) & (least > 0)
                past.least_size[self.touched] = np.where(is_known, least, np.inf)
                one_row = least * filled**2
            length = getattr(self.X, "nnz", self.X.size) / len(self.weights)
            self.l2 = np.maximum(
                self.l2, max(length / _SHORT_ROW, 1) * self.unit_curvature * one_row
            )
        self.l1[-1] = self.l2[-1] = 0

    def at(self, position: np.ndarray) -> Evaluation:
        if position is not self.evaluated:
            self._evaluate(position)
        step, pull = position - self.origin, self.l2 * position
        bend = self.earlier.times(step)
        loss = self.losses @ self.weights + np.vdot(self.earlier_slope + bend / 2, step)
        loss += np.vdot(pull, position) / 2
        if self.is_constrained:
            loss += (self.l1 * abs(position)).sum()
        slope = self.transposed @ (self.slopes * self.weights).T + self.earlier_slope + bend
        return Evaluation(position, float(loss), slope + pull)

    def precondition(self, gradient: np.ndarray) -> np.ndarray:
        return self.preconditioned(gradient)

    def refresh(self, point: Evaluation, steps: int, pairs: deque[CurvaturePair]) -> None:
        if self.goal.loss.is_likelihood:
            self.at(point.position)
            self._add_curvature()
            self.preconditioned = self.both.solver(self.l2)

    def rounding(self, point: Evaluation) -> float:
        return 1e-28 * float(np.vdot(self.both.diagonal() * point.position, point.position))
