"""Penalty paths for a smooth loss, by proximal Newton steps, or L-BFGS for a wide L2 path.

Each penalty is first solved on all the rows. The folds share the Hessian found there, and each
starts as far from that solution as it ended from the one before.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import scipy

from downslope.graph.numpy_engine import span_rows
from downslope.methods.lbfgs.iteration import LBFGS, CurvaturePair, Evaluation
from downslope.methods.lbfgs.sums import loss_derivatives
from downslope.methods.online.quadratic import Design, FullHessian
from downslope.methods.paths.folds import Paths, Penalties, TrainTestRows
from downslope.methods.proximal_newton import Curvature, proximal_newton
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective

_TOLERANCE, _FINAL_TOLERANCE = 1e-7, 1e-13  # Of the loss, before one last step.
_HESSIAN_ROWS, _MIN_HESSIAN_ROWS = 50, 4096  # For each parameter, and in all.
_MAX_FACTORED = 200  # Parameters. On more, factoring a Hessian for each step outlasts L-BFGS.
_MAX_LBFGS_STEPS = 300
_SHIFT = 1e-8  # Of the diagonal. A softmax's Hessian is singular.

type Poser = Callable[[Design, np.ndarray], Objective]
"""Gives the objective of `design @ w`, with no penalty, for the data's rows in the given order."""


class _RidgeLoss:
    """A `SmoothFunction`: the mean loss on some of the rows, plus the L2 penalty `l2`."""

    def __init__(
        self, objective: Objective, design: Design, weights: np.ndarray, rows: np.ndarray
    ) -> None:
        rows = np.sort(rows)
        breaks = np.flatnonzero(np.diff(rows) != 1)
        spans = np.column_stack([rows[np.r_[0, breaks + 1]], rows[np.r_[breaks, -1]] + 1])
        self.objective, self.design, self.weights = replace(objective, spans=spans), design, weights
        self.factor = weights.mean() / weights[rows].mean()
        self.l2 = np.zeros(objective.parameters.size)

    def loss(self, x: np.ndarray) -> float:
        return self.factor * self.objective.value(x)

    def value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.objective.value_and_smooth_gradient(x)
        ridge = self.l2 * x
        return self.factor * value + ridge @ x / 2, self.factor * gradient + ridge

    def hessian(self, x: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Estimate it on evenly spaced rows, unless those may miss a column."""
        assert self.objective.spans is not None
        rows, design = span_rows(self.objective.spans), self.design
        columns, outputs = np.divmod(entries, self.objective.graph.prediction.size)
        if isinstance(design, np.ndarray):
            stride = len(rows) // max(_HESSIAN_ROWS * len(entries), _MIN_HESSIAN_ROWS) or 1
            if not design[:, columns[~design[rows[::stride]].any(0)[columns]]].any():
                rows = rows[::stride]
            X = design[np.ix_(rows, columns)]
        else:
            X = design[:, columns][rows]
        shares = (self.weights[rows] / self.weights[rows].sum())[:, None]
        curvatures, matrix = self._curvatures(x, rows), np.diag(self.l2[entries])
        if self.objective.graph.loss.target == "classes":  # The curvature is diag(p) − p·pᵀ.
            matrix -= _gram(X, curvatures * np.sqrt(shares), outputs)
        roots = np.sqrt(curvatures * shares)
        for output in range(roots.shape[1]):
            (own,) = (outputs == output).nonzero()
            part = X if len(own) == len(entries) else X[:, own]
            matrix[np.ix_(own, own)] += _gram(part, roots, outputs[own])
        return matrix

    def _curvatures(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the loss's second derivative in each score; for a softmax, the probabilities."""
        graph = self.objective.graph
        is_softmax = graph.loss.target == "classes"
        node = graph.prediction if is_softmax else loss_derivatives(graph)[1].node
        (values,) = replace(self.objective, spans=None).by_row([node], x)
        values = values[rows].reshape(len(rows), -1)
        values = graph.loss.probability(values) if is_softmax else values
        return np.broadcast_to(values, (len(rows), graph.prediction.size))


def _gram(X: Design, factors: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Return ZᵀZ, where Z[i, j] = X[i, j] · factors[i, outputs[j]]."""
    if isinstance(X, np.ndarray):
        scaled = X * (factors if factors.shape[1] == 1 else factors[:, outputs])
        return scaled.T @ scaled
    entries = X.tocoo(copy=True)
    entries.data = entries.data * factors[entries.row, outputs[entries.col]]
    return (entries.T @ entries).toarray()


class _Preconditioned:
    """A `PreconditionedProblem` whose preconditioner is a Hessian that several folds share."""

    is_constrained = False
    l1, low, high = np.array(0.0), np.array(-np.inf), np.array(np.inf)

    def __init__(self, function: _RidgeLoss, x: np.ndarray) -> None:
        self.function, self.dispersion = (
            function,
            float(function.objective.graph.loss.is_likelihood),
        )
        hessian = FullHessian(function.hessian(x, np.arange(len(x)))[None])
        self.solve = hessian.solver(_SHIFT * hessian.diagonal())

    def at(self, position: np.ndarray) -> Evaluation:
        return Evaluation(position, *self.function.value_and_gradient(position))

    def precondition(self, gradient: np.ndarray) -> np.ndarray:
        return self.solve(gradient[:, None])[:, 0]

    def refresh(self, point: Evaluation, steps: int, pairs: deque[CurvaturePair]) -> None:
        """Keep the shared Hessian."""

    def rounding(self, point: Evaluation) -> float:
        return 0.0


class SmoothPaths:
    """Works on one copy of X, centred if dense, and ordered so that each fold is a few spans."""

    def __init__(
        self,
        X: Design,
        weights: np.ndarray | None,
        has_intercept: bool,
        folds: Sequence[TrainTestRows],
        pose: Poser,
    ) -> None:
        count, width = X.shape
        first_fold = np.full(count, len(folds))
        for number, fold in reversed(list(enumerate(folds))):
            first_fold[fold.test] = number
        order, places = np.argsort(first_fold, kind="stable"), np.empty(count, np.intp)
        places[order] = np.arange(count)
        self.origin, ones = np.zeros(width), np.full((count, 1), float(has_intercept))
        if isinstance(X, np.ndarray):
            if has_intercept:
                self.origin = np.median(X[:: count // 256 + 1], 0).astype(float)
            design = np.hstack([X[order], ones])
            design[:, :-1] -= self.origin
        else:
            design = scipy.sparse.hstack([X[order], scipy.sparse.csr_array(ones)], "csr")
        objective = pose(design, order)
        shares = np.ones(count) if weights is None else weights[order]

        def on(rows: np.ndarray) -> _RidgeLoss:
            return _RidgeLoss(objective, design, shares, places[rows])

        self.whole, self.folds = on(order), [(on(fold.train), on(fold.test)) for fold in folds]
        self.shape, self.loss = (width + 1, objective.graph.prediction.size), objective.graph.loss
        self.is_penalised = np.arange(objective.parameters.size) < width * self.shape[1]
        self.solutions: list[np.ndarray] = []
        # Under an overwhelming L1 penalty, only the intercept moves.
        self.start, _ = self._solve(
            self.whole, np.zeros_like(self.whole.l2), 1e300, 0.0, _TOLERANCE
        )

    def null_gradient(self) -> np.ndarray:
        """Return the gradient in the coefficients where they are all zero."""
        return self.whole.value_and_gradient(self.start)[1][self.is_penalised]

    def paths(self, penalties: Penalties) -> Paths:
        x, offsets = self.start, np.zeros((len(self.folds), len(self.start)))
        by_fold = np.empty((len(self.folds), len(penalties.l1), len(x)))
        losses = np.empty((len(penalties.l1), len(self.folds)))
        for number, (l1, l2) in enumerate(zip(*penalties, strict=True)):
            x, solve = self._solve_whole(x, l1, l2)
            for fold, (train, test) in enumerate(self.folds):
                near = x + offsets[fold]
                if l1:  # An entry that is zero in the solution on all rows starts there too.
                    near = np.where(near * x > 0, near, 0)
                by_fold[fold, number] = solve(train, near)
                losses[number, fold] = test.loss(by_fold[fold, number])
            offsets = by_fold[:, number] - x
            self.solutions.append(x)
        return Paths(self._uncentred(self.solutions), list(map(self._uncentred, by_fold)), losses)

    def polished(self, number: int, penalties: Penalties) -> np.ndarray:
        """Return the solution on all the rows for one of the penalties, to full precision."""
        l1, l2 = penalties.l1[number], penalties.l2[number]
        x, _ = self._solve(self.whole, self.solutions[number], l1, l2, _FINAL_TOLERANCE)
        return self._uncentred([x])[0]

    def _solve_whole(
        self, x: np.ndarray, l1: float, l2: float
    ) -> tuple[np.ndarray, Callable[[_RidgeLoss, np.ndarray], np.ndarray]]:
        """Return the solution on all the rows, and a solver for folds that reuses its Hessian."""
        if l1 or len(x) <= _MAX_FACTORED:
            x, curvature = self._solve(self.whole, x, l1, l2, _TOLERANCE)
            return x, lambda fold, near: self._solve(fold, near, l1, l2, _TOLERANCE, curvature)[0]
        self.whole.l2 = l2 * self.is_penalised
        problem = _Preconditioned(self.whole, x)

        def solve(function: _RidgeLoss, near: np.ndarray) -> np.ndarray:
            problem.function, function.l2 = function, self.whole.l2
            lbfgs = LBFGS(problem, problem.at(near), np.inf, _MAX_LBFGS_STEPS)
            if lbfgs.descend(0.0, _TOLERANCE) is Ending.CONVERGED:
                return lbfgs.point.position
            return self._solve(function, lbfgs.point.position, l1, l2, _TOLERANCE)[0]

        x = solve(self.whole, x)
        problem = _Preconditioned(self.whole, x)
        return x, solve

    def _solve(
        self,
        function: _RidgeLoss,
        x: np.ndarray,
        l1: float,
        l2: float,
        share: float,
        curvature: Curvature | None = None,
    ) -> tuple[np.ndarray, Curvature | None]:
        def tolerance(value: float) -> float:
            # A log-likelihood can be far from zero for no reason but its constant.
            return share * (min(abs(value), 1) if self.loss.is_likelihood else abs(value))

        function.l2 = l2 * self.is_penalised
        found = proximal_newton(function, x, l1 * self.is_penalised, tolerance, curvature)
        if found.ending is not Ending.CONVERGED:
            raise ArithmeticError("Newton's steps ran out, or needed too large a Hessian.")
        return found.x, found.curvature

    def _uncentred(self, solutions: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        path = np.array(solutions).reshape(-1, *self.shape)
        path[:, -1] -= self.origin @ path[:, :-1]
        return path
