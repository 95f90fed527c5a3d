"""Losses: short NumPy functions of a prediction and its target, for many rows at once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy import scipy

from downslope.graph.operations import expit
from downslope.graph.rebinding import rebound
from downslope.problem.calls import signature_of
from downslope.problem.losses.base import Loss
from downslope.problem.losses.families import Gamma, LogLink, NegativeBinomial, Tweedie
from downslope.problem.names import unknown


class Squared(Loss):
    name, of_residual, is_quadratic, has_dispersion = "squared", True, True, True

    def __call__(self, prediction: Any, y: Any) -> Any:
        return (prediction - y) ** 2

    def variance(self, mean: Any) -> Any:
        return 1.0

    def deviance(self, prediction: Any, y: Any) -> Any:
        return self(prediction, y)

    def log_density(self, prediction: Any, y: Any, precision: Any) -> Any:
        return (np.log(precision / (2 * np.pi)) - precision * self(prediction, y)) / 2


@dataclass(frozen=True)
class Huber(Loss):
    """r²/2 for residuals within `delta`, and delta·(|r| − delta/2) beyond (Huber, 1964)."""

    delta: float = 1.0
    name, of_residual = "huber", True

    def __post_init__(self) -> None:
        if not 0 < self.delta < np.inf:
            raise ValueError(f"Huber's delta must be positive, not {self.delta}.")

    def __call__(self, prediction: Any, y: Any) -> Any:
        return huber(prediction - y, self.delta)

    @property
    def smoothing_width(self) -> float:
        return self.delta


def huber(residual: Any, delta: Any) -> Any:
    return np.where(abs(residual) <= delta, residual**2 / 2, delta * (abs(residual) - delta / 2))


class Absolute(Loss):
    name, of_residual, quantile, score_variance = "absolute", True, 0.5, 1.0

    def __call__(self, prediction: Any, y: Any) -> Any:
        return abs(y - prediction)


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, max(q·r, (q − 1)·r) with r = y − prediction: fits the `q` quantile."""

    q: float = 0.5
    name, of_residual = "quantile", True

    def __post_init__(self) -> None:
        if not 0 < self.q < 1:
            raise ValueError(f"The quantile must lie between 0 and 1, not {self.q}.")

    def __call__(self, prediction: Any, y: Any) -> Any:
        return abs(y - prediction) / 2 + (self.q - 0.5) * (y - prediction)

    @property
    def quantile(self) -> float:
        return self.q

    @property
    def score_variance(self) -> float:
        return self.q * (1 - self.q)


@dataclass(frozen=True)
class EpsilonInsensitive(Loss):
    """max(|r| − epsilon, 0), as in support vector regression."""

    epsilon: float = 0.1
    name, of_residual = "epsilon_insensitive", True

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon < np.inf:
            raise ValueError(f"epsilon must be zero or positive, not {self.epsilon}.")

    def __call__(self, prediction: Any, y: Any) -> Any:
        return np.maximum(y - prediction - self.epsilon, 0) + np.maximum(
            prediction - y - self.epsilon, 0
        )

    @property
    def min_loss_for_errors(self) -> float:
        return self.epsilon / 3


class Hinge(Loss):
    name, target = "hinge", "two classes"
    prediction_scale = min_loss_for_errors = 1.0

    def __call__(self, prediction: Any, y: Any) -> Any:
        return np.maximum(1 - (2 * y - 1) * prediction, 0)


def _times_log(count: Any, chance: Any) -> Any:
    """Return count·log(chance), which is zero for a count of zero unless chance is negative."""
    return np.where((count == 0) & (chance >= 0), 0, count * np.log(chance))


class _Counts(Loss):
    """The Poisson distribution, whatever the link."""

    target, is_likelihood = "counts", True

    def variance(self, mean: Any) -> Any:
        return mean

    def deviance(self, prediction: Any, y: Any) -> Any:
        return 2 * (self(prediction, y) - y + _times_log(y, y))

    def log_density(self, prediction: Any, y: Any, precision: Any) -> Any:
        count = precision * y
        constant = _times_log(count, precision) - scipy.special.gammaln(count + 1)
        return constant - precision * self(prediction, y)


class _Proportions(Loss):
    """The binomial distribution, whatever the link."""

    target, is_likelihood = "two classes", True

    def mean(self, prediction: Any) -> Any:
        return self.probability(prediction)

    def variance(self, mean: Any) -> Any:
        return mean * (1 - mean)

    def deviance(self, prediction: Any, y: Any) -> Any:
        return 2 * (self(prediction, y) + _times_log(y, y) + _times_log(1 - y, 1 - y))

    def log_density(self, prediction: Any, y: Any, precision: Any) -> Any:
        whole, one, other = (scipy.special.gammaln(precision * x + 1) for x in (1, y, 1 - y))
        return whole - one - other - precision * self(prediction, y)


class Poisson(_Counts):
    name = "poisson"
    domain = (0, np.inf)

    def __call__(self, prediction: Any, y: Any) -> Any:
        return prediction - _times_log(y, prediction)

    def curvature(self, prediction: Any, y: Any) -> Any:
        return np.where(prediction > 0, 1 / prediction, 0)  # Fisher's information.


class LogPoisson(_Counts):
    name, predicts_mean = "log_poisson", False
    prediction_scale = 1.0

    def mean(self, prediction: Any) -> Any:
        return np.exp(prediction)

    def of_mean(self) -> Loss:
        return Poisson()

    def __call__(self, prediction: Any, y: Any) -> Any:
        return np.exp(prediction) - y * prediction


class Bernoulli(_Proportions):
    name, class_boundary = "bernoulli", 0.5
    prediction_scale = 0.25
    domain = (0, 1)

    def __call__(self, prediction: Any, y: Any) -> Any:
        return -_times_log(y, prediction) - _times_log(1 - y, 1 - prediction)

    def curvature(self, prediction: Any, y: Any) -> Any:
        variance = prediction * (1 - prediction)
        return np.where(variance > 0, 1 / variance, 0)

    def probability(self, prediction: np.ndarray) -> np.ndarray:
        return prediction


class Logit(_Proportions):
    name, predicts_mean = "logit", False
    prediction_scale = 1.0

    def __call__(self, prediction: Any, y: Any) -> Any:
        # By the margin of the likelier label, so that tiny losses and slopes keep their digits.
        margin = np.where(y > 0.5, prediction, -prediction)
        return np.logaddexp(0, -margin) + np.minimum(y, 1 - y) * margin

    def probability(self, prediction: np.ndarray) -> np.ndarray:
        return expit(prediction)

    def of_mean(self) -> Loss:
        return Bernoulli()


class Softmax(Loss):
    name, target, is_likelihood = "softmax", "classes", True
    prediction_scale = 1.0

    def __call__(self, prediction: Any, y: Any) -> Any:
        scores = prediction - prediction.max(1, keepdims=True)
        is_label = y[:, None] == np.arange(prediction.shape[1])
        return np.log(np.exp(scores).sum(1)) - np.where(is_label, scores, 0).sum(1)

    def deviance(self, prediction: Any, y: Any) -> Any:
        return 2 * self(prediction, y)

    def log_density(self, prediction: Any, y: Any, precision: Any) -> Any:
        return -precision * self(prediction, y)

    def probability(self, prediction: Any) -> Any:
        odds = np.exp(prediction - prediction.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)


class ModelOutput(Loss):
    name, target, is_convex = "model", "none", False

    def __call__(self, prediction: Any, y: Any) -> Any:
        return prediction


@dataclass(frozen=True)
class OwnLoss(Loss):
    function: Callable[[Any, Any], Any] = field(compare=False)  # Its graph tells it from others.
    name, is_convex = "own", False

    def __call__(self, prediction: Any, y: Any) -> Any:
        return rebound(self.function)(prediction, y)

    def __str__(self) -> str:
        return getattr(self.function, "__name__", "own")


_PLAIN = (Squared, Absolute, Poisson, Bernoulli, LogPoisson, Logit, Softmax, Hinge, ModelOutput)
LOSSES: dict[str, type[Loss]] = {
    each.name: each
    for each in (*_PLAIN, Huber, Quantile, EpsilonInsensitive, Gamma, Tweedie, NegativeBinomial)
}


def is_own_loss(loss: Loss) -> bool:
    """Return whether the user wrote it, as a function or as a subclass."""
    return type(loss) not in (*LOSSES.values(), LogLink)


def row_loss(loss: Loss, prediction: Any, y: Any) -> Any:
    """Return each row's loss, summed over its outputs."""
    losses = loss(prediction, y)
    return losses.sum(tuple(range(1, losses.ndim)))


def as_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str):
        if loss not in LOSSES:
            raise unknown(loss, "loss", "a loss", LOSSES)
        return LOSSES[loss]()
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(
            f"loss must be a name, such as 'squared', ds.Huber(1.0) or a function, not {loss!r}."
        )
    with suppress(ValueError):  # Some built-in functions have no signature.
        signature = signature_of(loss)
        try:
            signature.bind("prediction", "y")
        except TypeError:
            raise TypeError(f"A loss function takes (prediction, y), not {signature}.") from None
    return OwnLoss(loss)
