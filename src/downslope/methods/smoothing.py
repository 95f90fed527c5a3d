"""Smooths the nonsmooth points of a loss, such as that of |r|, over run-time widths."""

from dataclasses import replace

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, ancestry, variable
from downslope.graph.rewrite import rebuild
from downslope.graph.tracer import Traced
from downslope.problem.losses import Huber, huber
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.structure import branches, structure_of

WIDTHS = "smoothing widths"
SAMPLE_ROWS = 4096  # Enough to find the share of rows within a width.


def smooth_switch(node: Node, sides: tuple[Traced, Traced], width: Traced) -> Node:
    """Return a nonsmooth node with a parabola in its place where its sides are within `width`."""
    exact, gap, middle = Traced(node), sides[0] - sides[1], (sides[0] + sides[1]) / 2
    bulge = (gap**2 / width + width) / 4
    if node.detail == "where":
        bulge = np.where(exact >= middle, bulge, -bulge)
    parabola = middle - bulge if node.detail == "minimum" else middle + bulge
    return np.where(abs(gap) < width, parabola, exact).node  # type: ignore[attr-defined]


@graph_cache
def smoothed(graph: RowGraph) -> tuple[RowGraph, tuple[Node, ...]]:
    """Return the graph with a smooth loss, and each row's distances from the nonsmooth points.

    Huber's loss is the absolute loss already smoothed, so its own width is made a variable.
    """
    if isinstance(graph.loss, Huber):
        residual = Traced(graph.prediction) - Traced(graph.target)
        width = Traced(variable(WIDTHS, (1,)))[0]
        losses = Traced(graph.by_cell(huber(residual, width).node))
        widened = losses.sum() * (graph.loss.delta / width)
        return replace(graph, unweighted=widened.node), (abs(residual).node,)
    structure = structure_of(graph)
    # Between curved pieces, `where` most often joins smoothly.
    switches = [
        node
        for node in structure.loss_nodes
        if branches(node) and (node.detail != "where" or structure.is_piecewise_linear)
    ]
    widths = Traced(variable(WIDTHS, (max(len(switches), 1),)))
    new = {node: node for node in ancestry([graph.unweighted])}
    gaps: list[Node] = []
    for node in structure.loss_nodes:
        if node.type == "float":  # Conditions keep their exact arguments.
            new[node] = rebuild(node, new)
        if node in switches and (exact := branches(node)) and (sides := branches(new[node])):
            new[node] = smooth_switch(new[node], sides, widths[len(gaps)])
            gaps.append(abs(exact[0] - exact[1]).node)
    return replace(graph, unweighted=build.reshape(new[graph.unweighted], ())), tuple(gaps)


def widths_holding(objective: Objective, theta: np.ndarray, share: float) -> np.ndarray:
    """Return the smoothing widths within which this share of the rows lies."""
    sample = objective.sample(SAMPLE_ROWS, native=False)
    gaps = [each[each > 0] for each in sample.by_row(smoothed(objective.graph)[1], theta)]
    return np.array([np.quantile(x, share) if x.size else 1.0 for x in gaps] or [1.0])


def with_smooth_loss(objective: Objective, widths: np.ndarray) -> Objective:
    variables = {**objective.variables, WIDTHS: widths}
    return replace(objective, graph=smoothed(objective.graph)[0], variables=variables)
