"""Penalty paths for least squares, from one pass over the rows.

Everything follows from the Gram matrix of [X, y, 1]. Where the folds' test rows partition the data,
a fold's training matrix is the total less that of its test rows.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from downslope.methods.active_set import GramOperator, L1Quadratic
from downslope.methods.online.quadratic import Design, Hessians
from downslope.methods.paths.folds import Paths, PathSolver, Penalties, TrainTestRows

_BLOCK_VALUES, _MIN_BLOCK_ROWS = 1 << 15, 512  # A block of rows stays in the cache.
_MAX_KEPT_VALUES = 1 << 24  # Of the folds' matrices.
_SPARSE_SHARE = 0.05  # Of entries that are stored. With more, dense products are quicker.
_ROUNDING = 1e-13  # Of a sum of squares. What is left under this, after centring, is a constant.
_MIN_WIDE_COLUMNS, _MAX_GRAM_COLUMNS = 128, 1500


def least_squares_paths(
    X: Design,
    y: np.ndarray,
    weights: np.ndarray | None,
    has_intercept: bool,
    folds: Sequence[TrainTestRows],
    has_l1: bool,
) -> PathSolver | None:
    """Return the solver that suits the shape of X, if either does."""
    if has_l1 and isinstance(X, np.ndarray) and is_wide(X):
        return WideLeastSquaresPaths(X, y, weights, has_intercept, folds)
    if X.shape[1] <= _MAX_GRAM_COLUMNS:
        return LeastSquaresPaths(X, y, weights, has_intercept, folds)
    return None


def is_wide(X: np.ndarray) -> bool:
    return X.shape[1] > min(max(len(X), _MIN_WIDE_COLUMNS), _MAX_GRAM_COLUMNS)


class LeastSquaresPaths:
    """Minimises the mean squared error plus penalties. `y` has a column for each output."""

    def __init__(
        self,
        X: Design,
        y: np.ndarray,
        weights: np.ndarray | None,
        has_intercept: bool,
        folds: Sequence[TrainTestRows] = (),
    ) -> None:
        self.X, self.y, self.weights = X, y, weights
        self.has_intercept, self.folds, self.width = has_intercept, folds, X.shape[1]
        # Columns are measured from a typical row, so that an offset costs no digits.
        self.origin = np.zeros(self.width + y.shape[1] + 1)
        if has_intercept:
            counted = np.arange(len(y)) if weights is None else np.flatnonzero(weights)
            typical = self._block(counted[:: len(counted) // 16 + 1])[:, :-1]
            self.origin[:-1] = np.sort(typical, 0)[len(typical) // 2]
        self.tests: list[np.ndarray] = []
        is_small = len(folds) * len(self.origin) ** 2 <= _MAX_KEPT_VALUES
        if folds and is_small and self._is_partition(*(fold.test for fold in folds)):
            self.tests = [self._gram(fold.test) for fold in folds]
        self.total = sum(self.tests[1:], self.tests[0]) if self.tests else self._gram(None)

    def null_gradient(self) -> np.ndarray:
        """Return the gradient in the coefficients where they are all zero."""
        return -2 * self._covariance(self.total)[0][: self.width, self.width :]

    def paths(self, penalties: Penalties) -> Paths:
        by_fold, losses = [], []
        for number, fold in enumerate(self.folds):
            test = self.tests[number] if self.tests else self._gram(fold.test)
            is_rest = self._is_partition(*fold)
            path = self._path(self.total - test if is_rest else self._gram(fold.train), penalties)
            losses.append(self._mean_squares(path, test))
            by_fold.append(self._uncentred(path))
        return Paths(self.whole_path(penalties), by_fold, np.transpose(losses))

    def whole_path(self, penalties: Penalties) -> np.ndarray:
        return self._uncentred(self._path(self.total, penalties))

    def hessians(self) -> Hessians:
        """Return those of the mean squared error on all the rows."""
        kept = np.arange(self.width + 1)
        kept[-1] = -1
        products = self.total[kept[:, None], kept] * (2 / self.total[-1, -1])
        if not self.has_intercept:
            products[-1] = products[:, -1] = 0
        return Hessians(self.origin[: self.width], products[None].repeat(self.y.shape[1], 0))

    def _is_partition(self, *parts: np.ndarray) -> bool:
        is_seen = np.zeros(len(self.y), bool)
        for part in parts:
            is_seen[part] = True
        return sum(map(len, parts)) == len(is_seen) and bool(is_seen.all())

    def _block(self, rows: np.ndarray | slice) -> np.ndarray:
        X, y = self.X[rows], self.y[rows]
        block = np.empty((len(y), len(self.origin)))
        block[:, : self.width] = X if isinstance(X, np.ndarray) else X.toarray()
        block[:, self.width : -1], block[:, -1] = y, 1
        block -= self.origin
        return block

    def _gram(self, rows: np.ndarray | None) -> np.ndarray:
        size, count = len(self.origin), len(self.y if rows is None else rows)
        if not isinstance(self.X, np.ndarray) and self.X.nnz < _SPARSE_SHARE * len(self.y) * size:
            return self._sparse_gram(slice(None) if rows is None else rows)
        gram, length = np.zeros((size, size)), max(_BLOCK_VALUES // size, _MIN_BLOCK_ROWS)
        for first in range(0, count, length):
            part = slice(first, first + length) if rows is None else rows[first : first + length]
            block = self._block(part)
            if self.weights is not None:
                block *= np.sqrt(self.weights[part])[:, None]
            gram += block.T @ block
        return gram

    def _sparse_gram(self, rows: np.ndarray | slice) -> np.ndarray:
        y, sparse = self.y[rows], scipy.sparse.csr_array
        ones = sparse(np.ones((len(y), 1)))
        block = scipy.sparse.hstack([self.X[rows], sparse(y), ones], "csr")
        block -= ones @ sparse(self.origin[None])  # It is zero in all but the fullest columns.
        weighted = block if self.weights is None else block.multiply(self.weights[rows, None])
        return (block.T @ weighted).toarray()

    def _covariance(self, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariances and means of [X, y]; without an intercept, the means are zero."""
        means = gram[-1, :-1] / gram[-1, -1] * self.has_intercept
        covariance = gram[:-1, :-1] / gram[-1, -1] - means * means[:, None]
        varies = covariance.diagonal() * gram[-1, -1] > _ROUNDING * self.total.diagonal()[:-1]
        return covariance * varies * varies[:, None], means

    def _path(self, gram: np.ndarray, penalties: Penalties) -> np.ndarray:
        """Return the coefficients, with the intercept that suits columns measured from `origin`."""
        (covariance, means), width = self._covariance(gram), self.width
        path = np.empty((len(penalties.l1), width + 1, self.y.shape[1]))
        doubled = 2 * covariance[:width]
        path[:, :-1], self.is_accurate = _solved(doubled[:, :width], -doubled[:, width:], penalties)
        path[:, -1] = means[width:] - means[:width] @ path[:, :-1]
        return path

    def _mean_squares(self, path: np.ndarray, gram: np.ndarray) -> np.ndarray:
        outputs = path.shape[2]
        minus_y = np.broadcast_to(-np.eye(outputs), (len(path), outputs, outputs))
        residuals = np.concatenate([path[:, :-1], minus_y, path[:, -1:]], 1).transpose(0, 2, 1)
        squares = np.vecdot(np.tensordot(residuals, gram, 1), residuals).sum(1)
        return np.maximum(squares, 0) / gram[-1, -1]

    def _uncentred(self, path: np.ndarray) -> np.ndarray:
        path[:, -1] += self.origin[self.width : -1] - self.origin[: self.width] @ path[:, :-1]
        return path


class WideLeastSquaresPaths:
    """The same for dense rows with too many columns for a Gram matrix, under an L1 penalty."""

    def __init__(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        has_intercept: bool,
        folds: Sequence[TrainTestRows] = (),
    ) -> None:
        self.X, self.y, self.has_intercept, self.folds = X, y, has_intercept, folds
        self.weights = np.ones(len(y)) if weights is None else weights

    def null_gradient(self) -> np.ndarray:
        (X, _), (y, _) = (self._centred(each, slice(None)) for each in (self.X, self.y))
        return -X.T @ y

    def paths(self, penalties: Penalties) -> Paths:
        by_fold, losses = [self._path(fold.train, penalties) for fold in self.folds], []
        for path, (_, test) in zip(by_fold, self.folds, strict=True):
            residuals = np.tensordot(self.X[test], path[:, :-1], (1, 1)) + path[:, -1]
            residuals -= self.y[test, None]
            losses.append(np.average(np.vecdot(residuals, residuals), 0, self.weights[test]))
        return Paths(self.whole_path(penalties), by_fold, np.transpose(losses))

    def whole_path(self, penalties: Penalties) -> np.ndarray:
        return self._path(slice(None), penalties)

    def _centred(self, values: np.ndarray, rows: np.ndarray | slice) -> tuple[np.ndarray, ...]:
        """Return rows whose products are the mean squared error's Hessian, and their means."""
        values, weights = np.array(values[rows], float, order="F"), self.weights[rows]
        shares, means = weights / weights.sum(), np.zeros(values.shape[1])
        if self.has_intercept:
            means = values[
                shares.argmax()
            ].copy()  # About a row, a constant column is exactly zero.
            values -= means
            values -= (offsets := shares @ values)
            means += offsets
        values *= np.sqrt(2 * shares)[:, None]
        return values, means

    def _path(self, rows: np.ndarray | slice, penalties: Penalties) -> np.ndarray:
        (X, x_means), (y, y_means) = (self._centred(each, rows) for each in (self.X, self.y))
        path, self.is_accurate = _solved(GramOperator(X), -X.T @ y, penalties)
        return np.concatenate([path, (y_means - x_means @ path)[:, None]], 1)


def _solved(
    hessian: np.ndarray | GramOperator, gradients: np.ndarray, penalties: Penalties
) -> tuple[np.ndarray, bool]:
    """Return the path for each column of gradients, and whether their ends are accurate."""
    path, is_accurate = np.empty((len(penalties.l1), *gradients.shape)), True
    for output, gradient in enumerate(gradients.T):
        quadratic = L1Quadratic(hessian, gradient, np.zeros(len(gradient)))
        path[..., output] = quadratic.path(*penalties)
        is_accurate &= quadratic.is_accurate()
    return path, is_accurate
