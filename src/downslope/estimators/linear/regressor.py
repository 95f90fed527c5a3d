"""Least squares, robust regression and generalised linear models, as one estimator."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags

from downslope.estimators import arguments
from downslope.estimators.base import Regressor
from downslope.estimators.blocks import lazy_on_dask
from downslope.estimators.linear.base import LinearEstimator
from downslope.estimators.linear.problem import LinearProblem
from downslope.estimators.reading import read_weights
from downslope.problem import losses
from downslope.problem.losses import Family, Gamma, LogLink, NegativeBinomial, Tweedie

_LOSSES = {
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
_DISPERSION_GROWTH = 1.2  # Of a stream's rows, from one estimate to the next.


class LinearRegressor(Regressor, LinearEstimator):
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
        dispersion_: Under the negative binomial, its alpha.
    """

    _allowed: ClassVar[dict[str, arguments.Allowed]] = LinearEstimator._allowed | {
        "loss": arguments.one_of(_LOSSES)
        | arguments.instance_of(
            losses.Huber, losses.Quantile, losses.EpsilonInsensitive, Tweedie, NegativeBinomial
        ),
        "epsilon": arguments.NOT_NEGATIVE,
        "quantile": arguments.PROPER_SHARE,
    }

    dispersion_: float | None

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
        X, y, sample_weight, first = self._begin(X, y, sample_weight, partial)
        y = self._read_targets(y, X, several=True)
        if not first and y.shape[1:] != self._outputs:
            raise ValueError(f"A row of y has shape {y.shape[1:]}, but had {self._outputs} before.")
        loss = _LOSSES[self.loss](self) if isinstance(self.loss, str) else self.loss
        if self._has_log_link():
            _check_sign(float(y.min()), loss)
        self._outputs, weights = y.shape[1:], read_weights(sample_weight, X)
        problem = self._problem(X, y, weights, LogLink(loss) if isinstance(loss, Family) else loss)
        if isinstance(loss, NegativeBinomial) and loss.shape_parameters:
            self._learn_with_dispersion(problem, partial)
            return self
        if isinstance(loss, NegativeBinomial):
            self.dispersion_ = loss.alpha
        self._learn(problem, partial)
        return self

    def _learn_with_dispersion(self, problem: LinearProblem, partial: bool) -> None:
        """Estimate a negative binomial's alpha too: in a stream, whenever it has grown enough."""
        stream = self._stream
        rows = problem.X.shape[0] + (stream.past.rows if stream else 0)
        if not self.__sklearn_is_fitted__():
            self.dispersion_, self._dispersion_rows = problem.estimate_dispersion(), rows
        elif stream and stream.reservoir and rows >= _DISPERSION_GROWTH * self._dispersion_rows:
            X, y, weights = stream.sample_with(problem.X, problem.y, problem.weights)
            sample = replace(problem, X=X, y=y, weights=weights)
            self.dispersion_, self._dispersion_rows = sample.estimate_dispersion(), rows
        # As an estimate it is an input of a stream's machine code, which then serves any value.
        is_input = partial and not self._is_hand_set
        self._learn(problem.with_dispersion(NegativeBinomial(self.dispersion_, is_input)), partial)

    def _validation_rows(self, X: Any, y: Any) -> tuple[Any, Any]:
        X = self._read_rows(X)
        return X, self._read_targets(y, X, several=True)

    @lazy_on_dask
    def predict(self, X: Any) -> np.ndarray:
        """Return the model's value for each row; under a log link, the mean of y."""
        scores = self._scores(X)
        return np.exp(scores, out=scores) if self._has_log_link() else scores


def _check_sign(least: float, loss: losses.Loss) -> None:
    if least < 0 or (least == 0 and loss.needs_positive_target):
        rule = "be positive" if loss.needs_positive_target else "not be negative"
        name = "Poisson" if isinstance(loss, losses.LogPoisson) else loss.name
        raise ValueError(f"y must {rule} for the {name} loss, but has {least:g}.")
