"""Builds an objective from what the user gave, and checks each part against the others."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from downslope.data.rows import Rows
from downslope.data.tables import Table
from downslope.graph import build
from downslope.graph.nodes import Node, Shape
from downslope.problem import templates
from downslope.problem.angles import check_angles
from downslope.problem.binding import BoundModel, bind
from downslope.problem.engines import Engine
from downslope.problem.formulas.definition import FormulaModel, names_in, table_for
from downslope.problem.links import link_advice
from downslope.problem.losses import Loss, OwnLoss, Softmax, as_loss
from downslope.problem.model import Model
from downslope.problem.models.complex_values import complex_target
from downslope.problem.models.definitions import Definition, FunctionModel, is_definition
from downslope.problem.models.solver_limit import solvers_limited
from downslope.problem.objective import Objective
from downslope.problem.options import Options
from downslope.problem.parameters.layout import by_name
from downslope.problem.parameters.settings import Settings
from downslope.problem.partitions import is_dask
from downslope.problem.penalties import Penalty
from downslope.problem.row_loss import plain_row_graph, row_graph
from downslope.problem.rows.error_bars import by_input, columns_named, rescales_residuals
from downslope.problem.rows.intake import Intake, Request, take_in
from downslope.problem.rows.reading import CLUSTERS, SIGMA, TARGET, TRIALS, WEIGHTS
from downslope.problem.tracing.prediction import output_node, shaped
from downslope.problem.tracing.summaries import with_summaries
from downslope.problem.tracing.untraced import first_call, has_guesses, same_values
lazy from downslope.problem.constraints.priors import read_priors
lazy from downslope.problem.models.text import not_numbers

_CHECKED_ROWS = 200


def assemble(
    model: object, data: object, y: object, options: Options, earlier: Model | None = None
) -> Objective:
    """Return the objective. `earlier` is a fit's model whose levels and classes are to hold."""
    call = templates.ProblemArguments(model, data, y, options)
    key = None if earlier else templates.key_of(call)
    objective = None if key is None else templates.recalled(key, call)
    if objective is None:
        objective = _assemble_in_full(model, data, y, options, earlier)
        if key is not None:
            templates.remember(key, call, objective)
    column = y if isinstance(y, str) else None
    objective.for_other_data = partial(_on_other_data, objective.model, column, options)
    return objective


def _assemble_in_full(
    model: Any, data: Any, y: object, options: Options, earlier: Model | None
) -> Objective:
    loss = as_loss(options.loss)
    if earlier and loss.shape_parameters and earlier.loss.shape_parameters:
        loss = earlier.loss  # With its estimates.
    settings = Settings(*(by_name(getattr(options, x), x) for x in ("init", "bounds", "fixed")))
    pairs = complex_target(data, y)
    given = {TARGET: y if pairs is None else pairs, WEIGHTS: options.weights, SIGMA: options.sigma}
    given |= {TRIALS: options.trials, CLUSTERS: options.clusters}
    extras = {key: value for key, value in given.items() if value is not None}
    if TRIALS in extras and not (loss.target == "two classes" and loss.is_likelihood):
        advice = " For counts, fit their rate, with the exposure as weights."
        raise ValueError(
            f'trials needs loss="logit" or "bernoulli", not the {loss} loss.'
            + (advice if loss.target == "counts" else "")
        )
    if SIGMA in extras and (loss.target != "numbers"):
        raise ValueError(f"sigma gives error bars on y, which the {loss} loss does not have.")
    taken = [value for value in extras.values() if isinstance(value, str)]
    taken += columns_named(options.sigma_x)
    tied = by_name(options.tied, "tied")
    # A Dask collection's `_meta` is an empty one of its kind, which names its columns.
    table = table_for(model, data._meta if is_dask(data) else data, names_in(model) + taken)
    definition = earlier.definition if earlier else define(model, table, settings, taken)
    extras |= by_input(options.sigma_x, definition)
    _check_roles(definition, loss, y, [*settings.init, *settings.fixed, *settings.bounds])

    request = Request(definition, loss, "drop" if options.missing == "drop" else "raise", {})
    if earlier:
        classes = {TARGET: earlier.classes} if earlier.classes else {}
        request = replace(request, levels=earlier.levels | classes, units=earlier.units)
    bind_to = partial(
        bind,
        definition,
        loss,
        settings,
        tied,
        options.gradient,
        earlier,
        is_complex=pairs is not None,
    )
    intake, (fitted, rows, prediction) = _take_in_and_bind(request, data, table, extras, bind_to)
    survey, fitted.notes = intake.survey, (*(table.notes if table else ()), *link_advice(fitted))
    check_angles(fitted, prediction)
    if (fitted.mixes_rows or (fitted.summaries and survey.dropped)) and is_dask(data):
        raise ValueError(
            f"The model needs all its rows at once ({fitted.untraced or 'it combines them'}), so "
            "it cannot be fitted on Dask partitions."
        )
    fitted.dtype = np.dtype(options.dtype).type
    fitted.output_shape = _output_shape(fitted, prediction, rows)
    if fitted.untraced is not None:
        with solvers_limited(has_guesses(fitted)):
            _check_called_model(fitted, rows)

    rows, summaries = with_summaries(fitted.summaries, rows)
    traced = None
    prediction = shaped(prediction, fitted.output_shape)
    if fitted.untraced is None and options.gradient != "auto":
        traced = plain_row_graph(fitted, output_node(fitted, rows), rows)
    elif rescales_residuals(rows):
        traced = plain_row_graph(fitted, prediction, rows)
    graph = row_graph(fitted, prediction, rows)
    objective = Objective(
        fitted,
        graph,
        Penalty(options.penalty, fitted.parameters),
        rows,
        Engine(options.engine != "numpy", fitted.dtype, fitted.mixes_rows),
        mean_weight=survey.weight / survey.count,
        counted=survey.counted,
        precision=intake.precision,
        dropped=survey.dropped,
        weighting=survey.weighting,
        clusters=len(survey.levels.get(CLUSTERS, ())),
        traced=traced,
        variables=summaries | loss.run_time_inputs,
        priors=read_priors(options.priors, fitted) if options.priors else None,
    )
    return objective.with_prior_strength(objective.chi_square_unit) if options.priors else objective


def _take_in_and_bind(
    request: Request,
    data: object,
    table: Table | None,
    extras: Mapping[str, Any],
    bind_to: Callable[[Intake], BoundModel],
) -> tuple[Intake, BoundModel]:
    """Read the rows, and bind the model to them.

    Rows with missing values are dropped, unless the model turns out to need all its rows.
    """
    intake = take_in(request, data, table, extras)
    if not intake.survey.dropped or is_dask(data):
        return intake, bind_to(intake)

    def with_every_row() -> tuple[Intake, BoundModel]:
        whole = take_in(replace(request, missing="weigh zero"), data, table, extras)
        return whole, bind_to(whole)

    try:
        bound = bind_to(intake)
    except TypeError, ValueError:  # It may hold arrays of its own that are as long as the data.
        with suppress(TypeError, ValueError):
            return with_every_row()
        raise
    return with_every_row() if bound.model.needs_all_rows else (intake, bound)


def _check_called_model(model: Model, rows: Rows) -> None:
    """Refuse the mistakes that tracing would have caught, which would give a wrong fit."""
    if not model.levels and model.loss.target != "none":
        return
    sample = rows if model.mixes_rows else rows.scattered(_CHECKED_ROWS)
    params, output = first_call(model, sample)
    if model.loss.target == "none" and output.size == 1 < sample.count:
        raise ValueError(
            'With loss="model" the model must return a loss for each row, but it returned one '
            "number. Leave out the sum or mean."
        )
    for name, levels in model.levels.items():
        # Counted from the end, a level's code is the same index, but another number.
        from_end = {**sample.columns, name: sample.columns[name].astype(np.intp) - len(levels)}
        try:
            other = model.call(from_end, params)
        except IndexError, KeyError, ValueError:  # As in np.bincount, where it is an index.
            continue
        if not same_values(other, output, 1e-11):
            raise not_numbers(model.definition.sources[name].column)


def _on_other_data(
    model: Model, column: str | None, options: Options, data: object, y: object = None
) -> Objective:
    """Return a model's objective on other data.

    Weights and error bars carry over where they are the names of columns.
    """
    weights, sigma = (x if isinstance(x, str) else None for x in (options.weights, options.sigma))
    trials = options.trials if np.isscalar(options.trials) else None
    options = replace(
        options, sigma_x=None, weights=weights, sigma=sigma, trials=trials, clusters=None
    )
    return assemble(model.definition, data, column if y is None else y, options, model)


def define(model: Any, table: Any, settings: Settings, taken: list[str]) -> Definition:
    if is_definition(model):
        return model
    named = settings.names()
    if not isinstance(model, str):
        return FunctionModel(
            model, None if table is None else table.names, named, not settings.init
        )
    if table is None:
        raise TypeError("A formula needs named columns: a dict of arrays, a data frame or a file.")
    return FormulaModel(model, table, named, [table.match(name) or name for name in taken])


def _check_roles(definition: Definition, loss: Loss, y: object, named: list[str]) -> None:
    # A term of linear(...) lends its name to its coefficient.
    terms = [x.label for x in definition.factors] if isinstance(definition, FormulaModel) else []
    for name in named:
        if name in definition.sources and name not in terms:
            raise ValueError(
                f"{name!r} is given a value or bounds, but it is data, not a parameter."
            )
    in_formula = isinstance(definition, FormulaModel) and definition.formula.target is not None
    if in_formula and y is not None:
        raise TypeError("The formula names its own target, so leave y out.")
    if loss.target == "none" and y is not None:
        raise TypeError('With loss="model" the model gives each row\'s loss, so leave y out.')
    if loss.target != "none" and y is None and not in_formula:
        raise TypeError('Give y, as an array or a column name. Only loss="model" needs none.')


def _output_shape(model: Model, prediction: Node, rows: Rows) -> Shape:
    """Return the shape of one row's prediction. A column vector counts as a flat array."""
    if model.loss.target == "none":
        return prediction.shape
    wanted = rows.columns[TARGET].shape[1:]
    needs = f"{model.target} has shape {(rows.count, *wanted)}"
    if isinstance(model.loss, Softmax):
        wanted = (len(model.classes or ()),)
        needs = f"softmax needs a score for each of {wanted[0]} classes"
    is_one_number = not prediction.per_row and not prediction.shape
    if is_one_number or build.squeezed(prediction.shape) == build.squeezed(wanted):
        return wanted
    if isinstance(model.loss, OwnLoss):  # It may take, say, a mean and a spread.
        return prediction.shape
    raise ValueError(f"The model returns shape {(rows.count, *prediction.shape)}, but {needs}.")
