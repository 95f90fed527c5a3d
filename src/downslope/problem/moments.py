"""The weighted mean and variance of each column of a dense, sparse or Dask matrix."""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from downslope.data.rows import Rows, is_sparse
from downslope.graph import build
from downslope.graph.nodes import ONE, column, variable
from downslope.graph.tracer import Traced
from downslope.problem.engines import Engine, Pass
from downslope.problem.partitions import each_block, is_dask
from downslope.problem.rows.reading import WEIGHTS

MAX_VALUES_IN_NUMPY = 1 << 19  # On more, one compiled pass beats several with temporaries.
_SCREENED_ROWS = 64  # Enough to show that most columns vary, without a pass.


@dataclass(frozen=True)
class Moments:
    """The weighted mean and variance of each column. Those of two chunks add up with `+`."""

    weight: float
    mean: np.ndarray
    variance: np.ndarray
    filled: np.ndarray  # The share of the weight that is in values other than zero.

    @classmethod
    @np.errstate(invalid="ignore")  # An infinity gives NaN, for the caller to report.
    def of(cls, X: Any, weights: np.ndarray | None = None) -> Moments:
        """Measure a CSR matrix, or an array with the rows first."""
        if is_dask(X):
            parts = each_block(
                lambda x, w: cls.of(x, w) if w is None or w.any() else None, X, weights
            )
            return reduce(operator.add, filter(None, parts))
        total = X.shape[0] if weights is None else float(weights.sum())
        if is_sparse(X):
            return cls._of_sparse(X, weights, total)
        # About one of the rows, so that an offset costs no digits and a constant has no variance.
        origin = X[0 if weights is None else weights.argmax()].astype(np.float64)
        if X.size <= MAX_VALUES_IN_NUMPY:
            shifted, shares = X - origin, np.ones(len(X)) if weights is None else weights
            sums = [shares @ each for each in (shifted, shifted**2, X != 0)]
        else:
            values = Traced(column("X", origin.shape))
            shifted = values - Traced(variable("origin", origin.shape))
            weight = Traced(ONE if weights is None else column("weights"))
            totals = [build.total((weight * x).node) for x in (shifted, shifted**2, values != 0)]
            rows = Rows({"X": X, "weights": weights}, len(X))
            sums = Pass(Engine(native=True), totals, rows)({"origin": origin})
        offset, square, filled = (each / total for each in sums)
        return cls(total, origin + offset, np.maximum(square - offset**2, 0), filled)

    @classmethod
    def _of_sparse(cls, X: Any, weights: np.ndarray | None, total: float) -> Moments:
        shares = (np.ones(X.shape[0]) if weights is None else weights) / total
        mean, square, filled = (
            shares @ type(X)((values, X.indices, X.indptr), X.shape)
            for values in (X.data, np.square(X.data, dtype=np.float64), X.data != 0)
        )
        variance = square - mean**2
        offset = np.flatnonzero(variance < 1e-6 * square)  # Such columns are full, and few.
        if len(offset):
            variance[offset] = cls.of(X[:, offset].toarray(), weights).variance
        return cls(total, mean, variance, filled)

    def __add__(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        share, gap = other.weight / weight, other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        filled = self.filled + share * (other.filled - self.filled)
        return Moments(weight, self.mean + share * gap, variance, filled)

    @property
    def varies(self) -> np.ndarray:
        """Whether a column differs from a constant by more than its rounding."""
        return self.variance > (1e-14 * self.mean) ** 2

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation; for a constant column its size, or one if it is all zeros."""
        size = np.where(self.mean == 0, 1.0, abs(self.mean))
        return np.where(self.varies, np.sqrt(self.variance), size)


def constant_columns(X: Any, weights: Any, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the constant columns that are not zero, and their values. `rows` are those of X."""
    if type(X) is np.ndarray and weights is None and (abs(X[-1] - X[0]) > 1e-6 * abs(X[0])).all():
        return np.empty(0, np.intp), np.empty(0)
    sample = rows.scattered(_SCREENED_ROWS).columns
    suspects = np.unique(sample["X"].indices) if is_sparse(X) else np.arange(X.shape[1])
    screened = Moments.of(sample["X"][:, suspects], sample.get(WEIGHTS))
    suspects = suspects[~screened.varies & (screened.mean != 0)]
    if not len(suspects):
        return suspects, np.empty(0)
    moments = Moments.of(X[:, suspects], weights)
    return suspects[~moments.varies], moments.mean[~moments.varies]
