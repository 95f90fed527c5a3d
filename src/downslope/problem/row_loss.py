"""Joins a model's prediction to its loss and weight: one row's part in the objective."""

from dataclasses import replace
from functools import partial

import numpy as np

from downslope.data.rows import Rows
from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import ONE, ZERO, Node, column
from downslope.graph.tracer import Traced
from downslope.problem.calls import trace_or_call
from downslope.problem.effective_residuals import effective_prediction
from downslope.problem.losses import (
    Bernoulli,
    Family,
    Logit,
    LogLink,
    LogPoisson,
    Loss,
    OwnLoss,
    Poisson,
    row_loss,
)
from downslope.problem.model import Model
from downslope.problem.objective import MEAN_WEIGHT, RowGraph
from downslope.problem.rows.error_bars import CELL_WEIGHTS
from downslope.problem.rows.reading import (
    SIGMA,
    TARGET,
    WEIGHTS,
    row_weight,
)


def row_graph(model: Model, prediction: Node, rows: Rows) -> RowGraph:
    """Return the graph to minimise, in which correlated errors and those of the inputs count."""
    return plain_row_graph(model, effective_prediction(model, prediction, rows), rows)


def plain_row_graph(model: Model, prediction: Node, rows: Rows) -> RowGraph:
    loss, y = model.loss.for_graph(), rows.columns.get(TARGET)
    target = ZERO if y is None else column(TARGET, y.shape[1:])
    weighing = tuple(key for key in (WEIGHTS, SIGMA) if key in rows.columns)
    if isinstance(loss, OwnLoss):
        _check_own_loss(model, rows)
        return _traced_loss(prediction, model.parameters.variables, target, weighing, loss)
    graph = _remembered(prediction, model.parameters.variables, target, weighing, loss)
    return _with_cell_weights(graph) if CELL_WEIGHTS in rows.columns else graph


def _with_cell_weights(graph: RowGraph) -> RowGraph:
    graph = replace(graph, cell_weights=column(CELL_WEIGHTS, graph.target.shape))
    losses = graph.loss(Traced(graph.prediction, 0), Traced(graph.target, 0))
    return replace(graph, unweighted=Traced(graph.by_cell(losses.node)).sum().node)


def _check_own_loss(model: Model, rows: Rows) -> None:
    y = np.array(rows.scattered(7).columns[TARGET], float)
    with np.errstate(all="ignore"):
        shape = np.shape(model.loss(np.full((len(y), *model.output_shape), 0.5), y))
    if shape[:1] != (len(y),):
        raise ValueError(
            f"The loss function must return a loss for each row, but for {len(y)} rows it returned "
            f"shape {shape}. Leave out the sum or mean."
        )


def _traced_loss(
    prediction: Node,
    variables: tuple[Node, ...],
    target: Node,
    weighing: tuple[str, ...],
    loss: Loss,
) -> RowGraph:
    score = _score_inside(prediction) if isinstance(loss, Bernoulli) else None
    if score is not None:  # Through the probability, extreme scores would round to 0 or 1.
        prediction, loss = score, Logit()
    if isinstance(loss, Family | Poisson) and (logarithms := _arguments(prediction, "exp")):
        prediction = logarithms[0]
        loss = LogLink(loss) if isinstance(loss, Family) else LogPoisson()
    if not prediction.per_row:  # Gives it rows, so that every loss sees what it expects.
        rows = build.reduce(build.apply("multiply", target, ZERO), "sum", range(len(target.shape)))
        prediction = build.apply("add", prediction, rows)

    weight = ONE
    if weighing:
        weight = (
            row_weight({key: Traced(column(key)) for key in weighing}) / Traced(MEAN_WEIGHT)
        ).node
    if loss.run_time_inputs:  # It holds variables of the graph, so cannot be checked on arrays.
        unweighted = row_loss(loss, Traced(prediction)[None], Traced(target)[None])[0].node
    else:
        unweighted = trace_or_call(partial(row_loss, loss), [prediction, target])
    return RowGraph(variables, prediction, target, weight, loss, unweighted)


_remembered = graph_cache(_traced_loss)  # Not for a loss of the user's, whose closure may change.


def _arguments(node: Node, name: str) -> tuple[Node, ...]:
    return node.inputs if node.kind == "map" and node.detail == name else ()


def _score_inside(probability: Node) -> Node | None:
    """Return the z of `expit(z)`, or of `1 / (1 + exp(-z))`."""
    match _arguments(probability, "divide"):
        case (top, bottom) if top is ONE and ONE in _arguments(bottom, "add"):
            powers = [x for term in bottom.inputs for x in _arguments(term, "exp")]
            return build.apply("negative", powers[0]) if powers else None
    return next(iter(_arguments(probability, "expit")), None)
