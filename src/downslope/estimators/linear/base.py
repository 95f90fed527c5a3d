"""What the linear estimators share: fitting, learning from a chunk, and scoring rows."""

import operator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from downslope.data.rows import Rows, is_sparse, looks_finite
from downslope.estimators import arguments
from downslope.estimators.base import Estimator
from downslope.estimators.linear.problem import Coefficients, LinearProblem, linear
from downslope.estimators.reading import require_finite, together
from downslope.graph.nodes import column, variable
from downslope.graph.tracer import Traced
from downslope.methods.online.sample import Reservoir
from downslope.methods.online.solve import OnlineNewton
from downslope.methods.online.state import PenalisedLoss
from downslope.methods.solution import ResumeState
from downslope.problem import losses
from downslope.problem.engines import Engine, Pass
from downslope.problem.moments import MAX_VALUES_IN_NUMPY

# On the standardised scale. It moves well-determined coefficients by about a thousandth of their
# size, and keeps those of separable classes under ten or so.
_WEAK_ALPHA = 1e-4


class _HalfSquared(losses.Squared):
    def __call__(self, prediction: Any, y: Any) -> Any:
        return super().__call__(prediction, y) / 2


class LinearEstimator(Estimator):
    """The model `X @ w + b`. Subclasses read y, and choose the loss."""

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
    _column_sizes: np.ndarray | None  # A hand-set stream keeps its first, for the default penalty.
    _outputs: tuple[int, ...]  # The shape of one row's scores.

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _begin(self, X: Any, y: Any, weights: Any, partial: bool) -> tuple[Any, Any, Any, bool]:
        """Check the settings and read X. Return the data, and whether they are the first."""
        if not partial:
            self.__dict__.pop("coef_", None)
        first = not self.__sklearn_is_fitted__()
        settings = [getattr(self, name) for name in self._allowed]
        # Checking them takes as long as a small chunk does.
        if first or not all(map(operator.is_, settings, self._checked, strict=False)):
            self._check_arguments()
            self._checked: list[Any] = settings
        if first:
            self._stream = self._resume_state = self._column_sizes = None
        X, y, weights = together(X, y, weights, whole=not partial)
        return self._read_rows(X, first=first, finite=partial, whole=not partial), y, weights, first

    def _problem(self, X: Any, y: Any, weights: Any, loss: losses.Loss) -> LinearProblem:
        criterion = self._criterion(loss)
        return LinearProblem(X, y, weights, criterion, self._outputs, self.fit_intercept)

    def _criterion(self, loss: losses.Loss) -> PenalisedLoss:
        if self.alpha is None and "classes" in loss.target:
            return self._criterion_for(loss, _WEAK_ALPHA)._replace(is_standardised=True)
        return self._criterion_for(loss, self.alpha or 0.0)

    def _criterion_for(self, loss: losses.Loss, alpha: float) -> PenalisedLoss:
        """Return the loss and the penalties that a value of `alpha` stands for."""
        if isinstance(loss, losses.Squared):  # scikit-learn's rate and alpha go with half of it.
            loss, alpha = (_HalfSquared(), alpha) if self._is_hand_set else (loss, 2 * alpha)
        return PenalisedLoss(loss, alpha * self.l1_ratio, alpha * (1 - self.l1_ratio))

    def _learn(self, problem: LinearProblem, partial: bool) -> None:
        if self._is_hand_set:
            found = self._descend(problem, partial)
        elif partial:
            found = self._learn_chunk(problem)
        else:
            found, self._stream = problem.solve(self._run, is_default=self.method is None)
        self.n_iter_ = found.steps
        self._keep(found.w, found.b)

    def _descend(self, problem: LinearProblem, partial: bool) -> Coefficients:
        """Run a hand-set method: in full, or for one more epoch."""
        if problem.criterion.is_standardised:
            problem = replace(problem, given_sizes=self._column_sizes)
            self._column_sizes = problem.column_sizes
        objective = problem.objective_from(self._start(problem))
        fit = (
            self._run_one_epoch(objective, self._resume_state) if partial else self._run(objective)
        )
        self._resume_state = fit.result.solution.resume_state
        return Coefficients.of(fit)

    def _learn_chunk(self, problem: LinearProblem) -> Coefficients:
        start = self._start(problem)
        w, b = start.as_matrices()
        if self._stream is None:
            stream = self._stream = OnlineNewton.like(problem.X, len(b), self.fit_intercept)
            stream.reservoir = Reservoir(len(getattr(self, "classes_", ())), stream.stays_sparse)
        self._stream.learn(problem.X, problem.targets, problem.weights, problem.criterion, w, b)
        return Coefficients(start.w, start.b, start.steps + 1)

    def _start(self, problem: LinearProblem) -> Coefficients:
        """Return the coefficients so far, in arrays that may be changed in place."""
        if not self.__sklearn_is_fitted__():
            return problem.zeros()
        w, b = (np.asarray(each, np.float64, order="C") for each in self._parameters())
        return Coefficients(w if w.flags.writeable else w.copy(), b.copy(), self.n_iter_)

    def _keep(self, w: np.ndarray, b: np.ndarray) -> None:
        self.coef_, self.intercept_ = w.T, b if b.ndim else float(b)

    def _parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `w` and `b` from the public attributes, which users may set."""
        return self.coef_.T.reshape(-1, *self._outputs), np.asarray(self.intercept_).reshape(
            self._outputs
        )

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
