"""A fitted model's output on new rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from downslope.data.rows import Rows
from downslope.data.scratch import allocate
from downslope.graph import build
from downslope.graph.gradient import jacobian
from downslope.graph.nodes import Node, Shape
from downslope.graph.summaries import summaries_in
from downslope.graph.tracer import Traced, lift
from downslope.problem.engines import Engine, Pass
from downslope.problem.model import Model
from downslope.problem.models.snapshots import Trace
from downslope.problem.names import unknown
from downslope.problem.objective import updated
from downslope.problem.partitions import is_dask, lazily
from downslope.problem.tracing.ode.checking import solutions_in
from downslope.problem.tracing.prediction import has_changed, output_node
from downslope.problem.tracing.summaries import with_summaries
from downslope.results.result import Result
lazy from downslope.methods.kmeans.model import NearestCentre
lazy from downslope.problem.unseen import Unseen, read_new_rows, treating_unseen
lazy from downslope.results.clusters import nearest_centres

_MAX_CELLS_CALLED = 1 << 19  # On more, compiling the model repays its time.

Scale = Literal["model", "response"]


def allowing(result: Result, unseen: Unseen) -> Result:
    """Return a result whose predictions treat levels that it has not seen as `unseen` says."""
    model = treating_unseen(result.model, unseen)
    return result if model is result.model else updated(result, model=model)


def is_response(scale: Scale) -> bool:
    if scale not in get_args(Scale):
        raise unknown(scale, "scale", "a scale of predictions", get_args(Scale))
    return scale == "response"


def by_row(
    model: Model,
    theta: np.ndarray,
    data: object,
    build_node: Callable[[Node], Node] | None = None,
    threads: int | None = None,
) -> np.ndarray:
    """Return the model's output, or a function of its node.

    A row with a missing value gives NaN.
    """
    if not isinstance(data, str) and np.isscalar(data):
        return by_row(model, theta, [data], build_node, threads)[0]
    model, rows, missing = read_new_rows(model, data)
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
    rows, summaries = with_summaries(summaries_in((node,)), rows)
    result = allocate((rows.count, *node.shape), model.dtype)
    over_rows = Pass(engine, [node], rows, [result] if node.per_row else [])
    for shared in over_rows(model.parameters.inputs(theta) | summaries):
        result[...] = shared
    return result


def by_partition(
    model: Model, function: Callable[[Any], np.ndarray], data: Any, shape: Shape, dtype: DTypeLike
) -> Any:
    """Apply a function to each Dask partition, or to them all if the model needs all its rows."""
    if model.needs_all_rows:
        data = data.rechunk(-1) if hasattr(data, "chunks") else data.repartition(npartitions=1)
    return lazily(function, data, shape, dtype)


def predict(result: Result, data: object, threads: int | None = None) -> np.ndarray:
    if is_dask(data):
        model, of_part = result.model, partial(predict, result, threads=1)
        return by_partition(model, of_part, data, model.output_shape, model.dtype)
    blanked = partial(_blank_where_undetermined, result) if lacks_levels(result) else None
    return by_row(result.model, result.solution.theta, data, blanked, threads)


def lacks_levels(result: Result) -> bool:
    """Return whether the fitted rows lacked a level, or a pair of levels, that the model has."""
    information = result.solution.information
    if not result.model.levels or information is None or information.inverse_root is not None:
        return False
    if information.grouped:
        return bool((information.is_unused & ~information.is_active).any())
    if result.uncertainty.lacks_spare_rows or not result.uncertainty.undetermined.any():
        return False
    # Without its reference level, a category's coefficients and the intercept are undetermined.
    names = np.array(result.model.entry_names())[result.uncertainty.undetermined]
    return all("[" in name or name == "intercept" for name in names)


def _blank_where_undetermined(result: Result, node: Node) -> Node:
    """Return the output, with NaN where other values would have fitted as well."""
    information, variables = result.solution.information, result.model.parameters.variables
    assert information is not None
    slopes = Traced(build.flattened(jacobian(node, variables), len(node.shape)))
    if information.grouped:
        is_open = abs(slopes) @ (information.is_unused & ~information.is_active) > 0
    else:
        is_open = result.uncertainty.reaches_null_space(slopes)
    return lift(np.where(is_open, np.nan, Traced(node))).node


def response(result: Result, data: object) -> np.ndarray:
    """Return the mean of y, which for classes is a probability."""
    if result.model.classes is not None:
        return probability(result, data)
    return result.model.loss.mean(predict(result, data))


def mean_of(model: Model, output: np.ndarray) -> np.ndarray:
    """Return a model's output on the scale of y."""
    return model.loss.mean(output) if model.classes is None else model.loss.probability(output)


def _classes(model: Model) -> tuple:
    if model.classes is None:
        raise TypeError(f"The {model.loss} loss has no classes; use predict.")
    return model.classes


def probability(result: Result, data: object) -> np.ndarray:
    _classes(result.model)
    if is_dask(data):
        model, of_part = result.model, partial(probability, result)
        return by_partition(model, of_part, data, model.output_shape, model.dtype)
    return result.model.loss.probability(predict(result, data))


def classify(result: Result, data: object) -> np.ndarray:
    if isinstance(result.model.definition, NearestCentre):
        return nearest_centres(result, data)
    model, labels = result.model, np.array(_classes(result.model))
    if is_dask(data):
        shape = () if model.loss.target == "classes" else model.output_shape
        return by_partition(model, partial(classify, result), data, shape, labels.dtype)
    scores = predict(result, data)
    if model.loss.target == "classes":
        chosen, unknown = labels[scores.argmax(-1)], np.isnan(scores).any(-1)
    else:
        threshold = model.loss.class_boundary
        chosen, unknown = labels[(scores > threshold).astype(np.intp)], np.isnan(scores)
    return np.where(unknown, np.array(None), chosen) if unknown.any() else chosen
