"""Losses for positive amounts and for overdispersed counts. The model gives the mean of y.

Each is written in the mean and its logarithm, so that `LogLink` can take the logarithm from a model
of the form `exp(...)`. In it the loss is convex, and defined everywhere.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
lazy import scipy

from downslope.graph.nodes import variable
from downslope.graph.tracer import Traced
from downslope.problem.losses.base import Loss

ALPHA = variable("negative binomial's alpha")  # An input, so that no new value needs new code.
MIN_ALPHA = 1e-30  # Stands in for zero, which is the Poisson distribution.
_SHIFT = 8  # From this argument up, four terms of Stirling's series give eleven digits.
_SERIES_TERMS = 56  # Of the Tweedie density, around the largest. They give ten digits.


def _times(y: Any, factor: Any) -> Any:
    """Return y·factor, which is zero where y is, even if the factor is infinite."""
    return np.where(y == 0, 0, y * factor)


class Family(Loss):
    """A distribution of y that is not negative, by its mean."""

    target, is_likelihood, is_convex = "counts", True, False
    domain = (0, np.inf)

    def __call__(self, prediction: Any, y: Any) -> Any:
        return np.where(prediction >= 0, self.half_deviance(np.log(prediction), y), np.nan)

    def half_deviance(self, log_mean: Any, y: Any) -> Any:
        raise NotImplementedError

    def log_curvature(self, log_mean: Any, y: Any) -> Any:
        """Return the information about the logarithm of the mean."""
        raise NotImplementedError

    def curvature(self, prediction: Any, y: Any) -> Any:
        information = self.log_curvature(np.log(prediction), y) / prediction / prediction
        return np.where(prediction > 0, information, 0)

    def deviance(self, prediction: Any, y: Any) -> Any:
        return 2 * self(prediction, y)

    @property
    def is_convex_in_log(self) -> bool:
        return True


@dataclass(frozen=True)
class Tweedie(Family):
    """Half the deviance of a distribution whose variance is dispersion·mean^`power`.

    A power between 1 and 2 suits amounts with exact zeros, such as insurance claims. 1 is the
    quasi-Poisson model, 2 the gamma distribution and 3 the inverse Gaussian (Jørgensen, 1987).
    """

    power: float = 1.5
    name, has_dispersion = "tweedie", True

    def __post_init__(self) -> None:
        if not 1 <= self.power < np.inf:
            raise ValueError(f"Tweedie's power must be 1 or more, not {self.power}.")

    @property
    def needs_positive_target(self) -> bool:
        return self.power >= 2

    @property
    def is_convex_in_log(self) -> bool:
        return self.power <= 2

    def half_deviance(self, log_mean: Any, y: Any) -> Any:
        if self.power == 1:
            return np.exp(log_mean) - y + _times(y, np.log(y) - log_mean)
        if self.power == 2:
            ratio = y * np.exp(-log_mean)
            return ratio - 1 - (np.log(y) - log_mean)
        a, b = 1 - self.power, 2 - self.power
        return y**b / (a * b) - _times(y, np.exp(a * log_mean)) / a + np.exp(b * log_mean) / b

    def log_curvature(self, log_mean: Any, y: Any) -> Any:
        return np.exp((2 - self.power) * log_mean)  # Fisher's, as statsmodels and R have it.

    def variance(self, mean: Any) -> Any:
        return mean**self.power

    def log_density(self, prediction: Any, y: Any, precision: Any) -> Any:
        if self.power == 2:
            gamma = scipy.special.gammaln(precision)
            at_mean = precision * (np.log(precision) - 1) - gamma - np.log(y)
        elif self.power == 3:
            at_mean = (np.log(precision / (2 * np.pi)) - 3 * np.log(y)) / 2
        elif 1 < self.power < 2:
            at_mean = np.where(y > 0, self._compound_at_mean(y, precision), 0)
        else:
            return None
        return at_mean - precision * self(prediction, y)

    def approximate_quantile(
        self, share: np.ndarray, mean: np.ndarray, variance: np.ndarray
    ) -> np.ndarray:
        """Return that of a gamma law with these moments, beside the right chance of a zero."""
        positive = -np.expm1(-(mean**2) / variance / (2 - self.power)) if self.power < 2 else 1.0
        scale = (variance + mean**2) / mean - mean / positive
        above = np.minimum((1 - share) / positive, 1)
        return scale * scipy.special.gammainccinv(mean / positive / scale, above)

    def _compound_at_mean(self, y: Any, precision: Any) -> Any:
        """Return the log-density of a Poisson sum of gamma variables, where y is the mean.

        It is a series in the number of those variables (Dunn and Smyth, 2005). Its terms form a
        bell, so where that is wide, every few of them will do.
        """
        shape = (2 - self.power) / (self.power - 1)
        rate = (precision * y ** (2 - self.power) / (2 - self.power))[..., None]
        stride = np.maximum(np.floor(np.sqrt(rate / (1 + shape)) / 1.8), 1)
        first = np.maximum(np.rint(rate) - stride * (_SERIES_TERMS // 2 - 2), 1)
        count = first + stride * np.arange(_SERIES_TERMS)
        half_deviance = count * np.log1p((count - rate) / rate) - (count - rate)
        logs = (
            -(1 + shape) * half_deviance - _stirling_error(count) - _stirling_error(count * shape)
        )
        largest = logs.max(-1, keepdims=True)
        total = (stride * np.exp(logs - largest)).sum(-1)
        return largest[..., 0] + np.log(total * shape**0.5 / (2 * np.pi * y))


@dataclass(frozen=True)
class Gamma(Tweedie):
    """y/mean − 1 − log(y/mean): for positive amounts whose scatter is in proportion to the mean."""

    power: float = field(default=2, init=False)
    name = "gamma"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Half the deviance of counts whose variance is mean + `alpha`·mean².

    Args:
        alpha: By default it is estimated with the parameters, by maximum likelihood.
        is_estimate: Whether a given `alpha` is only an estimate, which a fit may change.
    """

    alpha: float | None = None
    is_estimate: bool = False
    name = "negative_binomial"

    def __post_init__(self) -> None:
        if self.alpha is not None and not 0 <= self.alpha < np.inf:
            raise ValueError(f"alpha must be zero or positive, not {self.alpha}.")

    @property
    def shape_parameters(self) -> int:
        return int(self.alpha is None or self.is_estimate)

    @property
    def run_time_inputs(self) -> dict[str, float]:
        start = 1.0 if self.alpha is None else max(self.alpha, MIN_ALPHA)
        return {ALPHA.detail: start} if self.shape_parameters else {}

    def for_graph(self) -> Self:
        return type(self)() if self.shape_parameters else self

    @property
    def _alpha(self) -> Any:
        return Traced(ALPHA) if self.alpha is None else max(self.alpha, MIN_ALPHA)

    def half_deviance(self, log_mean: Any, y: Any) -> Any:
        alpha = self._alpha
        spread = np.log1p(alpha * np.exp(log_mean)) - np.log1p(alpha * y)
        return _times(y, np.log(y) - log_mean) + (y + 1 / alpha) * spread

    def log_curvature(self, log_mean: Any, y: Any) -> Any:
        mean, alpha = np.exp(log_mean), self._alpha  # As observed, which statsmodels takes too.
        return mean / (1 + alpha * mean) * (1 + alpha * y) / (1 + alpha * mean)

    def variance(self, mean: Any) -> Any:
        return mean + self._alpha * mean**2

    def log_density(self, prediction: Any, y: Any, precision: Any) -> Any:
        of_counts = _times(y, np.log(prediction)) - scipy.special.gammaln(y + 1)
        return precision * (of_counts + self.alpha_terms(prediction, y))

    def alpha_terms(self, mean: Any, y: Any) -> Any:
        """Return the part of the log-likelihood that depends on alpha."""
        alpha = self._alpha
        return _log_rising_ratio(y, alpha) - (y + 1 / alpha) * np.log1p(alpha * mean)

    def __str__(self) -> str:
        return self.name if self.alpha is None else f"{self.name} (alpha = {self.alpha:.6g})"


def _log_rising_ratio(y: Any, alpha: Any) -> Any:
    """Return log(Γ(y + r) / (Γ(r)·r^y)) for r = 1/alpha, by Stirling's series at r + `_SHIFT`.

    Unlike a difference of `gammaln`, it keeps its digits as alpha tends to zero, and is vectorised.
    """
    inverse = alpha / (1 + _SHIFT * alpha)
    shifted = (y + 1 / inverse - 0.5) * np.log1p(y * inverse) - y + y * np.log1p(_SHIFT * alpha)
    correction = _stirling_terms(inverse / (1 + y * inverse)) - _stirling_terms(inverse)
    product = 1.0
    for step in range(_SHIFT):
        product = product * (1 + y * (alpha / (1 + step * alpha)))
    return shifted + correction - np.log(product)


def _stirling_error(x: Any) -> Any:
    """Return log Γ(x) less Stirling's approximation to it, from his series at x + `_SHIFT`."""
    inverse, product = 1 / (x + _SHIFT), 1.0
    for step in range(1, _SHIFT):
        product = product * ((x + step) * inverse)
    return (x + 0.5) * np.log1p(_SHIFT / x) - _SHIFT - np.log(product) + _stirling_terms(inverse)


def _stirling_terms(inverse: Any) -> Any:
    square = inverse * inverse
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))


@dataclass(frozen=True)
class LogLink(Loss):
    """A family whose prediction is the logarithm of the mean."""

    family: Family
    name, target, is_likelihood, predicts_mean = "log link", "counts", True, False
    prediction_scale = 1.0

    def __post_init__(self) -> None:
        family = self.family
        vars(self).update(is_convex=family.is_convex_in_log, has_dispersion=family.has_dispersion)

    @property
    def needs_positive_target(self) -> bool:
        return self.family.needs_positive_target

    @property
    def shape_parameters(self) -> int:
        return self.family.shape_parameters

    @property
    def run_time_inputs(self) -> dict[str, float]:
        return self.family.run_time_inputs

    def for_graph(self) -> Self:
        return type(self)(self.family.for_graph())

    def of_mean(self) -> Loss:
        return self.family

    def __call__(self, prediction: Any, y: Any) -> Any:
        return self.family.half_deviance(prediction, y)

    def curvature(self, prediction: Any, y: Any) -> Any:
        return self.family.log_curvature(prediction, y)

    def mean(self, prediction: Any) -> Any:
        return np.exp(prediction)

    def variance(self, mean: Any) -> Any:
        return self.family.variance(mean)

    def deviance(self, prediction: Any, y: Any) -> Any:
        return 2 * self(prediction, y)

    def log_density(self, prediction: Any, y: Any, precision: Any) -> Any:
        return self.family.log_density(np.exp(prediction), y, precision)

    def __str__(self) -> str:
        return str(self.family)
