"""The model's prediction as a node: traced if it can be, and otherwise called as it is."""

import itertools
import math
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from downslope.data.rows import Rows, is_sparse
from downslope.data.scratch import allocate
from downslope.graph import build
from downslope.graph.nodes import Node, Shape, ancestry, dependents
from downslope.graph.numpy_engine import NumPyFold
from downslope.graph.programs import Fold
from downslope.graph.tracer import (
    MixesRowsError,
    NumberIndexedError,
    SparseRows,
    Traced,
    UntraceableError,
    lift,
)
from downslope.problem.calls import why_untraced
from downslope.problem.model import Model
from downslope.problem.reading import require
from downslope.problem.text import TextError, TracedText
from downslope.problem.untraced import (
    calling_node,
    input_node,
    opaque_node,
    same_values,
    trial_points,
)

_CHECKED_ROWS = 16


def trace(model: Model, rows: Rows) -> Node:
    """Raises whatever the function does, if it cannot be traced."""
    inputs: dict[str, Any] = {}
    for name in model.shapes:
        values = rows.columns[name]
        if is_sparse(values):
            inputs[name] = SparseRows(name, values.shape[1])
        elif name in model.levels:
            title = model.definition.sources[name].column
            inputs[name] = TracedText(input_node(name, values), title, model.levels[name])
        else:
            inputs[name] = Traced(input_node(name, values), 0)
    layout = model.parameters
    params = layout.arguments(layout.start) if layout.fixed else {}
    params |= {
        x.name: Traced(node) for x, node in zip(layout.moving, layout.variables, strict=True)
    }
    result = lift(model.definition(inputs, params))
    if isinstance(result, TracedText):
        raise TextError(f"The model returns the column {result.name!r}, which holds categories.")
    if result.row_axis is None:
        has_rows_first = not model.shapes or result.node.size == 1  # One value for all rows.
    else:
        has_rows_first = math.prod(result.shape[: result.row_axis]) == 1
    if not has_rows_first:
        raise UntraceableError("its result does not have the rows first")
    return build.convert(result.node, "float")


_verified: WeakKeyDictionary[Node, tuple[Any, frozenset[str]]] = WeakKeyDictionary()


def prediction_node(model: Model, rows: Rows, gradient: Any) -> Node:
    """Also notes on the model how it must be called, and whether it mixes rows."""
    try:
        node = trace(model, rows)
    except NumberIndexedError, TextError:
        raise
    except Exception as error:  # Its real errors come out when it is called with arrays.
        model.untraced, model.mixes_rows = why_untraced(error), isinstance(error, MixesRowsError)
    else:
        check_indices(node, model, rows)
        if model.levels:
            model.indexed_by = _indexed_by(node, model)
        function = getattr(model.definition, "function", None)
        code = getattr(function, "__code__", type(function))
        if _verified.get(node, [None])[0] is code:
            model.unconverted = _verified[node][1]
        else:
            model.unconverted = _index_columns(node)
            if _agrees(model, node, rows.scattered(_CHECKED_ROWS)):
                _verified[node] = code, model.unconverted
            else:
                model.untraced = "its traced values differ from those that it returns"
        if model.untraced is None and gradient == "auto":
            return node
    return opaque_node(model, rows, gradient)


def output_node(model: Model, rows: Rows) -> Node:
    """The node of a model that has been fitted, for new rows."""
    if model.untraced is not None:
        return calling_node(model, rows, "finite")
    node = trace(model, rows)
    check_indices(node, model, rows)
    return shaped(node, model.output_shape)


def shaped(prediction: Node, shape: Shape) -> Node:
    fits = prediction.size == math.prod(shape)
    return build.reshape(prediction, shape) if fits else build.broadcast(prediction, shape)


def _indexed_by(root: Node, model: Model) -> dict[str, str]:
    names = dict(zip(model.parameters.variables, model.parameters.moving, strict=True))
    return {
        names[node.inputs[0]].name: source.detail
        for node in ancestry([root])
        if node.kind == "view" and node.inputs[0] in names
        for source in ancestry(build.index_nodes(node.detail[:1]))
        if source.kind == "input" and source.per_row
    }


def _index_nodes(root: Node) -> list[Node]:
    """The indices that come from the data alone."""
    known = _indices.get(root)
    if known is None:
        order = ancestry([root])
        moving = dependents(order, [x for x in order if x.kind == "input" and not x.per_row])
        known = _indices[root] = [
            x
            for x in order
            if x.kind == "map" and x.detail == "index" and x.per_row and x not in moving
        ]
    return known


_indices: WeakKeyDictionary[Node, list[Node]] = WeakKeyDictionary()


def _index_columns(root: Node) -> frozenset[str]:
    """Those that NumPy needs as whole numbers, to index with."""
    return frozenset(
        node.detail
        for index in _index_nodes(root)
        for node in ancestry([index])
        if node.kind == "input" and (node.type == "index" or node is index.inputs[0])
    )


def check_indices(root: Node, model: Model, rows: Rows) -> None:
    for index in _index_nodes(root):
        position, extent = index.inputs[0], int(index.inputs[1].value)
        name = position.detail if position.kind == "input" else None
        title = model.definition.sources[name].column if name else "An index in the model"
        if name not in model.levels:
            rows.each(partial(_check_range, position, extent, title))
        elif len(model.levels[name]) != extent:
            raise ValueError(
                f"{title!r} has {len(model.levels[name])} levels, but indexes an array of {extent}."
            )


def _check_range(position: Node, extent: int, title: str, rows: Rows) -> None:
    if position.kind == "input":
        values = rows.columns[position.detail]
    else:
        values = allocate((rows.count, *position.shape), np.float64)
        NumPyFold(Fold((position,)), rows.columns, [values])({}, np.array([[0, rows.count]]))

    def is_valid(x: np.ndarray) -> np.ndarray:
        inside = (x >= -extent) & (x < extent)
        return (inside & (x % 1 == 0)) | np.isnan(x) if x.dtype.kind == "f" else inside

    rule = f"{title} indexes an array of {extent:,}, so must be a whole number under {extent:,}"
    require(values, is_valid, rule, rows.locate)


def _agrees(model: Model, node: Node, sample: Rows) -> bool:
    traced = np.empty((sample.count, *node.shape))
    fold = NumPyFold(Fold((node,)), sample.columns, [traced] * node.per_row)
    for theta in itertools.islice(trial_points(model), 2):
        for shared in fold(model.parameters.inputs(theta), np.array([[0, sample.count]])):
            traced[...] = shared
        try:
            direct = model.call(sample.columns, model.parameters.arguments(theta))
            direct = (
                direct.reshape(traced.shape)
                if direct.size == traced.size
                else np.broadcast_to(direct, traced.shape)
            )
        except Exception:
            return False
        if not same_values(traced, direct, 1e-7):
            return False
    return True
