"""Asks, on a sample of the rows, which predictions a linear model is able to give."""

from typing import NamedTuple

import numpy as np

from downslope.graph import build
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of

_MAX_ROWS, _MAX_PARAMETERS = 2048, 200


class Sample(NamedTuple):
    y: np.ndarray
    predictions: np.ndarray
    design: np.ndarray | None  # A column for each free entry, if the model is linear and small.


def sample_of(objective: Objective, theta: np.ndarray) -> Sample:
    graph, layout = objective.graph, objective.parameters
    structure, nodes = structure_of(graph), [graph.target, graph.prediction]
    if 0 < layout.size <= _MAX_PARAMETERS and structure.is_linear:
        nodes.append(build.concatenate(structure.jacobians, 1))
    y, predictions, *found = objective.sample(_MAX_ROWS, native=False).by_row(nodes, theta)
    design = found[0].reshape(-1, layout.size)[:, layout.low < layout.high] if found else None
    return Sample(y, predictions.ravel(), design)


def is_in_span(matrix: np.ndarray, vector: np.ndarray, size: float) -> bool:
    """Return whether the columns combine to give the vector, to within a millionth of `size`."""
    if not (np.isfinite(matrix).all() and np.isfinite(vector).all()):
        return False
    sizes = abs(matrix).max(0, initial=0)
    scaled = matrix / (sizes + (sizes == 0))
    return bool(abs(scaled @ np.linalg.lstsq(scaled, vector)[0] - vector).max() <= 1e-6 * size)


def lacks_intercept(objective: Objective, theta: np.ndarray) -> bool:
    """Return whether the model is a linear regression through the origin."""
    layout = objective.parameters
    if any(each.role == "intercept" for each in layout.declared) and not layout.fixed:
        return False
    _, predictions, design = sample_of(objective, theta)
    if design is None:
        return False
    has_no_offset = is_in_span(design, predictions, abs(predictions).max())
    return has_no_offset and not is_in_span(design, np.ones(len(design)), 1)
