"""Tables: parameters from which each row picks a few entries, as in `U[user]`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, ancestry
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.structure import structure_of

_MAX_SHARED = 100  # More are layers, in which noisy steps do better than exact ones.
_POOR = 5  # Times the typical group's loss. Chance alone seldom does that to ten rows or more.


@graph_cache
def indexed_axes(graph: RowGraph) -> dict[Node, set[tuple[int, Node]]]:
    """Return for each parameter the axes along which rows pick entries, and their indices."""
    found: dict[Node, set[tuple[int, Node]]] = {variable: set() for variable in graph.variables}
    for view in (node for node in ancestry([graph.prediction]) if node.kind == "view"):
        table = view.inputs[0]
        picked = {
            (axis, key)
            for axis, coordinate in enumerate(view.detail)
            for key, _ in coordinate.terms
            if isinstance(key, Node) and key.per_row
        }
        for node in ancestry([table]) if picked and not table.per_row else ():
            if node in found and node.shape == table.shape:
                found[node] |= picked
    return found


def has_smooth_tables(graph: RowGraph) -> bool:
    """Return whether the objective is smooth and nearly all of its parameters are in tables."""
    model_alone = replace(graph, unweighted=graph.prediction)
    is_smooth = (
        not structure_of(model_alone).is_nonsmooth and not structure_of(graph).is_piecewise_linear
    )
    in_every_row = sum(node.size for node, picked in indexed_axes(graph).items() if not picked)
    return is_smooth and any(indexed_axes(graph).values()) and in_every_row <= _MAX_SHARED


def with_poor_groups_refitted(
    objective: Objective, theta: np.ndarray, descend: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Restart groups that fit poorly from the median group's values, and keep the better result.

    Of thousands of groups a few end in a poor minimum, such as a peak of no width.
    """
    graph, layout = objective.graph, objective.parameters
    used = set().union(*indexed_axes(graph).values())
    if len(used) != 1 or not graph.loss.of_residual:
        return theta
    ((axis, index),) = used
    if index.shape:
        return theta

    def tables(flat: np.ndarray) -> list[np.ndarray]:
        arrays = zip(graph.variables, layout.inputs(flat).values(), strict=False)
        return [np.moveaxis(array, axis, 0) for node, array in arrays if indexed_axes(graph)[node]]

    def losses(point: np.ndarray) -> np.ndarray:
        nodes = [build.convert(index, "float"), graph.weighted(graph.unweighted)]
        group, loss = objective.by_row(nodes, point)
        group, count = group.astype(np.intp), len(tables(point)[0])
        return np.bincount(group, loss, count) / np.bincount(group, minlength=count)

    before, again = losses(theta), theta.copy()
    poor, is_sound = before > _POOR * np.nanmedian(before), before <= np.nanmedian(before)
    if not poor.any():
        return theta
    for table in tables(again):
        table[poor] = np.median(table[is_sound], axis=0)
    again = descend(np.clip(again, layout.low, layout.high))
    worse = poor & ~(losses(again) < before)
    for new, old in zip(tables(again), tables(theta), strict=True):
        new[worse] = old[worse]
    return again
