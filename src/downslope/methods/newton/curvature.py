"""Graphs for the sums over rows that a Newton step needs."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient, jacobian
from downslope.graph.nodes import ZERO, Node, ancestry, constant, variable
from downslope.graph.operations import OPERATIONS
from downslope.graph.rewrite import narrow_extrema
from downslope.graph.tracer import Traced, lift
from downslope.methods.newton.pieces import row_width, slope_pieces
from downslope.problem.losses import Squared
from downslope.problem.objective import RowGraph
from downslope.problem.work import outline

BASIS = "basis"
# Where a loss is straight or concave, a step uses this share of the curvature of the parabola
# that has the same slope and value: enough to scale the step, too little to slow the last ones.
_FLOOR = 0.01
_MOST_IN_REGISTERS = 5
_FEWEST_WORTH_PICKING, _FEWEST_WORTH_SWEEPING = 12, 32  # Parameters.
_TYPICAL_ENTRIES = 4  # Of a sparse row.


class Sums(NamedTuple):
    """Over the rows, in the coordinates `theta = basis @ u` if whitened."""

    totals: Any  # The loss, then its squared slope, curvature, and curvature × prediction².
    gradient: Any
    hessian: Any  # Only its upper triangle is valid.
    by_entry: Any  # Rows that depend on each entry; for an exact Hessian, the squared gradients.
    diagonal: Any  # The Hessian's, in theta's own coordinates. Only when whitened.


def _size(graph: RowGraph) -> int:
    return sum(node.size for node in graph.variables)


def _total(graph: RowGraph, value: Any, upper: bool = False) -> Node:
    return build.total(graph.weighted(lift(value).node), upper)


def _gram(left: Any, right: Any) -> Node:
    """The sum over rows of left.T @ right, for (outputs, parameters) matrices: a symmetric one."""
    return build.total((left.T[:, None] * right.T).sum(2).node, upper=True)


@graph_cache
def model_slopes(graph: RowGraph) -> tuple[Node, ...]:
    """For each variable, the prediction's derivatives, of shape (outputs, entries)."""
    flat = narrow_extrema(build.reshape(graph.prediction, (graph.prediction.size,)))
    return tuple(
        build.reshape(x, (flat.size, x.size // flat.size)) for x in jacobian(flat, graph.variables)
    )


@graph_cache
def dependence(graph: RowGraph) -> np.ndarray:
    """Entry (i, j) says whether the slope in variable i changes with variable j."""
    needs = [set(ancestry([slope])) for slope in model_slopes(graph)]
    stepped = set(ancestry(filter(is_step, ancestry([graph.prediction]))))
    changes = np.array([[node in each for node in graph.variables] for each in needs])
    return changes | np.diag([node in stepped for node in graph.variables])


def is_step(node: Node) -> bool:
    """Such as `floor` or a comparison: it has no slope, and yet is no constant."""
    return node.kind == "map" and not any(OPERATIONS[node.detail].partials)


def is_linear(graph: RowGraph) -> bool:
    return graph.loss.target != "none" and not dependence(graph).any()


@graph_cache
def has_layers(graph: RowGraph) -> bool:
    """Whether a matrix of parameters feeds further layers or factors, as in a network.

    Such a model has many equal minima, often at infinity, and so no certificate.
    """
    if graph.loss.target == "none":
        return False
    curved = {
        node for node, row in zip(graph.variables, dependence(graph), strict=True) if row.any()
    }
    summed = (x.inputs[0] for x in ancestry([graph.prediction]) if x.kind == "reduce")
    factors = (
        x
        for each in summed
        if each.kind == "map" and each.detail == "multiply"
        for x in each.inputs
    )
    for factor in factors:
        table = factor.inputs[0] if factor.kind == "view" else factor
        is_whole = factor.per_row or factor.size == table.size
        if table in curved and len(build.squeezed(table.shape)) > 1 and is_whole:
            return True
    return False


def picks_nearest(graph: RowGraph) -> bool:
    """Whether a row's loss is the least of several, as in clustering."""
    node = graph.prediction
    return graph.loss.target == "none" and node.kind == "reduce" and node.detail.how == "min"


def _loss_derivatives(graph: RowGraph, for_steps: bool) -> tuple[Traced, Traced]:
    """In the prediction: the slope (outputs,) and the curvature (outputs, outputs)."""
    prediction, outputs = graph.prediction, graph.prediction.size
    (slope,) = gradient(graph.unweighted, [prediction])
    stand_in = graph.loss.curvature(Traced(prediction), Traced(graph.target))
    if stand_in is not None:
        return Traced(slope).ravel(), np.eye(outputs) * stand_in.ravel()
    curvature: Any = Traced(jacobian(slope, [prediction])[0]).reshape(outputs, outputs)
    if for_steps and not graph.loss.is_likelihood and not isinstance(graph.loss, Squared):
        slopes, loss = Traced(slope).ravel(), abs(Traced(graph.unweighted))
        floor = np.where(loss > 0, _FLOOR / 2 * slopes**2 / loss, 0)
        curvature = np.where(np.eye(outputs, dtype=bool) & (curvature <= 0), floor, curvature)
    return Traced(slope).ravel(), curvature


def _basis(graph: RowGraph) -> Traced:
    return Traced(variable(BASIS, (_size(graph),) * 2))


def _pulled_back(graph: RowGraph, seed: Any, summed: bool) -> Traced:
    """seed @ J for a (k, outputs) seed, without forming J."""
    shaped = seed.reshape(len(seed), *graph.prediction.shape).node
    return Traced(
        build.flattened(gradient(graph.prediction, graph.variables, shaped, summed=summed), 1)
    )


def _by_products(graph: RowGraph, slopes: Any, pull: Any, bend: Any) -> tuple[Node, Node]:
    """The gradient and Hessian from each row's Jacobian."""
    if graph.weight.per_row:
        slopes = np.where(Traced(graph.weight) != 0, slopes, 0)
    if len(pull) == 1 and not bend.node.per_row:
        hessian = (Traced(_gram(slopes, slopes)) * bend).node
    else:
        hessian = _gram(bend @ slopes, slopes)
    return build.total((pull @ slopes).node), hessian


def _by_numbers(graph: RowGraph, pull: Any, bend: Any) -> tuple[Node, Node]:
    """For a few numbers: their sums fit in registers, in the loop that computes the model."""
    slopes: list[Any] = [Traced(each)[0, 0] for each in model_slopes(graph)]
    if graph.weight.per_row:
        slopes = [np.where(Traced(graph.weight) != 0, each, 0) for each in slopes]
    inside, outside = (bend[0, 0], 1) if bend.node.per_row else (1, bend[0, 0])
    products = [
        (Traced(build.total((inside * a * b).node)) * outside).node if i <= j else ZERO
        for (i, a), (j, b) in itertools.product(enumerate(slopes), repeat=2)
    ]
    pulls = [build.total((pull[0] * each).node) for each in slopes]
    return build.flattened(pulls), build.reshape(build.flattened(products), (len(slopes),) * 2)


def _by_sweeps(graph: RowGraph, pull: Any, bend: Any) -> tuple[Node, Node]:
    """Two sweeps back through the model keep the structure of classes, groups and sparse rows."""
    hessian = _pulled_back(graph, _pulled_back(graph, bend, False).T, True)
    return _pulled_back(graph, pull[None], True)[0].node, hessian.node


def _by_pieces(graph: RowGraph, pull: Any, bend: Any) -> tuple[Node, Node, Node]:
    """The gradient, the Hessian, and how many rows depend on each entry."""
    size, pieces = _size(graph), slope_pieces(graph)
    if graph.weight.per_row:
        weight = Traced(graph.weight)
        pieces = [x._replace(values=np.where(weight != 0, x.values, 0)) for x in pieces]
    products = [
        (((bend[0, 0] * a.values)[:, None] * b.values).node, (a.place(0), b.place(1)))
        for a, b in itertools.product(pieces, repeat=2)
        if a.start <= b.start
    ]
    summed, counts = (
        build.scatter([(of(x.values).node, (x.place(0),)) for x in pieces], (size,), True)
        for of in (lambda values: pull[0] * values, lambda values: values != 0)
    )
    return summed, build.scatter(products, (size, size), True), counts


@graph_cache
def gauss_newton(graph: RowGraph, whitened: bool) -> Sums:
    slope, curvature = _loss_derivatives(graph, for_steps=True)
    pull, bend = (Traced(graph.weighted(each.node)) for each in (slope, curvature))
    slopes, size = Traced(build.concatenate(model_slopes(graph), 1)), _size(graph)
    counts = None
    if whitened:  # For each row, before any product: that is what keeps the digits.
        summed, hessian = _by_products(graph, slopes @ _basis(graph), pull, bend)
    elif (
        len(slope) == 1
        and size == len(graph.variables) <= _MOST_IN_REGISTERS
        and not outline((graph.prediction,)).calls_python
    ):
        summed, hessian = _by_numbers(graph, pull, bend)
    elif size > _FEWEST_WORTH_PICKING and row_width(graph) < size:
        summed, hessian, counts = _by_pieces(graph, pull, bend)
    else:
        summed, hessian = _by_products(graph, slopes, pull, bend)
        swept = _by_sweeps(graph, pull, bend) if size > _FEWEST_WORTH_SWEEPING else None
        # Products skip half of the matrix, and sweeps do not.
        if (
            swept
            and outline(swept).work(_TYPICAL_ENTRIES)
            < outline((hessian,)).work(_TYPICAL_ENTRIES) / 2
        ):
            summed, hessian = swept
            slopes = _pulled_back(graph, np.ones_like(slope)[None], False)
    own_curvature = np.where(np.eye(len(slope), dtype=bool), curvature, 0).sum(1)
    sizes = own_curvature * Traced(graph.prediction).ravel() ** 2
    totals = (Traced(graph.unweighted), (slope**2).sum(), own_curvature.sum(), sizes.sum())
    return Sums(
        build.flattened([_total(graph, each) for each in totals]),
        summed,
        hessian,
        None
        if isinstance(graph.loss, Squared)
        else counts or build.total((slopes != 0).sum(0).node),
        _total(graph, own_curvature @ slopes**2) if whitened else None,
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
def exact_newton(graph: RowGraph) -> Sums:
    """For a model that is its own loss, and wherever Gauss-Newton gets no further."""
    slopes, loss = Traced(_row_gradient(graph)), Traced(graph.unweighted)
    totals = build.flattened([_total(graph, each) for each in (loss, abs(loss))])
    return Sums(
        totals, build.total(slopes.node), _exact_hessian(graph), build.total((slopes**2).node), None
    )


@graph_cache
def sandwich(graph: RowGraph) -> tuple[Node, Node]:
    """The curvature and the gradients' outer products, whitened; upper triangles."""
    basis = _basis(graph)
    if graph.loss.target == "none":
        pull = (Traced(_row_gradient(graph)) @ basis)[None]
        return (basis.T @ Traced(_exact_hessian(graph)) @ basis).node, _gram(pull, pull)
    slope, curvature = _loss_derivatives(graph, for_steps=False)
    slopes = Traced(build.concatenate(model_slopes(graph), 1)) @ basis
    pull = Traced(graph.weighted((slope @ slopes).node))[None]
    return _gram(Traced(graph.weighted((curvature @ slopes).node)), slopes), _gram(pull, pull)
