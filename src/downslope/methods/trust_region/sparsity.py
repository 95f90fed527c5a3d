"""A row of the Jacobian without its zeros: of `amplitude[group]`, only one entry counts."""

from typing import Any, NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Coordinate, Node, constant
from downslope.graph.rewrite import narrow_extrema
from downslope.graph.tracer import Traced, lift
from downslope.problem.objective import RowGraph


class Lookup(NamedTuple):
    """The position `group + offset` in an array, where the group is one of so many `groups`."""

    group: Node
    offset: int
    groups: int


class JacobianPiece(NamedTuple):
    """`values` are derivatives in theta's entries from `start` on, or `picked` places later."""

    start: int
    values: Traced
    picked: Node | None = None
    lookup: Lookup | None = None  # What `picked` is, if it is that simple.

    def place(self, axis: int) -> Coordinate:
        return Coordinate(self.start, tuple((x, 1) for x in (self.picked, axis) if x is not None))


@graph_cache
def jacobian_pieces(graph: RowGraph) -> list[JacobianPiece]:
    """Return the pieces of a model that has one output."""
    prediction, pieces, start = narrow_extrema(build.reshape(graph.prediction, ())), [], 0
    for derivative in gradient(prediction, graph.variables):
        if picks := _picks(derivative):
            pieces += [piece._replace(start=start) for piece in picks]
        elif pieces and pieces[-1].picked is None:  # Each pair of pieces costs a loop.
            last = pieces.pop()
            pieces.append(
                JacobianPiece(last.start, Traced(build.flattened([last.values.node, derivative])))
            )
        else:
            pieces.append(JacobianPiece(start, Traced(derivative).ravel()))
        start += derivative.size
    return pieces


def row_width(graph: RowGraph) -> int:
    """Return how many entries of theta a row can depend on. Its Hessian costs that squared."""
    if graph.prediction.size > 1:
        return sum(node.size for node in graph.variables)
    return sum(piece.values.node.size for piece in jacobian_pieces(graph))


def _picks(derivative: Node) -> list[JacobianPiece]:
    """Return a piece for each entry that is not zero, if the data picks a few.

    It may be a slice of what was picked from, as where a category has a reference level.
    """
    whole, first = derivative, 0
    if derivative.kind == "view" and [each.terms for each in derivative.detail] == [((0, 1),)]:
        whole, first = derivative.inputs[0], derivative.detail[0].offset
    if whole.kind != "scatter" or len(whole.shape) != 1 or len(derivative.shape) != 1:
        return []
    picks = []
    for value, (at,) in build.parts(whole):
        if value.shape or not at.terms:
            return []
        position: Any = at.offset - first + sum(by * Traced(index) for index, by in at.terms)
        is_inside = (position >= 0) & (position < derivative.size)
        clamped = build.apply("clamp", position.node, constant(derivative.size))
        (index, stride), *others = at.terms
        is_simple = stride == 1 and not others
        lookup = Lookup(index, at.offset - first, whole.size - at.offset) if is_simple else None
        picks.append(
            JacobianPiece(0, lift(np.where(is_inside, Traced(value), 0))[None], clamped, lookup)
        )
    return picks
