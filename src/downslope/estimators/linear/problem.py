"""A linear model's rows, loss and penalty, and the ways to find its coefficients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from downslope.api.fit import Fit
from downslope.api.problem import Problem
from downslope.data.categories import Categories
from downslope.data.rows import Rows, is_sparse, looks_finite
from downslope.data.used_columns import UsedColumns
from downslope.estimators.blocks import as_labels
from downslope.estimators.reading import require_finite
from downslope.methods.dispersion import estimate_alpha
from downslope.methods.finish import centre_classes
from downslope.methods.online.quadratic import Hessians
from downslope.methods.online.solve import OnlineNewton
from downslope.methods.online.state import PenalisedLoss
from downslope.methods.paths.direct import Optimum, lasso, maximum_likelihood, suits_bfgs
from downslope.methods.paths.linear_loss import LinearLoss
from downslope.methods.plan import CHEAP_NONSMOOTH_HESSIAN
from downslope.problem.losses import LogLink, NegativeBinomial, Softmax
from downslope.problem.moments import Moments, constant_columns
from downslope.problem.objective import Objective, updated
from downslope.problem.partitions import is_dask
from downslope.problem.penalties import L1, L2
from downslope.problem.rows.reading import TARGET, WEIGHTS
from downslope.problem.structure import structure_of

type Runner = Callable[[Objective], Fit]

_MANY_COLUMNS = 5000  # Among so many, one that is mostly zeros is rare; among fewer, it takes more.
_MAX_CELLS_MADE_DENSE = 1 << 16  # So few gain nothing by being sparse.
_MIN_COLUMNS_TO_NARROW = 1 << 21  # On fewer, empty ones cost less than compiling anew does.


def linear(X: Any, w: Any, b: Any) -> Any:
    return X @ w + b


class Coefficients(NamedTuple):
    """`w` has a row for each column, and `b` has the shape of that row."""

    w: np.ndarray
    b: np.ndarray
    steps: int = 0  # That it took to find them.

    @classmethod
    def of(cls, fit: Fit) -> Coefficients:
        return cls(fit.params["w"], np.asarray(fit.params["b"]), fit.steps)

    def as_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return views of `w` and `b` that have an axis of outputs, even if there is only one."""
        return self.w.reshape(len(self.w), -1), self.b.reshape(-1)


@dataclass(frozen=True)
class LinearProblem:
    """X, y and the weights are arrays, a CSR matrix or Dask arrays. y may also be `Categories`."""

    X: Any
    y: Any
    weights: Any
    criterion: PenalisedLoss
    outputs: tuple[int, ...]  # The shape of one row's scores.
    has_intercept: bool
    given_sizes: np.ndarray | None = None  # In place of the measured `column_sizes`.

    @property
    def targets(self) -> Any:
        """y as numbers."""
        return self.y.codes if isinstance(self.y, Categories) else self.y

    @cached_property
    def column_sizes(self) -> np.ndarray:
        """Each column's standard deviation, enlarged for the rare ones.

        Standardised, a word that occurs once would be all but free, and enough such words fit
        anything.
        """
        if self.given_sizes is not None:
            return self.given_sizes
        moments = Moments.of(self.X, self.weights)
        if not looks_finite(moments.variance):
            require_finite(self.X, "X")
        rare = min(self.X.shape[1] / _MANY_COLUMNS, 1) / 2
        rarity = np.where(moments.filled > 0, np.minimum(moments.filled / rare, 1), 1)
        return moments.scale / np.sqrt(rarity)

    @cached_property
    def objective(self) -> Objective:
        """The objective, which starts at zero."""
        return self.objective_from(self.zeros())

    def objective_from(self, start: Coefficients) -> Objective:
        loss, l1, l2, is_standardised = self.criterion
        sizes = self.column_sizes.reshape(-1, *[1] * len(self.outputs)) if is_standardised else 1.0
        norms = ((L1, l1, 1), (L2, l2, 2))
        fixed = {} if self.has_intercept else {"b": np.zeros(self.outputs)}
        objective = Problem(
            linear,
            self.X,
            self.y,
            init={"w": start.w, "b": start.b} | fixed,
            loss=loss,
            penalty=[norm(alpha * sizes**power, on="w") for norm, alpha, power in norms if alpha],
            weights=self.weights,
            fixed=fixed,
        ).objective
        # A user's function is compared with its trace again at the solution. Ours needs no check.
        objective.model = updated(objective.model, snapshot=None)
        return objective

    def zeros(self) -> Coefficients:
        return Coefficients(np.zeros((self.X.shape[1], *self.outputs)), np.zeros(self.outputs))

    def on_rows(self, rows: np.ndarray) -> LinearProblem:
        y, weights = self.targets[rows], None if self.weights is None else self.weights[rows]
        y = replace(self.y, codes=y) if isinstance(self.y, Categories) else y
        return replace(self, X=self.X[rows], y=y, weights=weights)

    def intercept_only(self) -> LinearProblem:
        """Return the problem of a model whose one column is all zeros."""
        return replace(self, X=np.zeros((self.X.shape[0], 1)))

    def estimate_dispersion(self) -> float:
        """Return the alpha of a negative binomial loss that is likeliest jointly with the model."""
        return estimate_alpha(self.with_dispersion(NegativeBinomial()).objective, seed=0)

    def with_dispersion(self, family: NegativeBinomial) -> LinearProblem:
        return replace(self, criterion=self.criterion._replace(loss=LogLink(family)))

    def solve(self, run: Runner, is_default: bool) -> tuple[Coefficients, OnlineNewton]:
        """Return the optimum, and a learner that goes on from it.

        Where many optima are equally good, it is the conventional one. `is_default` says that `run`
        has no settings of the user's, so a direct solver may take its place.
        """
        direct = self._solve_directly() if is_default else None
        if direct:
            w, b = direct.coefficients[:-1], direct.coefficients[-1]
            found = Coefficients(
                w.reshape(-1, *self.outputs), b.reshape(self.outputs), direct.steps
            )
        else:
            found = self._solve_by(run)
        self._normalise(found.w, found.b)
        return found, self._stream_after(found, direct and direct.hessians)

    def _normalise(self, w: np.ndarray, b: np.ndarray) -> None:
        if self.has_intercept:  # It takes the share of the constant columns.
            constant, values = constant_columns(self.X, self.weights, self._rows)
            if len(constant):
                b += values @ w[constant]
                w[constant] = 0
        if isinstance(self.criterion.loss, Softmax):  # Only differences between classes matter.
            b[...] = centre_classes(b, b.size)
            if not self.criterion.l1:
                w[...] = centre_classes(w.T, b.size).T

    def _stream_after(self, optimum: Coefficients, hessians: Hessians | None) -> OnlineNewton:
        if is_dask(self.X):
            objective = self.objective
            counted, total = objective.counted, objective.mean_weight * objective.count
        elif self.weights is None:
            counted = total = self.X.shape[0]
        else:
            counted, total = int(np.count_nonzero(self.weights)), float(self.weights.sum())
        model = self.has_intercept, self.criterion, *optimum.as_matrices()
        return OnlineNewton.after(self._rows, counted, total, *model, hessians)

    @cached_property
    def _rows(self) -> Rows:
        if is_dask(self.X):
            return self.objective.rows
        weights = {} if self.weights is None else {WEIGHTS: self.weights}
        return Rows({"X": self.X, TARGET: self.targets} | weights, self.X.shape[0])

    def _solve_directly(self) -> Optimum | None:
        X = self.X
        if is_sparse(X) and math.prod(X.shape) <= _MAX_CELLS_MADE_DENSE:
            X = X.toarray()
        if not isinstance(X, np.ndarray):
            return None
        loss, l1, l2, is_standardised = self.criterion
        if loss.is_quadratic and l1:
            y = self.y.reshape(len(X), -1)
            return lasso(X, y, self.weights, self.has_intercept, l1, l2)
        outputs = math.prod(self.outputs)
        if l1 or not suits_bfgs(X, loss, outputs):
            return None
        strengths = l2 * self.column_sizes**2 if is_standardised else l2
        function = LinearLoss(X, self.targets, self.weights, loss, outputs, self.has_intercept)
        return maximum_likelihood(function, strengths)

    def _solve_by(self, run: Runner) -> Coefficients:
        used = UsedColumns(self.X, fewest=_MIN_COLUMNS_TO_NARROW)
        if used.kept is not None:
            sizes = self.column_sizes[used.kept] if self.criterion.is_standardised else None
            narrow = replace(self, X=used.narrow(self.X), given_sizes=sizes)
            found, w = Coefficients.of(run(narrow.objective)), self.zeros().w
            w[used.kept] = found.w
            return found._replace(w=w)
        if not self._has_small_separate_outputs():
            return Coefficients.of(run(self.objective))
        is_labelled = isinstance(self.y, Categories)
        targets = [as_labels(y, 2, self.X) if is_labelled else y for y in self.targets.T]
        fits = [Coefficients.of(run(replace(self, y=y, outputs=()).objective)) for y in targets]
        w, b, steps = zip(*fits, strict=True)
        return Coefficients(np.stack(w, -1), np.stack(b, -1), max(steps))

    def _has_small_separate_outputs(self) -> bool:
        """Return whether a piecewise linear loss is fitted sooner one output at a time."""
        if not self.outputs or is_dask(self.X):
            return False
        is_small = self.X.shape[0] * (self.X.shape[1] + 1) ** 2 <= CHEAP_NONSMOOTH_HESSIAN
        return is_small and structure_of(self.objective.graph).is_piecewise_linear
