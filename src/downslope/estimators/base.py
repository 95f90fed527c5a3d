"""What every estimator shares: its settings, reading X and y, and running a fit."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from downslope.api.fit import Fit, concluded
from downslope.api.running import Running
from downslope.data.rows import as_csr, is_sparse
from downslope.data.units import in_unit, unit_of
from downslope.estimators.arguments import Allowed
from downslope.estimators.blocks import (
    as_blocks,
    beside,
    made_up_rows,
)
from downslope.estimators.reading import (
    FLOATS,
    is_float_matrix,
    one_for_each_row,
    require_finite,
    together,
    unmasked,
)
from downslope.methods.auto import Auto
from downslope.methods.sgd.local_steps import LocalSteps
from downslope.methods.sgd.rules import Descent
from downslope.methods.sgd.stops import Plateau
from downslope.methods.solution import ResumeState
from downslope.problem.names import unknown
from downslope.problem.objective import Objective
from downslope.problem.partitions import in_memory, is_dask
from downslope.results.recipes import keywords_of

_METHOD = "method__"


class Estimator(BaseEstimator):
    """Subclasses have the arguments `method` and `random_state`."""

    method: Any
    random_state: Any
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
        """Return X or y without a mask, and in the unit that it first had."""
        unit = unit_of(values)
        if name not in self._units:
            self._units = {**self._units, name: str(unit) if unit else None}
        return in_unit(unmasked(values, name), unit, self._units[name], name, f"the fit's {name}")

    def _read_rows(
        self, X: Any, *, first: bool = False, finite: bool = True, whole: bool = False
    ) -> Any:
        """Return X as a float array or a CSR matrix. It is not copied if it is one already.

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
        if first and is_float_matrix(X):  # scikit-learn's validation outlasts a small fit.
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
        elif not (whole and is_dask(X)) and (first or not self._is_ready(X)):
            X = validate_data(
                self, X, reset=first, accept_sparse="csr", dtype=FLOATS, ensure_all_finite=False
            )
        if finite:
            require_finite(X, "X")
        return X

    def _read_new_rows(self, X: Any, *, finite: bool = True) -> Any:
        """Read X for a method that needs a fitted estimator."""
        # scikit-learn's own test takes longer than predicting a row does.
        is_fitted = getattr(self, "__sklearn_is_fitted__", lambda: False)
        if not is_fitted():
            check_is_fitted(self)
        return self._read_rows(X, finite=finite)

    def _is_ready(self, X: Any) -> bool:
        """Return whether X can skip scikit-learn's validation, which outlasts a prediction."""
        return (
            is_float_matrix(X)
            and X.shape[1] == self.n_features_in_
            and not hasattr(self, "feature_names_in_")
        )

    def _read_targets(self, y: Any, X: Any, *, several: bool = False) -> np.ndarray:
        """Return y as finite numbers: one for each row, or `several`."""
        y = self._given_y(y, X)
        if is_dask(y):
            y = y.astype(np.float64)
        elif type(y) is not np.ndarray or y.dtype not in FLOATS or y.ndim != 1:
            y = check_array(y, dtype=FLOATS, ensure_2d=False, input_name="y", estimator=self)
            y = y if several else column_or_1d(y, warn=True)
        require_finite(y, "y")
        return one_for_each_row(y, X, "y")

    def _given_y(self, y: Any, X: Any) -> Any:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        is_plain = type(y) is np.ndarray and "y" in self._units
        return y if is_plain else beside(X, self._plain(y, "y"))

    def _seed(self) -> int:
        """Return `random_state` as a number. None is 0, a fit's default seed."""
        if self.random_state is None or isinstance(self.random_state, Integral):
            return int(self.random_state or 0)
        return int(check_random_state(self.random_state).randint(2**31))

    def _run(self, objective: Objective, errors: str | None = None) -> Fit:
        """Fit by `self.method`. The result holds no rows."""
        method = with_validation_rows(self.method or Auto(), self._validation_rows)
        return self._finish(objective, method, errors, None)

    def _validation_rows(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Return a stop rule's rows in the form that the training rows are fitted in."""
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

    def _finish(
        self,
        objective: Objective,
        method: Any,
        errors: str | None,
        resume_state: ResumeState | None,
    ) -> Fit:
        setup = {"method": method, "seed": self._seed(), "errors": errors}
        return Fit(concluded(Running(objective, setup, progress=False).finish(resume_state)).result)

    def _score(self, metric: Callable[..., float], X: Any, y: Any, weights: Any) -> float:
        X, y, weights = together(X, y, weights, whole=True)
        predicted = self.predict(X)
        y, weights = self._given_y(y, X), beside(X, unmasked(weights, "sample_weight"))
        y, predicted, weights = in_memory(y, predicted, weights)
        return metric(y, predicted, sample_weight=weights)


class Regressor(RegressorMixin, Estimator):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², of the predictions."""
        return self._score(r2_score, X, y, sample_weight)


def _with_settings(method: Any, changes: dict[str, Any]) -> Any:
    """Return a new method with some of its keywords changed. Its constructor checks them."""
    settings, kind = keywords_of(method), type(method)
    for name in changes.keys() - settings.keys():
        raise unknown(name, "set_params", f"a setting of the method {kind.__name__}", settings)
    return kind(**settings | changes)


def with_validation_rows(method: Any, read: Callable[[Any, Any], tuple[Any, Any]]) -> Any:
    """Return a copy of `method` in which `read` has prepared the pair (X, y) of a `Plateau`."""

    def prepared(rule: Any) -> Any:
        has_pair = isinstance(rule, Plateau) and isinstance(rule.validation, tuple)
        return replace(rule, validation=read(*rule.validation)) if has_pair else rule

    if isinstance(method, Auto) and method.stop:
        return replace(method, stop=prepared(method.stop))
    if isinstance(method, Descent):
        method = copy.copy(method)
        method.stop = [prepared(rule) for rule in method.stop]
    return method
