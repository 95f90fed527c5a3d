"""Pearson's estimate of the dispersion, and the test of whether counts are overdispersed."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
lazy import scipy.special

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, variable
from downslope.graph.tracer import Traced, lift
from downslope.methods.by_span import sums_by_span, values_by_span
from downslope.problem.objective import Objective, RowGraph

TRIALS = "trials of a row of mean weight"
# A variance 10% too small still gives 95% intervals that cover 93.8%.
_MIN_DISPERSION = 1.1
# Few rows show even a large dispersion only faintly, so a large one needs less evidence.
_LARGE_DISPERSION, _LEVEL_IF_LARGE, _LEVEL = 1.5, 0.1, 0.01
# With still fewer degrees of freedom, a false alarm would widen the interval several times over.
_FEW_DOF, _LEVEL_IF_FEW = 8, 0.05
_TREND_CRITICAL = 3.84  # Chi-square's 95% point, on one degree of freedom.


class Scatter[T](NamedTuple):
    """Sums over the rows, for one fit or in arrays for many.

    A row expects counts of variance v, and e is its squared Pearson residual. Since e has a
    variance of about 2 + 1/v, the test weights it by the inverse, a. Otherwise a few rows that
    expect almost nothing would decide it.
    """

    n: T
    e: T
    a: T
    ae: T
    v: T
    vv: T
    ve: T
    ee: T


@graph_cache
def scatter_terms(graph: RowGraph) -> Scatter[Node]:
    """Return one row's part in each sum."""
    mean, weight = graph.loss.mean(Traced(graph.prediction)), Traced(graph.weight)
    trials, variance = weight * Traced(variable(TRIALS)), graph.loss.variance(mean) + 0 * mean
    is_counted = (weight * Traced(graph.cell_weights) != 0) & (variance > 0)
    v, e = trials * variance, trials * (Traced(graph.target) - mean) ** 2 / variance
    a = v / (2 * v + 1)
    terms = (1.0, e, a, a * e, v, v * v, v * e, e * e)
    return Scatter(*(lift(np.where(is_counted, each, 0)).sum().node for each in terms))


@graph_cache
def _totals(graph: RowGraph) -> Node:
    return build.flattened([build.total(each) for each in scatter_terms(graph)])


def scatter_at(objective: Objective, theta: np.ndarray, trials: float) -> Scatter[np.ndarray]:
    """Return the sums, where a row's weight of mean 1 times `trials` is its number of trials."""
    return Scatter(*objective.sums([_totals(objective.graph)])(theta, **{TRIALS: trials})[0])


def scatter_by_span(
    objective: Objective,
    spans: np.ndarray,
    theta: np.ndarray,
    inputs: Mapping[str, np.ndarray],
    trials: np.ndarray,
) -> Scatter[np.ndarray]:
    """Return the sums for many fits, without those for a trend. Each array has a row for each."""
    nodes = scatter_terms(objective.graph)[:4]
    terms = values_by_span(objective, nodes, spans, theta, {**inputs, TRIALS: trials})
    n, e, a, ae = (sums_by_span(each, spans) for each in terms)
    return Scatter(n, e, a, ae, *np.full((4, len(n)), np.nan))


@np.errstate(all="ignore")
def is_overdispersed(sums: Scatter[np.ndarray], dof: np.ndarray | int) -> np.ndarray:
    """Return whether the counts plainly vary more than their distribution allows."""
    expected = sums.a * dof / sums.n
    ratio = sums.ae / expected
    chance = scipy.special.chdtrc(2 * expected, 2 * sums.ae)
    if_large = np.where(dof < _FEW_DOF, _LEVEL_IF_FEW, _LEVEL_IF_LARGE)
    level = np.where(ratio > _LARGE_DISPERSION, if_large, _LEVEL)
    return (dof > 0) & (ratio > _MIN_DISPERSION) & (sums.e > dof) & (chance < level)


@np.errstate(all="ignore")
def has_trend(sums: Scatter[np.ndarray]) -> np.ndarray:
    """Return whether the dispersion changes with the expected count, by Koenker's (1981) test."""
    n = sums.n
    covariance = sums.ve - sums.v * sums.e / n
    of_v, of_e = sums.vv - sums.v**2 / n, sums.ee - sums.e**2 / n
    return (of_v > 1e-9 * sums.vv) & (n * covariance**2 > _TREND_CRITICAL * of_v * of_e)
