"""The curvature that a stream's rows have given a linear model's loss, for each output.

The last column is the intercept's.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from downslope.data.rows import is_sparse

Solver = Callable[[np.ndarray], np.ndarray]
_RIDGE = 1e-12  # Of the diagonal: until there are more rows than columns, the matrix is singular.


def _ratio(top: Any, bottom: Any) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.inf)


@dataclass
class Full:
    """The products of all pairs of columns."""

    products: np.ndarray  # (outputs, columns, columns)

    @classmethod
    def flat(cls, columns: int, outputs: int) -> Full:
        return cls(np.zeros((outputs, columns, columns)))

    def part(self, _touched: slice) -> Full:
        return self

    def update(self, _touched: slice, new: Any) -> None:
        self.products = new.products

    def plus(self, columns: np.ndarray, curvatures: np.ndarray) -> Full:
        """More rows of data. Both arguments have those along their last axis."""
        added = [(columns * each) @ columns.T for each in curvatures]
        return Full(self.products + added)

    def times(self, step: np.ndarray) -> np.ndarray:
        return (self.products @ step.T[:, :, None])[:, :, 0].T

    def diagonal(self) -> np.ndarray:
        return self.products.diagonal(axis1=1, axis2=2).T

    def variances(self) -> np.ndarray:
        return Diagonal(self.products[:, -1].T, self.diagonal()).variances()

    def solver(self, l2: np.ndarray) -> Solver:
        """Multiplies by the inverse of the curvature, with an L2 penalty's added."""
        factors = []
        for matrix, diagonal in zip(self.products.copy(), (self.diagonal() + l2).T, strict=True):
            np.fill_diagonal(matrix, np.where(diagonal > 0, diagonal * (1 + _RIDGE), 1))
            factors.append(scipy.linalg.lapack.dpotrf(matrix.T, overwrite_a=True)[0])

        def solve(slope: np.ndarray) -> np.ndarray:
            pairs = zip(factors, slope.T, strict=True)
            return np.array([scipy.linalg.lapack.dpotrs(*pair)[0] for pair in pairs]).T

        return solve


@dataclass
class Diagonal:
    """Columns are taken to be unrelated, once their means are set aside."""

    sums: np.ndarray  # (columns, outputs)
    squares: np.ndarray
    # Rows that were learnt from while the errors were large say less: the arrays are stored over
    # the least variance of the errors so far, and are read times it.
    noise: float = np.inf

    @classmethod
    def flat(cls, columns: int, outputs: int) -> Diagonal:
        return cls(*np.zeros((2, columns, outputs)))

    def part(self, touched: Any) -> Diagonal:
        return Diagonal(self.sums[touched] * self._trust, self.squares[touched] * self._trust)

    def update(self, touched: Any, new: Any) -> None:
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

    def plus(self, columns: Any, curvatures: np.ndarray) -> Diagonal:
        squared = copy.copy(columns)
        if is_sparse(columns):
            squared.data = columns.data**2
        else:
            squared *= columns
        return Diagonal(self.sums + columns @ curvatures.T, self.squares + squared @ curvatures.T)

    @cached_property
    def _centred(self) -> tuple[np.ndarray, np.ndarray]:
        """The means, and the squares about them."""
        means = _ratio(self.sums, self.squares[-1])
        spread = self.squares - means * self.sums
        return means, np.where(spread > _RIDGE * self.squares, spread, 0)

    def times(self, step: np.ndarray) -> np.ndarray:
        means, spread = self._centred
        return spread * step + means * np.vecdot(self.sums.T, step.T)

    def diagonal(self) -> np.ndarray:
        return self.squares

    def variances(self) -> np.ndarray:
        """Without an intercept, the mean squares in some unit."""
        return _ratio(self._centred[1].sum(1), self.squares[-1].sum())

    def solver(self, l2: np.ndarray) -> Solver:
        means, spread = self._centred
        inverse, for_intercept = _ratio(1, spread + l2), _ratio(1, self.squares[-1])

        def solve(slope: np.ndarray) -> np.ndarray:
            step = (slope - means * slope[-1]) * inverse
            step[-1] = slope[-1] * for_intercept - np.vecdot(means.T, step.T)
            return step

        return solve


Parabola = Full | Diagonal
