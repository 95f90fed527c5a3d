"""Learning a linear model chunk by chunk, with no rate to choose.

The earlier rows' loss is remembered as a parabola about the coefficients. Each chunk's loss is
added to it, and the sum is minimised. For least squares on few columns that is exact. No step
depends on the columns' units, and a chunk on a new scale cannot make it overshoot.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from downslope.data.rows import Rows, is_sparse
from downslope.estimators.parabola import Diagonal, Full, Parabola
from downslope.graph.gradient import gradient
from downslope.graph.interpret import evaluate
from downslope.graph.nodes import ONE, Node, column, variable
from downslope.graph.tracer import Traced
from downslope.methods.newton.kinks import WIDTHS, is_piecewise_linear, rounded
from downslope.methods.wide.search import Search
from downslope.methods.wide.space import Point
from downslope.methods.wide.sums import slope_and_curvature
from downslope.problem.losses import Loss, Squared
from downslope.problem.objective import RowGraph

_MOST_FULL_CELLS = 1 << 17  # Of the curvature matrices. Factoring them takes about a millisecond.
_PIECE_CELLS = 1 << 19  # A large chunk is taken in pieces, so that temporaries stay small.
_RECALLED_ROWS = 4096  # They stand for the rows of a whole fit.
_TOLERANCE = 0.01  # In squared standard errors. What is left over carries on to the next chunk.
_MOST_STEPS = 30
_RECENT_ROWS = 100  # The size of the residuals follows about so many.


class Shrinkage(NamedTuple):
    l1: float
    l2: float
    is_standardised: bool  # Whether they apply to the coefficients of standardised columns.


class _Derivatives(NamedTuple):
    inputs: tuple[Node, Node, Node]  # Scores, targets, and the width of corners.
    outputs: tuple[Node, Node, Node]  # A row's loss, its slopes and its curvatures.


@lru_cache(maxsize=32)
def _derivatives(loss: Loss, outputs: int) -> _Derivatives:
    scores = column("scores", (outputs,))
    target = column("y", () if loss.target == "classes" else (outputs,))
    losses = loss(Traced(scores, 0), Traced(target, 0))
    graph = RowGraph(
        (), scores, target, ONE, loss, (losses.sum(1) if losses.ndim > 1 else losses).node
    )
    graph, gaps = rounded(graph) if is_piecewise_linear(graph) else (graph, ())
    slope, curvature = slope_and_curvature(graph)
    widths = variable(WIDTHS, (max(len(gaps), 1),))
    return _Derivatives((scores, target, widths), (graph.unweighted, slope.node, curvature.node))


class Stream:
    """All that is kept of the earlier rows. Its size follows the columns alone."""

    def __init__(self, X: Any, outputs: int, has_intercept: bool) -> None:
        width = X.shape[1] + 1
        is_full = outputs * width**2 <= _MOST_FULL_CELLS
        self.past: Parabola = (Full if is_full else Diagonal).flat(width, outputs)
        self.slope = np.zeros((width, outputs))  # The parabola's, at the coefficients.
        self.filled = np.zeros(width)  # For each column, the rows in which it is not zero.
        self.weight, self.rows, self.has_intercept = 0.0, 0, has_intercept
        self.recent = np.zeros(2)  # The mean loss and squared slope, before learning from them.
        self.origin = None  # Columns are measured from here, so that an offset costs no digits.
        if has_intercept and (is_full or not is_sparse(X)):
            first = X[:_RECENT_ROWS]
            self.origin = np.median(first.toarray() if is_sparse(X) else first, axis=0).astype(
                float
            )

    def learn(
        self, X: Any, y: Any, weights: Any, loss: Loss, shrinkage: Shrinkage, w: Any, b: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The new coefficients and intercepts."""
        theta, rows = _stacked(w, b), X.shape[0]
        cells = X.nnz if self.origin is None and is_sparse(X) else rows * X.shape[1]
        pieces = min(cells // _PIECE_CELLS + 1, rows) if isinstance(self.past, Full) else 1
        with np.errstate(all="ignore"):
            for first in range(pieces):  # Every piece spans the chunk, which may be sorted.
                part = [
                    x if x is None or pieces == 1 else x[first::pieces] for x in (X, y, weights)
                ]
                if part[2] is None or part[2].any():
                    _Chunk(self, *part, loss, shrinkage, theta).learn()
        return theta[:-1].reshape(w.shape), theta[-1].reshape(np.shape(b))

    def recall(
        self, X: Any, y: Any, weights: Any, loss: Loss, shrinkage: Shrinkage, w: Any, b: Any
    ) -> None:
        """Remember the rows of a finished fit, by a sample of them."""
        rows = X.shape[0]
        total = rows if weights is None else weights.sum()
        most = (
            _RECALLED_ROWS if is_sparse(X) else min(_RECALLED_ROWS, _PIECE_CELLS // X.shape[1] + 1)
        )
        counted = np.arange(rows) if weights is None else np.flatnonzero(weights)
        (taken,) = Rows({"": counted}, len(counted)).scattered(most).columns.values()
        shares = np.ones(len(taken)) if weights is None else weights[taken]
        with np.errstate(all="ignore"):
            shares = shares * (total / shares.sum())
            _Chunk(self, X[taken], y[taken], shares, loss, shrinkage, _stacked(w, b)).recall()
        self.filled *= rows / self.rows
        self.rows = rows


def _stacked(w: np.ndarray, b: Any) -> np.ndarray:
    return np.concatenate([w.reshape(len(w), -1), np.reshape(b, (1, -1))])


class _Chunk:
    """The past's parabola, plus some rows' losses, plus the penalty: a space for `Search`.

    A position has a row for each column that the chunk touches, and last the intercepts.
    """

    def __init__(
        self,
        stream: Stream,
        X: Any,
        y: Any,
        weights: Any,
        loss: Loss,
        shrinkage: Shrinkage,
        theta: Any,
    ) -> None:
        self.stream, self.theta, self.loss, self.shrinkage = stream, theta, loss, shrinkage
        self.touched, self.X = self._design(X)
        self.origin = theta[self.touched].copy()
        if stream.origin is not None:
            self.origin[-1] += stream.origin @ theta[:-1]
        self.past, self.past_slope = stream.past.part(self.touched), stream.slope[self.touched]
        self.weights = np.ones(len(y)) if weights is None else weights
        self.derivatives = _derivatives(loss, theta.shape[1])
        self.y = (
            y.astype(float) if loss.target == "classes" else y.reshape(len(y), -1).T.astype(float)
        )
        self.is_straight = not loss.is_likelihood and not isinstance(loss, Squared)
        stream.weight += self.weights.sum()
        stream.rows += len(y)
        stream.filled[self.touched] += (
            np.bincount(self.X.indices, minlength=len(self.origin))
            if is_sparse(self.X)
            else np.append(np.count_nonzero(X.toarray() if is_sparse(X) else X, axis=0), len(y))
        )
        self.is_constrained, self.low, self.high = shrinkage.l1 > 0, -np.inf, np.inf
        self.l1 = self.l2 = np.zeros(1)
        self.width = 0.0
        self._evaluate(self.origin)
        self._follow_residuals(len(y) / min(stream.rows, _RECENT_ROWS + len(y)))

    def _design(self, X: Any) -> tuple[Any, Any]:
        """The columns in use, and their values, with one for the intercept."""
        stream, (rows, width) = self.stream, X.shape
        if is_sparse(X) and stream.origin is None and isinstance(stream.past, Diagonal):
            touched, indices = np.unique(X.indices, return_inverse=True)
            parts = (
                np.insert(X.data.astype(float), X.indptr[1:], stream.has_intercept),
                np.insert(indices, X.indptr[1:], len(touched)),
                X.indptr + np.arange(rows + 1),
            )
            return np.append(touched, width), scipy.sparse.csr_array(
                parts, (rows, len(touched) + 1)
            )
        design = np.empty((rows, width + 1))
        origin = 0 if stream.origin is None else stream.origin
        np.subtract(X.toarray() if is_sparse(X) else X, origin, out=design[:, :-1])
        design[:, -1] = stream.has_intercept
        return slice(None), design

    def _evaluate(self, position: np.ndarray) -> None:
        (scores, target, widths), outputs = self.derivatives
        self.evaluated = position
        inputs = {
            scores: (self.X @ position).T,
            target: self.y,
            widths: np.full((*widths.shape, 1), self.width),
        }
        self.losses, self.slopes, self.curvatures = evaluate(outputs, inputs)

    def _follow_residuals(self, share: float) -> None:
        """Set the scale of the loss, and with it the curvature and width of straight pieces."""
        stream, outputs = self.stream, self.origin.shape[1]
        sums = np.array([abs(self.losses), (self.slopes**2).sum(0)]) @ self.weights
        if sums.all():
            share = share if stream.recent.all() else 1.0
            stream.recent += share * (sums / (outputs * self.weights.sum()) - stream.recent)
        loss, slope_squared = stream.recent if stream.recent.all() else (1.0, 1.0)
        self.unit_curvature = 1.0 if self.loss.is_likelihood else slope_squared / (2 * loss)
        self.dispersion = stream.weight / stream.rows * (1.0 if self.loss.is_likelihood else loss)
        if self.is_straight:  # As more rows come, narrower corners hold enough of them.
            self.width = (
                loss / slope_squared**0.5 * min(len(self.origin) / stream.rows, 1) ** (1 / 3)
            )
            self._evaluate(self.evaluated)

    def measure(self, point: Point | None, passes: int = 0) -> None:
        if point is not None and point.position is not self.evaluated:
            self._evaluate(point.position)
        curvatures = self.unit_curvature / 2 if self.is_straight else self.curvatures
        by_row = np.broadcast_to(curvatures * self.weights, self.slopes.shape)
        self.both = self.past.plus(self.X, by_row)
        if point is None:
            self._set_penalty()
        self.preconditioned = self.both.solver(self.l2)

    def _set_penalty(self) -> None:
        stream, (l1, l2, is_standardised) = self.stream, self.shrinkage
        variance = self.both.variances()[:, None]
        self.l1 = (
            stream.weight * l1 * (np.sqrt(variance) if is_standardised else np.ones_like(variance))
        )
        self.l2 = stream.weight * l2 * (variance if is_standardised else np.ones_like(variance))
        if not (isinstance(self.loss, Squared) and isinstance(self.both, Full)):
            # A parabola taken at an overfitted point would mislead for long. So a column is held
            # back by at least the weight of one row in which it occurs.
            filled = np.maximum(stream.filled[self.touched, None], 1)
            self.l2 = np.maximum(self.l2, self.unit_curvature * stream.weight * variance / filled)
        self.l1[-1] = self.l2[-1] = 0

    def at(self, position: np.ndarray) -> Point:
        if position is not self.evaluated:
            self._evaluate(position)
        step, pull = position - self.origin, self.l2 * position
        bend = self.past.times(step)
        loss = self.losses @ self.weights + np.vdot(self.past_slope + bend / 2, step)
        loss += np.vdot(pull, position) / 2 + (
            self.is_constrained and (self.l1 * abs(position)).sum()
        )
        slope = ((self.slopes * self.weights) @ self.X).T + self.past_slope + bend
        return Point(position, float(loss), slope + pull)

    def rounding(self, point: Point) -> float:
        return 1e-28 * float(np.vdot(self.both.diagonal() * point.position, point.position))

    def learn(self) -> None:
        point = self._descend(self.origin)
        # The first residuals are those of a model that knew nothing: corners are far too wide.
        while self.is_straight and self.stream.rows == len(self.weights) > 2 * len(self.origin):
            width = self.width
            self._evaluate(point.position)
            self._follow_residuals(1.0)
            point = self._descend(point.position)
            if not 0 < self.width < width / 2:
                break
        self._remember(point.gradient - self.l2 * point.position)
        self.theta[self.touched] = point.position
        if self.stream.origin is not None:
            self.theta[-1] -= self.stream.origin @ self.theta[:-1]

    def _descend(self, position: np.ndarray) -> Point:
        self.measure(None)
        self.start = self.at(position)
        search = Search(self, np.inf, _MOST_STEPS, lambda _: False)
        search.descend(
            0.0
            if self.loss.of_residual and self.stream.rows == len(self.weights)
            else _TOLERANCE * self.dispersion
        )
        if self.loss.is_likelihood and search.steps > 2:
            self.measure(search.point)
        return search.point

    def recall(self) -> None:
        """At an optimum, the loss's slope is the opposite of the penalty's."""
        self.measure(None)
        self._remember(-self.l2 * self.origin - self.l1 * np.sign(self.origin))

    def _remember(self, slope: np.ndarray) -> None:
        self.stream.slope[self.touched] = slope
        self.stream.past.update(self.touched, self.both)
