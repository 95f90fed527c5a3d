"""Piecewise linear losses, by the method of multipliers (Bertsekas, 1982).

Each nonsmooth point is smoothed, and shifted for each row until the smoothed loss has a gradient
there that is a subgradient of the true loss. So the smoothing can stay wide, and descents short.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from downslope.data.rows import Rows
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node, ancestry, column, dependents, variable
from downslope.graph.rewrite import rebuild
from downslope.graph.tracer import Traced
from downslope.methods.lbfgs.coordinates import Coordinates
from downslope.methods.lbfgs.iteration import LBFGS
from downslope.methods.smoothing import WIDTHS, smoothed, widths_holding
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective, RowGraph

_HALF_WIDTH = variable("half the smoothing width")
_NARROWING = 2  # When the multipliers alone do not halve the gap.
_FAR_OFF = 10  # Times the present loss.
_DESCENT_SHARE = 0.1  # Of the duality gap, which one descent may leave undone.


class _NonsmoothPoint(NamedTuple):
    multiplier: Node  # From -1 to 1: the slope of |difference| that a row is given at zero.
    difference: Node  # Between the two sides that meet there.
    factor: Node  # The loss's slope in the value there.


@graph_cache
def _shifted(graph: RowGraph) -> tuple[RowGraph, list[_NonsmoothPoint]]:
    """Return the graph with each nonsmooth point moved by its multiplier times half the width."""
    order = ancestry([graph.unweighted])
    moving = dependents(order, [graph.prediction]) - {graph.prediction}
    choices = ("absolute", "maximum", "minimum", "where")
    found = [x for x in order if x in moving and x.kind == "map" and x.detail in choices]
    new, points = {node: node for node in order}, list[_NonsmoothPoint]()
    for node in (each for each in order if each in moving and each.type == "float"):
        new[node] = rebuild(node, new)
        if node in found:
            *others, last = (Traced(new[source]) for source in node.inputs)
            first = others[-1] if others else -last
            middle, difference = (first + last) / 2, last - first
            upward = 2 * (Traced(new[node]) >= middle) - 1 if node.detail == "where" else 1
            upward = -1 if node.detail == "minimum" else upward
            multiplier = column(f"`multipliers {len(points)}`", node.shape)
            moved = abs(difference + Traced(_HALF_WIDTH) * Traced(multiplier))
            new[node] = (middle + upward * moved / 2).node
            (factor,) = gradient(graph.unweighted, [node])
            points.append(_NonsmoothPoint(multiplier, difference.node, factor))
    return replace(graph, unweighted=new[graph.unweighted]), points


class AugmentedLagrangian:
    """`smooth` is the objective to descend on, and `variables` are further inputs of its graph."""

    def __init__(self, objective: Objective, theta: np.ndarray) -> None:
        self.objective, rows = objective, objective.rows
        shifted, self.points = _shifted(objective.graph)
        graph, gaps = smoothed(shifted)
        self.columns = {
            x.multiplier.detail: np.zeros((rows.count, *x.multiplier.shape)) for x in self.points
        }
        with_multipliers = Rows({**rows.columns, **self.columns}, rows.count)
        self.smooth = replace(objective, graph=graph, rows=with_multipliers, passes={})
        self.half_width = np.array(widths_holding(self.objective, theta, 0.5).max())
        self.widths = np.full(len(gaps), 2 * self.half_width)
        self.variables = {WIDTHS: self.widths, _HALF_WIDTH.detail: self.half_width}

    def descend(self, lbfgs: LBFGS, coordinates: Coordinates, tolerance: float) -> Ending:
        """Alternate descents and updates until the duality gap is within a relative `tolerance`."""
        gap = opening = abs(self.objective.value(coordinates.theta_of(lbfgs.point.position)))
        widest, is_first = float(self.half_width), True
        rounding = 1e-13 * opening
        while gap:
            before = gap
            # Narrow smoothing makes every step short, so a small gain then proves less.
            ending = lbfgs.descend(_DESCENT_SHARE * before * float(self.half_width / widest))
            if ending is not Ending.CONVERGED:
                return ending
            theta = coordinates.theta_of(lbfgs.point.position)
            loss, gap = abs(self.objective.value(theta)), self._update_multipliers(theta)
            if max(gap, _DESCENT_SHARE * before) <= tolerance * loss + rounding or not loss:
                break
            narrowing, size = _NARROWING if gap > before / 2 else 1.0, before / 10
            if is_first and loss < opening / _FAR_OFF:
                # The width was that of an offset in the residuals, which is now gone.
                typical = min(widths_holding(self.objective, theta, 0.5).max(), widest)
                narrowing, widest, opening = float(self.half_width / typical), typical, loss
                gap = size = before = loss
            else:
                is_first = False
            self.widths /= narrowing
            self.half_width /= narrowing
            gap = float(np.clip(gap, size, before))
            lbfgs.point = lbfgs.problem.at(lbfgs.point.position)
        return Ending.CONVERGED

    def _update_multipliers(self, theta: np.ndarray) -> float:
        """Take a step of dual ascent, and return the duality gap."""
        smooth, gap, columns = self.smooth, 0.0, {}
        for multiplier, difference, factor in self.points:
            nodes = [difference, smooth.graph.weighted(factor)]
            differences, factors = smooth.by_row(nodes, theta, **self.variables)
            moved = self.columns[multiplier.detail] + differences / self.half_width
            columns[multiplier.detail] = slopes = np.clip(moved, -1, 1)
            gap += np.vdot(abs(factors), abs(differences) - slopes * differences) / 2
        for name, slopes in columns.items():
            self.columns[name][...] = slopes
        return gap / smooth.count
