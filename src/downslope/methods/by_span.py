"""Evaluates a graph for many fits in one pass, where each has its own span of rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from downslope.data.rows import Rows
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, ancestry, column
from downslope.graph.numpy_engine import span_rows
from downslope.graph.rewrite import substitute
from downslope.problem.objective import Objective


@graph_cache
def _with_inputs_by_row(nodes: tuple[Node, ...], names: tuple[str, ...]) -> list[Node]:
    """Return the nodes, with these run-time inputs turned into columns."""
    inputs = (x for x in ancestry(nodes) if x.kind == "input" and not x.per_row)
    return substitute(nodes, {x: column(x.detail, x.shape) for x in inputs if x.detail in names})


def values_by_span(
    objective: Objective,
    nodes: Sequence[Node],
    spans: np.ndarray,
    theta: np.ndarray,
    inputs: Mapping[str, np.ndarray],
) -> list[np.ndarray]:
    """Return each node's value for the rows of each span in turn.

    `spans`, `theta` and each of the run-time `inputs` have a row for each fit.
    """
    sizes, variables = np.diff(spans)[:, 0], objective.graph.variables
    parts = np.split(theta, np.cumsum([each.size for each in variables])[:-1], axis=1)
    own = {x.detail: part.reshape(-1, *x.shape) for x, part in zip(variables, parts, strict=True)}
    own |= inputs
    columns = {name: np.repeat(values, sizes, axis=0) for name, values in own.items()}
    rows = Rows({**objective.rows.take(span_rows(spans)).columns, **columns}, int(sizes.sum()))
    by_row = _with_inputs_by_row(tuple(nodes), tuple(own))
    return objective.on(rows, threads=1).by_row(by_row, theta[0])


def sums_by_span(values: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return each span's sum of values that are laid out as by `values_by_span`."""
    sizes = np.diff(spans)[:, 0]
    return np.add.reduceat(values, np.cumsum(sizes) - sizes)
