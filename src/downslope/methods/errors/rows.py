"""One row's derivatives, in the coordinates of a basis with any number of columns.

The basis whitens the Hessian of the mean loss, so sums of products in it keep their digits.
"""

import numpy as np

from downslope.graph import build
from downslope.graph.gradient import gradient, jacobian
from downslope.graph.nodes import Coordinate, Node, variable
from downslope.graph.tracer import Traced, lift
from downslope.methods.trust_region.sparsity import jacobian_pieces, row_width
from downslope.problem.objective import RowGraph
from downslope.problem.structure import structure_of

BASIS = "basis of the errors"


def size_of(graph: RowGraph) -> int:
    return sum(node.size for node in graph.variables)


def basis_of(graph: RowGraph, columns: int) -> Traced:
    return Traced(variable(BASIS, (size_of(graph), columns)))


def where_counted(graph: RowGraph, value: Traced) -> Traced:
    """Return zero for a row of weight zero, even if its value is not finite."""
    return lift(np.where(Traced(graph.weight) != 0, value, 0)) if graph.weight.per_row else value


def _row_of(start: int, picked: Node) -> tuple[Coordinate, Coordinate]:
    return Coordinate(start, ((picked, 1),)), build.along(0)


def design(graph: RowGraph, columns: int) -> Traced:
    """Return the prediction's Jacobian times the basis, of shape (outputs, columns)."""
    basis = basis_of(graph, columns)
    if row_width(graph) == size_of(graph):
        whole = Traced(build.concatenate(structure_of(graph).jacobians, 1))
        if graph.cell_weights.per_row:
            whole = lift(np.where(Traced(graph.cell_weights).reshape(-1, 1) != 0, whole, 0))
        return where_counted(graph, whole @ basis)
    parts = [
        values @ basis[start : start + len(values)]
        if picked is None
        else values[0] * Traced(build.view(basis.node, _row_of(start, picked), (columns,)))
        for start, values, picked, _ in jacobian_pieces(graph)
    ]
    return where_counted(graph, sum(parts[1:], parts[0])[None])


def loss_slope(graph: RowGraph) -> Traced:
    """Return the loss's derivative in each output."""
    return where_counted(graph, Traced(gradient(graph.unweighted, [graph.prediction])[0]).ravel())


def loss_curvature(graph: RowGraph) -> Traced:
    """Return the loss's second derivatives in the outputs, or Fisher's stand-in for them."""
    prediction, outputs = graph.prediction, graph.prediction.size
    stand_in = graph.loss.curvature(Traced(prediction), Traced(graph.target))
    if stand_in is not None:
        return where_counted(graph, np.eye(outputs) * Traced(graph.by_cell(stand_in.node)).ravel())
    (second,) = jacobian(gradient(graph.unweighted, [prediction])[0], [prediction])
    return where_counted(graph, Traced(second).reshape(outputs, outputs))


def score(graph: RowGraph, columns: int) -> Traced:
    """Return the gradient of the row's weighted loss."""
    if graph.loss.target != "none":
        return Traced(graph.weight) * (loss_slope(graph) @ design(graph, columns))
    slopes = build.flattened(gradient(graph.weighted(graph.unweighted), graph.variables))
    return where_counted(graph, Traced(slopes) @ basis_of(graph, columns))


def gram(left: Traced, right: Traced) -> Node:
    """Return the upper triangle of left.T @ right, summed over the rows."""
    return build.total((left.T[:, None] * right.T).sum(2).node, upper=True)


def totals(*values: Traced) -> Node:
    """Return a vector of the sum of each value, over its entries and the rows."""
    return build.flattened([build.total(each.sum().node) for each in values])


def symmetric(upper: np.ndarray) -> np.ndarray:
    return np.triu(upper) + np.triu(upper, 1).T
