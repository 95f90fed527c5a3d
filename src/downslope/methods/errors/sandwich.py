"""The sandwich covariance, for independent rows or independent clusters, corrected for few of them.

Each squared score is divided by one minus its row's leverage (HC2: MacKinnon and White, 1985), and
each entry gets Satterthwaite's degrees of freedom, much as in Bell and McCaffrey (2002). Matrices
are in the coordinates of a basis that whitens the Hessian of the mean loss.
"""

import math
from typing import NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Coordinate, Node, column, constant, variable
from downslope.graph.tracer import Traced, lift
from downslope.methods.errors.bread import Bread, bread_at
from downslope.methods.errors.rows import (
    BASIS,
    design,
    gram,
    loss_curvature,
    loss_slope,
    score,
    size_of,
    symmetric,
    totals,
)
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.rows.error_bars import count_missing_cells
from downslope.problem.rows.reading import CLUSTERS

_INFLUENCE, _LEVERAGE, _POOLED = "influence", "inverse design", "pooled variance"
_MAX_LEVERAGE = 1 - 1e-6  # Beyond it the fit passes through the row, whose residual says nothing.
_NOISE_WEIGHT = 1.3  # Of the bread's relative variance, in the inverse degrees of freedom.
_SINGULAR = 1e-8


class Sandwich(NamedTuple):
    """The covariance is inv(bread) @ meat @ inv(bread). `dof` is that of each entry's t."""

    bread: np.ndarray
    meat: np.ndarray
    dof: np.ndarray


class Point(NamedTuple):
    """Where errors are taken. `rank` counts the directions that the data determine.

    If only some `entries` are to get errors, the basis may leave out directions that move none.
    """

    objective: Objective
    theta: np.ndarray
    basis: np.ndarray
    rank: int
    entries: np.ndarray | slice = slice(None)

    @property
    def columns(self) -> int:
        return self.basis.shape[1]

    @property
    def observations(self) -> int:
        graph = self.objective.graph
        is_one = graph.loss.target in ("classes", "none") or not graph.loss.is_convex
        cells = self.objective.counted * (1 if is_one else graph.prediction.size)
        return cells - count_missing_cells(self.objective.rows)

    @property
    def dof(self) -> int:
        return max(self.observations - self.rank, 1)

    def sums(self, nodes: tuple[Node, ...], **inputs: np.ndarray | float) -> list[np.ndarray]:
        return self.objective.sums(nodes)(self.theta, **{BASIS: self.basis}, **inputs)

    def for_all(self, dof: float) -> np.ndarray:
        return np.full(len(self.theta), float(dof))


def has_expected_hessian(graph: RowGraph) -> bool:
    """Return whether the solver's Hessian is the one that errors need, with no estimate of it."""
    return graph.loss.is_quadratic or graph.loss.is_likelihood or graph.loss.target == "none"


def _bread(at: Point, is_pooled: bool = False) -> tuple[np.ndarray, Bread | None]:
    """Return the expected Hessian with the penalty's, and the estimate behind it if any."""
    if has_expected_hessian(at.objective.graph):
        return np.eye(at.columns), None
    estimate = bread_at(at.objective, at.theta, at.basis, at.rank, is_pooled)
    bread, penalty = estimate.hessian, at.objective.penalty
    if penalty.given:
        bread = bread + at.basis.T @ penalty.hessian(at.theta) @ at.basis
    return bread, estimate


def _influence(at: Point, bread: np.ndarray) -> np.ndarray:
    """Return the matrix that takes a score to its effect on each entry, in the entry's own unit."""
    matrix = np.linalg.pinv(np.nan_to_num(bread), hermitian=True) @ at.basis[at.entries].T
    sizes = abs(matrix).max(0)
    return matrix / (sizes + (sizes == 0))


@graph_cache
def _row_sums(
    graph: RowGraph, columns: int, entries: int, are_precisions: bool
) -> tuple[Node, ...]:
    """Return the meat, two sums for each entry's degrees of freedom, and three for pooling."""
    rows, weight, slope = design(graph, columns), Traced(graph.weight), loss_slope(graph)
    if has_expected_hessian(graph):
        second = loss_curvature(graph)
        projected = second @ rows
    else:
        second = lift(np.eye(len(slope)))
        projected = rows @ Traced(variable(_LEVERAGE, (columns, columns)))
    leverage = weight * (projected * rows).sum() / (Traced(variable("rows")) * len(slope))
    # What the variance of the weighted slope is proportional to, if the model is right.
    expected = second * (weight if are_precisions else weight**2)
    is_usable = leverage < _MAX_LEVERAGE
    inflation = lift(np.where(is_usable, 1 / (1 - leverage), 0))
    pooled = expected * np.where(is_usable, 0, Traced(variable(_POOLED)))
    if graph.loss.score_variance is not None:
        variance = graph.loss.score_variance * weight**2 * second
    else:
        variance = inflation * weight**2 * slope[:, None] * slope + pooled

    effects = rows @ Traced(variable(_INFLUENCE, (columns, entries)))
    shares = ((expected @ effects) * effects).sum(0)
    usable = lift(np.where(is_usable, 1.0, 0.0))
    return (
        gram(variance @ rows, rows),
        build.total(shares.node),
        build.total((usable * (1 + leverage) * shares**2).node),
        totals(
            1 - usable, inflation * (weight * slope) ** 2, usable * expected * np.eye(len(slope))
        ),
    )


def by_rows(at: Point) -> Sandwich:
    """Return the sandwich that assumes only that the rows are independent."""
    objective, (bread, estimate) = at.objective, _bread(at)
    inputs: dict[str, np.ndarray | float] = {
        _INFLUENCE: _influence(at, bread),
        _POOLED: 0.0,
        "rows": objective.count,
    }
    if estimate:
        inputs[_LEVERAGE] = np.linalg.pinv(estimate.design, hermitian=True)
    are_precisions = objective.precision is not None or objective.weighting.are_trials
    nodes = _row_sums(objective.graph, at.columns, len(at.theta[at.entries]), are_precisions)
    meat, shares, squared_shares, (interpolated, observed, expected) = at.sums(nodes, **inputs)
    if interpolated and expected:
        meat = at.sums(nodes, **inputs | {_POOLED: observed / expected})[0]

    # The inverse of the number of rows on which each entry's error rests.
    concentration = np.nan_to_num(squared_shares / shares**2)
    inverse_dof = concentration
    if estimate:
        is_known = objective.graph.loss.score_variance is not None
        of_meat = 0 if is_known else min((estimate.kurtosis - 1) / 2, 1) * concentration
        own = estimate.own_share**2
        of_bread = estimate.noise * (own * concentration + (1 - own) / at.dof)
        inverse_dof = of_meat + _NOISE_WEIGHT * of_bread
    dof = at.for_all(at.dof)
    dof[at.entries] = 1 / np.clip(inverse_dof, 1 / at.dof, 1)
    # The directions that the basis leaves out have leverage too, which is spread over all rows.
    inflation = 1 + (at.rank - at.columns) / at.dof
    return Sandwich(bread, symmetric(meat) * inflation / objective.count**2, dof)


def pooled(at: Point) -> Sandwich:
    """Return the textbook covariance of an M-estimator, for residuals of one distribution."""
    bread, estimate = _bread(at, is_pooled=True)
    assert estimate is not None
    variance = at.objective.graph.loss.score_variance or estimate.squared_slope
    meat = variance * estimate.design / at.objective.counted
    return Sandwich(bread, meat, at.for_all(at.dof))


@graph_cache
def _cluster_sums(graph: RowGraph, columns: int, clusters: int) -> tuple[Node]:
    code = build.apply("clamp", column(CLUSTERS), constant(clusters))
    place = (Coordinate(0, ((code, 1),)), build.along(0))
    return (build.scatter([(score(graph, columns).node, place)], (clusters, columns), True),)


def by_clusters(at: Point) -> Sandwich:
    """Return the sandwich of the clusters' total scores, with statsmodels' small-sample factor."""
    objective, clusters = at.objective, at.objective.clusters
    (scores,) = at.sums(_cluster_sums(objective.graph, at.columns, clusters))
    factor = clusters / (clusters - 1) * (at.observations - 1) / at.dof
    meat = factor * scores.T @ scores / objective.count**2
    return Sandwich(_bread(at)[0], meat, at.for_all(clusters - 1))


@graph_cache
def _score_sums(graph: RowGraph, columns: int) -> tuple[Node, ...]:
    scores = score(graph, columns)
    effects = scores @ Traced(variable(_INFLUENCE, (columns, size_of(graph))))
    powers = (build.total(each.node) for each in (scores, effects**2, effects**4))
    return gram(scores[None], scores[None]), *powers


def by_scores(at: Point, mean_loss: float, may_be_likelihood: bool) -> Sandwich:
    """Return the sandwich for a model that gives each row's loss itself.

    The scores of a negative log-likelihood have the Hessian as their covariance. Where they may
    have, their own covariance only ever widens the errors, since from few rows it tends to be too
    small. And in a direction along which every row has the same score, as for the number of events
    in an extended likelihood, the Hessian alone can tell the error.
    """
    objective, bread = at.objective, np.eye(at.columns)
    count, n = objective.count, objective.counted
    nodes = _score_sums(objective.graph, at.columns)
    upper, total, squares, fourths = at.sums(nodes, **{_INFLUENCE: _influence(at, bread)})
    scatter = (symmetric(upper) - np.outer(total, total) / n) * n / count**2 * n / at.dof
    concentration = np.nan_to_num(fourths / squares**2 - 1 / n) / 2
    dof = 1 / np.clip(concentration, 1 / at.dof, 1)
    if may_be_likelihood and np.isfinite(scatter).all():
        ratios, directions = np.linalg.eigh(scatter)
        varies = ratios > _SINGULAR * max(ratios.max(), abs(mean_loss))
        typical = ratios[varies].mean() if varies.any() else 1.0
        if mean_loss and abs(math.log(typical)) <= 3 * math.sqrt(2 / dof.min()):
            ratios, dof = np.maximum(ratios, 1), at.for_all(at.dof)
        elif varies.any():
            ratios = np.where(varies, ratios, typical)
        scatter = directions * ratios @ directions.T
    return Sandwich(bread, scatter / n, dof)
