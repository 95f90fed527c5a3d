"""Fits a linear problem for a series of penalties, on each fold and on all the rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from downslope.estimators.linear.problem import Coefficients, LinearProblem, Runner
from downslope.methods.auto import Auto
from downslope.methods.paths.folds import Paths, PathSolver, Penalties, TrainTestRows
from downslope.methods.paths.least_squares import least_squares_paths
from downslope.methods.paths.smooth import SmoothPaths
from downslope.methods.solution import Run

_MAX_NEWTON_PARAMETERS = 1000  # Without an L1 penalty, which keeps the Hessian small.


def path_solver(
    problem: LinearProblem, folds: Sequence[TrainTestRows], has_l1: bool
) -> PathSolver | None:
    """Return a solver that shares its work along the path, if one suits the problem."""
    X, loss, outputs = problem.X, problem.criterion.loss, math.prod(problem.outputs)
    rest = problem.weights, problem.has_intercept, folds
    if loss.is_quadratic and (
        solver := least_squares_paths(X, problem.y.reshape(-1, outputs), *rest, has_l1)
    ):
        return solver
    is_small = has_l1 or (X.shape[1] + 1) * outputs <= _MAX_NEWTON_PARAMETERS
    if is_small and (loss.is_quadratic or loss.is_likelihood):
        return SmoothPaths(X, problem.targets, *rest, loss, outputs)
    return None


def null_model(problem: LinearProblem) -> tuple[Coefficients, np.ndarray]:
    """Return the best coefficients with only an intercept, and the gradient of the others there."""
    start = problem.zeros()
    if problem.has_intercept:
        theta = Auto().minimise(problem.intercept_only().objective, Run(0, errors=False)).theta
        start.b.flat = theta[-start.b.size :]
    objective = problem.objective_from(start)
    return start, objective.gradient(objective.parameters.start)[: start.w.size]


def paths_by_runs(
    problem: LinearProblem,
    folds: Sequence[TrainTestRows],
    penalties: Penalties,
    start: Coefficients,
    run: Runner,
) -> Paths:
    """Make an ordinary fit for each penalty in turn, from the solution before it."""

    def path(rows: LinearProblem) -> np.ndarray:
        found = [start]
        for l1, l2 in zip(*penalties, strict=True):
            penalised = replace(rows, criterion=rows.criterion._replace(l1=l1, l2=l2))
            found.append(Coefficients.of(run(penalised.objective_from(found[-1]))))
        return np.array([np.vstack(each.as_matrices()) for each in found[1:]])

    def test_losses(fitted: np.ndarray, fold: TrainTestRows) -> list[float]:
        test = problem.on_rows(fold.test).objective
        return [test.value(each.ravel()[: test.parameters.size]) for each in fitted]

    by_fold = [path(problem.on_rows(fold.train)) for fold in folds]
    losses = np.transpose(list(map(test_losses, by_fold, folds, strict=True)))
    return Paths(path(problem), by_fold, losses)
