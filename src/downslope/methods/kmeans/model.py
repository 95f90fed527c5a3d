"""The k-means model: each row's squared distance from the nearest centre."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from downslope.data.rows import is_sparse
from downslope.graph.sparse_rows import SparseRows
from downslope.graph.tracer import Traced
from downslope.problem.models.definitions import InputSource, Levels
from downslope.problem.parameters.layout import Parameter

ARRAY, CENTRES = "X", "centres"


def squared_distances(X: Any, centres: Any) -> Any:
    """Return the squared distance from every row to every centre, for arrays or traced values."""
    if isinstance(X, SparseRows):
        lengths = Traced((Traced(X.values) ** 2).sum().node, 0)
    elif is_sparse(X):
        lengths = X.power(2).sum(1)
    else:
        return ((X[:, None] - centres) ** 2).sum(2)
    return lengths[:, None] - 2 * (X @ centres.T) + (centres**2).sum(1)


def coordinates(inputs: Sequence[Any]) -> Any:
    """Return the points as one matrix, given that matrix or a table's columns."""
    return inputs[0] if len(inputs) == 1 and inputs[0].ndim == 2 else np.column_stack(inputs)


class NearestCentre:
    """The model's definition, for one array or for some named `columns` of a table."""

    description = "k-means: the squared distance from the nearest centre"

    def __init__(self, columns: Sequence[str] | None = None) -> None:
        self.columns = None if columns is None else tuple(columns)
        self.key = NearestCentre, self.columns  # All that its graph depends on, for templates.
        self.constants: dict[str, Any] = {}
        # A column's own name could be that of the parameter.
        self.sources = {
            ARRAY if columns is None else f"column {name}": InputSource(name, "numbers")
            for name in columns or [ARRAY]
        }

    def parameters(self, levels: Levels, classes: int | None) -> list[Parameter]:
        return [Parameter(CENTRES)]

    def __call__(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Any:
        X = coordinates([inputs[name] for name in self.sources])
        if X.shape[1:] != params[CENTRES].shape[1:]:  # They might broadcast.
            raise ValueError("Each column to be clustered must hold one number for each row.")
        return squared_distances(X, params[CENTRES]).min(1)
