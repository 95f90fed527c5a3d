"""The expected Hessian of a loss that is no likelihood, such as Huber's or a quantile's.

At a corner, the expected second derivative is the density of the rows there. It is estimated by a
secant of the loss's slope (Powell's kernel, 1991), over a width that follows each row's expected
spread. Few rows fall within that width, so the estimate is shrunk towards one density for all, and
its variance is handed on, to lower the intervals' degrees of freedom. benchmarks/coverage.py
measures the intervals that the constants give.
"""

import math
from typing import NamedTuple

import numpy as np
lazy import scipy.special

from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node, variable
from downslope.graph.rewrite import substitute
from downslope.graph.tracer import Traced, lift
from downslope.methods.errors.rows import (
    BASIS,
    design,
    gram,
    loss_curvature,
    loss_slope,
    symmetric,
    totals,
    where_counted,
)
from downslope.methods.smoothing import SAMPLE_ROWS, smoothed
from downslope.problem.objective import Objective, RowGraph

_WIDTH, _TREND = "kernel width", "trend of the spread"
_MIN_SPREAD = 0.3  # Of a row, where the mean is 1.
_PRIOR_ROWS = 10  # For each parameter: at so many within the width, both densities count equally.


class Bread(NamedTuple):
    """Matrices of the mean loss, in the coordinates of the basis.

    Attributes:
        hessian: The expected Hessian, without the penalty.
        design: The Hessian that a second derivative of 1 in every row would give.
        noise: The relative variance of one row's second derivative.
        own_share: How far `hessian` rests on each row's own second derivative, and not their mean.
        squared_slope: The mean square of the loss's slope.
        kurtosis: That of the loss's slope.
    """

    hessian: np.ndarray
    design: np.ndarray
    noise: float
    own_share: float
    squared_slope: float
    kurtosis: float


def _is_elementwise(graph: RowGraph) -> bool:
    """Return whether the loss is known to be a sum with a term for each output."""
    return graph.prediction.size == 1 or graph.loss.is_convex


@graph_cache
def _sample_nodes(graph: RowGraph, columns: int) -> tuple[Node, ...]:
    """Return a row's weight, design, prediction and residual, and its distance from each corner."""
    gaps = [Traced(each) for each in smoothed(graph)[1]] if _is_elementwise(graph) else []
    slopes = [Traced(gradient(each.sum().node, [graph.prediction])[0]) for each in gaps]
    distances = [(gap / abs(slope)).ravel().node for gap, slope in zip(gaps, slopes, strict=True)]
    prediction = Traced(graph.prediction)
    residual = prediction - Traced(graph.target) if graph.loss.of_residual else 0 * prediction
    return (
        graph.weight,
        design(graph, columns).node,
        graph.prediction,
        residual.ravel().node,
        *distances,
    )


@graph_cache
def _sums(graph: RowGraph, columns: int, has_corners: bool) -> tuple[Node, ...]:
    rows, weight, slope = design(graph, columns), Traced(graph.weight), loss_slope(graph)
    trend = rows @ Traced(variable(_TREND, (columns,)))
    spread = lift(np.maximum(1 + trend, _MIN_SPREAD))
    if has_corners:
        reach, prediction = Traced(variable(_WIDTH)) * spread, Traced(graph.prediction)
        shift = reach.reshape(graph.prediction.shape)
        above, below = (
            Traced(substitute([slope.node], {graph.prediction: each.node})[0])
            for each in (prediction + shift, prediction - shift)
        )
        own = (above - below) / (2 * reach)
        curved = own[:, None] * rows
    else:
        second = loss_curvature(graph)
        own, curved = (second * np.eye(len(slope))).sum(1), second @ rows
    density, one = own * spread, where_counted(graph, lift(np.ones(len(slope))))
    return (
        gram(weight * curved, rows),
        gram(weight * rows, rows),
        gram(weight * rows / spread[:, None], rows),
        totals(one, density, density**2, weight * own, weight * density, slope**2, slope**4),
    )


def _spread_trend(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Regress the residuals' sizes on the design, and shrink the result as James and Stein do."""
    count, rank = rows.shape
    if count <= rank or not sizes.any():
        return np.zeros(rank)
    excess = sizes / sizes.mean() - 1
    trend = np.linalg.lstsq(rows, excess)[0]
    explained = np.square(rows @ trend).sum()
    by_chance = rank * (excess @ excess - explained) / (count - rank) / 2
    return trend * (1 - by_chance / explained if explained > by_chance else 0)


def _share_within_width(quantile: float, count: int) -> float:
    """Return half the share of rows that Hall and Sheather's (1988) bandwidth holds."""
    z = scipy.special.ndtri(quantile)
    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return (1.96**2 * 1.5 * density**2 / (2 * z * z + 1) / count) ** (1 / 3)


def _kernel_inputs(
    objective: Objective, theta: np.ndarray, basis: np.ndarray, is_pooled: bool
) -> dict[str, np.ndarray | float]:
    """Choose the trend of the rows' spread, and the width if there are corners, on a sample."""
    sample, rank = objective.sample(SAMPLE_ROWS, native=False), basis.shape[1]
    weight, *found = sample.by_row(_sample_nodes(objective.graph, rank), theta, **{BASIS: basis})
    rows, predictions, residuals, *distances = (each[weight != 0] for each in found)
    rows, sizes = rows.reshape(-1, rank), abs(residuals.ravel())
    trend = np.zeros(rank) if is_pooled else _spread_trend(rows, sizes)
    if not distances:
        return {_TREND: trend}
    nearest = np.nan_to_num(np.min(distances, 0).ravel(), nan=0.0, posinf=0.0)
    scaled = np.sort(nearest / np.maximum(1 + rows @ trend, _MIN_SPREAD))
    # The fit itself puts a row at a corner for each parameter, and ties may put more there.
    others = scaled[round(rank * sample.count / objective.count) :]
    others = others[others > 1e-6 * scaled.mean()]
    if not len(others):
        return {_TREND: trend, _WIDTH: 1e-9 * (abs(predictions).max() or 1)}  # An exact fit.
    share = _share_within_width(objective.graph.loss.quantile or 0.5, objective.counted)
    share = min(max(share, 2 / len(others)), 0.5)
    return {_TREND: trend, _WIDTH: 1.0001 * float(np.quantile(others, share))}


def bread_at(
    objective: Objective, theta: np.ndarray, basis: np.ndarray, rank: int, is_pooled: bool
) -> Bread:
    """Estimate the expected Hessian. If `is_pooled`, all residuals share one distribution."""
    graph, count = objective.graph, objective.count
    inputs = _kernel_inputs(objective, theta, basis, is_pooled)
    nodes = _sums(graph, basis.shape[1], _WIDTH in inputs)
    *uppers, sums = objective.sums(nodes)(theta, **{BASIS: basis}, **inputs)
    own, plain, by_spread = (symmetric(each) / count for each in uppers)
    n, total, squares, mean_own, mean_density, slope_2, slope_4 = sums

    within = total**2 / squares if squares else 0.0  # The effective number of rows that curve.
    informative, spare = max(within - rank, 1), max(n - rank, 1)
    own_share = informative / (informative + _PRIOR_ROWS * rank)
    if not graph.loss.of_residual:
        own_share = 1.0
    elif is_pooled:
        own_share = 0.0
    # A density falls as the spread grows, but the curvature of a parabola does not.
    pooled = within / n * mean_own * plain + (1 - within / n) * mean_density * by_spread
    pooled /= count * graph.prediction.size
    unbiased = informative / max(within, 1) * n / spare  # As Huber (1981, section 7.6) has it.
    hessian = (own_share * own + (1 - own_share) * pooled) * unbiased
    noise, kurtosis = max(spare / informative - 1, 0), n * slope_4 / slope_2**2 if slope_2 else 1.0
    return Bread(hessian, plain, noise, own_share, slope_2 / spare, kurtosis)
