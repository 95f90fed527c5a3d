"""Solves a linear model of dense rows in memory for one penalty, with the solvers of paths.

They have little overhead, and leave a Hessian for a stream to go on from. Each function returns
None for a problem that is not regular, which the default method then solves or explains.
"""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from downslope.methods.active_set import TooManyEntriesError
from downslope.methods.online.quadratic import Hessians
from downslope.methods.paths.bfgs import bfgs
from downslope.methods.paths.folds import Penalties
from downslope.methods.paths.least_squares import LeastSquaresPaths, WideLeastSquaresPaths, is_wide
from downslope.methods.paths.linear_loss import LinearLoss, costs
from downslope.methods.plan import share_of_loss
from downslope.methods.termination import Ending
from downslope.problem.blas import one_blas_thread
from downslope.problem.losses import Loss

_MAX_ROWS = 200_000  # On more, the default method's growing samples save more passes.
_MAX_STEPS_PER_HESSIAN = 25  # If one costs more, L-BFGS is done sooner.
_MAX_COLUMNS = 2000
_MAX_WIDE_VALUES = 1 << 22  # Wide rows are copied.
# Of the loss, before two last steps. scikit-learn's checks compare fits to a few rows more closely.
_TOLERANCE, _TOLERANCE_ON_FEW, _FEW_ROWS = 1e-10, 1e-18, 50
_SETTLED = 0.1  # The share by which the first of those may change a row's curvature.


class Optimum(NamedTuple):
    coefficients: np.ndarray  # A row for each column and then the intercept, by output.
    steps: int
    hessians: Hessians | None


@np.errstate(all="ignore")
def lasso(
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    has_intercept: bool,
    l1: float,
    l2: float,
) -> Optimum | None:
    """Minimise the mean squared error under an L1 penalty. `y` has a column for each output."""
    if len(X) > _MAX_ROWS or (is_wide(X) and X.size > _MAX_WIDE_VALUES):
        return None
    kind = WideLeastSquaresPaths if is_wide(X) else LeastSquaresPaths
    with one_blas_thread(), suppress(TooManyEntriesError):
        solver = kind(X, y, weights, has_intercept)
        (found,) = solver.whole_path(Penalties(np.array([l1]), np.array([l2])))
        if solver.is_accurate and np.isfinite(found).all():
            hessians = solver.hessians() if isinstance(solver, LeastSquaresPaths) else None
            return Optimum(found, 1, hessians)
    return None


def suits_bfgs(X: np.ndarray, loss: Loss, outputs: int) -> bool:
    (rows, columns), size = X.shape, (X.shape[1] + 1) * outputs
    is_readable = X.flags.forc and X.flags.aligned and rows <= _MAX_ROWS and size <= _MAX_COLUMNS
    is_cheap = costs(rows, columns, outputs, size).steps_per_hessian <= _MAX_STEPS_PER_HESSIAN
    return loss.is_likelihood and loss.is_convex and is_readable and is_cheap


@np.errstate(all="ignore")
def maximum_likelihood(function: LinearLoss, l2: np.ndarray | float) -> Optimum | None:
    """Minimise a likelihood's loss under an L2 penalty, whose strength may differ by column."""
    (columns, outputs), count = function.shape, function.count
    function.l2.reshape(function.shape)[:-1].T[...] = l2
    least = _TOLERANCE_ON_FEW if count <= _FEW_ROWS else _TOLERANCE
    share = max(share_of_loss(count, 2 * count * function.l2.size), least)
    with one_blas_thread():
        found = bfgs(function, function.start(), partial(function.tolerance, share))
        if found.ending is not Ending.CONVERGED or found.curvature is None:
            return None
        before = function.curvatures.copy()
        _, gradient = function.value_and_gradient(found.x)
        x = scipy.linalg.blas.dsymv(-1.0, found.curvature.matrix, gradient) + found.x
    # Where the loss falls without end, each step adds one to some scores, however little it gains.
    allowed = _SETTLED * before + 1e-15 * function.mean_curvature
    if not (abs(function.curvatures - before) <= allowed).all():
        return None
    hessian, curvature = function.latest_hessian
    by_output = np.einsum("iaja->aij", hessian.reshape(columns, outputs, columns, outputs))
    hessians = Hessians(function.origin, by_output * (function.mean_curvature / curvature))
    return Optimum(function.coefficients(x), found.steps + 1, hessians)
