"""Linear estimators that choose their penalty by cross-validation along a path."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils.metaestimators import available_if

from downslope.api.problem import Problem
from downslope.estimators import arguments
from downslope.estimators.base import require_finite, together
from downslope.estimators.linear import LinearClassifier, LinearRegressor, _Linear
from downslope.methods.online.chunk import PenalisedLoss
from downslope.methods.paths.folds import Paths, Penalties, TrainTestRows
from downslope.methods.paths.least_squares import LeastSquaresPaths, WideLeastSquaresPaths
from downslope.methods.paths.smooth import SmoothPaths
from downslope.problem import losses
from downslope.problem.blas import one_blas_thread
from downslope.problem.moments import Moments
from downslope.problem.objective import Objective
lazy from downslope.plot import penalty_path

_MIN_WIDE_COLUMNS, _MAX_GRAM_COLUMNS = 128, 1500
_MAX_NEWTON_PARAMETERS = 1000  # Without an L1 penalty, which keeps the Hessian small.
_MIN_COMPILED_ROWS = 256  # On fewer, a whole path takes NumPy less time than compiling does.
_ALLOWED = {
    "alphas": arguments.COUNT | arguments.ARRAY,
    "eps": arguments.PROPER_SHARE,
    "scoring": arguments.instance_of(str) | arguments.FUNCTION | arguments.NONE,
}


def _product(X: Any, w: Any) -> Any:
    return X @ w


def _allowed_beside(plain: type[_Linear]) -> dict[str, arguments.Allowed]:
    return {name: x for name, x in plain._allowed.items() if name != "alpha"} | _ALLOWED


def _rows_of(y: Any, rows: np.ndarray) -> Any:
    """Return some of the targets, or of the labels with all their classes."""
    return y[rows] if isinstance(y, np.ndarray) else type(y)(y.codes[rows], y.levels)


def _extreme_variances(X: Any, weights: Any) -> tuple[float, float]:
    """Return the least and the greatest variance among the columns that are not constant."""
    moments = Moments.of(X, weights)
    variances = moments.variance[moments.varies]
    return (variances.min(), variances.max()) if len(variances) else (1.0, 1.0)


class _CrossValidated(_Linear):
    alphas: Any
    eps: float
    cv: Any
    scoring: Any
    alphas_: np.ndarray

    @available_if(lambda _: False)
    def partial_fit(self, *_: Any, **__: Any) -> Self:
        """Cross-validation needs all the rows at once."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the path on every fold and on all the rows. `groups` goes to the splitter."""
        X, y, sample_weight, self._groups = together(X, y, sample_weight, groups, whole=False)
        try:
            return super().fit(X, y, sample_weight)
        finally:
            del self._groups

    def plot(self, ax: Any = None) -> Any:
        """Draw the coefficients and the held-out loss against alpha, and return the two axes."""
        return penalty_path(self, ax)

    def _learn(
        self, X: Any, y: Any, weights: Any, loss: losses.Loss, first: bool, partial: bool
    ) -> None:
        require_finite(X, "X")
        self._scale, self.n_iter_ = None, 1
        folds, paths = self._folds(X, y, weights), None
        with one_blas_thread(), suppress(ArithmeticError):  # The general method may yet succeed.
            if solver := self._path_solver(X, y, weights, loss, folds):
                penalties = self._penalties(X, weights, loss, solver.null_gradient())
                paths = solver.paths(penalties)
        if paths is None:
            solver, paths = None, self._paths_by_method(X, y, weights, loss, folds)
        self.loss_path_ = paths.losses
        self.scores_ = (
            -paths.losses if self.scoring is None else self._scored(X, y, weights, folds, paths)
        )
        best = int(np.nanargmax(self.scores_.mean(1)))
        if isinstance(solver, SmoothPaths):
            paths.whole[best] = solver.polished(best, penalties)
        if isinstance(loss, losses.Softmax):  # Only differences between classes matter.
            free = paths.whole[:, -1:] if self.l1_ratio else paths.whole
            free -= free.mean(2, keepdims=True)
        self.alpha_ = float(self.alphas_[best])
        self._set_coefficients(paths.whole[best].copy())
        self.coef_path_ = paths.whole[:, :-1].mT.reshape(-1, *self.coef_.shape)

    def _set_coefficients(self, coefficients: np.ndarray) -> None:
        shape = self._outputs
        self._keep(coefficients[:-1].reshape(-1, *shape), coefficients[-1].reshape(shape))

    def _folds(self, X: Any, y: Any, weights: Any) -> list[TrainTestRows]:
        """Split the rows. Folds in which either side has no weight say nothing, so are left out."""
        targets = self._given_targets(y)
        splitter = check_cv(self.cv, targets, classifier=is_classifier(self))
        rows = np.arange(X.shape[0])
        folds = [
            TrainTestRows(rows[a], rows[b]) for a, b in splitter.split(X, targets, self._groups)
        ]
        shares = np.ones(len(rows), bool) if weights is None else weights > 0
        folds = [fold for fold in folds if all(shares[part].any() for part in fold)]
        if not folds:
            raise ValueError("cv gives no fold that has both training and test rows with weight.")
        return folds

    def _given_targets(self, y: Any) -> np.ndarray:
        """Return y as the user gave it."""
        return y

    def _penalties(
        self, X: Any, weights: Any, loss: losses.Loss, null_gradient: np.ndarray
    ) -> Penalties:
        """Set `alphas_`, and return the penalties that they stand for."""
        unit = self._goal_for(loss, 1.0)
        if np.ndim(self.alphas):
            alphas = np.asarray(self.alphas)
            is_valid = alphas.ndim == 1 and alphas.size and alphas.dtype.kind in "iuf"
            if not (is_valid and np.isfinite(alphas).all() and alphas.min() >= 0):
                raise ValueError(f"alphas must be a count, or numbers from 0 up, not {alphas}.")
            self.alphas_ = np.sort(alphas.astype(float))[::-1]
        elif self.l1_ratio:  # From the least penalty under which every coefficient is zero.
            largest = abs(null_gradient).max() / unit.l1 or 1.0
            least = self.eps * largest
            if is_classifier(self):  # Go on until the narrowest column is as free as the widest.
                least *= np.sqrt(np.divide(*_extreme_variances(X, weights)))
            self.alphas_ = np.geomspace(largest, least, self.alphas)
        else:  # From one that shrinks every coefficient tenfold, to one that moves none.
            low, high = _extreme_variances(X, weights)
            rows = X.shape[0] if weights is None else weights.sum() / weights.max()
            self.alphas_ = np.geomspace(10 * high, low / (100 * rows), self.alphas)
        return Penalties(unit.l1 * self.alphas_, unit.l2 * self.alphas_)

    def _objective(
        self, X: Any, y: Any, weights: Any, goal: PenalisedLoss, start: np.ndarray
    ) -> Objective:
        init = {"w": start[:-1].reshape(-1, *self._outputs), "b": start[-1].reshape(self._outputs)}
        return self._problem(X, y, weights, goal, init).objective

    def _null_model(
        self, X: Any, y: Any, weights: Any, loss: losses.Loss
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best coefficients with only an intercept, and the gradient of the others."""
        start, goal = np.zeros((X.shape[1] + 1, math.prod(self._outputs))), PenalisedLoss(loss)
        if self.fit_intercept:
            ones, init = np.ones((X.shape[0], 1)), {"w": np.zeros((1, *self._outputs))}
            problem = Problem(_product, ones, y, init=init, loss=loss, weights=weights)
            start[-1] = problem.fit(errors=None, progress=False).params["w"][0]
        objective = self._objective(X, y, weights, goal, start)
        return start, objective.gradient(objective.parameters.start)[: start[:-1].size]

    def _path_solver(
        self, X: Any, y: Any, weights: Any, loss: losses.Loss, folds: Sequence[TrainTestRows]
    ) -> LeastSquaresPaths | WideLeastSquaresPaths | SmoothPaths | None:
        """Return a solver that shares its work along the path, if one suits the problem."""
        if self._is_hand_set or not (loss.is_quadratic or loss.is_likelihood):
            return None
        (rows, width), is_dense = X.shape, isinstance(X, np.ndarray)
        if loss.is_quadratic:
            data = X, y.reshape(rows, -1), weights, self.fit_intercept, folds
            if (
                is_dense
                and self.l1_ratio
                and width > min(max(rows, _MIN_WIDE_COLUMNS), _MAX_GRAM_COLUMNS)
            ):
                return WideLeastSquaresPaths(*data)
            if width <= _MAX_GRAM_COLUMNS:
                return LeastSquaresPaths(*data)
        init = {"w": np.zeros((width + 1, *self._outputs))}
        if not self.l1_ratio and init["w"].size > _MAX_NEWTON_PARAMETERS:
            return None

        def pose(design: Any, order: np.ndarray) -> Objective:
            shares = None if weights is None else weights[order]
            problem = Problem(
                _product,
                design,
                _rows_of(y, order),
                init=init,
                loss=loss,
                weights=shares,
                engine="numpy" if rows < _MIN_COMPILED_ROWS else None,
            )
            return problem.objective

        return SmoothPaths(X, weights, self.fit_intercept, folds, pose)

    def _paths_by_method(
        self,
        X: Any,
        y: Any,
        weights: Any,
        loss: losses.Loss,
        folds: Sequence[TrainTestRows],
    ) -> Paths:
        """Run `method` for each penalty in turn, from the solution before."""
        start, gradient = self._null_model(X, y, weights, loss)
        self._penalties(X, weights, loss, gradient)

        def part(rows: np.ndarray) -> tuple[Any, Any, Any]:
            return X[rows], _rows_of(y, rows), None if weights is None else weights[rows]

        def path(X: Any, y: Any, weights: Any) -> np.ndarray:
            found = [start]
            for alpha in self.alphas_:
                fit = self._run(
                    self._objective(X, y, weights, self._goal_for(loss, alpha), found[-1])
                )
                w = fit.params["w"].reshape(X.shape[1], -1)
                found.append(np.vstack([w, np.ravel(fit.params["b"])]))
            return np.array(found[1:])

        def test_losses(fitted: np.ndarray, fold: TrainTestRows) -> list[float]:
            test = self._objective(*part(fold.test), PenalisedLoss(loss), start)
            return [test.value(each.ravel()[: test.parameters.size]) for each in fitted]

        by_fold = [path(*part(fold.train)) for fold in folds]
        by_penalty = np.transpose(list(map(test_losses, by_fold, folds, strict=True)))
        return Paths(path(X, y, weights), by_fold, by_penalty)

    def _scored(
        self, X: Any, y: Any, weights: Any, folds: Sequence[TrainTestRows], paths: Paths
    ) -> np.ndarray:
        """Apply `scoring` to each fold's fits, on its test rows."""
        fitted, targets = copy.copy(self), self._given_targets(y)
        with suppress(AttributeError):  # The rows are an array by now.
            del fitted.feature_names_in_
        scorer, scores = check_scoring(fitted, self.scoring), np.empty_like(paths.losses)
        for number, (_, test) in enumerate(folds):
            rows = X[test]
            keywords = {} if weights is None else {"sample_weight": weights[test]}
            for position, coefficients in enumerate(paths.by_fold[number]):
                fitted._set_coefficients(coefficients)
                scores[position, number] = scorer(fitted, rows, targets[test], **keywords)
        return scores


class LinearRegressorCV(_CrossValidated, LinearRegressor):
    """A `LinearRegressor` whose `alpha` is chosen by cross-validation. `l1_ratio=1` is `LassoCV`.

    Args:
        alphas: The penalties to try, or how many to spread evenly on a logarithmic scale.
        eps: Under an L1 penalty, the least of those over the greatest.
        cv: A number of folds (five by default), a scikit-learn splitter, or pairs of indices.
        scoring: A scikit-learn scorer or its name. By default the test rows' mean loss decides.

    Attributes:
        alpha_, alphas_: The best penalty, and all that were tried, from the strongest down.
        loss_path_, scores_: The test rows' mean loss and score, by penalty and then by fold.
        coef_path_: `coef_` for each penalty, fitted to all the rows.
    """

    _allowed: ClassVar[dict[str, arguments.Allowed]] = _allowed_beside(LinearRegressor)

    def __init__(
        self,
        loss: Any = "squared",
        *,
        alphas: Any = 100,
        l1_ratio: float = 0.0,
        eps: float = 1e-3,
        cv: Any = None,
        scoring: Any = None,
        epsilon: float = 0.1,
        quantile: float = 0.5,
        fit_intercept: bool = True,
        method: Any = None,
        random_state: Any = None,
    ) -> None:
        self.loss, self.alphas, self.l1_ratio, self.eps = loss, alphas, l1_ratio, eps
        self.cv, self.scoring, self.epsilon, self.quantile = cv, scoring, epsilon, quantile
        self.fit_intercept, self.method, self.random_state = fit_intercept, method, random_state

    @property
    def mse_path_(self) -> np.ndarray:
        """scikit-learn's name for `loss_path_`, under the squared loss."""
        if self.loss not in ("squared", "squared_error"):
            raise AttributeError("mse_path_ is only for the squared loss. See loss_path_.")
        return self.loss_path_


class LinearClassifierCV(_CrossValidated, LinearClassifier):
    """A `LinearClassifier` whose `alpha` is chosen by cross-validation, on stratified folds.

    The further arguments and attributes are those of `LinearRegressorCV`.
    """

    _allowed: ClassVar[dict[str, arguments.Allowed]] = _allowed_beside(LinearClassifier)

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        alphas: Any = 10,
        l1_ratio: float = 0.0,
        eps: float = 1e-3,
        cv: Any = None,
        scoring: Any = None,
        fit_intercept: bool = True,
        class_weight: Any = None,
        method: Any = None,
        random_state: Any = None,
    ) -> None:
        self.loss, self.alphas, self.l1_ratio, self.eps = loss, alphas, l1_ratio, eps
        self.cv, self.scoring, self.fit_intercept = cv, scoring, fit_intercept
        self.class_weight, self.method, self.random_state = class_weight, method, random_state

    def _given_targets(self, y: Any) -> np.ndarray:
        return self.classes_[y.codes if y.codes.ndim == 1 else y.codes.argmax(1)]
