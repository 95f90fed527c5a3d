"""The quadratic model of the objective at an iterate, and its linear algebra. A routine."""

import numpy as np

from downslope.graph.routines import compiled_as

EPSILON = float(np.finfo(np.float64).eps)
# Of the scaled Hessian. Sums of products leave seven digits in an eigenvalue above the first, and
# none in one below the second.
PRECISE_EIGENVALUE, MIN_EIGENVALUE = 1e-9, 1e-13
SADDLE_SHIFT = 1e-5  # A Hessian that needs a larger shift is indefinite beyond doubt.


class QuadraticModel:
    """m(s) = total + gradient·s + s·H·s/2, for the objective summed over `count` rows.

    H is kept as `hessian` = H / (scale × scale), with a unit diagonal, so that nothing depends on
    the parameters' units. An evaluator writes `theta`, `total`, `count`, `gradient` and H, and then
    calls `normalise` and `measure`.
    """

    def __init__(self, size: int, is_dense: bool = True) -> None:
        shape = (size if is_dense else 0, size)  # A subclass may keep H in another form.
        self.theta, self.gradient = np.zeros((2, size))
        self.total, self.count = 0.0, 0
        self.hessian = np.zeros(shape)
        self.sensitivity = np.zeros(size)  # The root of H's diagonal.
        self.scale = np.ones(size)  # The same, with ones for zeros.
        self.is_unused = np.zeros(size, bool)  # No row depends on these entries.
        self.is_frozen = np.zeros(size, bool)  # Steps leave these alone.
        self.dispersion = 0.0  # Twice the rise in `total` at one standard error from the optimum.
        self.curvature = 0.0  # The sum of the loss's second derivatives in the predictions.
        self.magnitude = 0.0  # What rounding is relative to: the predictions' terms, squared.
        self.noise = 0.0  # How far rounding can move `total`.
        # The last factorisation.
        self.matrix, self.inverse_root = np.zeros((2, *shape))
        self.shift = 0.0
        self.inflation = 0.0  # The trace of the inverse: about 1 / the least eigenvalue.

    def normalise(self) -> None:
        """Scale H to a unit diagonal."""
        self.sensitivity[:] = np.sqrt(abs(self.hessian.diagonal()))
        self.is_unused[:] = self.sensitivity == 0
        self.scale[:] = self.sensitivity + self.is_unused
        if self.is_unused.any():
            self.is_unused &= (self.gradient == 0) & (abs(self.hessian) @ self.scale == 0)
        self.is_frozen[:] = self.is_unused
        reciprocal = 1 / self.scale
        self.hessian[:] = self.hessian * reciprocal * reciprocal[:, None]

    def measure(self, totals: np.ndarray, squared_gradients: np.ndarray, is_exact: bool) -> None:
        """Find the dispersion and the rounding noise, from the sums that `sums.Sums` describes."""
        self.magnitude = np.square(self.theta * self.sensitivity).sum()
        if is_exact:
            self.dispersion = (squared_gradients / self.scale / self.scale).sum() / len(self.theta)
            size = totals[1]
        else:
            self.curvature = totals[2]
            self.dispersion = totals[1] / totals[2] if totals[2] > 0 else 0.0
            self.magnitude += abs(totals[3])
            size = abs(self.total)
        self.noise = 8 * EPSILON * (size + np.sqrt(self.dispersion) * np.sqrt(self.magnitude))

    def times(self, step: np.ndarray) -> np.ndarray:
        """Return H·step."""
        return self.hessian @ (self.scale * step) * self.scale

    def factor(self, free: np.ndarray, damping: float, metric: np.ndarray) -> None:
        """Factor H + damping·diag(metric)² over the free entries, for `solve`.

        A singular or indefinite matrix is first shifted by a multiple of the identity (Nocedal and
        Wright, Numerical Optimization, algorithm 3.3).
        """
        self.shift = 0.0
        extra = np.square(np.sqrt(damping) * metric / self.scale)
        while self.shift < np.inf:
            self.inflation = _invert_cholesky(
                self.hessian, extra + self.shift, free, self.matrix, self.inverse_root
            )
            if self.inflation * MIN_EIGENVALUE < 1 + 2 * (self.shift > 0):
                return
            first = MIN_EIGENVALUE * len(free)
            self.shift = first if self.shift == 0 else max(4 * self.shift, SADDLE_SHIFT)

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Return the factored matrix's inverse times a vector: zero where entries are not free."""
        return self.inverse_root @ (vector / self.scale) @ self.inverse_root / self.scale


def _invert_cholesky_by_loops(
    hessian: np.ndarray, extra: np.ndarray, free: np.ndarray, root: np.ndarray, inverse: np.ndarray
) -> float:
    trace = 0.0
    for i in range(len(free)):
        pivot = hessian[i, i] + extra[i]
        for j in range(i):
            value = hessian[i, j]
            for k in range(j):
                value -= root[i, k] * root[j, k]
            value *= inverse[j, j]
            root[i, j] = value if free[i] else 0.0
            pivot -= value * value
        if free[i] and not pivot > 0:
            return np.inf
        reciprocal = 1 / np.sqrt(pivot) if free[i] else 0.0
        inverse[i, i] = reciprocal
        trace += reciprocal * reciprocal
        for j in range(i):
            value = 0.0
            for k in range(j, i):
                value -= root[i, k] * inverse[k, j]
            value *= reciprocal
            inverse[i, j] = value
            trace += value * value
    return trace


@compiled_as(_invert_cholesky_by_loops)
def _invert_cholesky(
    hessian: np.ndarray, extra: np.ndarray, free: np.ndarray, root: np.ndarray, inverse: np.ndarray
) -> float:
    """Write to `inverse` the lower triangular L⁻¹, where L·Lᵀ = hessian + diag(extra).

    It covers the free entries, and is zero elsewhere. `root` is room to work in. Returns the sum of
    its squares, or infinity if the matrix is not positive definite.
    """
    block = np.s_[:] if free.all() else np.ix_(free, free)
    try:
        found = np.linalg.inv(np.linalg.cholesky(hessian[block] + np.diag(extra[free])))
    except np.linalg.LinAlgError:
        return np.inf
    inverse[:] = 0
    inverse[block] = found
    return np.vdot(found, found)
