"""The Hessian of a linear model's loss over a stream's rows, for each output.

The last column is the intercept's.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

type InverseHessian = Callable[[np.ndarray], np.ndarray]
type Design = np.ndarray | scipy.sparse.csr_array | scipy.sparse.csc_array
type Selection = np.ndarray | slice  # Of columns.

_RIDGE = 1e-12  # Of the diagonal: until there are more rows than columns, the matrix is singular.


class Hessians(NamedTuple):
    """Those of a mean loss, for each output, in columns that are measured from `origin`."""

    origin: np.ndarray
    products: np.ndarray


def rows_of(values: np.ndarray, columns: Selection) -> np.ndarray:
    """Return `values[columns]`, which for a matrix takes NumPy several times as long."""
    return values[columns] if isinstance(columns, slice) else values.take(columns, 0)


def _ratio(top: np.ndarray | float, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.inf)


def _about_means(sums: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns' means, and their sums of squares about those."""
    means = _ratio(sums, squares[-1])
    spread = squares - means * sums
    return means, spread * (spread > _RIDGE * squares)


def _variances(spread: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return the columns' variances; without an intercept, their mean squares in some unit."""
    total = spread[:, 0] if spread.shape[1] == 1 else spread.sum(1)
    return total / (sum(squares[-1].tolist()) or np.inf)


@dataclass
class FullHessian:
    """The products of all pairs of columns."""

    products: np.ndarray  # (outputs, columns, columns)

    @classmethod
    def zero(cls, columns: int, outputs: int) -> FullHessian:
        return cls(np.zeros((outputs, columns, columns)))

    def part(self, _touched: Selection) -> FullHessian:
        return self

    def update(self, _touched: Selection, new: Hessian) -> None:
        assert isinstance(new, FullHessian)
        self.products = new.products

    def plus(self, columns: Design, curvatures: np.ndarray) -> FullHessian:
        """Return the Hessian with more rows added. Both arguments have those on the last axis."""
        products = self.products.copy()
        for matrix, roots in zip(products, np.sqrt(curvatures), strict=True):
            scaled = columns * roots
            matrix += scaled @ scaled.T
        return FullHessian(products)

    def times(self, step: np.ndarray) -> np.ndarray:
        return (self.products @ step.T[:, :, None])[:, :, 0].T

    def diagonal(self) -> np.ndarray:
        return self.products.diagonal(axis1=1, axis2=2).T

    def variances(self) -> np.ndarray:
        sums, squares = self.products[:, -1].T, self.diagonal()
        return _variances(_about_means(sums, squares)[1], squares)

    def factors(self, l2: np.ndarray) -> list[np.ndarray]:
        """Return each output's Cholesky factor, with an L2 penalty added."""
        factors = []
        for matrix in self.products.copy():
            diagonal = matrix.ravel()[:: len(matrix) + 1]
            diagonal += l2[:, 0]
            diagonal *= 1 + _RIDGE
            diagonal += diagonal == 0
            factors.append(scipy.linalg.lapack.dpotrf(matrix.T, overwrite_a=True)[0])
        return factors

    def score_variances(self, X: Design, l2: np.ndarray) -> np.ndarray:
        """Return xᵀH⁻¹x for each row x, summed over the outputs."""
        whitened = [scipy.linalg.lapack.dtrtrs(x, X.T, trans=1)[0] for x in self.factors(l2)]
        return np.square(whitened).sum((0, 1))

    def solver(self, l2: np.ndarray) -> InverseHessian:
        """Return a function that multiplies by the inverse, with an L2 penalty added."""
        factors = self.factors(l2)

        def solve(gradient: np.ndarray) -> np.ndarray:
            pairs = zip(factors, gradient.T, strict=True)
            return np.array([scipy.linalg.lapack.dpotrs(*pair)[0] for pair in pairs]).T

        return solve


@dataclass
class DiagonalHessian:
    """An approximation that takes the columns to be unrelated, once their means are set aside."""

    sums: np.ndarray  # (columns, outputs)
    squares: np.ndarray
    # Rows that were learnt from while the errors were large say less: the arrays are stored over
    # the least variance of the errors so far, and are read times it.
    noise: float = np.inf

    @classmethod
    def zero(cls, columns: int, outputs: int) -> DiagonalHessian:
        return cls(*np.zeros((2, columns, outputs)))

    def part(self, touched: Selection) -> DiagonalHessian:
        return DiagonalHessian(
            rows_of(self.sums, touched) * self._trust, rows_of(self.squares, touched) * self._trust
        )

    def update(self, touched: Selection, new: Hessian) -> None:
        assert isinstance(new, DiagonalHessian)
        self.sums[touched], self.squares[touched] = (
            new.sums / self._trust,
            new.squares / self._trust,
        )

    @property
    def _trust(self) -> float:
        return self.noise if self.noise < np.inf else 1.0

    def note_noise(self, variance: float) -> None:
        if self.noise == np.inf:
            self.sums, self.squares = self.sums / variance, self.squares / variance
        self.noise = min(self.noise, variance)

    def plus(self, columns: Design, curvatures: np.ndarray) -> DiagonalHessian:
        if isinstance(columns, np.ndarray):
            squared = columns * columns
        else:
            squared = copy.copy(columns)
            squared.data = columns.data**2
        return DiagonalHessian(
            self.sums + columns @ curvatures.T, self.squares + squared @ curvatures.T
        )

    @cached_property
    def _centred(self) -> tuple[np.ndarray, np.ndarray]:
        return _about_means(self.sums, self.squares)

    def times(self, step: np.ndarray) -> np.ndarray:
        means, spread = self._centred
        return spread * step + means * np.vecdot(self.sums.T, step.T)

    def diagonal(self) -> np.ndarray:
        return self.squares

    def variances(self) -> np.ndarray:
        return _variances(self._centred[1], self.squares)

    def solver(self, l2: np.ndarray) -> InverseHessian:
        means, spread = self._centred
        inverse, for_intercept = _ratio(1, spread + l2), _ratio(1, self.squares[-1])

        def solve(gradient: np.ndarray) -> np.ndarray:
            step = (gradient - means * gradient[-1]) * inverse
            step[-1] = gradient[-1] * for_intercept - np.vecdot(means.T, step.T)
            return step

        return solve


Hessian = FullHessian | DiagonalHessian
