"""What every estimator shares: reading its input, weights and labels, and running a fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, assert_all_finite, check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from downslope.api.fit import Fit
from downslope.api.problem import Problem
from downslope.data.categories import listing
from downslope.data.columns import as_categories, as_column
from downslope.data.rows import is_sparse, looks_finite, row_slices

_FLOATS = (np.float64, np.float32)


class Estimator(BaseEstimator):
    """Subclasses have the arguments `method` and `random_state`, and list their mixin first."""

    method: Any
    random_state: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _read_rows(self, X: Any, *, first: bool = False, finite: bool = True) -> Any:
        """X as a float array or a CSR matrix, which is not copied if it is one already.

        The `first` rows set the columns that later ones must have. A `Problem` looks for NaN
        itself, so rows on their way to one need no `finite` check.
        """
        if first or not self._is_ready(X):
            X = validate_data(
                self, X, reset=first, accept_sparse="csr", dtype=_FLOATS, ensure_all_finite=False
            )
        if finite:
            require_finite(X, "X")
        return X

    def _read_new_rows(self, X: Any, *, finite: bool = True) -> Any:
        """For `predict` and its like."""
        if not hasattr(self, "n_features_in_"):
            check_is_fitted(self)
        return self._read_rows(X, finite=finite)

    def _is_ready(self, X: Any) -> bool:
        """scikit-learn's validation takes far longer than predicting a few rows does."""
        return (
            (type(X) is np.ndarray or (is_sparse(X) and X.format == "csr"))
            and X.dtype in _FLOATS
            and X.shape[1:] == (self.n_features_in_,)
            and X.shape[0] > 0
            and not hasattr(self, "feature_names_in_")
        )

    def _read_targets(self, y: Any, rows: int, *, several: bool = False) -> np.ndarray:
        """Finite numbers, one for each row; or a row of them, if `several` are allowed."""
        self._require_y(y)
        if type(y) is not np.ndarray or y.dtype not in _FLOATS or y.ndim != 1:
            y = check_array(y, dtype=_FLOATS, ensure_2d=False, input_name="y", estimator=self)
            y = y if several else column_or_1d(y, warn=True)
        require_finite(y, "y")
        return _one_for_each_row(y, rows, "y")

    def _read_labels(self, y: Any, rows: int, *, first: bool, classes: Any = None) -> np.ndarray:
        """Each label's position in `classes_`, which the `first` labels set, or else `classes`."""
        self._require_y(y)
        if type(y) is not np.ndarray or y.ndim != 1:
            y = column_or_1d(y, warn=True)
        require_finite(_one_for_each_row(y, rows, "y"), "y")
        present, codes = _distinct(y)
        if first:
            if not np.issubdtype(present.dtype, np.integer):
                check_classification_targets(present)
            known = present if classes is None else np.unique(classes)
            if len(known) < 2:
                raise ValueError(
                    f"A classifier needs two classes or more, but y has one class: {known[0]}. "
                    "For a stream, name them all in partial_fit(X, y, classes=...)."
                )
            self.classes_ = known
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes must stay {listing(self.classes_.tolist())}.")
        if np.array_equal(present, self.classes_):
            return codes
        strangers = sorted(set(present.tolist()) - set(self.classes_.tolist()))
        if strangers:
            raise ValueError(
                f"y has {listing(strangers)}, but the classes are {listing(self.classes_.tolist())}."
                " Name them all in the first call of partial_fit(X, y, classes=...)."
            )
        return np.searchsorted(self.classes_, present)[codes]

    def _require_y(self, y: Any) -> None:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")

    def _seed(self) -> int:
        """None gives one result every time, as a fit's default seed does."""
        if self.random_state is None or isinstance(self.random_state, Integral):
            return int(self.random_state or 0)
        return int(check_random_state(self.random_state).randint(2**31))

    def _run(self, model: Callable[..., Any], X: Any, y: Any = None, **options: Any) -> Fit:
        """Fit by `self.method`, without standard errors. The result holds no rows."""
        fit = Problem(model, X, y, **options).fit(self.method, seed=self._seed(), errors=None)
        return Fit(fit.result)


def require_finite(values: Any, name: str) -> None:
    if not looks_finite(values):
        assert_all_finite(values, input_name=name)


def _one_for_each_row(values: np.ndarray, rows: int, name: str) -> np.ndarray:
    if len(values) != rows:
        raise ValueError(f"X has {rows:,} rows, but {name} has {len(values):,}.")
    return values


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, and each row's position among them."""
    if labels.dtype.kind not in "fiubUO" or len(labels) < 1000:  # Sorting so few is quicker.
        try:
            return np.unique(labels, return_inverse=True)
        except TypeError:
            raise ValueError("y has missing labels, or labels of mixed types.") from None
    found = as_categories(as_column(labels, "y"))
    if found.codes.min() < 0:
        raise ValueError(f"y is missing (NaN) at row {found.codes.argmin()}.")
    return np.array(found.levels, labels.dtype), found.codes


def read_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.ndim != 1:
        raise ValueError(f"sample_weight needs a number for each row, not shape {weights.shape}.")
    require_finite(_one_for_each_row(weights, rows, "sample_weight"), "sample_weight")
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative at row {weights.argmin()}.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero; at least one weight must be positive.")
    return weights


def weigh_classes(
    class_weight: Any,
    classes: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray | None,
    totals: np.ndarray | None = None,
) -> np.ndarray | None:
    """The rows' weights times their classes'. In a stream, `totals` has each class's weight so far."""
    if class_weight is None:
        return weights
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(codes, weights, len(classes)) if totals is None else totals
        factors = totals.sum() / (len(classes) * np.where(totals > 0, totals, np.inf))
    else:
        factors = compute_class_weight(class_weight, classes=classes, y=classes)
    return read_weights(factors[codes] * (1 if weights is None else weights), len(codes))


@dataclass(frozen=True)
class Moments:
    """The weighted mean and variance of each column. Those of two chunks add up with `+`."""

    weight: float
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, X: Any, weights: np.ndarray | None = None) -> Moments:
        """X is a CSR matrix, or an array with the rows first."""
        weights = np.broadcast_to(1.0, X.shape[0]) if weights is None else weights
        total = float(weights.sum())
        if is_sparse(X):
            return cls._of_sparse(X, weights / total, total)
        # About one of the rows, so that an offset costs no digits and a constant has no variance.
        origin = X[weights.argmax()].astype(np.float64)
        sums, squares = np.zeros((2, *origin.shape))
        for part in row_slices(X, len(X)):
            shifted, shares = X[part] - origin, weights[part] / total
            sums += shares @ shifted
            squares += shares @ np.square(shifted, out=shifted)
        return cls(total, origin + sums, np.maximum(squares - sums**2, 0))

    @classmethod
    def _of_sparse(cls, X: Any, shares: np.ndarray, total: float) -> Moments:
        shares, width = np.repeat(shares, np.diff(X.indptr)), X.shape[1]
        stored, mean = (np.bincount(X.indices, x, width) for x in (shares, shares * X.data))
        squares = np.bincount(X.indices, shares * (X.data - mean[X.indices]) ** 2, width)
        absent = np.where(stored < 1 - 1e-12, 1 - stored, 0)
        return cls(total, mean, squares + absent * mean**2)

    def __add__(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        share, gap = other.weight / weight, other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return Moments(weight, self.mean + share * gap, variance)

    @property
    def varies(self) -> np.ndarray:
        """Whether a column differs from a constant by more than its rounding."""
        return self.variance > (1e-14 * self.mean) ** 2

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation; for a constant column its size, or one if it is all zeros."""
        size = np.where(self.mean == 0, 1.0, abs(self.mean))
        return np.where(self.varies, np.sqrt(self.variance), size)
