"""What the network estimators share: their arguments, and learning from prepared rows."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import scipy
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from downslope.data.rows import is_sparse
from downslope.estimators import arguments
from downslope.estimators.base import Estimator, with_validation_rows
from downslope.estimators.layers import (
    ACTIVATIONS,
    Examples,
    Layers,
    Network,
    random_layers,
    typical_sizes,
)
from downslope.estimators.scaling import Scaling
from downslope.methods.schedule_free.solve import ScheduleFreeAdam
from downslope.methods.sgd.local_steps import LocalSteps
from downslope.methods.sgd.rules import Adam
from downslope.methods.sgd.schedules import InversePower
from downslope.methods.sgd.stops import Plateau
from downslope.methods.solution import Method, Progress, ResumeState, Run, Solution
from downslope.problem.objective import Objective
from downslope.problem.partitions import NEEDS_LOCAL_STEPS, is_dask

_STREAM_RATE = InversePower(0.01, 0.5, scale=300)  # It never falls so far that learning ends.
_STREAM_BATCH = 32
# With fewer rows, none can be spared to choose alpha by; with more, it matters little.
_MIN_ROWS, _MAX_ROWS = 30, 10_000
_PATIENCE = 10  # Epochs, for early stopping with a hand-set method.
_WEAK_ALPHA, _USUAL_ALPHA = 0.01, 1.0


@dataclass
class _Logged:
    """A method that goes on from a resume state, and notes the loss of each epoch."""

    method: Method
    resume_state: ResumeState | None
    losses: list[float] = field(default_factory=list)

    def minimise(self, objective: Objective, run: Run) -> Solution:
        def note(progress: Progress) -> None:
            self.losses.append(progress.loss)

        return self.method.minimise(
            objective, replace(run, on_epoch=note, resume_state=self.resume_state)
        )


class Perceptron(Estimator):
    _allowed: ClassVar[dict[str, arguments.Allowed]] = {
        "hidden_layer_sizes": arguments.ARRAY | arguments.COUNT,
        "activation": arguments.one_of(ACTIVATIONS),
        "alpha": arguments.AUTO | arguments.NOT_NEGATIVE,
        "batch_size": arguments.AUTO | arguments.COUNT,
        "max_iter": arguments.COUNT,
        "tol": arguments.NOT_NEGATIVE,
        "n_iter_no_change": arguments.COUNT | arguments.NONE,
        "early_stopping": arguments.BOOLEAN,
        "validation_fraction": arguments.PROPER_SHARE,
        "warm_start": arguments.BOOLEAN,
        "method": arguments.METHOD,
        "random_state": arguments.SEED,
    }
    _layers: Layers
    _inputs: Scaling
    _resume_state: ResumeState | None
    n_outputs_: int
    loss_curve_: list[float]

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
        method: Any = None,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes, self.activation, self.alpha = hidden_layer_sizes, activation, alpha
        self.batch_size, self.max_iter, self.tol = batch_size, max_iter, tol
        self.n_iter_no_change, self.early_stopping = n_iter_no_change, early_stopping
        self.validation_fraction, self.warm_start = validation_fraction, warm_start
        self.method, self.random_state = method, random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_layers")

    def _is_first(self, goes_on: bool) -> bool:
        """Check the settings, and return whether these rows begin a new network."""
        self._check_arguments()
        if not goes_on and self.__sklearn_is_fitted__():
            del self._layers
        return not self.__sklearn_is_fitted__()

    def _learn(
        self,
        X: Any,
        y: Any,
        weights: Any,
        classes: int,
        partial: bool,
        read_validation: Callable[[Any, Any], Any],
    ) -> None:
        """Fit the network. `read_validation(y, X)` prepares other targets as `y` was prepared."""
        if is_dask(X) and not isinstance(self.method, LocalSteps):
            raise TypeError(NEEDS_LOCAL_STEPS)
        first, seed = not self.__sklearn_is_fitted__(), self._seed()
        inputs = Scaling.of(X, weights, None if first else self._inputs)
        dtype = X.dtype if first else self._layers["W0"].dtype
        examples = Examples(X, y, weights, inputs, dtype, classes)
        network = Network(self.activation)
        sizes = typical_sizes([X.shape[1], *self._hidden_widths(), self.n_outputs_], inputs)
        if first:
            self.loss_curve_, self.t_, self._rows_seen, self._resume_state = [], 0, 0, None
        layers = random_layers(sizes, seed) if first else self._layers
        if [x.shape for x in layers.values()] != [x.shape for x in sizes.values()]:
            raise ValueError("hidden_layer_sizes cannot change while a network goes on learning.")

        def validation_rows(other_X: Any, other_y: Any) -> tuple[Any, Any]:
            rows = self._read_rows(other_X)
            if is_sparse(rows) != is_sparse(X):
                rows = rows.toarray() if is_sparse(rows) else scipy.sparse.csr_array(rows)
            return inputs.table(rows, dtype), read_validation(other_y, rows)

        method = self._stream_method() if partial else self._fit_method(sizes, examples)
        method = with_validation_rows(method, validation_rows)
        rows = examples.count + (self._rows_seen if partial else 0)
        if self.alpha != "auto":
            self.alpha_ = float(self.alpha)
        elif first and isinstance(method, ScheduleFreeAdam) and _MIN_ROWS <= rows <= _MAX_ROWS:
            self.alpha_ = examples.best_alpha(network, layers, method, seed)
        elif first:
            self.alpha_ = _USUAL_ALPHA if rows > _MAX_ROWS else _WEAK_ALPHA

        logged = _Logged(method, self._resume_state if partial else None)
        problem = examples.problem(network, layers, self.alpha_ / rows)
        fit = problem.fit(logged, seed=seed, errors=None, progress=False)
        self._inputs, self._rows_seen = inputs, rows
        self._layers = {name: fit.params[name].astype(dtype) for name in layers}
        # After the default method, a stream goes on at the rate of a run that is as far along.
        self._resume_state = fit.result.solution.resume_state or ResumeState(
            seed, 0, fit.steps, {}, 1
        )
        self.loss_ = fit.loss / examples.loss_factor
        self.loss_curve_ += [loss / examples.loss_factor for loss in logged.losses]
        self.n_iter_, self.n_layers_ = len(logged.losses), len(layers) // 2 + 1
        self.validation_loss_ = fit.history.validation_loss
        if self.validation_loss_ is not None:
            self.validation_loss_ = self.validation_loss_ / examples.loss_factor
        self.t_ += self.n_iter_ * len(y)
        if fit.status == "budget" and isinstance(method, ScheduleFreeAdam):
            message = f"The loss was still falling after max_iter={self.max_iter} epochs."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    @property
    def best_loss_(self) -> float:
        check_is_fitted(self)
        return min([self.loss_, *self.loss_curve_])

    def _hidden_widths(self) -> list[int]:
        widths = np.ravel(self.hidden_layer_sizes).tolist()
        if not all(isinstance(width, int) and width > 0 for width in widths):
            raise ValueError(f"hidden_layer_sizes must be positive whole numbers, not {widths}.")
        return widths

    def _fit_method(self, sizes: Layers, examples: Examples) -> Method:
        if self._is_hand_set:
            return self._stopping_early() if self.early_stopping else self.method
        if getattr(self.method, "stop", None):
            raise ValueError("For a network estimator, use early_stopping=True in place of stop.")
        return ScheduleFreeAdam(
            batch_size=None if self.batch_size == "auto" else int(self.batch_size),
            epochs=self.max_iter,
            patience=self.n_iter_no_change,
            validation=float(self.validation_fraction) if self.early_stopping else None,
            min_gain=examples.loss_factor * self.tol,
            scales=np.concatenate([size.ravel() for size in sizes.values()]),
        )

    def _stopping_early(self) -> Method:
        """Return the hand-set method with a `Plateau` on held-out rows: its own, if it has one."""
        if isinstance(self.method, LocalSteps):
            raise ValueError("early_stopping needs a stop rule, and LocalSteps takes none.")
        method = copy.copy(self.method)
        usual = Plateau(self.n_iter_no_change or _PATIENCE, tolerance=self.tol)
        plateau = next((rule for rule in method.stop if isinstance(rule, Plateau)), usual)
        if plateau.validation is None:
            plateau = replace(plateau, validation=float(self.validation_fraction))
        method.stop = [*(rule for rule in method.stop if not isinstance(rule, Plateau)), plateau]
        return method

    def _stream_method(self) -> Method:
        """Return the method that makes one pass over a chunk."""
        if self._is_hand_set:
            return self._one_epoch()
        batch = _STREAM_BATCH if self.batch_size == "auto" else int(self.batch_size)
        return Adam(_STREAM_RATE, beta2=0.99, batch_size=batch, epochs=1)

    def _outputs(self, X: Any) -> np.ndarray:
        """Return the last layer, on the scale that it was fitted on."""
        return Network(self.activation).outputs(self._read_new_rows(X), self._inputs, self._layers)

    def _in_users_units(self) -> list[np.ndarray]:
        check_is_fitted(self)
        arrays = [x.astype(np.float64) for x in self._layers.values()]
        arrays[0] *= self._inputs.gain[:, None]
        arrays[1] -= self._inputs.shift @ arrays[0]
        return arrays

    @property
    def coefs_(self) -> list[np.ndarray]:
        return [x.astype(self._layers["W0"].dtype) for x in self._in_users_units()[::2]]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        return [x.astype(self._layers["W0"].dtype) for x in self._in_users_units()[1::2]]
