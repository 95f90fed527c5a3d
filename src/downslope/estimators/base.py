"""What every estimator shares: reading its input, weights and labels, and running a fit."""

from __future__ import annotations

import copy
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
from downslope.api.running import Running
from downslope.data.categories import listing
from downslope.data.columns import as_categories, as_column
from downslope.data.rows import Rows, is_sparse, looks_finite
from downslope.graph import build
from downslope.graph.nodes import ONE, column, variable
from downslope.graph.tracer import Traced
from downslope.methods.auto import Auto
from downslope.methods.solution import Bookmark
from downslope.problem.engines import Engine, Pass

_FLOATS = (np.float64, np.float32)
MOST_CELLS_IN_NUMPY = 1 << 19  # On more, one compiled pass beats several with temporaries.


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
        # scikit-learn's own test takes longer than predicting a row does.
        is_fitted = getattr(self, "__sklearn_is_fitted__", lambda: False)
        if not is_fitted():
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
            if present.dtype.kind in "fO":  # Thrice, or so many distinct labels draw a warning.
                check_classification_targets(np.tile(present, 3))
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
                f"y has {listing(strangers)}, but the classes are "
                f"{listing(self.classes_.tolist())}. Give partial_fit all the classes at first."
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

    def _run(self, problem: Problem, errors: str | None = None) -> Fit:
        """Fit by `self.method`. The result holds no rows."""
        return self._finish(problem, self.method or Auto(), errors, None)

    def _run_one_epoch(self, problem: Problem, bookmark: Bookmark | None) -> Fit:
        """Go on with a hand-set method: its momenta and its schedule carry over."""
        method = copy.copy(self.method)
        method.epochs, method.steps, method.stop = 1, None, []
        return self._finish(problem, method, None, bookmark)

    def _finish(self, problem: Problem, method: Any, errors: str | None, mark: Any) -> Fit:
        setup = {"method": method, "seed": self._seed(), "errors": errors}
        return Fit(Running(problem.objective, setup, progress=False).finish(mark).result)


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
    """The rows' weights times their classes'. A stream gives each class's `totals` so far."""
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
    filled: np.ndarray  # The share of the weight that is in values other than zero.

    @classmethod
    @np.errstate(invalid="ignore")  # An infinity gives NaN, for the caller to report.
    def of(cls, X: Any, weights: np.ndarray | None = None) -> Moments:
        """X is a CSR matrix, or an array with the rows first."""
        total = X.shape[0] if weights is None else float(weights.sum())
        if is_sparse(X):
            return cls._of_sparse(X, weights, total)
        # About one of the rows, so that an offset costs no digits and a constant has no variance.
        origin = X[0 if weights is None else weights.argmax()].astype(np.float64)
        if X.size <= MOST_CELLS_IN_NUMPY:
            shifted, shares = X - origin, np.ones(len(X)) if weights is None else weights
            sums = [shares @ each for each in (shifted, shifted**2, X != 0)]
        else:
            cells = Traced(column("X", origin.shape))
            shifted = cells - Traced(variable("origin", origin.shape))
            weight = Traced(ONE if weights is None else column("weights"))
            totals = [build.total((weight * x).node) for x in (shifted, shifted**2, cells != 0)]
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
