"""Minimises a `LinearLoss` by Newton's steps, with BFGS updates in place of most Hessians."""

from collections.abc import Callable

import numpy as np
import scipy

from downslope.methods.paths.linear_loss import LinearLoss
from downslope.methods.proximal_newton import Curvature, Minimum
from downslope.methods.termination import Ending

_MAX_HESSIANS, _MAX_STEPS = 40, 500
_ARMIJO, _MIN_LENGTH = 1e-4, 1e-12
_ROUNDING = 1e-13  # Of the loss.
_FAST = 1e-2  # A step that shrinks the predicted reduction so much has no use for a new Hessian.
# The least share of its diagonal entry that a pivot must keep, for a Hessian's digits to suffice.
_MIN_PIVOTS = {np.float32: 1e-4, np.float64: 1e-10}
_MIN_SIZE_IN_FLOAT32 = 32


def bfgs(
    function: LinearLoss,
    x: np.ndarray,
    tolerance: Callable[[float], float],
    curvature: Curvature | None = None,
) -> Minimum:
    """Step from `x` until the predicted reduction is under `tolerance(value)`, and once more.

    A new Hessian is taken once the steps have cost as much as it does, unless they converge fast.
    """
    blas, entries = scipy.linalg.blas, np.arange(len(x))
    value, gradient = function.value_and_gradient(x)
    inverse = None if curvature is None else curvature.matrix.copy("F")
    steps_per_hessian = function.costs(len(x)).steps_per_hessian
    age = hessians = steps = 0
    previous = np.inf
    while steps < _MAX_STEPS and hessians < _MAX_HESSIANS and np.isfinite(value):
        if inverse is None:
            if (inverse := _inverse_hessian(function, x)) is None:
                break
            age, hessians, previous = 0, hessians + 1, np.inf
        direction = blas.dsymv(-1.0, inverse, gradient)
        predicted = -gradient.dot(direction) / 2
        if 0 <= predicted <= tolerance(value):
            return Minimum(x + direction, Ending.CONVERGED, Curvature(entries, inverse), steps + 1)
        if age >= steps_per_hessian and not 0 < predicted < _FAST * previous:
            inverse = None
            continue
        before = function.mean_curvature
        found = _line_search(function, x, value, gradient, direction)
        if found is None:
            break
        step, value, new_gradient = found
        change = new_gradient - gradient
        x, gradient, previous = x + step, new_gradient, predicted
        age, steps = age + 1, steps + 1
        inverse *= before / function.mean_curvature  # The step has changed it in all directions.
        if (product := step.dot(change)) > 0:
            expected = blas.dsymv(1.0, inverse, change)
            other = (1 + change.dot(expected) / product) / 2 * step - expected
            blas.dsyr2(1 / product, step, other, a=inverse, overwrite_a=True)
    return Minimum(x, Ending.STALLED, None, steps)


def _line_search(
    function: LinearLoss, x: np.ndarray, value: float, gradient: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """Shorten a step until it meets Armijo's condition. Return it, and the loss and gradient."""
    length = 1.0
    while length > _MIN_LENGTH:
        new_value, new_gradient = function.value_and_gradient(x + step)
        reduction = value - new_value
        if abs(reduction) <= _ROUNDING * abs(value):  # Gradients still tell what values cannot.
            reduction = -step.dot(gradient + new_gradient) / 2
        if reduction > -_ARMIJO * step.dot(gradient) > 0:
            return step, new_value, new_gradient
        step, length = step / 3, length / 3
    return None


def _inverse_hessian(function: LinearLoss, x: np.ndarray) -> np.ndarray | None:
    """Return its upper triangle, or None if the columns are too nearly collinear or too small."""
    size, (columns, outputs) = len(x), function.shape
    for dtype in (np.float32, np.float64) if size >= _MIN_SIZE_IN_FLOAT32 else (np.float64,):
        hessian = function.hessian(x, np.arange(size), dtype)
        if not _is_in_range(hessian.diagonal(), dtype):
            continue
        if function.is_softmax:  # It is flat in a shift of all classes, as the gradient is too.
            blocks = np.einsum("iaib->iab", hessian.reshape(columns, outputs, columns, outputs))
            blocks += (hessian.diagonal().reshape(columns, outputs).sum(1) / outputs**2)[
                :, None, None
            ]
        diagonal = np.where(hessian.diagonal() == 0, 1, hessian.diagonal())
        hessian.flat[:: size + 1] = diagonal
        factor, failed = scipy.linalg.lapack.dpotrf(hessian.T, overwrite_a=True)
        if not failed and (factor.diagonal() ** 2 / diagonal).min() > _MIN_PIVOTS[dtype]:
            return scipy.linalg.lapack.dpotri(factor, overwrite_c=True)[0]
    return None


def _is_in_range(squares: np.ndarray, dtype: type) -> bool:
    """Return whether sums of squares, other than zeros, are safely above their type's underflow."""
    return bool(((squares == 0) | (squares > 1e8 * float(np.finfo(dtype).tiny))).all())
