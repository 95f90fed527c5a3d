"""Logistic regression, softmax regression and support vector machines, as one estimator."""

from typing import Any, ClassVar, Self

import numpy as np
import scipy
from sklearn.utils.metaestimators import available_if

from downslope.estimators import arguments
from downslope.estimators.blocks import as_labels, lazy_on_dask, looked_up
from downslope.estimators.classes import Classifier
from downslope.estimators.linear.base import LinearEstimator
from downslope.graph.operations import expit
from downslope.problem import losses

_LOSSES = {"log_loss", "logistic", "logit", "softmax", "hinge"}


def _gives_probabilities(classifier: LinearClassifier) -> bool:
    return classifier.loss != "hinge"


class LinearClassifier(Classifier, LinearEstimator):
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

    _allowed: ClassVar[dict[str, arguments.Allowed]] = LinearEstimator._allowed | {
        "loss": arguments.one_of(_LOSSES),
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
        X, y, sample_weight, first = self._begin(X, y, sample_weight, partial)
        codes = self._read_labels(y, X, first=first, classes=classes)
        weights, count = self._weights_with_classes(sample_weight, codes, first), len(self.classes_)
        self._outputs = () if count == 2 else (count,)
        loss: losses.Loss = losses.Logit() if count == 2 else losses.Softmax()
        loss = losses.Hinge() if self.loss == "hinge" else loss
        self._learn(self._problem(X, self._labels(codes, X), weights, loss), partial)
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
