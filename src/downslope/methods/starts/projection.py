"""Variable projection: solves, at each guess, for the entries that the model is linear in."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from downslope.data.rows import Rows
from downslope.graph.caching import graph_cache
from downslope.graph.tracer import Traced
from downslope.methods.starts.datasets import Datasets
from downslope.methods.starts.samples import without_outliers
from downslope.methods.trust_region.descent import DescentOptions
from downslope.problem.losses import Squared
from downslope.problem.objective import RowGraph
from downslope.problem.rows.reading import TARGET

_EVALUATE = DescentOptions(0.0, 1)
_SOLVE = DescentOptions(1.0, 8, first_radius=np.inf)  # Least squares needs two evaluations.


class ScoredPoints(NamedTuple):
    thetas: np.ndarray
    totals: np.ndarray  # Infinite where the loss is not finite.


class Projection:
    """Where the prediction is on the scale of y, least squares stands in for any other loss."""

    def __init__(self, data: Datasets, is_linear: np.ndarray) -> None:
        self.data, self.is_linear = data, is_linear
        graph = data.objective.graph
        self.squares = data if graph.loss.is_quadratic else None
        if self.squares is None and _is_least_at_target(data):
            columns = dict(data.objective.rows.columns)
            if graph.loss.target == "numbers" and not graph.target.shape:
                columns[TARGET] = without_outliers(data)
            objective = data.objective.on(Rows(columns, data.objective.count))
            self.squares = replace(data, objective=replace(objective, graph=_squared(graph)))

    def __call__(
        self, fits: np.ndarray, guesses: np.ndarray, solved: np.ndarray, rough: bool = False
    ) -> ScoredPoints:
        """Return the guesses for some fits with the linear ones of the `solved` entries solved.

        A `rough` total is predicted from the sums at zero: half the cost, and fewer digits.
        """
        data, solved = self.data, solved & self.is_linear
        if not solved.any():
            return self.evaluated(fits, guesses)
        if self.squares is None:
            found = _points(data.descend(fits, np.where(solved, 0, guesses), _SOLVE, ~solved))
        elif data.is_compiled:
            starts = np.where(solved, 0, guesses)
            outcomes = self.squares.descend(fits, starts, _EVALUATE if rough else _SOLVE, ~solved)
            found = _points(outcomes)
            if rough:
                is_finite = found.totals < np.inf
                found.thetas[is_finite] = outcomes["target"][is_finite]
                found.totals[is_finite] -= outcomes["reduction"][is_finite]
        else:
            found = _by_calls(self.squares, fits, guesses, np.broadcast_to(solved, guesses.shape))
        if self.squares is not None and self.squares is not data:
            found = self.evaluated(fits, found.thetas)
        if self.squares is not data:  # The solution may lie outside the loss's domain.
            for other in (abs(found.thetas), guesses):
                if (failed := np.flatnonzero(found.totals == np.inf)).size:
                    again = self.evaluated(fits[failed], np.where(solved, other, guesses)[failed])
                    found.thetas[failed], found.totals[failed] = again
        return found

    def evaluated(self, fits: np.ndarray, thetas: np.ndarray) -> ScoredPoints:
        data, graph = self.data, self.data.objective.graph
        if data.is_compiled:
            return _points(data.descend(fits, thetas, _EVALUATE, np.ones(thetas.shape[1], bool)))
        thetas = thetas.clip(data.low[fits], data.high[fits])
        losses = graph.weighted(graph.unweighted)
        singles = data.singles
        totals = np.array(
            [singles[i].evaluate(losses, x[None]).sum() for i, x in zip(fits, thetas, strict=True)]
        )
        _count_calls(data, fits, 1)
        return ScoredPoints(thetas, np.where(np.isfinite(totals), totals, np.inf))


def _points(outcomes: np.ndarray) -> ScoredPoints:
    return ScoredPoints(outcomes["theta"].copy(), outcomes["total"].copy())


@graph_cache
def _squared(graph: RowGraph) -> RowGraph:
    """Return the graph under least squares, with counts weighted as in Neyman's chi-square."""
    y = Traced(graph.target)
    squares = (Traced(graph.prediction) - y) ** 2 / (y + 1 if graph.loss.target == "counts" else 1)
    return replace(graph, loss=Squared(), unweighted=squares.sum().node)


def _is_least_at_target(data: Datasets) -> bool:
    """Return whether each row's loss is least where the prediction equals y."""
    graph = data.objective.graph
    if graph.loss.name != "own" or graph.prediction.shape != graph.target.shape:
        return graph.loss.of_residual or graph.loss.domain != (-np.inf, np.inf)
    y = np.moveaxis(data.objective.rows.columns[TARGET], 0, -1).astype(float)
    below, at, above = (
        data.evaluate(graph.unweighted, data.low, {graph.prediction: k * y})
        for k in (0.99, 1, 1.01)
    )
    return bool(np.mean((at <= below) & (at <= above)) > 0.5)


def _by_calls(
    data: Datasets, fits: np.ndarray, guesses: np.ndarray, solved: np.ndarray
) -> ScoredPoints:
    """Solve least squares by one call for each linear entry, where a descent would need dozens."""
    graph, found = data.objective.graph, ScoredPoints(guesses.copy(), np.full(len(guesses), np.inf))
    for fit in np.unique(fits).tolist():
        one, jobs = data.singles[fit], np.flatnonzero(fits == fit)
        entries, low, high = np.flatnonzero(solved[jobs[0]]), one.low[0], one.high[0]
        y = one.evaluate(graph.target, one.low)
        # The root of each row's weight, with any that the loss itself has.
        off_by_one = {graph.prediction: (y + 1 + abs(y)).reshape(*graph.prediction.shape, -1)}
        squares = one.evaluate(graph.weighted(graph.unweighted), one.low, off_by_one)
        root = np.sqrt(squares / np.square(1 + abs(y)).sum(0))
        # Steps of y's size keep their digits beside a part of the model that is as large.
        origin = np.clip(0, low, high)[entries]
        reach = np.where(high > 0, 1, -1)[entries] * (abs(y).max() or 1.0)
        steps = np.clip(origin + reach, low[entries], high[entries]) - origin
        for job in jobs.tolist():
            points = np.tile(guesses[job], (len(entries) + 1, 1))
            points[:, entries] = origin + np.vstack([0 * steps, np.diag(steps)])
            base, *moved = (one.evaluate(graph.prediction, x[None]) for x in points)
            basis = ((np.array(moved) - base) * root).reshape(len(entries), -1).T
            wanted, scale = ((y - base) * root).ravel(), abs(basis).max(0) + 1e-300
            if np.isfinite(scale.sum() + wanted.sum()):
                shares = np.linalg.lstsq(basis / scale, wanted, rcond=1e-12)[0] / scale
                values = np.clip(origin + shares * steps, low[entries], high[entries])
                left = wanted - basis @ ((values - origin) / np.where(steps == 0, 1, steps))
                found.thetas[job, entries], found.totals[job] = values, np.fmin(left @ left, np.inf)
        _count_calls(data, fits[jobs], len(entries) + 1)
    return found


def _count_calls(data: Datasets, fits: np.ndarray, calls: int) -> None:
    """Add to the visits, in which an evaluation with its differences counts as one."""
    objective = data.objective
    objective.visits[0] += (
        int(data.lengths[fits].sum()) * calls // (2 * objective.parameters.size + 2)
    )
