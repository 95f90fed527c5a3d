"""Residuals whose errors are not independent error bars on y, rescaled so that they are.

Each function returns y plus the rescaled residual, which takes the prediction's place in the loss.
"""

from collections.abc import Sequence

import numpy as np

from downslope.data.rows import Rows
from downslope.graph import build
from downslope.graph.gradient import gradient, jacobian
from downslope.graph.nodes import Node, column
from downslope.graph.opaque import Opaque
from downslope.graph.tracer import Traced, lift
from downslope.problem.model import Model
from downslope.problem.rows.error_bars import CORRELATION_FACTOR, present_cells
from downslope.problem.rows.reading import SIGMA, TARGET, sigma_x_of
from downslope.problem.tracing.prediction import values_by_row
lazy from downslope.problem.rows.decorrelation import decorrelated


def effective_prediction(model: Model, prediction: Node, rows: Rows) -> Node:
    """Return the prediction as the loss is to take it, given the error bars among the rows."""
    if SIGMA not in rows.columns:
        return prediction
    if CORRELATION_FACTOR in rows.columns:
        return _decorrelated(model, prediction, rows)
    uncertain = [name for name in model.shapes if sigma_x_of(name) in rows.columns]
    return _by_effective_variance(model, prediction, rows, uncertain) if uncertain else prediction


def _by_effective_variance(
    model: Model, prediction: Node, rows: Rows, uncertain: Sequence[str]
) -> Node:
    """Use the orthogonal distance to first order: r / sqrt(sigma² + (df/dx · sigma_x)²).

    It is exact for a straight line (York, 1966; Orear, 1982).
    """
    if model.mixes_rows:
        raise ValueError("sigma_x needs a model in which no row affects another.")
    ratio: Traced | float = 1.0
    for name in uncertain:
        if name in model.levels or name in model.unconverted:
            title = model.definition.sources[name].column
            raise ValueError(f"{title} is used as an index, so it can have no sigma_x.")
        (slope,) = gradient(prediction, [column(name, model.shapes[name])])
        bars = Traced(column(sigma_x_of(name), rows.columns[sigma_x_of(name)].shape[1:]))
        # An exact input adds nothing, even where the slope is infinite.
        spread = lift(np.where(bars > 0, Traced(slope) * bars, 0)) / Traced(column(SIGMA))
        ratio = ratio + (spread**2).sum()
    y = Traced(column(TARGET, prediction.shape))
    return (y + (Traced(prediction) - y) / ratio**0.5).node


def _decorrelated(model: Model, prediction: Node, rows: Rows) -> Node:
    """Take from each residual what those before it predict. This needs all rows at once."""
    model.mixes_rows = True
    variables, present = model.parameters.variables, present_cells(rows.columns).ravel()
    factor = rows.columns[CORRELATION_FACTOR].reshape(len(present), -1)
    slopes = build.flattened(jacobian(prediction, variables), len(prediction.shape))

    def transformed(values: np.ndarray) -> np.ndarray:
        return decorrelated(factor, values.reshape(len(present), -1), present).reshape(values.shape)

    def predict(y: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return y + transformed(values_by_row(model, prediction, rows, theta) - y)

    def differentiate(_: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return transformed(values_by_row(model, slopes, rows, theta))

    call = Opaque(predict, [True, False], exact={1: differentiate}, mixes_rows=True)
    inputs = [column(TARGET, prediction.shape), build.flattened(variables)]
    return build.opaque(call, inputs, prediction.shape)
