"""A quadratic model of the objective near a point, kept as a square root to keep its digits."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

# Eigenvalues of a Hessian with a unit diagonal, relative to the largest.
PRECISE = 1e-9  # Above this, plain sums leave seven digits.
_LEAST_EIGENVALUE = 1e-13  # Under this, they leave none.
PLAIN_RESOLUTION = 2 * _LEAST_EIGENVALUE**0.5
WHITENED_RESOLUTION = 1e-13  # Of singular values: whitened sums resolve what rounding in J allows.


class Basis(NamedTuple):
    """Coordinates u with theta = forward @ u, in which the Hessian is near the identity."""

    forward: np.ndarray
    backward: np.ndarray


class Spectrum:
    """The singular value decomposition of some columns of a root, each divided by its scale."""

    def __init__(self, columns: np.ndarray, scale: np.ndarray) -> None:
        self.left, self.values, right = np.linalg.svd(columns / scale, full_matrices=False)
        self.right, self.scale = right.T, scale

    def resolved(self, resolution: float) -> np.ndarray:
        return self.values > resolution * self.values[:1]

    def undetermined(self, resolution: float) -> np.ndarray:
        """The entries that take part in a direction which the data does not resolve."""
        return np.linalg.norm(self.right[:, ~self.resolved(resolution)], axis=1) > max(
            1e-4, resolution**0.5
        )


class Quadratic:
    """The change for a step s is about `pull @ (root @ s) + |root @ s|² / 2`.

    A negative eigenvalue counts by its size, so that steps lead away from saddles.
    """

    def __init__(
        self,
        hessian: np.ndarray,
        gradient: np.ndarray,
        basis: Basis | None = None,
        diagonal: np.ndarray | None = None,
    ) -> None:
        squares = np.abs(hessian.diagonal())
        flat = squares == 0 if 0 in squares.tolist() else None
        scale = np.sqrt(squares if flat is None else squares + flat)
        unit = hessian / scale / scale[:, None]
        self.idle = np.zeros(len(scale), bool)  # No row depends on these entries.
        if flat is not None:
            unit = np.triu(unit)
            self.idle = flat & (gradient == 0) & ~unit.any(0) & ~unit.any(1)
            unit[self.idle, self.idle] = 1
        self.unit = unit
        values, vectors = np.linalg.eigh(unit, "U")
        least = float(values[0])
        largest = max(float(values[-1]), -least, 1)
        self.is_precise = least > PRECISE * largest
        self.blurred = 0  # How many directions have lost their digits.
        if not self.is_precise:
            self.blurred = int(np.sum(np.abs(values) <= PRECISE * largest))
            self.is_precise = not self.blurred
            values = np.maximum(np.abs(values), _LEAST_EIGENVALUE * largest)
        sizes = np.sqrt(values)
        self.root, self.inverse = (vectors * sizes).T * scale, vectors / sizes / scale[:, None]
        self.pull = gradient @ self.inverse
        self.scale, self.basis = scale, basis
        self.sensitivity = scale if flat is None else scale * ~flat  # Zero where scale stands in.
        if basis is not None and diagonal is not None:
            self.root, self.inverse = self.root @ basis.backward, basis.forward @ self.inverse
            self.idle = diagonal == 0
            self.scale, self.sensitivity = np.sqrt(diagonal + self.idle), np.sqrt(diagonal)

    @cached_property
    def positive_unit(self) -> np.ndarray:
        """The model's Hessian, scaled to a unit diagonal."""
        scaled = self.root / self.scale
        return scaled.T @ scaled

    def spectrum(self, free: np.ndarray) -> Spectrum:
        return Spectrum(self.root[:, free], self.scale[free])

    def whitening(self) -> Basis:
        spectrum = Spectrum(self.root, self.scale)
        sizes = np.maximum(spectrum.values, WHITENED_RESOLUTION * spectrum.values[0])
        return Basis(
            spectrum.right / sizes / self.scale[:, None], (spectrum.right * sizes).T * self.scale
        )

    def curves_down(self, free: np.ndarray) -> bool:
        """Whether the Hessian, which must be an exact one, shows a saddle."""
        return bool(np.linalg.eigvalsh(self.unit[np.ix_(free, free)], "U").min(initial=0) < -1e-5)
