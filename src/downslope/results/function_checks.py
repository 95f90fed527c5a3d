"""Tries a function on made-up inputs when its fit is saved, and again when that is loaded."""

import math

import numpy as np

from downslope.data.rows import Rows
from downslope.problem.agreement import same_values
from downslope.problem.model import Model
from downslope.problem.models.snapshots import RecordedCall
from downslope.problem.tracing.prediction import (
    has_changed,
    output_node,
    values_by_row,
)

type Inputs = dict[str, np.ndarray]

_MADE_UP = np.array([-1.3, 0.0, 0.0021, 0.37, 1.1, 2.9, 17.0, 130.0, 530.0, 2000.0])
_MAX_TRIED_CELLS = 10_000  # In a row of input. A wider one is probably sparse.
_TOLERANCE, _UNTRACED_TOLERANCE = 1e-6, 1e-4  # A solver's values vary with its version.


def _is_too_wide(model: Model) -> bool:
    return any(math.prod(shape) > _MAX_TRIED_CELLS for shape in model.shapes.values())


def trial_inputs(model: Model) -> Inputs:
    """Return inputs for a function that has no graph, spread over the range of the fitted ones.

    Such a function may take for ever on inputs that it does not expect.
    """
    call = model.snapshot
    if not isinstance(call, RecordedCall) or _is_too_wide(model):
        return {}
    if not all(isinstance(column, np.ndarray) for column in call.columns.values()):
        return {}
    return {name: _spread_over(column) for name, column in call.columns.items()}


def _spread_over(column: np.ndarray) -> np.ndarray:
    """Return rising values between a column's extremes, rounded so as not to give those away."""
    low, high = column.min(0).astype(float), column.max(0).astype(float)
    extent = np.where(high > low, high - low, np.where(low == 0, 1, abs(low)))
    unit = 10 ** np.floor(np.log10(extent) - 1.5)
    values = unit * np.rint(np.linspace(low, high, len(_MADE_UP) + 2)[1:-1] / unit)
    return (values if column.dtype.kind == "f" else np.rint(values)).astype(column.dtype)


def _standard_inputs(model: Model) -> Inputs:
    columns = {}
    for position, (name, shape) in enumerate(model.shapes.items()):
        is_index = name in model.levels or name in model.unconverted
        values = np.zeros(len(_MADE_UP)) if is_index else np.roll(_MADE_UP, position)
        columns[name] = np.multiply.outer(values, np.ones(shape))
    return columns


def trial_outputs(model: Model, inputs: Inputs, theta: np.ndarray) -> np.ndarray | None:
    """Return the fitted function's values on `inputs`, or on standard ones if it is traced."""
    if (model.untraced and not inputs) or _is_too_wide(model):
        return None
    columns = inputs or _standard_inputs(model)
    try:
        if has_changed(model):
            rows = Rows(columns, len(_MADE_UP))
            return values_by_row(model, output_node(model, rows), rows, theta)
        return np.array(model.call(columns, model.parameters.arguments(theta)))
    except Exception:  # It need not accept these inputs.
        return None


def gives_outputs(model: Model, inputs: Inputs, theta: np.ndarray, saved: np.ndarray) -> bool:
    """Return whether a function gives the `trial_outputs` that were saved."""
    outputs = trial_outputs(model, inputs, theta)
    tolerance = _UNTRACED_TOLERANCE if model.untraced else _TOLERANCE
    return outputs is not None and same_values(outputs.ravel(), saved.ravel(), tolerance)
