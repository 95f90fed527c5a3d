"""Computes a model's functions of the data alone, such as `x.max()`, on the rows of a call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from downslope.data.rows import Rows
from downslope.graph.nodes import Node, ancestry, column
from downslope.graph.numpy_engine import NumPyFold
from downslope.graph.programs import Fold
from downslope.graph.rewrite import substitute
from downslope.graph.summaries import DataOperand, summaries_in
from downslope.problem.model import Model

type Variables = dict[str, np.ndarray]


def with_summaries(summaries: Sequence[Node], rows: Rows) -> tuple[Rows, Variables]:
    """Return the values of these inputs: as more columns of the rows, and by name if shared."""
    if not summaries:
        return rows, {}
    columns, shared = dict[str, np.ndarray](), dict[str, np.ndarray]()
    for node in summaries:
        (columns if node.per_row else shared)[node.detail] = _value(node, rows)
    return replace(rows, columns={**rows.columns, **columns}) if columns else rows, shared


def inputs_for_spans(model: Model, rows: Rows, spans: np.ndarray) -> Variables:
    """Return the model's shared summaries of each (start, stop) span of the rows, spans first."""
    shared = [node for node in model.summaries if not node.per_row]
    if not shared:
        return {}
    parts = [
        Rows({name: rows.columns[name][start:stop] for name in model.shapes}, stop - start)
        for start, stop in spans.tolist()
    ]
    return {node.detail: np.array([_value(node, part) for part in parts]) for node in shared}


def values_of(node: Node, rows: Rows) -> np.ndarray:
    """Return the value of a node that depends on the data alone, with any rows first."""
    if type(rows) is Rows and node.kind == "input" and node.detail in rows.columns:
        return rows.columns[node.detail]
    rows, shared = with_summaries(summaries_in((node,)), rows)
    if not node.per_row:
        return NumPyFold(Fold((node,)), {}, [])(shared, np.array([[0, 0]]))[0]
    pieces = rows.each(partial(_by_row, node, shared))
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _by_row(node: Node, shared: Variables, rows: Rows) -> np.ndarray:
    if node.kind == "input":
        return rows.columns[node.detail]
    # A graph that was traced for whole numbers may be given floats.
    indices = [x for x in ancestry([node]) if x.kind == "input" and x.type == "index"]
    floats = [x for x in indices if rows.columns[x.detail].dtype.kind == "f"]
    (node,) = substitute([node], {x: column(x.detail, x.shape) for x in floats})
    values = np.empty((rows.count, *node.shape))
    NumPyFold(Fold((node,)), rows.columns, [values])(shared, np.array([[0, rows.count]]))
    return values


def _array(rows: Rows, operand: DataOperand) -> np.ndarray:
    """Return an operand as the model's function would have it."""
    values = np.asarray(values_of(operand.node, rows), operand.dtype)
    if operand.row_axis is None:
        return values[()]
    if not operand.node.per_row:
        values = np.broadcast_to(values, (rows.count, *values.shape))
    return np.moveaxis(values, 0, operand.row_axis) if operand.row_axis else values


@np.errstate(all="ignore")
def _value(summary: Node, rows: Rows) -> np.ndarray:
    value = np.asarray(summary.detail.call.value(partial(_array, rows)), np.float64)
    return value.reshape((rows.count, *summary.shape) if summary.per_row else summary.shape)
