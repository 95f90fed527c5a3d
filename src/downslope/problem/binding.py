"""Binds a model's definition to rows: gives its parameters shapes and values, and traces it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from downslope.data.messages import listing
from downslope.data.rows import Rows
from downslope.graph.errors import NumberIndexedError
from downslope.graph.nodes import Node
from downslope.problem.formulas.definition import FormulaModel
from downslope.problem.losses import Loss, Softmax
from downslope.problem.model import Model
from downslope.problem.models.definitions import Definition, FunctionModel
from downslope.problem.parameters.layout import Parameter, Parameters, as_numbers
from downslope.problem.parameters.settings import Settings, by_position
from downslope.problem.rows.intake import Intake
from downslope.problem.rows.reading import TARGET, WEIGHTS
from downslope.problem.tracing.prediction import has_changed, prediction_as_fitted, prediction_node
from downslope.problem.tracing.untraced import Gradient
lazy from downslope.problem.constraints.quantities import QuantityRule
lazy from downslope.problem.constraints.tying import check_tied_names, with_tied_as_fixed, with_ties
lazy from downslope.problem.groups import Indexes, as_levels, find_indexes


class BoundModel(NamedTuple):
    model: Model
    rows: Rows  # With codes for the whole numbers that turned out to be levels.
    prediction: Node


def bind(
    definition: Definition,
    loss: Loss,
    settings: Settings,
    tied: Mapping[str, QuantityRule],
    gradient: Gradient,
    earlier: Model | None,
    intake: Intake,
    is_complex: bool = False,
) -> BoundModel:
    """Give a definition's parameters their shapes and values, and trace it.

    `earlier` is the model of a fit that the rows continue; its parameters' shapes hold.
    """
    rows, units = intake.rows, earlier.units if earlier else intake.survey.units
    settings = settings.in_units(list((units or {}).values()))
    classes = len(intake.classes or ()) if isinstance(loss, Softmax) else None
    if isinstance(definition, FormulaModel):
        definition = definition.for_rows(rows, intake.levels, intake.survey.orders, WEIGHTS)
    declared = definition.parameters(intake.levels, classes)
    if not declared:
        raise ValueError(
            f"The model has no parameters. It takes {listing(list(definition.sources))} from the "
            "data, and an argument with a default is a constant, unless init names it."
        )

    if tied:
        check_tied_names(tied, declared)
        settings = with_tied_as_fixed(settings, tied)

    def model_with(parameters: Parameters) -> Model:
        shapes = {name: rows.columns[name].shape[1:] for name in definition.sources}
        target = intake.survey.titles.get(TARGET)
        levels, labels = intake.levels, intake.classes
        return Model(
            definition,
            parameters,
            loss,
            shapes,
            levels,
            labels,
            target,
            units=units,
            is_complex=is_complex,
        )

    if earlier:
        model = replace(model_with(earlier.parameters), indexed_by=dict(earlier.indexed_by))
        model = _laid_out(model, earlier.parameters.declared, settings)
        return _traced(model, rows, tied, gradient, earlier)

    may_have_groups = not settings.are_plain or any(
        rows.columns[name].dtype.kind != "f" for name in definition.sources
    )
    first = settings.without_labels(declared) if may_have_groups else settings
    declared = [_shaped(each, first) for each in declared]
    model = draft = model_with(Parameters(declared, first.init, first.bounds, first.fixed))
    indexes = find_indexes(draft, rows, settings.entry_shapes()) if may_have_groups else {}
    while True:
        coded = rows
        if indexes or may_have_groups:
            model, coded = _with_groups(draft, rows, indexes, settings)
        try:
            return _traced(model, coded, tied, gradient)
        except NumberIndexedError as error:
            indexes = {**indexes, **_index_in(error, model), **find_indexes(draft, rows, {})}


def _traced(
    model: Model,
    rows: Rows,
    tied: Mapping[str, QuantityRule],
    gradient: Gradient,
    earlier: Model | None = None,
) -> BoundModel:
    if tied:
        model = replace(model, parameters=with_ties(model, tied))
    indexed_by = model.indexed_by
    if earlier and gradient == "auto" and has_changed(earlier):
        prediction = prediction_as_fitted(model, earlier, rows)
    else:
        prediction = prediction_node(model, rows, gradient)
    # Tracing does not see fixed parameters, and sees arrays that are indexed by position too.
    lengths = {each.name: each.shape[:1] for each in model.parameters.declared}
    model.indexed_by = indexed_by | {
        name: index
        for name, index in model.indexed_by.items()
        if index not in model.levels or lengths[name] == (len(model.levels[index]),)
    }
    return BoundModel(model, rows, prediction)


def _laid_out(model: Model, declared: Sequence[Parameter], settings: Settings) -> Model:
    labelled = replace(model, indexed_by=_possible_indexes(model, declared) | model.indexed_by)
    given = settings.as_arrays(declared, labelled.entry_labels)
    return replace(model, parameters=Parameters(declared, given.init, given.bounds, given.fixed))


def _shaped(parameter: Parameter, settings: Settings) -> Parameter:
    """Give a parameter the shape of its array in `init` or `fixed`."""
    for values in (settings.init, settings.fixed):
        value = values.get(parameter.name, 0.0)
        is_array = not isinstance(value, float | int | Mapping)
        if is_array and parameter.role == "own" and not parameter.shape:
            shape = as_numbers(value, f"The value of {parameter.name!r}").shape
            parameter = replace(parameter, shape=shape) if shape else parameter
    return parameter


def _with_groups(
    draft: Model, rows: Rows, indexes: Indexes, settings: Settings
) -> tuple[Model, Rows]:
    """Give each indexed parameter an entry for each level of the inputs that index it."""
    model, declared = draft, list(draft.parameters.declared)
    if indexes:
        rows, levels = as_levels(draft, rows, indexes)
        entry_shapes = settings.entry_shapes()
        for at, each in enumerate(declared):
            if each.name in indexes:
                count = len(levels[indexes[each.name][0]])
                declared[at] = replace(each, shape=(count, *entry_shapes.get(each.name, ())))
        indexed_by = {name: inputs[0] for name, inputs in indexes.items()}
        definition = _looking_up_numbers(draft, indexes)
        model = replace(draft, definition=definition, levels=levels, indexed_by=indexed_by)
    if not settings.are_plain:
        own = {each.name for each in declared if each.role == "own"} - indexes.keys()
        init, fixed = (
            {name: by_position(x, model.levels) if name in own else x for name, x in each.items()}
            for each in (settings.init, settings.fixed)
        )
        settings = Settings(init, settings.bounds, fixed)
        declared = [each if each.name in indexes else _shaped(each, settings) for each in declared]
    return _laid_out(model, declared, settings), rows


def _possible_indexes(model: Model, declared: Sequence[Parameter]) -> dict[str, str]:
    """Return, for each array that only one text input has the levels to index, that input."""
    texts = {name: len(x) for name, x in model.levels.items() if isinstance(x[0], str)}
    fitting = {
        each.name: [name for name, count in texts.items() if each.shape[:1] == (count,)]
        for each in declared
        if each.role == "own"
    }
    return {name: inputs[0] for name, inputs in fitting.items() if len(inputs) == 1}


def _looking_up_numbers(draft: Model, indexes: Indexes) -> Definition:
    definition = copy.copy(draft.definition)
    if isinstance(definition, FunctionModel | FormulaModel):
        numbers = {
            name: tuple(each for each in inputs if each not in draft.levels)
            for name, inputs in indexes.items()
        }
        definition.by_level = {name: inputs for name, inputs in numbers.items() if inputs}
    return definition


def _index_in(error: NumberIndexedError, model: Model) -> Indexes:
    """Return the parameter and the index that tracing met."""
    layout, index = model.parameters, error.index
    indexed = dict(zip(layout.variables, layout.moving, strict=True)).get(error.number)
    if indexed is None or index.kind != "input" or not index.per_row:
        raise ValueError(
            "The model indexes a single number. Give that parameter an array in init."
        ) from error
    return {indexed.name: (index.detail,)}
