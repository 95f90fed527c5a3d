"""Asks, on a sample of the rows, which predictions a linear model is able to give."""

from typing import NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import Node
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of

_MAX_ROWS, _MAX_PARAMETERS = 2048, 200


class Sample(NamedTuple):
    y: np.ndarray
    predictions: np.ndarray
    design: np.ndarray | None  # A column for each free entry, if the model is linear and small.


def design_of(objective: Objective) -> Node | None:
    """Return a row's Jacobian, if the model is linear and small."""
    structure = structure_of(objective.graph)
    if 0 < objective.parameters.size <= _MAX_PARAMETERS and structure.is_linear:
        return build.concatenate(structure.jacobians, 1)
    return None


def sample_of(objective: Objective, theta: np.ndarray) -> Sample:
    graph, layout = objective.graph, objective.parameters
    nodes = [graph.target, graph.prediction]
    if (jacobian := design_of(objective)) is not None:
        nodes.append(jacobian)
    y, predictions, *found = objective.sample(_MAX_ROWS, native=False).by_row(nodes, theta)
    design = found[0].reshape(-1, layout.size)[:, layout.low < layout.high] if found else None
    return Sample(y, predictions.ravel(), design)


def is_in_span(matrix: np.ndarray, vector: np.ndarray, size: float) -> bool:
    """Return whether the columns combine to give the vector, to within a millionth of `size`."""
    return bool(_distances(matrix, vector[:, None])[0] <= 1e-6 * size)


def _distances(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the largest residual of each column of `vectors` from the span. Both may be stacks."""
    is_finite = np.isfinite(matrix).all((-2, -1), keepdims=True)
    matrix = np.where(is_finite, matrix, 0)
    sizes = abs(matrix).max(-2, initial=0, keepdims=True)
    basis, singular, _ = np.linalg.svd(matrix / (sizes + (sizes == 0)), full_matrices=False)
    cutoff = np.finfo(float).eps * max(matrix.shape[-2:]) * singular[..., :1]
    basis = basis * (singular > cutoff)[..., None, :]
    with np.errstate(all="ignore"):
        return np.where(is_finite, abs(basis @ (basis.mT @ vectors) - vectors), np.nan).max(-2)


def declares_intercept(objective: Objective) -> bool:
    layout = objective.parameters
    return any(each.role == "intercept" for each in layout.declared) and not layout.fixed


def is_through_origin(designs: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return, for a stack of designs, whether each spans its predictions but not a constant."""
    is_constant = (designs == designs[:, :1]).all(1) & (designs[:, 0] != 0)
    lacks = ~is_constant.any(1)
    vectors = np.stack([predictions[lacks], np.ones_like(predictions[lacks])], -1)
    is_spanned = _distances(designs[lacks], vectors) <= 1e-6 * abs(vectors).max(1)
    lacks[lacks] = is_spanned[:, 0] & ~is_spanned[:, 1]
    return lacks


def lacks_intercept(objective: Objective, theta: np.ndarray) -> bool:
    """Return whether the model is a linear regression through the origin."""
    if declares_intercept(objective):
        return False
    _, predictions, design = sample_of(objective, theta)
    return design is not None and bool(is_through_origin(design[None], predictions[None])[0])
