"""What every estimator shares: reading its input, weights and labels, and running a fit."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, assert_all_finite, check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from downslope.api.fit import Fit, concluded
from downslope.api.running import Running
from downslope.data.categories import as_categories
from downslope.data.columns import as_column
from downslope.data.messages import listing
from downslope.data.rows import as_csr, is_sparse, looks_finite
from downslope.data.units import in_unit, unit_of, without_unit
from downslope.estimators.arguments import Allowed
from downslope.estimators.blocks import (
    as_blocks,
    beside,
    class_totals,
    looked_up,
    made_up_rows,
)
from downslope.methods.auto import Auto
from downslope.methods.sgd.local_steps import LocalSteps
from downslope.methods.sgd.rules import Descent
from downslope.methods.sgd.stops import Plateau
from downslope.methods.solution import ResumeState
from downslope.problem.names import unknown
from downslope.problem.objective import Objective
from downslope.problem.partitions import aligned, each_block, in_memory, is_dask
from downslope.problem.rows.reading import MissingValueError, Reading
from downslope.results.recipes import keywords_of

_FLOATS = (np.float64, np.float32)
_METHOD = "method__"


class Estimator(BaseEstimator):
    """Subclasses have the arguments `method` and `random_state`, and list their mixin first."""

    method: Any
    random_state: Any
    classes_: np.ndarray  # Only of fitted classifiers.
    _allowed: ClassVar[dict[str, Allowed]] = {}  # The values that each argument may take.
    _units: Mapping[str, str | None] = {}  # Of the first X and y. Later ones are converted.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the arguments; if `deep`, also those of `method`, as `method__learning_rate`."""
        params = super().get_params(deep)
        if deep and isinstance(self.method, Descent | LocalSteps | Auto):
            params |= {_METHOD + name: x for name, x in keywords_of(self.method).items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set arguments. One such as `method__learning_rate` makes a new method like the old."""
        nested = [name for name in params if name.startswith(_METHOD)]
        changes = {name.removeprefix(_METHOD): params.pop(name) for name in nested}
        super().set_params(**params)
        if changes:
            self.method = _with_settings(self.method or Auto(), changes)
        return self

    def _check_arguments(self) -> None:
        for name, allowed in self._allowed.items():
            if not allowed.accepts(value := getattr(self, name)):
                raise ValueError(
                    f"The {name!r} parameter of {type(self).__name__} must be "
                    f"{allowed.description}, not {value!r}."
                )

    def _plain(self, values: Any, name: str) -> Any:
        """X or y without the mask and the unit that scikit-learn would ignore."""
        unit = unit_of(values)
        if name not in self._units:
            self._units = {**self._units, name: str(unit) if unit else None}
        return in_unit(unmasked(values, name), unit, self._units[name], name, f"the fit's {name}")

    def _read_rows(
        self, X: Any, *, first: bool = False, finite: bool = True, whole: bool = False
    ) -> Any:
        """X as a float array or a CSR matrix, which is not copied if it is one already.

        The `first` rows set the columns that later ones must have. A `Problem` looks for NaN
        itself, so rows on their way to one need no `finite` check. For a `whole` fit, and not a
        stream's chunk, a Dask collection stays where it lives.
        """
        if first:
            self._units = {}
        if first or type(X) is not np.ndarray:
            X = self._plain(X, "X")
        if whole and is_dask(X):
            dtype = self._read_rows(made_up_rows(X), first=first, finite=False).dtype
            X = as_blocks(X).astype(dtype)
        elif is_sparse(X) and X.ndim == 2 and X.dtype.kind != "c":
            X = as_csr(X, "X")  # SciPy and scikit-learn trust its indices.
        if first and _is_float_matrix(X):  # scikit-learn's validation outlasts a small fit.
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
        elif not (whole and is_dask(X)) and (first or not self._is_ready(X)):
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
            _is_float_matrix(X)
            and X.shape[1] == self.n_features_in_
            and not hasattr(self, "feature_names_in_")
        )

    def _read_targets(self, y: Any, X: Any, *, several: bool = False) -> np.ndarray:
        """Finite numbers, one for each row; or a row of them, if `several` are allowed."""
        y = self._given_y(y, X)
        if is_dask(y):
            y = y.astype(np.float64)
        elif type(y) is not np.ndarray or y.dtype not in _FLOATS or y.ndim != 1:
            y = check_array(y, dtype=_FLOATS, ensure_2d=False, input_name="y", estimator=self)
            y = y if several else column_or_1d(y, warn=True)
        require_finite(y, "y")
        return _one_for_each_row(y, X, "y")

    def _read_labels(self, y: Any, X: Any, *, first: bool, classes: Any = None) -> np.ndarray:
        """Each label's position in `classes_`, which the `first` labels set, or else `classes`."""
        y = self._given_y(y, X)
        if not (type(y) is np.ndarray or is_dask(y)) or y.ndim != 1:
            y = column_or_1d(y, warn=True)
        require_finite(_one_for_each_row(y, X, "y"), "y")
        if not first and classes is not None and set(classes) != set(self.classes_.tolist()):
            raise ValueError(f"classes must stay {listing(self.classes_.tolist())}.")
        if not first and type(y) is np.ndarray and y.dtype.kind == self.classes_.dtype.kind != "O":
            codes = self.classes_.searchsorted(y)
            if (self.classes_.take(codes, mode="clip") == y).all():
                return codes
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
        if np.array_equal(present, self.classes_):
            return codes
        strangers = sorted(set(present.tolist()) - set(self.classes_.tolist()))
        if strangers:
            raise ValueError(
                f"y has {listing(strangers)}, but the classes are "
                f"{listing(self.classes_.tolist())}. Give partial_fit all the classes at first."
            )
        return looked_up(np.searchsorted(self.classes_, present), codes)

    def _given_y(self, y: Any, X: Any) -> Any:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        return beside(X, self._plain(y, "y"))

    def _seed(self) -> int:
        """None gives one result every time, as a fit's default seed does."""
        if self.random_state is None or isinstance(self.random_state, Integral):
            return int(self.random_state or 0)
        return int(check_random_state(self.random_state).randint(2**31))

    def _run(self, objective: Objective, errors: str | None = None) -> Fit:
        """Fit by `self.method`. The result holds no rows."""
        method = with_validation_rows(self.method or Auto(), self._validation_rows)
        return self._finish(objective, method, errors, None)

    def _validation_rows(self, X: Any, y: Any) -> tuple[Any, Any]:
        """A stop rule's rows, in the form that the training rows are fitted in."""
        return X, y

    def _run_one_epoch(self, objective: Objective, resume_state: ResumeState | None) -> Fit:
        """Go on with a hand-set method: its momenta and its schedule carry over."""
        return self._finish(objective, self._one_epoch(), None, resume_state)

    def _one_epoch(self) -> Descent:
        is_local = isinstance(self.method, LocalSteps)
        method = copy.copy(self.method.method if is_local else self.method)
        method.epochs, method.steps, method.stop = 1, None, []
        return method

    @property
    def _is_hand_set(self) -> bool:
        return isinstance(self.method, Descent | LocalSteps)

    def _finish(self, objective: Objective, method: Any, errors: str | None, mark: Any) -> Fit:
        setup = {"method": method, "seed": self._seed(), "errors": errors}
        return Fit(concluded(Running(objective, setup, progress=False).finish(mark)).result)


class Regressor(RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R², of the predictions."""
        return _score(r2_score, self, X, y, sample_weight)


class Classifier(ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows that are classified rightly."""
        return _score(accuracy_score, self, X, y, sample_weight)


def _with_settings(method: Any, changes: dict[str, Any]) -> Any:
    """Return a new method with some of its keywords changed. Its constructor checks them."""
    settings, kind = keywords_of(method), type(method)
    for name in changes.keys() - settings.keys():
        raise unknown(name, "set_params", f"a setting of the method {kind.__name__}", settings)
    return kind(**settings | changes)


def _score(metric: Callable[..., float], estimator: Any, X: Any, y: Any, weights: Any) -> float:
    X, y, weights = together(X, y, weights, whole=True)
    predicted = estimator.predict(X)
    y, weights = estimator._given_y(y, X), beside(X, unmasked(weights, "sample_weight"))
    y, predicted, weights = in_memory(y, predicted, weights)
    return metric(y, predicted, sample_weight=weights)


def together(X: Any, *others: Any, whole: bool) -> tuple[Any, ...]:
    """X and the values for its rows, kept in one order if they are Dask collections.

    For a `whole` fit they stay where they live; a stream's chunk is computed.
    """
    if not is_dask(X):
        return X, *others
    return tuple(aligned(X, *others)) if whole else in_memory(X, *others)


def unmasked(values: Any, name: str) -> Any:
    """Return the numbers of a quantity or a masked array. A masked entry is missing, so refused."""
    values = without_unit(values)
    is_list = isinstance(values, list | tuple)
    if np.ma.is_masked(values) or (is_list and any(map(np.ma.is_masked, values))):
        reading = Reading(None)
        reading.add(name, values, name)
        try:
            reading.missing_rows(allowed=False)
        except MissingValueError as error:
            raise MissingValueError(error.place, "Leave out the rows that are masked") from None
    return np.asarray(values) if unit_of(values) or np.ma.isMA(values) else values


def with_validation_rows(method: Any, read: Callable[[Any, Any], tuple[Any, Any]]) -> Any:
    """A copy of `method` in which `read` has prepared the pair (X, y) of a `Plateau`."""

    def prepared(rule: Any) -> Any:
        has_pair = isinstance(rule, Plateau) and isinstance(rule.validation, tuple)
        return replace(rule, validation=read(*rule.validation)) if has_pair else rule

    if isinstance(method, Auto) and method.stop:
        return replace(method, stop=prepared(method.stop))
    if isinstance(method, Descent):
        method = copy.copy(method)
        method.stop = [prepared(rule) for rule in method.stop]
    return method


def require_finite(values: Any, name: str) -> None:
    if is_dask(values):
        each_block(lambda block, _: require_finite(block, name), values)
    elif not looks_finite(values):
        assert_all_finite(values, input_name=name)


def _is_float_matrix(X: Any) -> bool:
    """Return whether X can be used as it is."""
    is_matrix = type(X) is np.ndarray or (is_sparse(X) and X.format == "csr")
    return is_matrix and X.dtype in _FLOATS and X.ndim == 2 and 0 not in X.shape


def _one_for_each_row(values: np.ndarray, X: Any, name: str) -> np.ndarray:
    if len(values) != X.shape[0]:
        raise ValueError(f"X has {X.shape[0]:,} rows, but {name} has {len(values):,}.")
    return values


def _distinct(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, and each row's position among them."""
    if is_dask(labels):
        present = np.unique(np.concatenate(each_block(lambda x, _: _distinct(x)[0], labels)))
        return present, labels.map_blocks(present.searchsorted, meta=np.empty(0, np.intp))
    if labels.dtype.kind not in "fiubUO" or len(labels) < 4000:  # Sorting so few is quicker.
        try:
            return np.unique(labels, return_inverse=True)
        except TypeError:
            raise ValueError("y has missing labels, or labels of mixed types.") from None
    found = as_categories(as_column(labels, "y"))
    if found.codes.min() < 0:
        raise ValueError(f"y is missing (NaN) at row {found.codes.argmin()}.")
    return np.array(found.levels, labels.dtype), found.codes


def read_weights(sample_weight: Any, X: Any) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = beside(X, unmasked(sample_weight, "sample_weight"))
    weights = weights.astype(np.float64) if is_dask(weights) else np.asarray(weights, np.float64)
    weights = np.full(X.shape[0], weights) if weights.ndim == 0 else weights
    if weights.ndim != 1:
        raise ValueError(f"sample_weight needs a number for each row, not shape {weights.shape}.")
    require_finite(_one_for_each_row(weights, X, "sample_weight"), "sample_weight")
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative at row {int(weights.argmin())}.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero; at least one weight must be positive.")
    return weights


def weigh_classes(
    class_weight: Any,
    classes: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray | None,
    totals: np.ndarray,
) -> np.ndarray | None:
    """The rows' weights times their classes'. Adds the rows to each class's `totals` so far."""
    if class_weight is None:
        return weights
    totals += class_totals(codes, weights, len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        factors = totals.sum() / (len(classes) * np.where(totals > 0, totals, np.inf))
    else:
        factors = compute_class_weight(class_weight, classes=classes, y=classes)
    return read_weights(looked_up(factors, codes) * (1 if weights is None else weights), codes)
