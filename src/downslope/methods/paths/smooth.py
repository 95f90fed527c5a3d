"""Penalty paths for a smooth loss: by proximal Newton steps, or by BFGS without an L1 penalty.

Each penalty is first solved on all the rows. The folds share the Hessian found there, and each
starts as far from that solution as it ended from the one before.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from downslope.methods.online.quadratic import Design
from downslope.methods.paths.bfgs import bfgs
from downslope.methods.paths.folds import Paths, Penalties, TrainTestRows
from downslope.methods.paths.linear_loss import LinearLoss
from downslope.methods.proximal_newton import Curvature, Minimum, proximal_newton
from downslope.methods.termination import Ending
from downslope.problem.losses import Loss

_TOLERANCE, _FINAL_TOLERANCE = 1e-7, 1e-13  # Of the loss, before one last step.
_MIN_COMPILED_ROWS = 256  # On fewer, a whole path takes NumPy less time than compiling does.

type Solver = Callable[[LinearLoss, np.ndarray], np.ndarray]


class SmoothPaths:
    """Works on one copy of X, centred if dense, and ordered so that each fold is a few spans."""

    def __init__(
        self,
        X: Design,
        y: np.ndarray,
        weights: np.ndarray | None,
        has_intercept: bool,
        folds: Sequence[TrainTestRows],
        loss: Loss,
        outputs: int,
    ) -> None:
        count, width = X.shape
        first_fold = np.full(count, len(folds))
        for number, fold in reversed(list(enumerate(folds))):
            first_fold[fold.test] = number
        order, places = np.argsort(first_fold, kind="stable"), np.empty(count, np.intp)
        places[order] = np.arange(count)
        X, self.origin = X[order].astype(float, copy=False), np.zeros(width)
        if isinstance(X, np.ndarray) and has_intercept:
            self.origin = np.median(X[:: count // 256 + 1], 0)
            X -= self.origin
        shares = None if weights is None else weights[order]
        whole = self.whole = LinearLoss(
            X, y[order], shares, loss, outputs, has_intercept, count >= _MIN_COMPILED_ROWS
        )
        self.folds = [[whole.on_rows(places[rows]) for rows in fold] for fold in folds]
        self.is_penalised = np.arange(whole.l2.size) < width * outputs
        self.solutions: list[np.ndarray] = []
        # Under an overwhelming L1 penalty, only the intercept moves.
        self.start, _ = self._solve(whole, whole.start(), 1e300, 0.0, _TOLERANCE)

    def null_gradient(self) -> np.ndarray:
        """Return the gradient in the coefficients where they are all zero."""
        return self.whole.value_and_gradient(self.start)[1][self.is_penalised]

    def paths(self, penalties: Penalties) -> Paths:
        x, offsets = self.start, np.zeros((len(self.folds), len(self.start)))
        by_fold = np.empty((len(self.folds), len(penalties.l1), len(x)))
        losses = np.empty((len(penalties.l1), len(self.folds)))
        for number, (l1, l2) in enumerate(zip(*penalties, strict=True)):
            x, solve = self._solve(self.whole, x, l1, l2, _TOLERANCE)
            for fold, (train, test) in enumerate(self.folds):
                near = x + offsets[fold]
                if l1:  # An entry that is zero in the solution on all rows starts there too.
                    near = np.where(near * x > 0, near, 0)
                by_fold[fold, number] = solve(train, near)
                losses[number, fold] = test.value_and_gradient(by_fold[fold, number])[0]
            offsets = by_fold[:, number] - x
            self.solutions.append(x)
        return Paths(self._uncentred(self.solutions), list(map(self._uncentred, by_fold)), losses)

    def polished(self, number: int, penalties: Penalties) -> np.ndarray:
        """Return the solution on all the rows for one of the penalties, to full precision."""
        l1, l2 = penalties.l1[number], penalties.l2[number]
        x, _ = self._solve(self.whole, self.solutions[number], l1, l2, _FINAL_TOLERANCE)
        return self._uncentred([x])[0]

    def _solve(
        self, function: LinearLoss, x: np.ndarray, l1: float, l2: float, share: float
    ) -> tuple[np.ndarray, Solver]:
        """Return the solution, and a solver for folds that starts with its Hessian."""
        method = partial(proximal_newton, l1=l1 * self.is_penalised) if l1 else bfgs

        def solve(
            function: LinearLoss, x: np.ndarray, curvature: Curvature | None = None
        ) -> Minimum:
            function.l2 = l2 * self.is_penalised
            tolerance = partial(function.tolerance, share)
            found = method(function, x, tolerance=tolerance, curvature=curvature)
            if found.ending is not Ending.CONVERGED:
                raise ArithmeticError("Newton's steps ran out, or needed too large a Hessian.")
            return found

        found = solve(function, x)
        return found.x, lambda fold, near: solve(fold, near, found.curvature).x

    def _uncentred(self, solutions: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        path = self.whole.coefficients(np.array(solutions))
        path[:, -1] -= self.origin @ path[:, :-1]
        return path
