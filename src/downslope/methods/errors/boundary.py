"""Finds the parameters that a rate of zero, or a probability of zero or one, holds in place."""

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, variable
from downslope.graph.tracer import Traced, lift
from downslope.methods.errors.rows import totals, where_counted
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.structure import structure_of

_THRESHOLD = "variance at the boundary"
_NEGLIGIBLE = 1e-5  # Of the mean variance.


@graph_cache
def _sums(graph: RowGraph) -> tuple[Node, Node, Node]:
    """Return the total variance, and the information's diagonal from all and from some rows."""
    variance = lift(graph.loss.variance(Traced(graph.prediction))).ravel()
    threshold = Traced(variable(_THRESHOLD))
    slopes = Traced(build.concatenate(structure_of(graph).jacobians, 1))
    squares = where_counted(graph, slopes**2 / np.maximum(variance, threshold**3)[:, None])
    at_boundary = lift(np.where((variance < threshold)[:, None], squares, 0))
    return (
        totals(where_counted(graph, variance)),
        build.total(squares.sum(0).node),
        build.total(at_boundary.sum(0).node),
    )


def entries_at_boundary(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """Return the entries that owe most of their curvature to rows at the loss's boundary."""
    sums = objective.on(objective.rows, native=False).sums(_sums(objective.graph))
    (total,), _, _ = sums(theta, **{_THRESHOLD: 1.0})
    threshold = _NEGLIGIBLE * min(total / objective.counted, 1)
    _, whole, part = sums(theta, **{_THRESHOLD: threshold})
    return ~(part <= whole / 2)
