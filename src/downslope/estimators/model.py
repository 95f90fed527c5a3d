"""A user's own function or formula, as a scikit-learn regressor."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from downslope.api.fit import Fit, FitError
from downslope.data.inputs import as_table
from downslope.data.rows import is_sparse
from downslope.data.tables import MemoryTable, match_name
from downslope.estimators.base import Regressor
from downslope.estimators.blocks import made_up_rows
from downslope.estimators.reading import read_weights, together
from downslope.estimators.targets import Target
from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.lbfgs.sums import column_means
from downslope.methods.solution import Solution
from downslope.problem.assemble import assemble
from downslope.problem.formulas.definition import FormulaModel, names_in
from downslope.problem.formulas.syntax import parse
from downslope.problem.losses import Hinge, LogPoisson, Softmax
from downslope.problem.moments import MAX_VALUES_IN_NUMPY
from downslope.problem.objective import Objective
from downslope.problem.options import Options
from downslope.problem.parameters.layout import by_name
from downslope.problem.parameters.settings import Settings
from downslope.problem.partitions import is_dask
from downslope.problem.rows.reading import MissingValueError


class ModelRegressor(Regressor):
    """Fits `model(X, ...)`, or a model whose arguments are named like a data frame's columns.

    Args:
        model: A NumPy function, or a formula, whose target names y, as `wage` does in
            `log(wage) ~ ...`.
        init: Starting values by name, or a function of X that returns them.
        loss, penalty, bounds, fixed, method: As in `ds.fit`.
        random_state: The fit's seed. None is the same as 0.

    Attributes:
        params_: The fitted parameters by name.
        fit_: The `ds.Fit`, with its standard errors, intervals and report.
    """

    fit_: Fit
    params_: dict[str, Any]

    def __init__(
        self,
        model: Callable[..., Any] | str,
        *,
        init: Any = None,
        loss: Any = "squared",
        penalty: Any = None,
        bounds: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        method: Any = None,
        random_state: Any = None,
    ) -> None:
        self.model, self.init, self.loss, self.penalty = model, init, loss, penalty
        self.bounds, self.fixed, self.method, self.random_state = (
            bounds,
            fixed,
            method,
            random_state,
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # That is up to the model.
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, first=True, partial=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from these rows. Earlier ones count by a quadratic model of their loss."""
        return self._take(X, y, sample_weight, first=not hasattr(self, "fit_"), partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """Predict on the scale of y: the loss's link and the formula's left side are undone."""
        check_is_fitted(self, "fit_")
        X = self._read(X, first=False, finite=True)
        expected = _expected_target(self.fit_, X)
        return self._target.invert(expected, X) if self._target else expected

    def _read(self, X: Any, first: bool, finite: bool) -> Any:
        shown = made_up_rows(X) if is_dask(X) else X
        if first:
            wanted = names_in(self.model)
            is_formula = isinstance(self.model, str)
            table = as_table(shown, wanted) if is_formula or hasattr(X, "columns") else None
            self._columns, self._units = table.names if table else (), {}
            self._by_name = is_formula or not set(self._columns).isdisjoint(wanted)
            self._target = (
                Target.of(self.model, self._columns) if isinstance(self.model, str) else None
            )
        if not self._by_name:
            X = self._read_rows(X, first=first, finite=finite and shown is X, whole=True)
            # Few models can take a sparse matrix, and a small one gains nothing by being so.
            is_small = is_sparse(X) and X.shape[0] * X.shape[1] <= MAX_VALUES_IN_NUMPY
            return X.toarray() if is_small else X
        if first:  # Columns are then found by name, and may hold text.
            validate_data(self, shown, skip_check_array=True)
        return X

    def _take(self, X: Any, y: Any, sample_weight: Any, first: bool, partial: bool) -> Self:
        X, y, sample_weight = together(X, y, sample_weight, whole=True)
        X = self._read(X, first, finite=False)
        y = self._fitted_targets(y, X)
        weights = read_weights(sample_weight, y)
        total = len(y) if weights is None else float(weights.sum())
        is_hand_set, penalties = self._is_hand_set, _listed(self.penalty)
        if first:
            self._curvature: np.ndarray | None = None
        earlier = None
        if first or (self._curvature is None and not is_hand_set):
            init = self.init(X) if callable(self.init) else self.init
        else:
            earlier = self.fit_.result.model
            init = {
                name: x for name, x in self.params_.items() if name not in earlier.parameters.fixed
            }
            penalties = penalties if is_hand_set else [*penalties, self._earlier_penalty(total)]
        options = Options(init, self.loss, penalties, weights, bounds=self.bounds, fixed=self.fixed)
        try:
            objective = assemble(self._definition(init), X, y, options, earlier)
        except MissingValueError as error:
            raise MissingValueError(error.place, "Drop or impute such rows first") from None
        if partial and is_hand_set:
            fit = self._run_one_epoch(
                objective, None if first else self.fit_.result.solution.resume_state
            )
        else:
            fit = self._fit_chunk(objective) if partial else self._run(objective, "auto")
        if not is_hand_set:
            self._remember(objective, fit.result.solution, total)
        self.fit_, self.params_, self.n_iter_ = fit, fit.params, fit.steps
        return self

    def _fitted_targets(self, y: Any, X: Any) -> Any:
        y = self._given_y(y, X)
        y = y if is_dask(y) else np.asarray(y)
        y = self._read_targets(y, y if self._by_name else X, several=y.shape[1:] > (1,))
        return self._target.transform(y, X) if self._target else y

    def _validation_rows(self, X: Any, y: Any) -> tuple[Any, Any]:
        X = self._read(X, first=False, finite=False)
        return X, self._fitted_targets(y, X)

    def _definition(self, init: Any) -> Any:
        """Return the model to fit: of a formula only the right side, since y is given apart.

        If X has the target among its columns too, `linear(...)` must not take it.
        """
        if not isinstance(self.model, str) or not self._columns:
            return self.model
        left = parse(self.model).target
        taken = [match_name(name, self._columns) or name for name in (left.names if left else ())]
        named = Settings(by_name(init, "init"), {}, by_name(self.fixed, "fixed")).names()
        table = MemoryTable({}, self._columns)
        return FormulaModel("~" + self.model.rpartition("~")[2], table, named, taken)

    def _fit_chunk(self, objective: Objective) -> Fit:
        try:
            return self._run(objective, "auto")
        except FitError as error:  # The first few rows need not determine a minimum.
            if error.fit is None:
                raise
            if self._curvature is not None:
                warnings.warn(f"On this chunk: {error}", ConvergenceWarning, stacklevel=4)
            return Fit(error.fit.result)

    def _remember(self, objective: Objective, solution: Solution, weight: float) -> None:
        """Keep the curvature of the summed loss: a matrix, or for many parameters its diagonal."""
        if solution.information and not solution.information.grouped:
            # It includes the past's, which was a penalty.
            self._curvature = weight * solution.information.hessian()
        elif objective.parameters.size > MAX_PARAMETERS:
            squares = column_means(objective, solution.theta, by_curvature=True)[2]
            self._curvature = weight * squares + (0 if self._curvature is None else self._curvature)

    def _earlier_penalty(self, weight: float) -> Callable[..., Any]:
        """Return the earlier rows' loss as a penalty on the mean loss of rows of this `weight`."""
        layout, centre = self.fit_.result.model.parameters, self.fit_.result.solution.theta
        places = sorted(layout.places, key=lambda name: layout.places[name][0].start)
        assert self._curvature is not None
        curvature = self._curvature / weight

        def earlier_loss(**params: Any) -> Any:
            step = np.concatenate([np.ravel(params[x]) for x in places])[: len(centre)] - centre
            return (curvature @ step if curvature.ndim == 2 else curvature * step) @ step / 2

        return earlier_loss


def _expected_target(fit: Fit, X: Any) -> Any:
    """Return the mean of the target, where the model gives its logarithm or classes' scores."""
    loss = fit.result.model.loss
    if fit.classes is None:
        return np.exp(fit.predict(X)) if isinstance(loss, LogPoisson) else fit.predict(X)
    classes = np.array(fit.classes, float)
    if isinstance(loss, Hinge):  # It has no probabilities.
        return fit.classify(X).astype(float)
    if isinstance(loss, Softmax):
        return fit.probability(X) @ classes
    return classes[0] + (classes[1] - classes[0]) * fit.probability(X)


def _listed(penalty: Any) -> list[Any]:
    return (
        [] if penalty is None else list(penalty) if isinstance(penalty, list | tuple) else [penalty]
    )
