"""Checks at a solution that the graphs which were fitted give what the user's functions do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from downslope.data.rows import Rows, is_sparse
from downslope.problem.agreement import require_repeatable
from downslope.problem.calls import SmallFunction
from downslope.problem.losses import is_own_loss, row_loss
from downslope.problem.model import Model
from downslope.problem.models.snapshots import Trace
from downslope.problem.objective import Objective
from downslope.problem.partitions import Partitions
from downslope.problem.row_loss import row_graph
from downslope.problem.rows.reading import TARGET, row_weight
from downslope.problem.tracing.ode.checking import checked_near, solutions_in
from downslope.problem.tracing.prediction import (
    DISAGREES,
    agrees,
    checked_rows,
    has_changed,
    values_by_row,
)
from downslope.problem.tracing.untraced import Gradient, opaque_node

MAX_CALLED_ROWS = 4000


def corrected(
    objective: Objective, theta: np.ndarray, loss: float, gradient: Gradient = "auto"
) -> Objective | None:
    """Return an objective that calls a function whose graph is wrong at `theta`, if there is one.

    A function that has changed since it was traced says nothing about its graph, which stands.
    """
    return (
        _with_model_called(objective, theta, loss, gradient)
        or _with_loss_called(objective, theta)
        or _with_penalty_called(objective, theta)
    )


def _sample(objective: Objective) -> Rows:
    """Return the rows that were checked at the start: the user's arrays may have changed."""
    model = objective.model
    if isinstance(model.snapshot, Trace) and model.snapshot.sample is not None:
        return model.snapshot.sample
    return objective.rows if model.mixes_rows else checked_rows(objective.rows)


def has_mean_loss(call: Callable[[], np.ndarray], model: Model, rows: Rows, loss: float) -> bool:
    """Return whether a call of the function gives the solver's loss: the quickest of checks."""
    y = rows.columns[TARGET]
    try:
        losses, weights = model.loss(call(), y), row_weight(rows.columns)
        if isinstance(weights, np.ndarray):
            losses = (losses.T * (weights * (rows.count / weights.sum()))).T
        return (
            losses.shape == y.shape
            and abs(np.add.reduce(losses, None) / rows.count - loss) <= 1e-11 * loss
        )
    except Exception:
        return False


def _has_the_same_loss(objective: Objective, theta: np.ndarray, loss: float) -> bool:
    model, graph, rows = objective.model, objective.graph, objective.rows
    is_plain = graph.loss.of_residual and not objective.penalty.given
    if not (is_plain and rows.count <= MAX_CALLED_ROWS and rows.is_local):
        return False
    if any(map(is_sparse, rows.columns.values())):  # SciPy trusts indices that may have changed.
        return False
    with np.errstate(all="ignore"):
        call = partial(model.call, rows.columns, model.parameters.arguments(theta))
        return has_mean_loss(call, model, rows, loss)


def _with_model_called(
    objective: Objective, theta: np.ndarray, loss: float, gradient: Gradient
) -> Objective | None:
    model, rows = objective.model, objective.rows
    if not isinstance(model.snapshot, Trace):
        return None
    node = model.snapshot.node

    def check() -> bool:
        return agrees(model, node, _sample(objective), theta)

    if node.is_heavy and solutions_in(node):  # One call of SciPy's solver outlasts the whole fit.
        is_right = checked_near(node, theta, check)
    else:
        is_right = _has_the_same_loss(objective, theta, loss) or check()
    if is_right or has_changed(model):
        return None
    called = replace(model, untraced=DISAGREES, snapshot=None)
    prediction = opaque_node(called, rows, gradient, model.output_shape)
    if called.mixes_rows and isinstance(rows, Partitions):
        raise ValueError(
            "At the solution the model needs all its rows at once, so it cannot be fitted on Dask "
            "partitions."
        )
    return replace(
        objective,
        model=called,
        graph=row_graph(called, prediction, rows),
        engine=replace(objective.engine, whole=called.mixes_rows),
        traced=None,
        passes={},
    )


def _with_loss_called(objective: Objective, theta: np.ndarray) -> Objective | None:
    graph = objective.graph
    if not is_own_loss(graph.loss):
        return None
    loss = SmallFunction(partial(row_loss, graph.loss), [graph.prediction, graph.target])
    sample = _sample(objective)
    values = [values_by_row(objective.model, node, sample, theta) for node in loss.inputs]
    values = [x if node.per_row else x[0] for x, node in zip(values, loss.inputs, strict=True)]
    if loss.agrees(values):
        return None
    require_repeatable(lambda: loss(*values), "The loss function")
    if loss.traced_node() is not graph.unweighted:
        return None
    return replace(objective, graph=replace(graph, unweighted=loss.calling_node()), passes={})


def _with_penalty_called(objective: Objective, theta: np.ndarray) -> Objective | None:
    penalty = objective.penalty
    for position, (function, node) in enumerate(penalty.terms):
        values = penalty.evaluate(function.inputs, theta)
        now = SmallFunction(function.function, function.inputs)
        if now.agrees(values):
            continue
        require_repeatable(partial(now, *values), "The penalty function")
        if now.traced_node() is node:
            return replace(objective, penalty=penalty.with_term_called(position), passes={})
    return None
