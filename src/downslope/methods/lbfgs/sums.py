"""Graphs for the sums over rows that say how large, and how alike, a model's columns are.

A column is the prediction's derivative in one parameter, whether it is stored as one or not.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node, ancestry, column, constant, dependents, variable
from downslope.graph.rewrite import rebuild, substitute
from downslope.graph.tracer import Traced, lift
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.structure import is_step

CENTRES, DIRECTION = "centres of columns", "direction in "
_LONGEST_STEP = 4  # In scores. Far on the wrong side, a row has a gradient but almost no curvature.
_MAX_DENSE_COLUMNS = 4096  # Their Gram matrix takes 128 MB.
# Monotone in each argument, so that they give the loss no saddles.
_LINKS = {"add", "subtract", "multiply", "divide", "negative", "exp", "expit", "logaddexp", "log1p"}


def _seed(node: Node) -> Node:
    return column("seed", node.shape)


def _is_linear_in(node: Node, variables: Sequence[Node]) -> bool:
    jacobian = gradient(node, variables, _seed(node), summed=True)
    return set(variables).isdisjoint(ancestry(jacobian))


@graph_cache
def linear_core(graph: RowGraph) -> RowGraph | None:
    """Return the graph with any link, such as exp, counted as loss; None if the rest is curved."""
    moving, node = dependents(ancestry([graph.prediction]), graph.variables), graph.prediction
    is_rough = any(x.type != "float" or x.kind == "opaque" or is_step(x) for x in moving)
    if graph.loss.target == "none" or is_rough:
        return None
    while not _is_linear_in(node, graph.variables):
        inner = [source for source in node.inputs if source in moving]
        if node.kind != "map" or node.detail not in _LINKS or len(inner) != 1:
            return None
        (node,) = inner
    return replace(graph, prediction=node)


def _with_squared_factors(roots: Sequence[Node], seed: Node) -> list[Node]:
    """Return sums that are linear in `seed`, with every factor of it squared."""
    order = ancestry(roots)
    linear, new = dependents(order, [seed]), {node: node for node in order}
    for node in (each for each in order if each in linear):
        operation = node.detail if node.kind == "map" else None
        if operation in ("multiply", "divide"):
            factors = (new[x] if x in linear else build.apply("square", x) for x in node.inputs)
            new[node] = build.apply(operation, *factors)
        elif operation in ("negative", "subtract"):
            new[node] = build.add_all([new[x] for x in node.inputs])
        else:
            new[node] = rebuild(node, new)
    return [new[root] for root in roots]


def loss_derivatives(graph: RowGraph) -> tuple[Traced, Traced]:
    """Return the first and second derivatives of a row's loss in each output."""
    prediction, loss = Traced(graph.prediction), graph.loss
    first = Traced(gradient(graph.unweighted, [graph.prediction])[0])
    if loss.target == "classes":
        chance = loss.probability(prediction)
        curvature = chance * (1 - chance)
    else:
        curvature = abs(Traced(gradient(first.node, [graph.prediction])[0]))
    if loss.is_likelihood:
        curvature = lift(np.maximum(curvature, abs(first) / _LONGEST_STEP))
    return first, curvature


@graph_cache
def hessian_product(graph: RowGraph) -> tuple[Node, ...]:
    """Return the summed loss's Hessian times a direction, given by variables named `DIRECTION`."""
    prediction, seed = graph.prediction, _seed(graph.prediction)
    directions = {x: variable(DIRECTION + x.detail, x.shape) for x in graph.variables}
    zeros = {x: constant(np.zeros(x.shape)) for x in graph.variables}
    (ahead,), (here,) = substitute([prediction], directions), substitute([prediction], zeros)
    (first,) = gradient(graph.weighted(graph.unweighted), [prediction])
    (second,) = gradient((Traced(first) * Traced(seed)).sum().node, [prediction])
    (second,) = substitute([second], {seed: (Traced(ahead) - Traced(here)).node})
    return tuple(gradient(prediction, graph.variables, second, summed=True))


def _weighted(graph: RowGraph, value: Traced | float) -> Node:
    return graph.weighted(build.broadcast(lift(value).node, graph.prediction.shape))


@graph_cache
def _column_sums(graph: RowGraph, by_curvature: bool) -> tuple[Node, ...]:
    first, curvature = loss_derivatives(graph)
    seed = _seed(graph.prediction)
    plain = gradient(graph.prediction, graph.variables, seed, summed=True)
    weights = _weighted(graph, curvature if by_curvature else 1.0)
    if not weights.per_row:  # The sums were built for a seed that has rows.
        weights = (Traced(weights) + 0 * Traced(graph.target)).node
    sums = substitute([*plain, *_with_squared_factors(plain, seed)], {seed: weights})
    by_row = (curvature, first**2, abs(Traced(graph.unweighted)) / graph.prediction.size)
    totals = [build.total(Traced(_weighted(graph, each)).mean().node) for each in by_row]
    return (build.flattened(totals), *sums)


def column_means(
    objective: Objective, theta: np.ndarray, by_curvature: bool, **variables: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the means of (curvature, squared gradient, loss), of each column, and of its square.

    The columns are weighted by the rows' weights, and if asked by the loss's curvature.
    """
    totals, *parts = objective.sums(_column_sums(objective.graph, by_curvature))(theta, **variables)
    half = len(parts) // 2
    means, squares = (_joined(x, objective.count) for x in (parts[:half], parts[half:]))
    return totals / objective.count, means, squares


def _joined(sums: list[np.ndarray], count: int) -> np.ndarray:
    """Return the variables' sums as means, in the order of theta."""
    flat = np.concatenate([each.ravel() for each in sums])
    flat /= count
    return flat


def _output_axes(graph: RowGraph) -> list[int] | None:
    """Return each variable's axis over the outputs, if there are several and all have one."""
    outputs = graph.prediction.size
    if outputs == 1 or not all(outputs in node.shape for node in graph.variables):
        return None
    return [len(x.shape) - 1 - x.shape[::-1].index(outputs) for x in graph.variables]


def places_by_output(objective: Objective) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of theta with a row for each column, and the owner of each row."""
    layout, axes = objective.parameters, _output_axes(objective.graph)
    tables = [np.r_[layout.slices[each.name]].reshape(each.shape) for each in layout.moving]
    if axes is not None:
        tables = [np.moveaxis(table, axis, -1) for table, axis in zip(tables, axes, strict=True)]
    tables = [table.reshape(-1, table.shape[-1] if axes else 1) for table in tables]
    owners = np.repeat(np.arange(len(tables), dtype=np.int32), [len(table) for table in tables])
    return np.concatenate(tables), owners


@graph_cache
def dense_gram(graph: RowGraph) -> tuple[list[int], Node | None]:
    """Return the variables that every row uses, and the upper triangle of their Gram matrix."""
    axes = _output_axes(graph)
    jacobian = gradient(graph.prediction, graph.variables)
    if axes is not None:  # Each output has the same columns, so the first one's serve.
        jacobian = [
            Traced(x)[(slice(None),) * a + (0,)].node for x, a in zip(jacobian, axes, strict=True)
        ]
    dense = [
        position
        for position, block in enumerate(jacobian)
        if not any(x.kind == "scatter" and not x.detail.tiles for x in ancestry([block]))
    ]
    width = sum(jacobian[position].size for position in dense)
    if not 2 < width <= _MAX_DENSE_COLUMNS or (axes is None and graph.prediction.size > 1):
        return [], None
    columns = Traced(build.flattened([jacobian[position] for position in dense]))
    centred = columns - Traced(variable(CENTRES, (width,)))
    weight = Traced(_weighted(graph, loss_derivatives(graph)[1])).mean()
    return dense, build.total(((weight * centred)[:, None] * centred).node, upper=True)
