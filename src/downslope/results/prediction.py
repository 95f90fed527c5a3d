"""A fitted model's output on new rows, and intervals around it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from downslope.data.rows import Rows
from downslope.data.scratch import allocate
from downslope.graph import build
from downslope.graph.gradient import jacobian
from downslope.graph.indexing import stack
from downslope.graph.nodes import Node
from downslope.graph.tracer import Traced
from downslope.problem.engines import Engine, Pass
from downslope.problem.losses import LogPoisson, Poisson, Squared
from downslope.problem.model import Model
from downslope.problem.ode.checking import solutions_in
from downslope.problem.partitions import is_dask, lazily
from downslope.problem.snapshots import Trace
from downslope.problem.tracing import has_changed, output_node
from downslope.results.result import Result
from downslope.results.uncertainty import critical_value

_MAX_CELLS_CALLED = 1 << 19  # On more, compiling the model repays its time.


class Interval(NamedTuple):
    low: np.ndarray
    high: np.ndarray


def _by_row(
    model: Model,
    theta: np.ndarray,
    data: Any,
    build_node: Callable[[Node], Node] | None = None,
    threads: int | None = None,
) -> np.ndarray:
    """The model's output, or a function of its node. A row with a missing value gives NaN."""
    if not isinstance(data, str) and np.isscalar(data):
        return _by_row(model, theta, [data], build_node, threads)[0]
    rows, missing = model.read(data)
    cells = sum(getattr(column, "nnz", column.size) for column in rows.columns.values())
    is_large = cells > _MAX_CELLS_CALLED
    is_plain = build_node is None and not is_large and not model.levels and not model.unconverted
    # The function's own solver is less accurate than the one with which it was fitted.
    has_ode = isinstance(model.snapshot, Trace) and solutions_in(model.snapshot.node)
    if is_plain and not has_ode and not has_changed(model):
        result = np.array(model.output(rows.columns, model.parameters.arguments(theta), rows.count))
    else:
        node = output_node(model, rows)
        result = _evaluate(
            model,
            theta,
            build_node(node) if build_node else node,
            rows,
            Engine(is_large, model.dtype, model.mixes_rows, threads),
        )
        if has_ode and np.isnan(result).all():  # SciPy may have a reason.
            model.checked_call(rows, model.parameters.arguments(theta))
    if missing is not None:
        result[missing] = np.nan
    return result.astype(model.dtype, copy=False)


def _evaluate(
    model: Model, theta: np.ndarray, node: Node, rows: Rows, engine: Engine
) -> np.ndarray:
    result = allocate((rows.count, *node.shape), model.dtype)
    for shared in Pass(engine, [node], rows, [result] * node.per_row)(
        model.parameters.inputs(theta)
    ):
        result[...] = shared
    return result


def predict(result: Result, data: Any, threads: int | None = None) -> np.ndarray:
    if is_dask(data):
        return lazily(
            partial(predict, result, threads=1), data, result.model.output_shape, result.model.dtype
        )
    return _by_row(result.model, result.solution.theta, data, threads=threads)


def _classes(model: Model) -> tuple:
    if model.classes is None:
        raise TypeError(f"The {model.loss} loss has no classes; use predict.")
    return model.classes


def probability(result: Result, data: Any) -> np.ndarray:
    _classes(result.model)
    if is_dask(data):
        return lazily(
            partial(probability, result), data, result.model.output_shape, result.model.dtype
        )
    return result.model.loss.probability(predict(result, data))


def classify(result: Result, data: Any) -> np.ndarray:
    model, labels = result.model, np.array(_classes(result.model))
    if is_dask(data):
        return lazily(
            partial(classify, result),
            data,
            () if model.loss.target == "classes" else model.output_shape,
            labels.dtype,
        )
    scores = predict(result, data)
    if model.loss.target == "classes":
        chosen, unknown = labels[scores.argmax(-1)], np.isnan(scores).any(-1)
    else:
        threshold = 0.5 if model.loss.name == "bernoulli" else 0
        chosen, unknown = labels[(scores > threshold).astype(np.intp)], np.isnan(scores)
    return np.where(unknown, np.array(None), chosen) if unknown.any() else chosen


def interval(result: Result, data: Any, level: float, kind: str, sigma: Any = None) -> Interval:
    """By the delta method, on the scale of the model's output."""
    quantile = critical_value(level, result.uncertainty.t_degrees)
    if kind not in ("confidence", "prediction"):
        raise ValueError(f'kind must be "confidence" or "prediction", not {kind!r}.')
    model, uncertainty = result.model, result.uncertainty
    if uncertainty.why_none:
        raise ValueError(f"This fit has no intervals: {uncertainty.why_none}.")
    if is_dask(data):
        if np.ndim(sigma):
            raise TypeError("For a Dask collection, sigma must be one number.")
        both = lazily(
            lambda part: np.stack(interval(result, part, level, kind, sigma), -1),
            data,
            (*model.output_shape, 2),
            model.dtype,
        )
        return Interval(both[..., 0], both[..., 1])

    def centre_and_variance(node: Node) -> Node:
        slopes = Traced(
            build.flattened(jacobian(node, model.parameters.variables), len(node.shape))
        )
        variance = _squared_length(slopes, uncertainty.factor)
        unseen, whole = (
            _squared_length(slopes, uncertainty.unseen),
            ((slopes / uncertainty.scale) ** 2).sum(-1),
        )
        return stack([Traced(node), np.where(unseen > 1e-10 * whole, np.inf, variance)], -1).node

    centre, variance = np.moveaxis(
        _by_row(model, result.solution.theta, data, centre_and_variance), -1, 0
    )
    if not uncertainty.kind or (
        uncertainty.degrees_of_freedom <= 0 and uncertainty.kind == "residuals"
    ):
        variance = variance + np.inf
    if kind == "prediction":
        variance = variance + _noise_variance(result, centre, sigma)
    reach = quantile * np.sqrt(variance)
    return Interval(centre - reach, centre + reach)


def _squared_length(slopes: Traced, directions: np.ndarray) -> Any:
    return ((slopes @ directions) ** 2).sum(-1) if directions.size else 0 * slopes.sum(-1)


def _noise_variance(result: Result, centre: np.ndarray, sigma: Any) -> Any:
    """Of one new observation about the curve."""
    loss = result.model.loss
    if sigma is not None:
        return np.square(sigma)
    if isinstance(loss, Squared):
        if result.precision is not None:  # A typical error bar.
            return result.counted / result.precision
        return result.uncertainty.residual_variance
    if isinstance(loss, Poisson):
        return centre
    hint = " Its model gives the logarithm of the rate." * isinstance(loss, LogPoisson)
    raise ValueError(
        f"The {loss} loss does not say how far new observations scatter.{hint} Give their sigma, "
        "or ask for a confidence interval."
    )
