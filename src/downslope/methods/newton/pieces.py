"""One row's slopes without their zeros: of `amplitude[group]`, only one entry has any."""

from typing import Any, NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Coordinate, Node, constant
from downslope.graph.rewrite import narrow_extrema
from downslope.graph.tracer import Traced
from downslope.problem.objective import RowGraph


class Piece(NamedTuple):
    """`values` are the slopes in the entries of theta from `start` on, or `picked` places later."""

    start: int
    values: Any
    picked: Node | None = None

    def place(self, axis: int) -> Coordinate:
        return Coordinate(self.start, tuple((x, 1) for x in (self.picked, axis) if x is not None))


@graph_cache
def slope_pieces(graph: RowGraph) -> list[Piece]:
    """For a model with one output."""
    prediction, pieces, start = narrow_extrema(build.reshape(graph.prediction, ())), [], 0
    for slope in gradient(prediction, graph.variables):
        if picks := _picks(slope):
            pieces += [Piece(start, value[None], at) for value, at in picks]
        elif pieces and pieces[-1].picked is None:  # Each pair of pieces costs a loop.
            last = pieces.pop()
            pieces.append(Piece(last.start, Traced(build.flattened([last.values.node, slope]))))
        else:
            pieces.append(Piece(start, Traced(slope).ravel()))
        start += slope.size
    return pieces


def row_width(graph: RowGraph) -> int:
    """How many entries of theta one row can depend on. Its Hessian costs the square of that."""
    if graph.prediction.size > 1:
        return sum(node.size for node in graph.variables)
    return sum(piece.values.node.size for piece in slope_pieces(graph))


def _picks(slope: Node) -> list[tuple[Any, Node]]:
    """The value and position of each entry that is not zero, if the data picks a few.

    The slope may be a slice of what was picked from, as where a category has a reference level.
    """
    whole, first = slope, 0
    if slope.kind == "view" and [each.terms for each in slope.detail] == [((0, 1),)]:
        whole, first = slope.inputs[0], slope.detail[0].offset
    if whole.kind != "scatter" or len(whole.shape) != 1 or len(slope.shape) != 1:
        return []
    picks = []
    for value, (at,) in build.parts(whole):
        if value.shape or not at.terms:
            return []
        position: Any = at.offset - first + sum(by * Traced(index) for index, by in at.terms)
        is_inside = (position >= 0) & (position < slope.size)
        clamped = build.apply("clamp", position.node, constant(slope.size))
        picks.append((np.where(is_inside, Traced(value), 0), clamped))
    return picks
