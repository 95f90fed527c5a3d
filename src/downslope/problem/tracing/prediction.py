"""The model's prediction as a node: traced if it can be, and otherwise called as it is."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from downslope.data.columns import LARGEST_EXACT
from downslope.data.rows import Rows, is_sparse, scattered_positions
from downslope.data.scratch import allocate
from downslope.graph import build
from downslope.graph.complex_numbers import Complex
from downslope.graph.errors import MixesRowsError, NumberIndexedError, UntraceableError
from downslope.graph.jumps import with_exact_jumps
from downslope.graph.nodes import Node, Shape, ancestry, column, dependents
from downslope.graph.numpy_engine import NumPyFold
from downslope.graph.programs import Fold
from downslope.graph.rewrite import substitute
from downslope.graph.sparse_rows import SparseRows
from downslope.graph.summaries import summaries_in
from downslope.graph.tracer import Traced, lift
from downslope.problem.agreement import same_but_for_rounding
from downslope.problem.calls import why_untraced
from downslope.problem.model import Model
from downslope.problem.models.snapshots import InputKind, RecordedCall, Trace
from downslope.problem.models.solver_limit import SolverLimitError, solvers_limited
from downslope.problem.models.whole_numbers import FLOAT32_LIMIT, TracedWhole, exceeds
from downslope.problem.rows.reading import require
from downslope.problem.tracing.constants import generalised
from downslope.problem.tracing.fingerprints import code_of, fingerprint
from downslope.problem.tracing.mixing import HAS_ALL_ROWS, as_column, mixes_rows
from downslope.problem.tracing.ode.checking import agrees_with_scipy, solutions_in
from downslope.problem.tracing.summaries import with_summaries
from downslope.problem.tracing.untraced import (
    Gradient,
    calling_node,
    has_guesses,
    opaque_node,
    repeats,
    trial_points,
)
lazy from downslope.problem.models.text import TextError, TracedText

_MIN_CHECKED_ROWS, _MAX_CHECKED_ROWS, _MAX_CHECKED_CELLS = 16, 128, 1 << 16
DISAGREES = "its traced values differ from those that it returns"


def checked_rows(rows: Rows, whole: bool = False) -> Rows:
    """Copy the rows on which graphs are compared with functions: fewer, if they are wide."""
    width = sum(math.prod(column.shape[1:]) for column in rows.columns.values())
    count = min(max(_MAX_CHECKED_CELLS // max(width, 1), _MIN_CHECKED_ROWS), _MAX_CHECKED_ROWS)
    count = rows.count if whole and rows.is_local else count
    if type(rows) is Rows and rows.count > count:
        positions = scattered_positions(rows.count, count)
        positions[[0, -1]] = 0, rows.count - 1  # The edge of a model's domain is often at an end.
        return rows.take(positions)
    sample = rows.scattered(count)
    return Rows({name: column.copy() for name, column in sample.columns.items()}, sample.count)


def input_kinds(model: Model, rows: Rows) -> dict[str, InputKind]:
    kinds: dict[str, InputKind] = {}
    for name in model.shapes:
        values = rows.columns[name]
        if is_sparse(values):
            kinds[name] = "sparse"
        elif values.dtype == bool and model.takes_booleans:
            kinds[name] = "bool"
        elif values.dtype.kind not in "iu":
            kinds[name] = "float"
        elif name in model.levels or values.ndim > 1:
            kinds[name] = "index"
        else:
            sample = rows.scattered(_MIN_CHECKED_ROWS).columns[name]
            kinds[name] = "large" if exceeds(sample, FLOAT32_LIMIT) else "index"
    return kinds


def _input_node(model: Model, name: str, kind: InputKind) -> Node:
    return column(name, model.shapes[name], "float" if kind in ("float", "bool") else "index")


def trace(model: Model, kinds: Mapping[str, InputKind]) -> Node:
    """Return the model's graph. Raises whatever the function does, if it cannot be traced.

    Fixed parameters are run-time inputs, so that other values need no other machine code, unless
    the function needs them as numbers, as for the length of a loop.
    """
    layout = model.parameters
    if not layout.fixed_variables:
        return _trace(model, kinds, {})
    with suppress(Exception):
        node = _trace(model, kinds, {x: Traced(v) for x, v in layout.fixed_variables.items()})
        if not _indexes_with(node, layout.fixed_variables.values()):
            return node
    return _trace(model, kinds, layout.arguments(layout.start))


def _indexes_with(root: Node, sources: Iterable[Node]) -> bool:
    """Return whether an index depends on these nodes. Its range could then not be checked."""
    return any(x.type == "index" for x in dependents(ancestry([root]), sources))


def _trace(model: Model, kinds: Mapping[str, InputKind], fixed: Mapping[str, Any]) -> Node:
    inputs: dict[str, Any] = {}
    for name, kind in kinds.items():
        node = _input_node(model, name, kind)
        if kind == "sparse":
            inputs[name] = SparseRows(name, node.shape[0])
        elif name in model.levels:
            title = model.definition.sources[name].column
            inputs[name] = TracedText(node, title, model.levels[name])
        elif kind == "bool":
            inputs[name] = Traced(node, 0).astype(bool)
        else:
            inputs[name] = (TracedWhole if kind == "large" else Traced)(node, 0)
    layout = model.parameters
    params = dict(fixed) | {
        x.name: Traced(node) for x, node in zip(layout.moving, layout.variables, strict=True)
    }
    if layout.ties:
        params |= {name: Traced(node) for name, node in layout.ties.nodes.items()}
    with HAS_ALL_ROWS.set(True):
        output = model.definition(inputs, params)
    result = lift(np.stack(Complex.of(output).parts, -1) if model.is_complex else output)
    if model.levels and isinstance(result, TracedText):
        raise TextError(f"The model returns the column {result.name!r}, which holds categories.")
    if result.row_axis is None and result.node.per_row:
        raise MixesRowsError()
    if result.row_axis is None and result.ndim == 1 and solutions_in(result.node):
        result = as_column(result, next(iter(inputs.values())))  # Its times are its own.
    if result.row_axis is None:
        has_rows_first = not model.shapes or result.node.size == 1  # One value for all rows.
    else:
        has_rows_first = math.prod(result.shape[: result.row_axis]) == 1
    if not has_rows_first:
        raise UntraceableError("its result does not have the rows first")
    return with_exact_jumps((build.convert(result.node, "float"),), layout.variables)


_verified: WeakKeyDictionary[Node, tuple[Any, frozenset[str]]] = WeakKeyDictionary()


def prediction_node(model: Model, rows: Rows, gradient: Gradient) -> Node:
    """Return the model's graph if it can be traced, or else a node that calls it.

    Also notes on the model how it must be called, and whether it mixes rows.
    """
    kinds = input_kinds(model, rows)
    try:
        node = trace(model, kinds)
        _check_summaries(node, kinds, rows)
    except NumberIndexedError, TextError:
        raise
    except Exception as error:  # Its real errors come out when it is called with arrays.
        model.untraced, model.mixes_rows = why_untraced(error), isinstance(error, MixesRowsError)
    else:
        check_indices(node, model, rows)
        if model.levels:
            model.indexed_by = _indexed_by(node, model)
        function = getattr(model.definition, "function", None)
        code = code_of(function)
        model.mixes_rows = node.is_heavy and mixes_rows(node)
        checked = checked_rows(rows, model.mixes_rows) if function or model.mixes_rows else None
        if _verified.get(node, [None])[0] is code:
            model.unconverted = _verified[node][1]
        else:
            model.unconverted = _index_columns(node)
            sample = checked or rows.scattered(_MIN_CHECKED_ROWS)
            trials = itertools.islice(trial_points(model), 2)
            with solvers_limited(has_guesses(model) and bool(solutions_in(node))):
                is_faithful = all(agrees(model, node, sample, theta) for theta in trials)
            if is_faithful:
                _verified[node] = code, model.unconverted
            else:
                model.untraced = DISAGREES
        if model.untraced is None:
            fitted, constants = generalised(node, code)
            if function is not None:
                model.snapshot = Trace(node, kinds, checked, fingerprint(function), fitted)
            model.summaries = summaries_in((node,))
            model.mixes_rows |= any(each.per_row for each in model.summaries)
            if gradient == "auto":
                model.parameters = model.parameters.with_constants(constants)
                return fitted
    with solvers_limited(has_guesses(model)):
        return opaque_node(model, rows, gradient)


def prediction_as_fitted(model: Model, earlier: Model, rows: Rows) -> Node:
    """Stand in for `prediction_node`, where the function has changed since an earlier fit."""
    node = _kept_node(earlier, input_kinds(model, rows))
    check_indices(node, model, rows)
    model.snapshot, model.unconverted = earlier.snapshot, earlier.unconverted
    model.summaries, model.mixes_rows = summaries_in((node,)), earlier.mixes_rows
    return node


def _check_summaries(root: Node, kinds: Mapping[str, InputKind], rows: Rows) -> None:
    """Refuse functions of all the rows where they would be rounded, or an index unchecked."""
    summaries = summaries_in((root,))
    if not summaries:
        return
    if _indexes_with(root, summaries):
        raise MixesRowsError("it computes an index from all the rows")
    large = [name for name, kind in kinds.items() if kind == "large"]
    sample = rows.scattered(_MIN_CHECKED_ROWS)
    if any(exceeds(sample.columns[name], LARGEST_EXACT) for name in large):
        raise MixesRowsError("it combines whole numbers that are too large for a float")


def take_snapshot(model: Model) -> None:
    """Keep the graph of a loaded model's function, if it had one when it was fitted."""
    if model.untraced is None:
        kinds: dict[str, InputKind] = dict.fromkeys(model.shapes, "large")
        with suppress(Exception):  # It may take only sparse rows.
            model.snapshot = Trace(trace(model, kinds), kinds)


def has_changed(model: Model) -> bool:
    """Return whether the user's function is no longer the one that was fitted."""
    match model.snapshot:
        case Trace(node, kinds, _, kept):
            if kept and kept == fingerprint(getattr(model.definition, "function", None)):
                return False
            try:
                return trace(model, kinds) is not node
            except Exception:
                return True
        case RecordedCall() as call:
            return not repeats(model, call)
    return False


def retraced(model: Model) -> Model | None:
    """Return a traced model with its function's present constants, or None if more has changed."""
    kept = model.snapshot
    assert isinstance(kept, Trace)
    try:
        node = trace(model, kept.kinds)
    except Exception:
        return None
    if node is kept.node:
        return model
    fitted, constants = generalised(node, code_of(getattr(model.definition, "function", None)))
    if fitted is not kept.fitted:
        return None
    current = copy.copy(model)
    current.parameters = model.parameters.with_constants(constants)
    current.snapshot = Trace(node, kept.kinds, fitted=fitted)
    return current


def output_node(model: Model, rows: Rows) -> Node:
    """Return the node of a model as it was fitted, for new rows."""
    if has_changed(model):
        node = _kept_node(model, input_kinds(model, rows))
    elif model.untraced is not None:
        return calling_node(model, rows, "finite")
    else:
        node = trace(model, input_kinds(model, rows))
    check_indices(node, model, rows)
    return shaped(node, model.output_shape)


def _kept_node(model: Model, kinds: Mapping[str, InputKind]) -> Node:
    """Return the graph that was fitted, on inputs of these kinds."""
    kept = model.snapshot
    if not isinstance(kept, Trace):
        why = f"It has no graph that the fit could keep ({model.untraced})"
    elif any((kind == "sparse") != (kept.kinds[name] == "sparse") for name, kind in kinds.items()):
        why = "The fit can predict without it only on rows that are sparse where its own were"
    else:
        inputs = {
            _input_node(model, name, kept.kinds[name]): _input_node(model, name, kind)
            for name, kind in kinds.items()
        }
        return build.convert(substitute([kept.node], inputs)[0], "float")
    raise ValueError(
        f"The function {model.definition.description} has changed since it was fitted: a global or "
        f"enclosing variable that it uses has another value. {why}. Restore that value, or bind it "
        "as a default argument, as in `lambda x, a, T=T: ...`, and fit again."
    )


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
    """Return the indices that come from the data alone."""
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


def has_indices(root: Node) -> bool:
    return bool(_index_nodes(root))


def _index_columns(root: Node) -> frozenset[str]:
    """Return the columns that NumPy needs as whole numbers, to index with."""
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


def values_by_row(model: Model, node: Node, rows: Rows, theta: np.ndarray) -> np.ndarray:
    """Return a node's value for each of a few rows, by the NumPy engine."""
    rows, summaries = with_summaries(summaries_in((node,)), rows)
    values = np.empty((rows.count, *node.shape))
    fold = NumPyFold(Fold((node,)), rows.columns, [values] if node.per_row else [], whole=True)
    for shared in fold(model.parameters.inputs(theta) | summaries, np.array([[0, rows.count]])):
        values[...] = shared
    return values


def agrees(model: Model, node: Node, sample: Rows, theta: np.ndarray) -> bool:
    """Return whether a graph gives what the model's function returns, on some rows at `theta`."""
    has_ode = node.is_heavy and solutions_in(node)
    try:
        traced = values_by_row(model, node, sample, theta)
        if has_ode and np.isnan(traced).all():  # It blew up, and SciPy's values mean nothing.
            return True
        direct = model.call(sample.columns, model.parameters.arguments(theta))
        fits = direct.size == traced.size
        direct = direct.reshape(traced.shape) if fits else np.broadcast_to(direct, traced.shape)
        if has_ode:
            values = partial(values_by_row, model, rows=sample, theta=theta)
            return agrees_with_scipy(node, values, traced, direct)
    except SolverLimitError:  # The check at the solution will tell.
        return True
    except Exception:
        return False
    if same_but_for_rounding(traced, direct):
        return True
    # Where large terms cancel, rounding moves the result as far as the parameters' last digits do.
    nudged = theta * (1 + 1e-13 * np.cos(np.arange(1, len(theta) + 1) ** 2))
    with np.errstate(all="ignore"):
        noise = np.abs(values_by_row(model, node, sample, nudged) - traced)
    return same_but_for_rounding(traced, direct, np.where(np.isfinite(noise), noise, 0))
