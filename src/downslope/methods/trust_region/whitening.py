"""Keeps the digits of an ill-conditioned Gauss-Newton matrix, by summing it in a better basis.

Forming JᵀJ squares J's condition number. With a basis B for which J·B is nearly orthonormal, and
which is applied to each row before the products, nothing is lost (as in Cholesky QR2).
"""

from typing import NamedTuple, override

import numpy as np

from downslope.methods.trust_region.quadratic import MIN_EIGENVALUE, QuadraticModel

# Singular values of the scaled Jacobian under these shares of the largest cannot be told from zero.
PLAIN_RESOLUTION = 2 * MIN_EIGENVALUE**0.5
WHITENED_RESOLUTION = 1e-14
DIFFERENCED_RESOLUTION = 1e-8  # Central differences are good to ten digits or so.


class Basis(NamedTuple):
    """Coordinates u with theta = forward @ u."""

    forward: np.ndarray
    backward: np.ndarray
    units: np.ndarray  # A size for each entry of theta, in which squared derivatives stay in range.

    @classmethod
    def of_units(cls, units: np.ndarray) -> Basis:
        return cls(np.diag(units), np.diag(1 / units), units)

    @classmethod
    def whitening(cls, root: np.ndarray, scale: np.ndarray) -> Basis:
        """Return the basis in which the Hessian rootᵀ·root is the identity."""
        spectrum = Spectrum(root, scale)
        sizes = np.maximum(spectrum.values, WHITENED_RESOLUTION * spectrum.values[0])
        right = spectrum.right
        return cls(right / sizes / scale[:, None], (right * sizes).T * scale, 1 / scale)


class Spectrum:
    """The singular value decomposition of some columns of a root, each divided by its scale."""

    def __init__(self, columns: np.ndarray, scale: np.ndarray) -> None:
        self.left, self.values, right = np.linalg.svd(columns / scale, full_matrices=False)
        self.right, self.scale = right.T, scale

    def resolved(self, resolution: float) -> np.ndarray:
        return self.values > resolution * self.values[:1]

    def undetermined(self, resolution: float) -> np.ndarray:
        """Return the entries that take part in a direction which the data do not resolve."""
        shares = np.linalg.norm(self.right[:, ~self.resolved(resolution)], axis=1)
        return shares > max(1e-4, resolution**0.5)


def square_root(hessian: np.ndarray, sensitivity: np.ndarray) -> np.ndarray:
    """Return an invertible R with RᵀR = H, given H as a `QuadraticModel` keeps it.

    Eigenvalues count by their size, and none is under the least that the sums can resolve.
    """
    is_zero = ~hessian.any(0)
    values, vectors = np.linalg.eigh(hessian + np.diag(is_zero))
    values = np.maximum(abs(values), MIN_EIGENVALUE * max(abs(values).max(), 1))
    return (vectors * np.sqrt(values)).T * (sensitivity + (sensitivity == 0))


class WhitenedModel(QuadraticModel):
    """A quadratic model that keeps H as a square root, and factors it by singular values."""

    def __init__(self, size: int, resolution: float) -> None:
        super().__init__(size)
        self.resolution, self.root = resolution, np.eye(size)
        self.inflation = np.inf
        self.weights = np.zeros((size, 0))  # The factored inverse is weights @ weights.T.

    def leave_basis(self, basis: Basis, sensitivity: np.ndarray) -> None:
        """Take a model that was normalised in the basis to theta's own coordinates."""
        self.root = square_root(self.hessian, self.sensitivity) @ basis.backward
        self.gradient[:] = self.gradient @ basis.backward
        self.is_unused[:] = self.is_frozen[:] = sensitivity == 0
        self.sensitivity[:], self.scale[:] = sensitivity, sensitivity + self.is_unused

    @override
    def times(self, step: np.ndarray) -> np.ndarray:
        return self.root @ step @ self.root

    @override
    def factor(self, free: np.ndarray, damping: float, metric: np.ndarray) -> None:
        """Newton's step leaves out the directions that the data do not resolve."""
        spectrum = Spectrum(self.root[:, free], (metric if damping else self.scale)[free])
        kept = spectrum.resolved(0 if damping else self.resolution)
        sizes = np.sqrt(spectrum.values[kept] ** 2 + damping)
        self.weights = np.zeros((len(free), len(sizes)))
        self.weights[free] = spectrum.right[:, kept] / sizes / spectrum.scale[:, None]

    @override
    def solve(self, vector: np.ndarray) -> np.ndarray:
        return self.weights @ (vector @ self.weights)
