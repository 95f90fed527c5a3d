"""Shrinks a piecewise linear loss on many rows to the few rows that lie near its corners.

A row that stays on one side of its corner adds only a linear term, so all such rows together are
one vector (Portnoy and Koenker, 1997). For a curved model that holds to first order.
"""

import math
from dataclasses import replace

import numpy as np

from downslope.data.scratch import allocate
from downslope.graph import build
from downslope.graph.nodes import variable
from downslope.graph.tracer import Traced, lift
from downslope.methods.smoothing import smoothed, widths_holding
from downslope.problem.objective import Objective, loss_sums, updated

_SHARE = variable("share of the rows in the working set")
_OFFSET = variable("loss outside the working set")


def working_rows(rows: int, size: int) -> int:
    """Return how many rows may cross a corner on the way from the last sample's optimum."""
    return int(5 * math.sqrt(8 * size * rows))


class WorkingSet:
    """The rows that were near a corner at any point visited, and the loss at the last one."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.loss = objective, math.inf
        self.rows = np.zeros(0, np.intp)
        self._theta = self._gradient = np.zeros(0)

    def visit(self, theta: np.ndarray, count: int) -> None:
        """Make a pass for the loss and its gradient, and add about so many nearest rows."""
        objective, graph = self.objective, self.objective.graph
        gaps = smoothed(graph)[1]
        limits = Traced(variable("nearest gaps", (len(gaps),)))
        is_near = sum((Traced(gap) <= limits[i]).sum() for i, gap in enumerate(gaps))
        widths = widths_holding(objective, theta, min(count / objective.count / len(gaps), 1))
        flags = allocate((objective.rows.count,), np.uint8)
        flags[:] = 0
        outputs = [*loss_sums(graph, True), lift(is_near > 0).node]
        total, *parts = objective.sums(outputs, [flags])(theta, **{limits.node.detail: widths})
        self.rows = np.union1d(self.rows, np.flatnonzero(flags.view(bool)))
        self._theta, self._total = theta, float(total)
        self._gradient = np.concatenate([part.ravel() for part in parts])
        self.loss = self._total / objective.count + objective.penalty.value(theta)

    def reduced(self) -> Objective:
        """Return an objective on these rows that matches the whole one at the last point."""
        objective, theta = self.objective, self._theta
        near = objective.on(objective.rows.take(self.rows))
        total, *parts = near.sums(loss_sums(near.graph, True))(theta)
        gradient = (self._gradient - np.concatenate([x.ravel() for x in parts])) / objective.count
        graph, penalty = objective.graph, objective.penalty
        slope, origin = (
            variable(f"{x} of the working set", theta.shape) for x in ("slope", "origin")
        )
        step = Traced(build.flattened(graph.variables)) - Traced(origin)
        outside = Traced(penalty.own) + Traced(_OFFSET) + (Traced(slope) * step).sum()
        offset = np.array((self._total - total) / objective.count)
        inputs = {_OFFSET: offset, slope: gradient, origin: theta}
        variables = {node.detail: value for node, value in inputs.items()}
        return updated(
            near,
            graph=replace(graph, unweighted=build.apply("multiply", graph.unweighted, _SHARE)),
            penalty=updated(
                penalty.with_own(outside.node, inputs), given=[*penalty.given, outside]
            ),
            variables={**near.variables, **variables, _SHARE.detail: near.count / objective.count},
        )
