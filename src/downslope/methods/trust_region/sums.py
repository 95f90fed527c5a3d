"""Graphs for the sums over rows that a Newton step needs.

`first` and `second` are the derivatives of a row's loss in its prediction, and `rows` are that
prediction's rows of the Jacobian, one for each output.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient, jacobian
from downslope.graph.nodes import ROW_COUNT, ZERO, Node, constant, variable
from downslope.graph.rewrite import narrow_extrema
from downslope.graph.tracer import Traced, lift
from downslope.methods.trust_region.sparsity import JacobianPiece, jacobian_pieces, row_width
from downslope.problem.objective import RowGraph
from downslope.problem.structure import structure_of
from downslope.problem.work import outline

BASIS, UNITS = "basis", "units of parameters"
L1, L2, PENALTY_OF_FIXED = "l1 weights", "l2 weights", "penalty of fixed parameters"
# Where a loss is straight or concave, a step uses this share of the curvature of the parabola
# that has the same slope and value: enough to scale the step, too little to slow the last ones.
_FLOOR = 0.01
_MAX_IN_REGISTERS = 5
_MIN_WORTH_PICKING, _MIN_WORTH_SWEEPING = 12, 32  # Parameters.
_TYPICAL_ENTRIES = 4  # Of a sparse row.


class Sums[T](NamedTuple):
    """Sums over the rows, as nodes or as their values. With a basis, they are in its coordinates.

    Attributes:
        totals: With l a row's loss and f its prediction, the sums of l, l′², l″ and l″·f². For the
            exact Hessian, those of l and |l|.
        hessian: Only its upper triangle is summed.
        by_entry: How many rows depend on each entry; unused under squared loss. For the exact
            Hessian, the rows' squared gradients.
        diagonal: With a basis, the Hessian's diagonal for the entries of theta in their units.

    An unused sum is the node ZERO, and is not computed.
    """

    totals: T
    gradient: T
    hessian: T
    by_entry: T
    diagonal: T


def _size(graph: RowGraph) -> int:
    return sum(node.size for node in graph.variables)


def _total(graph: RowGraph, value: Any, upper: bool = False) -> Node:
    return build.total(graph.weighted(lift(value).node), upper)


def _gram(left: Traced, right: Traced) -> Node:
    """Return the sum over rows of left.T @ right, for (outputs, parameters) matrices."""
    return build.total((left.T[:, None] * right.T).sum(2).node, upper=True)


def loss_derivatives(graph: RowGraph, for_steps: bool) -> tuple[Traced, Traced]:
    """Return `first`, of shape (outputs,), and `second`, of shape (outputs, outputs)."""
    prediction, outputs = graph.prediction, graph.prediction.size
    (first,) = gradient(graph.unweighted, [prediction])
    stand_in = graph.loss.curvature(Traced(prediction), Traced(graph.target))
    if stand_in is not None:
        return Traced(first).ravel(), np.eye(outputs) * Traced(graph.by_cell(stand_in.node)).ravel()
    second: Any = Traced(jacobian(first, [prediction])[0]).reshape(outputs, outputs)
    if for_steps and not graph.loss.is_likelihood and not graph.loss.is_quadratic:
        flat, loss = Traced(first).ravel(), abs(Traced(graph.unweighted))
        floor = np.where(loss > 0, _FLOOR / 2 * flat**2 / loss, 0)
        second = np.where(np.eye(outputs, dtype=bool) & (second <= 0), floor, second)
    return Traced(first).ravel(), second


def _basis(graph: RowGraph) -> Traced:
    return Traced(variable(BASIS, (_size(graph),) * 2))


def _pulled_back(graph: RowGraph, seed: Traced, summed: bool) -> Traced:
    """Return seed @ J for a (k, outputs) seed, without forming J."""
    shaped = seed.reshape(len(seed), *graph.prediction.shape).node
    return Traced(
        build.flattened(gradient(graph.prediction, graph.variables, shaped, summed=summed), 1)
    )


def _by_products(graph: RowGraph, rows: Traced, first: Traced, second: Traced) -> tuple[Node, Node]:
    """Return the gradient and Hessian, from each row's Jacobian."""
    rows = without_unweighted_rows(graph, rows)
    if len(first) == 1 and not second.node.per_row:
        hessian = (Traced(_gram(rows, rows)) * second).node
    else:
        hessian = _gram(second @ rows, rows)
    return build.total((first @ rows).node), hessian


def _by_numbers(graph: RowGraph, first: Traced, second: Traced) -> tuple[Node, Node]:
    """The same as separate scalars, so that they stay in registers in the model's own loop."""
    rows: list[Any] = [Traced(each)[0, 0] for each in structure_of(graph).jacobians]
    rows = [without_unweighted_rows(graph, each) for each in rows]
    inside, outside = (second[0, 0], 1) if second.node.per_row else (1, second[0, 0])
    products = [
        (Traced(build.total((inside * a * b).node)) * outside).node if i <= j else ZERO
        for (i, a), (j, b) in itertools.product(enumerate(rows), repeat=2)
    ]
    gradients = [build.total((first[0] * each).node) for each in rows]
    return build.flattened(gradients), build.reshape(build.flattened(products), (len(rows),) * 2)


def _by_sweeps(graph: RowGraph, first: Traced, second: Traced) -> tuple[Node, Node]:
    """The same by two reverse sweeps, which keep the structure of classes and sparse rows."""
    hessian = _pulled_back(graph, _pulled_back(graph, second, False).T, True)
    return _pulled_back(graph, first[None], True)[0].node, hessian.node


def without_unweighted_rows(graph: RowGraph, derivatives: Traced) -> Traced:
    """Return derivatives that are zero in rows of weight zero, where they need not be finite."""
    if not graph.weight.per_row:
        return derivatives
    return lift(np.where(Traced(graph.weight) != 0, derivatives, 0))


def _pieces(graph: RowGraph) -> list[JacobianPiece]:
    pieces = jacobian_pieces(graph)
    return [x._replace(values=without_unweighted_rows(graph, x.values)) for x in pieces]


def scattered_gradient(graph: RowGraph, first: Traced) -> tuple[Node, Node]:
    """Return the gradient, and how many rows depend on each entry, from the nonzero derivatives."""
    pieces, shape = _pieces(graph), (_size(graph),)
    summed = [((first[0] * x.values).node, (x.place(0),)) for x in pieces]
    counted = [((x.values != 0).node, (x.place(0),)) for x in pieces]
    counts = ZERO if graph.loss.is_quadratic else build.scatter(counted, shape, True)
    return build.scatter(summed, shape, True), counts


def _scattered_hessian(graph: RowGraph, second: Traced) -> Node:
    products = [
        (((second[0, 0] * a.values)[:, None] * b.values).node, (a.place(0), b.place(1)))
        for a, b in itertools.product(_pieces(graph), repeat=2)
        if a.start <= b.start
    ]
    return build.scatter(products, (_size(graph),) * 2, True)


def _diagonal(second: Traced) -> Traced:
    return lift(np.where(np.eye(len(second), dtype=bool), second, 0)).sum(1)


def totals_of(graph: RowGraph, first: Traced, second: Traced) -> Node:
    """Return `Sums.totals` for the Gauss-Newton matrix."""
    sizes = _diagonal(second) * Traced(graph.prediction).ravel() ** 2
    totals = (Traced(graph.unweighted), (first**2).sum(), _diagonal(second).sum(), sizes.sum())
    return build.flattened([_total(graph, each) for each in totals])


@graph_cache
def gauss_newton_sums(graph: RowGraph, whitened: bool) -> Sums[Node]:
    """Return the sums of l′·J and l″·JᵀJ, by whichever graph costs least for this model."""
    first, second = loss_derivatives(graph, for_steps=True)
    weighted = [Traced(graph.weighted(each.node)) for each in (first, second)]
    rows, size = Traced(build.concatenate(structure_of(graph).jacobians, 1)), _size(graph)
    counts, units = None, Traced(variable(UNITS, (size,)))
    if whitened:  # For each row, before any product: that is what keeps the digits.
        summed, hessian = _by_products(graph, rows @ _basis(graph), *weighted)
    elif (
        len(first) == 1
        and size == len(graph.variables) <= _MAX_IN_REGISTERS
        and not outline((graph.prediction,)).calls_python
    ):
        summed, hessian = _by_numbers(graph, *weighted)
    elif size > _MIN_WORTH_PICKING and row_width(graph) < size:
        summed, counts = scattered_gradient(graph, weighted[0])
        hessian = _scattered_hessian(graph, weighted[1])
    else:
        summed, hessian = _by_products(graph, rows, *weighted)
        swept = _by_sweeps(graph, *weighted) if size > _MIN_WORTH_SWEEPING else None
        # Products skip half of the matrix, and sweeps do not.
        if (
            swept
            and outline(swept).work(_TYPICAL_ENTRIES)
            < outline((hessian,)).work(_TYPICAL_ENTRIES) / 2
        ):
            summed, hessian = swept
            rows = _pulled_back(graph, lift(np.ones_like(first))[None], False)
    return Sums(
        totals_of(graph, first, second),
        summed,
        hessian,
        ZERO if graph.loss.is_quadratic else counts or build.total((rows != 0).sum(0).node),
        _total(graph, _diagonal(second) @ (rows * units) ** 2) if whitened else ZERO,
    )


def _row_gradient(graph: RowGraph) -> Node:
    return build.flattened(
        gradient(narrow_extrema(graph.weighted(graph.unweighted)), graph.variables)
    )


def _exact_hessian(graph: RowGraph) -> Node:
    identity = constant(np.eye(_size(graph)))
    return build.flattened(
        gradient(_row_gradient(graph), graph.variables, identity, summed=True), 1
    )


@graph_cache
def exact_sums(graph: RowGraph) -> Sums[Node]:
    """Return the sums of the rows' gradients and Hessians."""
    scores, loss = Traced(_row_gradient(graph)), Traced(graph.unweighted)
    totals = build.flattened([_total(graph, each) for each in (loss, abs(loss))])
    return Sums(
        totals, build.total(scores.node), _exact_hessian(graph), build.total((scores**2).node), ZERO
    )


def penalised(sums: Sums[Node], own: Node, variables: tuple[Node, ...]) -> Sums[Node]:
    """Return plain sums with the penalty added once for each row."""
    theta, count = Traced(build.flattened(variables)), Traced(ROW_COUNT)
    l1, l2 = (Traced(variable(name, theta.shape)) for name in (L1, L2))
    smooth = (Traced(own) + (l2 * theta**2).sum() / 2).node
    first = build.flattened(gradient(smooth, variables))
    second = build.flattened(gradient(first, variables, constant(np.eye(first.size))), 1)
    value = count * (Traced(smooth) + (l1 * abs(theta)).sum() + Traced(variable(PENALTY_OF_FIXED)))
    is_loss = np.arange(sums.totals.size) == 0
    return sums._replace(
        totals=(Traced(sums.totals) + np.where(is_loss, value, 0)).node,
        gradient=(Traced(sums.gradient) + count * Traced(first)).node,
        hessian=(Traced(sums.hessian) + count * Traced(second)).node,
    )
