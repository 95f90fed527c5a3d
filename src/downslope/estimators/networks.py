"""Multi-layer perceptrons, as scikit-learn estimators."""

from typing import Any, ClassVar, Self

import numpy as np
import scipy
from sklearn.utils import Tags

from downslope.estimators import arguments
from downslope.estimators.base import Regressor
from downslope.estimators.blocks import as_labels, lazy_on_dask
from downslope.estimators.classes import Classifier
from downslope.estimators.perceptron import Perceptron
from downslope.estimators.reading import read_weights, together
from downslope.estimators.scaling import Scaling
from downslope.problem.losses import Softmax


class MLPRegressor(Regressor, Perceptron):
    """A network for one target or several. It scales its inputs and targets itself.

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        activation: "relu", "tanh", "logistic" or "identity".
        alpha: The strength of an L2 penalty on the scaled network's weights. It is divided by the
            number of rows, and goes with half the squared error of the standardised targets. On up
            to 10,000 rows, "auto" chooses it on held-out ones; `alpha_` has the value.
        batch_size: Rows in a step.
        max_iter: A limit on the epochs.
        tol, n_iter_no_change: The fit ends once the loss has gained under `tol` an epoch for so
            many epochs: by default from 3 on many rows to 20 on few.
        early_stopping: Judge by the loss on a held-out `validation_fraction` of the rows.
        warm_start: Let `fit` start from the weights that the last one left.
        method: A hand-set method, such as `ds.Adam(0.001)`. It brings its own batch size, budget
            and stop rules, to which `early_stopping` adds a `ds.Plateau`.
        random_state: Seeds the first weights and the order of the rows. None is the same as 0.

    Attributes:
        coefs_, intercepts_: Each layer's weights, for raw inputs and outputs in the targets' units.
        loss_, loss_curve_: The objective on the standardised scale.
    """

    _targets: Scaling

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, partial=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Make one pass over these rows."""
        return self._take(X, y, sample_weight, partial=True)

    def _take(self, X: Any, y: Any, sample_weight: Any, partial: bool) -> Self:
        first = self._is_first(partial or self.warm_start)
        X, y, sample_weight = together(X, y, sample_weight, whole=not partial)
        X = self._read_rows(X, first=first, whole=not partial)
        y = self._read_targets(y, X, several=True).reshape(X.shape[0], -1)
        weights = read_weights(sample_weight, X)
        if not first and y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} columns, but had {self.n_outputs_} before.")
        targets = Scaling.of(y, weights, None if first else self._targets)
        self.n_outputs_, self.out_activation_ = y.shape[1], "identity"

        def standardised(y: Any) -> Any:
            return ((y - targets.moments.mean) / targets.moments.scale).astype(X.dtype)

        def read_validation(y: Any, X: Any) -> Any:
            return standardised(self._read_targets(y, X, several=True).reshape(X.shape[0], -1))

        self._learn(X, standardised(y), weights, 0, partial, read_validation)
        self._targets = targets
        return self

    def _unscaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor and offset that undo the scaling of y. A constant y has no factor."""
        moments = self._targets.moments
        return moments.scale * moments.varies, moments.mean

    @lazy_on_dask
    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        factor, offset = self._unscaling()
        outputs *= factor
        outputs += offset
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs

    def _in_users_units(self) -> list[np.ndarray]:
        *arrays, weights, biases = super()._in_users_units()
        factor, offset = self._unscaling()
        return [*arrays, weights * factor, biases * factor + offset]


class MLPClassifier(Classifier, Perceptron):
    """A network for classes. It scales its inputs itself.

    The arguments and attributes are those of `MLPRegressor`, and:

    Args:
        class_weight: A dict by label, or "balanced".
    """

    _allowed: ClassVar[dict[str, arguments.Allowed]] = Perceptron._allowed | {
        "class_weight": arguments.CLASS_WEIGHT
    }

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        alpha: float | str = "auto",
        batch_size: int | str = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        n_iter_no_change: int | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        warm_start: bool = False,
        class_weight: Any = None,
        method: Any = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            hidden_layer_sizes,
            activation,
            alpha=alpha,
            batch_size=batch_size,
            max_iter=max_iter,
            tol=tol,
            n_iter_no_change=n_iter_no_change,
            early_stopping=early_stopping,
            validation_fraction=validation_fraction,
            warm_start=warm_start,
            method=method,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._take(X, y, sample_weight, None, partial=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Make one pass over these rows. The first call needs `classes`, unless y has them all."""
        return self._take(X, y, sample_weight, classes, partial=True)

    def _take(self, X: Any, y: Any, sample_weight: Any, classes: Any, partial: bool) -> Self:
        first = self._is_first(partial or self.warm_start)
        X, y, sample_weight = together(X, y, sample_weight, whole=not partial)
        X = self._read_rows(X, first=first, whole=not partial)
        codes = self._read_labels(y, X, first=first, classes=classes)
        weights = self._weights_with_classes(sample_weight, codes, restarts=first or not partial)
        count = len(self.classes_)
        self.n_outputs_, self.out_activation_ = (
            (1, "logistic") if count == 2 else (count, "softmax")
        )

        def read_validation(y: Any, X: Any) -> Any:
            return as_labels(self._read_labels(y, X, first=False), count, X)

        self._learn(X, codes, weights, count, partial, read_validation)
        return self

    @lazy_on_dask
    def predict_proba(self, X: Any) -> np.ndarray:
        return Softmax().probability(self._scores(X))

    @lazy_on_dask
    def predict_log_proba(self, X: Any) -> np.ndarray:
        return scipy.special.log_softmax(self._scores(X), axis=1)

    @lazy_on_dask
    def predict(self, X: Any) -> np.ndarray:
        likeliest = self._scores(X).argmax(1)
        return self.classes_[likeliest]

    def _scores(self, X: Any) -> np.ndarray:
        """Return the scores, with a column for each class."""
        outputs = self._outputs(X)
        return np.hstack([np.zeros_like(outputs), outputs]) if self.n_outputs_ == 1 else outputs
