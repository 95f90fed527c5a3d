"""Linear models, as scikit-learn estimators."""

import operator
from typing import Any, ClassVar, Self

import numpy as np
import scipy
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from downslope.api.problem import Problem
from downslope.data.rows import Rows, is_sparse, looks_finite
from downslope.data.used_columns import UsedColumns
from downslope.estimators import arguments
from downslope.estimators.base import (
    Classifier,
    Estimator,
    Regressor,
    read_weights,
    require_finite,
    together,
    weigh_classes,
)
from downslope.estimators.blocks import as_labels, lazy_on_dask, looked_up
from downslope.graph.nodes import column, variable
from downslope.graph.operations import expit
from downslope.graph.tracer import Traced
from downslope.methods.dispersion import estimate_alpha
from downslope.methods.finish import centre_classes
from downslope.methods.online.chunk import PenalisedLoss
from downslope.methods.online.solve import OnlineNewton
from downslope.methods.plan import CHEAP_NONSMOOTH_HESSIAN
from downslope.methods.solution import ResumeState
from downslope.problem import losses
from downslope.problem.engines import Engine, Pass
from downslope.problem.losses import Family, Gamma, LogLink, NegativeBinomial, Tweedie
from downslope.problem.moments import MAX_VALUES_IN_NUMPY, Moments, constant_columns
from downslope.problem.objective import updated
from downslope.problem.partitions import is_dask
from downslope.problem.penalties import L1, L2
from downslope.problem.structure import structure_of

# On the standardised scale. It moves well-determined coefficients by about a thousandth of their
# size, and keeps those of separable classes under ten or so.
_WEAK_ALPHA = 1e-4
_MANY_COLUMNS = 5000  # Among so many, one that is mostly zeros is rare; among fewer, it takes more.
_MIN_COLUMNS_TO_NARROW = 1 << 21  # On fewer, empty ones cost less than compiling anew does.
_REGRESSION_LOSSES = {
    "squared": lambda _: losses.Squared(),
    "squared_error": lambda _: losses.Squared(),
    "absolute": lambda _: losses.Absolute(),
    "absolute_error": lambda _: losses.Absolute(),
    "huber": lambda x: losses.Huber(x.epsilon),
    "quantile": lambda x: losses.Quantile(x.quantile),
    "epsilon_insensitive": lambda x: losses.EpsilonInsensitive(x.epsilon),
    "poisson": lambda _: losses.LogPoisson(),
    "log_poisson": lambda _: losses.LogPoisson(),
    "gamma": lambda _: Gamma(),
    "tweedie": lambda _: Tweedie(),
    "negative_binomial": lambda _: NegativeBinomial(),
}
_LOG_LINKED = ("poisson", "log_poisson", "gamma", "tweedie", "negative_binomial")
_CLASS_LOSSES = {"log_loss", "logistic", "logit", "softmax", "hinge"}


def linear(X: Any, w: Any, b: Any) -> Any:
    return X @ w + b


class _HalfSquared(losses.Squared):
    def __call__(self, prediction: Any, y: Any) -> Any:
        return super().__call__(prediction, y) / 2


def _standard_sizes(X: Any, weights: np.ndarray | None) -> np.ndarray:
    """Each column's standard deviation; but rare ones count as if they were less so.

    Standardised, a word that occurs once would be all but free, and enough such words fit anything.
    """
    moments = Moments.of(X, weights)
    if not looks_finite(moments.variance):
        require_finite(X, "X")
    rare = min(X.shape[1] / _MANY_COLUMNS, 1) / 2
    return moments.scale / np.sqrt(
        np.where(moments.filled > 0, np.minimum(moments.filled / rare, 1), 1)
    )


class _Linear(Estimator):
    _allowed: ClassVar[dict[str, arguments.Allowed]] = {
        "alpha": arguments.NOT_NEGATIVE | arguments.NONE,
        "l1_ratio": arguments.SHARE,
        "fit_intercept": arguments.BOOLEAN,
        "method": arguments.METHOD,
        "random_state": arguments.SEED,
    }
    alpha: float | None
    l1_ratio: float
    fit_intercept: bool
    coef_: np.ndarray
    intercept_: Any
    _stream: OnlineNewton | None
    _resume_state: ResumeState | None
    _scale: Any  # Of the columns, for the default penalty; a hand-set stream keeps its first.
    _outputs: tuple[int, ...]  # The shape of one row's scores.

    def _is_first(self, partial: bool) -> bool:
        """Also checks any new settings, which costs as much as a small chunk does."""
        if not partial:
            self.__dict__.pop("coef_", None)
        first = not self.__sklearn_is_fitted__()
        settings = [getattr(self, name) for name in self._allowed]
        if first or not all(map(operator.is_, settings, self._checked, strict=False)):
            self._check_arguments()
            self._checked: list[Any] = settings
        return first

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _learn(
        self, X: Any, y: Any, weights: Any, loss: losses.Loss, first: bool, partial: bool
    ) -> None:
        goal, is_hand_set = self._goal(loss), self._is_hand_set
        if first:
            self._stream, self._resume_state, self._scale, self.n_iter_ = None, None, None, 0
            w, b = np.zeros((X.shape[1], *self._outputs)), np.zeros(self._outputs)
        else:
            w, b = (np.require(each, np.float64, ["C", "W"]) for each in self._parameters())
        if is_hand_set or not partial:
            problem = self._problem(X, y, weights, goal, {"w": w, "b": b})
            used = None if is_hand_set else UsedColumns(X, fewest=_MIN_COLUMNS_TO_NARROW)
            if self._fits_outputs_apart(X, problem):
                w, b = self._output_by_output(X, y, weights, goal)
            elif used and used.kept is not None:
                w[used.kept], b = self._on_columns(used.kept, used.narrow(X), y, weights, goal)
            else:
                fit = (
                    self._run_one_epoch(problem.objective, self._resume_state)
                    if partial
                    else self._run(problem.objective)
                )
                w, b = fit.params["w"], np.asarray(fit.params["b"])
                self.n_iter_, self._resume_state = fit.steps, fit.result.solution.resume_state
            if self.fit_intercept and not is_hand_set:  # The intercept takes their share.
                constant, values = constant_columns(X, weights, problem.objective.rows)
                b += values @ w[constant]
                w[constant] = 0
            if isinstance(loss, losses.Softmax) and not is_hand_set:
                b[...] = centre_classes(b, b.size)  # Only differences between classes matter.
                if not goal.l1:
                    w[...] = centre_classes(w.T, b.size).T
        if not is_hand_set:
            state = goal, w.reshape(len(w), -1), b.reshape(-1)
            if partial:
                classes = len(getattr(self, "classes_", ()))
                self._stream = self._stream or OnlineNewton(X, b.size, self.fit_intercept, classes)
                self._stream.learn(X, getattr(y, "codes", y), weights, *state)
            else:
                self._stream = OnlineNewton.after(problem.objective, self.fit_intercept, *state)
            self.n_iter_, self._scale = self.n_iter_ + partial, None
        self._keep(w, b)

    def _fits_outputs_apart(self, X: Any, problem: Problem) -> bool:
        """Outputs with corners share nothing, and alone each is small enough for Newton's steps."""
        if self._is_hand_set or not self._outputs or is_dask(X):
            return False
        is_small = X.shape[0] * (X.shape[1] + 1) ** 2 <= CHEAP_NONSMOOTH_HESSIAN
        return is_small and structure_of(problem.objective.graph).is_piecewise_linear

    def _output_by_output(
        self, X: Any, y: Any, weights: Any, goal: PenalisedLoss
    ) -> tuple[np.ndarray, np.ndarray]:
        targets = [as_labels(x, 2, X) for x in y.codes.T] if hasattr(y, "codes") else y.T
        init = {"w": np.zeros(X.shape[1]), "b": np.zeros(())}
        fits = [
            self._run(self._problem(X, each, weights, goal, init).objective) for each in targets
        ]
        self.n_iter_ = max(fit.steps for fit in fits)
        w, b = (np.stack([fit.params[name] for fit in fits], -1) for name in init)
        return w, b

    def _on_columns(
        self, kept: np.ndarray, narrow: Any, y: Any, weights: Any, goal: PenalisedLoss
    ) -> tuple[np.ndarray, np.ndarray]:
        self._scale = None if self._scale is None else self._scale[kept]
        init = {"w": np.zeros((len(kept), *self._outputs)), "b": np.zeros(self._outputs)}
        fit = self._run(self._problem(narrow, y, weights, goal, init).objective)
        self.n_iter_ = fit.steps
        return fit.params["w"], np.asarray(fit.params["b"])

    def _problem(self, X: Any, y: Any, weights: Any, goal: PenalisedLoss, init: Any) -> Problem:
        if goal.is_standardised and self._scale is None:
            self._scale = _standard_sizes(X, weights)
        scale = self._scale.reshape(-1, *[1] * init["b"].ndim) if goal.is_standardised else 1.0
        norms = ((L1, goal.l1, 1), (L2, goal.l2, 2))
        penalty = [norm(alpha * scale**power, on="w") for norm, alpha, power in norms if alpha]
        fixed = {} if self.fit_intercept else {"b": np.zeros_like(init["b"])}
        options = {"loss": goal.loss, "penalty": penalty, "weights": weights, "fixed": fixed}
        problem = Problem(linear, X, y, init=init | fixed, **options)
        # A user's function is compared with its trace again at the solution. Ours needs no check.
        problem.objective.model = updated(problem.objective.model, snapshot=None)
        return problem

    def _goal(self, loss: losses.Loss) -> PenalisedLoss:
        if self.alpha is None and "classes" in loss.target:
            return self._goal_for(loss, _WEAK_ALPHA)._replace(is_standardised=True)
        return self._goal_for(loss, self.alpha or 0.0)

    def _goal_for(self, loss: losses.Loss, alpha: float) -> PenalisedLoss:
        """Return the loss and the penalties that a value of `alpha` stands for."""
        if isinstance(loss, losses.Squared):  # scikit-learn's rate and alpha go with half of it.
            loss, alpha = (_HalfSquared(), alpha) if self._is_hand_set else (loss, 2 * alpha)
        return PenalisedLoss(loss, alpha * self.l1_ratio, alpha * (1 - self.l1_ratio))

    def _keep(self, w: np.ndarray, b: np.ndarray) -> None:
        self.coef_, self.intercept_ = w.T, b if b.ndim else float(b)

    def _parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """From the public attributes, which users may set."""
        return self.coef_.T.reshape(-1, *self._outputs), np.reshape(self.intercept_, self._outputs)

    def _scores(self, X: Any) -> np.ndarray:
        X, (w, b) = self._read_new_rows(X, finite=False), self._parameters()
        if is_sparse(X) or X.dtype == w.dtype or X.size <= MAX_VALUES_IN_NUMPY:
            with np.errstate(all="ignore"):
                scores = X @ w
            scores += b
        else:  # NumPy would first copy all the rows to float64.
            arguments = (Traced(variable(name, x.shape)) for name, x in (("w", w), ("b", b)))
            node = linear(Traced(column("X", X.shape[1:]), 0), *arguments).node
            scores = np.empty((len(X), *self._outputs))
            Pass(Engine(native=True), [node], Rows({"X": X}, len(X)), [scores])({"w": w, "b": b})
        if not looks_finite(scores):  # A NaN or infinity in X shows here, at less cost.
            require_finite(X, "X")
        return scores


class LinearRegressor(Regressor, _Linear):
    """Minimises the mean loss plus alpha·(l1_ratio·‖coef‖₁ + (1 − l1_ratio)/2·‖coef‖²).

    Args:
        loss: "squared" (which counts half, as in scikit-learn), "absolute", "huber", "quantile",
            "epsilon_insensitive"; with a log link, "poisson", "gamma", "tweedie" (of power 1.5) or
            "negative_binomial"; or `ds.Huber(2.0)`, `ds.Tweedie(1.2)` and their like.
        alpha, l1_ratio: The penalty on the raw coefficients. By default there is none.
        epsilon: Where "huber" turns straight, or the width that "epsilon_insensitive" ignores.
        quantile: The one that "quantile" fits.
        method: `ds.Auto()` by default, or a hand-set method such as `ds.SGD(0.01)`.
        random_state: Seeds the order of the rows. None is the same as 0.

    Attributes:
        coef_, intercept_: In the units of X and y; for several targets, a row for each.
        dispersion_: Under the negative binomial, its alpha. A stream keeps its first chunk's.
    """

    _allowed: ClassVar[dict[str, arguments.Allowed]] = _Linear._allowed | {
        "loss": arguments.one_of(_REGRESSION_LOSSES)
        | arguments.instance_of(
            losses.Huber, losses.Quantile, losses.EpsilonInsensitive, Tweedie, NegativeBinomial
        ),
        "epsilon": arguments.NOT_NEGATIVE,
        "quantile": arguments.PROPER_SHARE,
    }

    def __init__(
        self,
        loss: Any = "squared",
        *,
        alpha: float | None = 0.0,
        l1_ratio: float = 0.0,
        epsilon: float = 0.1,
        quantile: float = 0.5,
        fit_intercept: bool = True,
        method: Any = None,
        random_state: Any = None,
    ) -> None:
        self.loss, self.alpha, self.l1_ratio = loss, alpha, l1_ratio
        self.epsilon, self.quantile, self.fit_intercept = epsilon, quantile, fit_intercept
        self.method, self.random_state = method, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self._has_log_link()
        return tags

    def _has_log_link(self) -> bool:
        return isinstance(self.loss, Family) or self.loss in _LOG_LINKED

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, partial=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from these rows, on top of all the earlier ones."""
        return self._take(X, y, sample_weight, partial=True)

    def _take(self, X: Any, y: Any, sample_weight: Any, partial: bool) -> Self:
        first = self._is_first(partial)
        X, y, sample_weight = together(X, y, sample_weight, whole=not partial)
        X = self._read_rows(X, first=first, finite=partial, whole=not partial)
        y = self._read_targets(y, X, several=True)
        if not first and y.shape[1:] != self._outputs:
            raise ValueError(f"A row of y has shape {y.shape[1:]}, but had {self._outputs} before.")
        loss = _REGRESSION_LOSSES[self.loss](self) if isinstance(self.loss, str) else self.loss
        if self._has_log_link():
            _check_sign(float(y.min()), loss)
        self._outputs, weights = y.shape[1:], read_weights(sample_weight, X)
        if isinstance(loss, NegativeBinomial):
            if first:
                self.dispersion_ = self._dispersion(X, y, weights, loss)
            loss = NegativeBinomial(self.dispersion_)
        loss = LogLink(loss) if isinstance(loss, Family) else loss
        self._learn(X, y, weights, loss, first, partial)
        return self

    def _dispersion(self, X: Any, y: Any, weights: Any, loss: NegativeBinomial) -> float | None:
        if not loss.shape_parameters:
            return loss.alpha
        init = {"w": np.zeros((X.shape[1], *self._outputs)), "b": np.zeros(self._outputs)}
        objective = self._problem(X, y, weights, self._goal(LogLink(loss)), init).objective
        return estimate_alpha(objective, seed=0)

    def _validation_rows(self, X: Any, y: Any) -> tuple[Any, Any]:
        X = self._read_rows(X)
        return X, self._read_targets(y, X, several=True)

    @lazy_on_dask
    def predict(self, X: Any) -> np.ndarray:
        """Under a loss with a log link, the mean of y."""
        scores = self._scores(X)
        return np.exp(scores, out=scores) if self._has_log_link() else scores


def _check_sign(least: float, loss: losses.Loss) -> None:
    if least < 0 or (least == 0 and loss.needs_positive_target):
        rule = "be positive" if loss.needs_positive_target else "not be negative"
        name = "Poisson" if isinstance(loss, losses.LogPoisson) else loss.name
        raise ValueError(f"y must {rule} for the {name} loss, but has {least:g}.")


def _gives_probabilities(classifier: LinearClassifier) -> bool:
    return classifier.loss != "hinge"


class LinearClassifier(Classifier, _Linear):
    """Logistic regression, softmax regression or a support vector machine.

    The arguments are those of `LinearRegressor`, except:

    Args:
        loss: "log_loss" (also "logistic", "logit" or "softmax") is logistic for two classes and
            softmax for more. "hinge" sets each of several classes against the rest.
        alpha: A number is the penalty on the raw coefficients, and 0 turns it off. By default it is
            1e-4 on the coefficients of standardised columns, so that separable classes work.
        class_weight: A dict by label, or "balanced".

    Attributes:
        coef_, intercept_: A row for each of `classes_`; of two classes, only for the later.
    """

    _allowed: ClassVar[dict[str, arguments.Allowed]] = _Linear._allowed | {
        "loss": arguments.one_of(_CLASS_LOSSES),
        "class_weight": arguments.CLASS_WEIGHT,
    }

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        alpha: float | None = None,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        method: Any = None,
        random_state: Any = None,
    ) -> None:
        self.loss, self.alpha, self.l1_ratio = loss, alpha, l1_ratio
        self.fit_intercept, self.class_weight = fit_intercept, class_weight
        self.method, self.random_state = method, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, None, partial=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from these rows too. The first call needs `classes`, unless y has them all."""
        return self._take(X, y, sample_weight, classes, partial=True)

    def _take(self, X: Any, y: Any, sample_weight: Any, classes: Any, partial: bool) -> Self:
        first = self._is_first(partial)
        X, y, sample_weight = together(X, y, sample_weight, whole=not partial)
        X = self._read_rows(X, first=first, finite=partial, whole=not partial)
        codes = self._read_labels(y, X, first=first, classes=classes)
        weights, count = read_weights(sample_weight, X), len(self.classes_)
        if first:
            self._totals = np.zeros(count)
        weights = weigh_classes(self.class_weight, self.classes_, codes, weights, self._totals)
        self._outputs = () if count == 2 else (count,)
        loss: losses.Loss = losses.Logit() if count == 2 else losses.Softmax()
        loss = losses.Hinge() if self.loss == "hinge" else loss
        self._learn(X, self._labels(codes, X), weights, loss, first, partial)
        return self

    def _labels(self, codes: Any, X: Any) -> Any:
        count = len(self.classes_)
        if self.loss == "hinge" and count > 2:  # Each class against the rest.
            return as_labels(looked_up(np.eye(count, dtype=np.int8), codes), 2, X)
        return as_labels(codes, count, X)

    def _validation_rows(self, X: Any, y: Any) -> tuple[Any, Any]:
        X = self._read_rows(X)
        return X, self._labels(self._read_labels(y, X, first=False), X)

    def _keep(self, w: np.ndarray, b: np.ndarray) -> None:
        super()._keep(w.reshape(len(w), -1), np.atleast_1d(b))

    @lazy_on_dask
    def decision_function(self, X: Any) -> np.ndarray:
        return self._scores(X)

    @lazy_on_dask
    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.classes_.take(scores.argmax(1) if self._outputs else (scores > 0).view(np.int8))

    @available_if(_gives_probabilities)
    @lazy_on_dask
    def predict_proba(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        if self._outputs:
            return losses.Softmax().probability(scores)
        return np.stack([expit(-scores), expit(scores)], 1)

    @available_if(_gives_probabilities)
    @lazy_on_dask
    def predict_log_proba(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        if self._outputs:
            return scipy.special.log_softmax(scores, axis=1)
        return scipy.special.log_expit(np.stack([-scores, scores], 1))
