"""Linear estimators that choose their penalty by cross-validation along a path."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils.metaestimators import available_if

from downslope.estimators import arguments
from downslope.estimators.linear.base import LinearEstimator
from downslope.estimators.linear.classifier import LinearClassifier
from downslope.estimators.linear.paths import null_model, path_solver, paths_by_runs
from downslope.estimators.linear.problem import LinearProblem
from downslope.estimators.linear.regressor import LinearRegressor
from downslope.estimators.reading import require_finite, together
from downslope.methods.online.state import PenalisedLoss
from downslope.methods.paths.folds import Paths, Penalties, TrainTestRows
from downslope.methods.paths.smooth import SmoothPaths
from downslope.problem import losses
from downslope.problem.blas import one_blas_thread
from downslope.problem.moments import Moments
lazy from downslope.plot import penalty_path

_ALLOWED = {
    "alphas": arguments.COUNT | arguments.ARRAY,
    "eps": arguments.PROPER_SHARE,
    "scoring": arguments.instance_of(str) | arguments.FUNCTION | arguments.NONE,
}


def _allowed_beside(plain: type[LinearEstimator]) -> dict[str, arguments.Allowed]:
    return {name: x for name, x in plain._allowed.items() if name != "alpha"} | _ALLOWED


def _extreme_variances(X: Any, weights: Any) -> tuple[float, float]:
    """Return the least and the greatest variance among the columns that are not constant."""
    moments = Moments.of(X, weights)
    variances = moments.variance[moments.varies]
    return (variances.min(), variances.max()) if len(variances) else (1.0, 1.0)


class _CrossValidated(LinearEstimator):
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

    def _criterion(self, loss: losses.Loss) -> PenalisedLoss:
        """Return the loss with no penalty, which the path supplies."""
        return self._criterion_for(loss, 0.0)

    def _learn(self, problem: LinearProblem, partial: bool) -> None:
        require_finite(problem.X, "X")
        folds, loss = self._folds(problem), problem.criterion.loss
        solver, paths = None, None
        with one_blas_thread(), suppress(ArithmeticError):  # The general method may yet succeed.
            if not self._is_hand_set and (solver := path_solver(problem, folds, self.l1_ratio > 0)):
                penalties = self._penalties(problem, solver.null_gradient())
                paths = solver.paths(penalties)
        if paths is None:
            solver, (start, gradient) = None, null_model(problem)
            penalties = self._penalties(problem, gradient)
            paths = paths_by_runs(problem, folds, penalties, start, self._run)
        self.loss_path_, self.n_iter_ = paths.losses, 1
        self.scores_ = (
            -paths.losses if self.scoring is None else self._scored(problem, folds, paths)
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

    def _folds(self, problem: LinearProblem) -> list[TrainTestRows]:
        """Split the rows. Folds in which either side has no weight say nothing, so are left out."""
        X, targets, weights = problem.X, self._given_targets(problem.y), problem.weights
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

    def _penalties(self, problem: LinearProblem, null_gradient: np.ndarray) -> Penalties:
        """Set `alphas_`, and return the penalties that they stand for."""
        X, weights, unit = (
            problem.X,
            problem.weights,
            self._criterion_for(problem.criterion.loss, 1),
        )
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

    def _scored(
        self, problem: LinearProblem, folds: Sequence[TrainTestRows], paths: Paths
    ) -> np.ndarray:
        """Apply `scoring` to each fold's fits, on its test rows."""
        fitted, targets, weights = copy.copy(self), self._given_targets(problem.y), problem.weights
        with suppress(AttributeError):  # The rows are an array by now.
            del fitted.feature_names_in_
        scorer, scores = check_scoring(fitted, self.scoring), np.empty_like(paths.losses)
        for number, (_, test) in enumerate(folds):
            rows = problem.X[test]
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

    def _learn_with_dispersion(self, problem: LinearProblem, partial: bool) -> None:
        """Choose a penalty at the dispersion of a constant model, and again at that penalty's."""
        estimated_on = problem.intercept_only()
        for _ in range(2):
            self.dispersion_ = estimated_on.estimate_dispersion()
            self._learn(problem.with_dispersion(losses.NegativeBinomial(self.dispersion_)), partial)
            criterion = self._criterion_for(problem.criterion.loss, self.alpha_)
            estimated_on = replace(problem, criterion=criterion)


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
