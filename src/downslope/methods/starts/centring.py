"""Changes the parameters of a search so that an input far from zero, such as a year, does no harm.

In `a*exp(k*t)` on years, a must cancel a factor like 1e200, and so must `a` in `expit(a + b*t)`.
The search takes their effect in the middle of the data as its parameter instead.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, ancestry, dependents, variable
from downslope.graph.rewrite import substitute
from downslope.graph.tracer import Traced
from downslope.methods.starts.datasets import Datasets, plain_inputs
from downslope.methods.starts.roles import SUMS, flattened, traced_roles
from downslope.problem.objective import RowGraph

_FAR = 2  # Ranges of a column between zero and its middle.
_PRODUCTS = {"multiply": (1, 1), "divide": (1, -1), "negative": (1,)}


class _Change(NamedTuple):
    original: Node  # The model's own parameter, in terms of the search's.
    is_factor: bool


class Centring:
    """`data` has the search's parameters, and `undo` turns them into the model's."""

    def __init__(self, data: Datasets, unknown: np.ndarray) -> None:
        self.data, self.changes = data, dict[int, Node]()
        objective, middles = data.objective, {}
        if objective.penalty.given or objective.calls_python:
            return
        for name in plain_inputs(objective):
            x = data.padded(objective.rows.columns[name].ravel()).astype(float, copy=False)
            low, high = x.min(1), x.max(1)
            if ((abs(low + high) > 2 * _FAR * (high - low)) & (low < high)).any():
                middles[name] = (low + high) / 2
        for entry, change in _changes(objective.graph, tuple(middles)).items() if middles else ():
            bounds = np.array([data.low[:, entry], data.high[:, entry]])
            keeps_bounds = np.isinf(bounds) | ((bounds == 0) & change.is_factor)
            if unknown[:, entry].all() and keeps_bounds.all():
                self.changes[entry] = change.original
        if self.changes:
            inputs = {_middle(name).detail: values for name, values in middles.items()}
            objective = replace(
                objective,
                graph=_centred(objective.graph, tuple(self.changes.items())),
                variables={**objective.variables, **{x: v[0] for x, v in inputs.items()}},
            )
            self.data = replace(data, objective=objective, inputs={**data.inputs, **inputs})

    def undo(self, thetas: np.ndarray) -> np.ndarray:
        original = thetas.copy()
        for entry, node in self.changes.items():
            original[:, entry] = self.data.evaluate(node, thetas)[0, self.data.spans[:, 0]]
        return original


def _middle(name: str) -> Node:
    return variable(f"middle of {name}")


def _scalar_entries(graph: RowGraph) -> dict[Node, int]:
    firsts = np.cumsum([0, *(node.size for node in graph.variables)]).tolist()
    return {x: first for x, first in zip(graph.variables, firsts, strict=False) if not x.shape}


@graph_cache
def _centred(graph: RowGraph, changes: tuple[tuple[int, Node], ...]) -> RowGraph:
    nodes = {entry: node for node, entry in _scalar_entries(graph).items()}
    replacements = {nodes[entry]: original for entry, original in changes}
    prediction, loss = substitute([graph.prediction, graph.unweighted], replacements)
    return replace(graph, prediction=prediction, unweighted=loss)


@graph_cache
def _changes(graph: RowGraph, far: tuple[str, ...]) -> dict[int, _Change]:
    """Return the changes for factors of exponentials, and for nonlinear offsets of a product."""
    order = ancestry([graph.prediction])
    roles = traced_roles(graph, ())
    entries = _scalar_entries(graph)
    columns = [x for x in order if x.kind == "input" and x.per_row and x.detail in far]
    middles = {x: _middle(x.detail) for x in columns}
    moving, claimed, found = dependents(order, graph.variables), set[Node](), {}
    claimed |= {node for node, entry in entries.items() if roles.is_position[entry]}
    for node in (x for x in order if x.kind == "map" and x.per_row and not x.shape):
        is_factor = node.detail in ("multiply", "divide")
        parts = flattened(node, _PRODUCTS if is_factor else SUMS)
        own = next((x for x in parts if x in entries and x not in claimed), None)
        large = [x for x in parts if x.per_row and x in moving]
        if is_factor:
            large = [x for x in large if x.kind == "map" and x.detail in ("exp", "power")]
        if own is None or not large or (roles.is_linear[entries[own]] and not is_factor):
            continue
        centred = substitute(large, middles)
        if any(x.per_row for x in centred) or {own, *claimed} & set(ancestry(centred)):
            continue
        value = Traced(own)
        for part, there in zip(large, centred, strict=True):
            times = -parts[part] / parts[own]
            if is_factor and there.kind == "map" and there.detail == part.detail:
                *base, exponent = there.inputs  # Dividing would square it in the derivatives.
                value = value * Traced(
                    build.apply(part.detail, *base, (times * Traced(exponent)).node)
                )
            elif not is_factor:
                value = value + times * Traced(there)
        found[entries[own]] = _Change(value.node, is_factor)
        claimed.add(own)
    return found
