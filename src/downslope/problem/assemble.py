"""Builds an objective from what the user gave, and checks each part against the others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from downslope.data.rows import Rows
from downslope.data.tables import as_table
from downslope.graph import build
from downslope.graph.nodes import ONE, ZERO, Node, column
from downslope.graph.tracer import NumberIndexedError, Traced
from downslope.problem.calls import trace_or_call
from downslope.problem.definitions import (
    Definition,
    FormulaModel,
    FunctionModel,
    is_definition,
    names_in,
)
from downslope.problem.engines import Engine, can_compile
from downslope.problem.losses import Bernoulli, Logit, Loss, OwnLoss, Softmax, as_loss
from downslope.problem.model import Model
from downslope.problem.names import unknown
from downslope.problem.objective import MEAN_WEIGHT, Objective, RowGraph
from downslope.problem.parameters import Parameter, Parameters, as_numbers, by_name
from downslope.problem.penalties import Penalty
from downslope.problem.reading import (
    SIGMA,
    TARGET,
    WEIGHTS,
    Reading,
    read_for_fit,
    row_weight,
    settle_target,
    settle_weights,
)
from downslope.problem.tracing import prediction_node, shaped
from downslope.problem.untraced import Differences


@dataclass(frozen=True)
class Options:
    """The keywords of `ds.Problem`."""

    init: Mapping[str, Any] | None = None
    loss: Any = "squared"
    penalty: Any = None
    weights: Any = None
    sigma: Any = None
    bounds: Mapping[str, Any] | None = None
    fixed: Mapping[str, Any] | None = None
    missing: str = "raise"
    gradient: Any = "auto"
    dtype: Any = np.float64
    engine: str | None = None

    def __post_init__(self) -> None:
        choices: dict[str, tuple] = {
            "missing": ("raise", "drop"),
            "engine": (None, "native", "numpy"),
        }
        if not callable(self.gradient) and not isinstance(self.gradient, Differences):
            choices["gradient"] = ("auto", "finite")
        for option, known in choices.items():
            if getattr(self, option) not in known:
                raise unknown(getattr(self, option), option, "a choice", filter(None, known))
        if np.dtype(self.dtype).char not in "df":
            raise ValueError(f"dtype must be float64 or float32, not {np.dtype(self.dtype)}.")
        if self.engine == "native" and not can_compile():
            raise ValueError("engine='native' needs llvmlite, which is not installed.")


def assemble(
    model: Any, data: Any, y: Any, options: Options, earlier: Model | None = None
) -> Objective:
    """`earlier` is the model of a fit that these rows continue: its levels and classes hold."""
    loss = as_loss(options.loss)
    init, bounds, fixed = (by_name(getattr(options, x), x) for x in ("init", "bounds", "fixed"))
    given = {TARGET: y, WEIGHTS: options.weights, SIGMA: options.sigma}
    extras = {key: value for key, value in given.items() if value is not None}
    if SIGMA in extras and (loss.target != "numbers"):
        raise ValueError(f"sigma gives error bars on y, which the {loss} loss does not have.")
    taken = [value for value in extras.values() if isinstance(value, str)]
    table = as_table(data, names_in(model) + taken)
    definition = earlier.definition if earlier else _define(model, table, [*init, *fixed], taken)
    _check_target(definition, loss, y)
    for name in (*init, *fixed, *bounds):
        if name in definition.sources and not isinstance(definition, FormulaModel):
            raise ValueError(
                f"{name!r} is given a value or bounds, but it is data, not a parameter."
            )

    reading = read_for_fit(definition, data, table, loss, extras)
    before = reading.count()
    missing = reading.missing_rows(allowed=options.missing == "drop")
    if missing is not None:
        reading.drop(missing)
    if reading.count() == 0:
        raise ValueError("Every row has a missing value." if before else "The data has no rows.")
    classes = None
    if loss.target != "none":
        classes = settle_target(reading, loss, earlier.classes if earlier else None)
    weighing = settle_weights(reading)
    levels = reading.levels(earlier.levels if earlier else {})
    rows = reading.rows()

    declared = definition.parameters(
        levels, len(classes or ()) if isinstance(loss, Softmax) else None
    )
    declared = (
        list(earlier.parameters.declared)
        if earlier
        else [_shaped(x, [init, fixed]) for x in declared]
    )
    while True:
        layout = Parameters(declared, init, bounds, fixed)
        shapes = {name: rows.columns[name].shape[1:] for name in definition.sources}
        fitted = Model(
            definition, layout, loss, shapes, levels, classes, reading.titles.get(TARGET)
        )
        try:
            prediction = prediction_node(fitted, reading, rows, options.gradient)
            break
        except NumberIndexedError as error:
            declared = _one_for_each_level(fitted, rows, error)
    if not layout.declared:
        raise ValueError(
            "The model has no parameters. An argument with a default is a constant, unless init "
            "names it."
        )

    fitted.dtype = np.dtype(options.dtype).type
    rows = _match_output(fitted, prediction, reading, rows)
    graph = _row_graph(fitted, shaped(prediction, fitted.output_shape), rows)
    engine = Engine(options.engine != "numpy", fitted.dtype, fitted.mixes_rows)
    penalty = Penalty(options.penalty, layout)

    def for_other_data(data: Any, other_y: Any = y if isinstance(y, str) else None) -> Objective:
        by_column = {
            x: getattr(options, x) if isinstance(getattr(options, x), str) else None
            for x in ("weights", "sigma")
        }
        return assemble(model, data, other_y, replace(options, **by_column), fitted)

    dropped = before - rows.count
    return Objective(
        fitted, graph, penalty, rows, engine, *weighing, dropped, reading.locate, for_other_data
    )


def _define(model: Any, table: Any, named: list[str], taken: list[str]) -> Definition:
    if is_definition(model):
        return model
    if not isinstance(model, str):
        return FunctionModel(model, None if table is None else table.names, named)
    if table is None:
        raise TypeError("A formula needs named columns: a dict of arrays, a data frame or a file.")
    return FormulaModel(model, table, named, [table.match(name) or name for name in taken])


def _check_target(definition: Definition, loss: Loss, y: Any) -> None:
    in_formula = isinstance(definition, FormulaModel) and definition.formula.target is not None
    if in_formula and y is not None:
        raise TypeError("The formula names its own target, so leave y out.")
    if loss.target == "none" and y is not None:
        raise TypeError('With loss="model" the model gives each row\'s loss, so leave y out.')
    if loss.target != "none" and y is None and not in_formula:
        raise TypeError('Give y, as an array or a column name. Only loss="model" needs none.')


def _shaped(parameter: Parameter, given: list[Mapping[str, Any]]) -> Parameter:
    for values in given:
        is_given = not isinstance(values.get(parameter.name, 0.0), float)
        if is_given and parameter.role == "own" and not parameter.shape:
            shape = as_numbers(values[parameter.name], f"The value of {parameter.name!r}").shape
            parameter = replace(parameter, shape=shape) if shape else parameter
    return parameter


def _one_for_each_level(model: Model, rows: Rows, error: NumberIndexedError) -> list[Parameter]:
    """In `amplitude[sample]`, a parameter with no shape gets an entry for each sample."""
    layout, index = model.parameters, error.index
    indexed = dict(zip(layout.variables, layout.moving, strict=True)).get(error.number)
    if indexed is None or index.kind != "input" or not index.per_row:
        raise ValueError(
            "The model indexes a single number. Give that parameter an array in init."
        ) from error
    values = rows.columns[index.detail]
    count = (
        len(model.levels[index.detail]) if index.detail in model.levels else int(values.max()) + 1
    )
    if values.min() < 0 or count > 10 * rows.count + 10_000:
        raise ValueError(
            f"{index.detail!r} indexes {indexed.name!r}, so it must count from 0, but it runs from "
            f"{values.min():g} to {values.max():g}. As text or categories it can hold any labels."
        ) from None
    return [replace(x, shape=(count,)) if x is indexed else x for x in layout.declared]


def _match_output(model: Model, prediction: Node, reading: Reading, rows: Rows) -> Rows:
    """Settle the prediction's shape. A column vector and a flat array are the same thing."""
    y = rows.columns.get(TARGET)
    model.output_shape = prediction.shape
    if y is None or model.loss.target == "none":
        return rows
    wanted = y.shape[1:]
    if isinstance(model.loss, Softmax):
        wanted = (len(model.classes or ()),)
        if y.size != rows.count:
            raise ValueError(
                f"{model.target} must hold one class label for each row, not shape {y.shape}."
            )
        rows = Rows({**rows.columns, TARGET: y.reshape(-1)}, rows.count)
    if build.squeezed(prediction.shape) == build.squeezed(wanted) or (
        not prediction.per_row and not prediction.shape
    ):
        model.output_shape = wanted
    elif not isinstance(model.loss, OwnLoss):  # Theirs may take, say, a mean and a spread.
        needs = (
            f"softmax needs a score for each of {wanted[0]} classes"
            if isinstance(model.loss, Softmax)
            else f"{model.target} has shape {y.shape}"
        )
        raise ValueError(f"The model returns shape {(rows.count, *prediction.shape)}, but {needs}.")
    return rows


def _row_graph(model: Model, prediction: Node, rows: Rows) -> RowGraph:
    loss, y = model.loss, rows.columns.get(TARGET)
    target = ZERO if y is None else column(TARGET, y.shape[1:])
    weighing = tuple(key for key in (WEIGHTS, SIGMA) if key in rows.columns)
    if isinstance(loss, OwnLoss):
        _check_own_loss(model, rows)
        return _traced_loss.__wrapped__(
            model.parameters.variables, prediction, target, weighing, loss
        )
    return _traced_loss(model.parameters.variables, prediction, target, weighing, loss)


def _check_own_loss(model: Model, rows: Rows) -> None:
    y = np.array(rows.scattered(7).columns[TARGET], float)
    with np.errstate(all="ignore"):
        shape = np.shape(model.loss(np.full((len(y), *model.output_shape), 0.5), y))
    if shape[:1] != (len(y),):
        raise ValueError(
            f"The loss function must return a loss for each row, but for {len(y)} rows it returned "
            f"shape {shape}. Leave out the sum or mean."
        )


@lru_cache(maxsize=256)
def _traced_loss(
    variables: tuple[Node, ...],
    prediction: Node,
    target: Node,
    weighing: tuple[str, ...],
    loss: Loss,
) -> RowGraph:
    score = _score_inside(prediction) if isinstance(loss, Bernoulli) else None
    if score is not None:  # Through the probability, extreme scores would round to 0 or 1.
        prediction, loss = score, Logit()
    if not prediction.per_row:  # Gives it rows, so that every loss sees what it expects.
        rows = build.reduce(build.apply("multiply", target, ZERO), "sum", range(len(target.shape)))
        prediction = build.apply("add", prediction, rows)

    def row_loss(prediction: Any, y: Any) -> Any:
        losses = loss(prediction, y)
        return losses.sum(tuple(range(1, losses.ndim)))

    weight = ONE
    if weighing:
        weight = (
            row_weight({key: Traced(column(key)) for key in weighing}) / Traced(MEAN_WEIGHT)
        ).node
    return RowGraph(
        variables, prediction, target, weight, loss, trace_or_call(row_loss, [prediction, target])
    )


def _score_inside(probability: Node) -> Node | None:
    """The z of `expit(z)`, or of `1 / (1 + exp(-z))`."""

    def arguments(node: Node, name: str) -> tuple[Node, ...]:
        return node.inputs if node.kind == "map" and node.detail == name else ()

    match arguments(probability, "divide"):
        case (top, bottom) if top is ONE and ONE in arguments(bottom, "add"):
            powers = [x for term in bottom.inputs for x in arguments(term, "exp")]
            return build.apply("negative", powers[0]) if powers else None
    return next(iter(arguments(probability, "expit")), None)
